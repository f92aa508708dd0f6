// SPDX-License-Identifier: MIT
/*
 * Weights that outlive a restart. With the module loaded and max_persistent_bytes
 * raised, run this twice: build/examples/persistent NAME KEY
 */
#include <stdio.h>

#include <berth.h>

#define COUNT (1 << 20)

int main(int argc, char **argv)
{
	struct berth_region_opts opts = {
		.size = sizeof(opts),
		.flags = BERTH_REGION_PERSISTENT | BERTH_REGION_SINGLE_WRITER,
		.key = argc == 3 ? argv[2] : NULL,
	};
	struct berth_region_info info = { .size = sizeof(info) };
	struct berth_region *region = NULL;
	int created;
	int ret = berth_region_create_or_attach(argv[1], COUNT * sizeof(float), &created, &opts,
						30 * BERTH_SEC, &region);
	float *weights = berth_region_data(region);

	if (!ret && created) {
		for (int i = 0; i < COUNT; i++)
			weights[i] = (float)i;
		ret = berth_region_publish(region);
	}
	if (!ret)
		ret = berth_region_get_info(region, &info);
	if (ret)
		fprintf(stderr, "%s\n", berth_last_error());
	else
		printf("%s; the last weight is %.0f\n%s", created ? "loaded" : "attached",
		       weights[COUNT - 1], info.fallbacks);
	berth_region_close(region);
	return ret ? 1 : 0;
}
