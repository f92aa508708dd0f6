// SPDX-License-Identifier: MIT
/* Builds a kernel once, and finds it on later runs: build/examples/blob_cache FILE SOURCE */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include <berth.h>

#define CATEGORY "kernels-v1"

static size_t compile(const char *source, char *kernel, size_t capacity)
{
	puts("compiling");
	snprintf(kernel, capacity, "code for %s", source);
	return strlen(kernel);
}

static int load(struct berth_cache *cache, const char *source)
{
	char kernel[256];
	size_t bytes;
	int ret;

	ret = berth_cache_get(cache, CATEGORY, source, strlen(source), kernel, sizeof(kernel),
			      &bytes, 10 * BERTH_SEC);
	if (ret == -ENOENT) {
		bytes = compile(source, kernel, sizeof(kernel));
		ret = berth_cache_put(cache, CATEGORY, source, strlen(source), kernel, bytes,
				      10 * BERTH_SEC);
	}
	if (!ret)
		printf("%.*s\n", (int)bytes, kernel);
	return ret;
}

int main(int argc, char **argv)
{
	struct berth_cache_opts opts = { .size = sizeof(opts), .path = argv[1] };
	struct berth_cache *cache = NULL;
	int ret;

	if (argc != 3) {
		fputs("usage: blob_cache FILE SOURCE\n", stderr);
		return 2;
	}
	ret = berth_cache_open(&opts, 10 * BERTH_SEC, &cache);
	if (!ret)
		ret = load(cache, argv[2]);
	if (ret)
		fprintf(stderr, "%s\n", berth_last_error());
	berth_cache_close(cache);
	return ret ? 1 : 0;
}
