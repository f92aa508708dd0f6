// SPDX-License-Identifier: MIT
/* Keys and categories. */
#include "support.h"

#define LIST(...) ((int64_t[]){ __VA_ARGS__ })
#define LAYOUT(type, count, ...)                                                     \
	((struct berth_profile_layout){ .size = sizeof(struct berth_profile_layout), \
					.dtype = (type),                             \
					.dimensions = (count),                       \
					__VA_ARGS__ })
#define DEVICE(...) \
	(&(struct berth_profile_device){ .size = sizeof(struct berth_profile_device), __VA_ARGS__ })

static char key[256], category[BERTH_CACHE_CATEGORY_MAX + 1];
static size_t key_bytes;

static int make_key(struct berth_profile_layout layout, const char *params)
{
	memset(key, 0, sizeof(key));
	return berth_profile_key(&layout, 1, params, strlen(params), key, sizeof(key), &key_bytes);
}

#define KEY_IS(expected, layout) \
	(OK(make_key(layout, "")), CHECK_TEXT(key, expected), CHECK(key_bytes == strlen(expected)))

TEST(strides_appear_only_when_not_contiguous)
{
	KEY_IS("2,3;Float32|", LAYOUT("Float32", 2, .shape = LIST(2, 3)));
	KEY_IS("2,3;Float32|", LAYOUT("Float32", 2, .shape = LIST(2, 3), .strides = LIST(3, 1)));
	KEY_IS("2,3;1,2;Float32|",
	       LAYOUT("Float32", 2, .shape = LIST(2, 3), .strides = LIST(1, 2)));
	KEY_IS(";Float32|", LAYOUT("Float32", 0));
	KEY_IS("2,1,3;Int8|", LAYOUT("Int8", 3, .shape = LIST(2, 1, 3), .strides = LIST(3, 99, 1)));
	KEY_IS("4,2;0,-1;Bool|", LAYOUT("Bool", 2, .shape = LIST(4, 2), .strides = LIST(0, -1)));
	KEY_IS("0,3;3,1;Byte|", LAYOUT("Byte", 2, .shape = LIST(0, 3), .strides = LIST(3, 1)));
	KEY_IS("2,0,3;0,3,1;Byte|", LAYOUT("Byte", 3, .shape = LIST(2, 0, 3)));
	KEY_IS("9223372036854775807;-9223372036854775808;Uint8|",
	       LAYOUT("Uint8", 1, .shape = LIST(INT64_MAX), .strides = LIST(INT64_MIN)));
	KEY_IS("2,3;QuantizedS4|", LAYOUT("QuantizedS4", 2, .shape = LIST(2, 3),
					  .strides = LIST(4, 1), .row_alignment = 2));
	KEY_IS("2,3;3,1;QuantizedS4|", LAYOUT("QuantizedS4", 2, .shape = LIST(2, 3),
					      .strides = LIST(3, 1), .row_alignment = 2));
}

TEST(parameters_follow_the_layouts_as_they_are)
{
	static const char expected[] = "8;Float16|;Int32|\0\1\0|";
	/* As a later release's, so the array has a longer stride. */
	struct {
		struct berth_profile_layout known;
		uint64_t future;
	} layouts[] = { { LAYOUT("Float16", 1, .shape = LIST(8)), 0 }, { LAYOUT("Int32", 0), 0 } };
	const struct berth_profile_layout *first = &layouts->known;

	layouts[0].known.size = sizeof(*layouts);
	FAILS(EINVAL, "element 1", berth_profile_key(first, 2, NULL, 0, key, 256, &key_bytes));
	layouts[1].known.size = sizeof(*layouts);
	FAILS(EMSGSIZE, "21 bytes", berth_profile_key(first, 2, "\0\1\0|", 4, key, 20, &key_bytes));
	CHECK(key_bytes == 21 && !key[20]);
	OK(berth_profile_key(first, 2, "\0\1\0|", 4, key, 21, &key_bytes));
	CHECK(key_bytes == sizeof(expected) - 1 && !memcmp(key, expected, key_bytes));
}

TEST(no_two_problems_share_a_key)
{
	FAILS(EINVAL, "another problem", make_key(LAYOUT("Int8", 0), "2,3;Float32|"));
	FAILS(EINVAL, "another problem", make_key(LAYOUT("Int8", 0), "2;-1;Bool|more"));
	FAILS(EINVAL, "dtype", make_key(LAYOUT("Int8|;Int8", 0), ""));
	FAILS(EINVAL, "dtype", make_key(LAYOUT("1", 0), ""));
	OK(make_key(LAYOUT("Int8", 0), "2,3;4|"));
	OK(make_key(LAYOUT("Int8", 0), ";Float32"));
}

