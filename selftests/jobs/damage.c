// SPDX-License-Identifier: MIT
/* What a status file holds, and status files that are damaged. */
#include <sched.h>
#include <sys/mount.h>

#include "support.h"

#include "support/internals.h"

#define RANKS 5

static int open_status_file(TESTER, size_t bytes)
{
	int fd = memfd_create(STATUS_FILE_LABEL, MFD_CLOEXEC);

	CHECK(fd >= 0 && !ftruncate(fd, bytes));
	return fd;
}

static struct record_header valid_header(enum berth_job_kind kind, int rank)
{
	struct record_header header = {
		.magic = RECORD_MAGIC,
		.version = RECORD_VERSION,
		.record_bytes = align_up(rank_record_bytes(RANKS), RECORD_ALIGNMENT),
		.kind = kind,
		.id = getpid(), /* records with one id are grouped, even across tests */
		.pid = getpid(),
		.rank = rank,
		.ranks = RANKS,
	};

	snprintf(header.name, sizeof(header.name), "%s", unique_name());
	return header;
}

static void check_operation(TESTER, const struct berth_operation_info *info)
{
	CHECK(strlen(info->name) < 32 && info->peer >= -1 && info->peer < RANKS &&
	      info->error <= 0);
	CHECK(info->duration_ns >= 0 && info->duration_ns <= info->age_ns);
	CHECK(info->first_member >= 0 && info->first_member < RANKS);
	ASSERT_EQ(-1, berth_set_next(info->waiting_for, RANKS - 1));
}

static void check_rank_at(TESTER, int job, int index, const struct berth_rank_info *rank)
{
	struct berth_operation_info operation = { .size = sizeof(operation) };
	struct berth_traffic_info traffic = { .size = sizeof(traffic) };

	CHECK(rank->state >= BERTH_RANK_RUNNING && rank->state <= BERTH_RANK_HIDDEN);
	CHECK(rank->pid >= 0 && rank->own_pid >= 0 && strlen(rank->host) < 46);
	for (int i = 0; !berth_jobs_current(snapshot, job, index, i, &operation); i++)
		check_operation(_metadata, &operation);
	for (int i = 0; !berth_jobs_history(snapshot, job, index, i, &operation); i++)
		check_operation(_metadata, &operation);
	for (int i = 0; !berth_jobs_traffic(snapshot, job, index, i, &traffic); i++)
		CHECK(traffic.peer < RANKS && strlen(traffic.transport) < 6);
}

/* Few values of a byte make the indices and kinds in the body valid more often. */
static void write_random_record(TESTER, int fd, int rank, uint64_t *state)
{
	struct record_header header =
		valid_header(1 + next_random(state) % 4 / 2 * (1 + rank % 2), rank);
	unsigned int limit = next_random(state) % 2 ? 256 : OPERATION_KINDS;
	unsigned char *record = malloc(header.record_bytes);

	CHECK(record);
	for (size_t i = 0; i < header.record_bytes; i++)
		record[i] = next_random(state) % limit;
	header.operations = next_random(state);
	header.tables_written = next_random(state);
	memset(header.group, 'g', sizeof(header.group));
	memcpy(record, &header, sizeof(header));
	ASSERT_EQ(header.record_bytes,
		  pwrite(fd, record, header.record_bytes, rank * header.record_bytes));
	free(record);
}

TEST(random_contents_stay_within_bounds)
{
	struct berth_rank_info rank = { .size = sizeof(rank) };
	struct berth_job_info job = { .size = sizeof(job) };
	int fd = open_status_file(_metadata, 0);
	uint64_t state = test_seed();

	for (int round = 0; round < (SLOWED ? 8 : 40); round++) {
		for (int i = 0; i < RANKS - 2; i++)
			write_random_record(_metadata, fd, i, &state);
		CHECK(take_snapshot() > 0);
		for (int i = 0; !berth_jobs_job(snapshot, i, &job); i++) {
			ASSERT_EQ(BERTH_NAME_MAX, strlen(job.group));
			for (int j = 0; !berth_jobs_rank(snapshot, i, j, &rank); j++)
				check_rank_at(_metadata, i, j, &rank);
		}
	}
	drop_snapshot();
}

/* Returns how many jobs are listed when the file has @header, and @bytes that are allocated. */
static int count_with(TESTER, struct record_header header, size_t bytes, size_t file_bytes)
{
	int fd = open_status_file(_metadata, file_bytes), count;

	CHECK(!fallocate(fd, 0, 0, bytes));
	ASSERT_EQ(sizeof(header), pwrite(fd, &header, sizeof(header), 0));
	count = take_snapshot();
	close(fd);
	return count;
}

