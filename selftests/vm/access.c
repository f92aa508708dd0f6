// SPDX-License-Identifier: MIT
/* Who can open, list and write what. */
#include <sys/syscall.h>

#include "guest.h"

#define OWNER 1000

enum {
	READY,
	DONE
};

static int count_listed(uint8_t key)
{
	struct berth_ioc_region region = { .size = sizeof(region), .select.key = { key } };
	int count = 0;

	region.flags = BERTH_IOC_F_NEXT | (key ? BERTH_IOC_F_KEYED : 0);
	for (; !call(device(), BERTH_IOC_REGION, &region); region.select.id = region.id)
		count++;
	return count;
}

static void check_out_of_reach(TESTER, uint64_t id, uint8_t key)
{
	struct berth_ioc_selector select = { .id = id, .key = { key } };
	uint32_t flags = key ? BERTH_IOC_F_KEYED : 0;

	ASSERT_EQ(-ENOENT,
		  call(device(), BERTH_IOC_REGION, ARGS(region, .flags = flags, .select = select)));
	ASSERT_EQ(-ENOENT,
		  call(device(), BERTH_IOC_HOLDER, ARGS(holder, .flags = flags, .select = select)));
	ASSERT_EQ(-ENOENT, call(device(), BERTH_IOC_PLACEMENT,
				ARGS(placement, .flags = flags, .select = select)));
	ASSERT_EQ(-ENOENT,
		  call(device(), BERTH_IOC_REMOVE, ARGS(remove, .flags = flags, .select = select)));
}

/* As OWNER or, with an @index of 0, as root. */
static void own_two_regions(TESTER, int index)
{
	CHECK(!index || become_user(OWNER));
	shared->values[0] = describe(_metadata, raw_region(_metadata, "plain", 0, PAGE).holder).id;
	shared->values[1] = describe(_metadata, raw_region(_metadata, "keyed", 7, PAGE).holder).id;
	announce(READY);
	AWAIT(DONE);
}

static void be_outsider(TESTER)
{
	for (uint8_t key = 0; key <= 8; key += 8) {
		ASSERT_EQ(-ENOENT, raw_open("plain", key, 0));
		ASSERT_EQ(-ENOENT, raw_open("keyed", key, BERTH_IOC_F_READ_ONLY));
		ASSERT_EQ(0, count_listed(key));
		check_out_of_reach(_metadata, shared->values[0], key);
		check_out_of_reach(_metadata, shared->values[1], key);
	}
	CHECK(!(NOW(state) & BERTH_INFO_ADMIN));
	/* The key is all that it lacks, and others' names are not in its way. */
	CHECK(raw_open("keyed", 7, 0) >= 0 && count_listed(7) == 1);
	ASSERT_EQ(-EEXIST, raw_create("keyed", 7));
	CHECK(raw_create("plain", 0) >= 0 && raw_create("keyed", 8) >= 0);
}

static void beside_owner(TESTER, int as_user, child_fn fn)
{
	pid_t owner = spawn(_metadata, own_two_regions, as_user);

	AWAIT(READY);
	reap(_metadata, spawn(_metadata, fn, 2));
	announce(DONE);
	reap(_metadata, owner);
}

static void be_another_user(TESTER, int index)
{
	CHECK(become_user(OWNER + 1));
	be_outsider(_metadata);
}

TEST(another_user_can_neither_open_nor_list)
{
	beside_owner(_metadata, 1, be_another_user);
}

static void be_root_elsewhere(TESTER, int index)
{
	CHECK(!unshare(CLONE_NEWIPC));
	be_outsider(_metadata);
}

TEST(nor_can_root_in_another_ipc_namespace)
{
	beside_owner(_metadata, 0, be_root_elsewhere);
}

static void be_root_of_a_user_namespace(TESTER, int index)
{
	CHECK(become_user(OWNER + 1) && !unshare(CLONE_NEWUSER));
	be_outsider(_metadata);
}

TEST(nor_can_root_of_a_user_namespace)
{
	beside_owner(_metadata, 1, be_root_of_a_user_namespace);
}

