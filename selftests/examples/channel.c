// SPDX-License-Identifier: MIT
/* A scheduler broadcasts steps to workers that it starts: build/examples/channel */
#include <errno.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <berth.h>

#define WORKERS 2

static int work(const char *handle, struct berth_channel **channel)
{
	int ret = berth_channel_attach(handle, NULL, 30 * BERTH_SEC, channel);
	int step, total = 0;

	while (!ret &&
	       !(ret = berth_channel_recv(*channel, &step, sizeof(step), NULL, BERTH_FOREVER)))
		total += step;
	if (ret != -EPIPE)
		return ret;
	printf("the steps add up to %d\n", total);
	return 0;
}

static int schedule(const char *program, struct berth_channel **channel)
{
	struct berth_channel_opts opts = { .size = sizeof(opts), .first_readers = WORKERS };
	int ret = berth_channel_create(&opts, channel);

	for (int i = 0; !ret && i < WORKERS; i++)
		if (!fork())
			_exit(execl(program, program, berth_channel_handle(*channel), NULL));
	for (int step = 1; !ret && step <= 100; step++)
		ret = berth_channel_send(*channel, &step, sizeof(step), 30 * BERTH_SEC);
	/* The handle works only while the writer is there. */
	return ret ? ret : berth_channel_wait_readers(*channel, WORKERS, 30 * BERTH_SEC);
}

int main(int argc, char **argv)
{
	struct berth_channel *channel = NULL;
	int ret = argc > 1 ? work(argv[1], &channel) : schedule(argv[0], &channel);

	if (ret)
		fprintf(stderr, "%s\n", berth_last_error());
	berth_channel_close(channel);
	while (wait(NULL) > 0)
		continue;
	return ret ? 1 : 0;
}
