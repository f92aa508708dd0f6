/* SPDX-License-Identifier: MIT */
/* C++ exceptions, for tests in C. */
#ifndef BERTH_TEST_POOL_THROW_H
#define BERTH_TEST_POOL_THROW_H

#ifdef __cplusplus
extern "C" {
#endif

void throw_number(int number);
/* Returns the number that @fn threw, or 0. */
int catch_number(void (*fn)(void));

#ifdef __cplusplus
}
#endif

#endif
