// SPDX-License-Identifier: MIT
/* Loading a driver, what is said when that fails, its GPUs, and the caller's context. */
#include "gpu/support.h"

static struct berth_driver_info driver = { .size = sizeof(driver) };

static struct berth_gpu_info info_of(TESTER, int gpu)
{
	struct berth_gpu_info info = { .size = sizeof(info) };

	OK(berth_gpu_get_info(gpu, &info));
	return info;
}

/* Every call gives the same reason, and the host's paths go on working. */
static void check_refusal(TESTER, enum berth_driver_state state, const char *text)
{
	struct berth_gpu_info info = { .size = sizeof(info) };
	struct berth_region *region = NULL;
	struct gpu_pointer pointer;
	void *memory;

	OK(berth_driver_get_info(&driver));
	CHECK_TEXT(driver.lacks, text);
	CHECK(driver.state == state && !driver.gpus && !berth_gpu_is_loaded());
	FAILS(ENODEV, text, berth_gpu_get_info(0, &info));
	FAILS(ENODEV, text, berth_gpu_alloc(0, 1, &memory));
	FAILS(ENODEV, text, berth_gpu_locate(&memory, &pointer));
	OK(berth_region_create(NULL, 4096, NULL, &region));
	FAILS(ENODEV, text, berth_region_gpu_address(region, 0, &memory));
	fill_pattern(berth_region_data(region), 4096, 1);
	berth_region_close(region);
}

TEST_GPU(each_gpu_has_an_identity_of_its_own)
{
	struct berth_gpu_info info = { .size = sizeof(info) };
	struct gpu_id stranger = { .bus_id = "0000:00:00.0" };

	OK(berth_driver_get_info(&driver));
	CHECK(driver.state == BERTH_DRIVER_READY && driver.gpus == gpu_count() && driver.version);
	CHECK(!*driver.lacks && !access(driver.library, R_OK));
	for (int i = 0; i < driver.gpus; i++) {
		info = info_of(_metadata, i);
		CHECK(*info.name && info.memory_bytes > MIB && info.capability_major);
		CHECK(strlen(info.bus_id) >= 12 && !strpbrk(info.bus_id, "ABCDEF"));
		CHECK(on_hip() || strlen(info.uuid) == 40);
		CHECK(berth_gpu_find(&gpu_at(_metadata, i)->id) == gpu_at(_metadata, i));
	}
	CHECK(!berth_gpu_find(&stranger));
	FAILS(ENOENT, "there is no GPU", berth_gpu_get_info(driver.gpus, &info));
	FAILS(ENOENT, "there is no GPU -1", berth_gpu_get_info(-1, &info));
}

TEST_STAND_IN(an_ordinal_is_private_but_the_identity_is_not)
{
	set_knob(GPUS, 8);
	setenv(on_hip() ? "ROCR_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES",
	       on_hip() ? "1,6,3" : "6,GPU-04c0ffee,9,0", 1);
	setenv("HIP_VISIBLE_DEVICES", "1,0", 1);
	CHECK(berth_gpu_count() == 2);
	CHECK(!strcmp(info_of(_metadata, 0).bus_id, "0000:da:00.0"));
	CHECK(!strcmp(info_of(_metadata, 1).bus_id, "0000:04:00.0"));
	CHECK(!strcmp(info_of(_metadata, 0).uuid,
		      on_hip() ? "GPU-dac0ffee01234567"
			       : "GPU-dac0ffee-0000-0123-4567-89abcdef0000"));
}

TEST_ON(the_parts_of_a_gpu_share_its_bus_id_but_not_a_uuid, ON_CUDA)
{
	set_knob(MIG, 1);
	CHECK(!strcmp(info_of(_metadata, 0).bus_id, info_of(_metadata, 1).bus_id));
	CHECK_TEXT(info_of(_metadata, 1).uuid, "MIG-04c0ffee");
	CHECK(berth_gpu_find(&gpu_at(_metadata, 1)->id)->ordinal == 1);
}

TEST(bus_ids_are_read_as_numbers)
{
	static const char *const bad[] = {
		"", "3b:00.0", "0000:3b:00", "0000:3b:00.0 x", "0000:100:00.0", "FFFFFFFF:FF:FF.0"
	};
	char bus_id[16];

	OK(berth_abi_bus_id("00000000:3B:00.0", bus_id));
	CHECK(!strcmp(bus_id, "0000:3b:00.0"));
	OK(berth_abi_bus_id("10000:E1:1F.7", bus_id));
	CHECK(!strcmp(bus_id, "10000:e1:1f.7"));
	for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
		FAILS(EIO, "as a bus id", berth_abi_bus_id(bad[i], bus_id));
}

