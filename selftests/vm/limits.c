// SPDX-License-Identifier: MIT
/* Each limit refuses, says so, and charges nothing. */
#include <sys/resource.h>

#include "guest.h"

enum {
	READY
};

/* Children hold until this closes. A signal would not reach them once we are another user. */
static int lifeline[2];

static struct berth_region *region;

static int create(size_t bytes, uint32_t flags)
{
	return berth_region_create(NULL, bytes, OPTS(.flags = flags), &region);
}

static void check_pin_refused(TESTER, enum berth_ioc_limit limit, uint64_t allowed, uint64_t used,
			      const char *text)
{
	size_t bytes = (allowed > used ? allowed - used : 0) + PAGE;
	struct raw raw = raw_region(_metadata, "", 0, bytes);
	struct berth_ioc_pin *pin = ARGS(pin, .address = (uintptr_t)raw.data, .bytes = bytes);
	struct berth_ioc_info before = module_info(_metadata);
	struct berth_region_info info;

	ASSERT_EQ(-EDQUOT, call(raw.holder, BERTH_IOC_PIN, pin));
	ASSERT_EQ(limit, pin->refusal.limit);
	CHECK(pin->refusal.allowed == allowed && pin->refusal.used == used);
	ASSERT_EQ(before.refusals + 1, NOW(refusals));

	FAILS(EDQUOT, text, create(bytes, BERTH_REGION_STRICT));
	OK(create(bytes, 0));
	info = region_info(_metadata, region);
	ASSERT_EQ(BERTH_REGION_IS_ADOPTED, info.flags);
	CHECK_TEXT(info.fallbacks, text);
	ASSERT_EQ(before.pinned_bytes, NOW(pinned_bytes));
	/* What is left is still there to be had. */
	if (allowed > used)
		OK(raw_pin(raw.holder, raw.data, allowed - used, 0));
	close(raw.holder);
}

/* In the cgroup "pod-a" as root if @uid is 0. */
static void hold_a_megabyte(TESTER, int uid)
{
	CHECK(enter_cgroup("pod-a") && (!uid || become_user(uid)));
	OK(create(MIB, BERTH_REGION_STRICT));
	announce(READY);
	close(lifeline[1]);
	is_readable(lifeline[0], -1);
}

static void start_holding(TESTER, int uid)
{
	int others = announced(READY);

	CHECK(others || !pipe(lifeline));
	spawn(_metadata, hold_a_megabyte, uid);
	EVENTUALLY(announced(READY) > others);
}

TEST(memlock_counts_all_of_a_users_processes_and_no_others)
{
	start_holding(_metadata, 100);
	start_holding(_metadata, 101);
	CHECK(limit_memlock(2 * MIB) && become_user(100));
	check_pin_refused(_metadata, BERTH_LIMIT_MEMLOCK, 2 * MIB, MIB, "memlock limit of 2097152");
}

TEST(cap_ipc_lock_waives_it_and_uses_none_of_it)
{
	CHECK(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 64 * KIB, 64 * KIB }));
	OK(create(4 * MIB, BERTH_REGION_STRICT));
	CHECK(limit_memlock(64 * KIB));
	check_pin_refused(_metadata, BERTH_LIMIT_MEMLOCK, 64 * KIB, 0, "CAP_IPC_LOCK");
}

TEST(a_user_namespace_gives_no_such_capability)
{
	CHECK(limit_memlock(64 * KIB) && become_user(100) && !unshare(CLONE_NEWUSER));
	check_pin_refused(_metadata, BERTH_LIMIT_MEMLOCK, 64 * KIB, 0, "memlock limit of 65536");
}

TEST(the_admin_can_grant_more)
{
	SET(user_grant_bytes, "3M");
	start_holding(_metadata, 100);
	CHECK(limit_memlock(0) && become_user(100));
	check_pin_refused(_metadata, BERTH_LIMIT_USER_GRANT, 3 * MIB, MIB, "user_grant_bytes");
}

