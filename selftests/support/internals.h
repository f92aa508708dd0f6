/* SPDX-License-Identifier: MIT */
/* The library's own headers, for tests that look inside. Include it after test.h. */
#ifndef BERTH_TEST_INTERNALS_H
#define BERTH_TEST_INTERNALS_H

/* The harness defines these too. */
#undef ARRAY_SIZE
#undef __printf

#include "lib/comm/channel/channel.h"
#include "lib/comm/internal.h"

#endif