static void have_the_wrong_key(TESTER, int index)
{
	CHECK(become_user(OWNER));
	for (uint8_t key = 0; key <= 8; key += 8) {
		ASSERT_EQ(-EACCES, raw_open("keyed", key, 0));
		ASSERT_EQ(-EEXIST, raw_create("keyed", key));
		ASSERT_EQ(1, count_listed(key));
		check_out_of_reach(_metadata, shared->values[1], key);
	}
	ASSERT_EQ(-EACCES, raw_open("plain", 8, 0));
	CHECK(raw_open("plain", 0, 0) >= 0 && count_listed(7) == 2);
}

TEST(nor_can_the_owner_with_a_wrong_key)
{
	beside_owner(_metadata, 1, have_the_wrong_key);
}

static void be_admin(TESTER, int index)
{
	int holder = raw_open("keyed", 7, 0);

	ASSERT_EQ(2, count_listed(0));
	ASSERT_EQ(-ENOENT, raw_open("keyed", 0, 0));
	ASSERT_EQ(-ENOENT, raw_open("plain", 0, 0));
	OK(call(device(), BERTH_IOC_REMOVE, ARGS(remove, .select.id = shared->values[1])));
	ASSERT_EQ(-ENOENT, raw_open("keyed", 7, 0));
	CHECK(map(holder, PAGE, PROT_READ | PROT_WRITE) != MAP_FAILED);
}

TEST(the_admin_lists_and_removes_all_but_opens_none)
{
	beside_owner(_metadata, 1, be_admin);
}

static void try_new_namespace(TESTER, int index)
{
	CHECK(!unshare(CLONE_NEWIPC));
	ASSERT_EQ(-ENOENT, raw_open("plain", 0, 0));
}

TEST(a_namespace_that_has_ended_is_not_taken_for_a_new_one)
{
	CHECK(!unshare(CLONE_NEWIPC));
	raw_region(_metadata, "plain", 0, PAGE);
	CHECK(!unshare(CLONE_NEWIPC));
	for (int i = 0; i < 20; i++)
		run_processes(_metadata, 1, try_new_namespace);
}

TEST(the_node_is_closed_to_those_outside_its_group)
{
	struct berth_module *module;
	struct stat status;

	CHECK(!stat(BERTH_DEVICE_PATH, &status) && (status.st_mode & 0777) == 0660);
	CHECK(!setgroups(0, NULL) && !setresgid(OWNER, OWNER, OWNER) && !setuid(OWNER));
	FAILS(ENODEV, "add it to the group berth", berth_module_open(NULL, &module));
}

static void check_unwritable(TESTER, char *data)
{
	int memory = open("/proc/self/mem", O_RDWR | O_CLOEXEC);

	CHECK(data != MAP_FAILED);
	CHECK(mprotect(data, PAGE, PROT_READ | PROT_WRITE) && errno == EACCES);
	CHECK(madvise(data, PAGE, MADV_REMOVE));
	CHECK(memory >= 0 && pwrite(memory, "x", 1, (off_t)data) < 0);
	CHECK(mprotect(mremap(data, 0, PAGE, MREMAP_MAYMOVE), PAGE, PROT_WRITE) && errno == EACCES);
	/* This one maps the memfd itself again. */
	if (!syscall(SYS_remap_file_pages, data, PAGE, 0, 0, 0))
		CHECK(mprotect(data, PAGE, PROT_WRITE));
}