TEST(the_hosts_total_holds_for_root_and_can_be_lowered)
{
	start_holding(_metadata, 100);
	SET(max_pinned_bytes, "2048K");
	check_pin_refused(_metadata, BERTH_LIMIT_PINNED, 2 * MIB, MIB, "max_pinned_bytes");
	SET(max_pinned_bytes, "4096");
	check_pin_refused(_metadata, BERTH_LIMIT_PINNED, PAGE, MIB, "max_pinned_bytes");
}

TEST(each_cgroup_has_its_own_total_which_holds_for_root)
{
	SET(max_cgroup_bytes, "3M");
	start_holding(_metadata, 0);
	start_holding(_metadata, 100);
	CHECK(enter_cgroup("pod-a"));
	check_pin_refused(_metadata, BERTH_LIMIT_CGROUP, 3 * MIB, 2 * MIB, "max_cgroup_bytes");
	CHECK(enter_cgroup("pod-b"));
	check_pin_refused(_metadata, BERTH_LIMIT_CGROUP, 3 * MIB, 0, "max_cgroup_bytes");
}

TEST(a_refund_goes_to_the_cgroup_that_paid_even_if_it_is_gone)
{
	SET(max_cgroup_bytes, "1M");
	CHECK(enter_cgroup("brief"));
	OK(create(MIB, BERTH_REGION_STRICT));
	CHECK(enter_cgroup("pod-b") && !rmdir("/sys/fs/cgroup/brief"));
	berth_region_close(region);
	check_pin_refused(_metadata, BERTH_LIMIT_CGROUP, MIB, 0, "max_cgroup_bytes");
}

TEST(a_pin_in_a_huge_page_is_charged_for_all_of_it)
{
	struct berth_ioc_pin *pin = ARGS(pin, .bytes = 2 * PAGE);
	int holder;

	OK(berth_region_create(NULL, 4 * MIB,
			       OPTS(.flags = BERTH_REGION_STRICT | BERTH_REGION_NO_PIN,
				    .pages = BERTH_PAGES_TRANSPARENT),
			       &region));
	holder = berth_region_event_fd(region);
	pin->address = (uintptr_t)berth_region_data(region) + 2 * MIB - PAGE;

	SET(max_pinned_bytes, "3M");
	ASSERT_EQ(-EDQUOT, call(holder, BERTH_IOC_PIN, pin));
	CHECK(pin->refusal.limit == BERTH_LIMIT_PINNED && !pin->refusal.used && !NOW(pinned_bytes));
	SET(max_pinned_bytes, "4M");
	OK(call(holder, BERTH_IOC_PIN, pin));
	ASSERT_EQ(4 * MIB, NOW(pinned_bytes));
	ASSERT_EQ(2 * PAGE, describe(_metadata, holder).pinned_bytes);
}

static void check_creation_refused(TESTER, enum berth_ioc_limit limit, const char *text)
{
	struct berth_ioc_create *args = ARGS(create, .flags = 0);
	uint64_t before = NOW(regions);
	struct berth_region *other;

	ASSERT_EQ(-EDQUOT, call(device(), BERTH_IOC_CREATE, args));
	ASSERT_EQ(limit, args->refusal.limit);
	FAILS(EDQUOT, text, create(PAGE, BERTH_REGION_STRICT));

	/* The library goes on as it would without the module. */
	OK(berth_region_create(unique_name(), PAGE, NULL, &region));
	OK(berth_region_publish(region));
	ASSERT_EQ(BERTH_REGION_IS_PINNED, region_info(_metadata, region).flags);
	CHECK_TEXT(region_info(_metadata, region).fallbacks, text);
	OK(berth_region_attach(unique_name(), NULL, PATIENCE, &other));
	ASSERT_EQ(before, NOW(regions));

	setenv("BERTH_MODULE", "require", 1);
	FAILS(EDQUOT, text, create(PAGE, 0));
}

