// SPDX-License-Identifier: MIT
/*
 * Shares a page through the module, with no library: build/examples/ioctl NAME [PROGRAM...]
 * The program, if any, runs while the region is published.
 */
#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <linux/berth.h>

static int call(int fd, unsigned long command, void *args)
{
	int ret = ioctl(fd, command, args);

	if (ret < 0)
		err(1, "ioctl %lu", (unsigned long)_IOC_NR(command));
	return ret;
}

static char *map(int holder, size_t bytes, int protection)
{
	char *data = mmap(NULL, bytes, protection, MAP_SHARED, holder, 0);

	if (data == MAP_FAILED)
		err(1, "mmap");
	return data;
}

static int make_memfd(size_t bytes)
{
	int memfd = memfd_create("example", MFD_CLOEXEC | MFD_ALLOW_SEALING);

	if (memfd < 0 || fallocate(memfd, 0, 0, (off_t)bytes) ||
	    fcntl(memfd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW))
		err(1, "memfd");
	return memfd;
}

static int share(int device, const struct berth_ioc_name *name, size_t bytes)
{
	struct berth_ioc_create create = { .size = sizeof(create), .name = *name };
	struct berth_ioc_adopt adopt = { .size = sizeof(adopt), .memfd = make_memfd(bytes) };
	struct berth_ioc_pin pin = { .size = sizeof(pin), .flags = BERTH_PIN_LASTING };
	struct berth_ioc_plain plain = { .size = sizeof(plain) };
	int holder = call(device, BERTH_IOC_CREATE, &create);
	char *data;

	call(holder, BERTH_IOC_ADOPT, &adopt);
	data = map(holder, bytes, PROT_READ | PROT_WRITE);
	pin.address = (unsigned long)data;
	pin.bytes = bytes;
	call(holder, BERTH_IOC_PIN, &pin);
	snprintf(data, bytes, "a pinned page");
	call(holder, BERTH_IOC_PUBLISH, &plain);
	close(adopt.memfd);
	return holder;
}

/* It exits without closing, which the module counts as a death. */
static void visit(int device, const struct berth_ioc_name *name)
{
	struct berth_ioc_open find = { .size = sizeof(find),
				       .flags = BERTH_IOC_F_READ_ONLY,
				       .name = *name };
	struct berth_ioc_region region = { .size = sizeof(region) };
	int holder = call(device, BERTH_IOC_OPEN, &find);

	call(holder, BERTH_IOC_REGION, &region);
	dprintf(STDOUT_FILENO, "the child reads %s\n", map(holder, region.bytes, PROT_READ));
	_exit(0);
}

int main(int argc, char **argv)
{
	struct berth_ioc_events events = { .size = sizeof(events) };
	struct berth_ioc_info info = { .size = sizeof(info) };
	struct pollfd poller = { .events = POLLPRI };
	struct berth_ioc_name name = { 0 };
	int device = open(BERTH_DEVICE_PATH, O_RDWR | O_CLOEXEC);

	if (device < 0)
		err(1, BERTH_DEVICE_PATH);
	call(device, BERTH_IOC_INFO, &info);
	if (info.abi_version != BERTH_ABI_VERSION || !(info.features & BERTH_FEATURE_REGIONS))
		errx(1, "the module has another ABI");

	snprintf(name.text, sizeof(name.text), "%s", argc > 1 ? argv[1] : "example");
	poller.fd = share(device, &name, getpagesize());
	if (!fork())
		visit(device, &name);
	if (poll(&poller, 1, 30000) != 1)
		errx(1, "the child's end went unheard");
	call(poller.fd, BERTH_IOC_EVENTS, &events);
	printf("deaths: %llu\n", (unsigned long long)events.deaths);

	if (argc > 2 && !fork())
		_exit(execvp(argv[2], argv + 2));
	while (wait(NULL) > 0)
		continue;
	return 0;
}
