// SPDX-License-Identifier: MIT
/* Which library is loaded, and the vendors' real ones on a host without their GPUs. */
#include "gpu/support.h"

#define STUB "/usr/local/cuda/lib64/stubs/libcuda.so"

static struct berth_driver_info driver = { .size = sizeof(driver) };

static void check_state(TESTER, const char *choice, enum berth_driver_state state, const char *text)
{
	setenv("BERTH_GPU", choice, 1);
	OK(berth_driver_get_info(&driver));
	CHECK_TEXT(driver.lacks, text);
	ASSERT_EQ(state, driver.state);
}

static bool has_mapped(const char *name)
{
	char *maps = berth_file_read("/proc/self/maps");
	bool found = !maps || strstr(maps, name);

	free(maps);
	return found;
}

static bool has_a_driver(void)
{
	return has_mapped("libcuda") || has_mapped("libamdhip") || has_mapped("libnvidia-ml");
}

TEST(gpus_can_be_turned_off)
{
	check_state(_metadata, "off", BERTH_DRIVER_OFF, "BERTH_GPU=off");
	CHECK(!has_a_driver() && driver.platform == BERTH_PLATFORM_CPU && !*driver.library);
}

TEST(a_malformed_choice_is_named)
{
	check_state(_metadata, "rocm", BERTH_DRIVER_FAILED, "BERTH_GPU");
	CHECK_TEXT(driver.lacks, "rocm");
}

static bool can_load_cuda(void)
{
	return dlopen("libcuda.so.1", RTLD_LAZY);
}

TEST(a_driver_that_is_not_installed_is_named)
{
	if (is_possible(can_load_cuda))
		SKIP(return, "this host has a libcuda.so.1");
	check_state(_metadata, "cuda", BERTH_DRIVER_ABSENT, "the loader finds no libcuda.so.1");
}

/* It has every symbol, so this also proves that each of berth's is spelt as the driver's. */
TEST(the_real_stub_is_told_from_a_driver)
{
	static const char *const symbols[] = { CUDA_CALLS(ABI_SYMBOL) NULL };
	void *stub = dlopen(STUB, RTLD_LAZY);
	struct cuda_calls calls;

	if (!stub)
		SKIP(return, "there is no " STUB);
	CHECK(!berth_abi_bind(stub, symbols, &calls));
	check_state(_metadata, "cuda", BERTH_DRIVER_STUB, STUB " is the toolkit's stub");
}

TEST_ON(the_real_stub_does_not_hide_the_other_vendors_gpus, ON_HIP)
{
	if (!dlopen(STUB, RTLD_LAZY))
		SKIP(return, "there is no " STUB);
	check_state(_metadata, "auto", BERTH_DRIVER_READY, "");
	CHECK(driver.platform == BERTH_PLATFORM_HIP && !*driver.lacks);
}

TEST(the_real_hip_runtime_says_that_it_has_no_device)
{
	if (!access("/dev/kfd", F_OK) || wants_real_driver())
		SKIP(return, "this host may have an AMD GPU");
	setenv("BERTH_GPU", "hip", 1);
	OK(berth_driver_get_info(&driver));
	if (driver.state == BERTH_DRIVER_ABSENT)
		SKIP(return, "%s", driver.lacks);
	check_state(_metadata, "hip", BERTH_DRIVER_NO_DEVICE, "the HIP runtime finds no GPU");
	CHECK(driver.platform == BERTH_PLATFORM_HIP && driver.version >= HIP_LEAST_VERSION);
	CHECK_TEXT(driver.library, "libamdhip64.so");
}

/* The stand-in was loaded by its path, as a framework loads the copy that it bundles. */
TEST_STAND_IN(the_copy_that_the_program_has_loaded_is_used)
{
	check_state(_metadata, "auto", BERTH_DRIVER_READY, "");
	CHECK_TEXT(driver.library, "/stand_in/");
	CHECK(!has_mapped(on_hip() ? "libcuda" : "libamdhip"));
}

TEST_ON(of_two_failures_the_state_is_the_one_worth_mending, ON_CUDA)
{
	set_knob(GPUS, 0);
	use_stand_in(_metadata, STAND_IN_HIP);
	set_knob(FAIL_INIT, hipErrorInsufficientDriver);
	check_state(_metadata, "auto", BERTH_DRIVER_MISMATCH, "the CUDA driver finds no GPU");
	CHECK_TEXT(driver.lacks, "hipInit gave 35");
	CHECK(driver.platform == BERTH_PLATFORM_HIP);
}

static int do_nothing(void *arg, const struct berth_task *task)
{
	return 0;
}

static void use_the_host(RANK)
{
	struct berth_profile_device cpu = { .size = sizeof(cpu), .name = "any", .isa = "any" };
	struct berth_pool_opts opts = { .size = sizeof(opts), .threads = 2 };
	struct berth_region *region = NULL;
	struct berth_policy *policy = NULL;
	struct berth_topo *topo = NULL;
	struct berth_pool *pool = NULL;
	char category[BERTH_CACHE_CATEGORY_MAX + 1], *own;

	OK(berth_pool_create(&opts, &pool));
	OK(berth_pool_launch(pool, 0, do_nothing, NULL, NULL));
	berth_pool_close(pool);
	OK(berth_region_create(NULL, MIB, NULL, &region));
	berth_region_close(region);
	OK(berth_topo_open(NULL, &topo));
	OK(berth_policy_derive(topo, rank, ranks, NULL, &policy));
	berth_policy_close(policy);
	berth_topo_close(topo);
	OK(berth_profile_category(&cpu, "gemm", category, sizeof(category)));
	if (rank)
		SEND(0, 4096, 1);
	else
		RECV(1, 4096, 1);
	berth_window_close(new_window(_metadata, comm, 4096, &own));
	BARRIER();
	CHECK(!has_a_driver());
	berth_driver_get_info(&driver);
	CHECK(driver.state == BERTH_DRIVER_ABSENT || has_a_driver());
}

TEST(a_program_that_uses_only_the_host_loads_no_driver)
{
	/* A host with GPUs, which a policy looks at. A real one has its own. */
	if (!wants_real_driver())
		setenv("BERTH_SYSROOT", HOSTS "/gpus", 1);
	run_job(_metadata, 2, use_the_host, -1);
}

TEST_HARNESS_MAIN
