// SPDX-License-Identifier: MIT
/* Parallel loops over ranges and tiles. */
#include "support.h"

#define MOST 5000

static unsigned char visits[MOST];
static size_t rows, columns, tile_rows, tile_columns;

/* Plain counts: two threads with one worker index would be a race. */
static int visit_range(void *arg, const struct berth_task *task, size_t begin, size_t end)
{
	REQUIRE(begin < end && end <= rows && task->worker < berth_pool_threads(pool));
	REQUIRE(!tile_rows || (begin % tile_rows == 0 && (end % tile_rows == 0 || end == rows)));
	for (size_t i = begin; i < end; i++)
		visits[i]++;
	shared->values[task->worker] += end - begin;
	return 0;
}

static bool is_side(size_t at, size_t length, size_t side, size_t whole)
{
	if (!side)
		return !at && length == whole;
	return at % side == 0 && at < whole && length == (whole - at < side ? whole - at : side);
}

static int visit_tile(void *arg, const struct berth_task *task, const struct berth_tile *tile)
{
	REQUIRE(is_side(tile->row, tile->rows, tile_rows, rows));
	REQUIRE(is_side(tile->column, tile->columns, tile_columns, columns));
	for (size_t row = tile->row; row < tile->row + tile->rows; row++)
		for (size_t i = 0; i < tile->columns; i++)
			visits[row * columns + tile->column + i]++;
	shared->values[task->worker] += tile->rows * tile->columns;
	return 0;
}

static void check_visits(TESTER, size_t count)
{
	size_t sum = 0;

	for (size_t i = 0; i < MOST; i++)
		CHECK(visits[i] == (i < count));
	for (size_t i = 0; i < ARRAY_SIZE(shared->values); i++)
		sum += shared->values[i];
	ASSERT_EQ(count, sum);
	memset(visits, 0, sizeof(visits));
	memset(shared->values, 0, sizeof(shared->values));
}

TEST(every_item_and_every_tile_is_visited_once)
{
	static const int sizes[] = { 1, 2, 3, 7, 256 };
	uint64_t random = test_seed();

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		OPEN(.threads = sizes[i]);
		for (int round = 0; round < (SANITIZED ? 40 : 400); round++) {
			const struct berth_work_opts *opts = round % 4 ? NULL : STATIC;

			rows = random_size(&random, MOST);
			tile_rows = random_size(&random, 100);
			OK(berth_pool_for(pool, rows, tile_rows, visit_range, NULL, opts));
			check_visits(_metadata, rows);

			rows = random_size(&random, 70);
			columns = random_size(&random, 70);
			tile_columns = random_size(&random, 100);
			OK(berth_pool_for_tiles(pool, rows, columns, tile_rows, tile_columns,
						visit_tile, NULL, opts));
			check_visits(_metadata, rows * columns);
		}
	}
}

static int note_share(void *arg, const struct berth_task *task, size_t begin, size_t end)
{
	REQUIRE(task->worker == task->index);
	REQUIRE(begin == 25U * task->worker && end == begin + 25);
	return note(arg, task);
}

TEST(a_static_loop_gives_each_worker_its_own_share)
{
	OPEN(.threads = 4);
	for (int i = 0; i < 50; i++)
		OK(berth_pool_for(pool, 100, 0, note_share, NULL, STATIC));
	CHECK(notes[0].runs == 50 && notes[3].runs == 50);
}

static int add_length(void *arg, const struct berth_task *task, size_t begin, size_t end)
{
	REQUIRE(begin < end && begin % *(size_t *)arg == 0);
	shared->values[task->worker] += end - begin;
	return 0;
}

TEST(counts_near_the_limit_do_not_overflow)
{
	static const size_t counts[] = { UINT32_MAX - 1, UINT32_MAX, (size_t)UINT32_MAX + 1,
					 SIZE_MAX - 1, SIZE_MAX };
	static size_t grains[] = { 1, 7, SIZE_MAX / 2 + 1, SIZE_MAX };

	OPEN(.threads = 2);
	for (size_t i = 0; i < ARRAY_SIZE(counts) * ARRAY_SIZE(grains); i++) {
		size_t count = counts[i / ARRAY_SIZE(grains)],
		       *grain = &grains[i % ARRAY_SIZE(grains)];

		shared->values[0] = shared->values[1] = 0;
		OK(berth_pool_for(pool, count, *grain, add_length, grain, NULL));
		ASSERT_EQ(count, shared->values[0] + shared->values[1]);
	}
	FAILS(EOVERFLOW, "too many tiles",
	      berth_pool_for_tiles(pool, SIZE_MAX, 2, 1, 1, visit_tile, NULL, NULL));
	FAILS(EINVAL, "NULL", berth_pool_for(pool, 1, 0, NULL, NULL, NULL));
	FAILS(EINVAL, "NULL", berth_pool_for_tiles(pool, 1, 1, 0, 0, NULL, NULL, NULL));
}

static int stall_at_the_start(void *arg, const struct berth_task *task, size_t begin, size_t end)
{
	for (size_t i = begin; i < end; i++)
		announce(0);
	REQUIRE(begin || (end < 50 && reaches(0, 1000)));
	return 0;
}

TEST(the_rest_of_a_stalled_workers_share_is_stolen)
{
	OPEN(.threads = 3);
	OK(berth_pool_for(pool, 1000, 0, stall_at_the_start, NULL, NULL));
}

/* The first tile fails, and the others are slow until that has been heard of. */
static int fail_first(void *arg, const struct berth_task *task, const struct berth_tile *tile)
{
	announce(0);
	REQUIRE(!tile->row || reaches(1, 1));
	return tile->row ? 0 : berth_task_fail(-EDOM, "the first");
}

static void announce_failure(void *context, int index, int code, const char *message)
{
	announce(1);
}

TEST(a_failure_ends_a_loop_early)
{
	OPEN(.threads = 3);
	for (uint32_t flags = 0; flags <= BERTH_WORK_STATIC; flags++) {
		shared->flags[0] = shared->flags[1] = 0;
		FAILS(EDOM, "the first",
		      berth_pool_for_tiles(
			      pool, 10000, 1, 1, 1, fail_first, NULL,
			      WORK_OPTS(.flags = flags, .on_failure = announce_failure)));
		CHECK(announced(0) <= 3);
	}
}

static int meet_in_loop(void *arg, const struct berth_task *task, size_t begin, size_t end)
{
	return berth_task_barrier(task);
}

static int loop_within(void *arg, const struct berth_task *task, size_t begin, size_t end)
{
	for (size_t i = begin; i < end; i++) {
		uint64_t before = shared->values[task->worker];

		REQUIRE(!berth_pool_for(pool, 10, 0, add_length, &(size_t){ 1 }, NULL));
		REQUIRE(!berth_pool_for(pool, 0, 0, meet_in_loop, NULL, NULL));
		REQUIRE(shared->values[task->worker] == before + 10);
	}
	return 0;
}

TEST(loops_nest_and_have_no_barrier)
{
	OPEN(.threads = 3);
	OK(berth_pool_for(pool, 100, 0, loop_within, NULL, STATIC));
	OK(berth_pool_for(pool, 100, 0, loop_within, NULL, NULL));
	ASSERT_EQ(2000, shared->values[0] + shared->values[1] + shared->values[2]);
	FAILS(EDEADLK, "a loop has no barrier",
	      berth_pool_for(pool, 100, 0, meet_in_loop, NULL, NULL));
}

TEST_HARNESS_MAIN
