// SPDX-License-Identifier: MIT
/* Regions that a GPU reads and writes. */
#include "gpu/support.h"

/* Not a whole number of pages. */
#define BYTES (MIB + 100)

enum {
	ANSWERED
};

static struct berth_region *new_region(TESTER)
{
	struct berth_region *region = NULL;

	OK(berth_region_create(NULL, BYTES, NULL, &region));
	return region;
}

static char *address_on(TESTER, struct berth_region *region, int gpu)
{
	void *address = NULL;

	OK(berth_region_gpu_address(region, gpu, &address));
	return address;
}

static void share_region(TESTER, int index)
{
	int gpu = gpu_of(index), created;
	char *memory = new_device_memory(_metadata, gpu, BYTES), *address;
	struct berth_region *region = NULL;

	OK(berth_region_create_or_attach(unique_name(), BYTES, &created, NULL, PATIENCE, &region));
	address = address_on(_metadata, region, gpu);
	if (created) {
		fill_device(_metadata, gpu, memory, BYTES, 1);
		copy_now(_metadata, gpu, address, memory, BYTES);
		OK(berth_region_publish(region));
		AWAIT(ANSWERED);
		CHECK(has_pattern(berth_region_data(region), BYTES, 2));
	} else {
		copy_now(_metadata, gpu, memory, address, BYTES);
		CHECK(device_has(_metadata, gpu, memory, BYTES, 1));
		fill_device(_metadata, gpu, memory, BYTES, 2);
		copy_now(_metadata, gpu, berth_region_data(region), memory, BYTES);
		announce(ANSWERED);
	}
	berth_region_close(region);
}

TEST_GPU(the_gpus_of_two_processes_share_a_region)
{
	NEEDS(partial_pages);
	run_processes(_metadata, 2, share_region);
}

static struct berth_region *common;

static void ask_address(TESTER, int index)
{
	char *address = address_on(_metadata, common, gpu_of(index));
	char *memory = new_device_memory(_metadata, gpu_of(index), BYTES);

	CHECK(address == address_on(_metadata, common, gpu_of(index)));
	copy_now(_metadata, gpu_of(index), memory, address, BYTES);
	CHECK(device_has(_metadata, gpu_of(index), memory, BYTES, 3));
}

TEST_GPU(one_registration_serves_every_gpu_and_ends_with_the_region)
{
	struct gpu_pointer pointer;
	void *data;

	common = new_region(_metadata);
	data = berth_region_data(common);
	fill_pattern(data, BYTES, 3);
	run_threads(_metadata, 3, ask_address);
	CHECK(!on_stand_in() || get_knob(REGISTRATIONS) == 1);
	berth_region_close(common);
	OK(berth_gpu_locate(data, &pointer));
	CHECK(pointer.memory == GPU_MEMORY_PAGEABLE);
}

TEST_GPU(a_registration_that_the_program_made_stays_its_own)
{
	struct berth_region *region = new_region(_metadata);
	struct gpu *gpu = gpu_at(_metadata, 0);
	void *data = berth_region_data(region);

	OK(gpu_call(gpu, host_register, data, BYTES, false));
	FAILS(EEXIST, "", gpu_call(gpu, host_register, data, BYTES, false));
	address_on(_metadata, region, 0);
	OK(gpu_call(gpu, host_unregister, data));
	/* Now that the program has let go, the region registers itself. */
	fill_pattern(data, BYTES, 4);
	CHECK(device_has(_metadata, 0, address_on(_metadata, region, 0), BYTES, 4));
	berth_region_close(region);
}

TEST_GPU(a_read_only_mapping_is_registered_as_one_or_refused)
{
	struct berth_region_opts opts = { .size = sizeof(opts), .flags = BERTH_REGION_READ_ONLY };
	struct berth_region *region = new_region(_metadata), *reader = NULL;
	char *memory = new_device_memory(_metadata, 0, BYTES);
	void *address;

	NEEDS(partial_pages);
	fill_pattern(berth_region_data(region), BYTES, 5);
	OK(berth_region_attach_fd(berth_region_fd(region), &opts, &reader));
	if (gpu_at(_metadata, 0)->features & GPU_REGISTERS_READ_ONLY) {
		copy_now(_metadata, 0, memory, address_on(_metadata, reader, 0), BYTES);
		CHECK(device_has(_metadata, 0, memory, BYTES, 5));
	} else {
		FAILS(EOPNOTSUPP, "only a writable", berth_region_gpu_address(reader, 0, &address));
	}
	berth_region_close(reader);
	berth_region_close(region);
}

TEST_STAND_IN(a_region_whose_registration_fails_is_still_copied)
{
	struct berth_region *region = new_region(_metadata);
	char *memory = new_device_memory(_metadata, 0, BYTES);
	void *address;

	set_knob(FAIL_REGISTER, CODE_NO_MEMORY);
	FAILS(ENOMEM, "HostRegister gave 2", berth_region_gpu_address(region, 0, &address));
	CHECK_TEXT(berth_last_error(), "1048676 bytes with GPU 0");
	fill_pattern(berth_region_data(region), BYTES, 6);
	copy_now(_metadata, 0, memory, berth_region_data(region), BYTES);
	CHECK(device_has(_metadata, 0, memory, BYTES, 6));

	set_knob(FAIL_REGISTER, 0);
	CHECK(address_on(_metadata, region, 0) != berth_region_data(region));
	FAILS(ENOENT, "no GPU 4", berth_region_gpu_address(region, 4, &address));
	FAILS(EINVAL, "NULL", berth_region_gpu_address(NULL, 0, &address));
	berth_region_close(region);
	CHECK(!get_knob(REGISTRATIONS));
}

TEST_HARNESS_MAIN
