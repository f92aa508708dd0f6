// SPDX-License-Identifier: MIT
/* Communicators and channels on the module. */
#include "guest.h"
#include "support/job.h"

TEST_JOB(queues_windows_and_long_messages_are_pinned_while_they_last, 2)
{
	struct berth_window *window;
	uint64_t before;
	char *own;

	ASSERT_EQ(BERTH_COMM_IS_ADOPTED | BERTH_COMM_IS_PINNED,
		  comm_info(_metadata, comm).flags &
			  (BERTH_COMM_IS_ADOPTED | BERTH_COMM_IS_PINNED));
	SEND(!rank, 100, rank);
	RECV(!rank, 100, !rank);
	BARRIER();
	before = NOW(pinned_bytes);
	CHECK(before == comm_info(_metadata, comm).shared_bytes && NOW(regions) == 1);
	BARRIER();

	window = new_window(_metadata, comm, 2 * MIB, &own);
	ASSERT_EQ(comm_info(_metadata, comm).shared_bytes, NOW(pinned_bytes));
	BARRIER();
	berth_window_close(window);
	BARRIER();
	ASSERT_EQ(before, NOW(pinned_bytes));
	BARRIER();

	/* The second outgrows the first, whose pin must go with it. */
	for (size_t bytes = 2 * MIB; !rank && bytes <= 4 * MIB; bytes *= 2) {
		OK(berth_send_reserve(comm, 1, bytes, (void **)&own, NULL, PATIENCE));
		OK(berth_send_discard(comm, 1));
		ASSERT_EQ(before + bytes, NOW(pinned_bytes));
	}
	BARRIER();
}

static void join_from_a_container(TESTER, int rank)
{
	struct berth_comm_opts opts = job_opts(rank, 2);
	struct berth_comm *comm;

	CHECK(!unshare(CLONE_NEWIPC | CLONE_NEWNET) && become_user(1000 + rank));
	FAILS(ETIMEDOUT, "to join", berth_comm_join(&opts, 10 * BRIEFLY, &comm));
	opts.key = KEY;
	comm = join_with(_metadata, opts);
	SEND(!rank, 5000, rank);
	RECV(!rank, 5000, !rank);
	berth_comm_close(comm);
}

TEST(containers_meet_by_a_key_and_not_without)
{
	run_processes(_metadata, 2, join_from_a_container);
}

TEST(a_job_named_as_anothers_group_is_apart_from_it)
{
	struct berth_comm_opts opts = job_opts(0, 1);

	opts.job = "a/b";
	join_with(_metadata, opts);
	opts.job = "a";
	opts.group = "b";
	join_with(_metadata, opts);
	ASSERT_EQ(2, NOW(regions));
}

TEST(one_without_the_module_is_told_why_it_finds_nothing)
{
	struct berth_region *region, *holder, *other;
	int created;

	OK(berth_region_create("in-the-module", PAGE, NULL, &region));
	OK(berth_region_publish(region));
	setenv("BERTH_MODULE", "off", 1);
	FAILS(ENODEV, "is in the kernel module",
	      berth_region_attach("in-the-module", NULL, PATIENCE, &other));
	FAILS(ENODEV, "is in the kernel module",
	      berth_region_create_or_attach("in-the-module", PAGE, &created, NULL, PATIENCE,
					    &other));
	FAILS(ETIMEDOUT, "does not use the kernel module",
	      berth_region_attach("nowhere", NULL, BRIEFLY, &other));

	/* It is told for as long as any holder is left. */
	unsetenv("BERTH_MODULE");
	OK(berth_region_attach("in-the-module", NULL, PATIENCE, &holder));
	berth_region_close(region);
	setenv("BERTH_MODULE", "off", 1);
	FAILS(ENODEV, "is in the kernel module",
	      berth_region_attach("in-the-module", NULL, PATIENCE, &other));

	/* The other way round works, as it must when the module is loaded late. */
	OK(berth_region_create("on-a-socket", PAGE, NULL, &region));
	OK(berth_region_publish(region));
	FAILS(EOPNOTSUPP, "adopted", berth_region_ring(region));
	unsetenv("BERTH_MODULE");
	OK(berth_region_attach("on-a-socket", NULL, PATIENCE, &other));
	ASSERT_EQ(1, NOW(regions));
}

