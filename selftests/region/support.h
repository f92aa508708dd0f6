/* SPDX-License-Identifier: MIT */
/* What the tests of regions share. */
#ifndef BERTH_TEST_REGION_SUPPORT_H
#define BERTH_TEST_REGION_SUPPORT_H

#include "support/test.h"

#define OPTS(...) \
	(&(struct berth_region_opts){ .size = sizeof(struct berth_region_opts), __VA_ARGS__ })

static inline struct berth_region_info region_info(TESTER, const struct berth_region *region)
{
	struct berth_region_info info = { .size = sizeof(info) };

	OK(berth_region_get_info(region, &info));
	return info;
}

#endif
