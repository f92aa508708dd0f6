// SPDX-License-Identifier: MIT
/* Fails each allocation and each user copy of each call in turn. */
#include <sys/syscall.h>

#include "guest.h"

#define FAULTS "/sys/kernel/debug/fail"

static bool prepare(void)
{
	return write_setting(FAULTS "slab/ignore-gfp-wait", "N") &&
	       write_setting(FAULTS "_page_alloc/ignore-gfp-wait", "N") &&
	       write_setting(FAULTS "_page_alloc/ignore-gfp-highmem", "N") &&
	       write_setting(FAULTS "_page_alloc/min-order", "0") &&
	       write_setting(FAULTS "slab/verbose", "0") &&
	       write_setting(FAULTS "_page_alloc/verbose", "0") &&
	       write_setting(FAULTS "_usercopy/verbose", "0");
}

static int control, failures;

static void arm(TESTER, int nth)
{
	char text[16];

	CHECK(pwrite(control, text, snprintf(text, sizeof(text), "%d", nth), 0) > 0);
}

/* Reading it is a copy that may be the one to fail. */
static bool disarm_and_see_if_it_struck(void)
{
	char text[16] = "";
	bool struck = pread(control, text, sizeof(text) - 1, 0) > 0 && text[0] == '0';

	while (pwrite(control, "0", 1, 0) != 1)
		continue;
	return struck;
}

static void undo(TESTER, int fd, unsigned long command, int result)
{
	if (result)
		close(result);
	else if (command == BERTH_IOC_PIN)
		OK(call(fd, BERTH_IOC_UNPIN, ARGS(unpin, .bytes = UINT64_MAX)));
}

/* Fails the first, second, ... fault site until there are no more. The kernel absorbs some. */
static int persist(TESTER, int fd, unsigned long command, void *args)
{
	struct berth_ioc_info before = module_info(_metadata), after;

	for (int nth = 1;; nth++) {
		bool struck;
		int ret;

		arm(_metadata, nth);
		ret = call(fd, command, args);
		struck = disarm_and_see_if_it_struck();
		if (ret >= 0 && (!struck || command == BERTH_IOC_ADOPT))
			return ret;
		if (ret >= 0) {
			undo(_metadata, fd, command, ret);
			continue;
		}
		ASSERT_TRUE(struck && (ret == -ENOMEM || ret == -EFAULT))
		TH_LOG("command %lu gave %d at fault %d", _IOC_NR(command), ret, nth);
		after = module_info(_metadata);
		CHECK(after.regions == before.regions && after.holders == before.holders);
		CHECK(after.pinned_bytes == before.pinned_bytes);
		failures += ret == -ENOMEM;
	}
}

TEST(a_failed_allocation_changes_nothing)
{
	static char out[64 * KIB];
	int holder, memfd = new_memfd(MIB, SIZE_SEALS, 0);
	char *data = map(memfd, MIB, PROT_READ | PROT_WRITE);

	if (!prepare())
		SKIP(return, "this kernel cannot inject faults; see make check-vm-debug");
	memset(data, 1, MIB);
	memset(out, 1, sizeof(out));
	CHECK(enter_cgroup("injection") && limit_memlock(MIB));
	control = open("/proc/thread-self/fail-nth", O_RDWR | O_CLOEXEC);

	holder = persist(_metadata, device(), BERTH_IOC_CREATE, ARGS(create, .name.text = "name"));
	persist(_metadata, holder, BERTH_IOC_ADOPT, ARGS(adopt, .memfd = memfd));
	persist(_metadata, holder, BERTH_IOC_PIN,
		ARGS(pin, .address = (uintptr_t)data, .bytes = MIB));
	persist(_metadata, holder, BERTH_IOC_PUBLISH, ARGS(plain, .flags = 0));
	persist(_metadata, device(), BERTH_IOC_OPEN, ARGS(open, .name.text = "name"));
	persist(_metadata, device(), BERTH_IOC_OPEN_MEMFD, ARGS(open_memfd, .memfd = memfd));
	persist(_metadata, holder, BERTH_IOC_REOPEN, ARGS(plain, .flags = 0));
	persist(_metadata, holder, BERTH_IOC_MEMFD, ARGS(plain, .flags = 0));
	persist(_metadata, holder, BERTH_IOC_HOLDER, ARGS(holder, .flags = 0));
	persist(_metadata, holder, BERTH_IOC_PLACEMENT,
		ARGS(placement, .usage = (uintptr_t)out, .capacity = 3));
	persist(_metadata, device(), BERTH_IOC_TOPOLOGY,
		ARGS(topology, .flags = BERTH_TOPOLOGY_NO_PCI, .buffer = (uintptr_t)out,
		     .capacity = sizeof(out)));
	ASSERT_GT(failures, 15);
	CHECK(NOW(holders) == 4 && NOW(pinned_bytes) == MIB);
}

TEST_HARNESS_MAIN
