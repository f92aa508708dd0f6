// SPDX-License-Identifier: MIT
/* Channels and regions. */
#include <sys/resource.h>

#include "support.h"

static struct berth_job_info first_job(TESTER)
{
	struct berth_job_info info = { .size = sizeof(info) };

	OK(berth_jobs_job(snapshot, 0, &info));
	return info;
}

TEST(a_region_is_listed_once_with_each_of_its_handles)
{
	struct berth_region_opts opts = { .size = sizeof(opts), .flags = BERTH_REGION_READ_ONLY };
	struct berth_region *created, *by_name, *by_fd;

	OK(berth_region_create(unique_name(), MIB, NULL, &created));
	OK(berth_region_publish(created));
	OK(berth_region_attach(unique_name(), &opts, PATIENCE, &by_name));
	OK(berth_region_attach_fd(berth_region_fd(created), NULL, &by_fd));
	ASSERT_EQ(1, take_snapshot());
	CHECK(first_job(_metadata).kind == BERTH_JOB_KIND_REGION &&
	      first_job(_metadata).bytes == MIB);
	CHECK(rank_at(2).pid == getpid() && !rank_at(3).state);
	berth_region_leave(created);
	berth_region_close(by_fd);
	ASSERT_EQ(1, take_snapshot());
	CHECK(rank_at(0).pid == getpid() && !rank_at(1).state);
	berth_region_close(by_name);
	ASSERT_EQ(0, take_snapshot());
	berth_region_close(created);
	drop_snapshot();
}

TEST(the_records_of_a_process_take_one_fd_and_reuse_their_space)
{
	struct berth_region *first, *regions[8];
	int fds = count_fds(), for_one;

	OK(berth_region_create(NULL, KIB, NULL, &first));
	for_one = count_fds() - fds - 1;
	for (size_t i = 0; i < ARRAY_SIZE(regions); i++)
		OK(berth_region_create(NULL, KIB, NULL, &regions[i]));
	ASSERT_EQ(fds + 1 + 9 * for_one, count_fds());
	berth_region_close(regions[3]);
	OK(berth_region_create(unique_name(), 2 * KIB, NULL, &regions[3]));
	CHECK(take_snapshot() == 1 && first_job(_metadata).bytes == 2 * KIB);
	for (size_t i = 0; i < ARRAY_SIZE(regions); i++)
		berth_region_close(regions[i]);
	berth_region_close(first);
	CHECK(count_fds() == fds && !count_mappings());
	drop_snapshot();
}

static void keep_warning(void *arg, enum berth_log_level level, const char *text)
{
	if (strstr(text, "berth jobs"))
		snprintf(shared->text, sizeof(shared->text), "%s", text);
}

TEST(a_handle_works_without_a_record_and_logs_that)
{
	struct berth_region_opts opts = { .size = sizeof(opts), .flags = BERTH_REGION_NO_PIN };
	struct berth_region *region;
	struct rlimit usual;
	int ret;

	berth_log_set(keep_warning, NULL);
	CHECK(!getrlimit(RLIMIT_FSIZE, &usual));
	CHECK(!setrlimit(RLIMIT_FSIZE, &(struct rlimit){ KIB, usual.rlim_max }));
	ret = berth_region_create(unique_name(), KIB, &opts, &region);
	CHECK(!setrlimit(RLIMIT_FSIZE, &usual));
	OK(ret);
	CHECK_TEXT(shared->text, "ulimit -f");
	ASSERT_EQ(0, take_snapshot());
	berth_region_close(region);
	drop_snapshot();
}

#define MESSAGES 64

/* The writer is 0. Reader 2 stops after its first message. */
static void use_a_channel(TESTER, int index)
{
	struct berth_channel_opts opts = { .size = sizeof(opts),
					   .queue_bytes = 16 * KIB,
					   .first_readers = 2 };
	struct berth_channel *channel;
	static char message[KIB];

	if (!index) {
		OK(berth_channel_create(&opts, &channel));
		snprintf(shared->text, sizeof(shared->text), "%s", berth_channel_handle(channel));
	} else {
		EVENTUALLY(announced(READY) == index);
		OK(berth_channel_attach(shared->text, NULL, PATIENCE, &channel));
	}
	announce(READY);
	for (int i = 0; i < MESSAGES; i++) {
		if (index == 2 && i == 1)
			AWAIT(GO_ON);
		OK(index ? berth_channel_recv(channel, message, KIB, NULL, PATIENCE)
			 : berth_channel_send(channel, message, KIB, PATIENCE));
	}
	AWAIT(DONE);
	berth_channel_close(channel);
}

TEST(a_channels_writer_waits_for_its_slowest_reader)
{
	start_processes(_metadata, 3, use_a_channel);
	EVENTUALLY(announced(READY) == 3);
	EVENTUALLY(take_snapshot_of(_metadata, shared->text) == 1 && waits(0, "send", "2") &&
		   waits(1, "receive", "0") && is_running(2) && rank_at(2).operations == 1);
	CHECK(first_job(_metadata).kind == BERTH_JOB_KIND_CHANNEL &&
	      first_job(_metadata).bytes == 16 * KIB);
	ASSERT_EQ(rank_pids[2], rank_at(2).pid);
	announce(GO_ON);
	for (int i = 0; i < 3; i++)
		EVENTUALLY(take_snapshot_of(_metadata, shared->text) == 1 && is_running(i) &&
			   rank_at(i).operations == MESSAGES && rank_at(i).bytes == MESSAGES * KIB);
	end_processes(_metadata, 3);
}

TEST(a_reader_that_has_armed_its_fd_waits_for_the_writer)
{
	struct berth_channel *writer, *reader;

	OK(berth_channel_create(NULL, &writer));
	OK(berth_channel_attach(berth_channel_handle(writer), NULL, PATIENCE, &reader));
	CHECK(berth_channel_fd(reader) >= 0);
	OK(berth_channel_arm(reader));
	CHECK(take_snapshot_of(_metadata, berth_channel_handle(writer)) == 1 &&
	      waits(1, "receive", "0"));
	OK(berth_channel_send(writer, NULL, 0, PATIENCE));
	OK(berth_channel_recv(reader, NULL, 0, NULL, 0));
	CHECK(take_snapshot_of(_metadata, berth_channel_handle(writer)) == 1 && is_running(1));
	berth_channel_close(reader);
	berth_channel_close(writer);
	drop_snapshot();
}

TEST_HARNESS_MAIN
