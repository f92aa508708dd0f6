// SPDX-License-Identifier: MIT
/* One rank tunes a transpose for all, and for later runs: berth run -n 4 -- build/examples/tune */
#include <stdio.h>

#include <berth.h>

#define SIDE 512

/* Not static, or the compiler would see that nothing reads the output. */
float input[SIDE][SIDE], output[SIDE][SIDE];

static int transpose(void *context, int64_t *ns)
{
	int tile = *(const int *)context;

	(void)ns;
	for (int top = 0; top < SIDE; top += tile)
		for (int column = 0; column < SIDE; column++)
			for (int row = top; row < top + tile; row++)
				output[column][row] = input[row][column];
	return 0;
}

static int tune(struct berth_cache *cache)
{
	static int tiles[] = { 1, 8, 64 };
	const struct berth_tune_candidate candidates[] = {
		{ sizeof(*candidates), .name = "rows", .run = transpose, .context = &tiles[0] },
		{ sizeof(*candidates), .name = "tile8", .run = transpose, .context = &tiles[1] },
		{ sizeof(*candidates), .name = "tile64", .run = transpose, .context = &tiles[2] },
	};
	const struct berth_profile_device cpu = { .size = sizeof(cpu), .threads = 1 };
	const struct berth_profile_layout layout = { .size = sizeof(layout),
						     .dtype = "Float32",
						     .shape = (int64_t[]){ SIDE, SIDE },
						     .dimensions = 2 };
	struct berth_tune_winner winner = { .size = sizeof(winner) };
	char category[BERTH_CACHE_CATEGORY_MAX + 1], key[64];
	size_t key_bytes;
	int ret = berth_profile_category(&cpu, "transpose-v1", category, sizeof(category));

	if (!ret)
		ret = berth_profile_key(&layout, 1, NULL, 0, key, sizeof(key), &key_bytes);
	if (!ret)
		ret = berth_tune(cache, category, key, key_bytes, candidates, 3, &winner, NULL,
				 60 * BERTH_SEC);
	if (!ret)
		printf("%s %s: %.0f us\n",
		       winner.flags & BERTH_TUNE_WAS_MEASURED ? "measured" : "found",
		       candidates[winner.index].name, winner.seconds * 1e6);
	return ret;
}

int main(void)
{
	struct berth_cache *cache = NULL;
	int ret = berth_cache_default(10 * BERTH_SEC, &cache);

	if (!ret)
		ret = tune(cache);
	if (ret)
		fprintf(stderr, "%s\n", berth_last_error());
	berth_cache_close(cache);
	return ret ? 1 : 0;
}