static int count_contexts(TESTER)
{
	int count = 0;

	if (on_stand_in())
		return get_knob(CONTEXTS);
	for (int i = 0; i < berth_gpu_count(); i++) {
		int device = gpu_at(_metadata, i)->device, active = 0;
		unsigned int flags;

		OK(cuda_extra.cuDevicePrimaryCtxGetState(device, &flags, &active));
		count += active;
	}
	return count;
}

TEST_GPU(only_a_gpu_that_is_used_gets_a_context)
{
	struct gpu_pointer pointer;
	struct gpu *gpu;

	if (on_hip() && !on_stand_in())
		SKIP(return, "HIP does not tell which GPUs it has set up");
	for (int i = 0; i < gpu_count(); i++)
		info_of(_metadata, i);
	OK(berth_gpu_locate(&pointer, &pointer));
	OK(berth_gpu_of_stream(NULL, &gpu));
	CHECK(count_contexts(_metadata) == 0);
	berth_gpu_free(gpu_count() - 1, new_device_memory(_metadata, gpu_count() - 1, 1));
	CHECK(count_contexts(_metadata) == 1);
}

/* The thread's context or device, its capture mode, and HIP's last error, as one number. */
static uint64_t thread_state(TESTER)
{
	int mode = CU_STREAM_CAPTURE_MODE_GLOBAL, device = 0;
	CUcontext context = NULL;

	gpu_at(_metadata, 0);
	if (on_hip()) {
		OK(hip_extra.hipPeekAtLastError());
		OK(berth_hip.hipGetDevice(&device));
		OK(berth_hip.hipThreadExchangeStreamCaptureMode(&mode));
	} else {
		OK(berth_cuda.cuCtxGetCurrent(&context));
		OK(berth_cuda.cuThreadExchangeStreamCaptureMode(&mode));
	}
	return mix_bits((uintptr_t)context + device) + mode;
}

#define UNDISTURBED(call)                                 \
	do {                                              \
		call;                                     \
		CHECK(thread_state(_metadata) == before); \
	} while (0)

static void use_gpu(TESTER, int gpu)
{
	uint64_t before = thread_state(_metadata);
	struct berth_region *region = NULL;
	void *memory, *stream, *address;
	struct gpu_pointer pointer;
	struct gpu *found;

	OK(berth_region_create(NULL, 4096, NULL, &region));
	UNDISTURBED(OK(berth_gpu_alloc(gpu, 4096, &memory)));
	UNDISTURBED(FAILS(ENOMEM, "gave 2 (", berth_gpu_alloc(gpu, MAX_BYTES, &address)));
	UNDISTURBED(OK(berth_gpu_stream_create(gpu, &stream)));
	UNDISTURBED(OK(berth_gpu_of_stream(stream, &found)));
	UNDISTURBED(OK(berth_gpu_locate(memory, &pointer)));
	UNDISTURBED(OK(berth_gpu_locate(&pointer, &pointer)));
	UNDISTURBED(OK(berth_region_gpu_address(region, gpu, &address)));
	UNDISTURBED(OK(berth_gpu_copy(gpu, memory, berth_region_data(region), 4096, stream)));
	UNDISTURBED(OK(berth_gpu_stream_wait(gpu, stream, PATIENCE)));
	UNDISTURBED(berth_gpu_enable_peer(gpu, 0));
	UNDISTURBED(berth_gpu_stream_close(gpu, stream));
	UNDISTURBED(berth_gpu_free(gpu, memory));
	UNDISTURBED(berth_region_close(region));
}

TEST_GPU(no_call_disturbs_the_callers_context)
{
	use_gpu(_metadata, gpu_count() - 1);
	make_current(_metadata, gpu_count() / 2);
	use_gpu(_metadata, gpu_count() - 1);
	use_gpu(_metadata, 0);
}

static void use_in_thread(TESTER, int index)
{
	use_gpu(_metadata, gpu_of(index / 2));
}

TEST_GPU(threads_may_race_to_the_first_use)
{
	run_threads(_metadata, 4, use_in_thread);
}

TEST_STAND_IN(a_context_that_cannot_be_made_is_tried_again)
{
	uint64_t before = thread_state(_metadata);
	void *memory;

	set_knob(FAIL_CONTEXT, CODE_NO_MEMORY);
	UNDISTURBED(FAILS(ENOMEM, "gave 2", berth_gpu_alloc(1, 1, &memory)));
	set_knob(FAIL_CONTEXT, 0);
	OK(berth_gpu_alloc(1, 1, &memory));
}

static struct berth_region *parents_region;
static struct gpu *parents_gpu;

static void be_refused(TESTER, int index)
{
	struct gpu_stream *stream;

	check_refusal(_metadata, BERTH_DRIVER_FORKED, "forked after the GPU driver had started");
	FAILS(ENODEV, "forked", gpu_call(parents_gpu, stream_create, &stream));
	berth_region_close(parents_region);
}