TEST(impossible_layouts_are_refused)
{
	FAILS(EINVAL, "dtype", make_key(LAYOUT(NULL, 0), ""));
	FAILS(EINVAL, "no shape", make_key(LAYOUT("Int8", 1), ""));
	FAILS(EINVAL, "size of -1", make_key(LAYOUT("Int8", 1, .shape = LIST(-1)), ""));
	FAILS(EINVAL, "2^63", make_key(LAYOUT("Int8", 2, .shape = LIST(INT64_MAX, 2)), ""));
	OK(make_key(LAYOUT("Int8", 7, .shape = LIST(1, 1, 1, 1, 1, 1, 1)), ""));
	FAILS(EINVAL, "8 dimensions",
	      make_key(LAYOUT("Int8", 8, .shape = LIST(1, 1, 1, 1, 1, 1, 1, 1)), ""));
}

static int make_category(const struct berth_profile_device *device)
{
	return berth_profile_category(device, "op", category, sizeof(category));
}

static void pretend_cpu(TESTER, const char *cpuinfo)
{
	CHECK(write_file(scratch_folder(), "proc/cpuinfo", "%s", cpuinfo));
	setenv("BERTH_SYSROOT", scratch_folder(), 1);
}

TEST(cpu_category_has_model_instruction_set_and_threads)
{
	CHECK(keep_cpus(1));
	OK(make_category(NULL));
	CHECK_TEXT(category, ";threads=1:op");

	pretend_cpu(_metadata, "processor\t: 0\ncpu family\t: 6\nmodel\t\t: 143\n"
			       "model name\t: Made-up Xeon \nflags\t\t: fpu avx512fx avx2 avx\n\n"
			       "processor\t: 1\nmodel\t\t: 1\n");
	OK(make_category(DEVICE(.threads = 8)));
	ASSERT_STREQ("profile:plat=cpu;dev=Made-up Xeon/6/143;isa=avx+avx2;threads=8:op", category);
	pretend_cpu(_metadata,
		    "Features\t: fp asimd sve\nCPU implementer\t: 0x41\nCPU part\t: 0xd4f");
	OK(make_category(NULL));
	ASSERT_STREQ("profile:plat=cpu;dev=0x41/0xd4f;isa=asimd+sve;threads=1:op", category);

	pretend_cpu(_metadata, "processor\t: 0\n");
	FAILS(ENODEV, "name", make_category(NULL));
	FAILS(ENODEV, "isa", make_category(DEVICE(.name = "x")));
	OK(make_category(DEVICE(.name = "a;isa=b:c%", .isa = "own")));
	ASSERT_STREQ("profile:plat=cpu;dev=a%3Bisa=b%3Ac%25;isa=own;threads=1:op", category);
	FAILS(EINVAL, "set the platform", make_category(DEVICE(.driver_version = 12040)));
}

static const struct berth_profile_device gpu = { .size = sizeof(gpu),
						 .platform = BERTH_PLATFORM_CUDA,
						 .name = "Made-up GPU",
						 .capability_major = 8,
						 .driver_version = 12040,
						 .runtime_version = 12020 };

TEST(gpu_category_has_one_fixed_set_of_facts)
{
	struct berth_profile_device device = gpu;

	OK(make_category(&device));
	ASSERT_STREQ("profile:plat=cuda;dev=Made-up GPU;cap=8.0,drv=12040;runtime=12020:op",
		     category);
	FAILS(EMSGSIZE, "needs 69", berth_profile_category(&device, "op", key, 68));
	OK(berth_profile_category(&device, "op", key, 69));
	device.platform = BERTH_PLATFORM_HIP;
	OK(make_category(&device));
	ASSERT_STREQ("profile:plat=rocm;dev=Made-up GPU;cap=8.0,drv=12040;runtime=12020:op",
		     category);
	device.threads = 1;
	FAILS(EINVAL, "no threads", make_category(&device));
	device.driver_version = 0;
	FAILS(EINVAL, "driver_version is not given", make_category(&device));
	device.platform = 3;
	FAILS(EINVAL, "no platform 3", make_category(&device));
}

TEST(upgrade_misses_and_keeps_the_old_entries)
{
	struct berth_profile_device devices[] = { gpu, gpu, gpu, gpu, gpu };
	struct berth_cache *cache = OPEN(DB, 0);
	size_t bytes, value;

	devices[1].driver_version++;
	devices[2].runtime_version++;
	devices[3].capability_minor++;
	devices[4].name = "Other GPU";
	for (size_t i = 0; i < ARRAY_SIZE(devices); i++) {
		OK(make_category(&devices[i]));
		FAILS(ENOENT, "", berth_cache_get(cache, category, "k", 1, NULL, 0, &bytes, 0));
		OK(berth_cache_put(cache, category, "k", 1, &i, sizeof(i), 0));
	}
	OK(berth_cache_refresh(cache));
	for (size_t i = 0; i < ARRAY_SIZE(devices); i++) {
		OK(make_category(&devices[i]));
		OK(berth_cache_get(cache, category, "k", 1, &value, sizeof(value), &bytes, 0));
		ASSERT_EQ(i, value);
	}
	berth_cache_close(cache);
}

TEST_HARNESS_MAIN