#define COUNT_IF(field, value)                                        \
	({                                                            \
		struct record_header header = valid;                  \
                                                                      \
		header.field = (value);                               \
		count_with(_metadata, header, valid.record_bytes, 0); \
	})

TEST(a_record_with_a_bad_header_or_a_short_file_is_left_out)
{
	struct record_header valid = valid_header(BERTH_JOB_KIND_JOB, 0);
	struct berth_jobs_info info = { .size = sizeof(info) };

	ASSERT_EQ(1, COUNT_IF(rank, RANKS - 1));
	ASSERT_EQ(0, COUNT_IF(rank, RANKS));
	ASSERT_EQ(0, COUNT_IF(rank, -1));
	ASSERT_EQ(0, COUNT_IF(ranks, BERTH_RANKS_MAX));
	ASSERT_EQ(0, COUNT_IF(ranks, INT32_MAX));
	ASSERT_EQ(0, COUNT_IF(kind, 9));
	ASSERT_EQ(0, COUNT_IF(pid, getpid() + 1));
	ASSERT_EQ(0, COUNT_IF(record_bytes, 0));
	ASSERT_EQ(0, COUNT_IF(record_bytes, RECORD_ALIGNMENT));
	ASSERT_EQ(0, COUNT_IF(record_bytes, 1U << 31));
	ASSERT_EQ(0, count_with(_metadata, valid, 2 * RECORD_ALIGNMENT, 0));
	ASSERT_EQ(1, count_with(_metadata, valid, valid.record_bytes, (size_t)1 << 40));

	ASSERT_EQ(0, COUNT_IF(version, RECORD_VERSION + 1));
	OK(berth_jobs_get_info(snapshot, &info));
	CHECK(berth_set_has(info.unreadable_pids, getpid()));
	drop_snapshot();
}

static bool mount_scratch(void)
{
	return !unshare(CLONE_NEWNS) && !mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) &&
	       !mount("scratch", "/tmp", "tmpfs", 0, NULL) && !chdir("/tmp");
}

/* A file at the top of a detached mount has the same path in /proc as a memfd of that name. */
static void hold_a_fifo_with_the_name(TESTER, int index)
{
	const char *name = "memfd:" STATUS_FILE_LABEL;
	char path[32], target[64] = "";
	int fd;

	CHECK(mount_scratch() && !mkfifo(name, 0600));
	fd = open(name, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	CHECK(fd >= 0 && !unlink(name) && !umount2("/tmp", MNT_DETACH));
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	CHECK(readlink(path, target, sizeof(target) - 1) > 0);
	ASSERT_STREQ("/memfd:" STATUS_FILE_LABEL " (deleted)", target);
	announce(READY);
	AWAIT(DONE);
}

TEST(a_fifo_that_has_the_files_name_does_not_block)
{
	if (!is_possible(mount_scratch))
		SKIP(return, "a mount namespace cannot be made here");
	start_processes(_metadata, 1, hold_a_fifo_with_the_name);
	AWAIT(READY);
	ASSERT_EQ(0, take_snapshot());
	end_processes(_metadata, 1);
}

static bool record_has(const struct berth_comm *comm, const void *bytes, size_t count)
{
	const struct rank_record *record = comm->worker->activity.record;

	return memmem(record, record->header.record_bytes, bytes, count);
}

TEST(a_record_holds_no_payload_and_no_key)
{
	static const char payload[] = "what the ranks tell each other";
	struct berth_comm_opts opts = job_opts(0, 1);
	char buffer[sizeof(payload)];
	struct berth_comm *comm;
	struct key key;

	opts.key = TEST_KEY;
	comm = join_with(_metadata, opts);
	OK(berth_send(comm, 0, payload, sizeof(payload), NULL, PATIENCE));
	OK(berth_recv(comm, 0, buffer, sizeof(buffer), NULL, NULL, PATIENCE));
	OK(berth_broadcast(comm, buffer, sizeof(buffer), 0, NULL, PATIENCE));
	OK(berth_key_read(&key, TEST_KEY, false));
	CHECK(record_has(comm, unique_name(), strlen(unique_name())));
	CHECK(!record_has(comm, payload, 8) && !record_has(comm, TEST_KEY, 8) &&
	      !record_has(comm, key.bytes, 8));
	berth_comm_close(comm);
}

TEST_HARNESS_MAIN
