/* SPDX-License-Identifier: MIT */
/* What cache.c asks of each contestant. All exit on failure, and one store is open at a time. */
#ifndef BERTH_BENCH_CACHE_H
#define BERTH_BENCH_CACHE_H

#include <stdbool.h>
#include <stddef.h>

#define CATEGORY "profile:plat=cuda;dev=NVIDIA H100 80GB HBM3;cap=9.0,drv=12040;runtime=12040:conv"
#define KEY_BYTES 60
#define VALUE_BYTES 160

/* Makes a store from a MegEngine file with the one category, and syncs it. */
void store_import(const char *path, const char *file);
void store_open(const char *path);
void store_close(void);
/* Valid until the next call; NULL for a miss or a value of another length. */
const void *store_get(const void *key);

#endif
