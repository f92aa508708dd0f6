// SPDX-License-Identifier: MIT
/* Choosing between P2P and SHM, and what happens when a path is not what the driver claims. */
#include <numaif.h>

#include "lib/comm/stream/collective.h"
#include "support.h"

static const char *expected_transport, *expected_texts[3];
static bool expects_fallback;

static void expect(const char *transport, bool fallback, const char *a, const char *b,
		   const char *c)
{
	expected_transport = transport;
	expects_fallback = fallback;
	memcpy(expected_texts, (const char *[]){ a, b, c }, sizeof(expected_texts));
}

/* Both ends say the same, and a message, a collective and a put then all get through. */
static void check_path(RANK)
{
	struct berth_peer_info info = peer_info(_metadata, comm, !rank);
	struct berth_window_opts opts = { .size = sizeof(opts),
					  .flags = BERTH_WINDOW_DEVICE_MEMORY };
	char *buffer = BUFFER(MEDIUM_BYTES, rank), *sum = BUFFER(8, 0), reasons[2][512] = { 0 };
	int64_t value = rank + 1;
	struct berth_window *window;
	void *own;

	CHECK_TEXT(info.transport, expected_transport);
	for (size_t i = 0; i < ARRAY_SIZE(expected_texts) && expected_texts[i]; i++)
		CHECK_TEXT(info.reason, expected_texts[i]);
	ASSERT_EQ(expects_fallback, !!strstr(comm_info(_metadata, comm).fallbacks, "no P2P"));
	snprintf(reasons[rank], sizeof(reasons[rank]), "%s", info.reason);
	OK(berth_allgather(comm, reasons[rank], reasons, sizeof(*reasons), NULL, PATIENCE));
	ASSERT_STREQ(reasons[0], reasons[1]);

	copy_now(_metadata, gpu, sum, &value, sizeof(value));
	OK(berth_window_create(comm, MEDIUM_BYTES, &opts, PATIENCE, &window));
	OK(berth_window_part(window, rank, &own, NULL));
	OK(berth_window_put_signal(window, !rank, 0, buffer, MEDIUM_BYTES, 0, BERTH_SIGNAL_SET, 1,
				   &on_stream, PATIENCE));
	OK(berth_window_wait(window, !rank, 0, 1, NULL, &on_stream, PATIENCE));
	OK(rank ? berth_recv(comm, 0, buffer, MEDIUM_BYTES, NULL, &on_stream, PATIENCE)
		: berth_send(comm, 1, buffer, MEDIUM_BYTES, &on_stream, PATIENCE));
	OK(berth_allreduce(comm, sum, sum, 1, BERTH_I64, BERTH_SUM, &on_stream, PATIENCE));
	FINISH();
	HOLDS(own, MEDIUM_BYTES, !rank);
	HOLDS(buffer, MEDIUM_BYTES, 0);
	copy_now(_metadata, gpu, &value, sum, sizeof(value));
	ASSERT_EQ(3, value);
}

#define CHECK_PATH() run_gpu_job(_metadata, 2, check_path, -1)

TEST_GPU(the_planner_chooses_and_a_trial_confirms)
{
	if (on_stand_in()) {
		expect("p2p", false, "PIX is within", "a trial copy went both ways", NULL);
		CHECK_PATH();
		setenv("BERTH_P2P_LEVEL", "LOC", 1);
		expect("shm", false, "no P2P: PIX is beyond LOC", "BERTH_P2P_LEVEL", NULL);
		CHECK_PATH();
		unsetenv("BERTH_P2P_LEVEL");
	}
	ranks_share_a_gpu = true;
	expect("p2p", false, "a trial copy went both ways", NULL, NULL);
	CHECK_PATH();
	ranks_share_a_gpu = false;
	setenv("NCCL_P2P_DISABLE", "1", 1);
	expect("shm", false, "NCCL_P2P_DISABLE is 1", NULL, NULL);
	CHECK_PATH();
}

static void see_only_one_gpu(TESTER, int rank)
{
	setenv("CUDA_VISIBLE_DEVICES", rank ? "1" : "0", 1);
}

TEST_STAND_IN(the_route_to_a_gpu_that_only_its_own_rank_sees_is_planned)
{
	before_joining = see_only_one_gpu;
	expect("p2p", false, "PIX is within", NULL, NULL);
	CHECK_PATH();
}

static void hide_pci(TESTER, int rank)
{
	setenv("BERTH_SYSROOT", HOSTS "/lopsided", 1);
}

