/* SPDX-License-Identifier: MIT */
/* For tests that run in the guest: its shape, and the ioctls without the library. */
#ifndef BERTH_TEST_GUEST_H
#define BERTH_TEST_GUEST_H

#include <fcntl.h>
#include <grp.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <uapi/linux/berth.h>

#include "region/support.h"

#define PAGE (4 * KIB)
#define KEY "the-right-key-0123"
#define SIZE_SEALS (F_SEAL_SHRINK | F_SEAL_GROW)

/* These tests change the module's parameters, and take CPUs and devices away. */
static __attribute__((constructor)) void insist_on_a_guest(void)
{
	if (!in_guest()) {
		fputs("This runs only in the guest; see make check-vm\n", stderr);
		_exit(KSFT_SKIP);
	}
}

/* Returns what the ioctl does, or a negative errno. */
static inline int call(int fd, unsigned long command, void *args)
{
	int ret = ioctl(fd, command, args);

	return ret < 0 ? -errno : ret;
}

#define ARGS(type, ...) \
	(&(struct berth_ioc_##type){ .size = sizeof(struct berth_ioc_##type), __VA_ARGS__ })
#define PLAIN(fd, command, its_flags) call(fd, BERTH_IOC_##command, ARGS(plain, .flags = its_flags))

static inline int device(void)
{
	static int fd = -1;

	if (fd < 0)
		fd = open(BERTH_DEVICE_PATH, O_RDWR | O_CLOEXEC);
	return fd;
}

static inline struct berth_ioc_info module_info(TESTER)
{
	struct berth_ioc_info info = { .size = sizeof(info) };

	OK(call(device(), BERTH_IOC_INFO, &info));
	return info;
}

#define NOW(field) (module_info(_metadata).field)

static inline struct berth_ioc_region describe(TESTER, int holder)
{
	struct berth_ioc_region region = { .size = sizeof(region) };

	OK(call(holder, BERTH_IOC_REGION, &region));
	return region;
}

static inline bool write_setting(const char *path, const char *value)
{
	int fd = open(path, O_WRONLY | O_CLOEXEC);
	bool done = fd >= 0 && write(fd, value, strlen(value)) > 0;

	close(fd);
	return done;
}

/* The guest puts them all back after each test. */
#define PARAMETER(name) "/sys/module/berth/parameters/" #name
#define SET(name, value) CHECK(write_setting(PARAMETER(name), value))

/* @key is its first byte, or 0 for none. */
static inline struct berth_ioc_name raw_name(const char *text, uint8_t key)
{
	struct berth_ioc_name name = { .key = { key } };

	snprintf(name.text, sizeof(name.text), "%s", text);
	return name;
}

static inline int raw_create(const char *text, uint8_t key)
{
	return call(
		device(), BERTH_IOC_CREATE,
		ARGS(create, .flags = key ? BERTH_IOC_F_KEYED : 0, .name = raw_name(text, key)));
}

static inline int raw_open(const char *text, uint8_t key, uint32_t flags)
{
	return call(device(), BERTH_IOC_OPEN,
		    ARGS(open, .flags = flags | (key ? BERTH_IOC_F_KEYED : 0),
			 .name = raw_name(text, key)));
}

static inline int raw_adopt(int holder, int memfd, uint32_t flags)
{
	return call(holder, BERTH_IOC_ADOPT, ARGS(adopt, .flags = flags, .memfd = memfd));
}

static inline int raw_pin(int holder, void *data, uint64_t bytes, uint32_t flags)
{
	return call(holder, BERTH_IOC_PIN,
		    ARGS(pin, .flags = flags, .address = (uintptr_t)data, .bytes = bytes));
}

static inline int new_memfd(size_t bytes, int seals, unsigned int flags)
{
	int fd = memfd_create("test", MFD_CLOEXEC | MFD_ALLOW_SEALING | flags);

	return ftruncate(fd, (off_t)bytes) || fcntl(fd, F_ADD_SEALS, seals) ? -1 : fd;
}

static inline char *map(int fd, size_t bytes, int protection)
{
	return mmap(NULL, bytes, protection, MAP_SHARED, fd, 0);
}

struct raw {
	int holder, memfd;
	char *data;
};

/* Adopted, mapped and published, but not pinned. */
static inline struct raw raw_region(TESTER, const char *text, uint8_t key, size_t bytes)
{
	struct raw raw = { .holder = raw_create(text, key),
			   .memfd = new_memfd(bytes, SIZE_SEALS, 0) };

	OK(raw_adopt(raw.holder, raw.memfd, 0));
	raw.data = map(raw.holder, bytes, PROT_READ | PROT_WRITE);
	CHECK(raw.data != MAP_FAILED);
	if (*text)
		OK(PLAIN(raw.holder, PUBLISH, 0));
	return raw;
}

static inline bool enter_cgroup(const char *name)
{
	char path[128];

	snprintf(path, sizeof(path), "/sys/fs/cgroup/%s", name);
	mkdir(path, 0755);
	return write_file(path, "cgroup.procs", "0");
}

#endif