TEST_GPU(a_forked_child_is_refused_and_the_parent_goes_on)
{
	void *address;

	parents_gpu = gpu_at(_metadata, 0);
	OK(berth_region_create(NULL, 4096, NULL, &parents_region));
	OK(berth_region_gpu_address(parents_region, 0, &address));
	reap(_metadata, spawn(_metadata, be_refused, 0));
	fill_pattern(berth_region_data(parents_region), 4096, 3);
	CHECK(device_has(_metadata, 0, address, 4096, 3));
	berth_region_close(parents_region);
}

static void be_refused_by_cuda(TESTER, int index)
{
	check_refusal(_metadata, BERTH_DRIVER_FAILED, "a child forked after its parent used CUDA");
}

TEST_ON(a_child_of_a_program_that_used_cuda_is_told_so, ON_CUDA)
{
	OK(((int (*)(unsigned int))dlsym(stand_in, "cuInit"))(0));
	reap(_metadata, spawn(_metadata, be_refused_by_cuda, 0));
}

static const struct failure {
	enum test_driver driver;
	int code;
	int version;
	enum berth_driver_state state;
	const char *text;
} failures[] = {
	{ STAND_IN_CUDA, 34, 12080, BERTH_DRIVER_STUB, "libcuda.so.1 is the toolkit's stub" },
	{ STAND_IN_CUDA, 100, 12080, BERTH_DRIVER_NO_DEVICE, "needs access to /dev/nvidia" },
	{ STAND_IN_CUDA, 802, 12080, BERTH_DRIVER_NOT_READY, "nvidia-fabricmanager" },
	{ STAND_IN_CUDA, 803, 12080, BERTH_DRIVER_MISMATCH, "kernel's driver (cuInit gave 803)" },
	{ STAND_IN_CUDA, 804, 12080, BERTH_DRIVER_MISMATCH, "use the host's library" },
	{ STAND_IN_CUDA, 999, 12080, BERTH_DRIVER_FAILED, "cuInit gave 999 (unknown" },
	{ STAND_IN_CUDA, 0, 11040, BERTH_DRIVER_TOO_OLD, "CUDA 11.4, and berth needs 11.7" },
	{ STAND_IN_HIP, 100, 50221153, BERTH_DRIVER_NO_DEVICE, "needs access to /dev/kfd" },
	{ STAND_IN_HIP, 100, 60241134, BERTH_DRIVER_NO_DEVICE, "needs access to /dev/kfd" },
	{ STAND_IN_HIP, 35, 60241134, BERTH_DRIVER_MISMATCH, "kernel's driver (hipInit gave 35)" },
	{ STAND_IN_HIP, 2, 60241134, BERTH_DRIVER_FAILED, "hipInit gave 2 (hipErrorOutOfMemory)" },
	{ STAND_IN_HIP, 0, 50120531, BERTH_DRIVER_TOO_OLD, "HIP 5.1, and berth needs 5.2" },
};

static void fail_to_start(TESTER, int index)
{
	set_knob(FAIL_INIT, failures[index].code);
	set_knob(VERSION, failures[index].version);
	check_refusal(_metadata, failures[index].state, failures[index].text);
}

TEST_STAND_IN(each_failure_to_start_has_its_own_message)
{
	for (size_t i = 0; i < ARRAY_SIZE(failures); i++)
		if (failures[i].driver == test_driver)
			reap(_metadata, spawn(_metadata, fail_to_start, i));
}

TEST_GPU(a_variable_that_hides_every_gpu_is_named)
{
	setenv(on_hip() ? "ROCR_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES", "-1", 1);
	setenv("BERTH_GPU", on_hip() ? "hip" : "cuda", 1);
	check_refusal(_metadata, BERTH_DRIVER_NO_DEVICE, "_VISIBLE_DEVICES=\"-1\"");
}

TEST_STAND_IN(a_fault_is_final_and_says_so)
{
	void *stream = new_stream(_metadata, 0);

	set_knob(FAIL_ALL, CODE_FAULT);
	FAILS(EIO, "only a new process", berth_gpu_stream_wait(0, stream, PATIENCE));
}

static void count_warning(void *context, enum berth_log_level level, const char *message)
{
	snprintf(shared->text, sizeof(shared->text), "%s", message);
	announce(0);
}

TEST_STAND_IN(a_release_that_fails_is_logged_unless_the_driver_is_unloading)
{
	char *memory = new_device_memory(_metadata, 0, 1);

	berth_log_set(count_warning, NULL);
	berth_gpu_free(0, memory + 1);
	CHECK_TEXT(shared->text, "cannot free GPU memory");
	set_knob(FAIL_ALL, CODE_UNLOADING);
	berth_gpu_free(0, memory);
	CHECK(announced(0) == 1);
}

TEST_HARNESS_MAIN