TEST_ON(where_no_route_is_known_the_trial_decides_unless_a_limit_is_set, ON_CUDA)
{
	before_joining = hide_pci;
	expect("p2p", false, "only a trial can tell", NULL, NULL);
	CHECK_PATH();
	setenv("BERTH_P2P_LEVEL", "LOC", 1);
	expect("shm", false, "BERTH_P2P_LEVEL", NULL, NULL);
	CHECK_PATH();
}

static void disable_on_rank_1(TESTER, int rank)
{
	setenv("BERTH_P2P_DISABLE", rank ? "1" : "0", 1);
}

static void fail_to_open_on_rank_1(TESTER, int rank)
{
	set_knob(FAIL_IPC_OPEN, rank);
}

/* NCCL's issue 2190. */
TEST_STAND_IN(what_one_rank_alone_finds_holds_for_both)
{
	before_joining = disable_on_rank_1;
	expect("shm", false, "BERTH_P2P_DISABLE is 1", NULL, NULL);
	CHECK_PATH();
	before_joining = fail_to_open_on_rank_1;
	expect("shm", true, "from rank 1 to rank 0", "IpcOpenMemHandle", NULL);
	CHECK_PATH();
}

static void misread(RANK)
{
	struct descriptor descriptor = { .kind = SHARE_REGION, .bytes = 4096 };
	struct block *block;

	FAILS(EPROTO, "kind 3",
	      berth_share_open(&comm->worker->job, 0, &descriptor, true, 8, &block));
	descriptor.kind = SHARE_IPC;
	FAILS(EPROTO, "kind 1",
	      berth_share_open(&comm->worker->job, 0, &descriptor, false, 8, &block));
	descriptor.kind = 77;
	FAILS(EPROTO, "kind 77",
	      berth_share_open(&comm->worker->job, 0, &descriptor, true, 8, &block));
	descriptor.kind = SHARE_MAPPED;
	memset(descriptor.name, 'x', sizeof(descriptor.name));
	FAILS(EPROTO, "kind 2",
	      berth_share_open(&comm->worker->job, 0, &descriptor, true, 8, &block));
	descriptor = (struct descriptor){ .kind = SHARE_IPC, .bytes = 4096, .offset = 4090 };
	FAILS(ERANGE, "one allocation",
	      berth_share_open(&comm->worker->job, 0, &descriptor, true, 8, &block));
}

TEST_GPU(a_descriptor_is_not_read_as_another_kind)
{
	run_gpu_job(_metadata, 1, misread, -1);
}

/* The copies hang until the rank has closed. */
static void hang_and_close(TESTER, int rank)
{
	struct berth_comm *comm = join_with(_metadata, gpu_opts(rank, 2));
	int64_t drains = get_knob(DRAINS);

	stream = new_stream(_metadata, gpu);
	on_stream = (struct berth_op_opts){ .size = sizeof(on_stream),
					    .flags = BERTH_OP_DEVICE_MEMORY | BERTH_OP_STREAM,
					    .stream = stream };
	check_path(_metadata, comm, rank, 2);
	berth_comm_close(comm);
	ASSERT_EQ(drains, get_knob(DRAINS));
}

/* NCCL's issue 2079. The copy keeps its queue for good. */
TEST_STAND_IN(a_copy_that_hangs_behind_acs_names_the_bridge)
{
	use_several_queues();
	use_made_up_host();
	set_knob(HANG_PEER_COPIES, 1);
	setenv("BERTH_P2P_TIMEOUT_MS", "50", 1);
	expect("shm", true, "did not end in 50 ms", "ACS on bridge 0000:02:00.0", "0x001d");
	run_processes(_metadata, 2, hang_and_close);
}

static void hang_with_every_peer(TESTER, int rank)
{
	struct berth_comm *comm = join_with(_metadata, gpu_opts(rank, 4));
	char *buffer = BUFFER(MEDIUM_BYTES, rank);

	/* The one that hangs, and the rank's own. */
	ASSERT_EQ(1 + 3, get_knob(STREAMS));
	/* The best route is tried first, since it may be the only one that is. */
	CHECK(!strstr(peer_info(_metadata, comm, rank ^ 1).reason, "not tried"));
	CHECK(!is_p2p(_metadata, comm, rank ^ 2) && !is_p2p(_metadata, comm, rank ^ 3));
	CHECK_TEXT(comm_info(_metadata, comm).fallbacks, "not tried");
	stream = new_stream(_metadata, gpu);
	on_stream = (struct berth_op_opts){ .size = sizeof(on_stream),
					    .flags = BERTH_OP_DEVICE_MEMORY | BERTH_OP_STREAM,
					    .stream = stream };
	OK(berth_broadcast(comm, buffer, MEDIUM_BYTES, 3, &on_stream, PATIENCE));
	FINISH();
	HOLDS(buffer, MEDIUM_BYTES, 3);
	berth_comm_close(comm);
}

