// SPDX-License-Identifier: MIT
/* Sets, and the lists that name them. */
#include "support/test.h"

static void check_list(TESTER, const char *list, const char *expected, int count)
{
	struct berth_set *set;
	char text[64];

	OK(berth_set_create(list, &set));
	ASSERT_EQ(strlen(expected), berth_set_format(set, text, sizeof(text)));
	ASSERT_STREQ(expected, text);
	ASSERT_EQ(count, berth_set_count(set));
	berth_set_close(set);
}

TEST(lists_are_read_as_the_kernel_reads_them)
{
	check_list(_metadata, NULL, "", 0);
	check_list(_metadata, "\n", "", 0);
	check_list(_metadata, "0,2-3", "0,2-3", 3);
	check_list(_metadata, "7,1, 0\r\n", "0-1,7", 3);
	check_list(_metadata, "0,8,250-255", "0,8,250-255", 8);
	check_list(_metadata, "0-9:2/4", "0-1,4-5,8-9", 6);
	check_list(_metadata, "63-64,1048575", "63-64,1048575", 3);
}

TEST(bad_lists_are_quoted)
{
	static const char *const lists[] = { "0-1x",
					     "1-0",
					     "0x1",
					     "-1",
					     "0-",
					     "0-1-9",
					     "0-7:2",
					     "0-7:3/2",
					     "0-7:0/0",
					     "1048576",
					     "0-99999999999999999999999",
					     "a" };
	struct berth_set *set;

	for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
		FAILS(EINVAL, lists[i], berth_set_create(lists[i], &set));
}

TEST(formatting_never_overruns)
{
	struct berth_set *set;
	char text[8] = "xxxxxxx";

	OK(berth_set_create("10-20,30,40", &set));
	ASSERT_EQ(11, berth_set_format(set, NULL, 0));
	ASSERT_EQ(11, berth_set_format(set, text, 4));
	CHECK(!memcmp(text, "10-\0xxx", 8));
	FAILS(ERANGE, "-1", berth_set_add(set, -1));
	FAILS(ERANGE, "1048576", berth_set_add(set, BERTH_SET_MAX + 1));
	berth_set_close(set);
}

TEST(random_changes_match_an_array)
{
	static bool model[5000];
	uint64_t random = test_seed();
	struct berth_set *set;
	int found = -1;

	OK(berth_set_create(NULL, &set));
	for (int step = 0; step < 20000; step++) {
		int id = (int)random_size(&random, ARRAY_SIZE(model));

		ASSERT_EQ(model[id], berth_set_has(set, id));
		model[id] = next_random(&random) % 3;
		if (model[id])
			OK(berth_set_add(set, id));
		else
			berth_set_remove(set, id);
	}
	for (int id = 0; id < (int)ARRAY_SIZE(model); id++) {
		found = model[id] ? berth_set_next(set, found) : found;
		ASSERT_EQ(model[id], found == id);
	}
	ASSERT_EQ(-1, berth_set_next(set, found));
	ASSERT_EQ(-1, berth_set_next(set, INT32_MAX));
	berth_set_close(set);
}

TEST_HARNESS_MAIN