TEST(each_user_has_a_number_of_regions)
{
	int first;

	SET(max_user_regions, "2");
	start_holding(_metadata, 100);
	first = raw_create("", 0);
	CHECK(first >= 0 && raw_create("", 0) >= 0);
	check_creation_refused(_metadata, BERTH_LIMIT_REGIONS, "max_user_regions");
	close(first);
	CHECK(raw_create("", 0) >= 0);
}

TEST(draining_refuses_new_regions_and_opens_old_ones)
{
	struct berth_region *other;

	raw_region(_metadata, "old", 0, PAGE);
	SET(draining, "1");
	CHECK((NOW(state) & BERTH_INFO_DRAINING) && raw_open("old", 0, 0) >= 0);
	check_creation_refused(_metadata, BERTH_LIMIT_DRAINING, "draining");
	/* A name that went to a socket meanwhile is still taken. */
	SET(draining, "0");
	FAILS(EEXIST, "exists", berth_region_create(unique_name(), PAGE, NULL, &other));
}

TEST(persistent_bytes_are_none_by_default)
{
	const struct berth_region_opts *opts = OPTS(.flags = BERTH_REGION_PERSISTENT, .key = KEY);
	struct berth_ioc_adopt *adopt = ARGS(adopt, .flags = BERTH_ADOPT_PERSISTENT,
					     .memfd = new_memfd(2 * PAGE, SIZE_SEALS, 0));
	int holder = raw_create("raw", 7);

	OK(berth_region_create("name", PAGE, opts, &region));
	CHECK_TEXT(region_info(_metadata, region).fallbacks, "max_persistent_bytes");
	ASSERT_EQ(BERTH_REGION_IS_ADOPTED | BERTH_REGION_IS_PINNED,
		  region_info(_metadata, region).flags);
	berth_region_close(region);

	SET(max_persistent_bytes, "8K");
	OK(berth_region_create("name", PAGE, opts, &region));
	ASSERT_EQ(-EDQUOT, call(holder, BERTH_IOC_ADOPT, adopt));
	CHECK(adopt->refusal.limit == BERTH_LIMIT_PERSISTENT && adopt->refusal.used == PAGE);
	ASSERT_EQ(PAGE, NOW(persistent_bytes));
	berth_region_close(region);
	OK(call(holder, BERTH_IOC_ADOPT, adopt));
}

TEST(pages_past_the_end_of_the_memfd_are_persistent_bytes_too)
{
	int holder = raw_create("name", 7), memfd = new_memfd(PAGE, 0, 0);

	CHECK(!fallocate(memfd, FALLOC_FL_KEEP_SIZE, 0, 4 * MIB));
	CHECK(!fcntl(memfd, F_ADD_SEALS, SIZE_SEALS));
	SET(max_persistent_bytes, "1M");
	ASSERT_EQ(-EDQUOT, raw_adopt(holder, memfd, BERTH_ADOPT_PERSISTENT));
	SET(max_persistent_bytes, "4M");
	OK(raw_adopt(holder, memfd, BERTH_ADOPT_PERSISTENT));
	ASSERT_EQ(4 * MIB, NOW(persistent_bytes));
}

TEST(a_parameter_takes_a_size_and_nothing_else)
{
	static const char *const wrong[] = { "-1",
					     "1.5G",
					     "G",
					     "12x",
					     "1GG",
					     "16777216T",
					     "\n",
					     "99999999999999999999",
					     "0000000000000000000000000001" };

	SET(max_cgroup_bytes, "3G\n");
	for (size_t i = 0; i < ARRAY_SIZE(wrong); i++)
		CHECK(!write_setting(PARAMETER(max_cgroup_bytes), wrong[i]));
	ASSERT_EQ(3072 * MIB, NOW(max_cgroup_bytes));
}

TEST_HARNESS_MAIN