/* Each copy that hangs takes one of the GPU's few queues for good. */
TEST_ON(a_rank_lets_only_one_copy_hang, ON_HIP)
{
	use_several_queues();
	use_made_up_host();
	set_knob(HANG_PEER_COPIES, 1);
	setenv("BERTH_P2P_TIMEOUT_MS", "50", 1);
	setenv("BERTH_P2P_LEVEL", "SYS", 1);
	run_processes(_metadata, 4, hang_with_every_peer);
}

static int dropping_rank;

static void drop_writes(TESTER, int rank)
{
	set_knob(DROP_PEER_WRITES, rank == dropping_rank);
}

/* NCCL's issue 257. */
TEST_STAND_IN(writes_that_are_dropped_in_either_direction_name_the_iommu)
{
	before_joining = drop_writes;
	for (dropping_rank = 0; dropping_rank < 2; dropping_rank++) {
		expect("shm", true,
		       dropping_rank ? "from rank 1 to rank 0" : "from rank 0 to rank 1",
		       "did not arrive", "the IOMMU translates the DMA of 0000:04:00.0");
		CHECK_PATH();
	}
}

static void drop_reads_on_rank_1(TESTER, int rank)
{
	set_knob(DROP_PEER_READS, rank);
}

TEST_STAND_IN(a_path_that_passes_writes_but_not_reads_is_not_used)
{
	before_joining = drop_reads_on_rank_1;
	expect("shm", true, "from rank 0 to rank 1", "when the receiver read", NULL);
	CHECK_PATH();
}

static void fail_to_export_on_rank_1(TESTER, int rank)
{
	set_knob(FAIL_IPC_EXPORT, rank);
}

/* RCCL's issue 2188. */
TEST_STAND_IN(an_export_that_fails_names_the_call_and_its_code)
{
	before_joining = fail_to_export_on_rank_1;
	expect("shm", true, "rank 1 cannot export",
	       on_hip() ? "hipIpcGetMemHandle" : "cuIpcGetMemHandle", "gave 1 ");
	CHECK_PATH();
}

TEST_STAND_IN(a_driver_that_denies_peer_access_is_believed)
{
	set_knob(NO_PEER_ACCESS, 1);
	expect("shm", true, "from rank 0 to rank 1", NULL, NULL);
	CHECK_PATH();
}

static void count_contexts(RANK)
{
	struct berth_window_opts opts = { .size = sizeof(opts),
					  .flags = BERTH_WINDOW_DEVICE_MEMORY };
	struct berth_window *window;

	OK(berth_window_create(comm, MEDIUM_BYTES, &opts, PATIENCE, &window));
	for (int peer = 0; peer < ranks; peer++)
		CHECK(peer == rank || is_p2p(_metadata, comm, peer));
	ASSERT_EQ(1, get_knob(CONTEXTS));
	BARRIER();
}

/* A context costs hundreds of megabytes, and a GPU in exclusive mode allows only its owner's. */
TEST_STAND_IN(a_rank_makes_no_context_on_the_gpus_of_its_peers)
{
	setenv("BERTH_P2P_LEVEL", "SYS", 1);
	run_gpu_job(_metadata, 4, count_contexts, -1);
}

TEST_STAND_IN(joining_fails_if_a_wait_does_not_hold_its_stream)
{
	struct berth_comm_opts opts = gpu_opts(0, 1);
	struct berth_comm *comm;

	set_knob(WAITS_PASS, 1);
	FAILS(EOPNOTSUPP, "did not wait", berth_comm_join(&opts, PATIENCE, &comm));
}

static void join_strictly(TESTER, int rank)
{
	struct berth_comm_opts opts = gpu_opts(rank, 2);
	struct berth_comm *comm;

	opts.flags |= BERTH_COMM_STRICT;
	FAILS(EIO, "did not arrive", berth_comm_join(&opts, PATIENCE, &comm));
	CHECK_TEXT(berth_last_error(), "strict");
}

static bool can_join_strictly(void)
{
	struct berth_comm_opts opts = job_opts(0, 1);
	struct berth_comm *comm;

	opts.flags |= BERTH_COMM_STRICT;
	return !berth_comm_join(&opts, PATIENCE, &comm);
}

TEST_STAND_IN(strict_ranks_do_not_fall_back)
{
	use_made_up_host();
	if (!is_possible(can_join_strictly))
		SKIP(return, "this process cannot pin memory");
	set_knob(DROP_PEER_WRITES, 1);
	run_processes(_metadata, 2, join_strictly);
}

