// SPDX-License-Identifier: MIT
/* A profile's category, with the GPU's facts taken from its driver. */
#include "gpu/support.h"

static char category[BERTH_CACHE_CATEGORY_MAX + 1];

#define make_category(...)                                                                   \
	berth_profile_category(                                                              \
		&(struct berth_profile_device){ .size = sizeof(struct berth_profile_device), \
						__VA_ARGS__ },                               \
		"op", category, sizeof(category))

TEST_GPU(it_is_spelt_as_if_the_caller_had_given_them)
{
	struct berth_driver_info driver = { .size = sizeof(driver) };
	struct berth_gpu_info gpu = { .size = sizeof(gpu) };
	char given[sizeof(category)];

	OK(berth_driver_get_info(&driver));
	OK(berth_gpu_get_info(driver.gpus - 1, &gpu));
	OK(make_category(.platform = driver.platform, .name = gpu.name,
			 .capability_major = gpu.capability_major,
			 .capability_minor = gpu.capability_minor, .driver_version = driver.version,
			 .runtime_version = 7));
	memcpy(given, category, sizeof(given));
	OK(make_category(.flags = BERTH_PROFILE_DEVICE_GPU, .gpu = driver.gpus - 1,
			 .runtime_version = 7));
	ASSERT_STREQ(given, category);
	CHECK(!on_stand_in() || !get_knob(CONTEXTS));
}

TEST_ON(cudas_runtime_counts_once_the_program_has_loaded_it, ON_CUDA)
{
	FAILS(EINVAL, "runtime_version is not given",
	      make_category(.flags = BERTH_PROFILE_DEVICE_GPU));
	load_stand_in(_metadata, "cudart", "libcudart.so.12");
	OK(make_category(.flags = BERTH_PROFILE_DEVICE_GPU));
	ASSERT_STREQ("profile:plat=cuda;dev=Stand-in CUDA GPU;cap=8.6,drv=12080;runtime=12040:op",
		     category);
}

TEST_ON(the_callers_facts_win_and_must_fit, ON_HIP)
{
	OK(make_category(.flags = BERTH_PROFILE_DEVICE_GPU, .name = "Mine", .capability_major = 3));
	ASSERT_STREQ("profile:plat=rocm;dev=Mine;cap=3.0,drv=60241134;runtime=60241134:op",
		     category);
	FAILS(EINVAL, "not of platform",
	      make_category(.flags = BERTH_PROFILE_DEVICE_GPU, .platform = BERTH_PLATFORM_CUDA));
	FAILS(ENOENT, "no GPU 4", make_category(.flags = BERTH_PROFILE_DEVICE_GPU, .gpu = 4));
	FAILS(EINVAL, "BERTH_PROFILE_DEVICE_GPU is not set", make_category(.gpu = 1));
	FAILS(E2BIG, "reserved", make_category(.reserved = 1));
}

TEST_HARNESS_MAIN