TEST(a_read_only_grant_cannot_be_upgraded)
{
	struct raw raw;
	char path[64], *data;
	int reader;

	CHECK(become_user(OWNER));
	raw = raw_region(_metadata, "name", 0, PAGE);
	reader = raw_open("name", 0, BERTH_IOC_F_READ_ONLY);
	data = map(reader, PAGE, PROT_READ);
	check_unwritable(_metadata, data);
	raw.data[0] = 5;
	ASSERT_EQ(5, data[0]);

	CHECK(map(reader, PAGE, PROT_READ | PROT_WRITE) == MAP_FAILED && errno == EACCES);
	ASSERT_EQ(-EACCES, PLAIN(reader, REOPEN, 0));
	ASSERT_EQ(-EACCES, PLAIN(reader, MEMFD, 0));
	ASSERT_EQ(-EACCES, raw_pin(reader, raw.data, PAGE, 0));
	ASSERT_EQ(-EACCES, call(reader, BERTH_IOC_REMOVE, ARGS(remove, .flags = 0)));
	snprintf(path, sizeof(path), "/proc/self/fd/%d", reader);
	CHECK(open(path, O_RDWR | O_CLOEXEC) < 0);
	snprintf(path, sizeof(path), "/proc/self/map_files/%lx-%lx", (long)data,
		 (long)(data + PAGE));
	CHECK(open(path, O_RDWR | O_CLOEXEC) < 0 && errno == EPERM);

	snprintf(path, sizeof(path), "/proc/self/fd/%d", raw.memfd);
	ASSERT_EQ(-EACCES, call(device(), BERTH_IOC_OPEN_MEMFD,
				ARGS(open_memfd, .memfd = open(path, O_RDONLY | O_CLOEXEC))));
}

TEST(a_write_seal_holds_through_a_writable_holder)
{
	struct raw raw = raw_region(_metadata, "name", 0, PAGE);
	int other = raw_open("name", 0, 0);

	CHECK(!fcntl(raw.memfd, F_ADD_SEALS, F_SEAL_FUTURE_WRITE));
	CHECK(map(other, PAGE, PROT_READ | PROT_WRITE) == MAP_FAILED && errno == EPERM);
	check_unwritable(_metadata, map(other, PAGE, PROT_READ));
	CHECK(madvise(raw.data, PAGE, MADV_REMOVE) && errno == EPERM);
	OK(raw_pin(raw.holder, raw.data, PAGE, BERTH_PIN_LASTING));
}

/* Sealing waits for pins, and a holder could map the memfd for writing meanwhile. */
TEST(a_memfd_is_never_both_adopted_and_sealed_against_all_writes)
{
	int holder = raw_create("", 0), memfd = new_memfd(PAGE, SIZE_SEALS, 0);

	ASSERT_EQ(-EPERM, raw_adopt(holder, new_memfd(PAGE, SIZE_SEALS | F_SEAL_WRITE, 0), 0));
	OK(raw_adopt(holder, memfd, 0));
	ASSERT_EQ(-EBUSY, raw_adopt(raw_create("", 0), memfd, 0));
	CHECK(fcntl(memfd, F_ADD_SEALS, F_SEAL_WRITE) && errno == EBUSY);
	close(holder);
	CHECK(!fcntl(memfd, F_ADD_SEALS, F_SEAL_WRITE));
}

static struct raw parents;

static void use_parents_holder(TESTER, int index)
{
	int own = PLAIN(parents.holder, REOPEN, 0);

	ASSERT_EQ(-EPERM, PLAIN(parents.holder, LEAVE, 0));
	ASSERT_EQ(-EPERM, PLAIN(parents.holder, PUBLISH, 0));
	ASSERT_EQ(-EPERM, call(parents.holder, BERTH_IOC_EVENTS, ARGS(events, .flags = 0)));
	ASSERT_EQ(-EPERM, raw_pin(parents.holder, parents.data, PAGE, 0));
	ASSERT_EQ(-EPERM, PLAIN(own, PUBLISH, 0));
	ASSERT_EQ(-EPERM, raw_pin(own, parents.data, PAGE, BERTH_PIN_LASTING));
	OK(raw_pin(own, parents.data, PAGE, 0));
}

TEST(another_process_cannot_act_as_the_holder_whose_fd_it_has)
{
	parents = raw_region(_metadata, "name", 0, PAGE);
	run_processes(_metadata, 1, use_parents_holder);
	CHECK(describe(_metadata, parents.holder).holders == 1 && !NOW(pinned_bytes));
}

TEST_HARNESS_MAIN