static void fail_to_connect(TESTER, int rank)
{
	struct berth_comm_opts opts = gpu_opts(rank, 2);
	struct berth_comm *comm;

	set_knob(FAIL_ALLOC, rank ? 2 : 0);
	if (rank)
		FAILS(ENOMEM, "lloc", berth_comm_join(&opts, PATIENCE, &comm));
	else
		FAILS(EPIPE, "rank 1", berth_comm_join(&opts, PATIENCE, &comm));
	ASSERT_EQ(0, get_knob(ALLOCATIONS));
}

TEST_STAND_IN(a_rank_that_cannot_connect_does_not_keep_the_other_waiting)
{
	use_made_up_host();
	run_processes(_metadata, 2, fail_to_connect);
}

TEST(a_gpu_that_is_not_there_fails_before_any_wait)
{
	struct berth_comm_opts opts = job_opts(0, 2);
	struct berth_comm *comm;

	opts.gpu = 1;
	FAILS(EINVAL, "BERTH_COMM_GPU", berth_comm_join(&opts, BERTH_FOREVER, &comm));
	setenv("BERTH_GPU", "off", 1);
	opts.flags |= BERTH_COMM_GPU;
	FAILS(ENODEV, "BERTH_GPU", berth_comm_join(&opts, BERTH_FOREVER, &comm));
}

static void join_often(TESTER, int rank)
{
	int64_t registrations = 0;

	for (int round = 0; round < 4; round++) {
		struct berth_comm *comm;

		setenv("BERTH_P2P_DISABLE", round % 2 ? "1" : "0", 1);
		comm = join_with(_metadata, gpu_opts(rank, 2));
		if (rank)
			EVENTUALLY(announced(0) > round);
		berth_comm_close(comm);
		/* The first to close keeps its device FIFO for the other's sake, until next time.
		 */
		ASSERT_EQ(!rank && round % 2 == 0, get_knob(ALLOCATIONS));
		ASSERT_EQ(0, get_knob(IPC_MAPPINGS) + get_knob(STREAMS));
		registrations = registrations ?: get_knob(REGISTRATIONS);
		ASSERT_EQ(registrations, get_knob(REGISTRATIONS));
		announce(rank);
		EVENTUALLY(announced(1) > round);
	}
}

TEST_STAND_IN(closing_gives_everything_back)
{
	use_made_up_host();
	run_processes(_metadata, 2, join_often);
}

static void see_only_a_gpu_of_node_8(TESTER, int rank)
{
	setenv("CUDA_VISIBLE_DEVICES", "2", 1);
	CHECK(deny_mempolicy());
}

static void check_that_node_8_was_tried(RANK)
{
	CHECK_TEXT(comm_info(_metadata, comm).fallbacks, "for the GPU: node 8 not enforced");
}

static void check_binding(TESTER, void *data, int node)
{
	unsigned long nodes[16] = { 0 };
	int mode = -1;

	OK(get_mempolicy(&mode, nodes, 8 * sizeof(nodes), data, MPOL_F_ADDR));
	ASSERT_EQ(MPOL_BIND, mode);
	ASSERT_EQ(1UL << node, nodes[0]);
}

static void check_bindings(RANK)
{
	struct staging staging;

	OK(berth_staging_take_unlocked(comm->worker->job.device, SHORT_BYTES, &staging));
	check_binding(_metadata, staging.data, 0);
	berth_staging_give(&staging);
	check_binding(_metadata, comm->worker->job.device->fifos[!rank]->in, 0);
}

static bool can_bind_to_node_0(void)
{
	unsigned long node = 1;

	return !set_mempolicy(MPOL_BIND, &node, 8 * sizeof(node));
}

TEST_ON(staging_and_host_lanes_are_bound_to_the_gpus_node, ON_CUDA)
{
	if (!is_possible(can_bind_to_node_0))
		SKIP(return, "this process cannot bind memory to node 0");
	setenv("BERTH_P2P_DISABLE", "1", 1);
	run_gpu_job(_metadata, 2, check_bindings, -1);
}

TEST_ON(staging_that_misses_the_gpus_node_says_so, ON_CUDA)
{
	if (!is_possible(deny_mempolicy))
		SKIP(return, "this process cannot filter its system calls");
	before_joining = see_only_a_gpu_of_node_8;
	run_gpu_job(_metadata, 1, check_that_node_8_was_tried, -1);
}

static void use_hip_on_rank_1(TESTER, int rank)
{
	if (rank)
		use_stand_in(_metadata, STAND_IN_HIP);
}

TEST_ON(no_driver_is_given_another_vendors_handle, ON_CUDA)
{
	before_joining = use_hip_on_rank_1;
	expect("shm", true, "another vendor's GPU", NULL, NULL);
	CHECK_PATH();
}

TEST_HARNESS_MAIN