TEST(a_reader_without_the_module_is_told_why_it_finds_no_channel)
{
	struct berth_channel *writer, *reader;

	OK(berth_channel_create(NULL, &writer));
	setenv("BERTH_MODULE", "off", 1);
	FAILS(ENOENT, "does not use the kernel module",
	      berth_channel_attach(berth_channel_handle(writer), NULL, BERTH_FOREVER, &reader));
	berth_channel_close(writer);
}

/* The last rank has no module, and comes once the others wait in the module. */
static void join_after_the_module(TESTER, int rank)
{
	struct berth_comm_opts opts = job_opts(rank, 3);
	struct berth_comm *comm;

	opts.key = KEY;
	/* Only rank 1 can be seen from the last rank's network namespace. */
	if (rank == 0)
		CHECK(!unshare(CLONE_NEWNET));
	else
		EVENTUALLY(NOW(regions) == 1 && NOW(holders) >= (uint64_t)rank);
	if (rank == 2)
		setenv("BERTH_MODULE", "off", 1);
	FAILS(ENODEV, "rank 2 of job", berth_comm_join(&opts, PATIENCE, &comm));
	CHECK_TEXT(berth_last_error(), "does not use the kernel module");
}

TEST(a_rank_without_the_module_fails_a_join_that_has_begun_in_the_module)
{
	run_processes(_metadata, 3, join_after_the_module);
}

static struct berth_comm_opts newcomer_opts(void)
{
	struct berth_comm_opts opts = job_opts(1, 2);

	opts.key = KEY;
	return opts;
}

static struct berth_comm *join_alone(TESTER)
{
	struct berth_comm_opts opts = job_opts(0, 1);

	opts.key = KEY;
	return join_with(_metadata, opts);
}

TEST(a_newcomer_without_the_module_is_told_that_its_job_has_it)
{
	struct berth_comm_opts opts = newcomer_opts();
	struct berth_comm *comm = join_alone(_metadata), *joined;

	ASSERT_EQ(0, berth_comm_newcomers(comm, NULL));
	setenv("BERTH_MODULE", "off", 1);
	FAILS(ENODEV, "this process does not use the kernel module",
	      berth_comm_join_running(&opts, PATIENCE, &joined));
	berth_comm_close(comm);
}

static void wait_in_the_module_first(TESTER, int index)
{
	struct berth_comm_opts opts = newcomer_opts();
	struct berth_comm *comm;

	if (index) {
		FAILS(ENODEV, "job does not use the kernel module",
		      berth_comm_join_running(&opts, PATIENCE, &comm));
		announce(0);
		return;
	}
	setenv("BERTH_MODULE", "off", 1);
	comm = join_alone(_metadata);
	EVENTUALLY(NOW(regions) == 1);
	EVENTUALLY(!berth_comm_newcomers(comm, NULL) && announced(0));
	berth_comm_close(comm);
}

TEST(a_newcomer_with_the_module_is_told_that_its_job_lacks_it)
{
	run_processes(_metadata, 2, wait_in_the_module_first);
}

static void meet_in_a_folder(RANK)
{
	CHECK(comm_info(_metadata, comm).flags & BERTH_COMM_IS_ADOPTED);
	CHECK(NOW(regions) == 1 && NOW(holders) == 2);
	BARRIER();
}

TEST(a_job_that_meets_in_a_folder_is_adopted_too)
{
	setenv("BERTH_SOCKET_DIR", scratch_folder(), 1);
	setenv("BERTH_JOB_KEY", KEY, 1);
	run_job(_metadata, 2, meet_in_a_folder, -1);
}

TEST(a_channel_is_pinned_once_for_all_its_readers)
{
	struct berth_channel_opts opts = { .size = sizeof(opts),
					   .flags = BERTH_CHANNEL_STRICT,
					   .key = KEY };
	struct berth_channel_info info = { .size = sizeof(info) };
	struct berth_channel *writer, *reader;
	uint64_t pinned;

	OK(berth_channel_create(&opts, &writer));
	pinned = NOW(pinned_bytes);
	CHECK(!unshare(CLONE_NEWIPC | CLONE_NEWNET));
	OK(berth_channel_attach(berth_channel_handle(writer), &opts, PATIENCE, &reader));
	OK(berth_channel_get_info(reader, &info));
	ASSERT_EQ(BERTH_CHANNEL_IS_ADOPTED | BERTH_CHANNEL_IS_PINNED, info.flags);
	CHECK(pinned > MIB && NOW(pinned_bytes) == pinned);
}

TEST_HARNESS_MAIN
