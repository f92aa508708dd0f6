// SPDX-License-Identifier: MIT
/* Newcomers take the places of an exchange's ranks. The FFN ranks come first. */
#include <berth/recovery.h>

#include "model.h"

#include "support/internals.h"

#include "lib/sched/exchange/exchange.h"

#include "echo.h"

static struct berth_comm *join_running(TESTER, int rank)
{
	struct berth_comm_opts opts = job_opts(rank, 0);
	struct berth_comm *comm = NULL;

	OK(berth_comm_join_running(&opts, PATIENCE, &comm));
	return comm;
}

static struct model random_rounds;

static void play_random_rounds(RANK)
{
	play(_metadata, comm, random_rounds, HOST_MEMORY);
}

static void be_newcomer(TESTER, int rank)
{
	struct berth_comm *comm = join_running(_metadata, rank);

	ASSERT_EQ(rank, berth_comm_rank(comm));
	job_body(_metadata, comm, rank, job_ranks);
	berth_comm_close(comm);
}

static void replace_during(TESTER, int ranks, struct model model)
{
	random_rounds = model;
	job_body = play_random_rounds;
	job_ranks = ranks;
	replace_each_rank(_metadata, ranks, be_rank, be_newcomer);
}

#define REPLACE_DURING(ranks, ...)                        \
	replace_during(_metadata, ranks,                  \
		       (struct model){ .newcomers = true, \
				       .layers = 3,       \
				       .rounds = 1,       \
				       .batch = 4,        \
				       .top_k = 3,        \
				       .routed = 7,       \
				       .hidden = 40,      \
				       __VA_ARGS__ })

TEST(sessions_in_lockstep_get_the_right_sums_while_each_rank_is_replaced)
{
	REPLACE_DURING(4, .sessions = 2, .micro_batches = 3, .type = BERTH_BF16, .replicas = true);
}

TEST(without_replicas_the_rounds_wait_for_each_replacement)
{
	REPLACE_DURING(3, .sessions = 1, .micro_batches = 2, .type = BERTH_F32, .padding = true,
		       .flags = BERTH_EXCHANGE_FFN_SUM | BERTH_EXCHANGE_FP8);
}

TEST(ranks_are_replaced_over_the_network)
{
	use_loopback_tcp();
	REPLACE_DURING(4, .sessions = 2, .micro_batches = 2, .type = BERTH_F16, .replicas = true,
		       .packed = true, .flags = BERTH_EXCHANGE_ASYNC);
}

/* The rest use the rounds of echo.h. Each process of a test does one of its roles. */

enum {
	SENT = SET_UP + 1,
	GO,
	ADMITTED,
	GREW_IN_VAIN,
	DONE
};

static struct berth_comm *own_comm;
static int ffn_ranks, sessions, members;
static uint32_t exchange_flags;

static struct berth_sched_shape echo_shape(void)
{
	return SHAPE(sessions, 2, 1, 1, EXPERTS, ROW, ROW);
}

static int create_context(enum berth_sched_mode mode, struct berth_sched_shape shape)
{
	return berth_sched_create(mode, &shape,
				  OPTS(.flags = BERTH_SCHED_NEWCOMERS, .comm = own_comm), PATIENCE,
				  &sched)
		       ?: berth_sched_init(sched, PATIENCE);
}

static int init_exchange(uint32_t hidden, int64_t timeout_ns)
{
	return berth_exchange_init(sched,
				   MODEL(.flags = exchange_flags, .hidden = hidden,
					 .type = BERTH_F32, .local_experts = EXPERTS),
				   timeout_ns);
}

/* Every step of the exchange's set-up is resumed after a timeout. */
static void open_exchange(TESTER, int rank)
{
	int ret;

	OK(create_context(rank < ffn_ranks ? FFN : ATTENTION, echo_shape()));
	EVENTUALLY((ret = init_exchange(1, 0)) != -ETIMEDOUT);
	OK(ret);
}

static void start_as_member(TESTER, int rank)
{
	own_comm = join(rank, members);
	open_exchange(_metadata, rank);
	await_all_set_up(_metadata, members);
}

static void start_as_newcomer(TESTER, int rank)
{
	own_comm = join_running(_metadata, rank);
	open_exchange(_metadata, berth_comm_original_rank(own_comm, berth_comm_rank(own_comm)));
	announce(ADMITTED);
}

static void leave(void)
{
	berth_sched_close(sched);
	berth_comm_close(own_comm);
	sched = NULL;
	own_comm = NULL;
}

/* Serves until no session is left, and returns the number of rows. */
static uint32_t echo_all(TESTER)
{
	uint32_t rows = 0;
	int ret;

	while ((ret = berth_exchange_batch(sched, NULL, &batch, NULL, PATIENCE)) != -ENOTCONN) {
		if (means_gone(ret)) {
			OK(berth_sched_drop(sched, BERTH_ANY_PEER));
			continue;
		}
		OK(ret);
		for (size_t row = 0; row < batch.rows; row++, rows++)
			memcpy(batch.outputs[row], batch.inputs[row], sizeof(float));
		OK(berth_exchange_return(sched, NULL, NULL, PATIENCE));
	}
	return rows;
}

static void round_trip(TESTER, int value, int32_t expert, const int32_t *placement)
{
	OK(send_token(value, expert, placement));
	ASSERT_EQ(value, get_token(PATIENCE));
}

static bool is_gone(TESTER, int index)
{
	return peer_of(_metadata, sched, index).flags & BERTH_SCHED_PEER_IS_GONE;
}

static void (*roles)(TESTER, int role);

static void do_role(TESTER, int role)
{
	roles(_metadata, role);
	leave();
}

/* @killed has a bit for each role that must end by SIGKILL. */
static void run_roles(TESTER, int count, unsigned int killed)
{
	pid_t pids[8];

	NEEDS(robust_list);
	for (int role = 0; role < count; role++)
		pids[role] = spawn(_metadata, do_role, role);
	for (int left = count; left; left--) {
		int status = -1, role = 0;
		pid_t pid = wait(&status);

		while (role < count - 1 && pids[role] != pid)
			role++;
		ASSERT_EQ(killed >> role & 1 ? SIGKILL : 0, status);
	}
}

/* The first roles are the members', in rank order. */
#define TEST_ROLES(name, count, killed, set_up)       \
	static void role_in_##name(TESTER, int role); \
	TEST(name)                                    \
	{                                             \
		set_up;                               \
		roles = role_in_##name;               \
		run_roles(_metadata, count, killed);  \
	}                                             \
	static void role_in_##name(TESTER, int role)

static void have(int its_ffn_ranks, int its_sessions, int spare_sessions, uint32_t flags)
{
	ffn_ranks = its_ffn_ranks;
	sessions = its_sessions + spare_sessions;
	members = its_ffn_ranks + its_sessions;
	exchange_flags = flags;
}

TEST_ROLES(rounds_whose_experts_are_lost_get_their_sums_from_the_replacement, 3, 1,
	   have(1, 1, 0, 0))
{
	if (role == 2) {
		AWAIT(GO);
		start_as_newcomer(_metadata, 0);
		echo(_metadata, 1, BERTH_BATCH_IS_RESENT);
		echo(_metadata, 1, BERTH_BATCH_IS_RESENT);
		ASSERT_EQ(1, echo_all(_metadata));
		return;
	}
	start_as_member(_metadata, role);
	if (role == 0) {
		AWAIT(SENT);
		raise(SIGKILL);
	}
	OK(send_token(1, 0, NULL));
	OK(send_token(2, 3, NULL));
	announce(SENT);
	FAILS(ECONNRESET, "experts 0-3 have no replica left", get_token(PATIENCE));
	FAILS(ETIMEDOUT, "waiting for a newcomer", get_token(BRIEFLY));
	CHECK_TEXT(berth_last_error(), "experts 0-3");
	announce(GO);
	ASSERT_EQ(1, get_token(PATIENCE));
	ASSERT_EQ(2, get_token(PATIENCE));
	CHECK(!is_gone(_metadata, 0) && info_of(_metadata, sched).comm != own_comm);

	/* The context no longer needs the first communicator. */
	berth_comm_close(own_comm);
	own_comm = NULL;
	round_trip(_metadata, 3, 1, NULL);
}

/* The session claims a round and sends none of it, as when its dispatch times out. */
TEST_ROLES(a_dispatch_that_was_cut_short_can_be_repeated_after_the_switch, 3, 1, have(1, 1, 0, 0))
{
	if (role == 2) {
		AWAIT(GO);
		start_as_newcomer(_metadata, 0);
		echo(_metadata, 1, BERTH_BATCH_IS_RESENT);
		echo(_metadata, 1, 0);
		ASSERT_EQ(0, echo_all(_metadata));
		return;
	}
	start_as_member(_metadata, role);
	if (role == 0)
		raise(SIGKILL);
	OK(berth_admission_claim_round(sched));
	EVENTUALLY(peer_state(_metadata, own_comm, 0) == BERTH_PEER_DEAD);
	announce(GO);
	AWAIT(ADMITTED);
	round_trip(_metadata, 1, 0, NULL);
	round_trip(_metadata, 2, 0, NULL);
}

/* Rank 1 is replaced first, so for a while it has another rank in the communicator. */
TEST_ROLES(an_idle_session_holds_up_nobody_and_keeps_its_round, 6, 3,
	   have(2, 2, 0, BERTH_EXCHANGE_ASYNC))
{
	if (role >= 4) {
		EVENTUALLY(announced(GO) > role - 4);
		start_as_newcomer(_metadata, role == 4);
		CHECK(echo_all(_metadata));
		return;
	}
	start_as_member(_metadata, role);
	if (role < 2) {
		EVENTUALLY(announced(SENT) == 2);
		raise(SIGKILL);
	}
	if (role == 3) {
		OK(send_token(7, 1, replicated));
		announce(SENT);
		AWAIT(DONE);
		ASSERT_EQ(7, get_token(PATIENCE));
		round_trip(_metadata, 8, 1, replicated);
		return;
	}
	OK(send_token(1, 0, replicated));
	announce(SENT);
	FAILS(ECONNRESET, "no replica left", get_token(PATIENCE));
	announce(GO);
	ASSERT_EQ(1, get_token(PATIENCE));
	CHECK(is_gone(_metadata, 0) && !is_gone(_metadata, 1));
	FAILS(ECONNRESET, "rank 0 is gone, and no newcomer has taken its place; experts 0,2",
	      send_token(2, 0, NULL));
	announce(GO);
	EVENTUALLY(!is_gone(_metadata, 0));
	round_trip(_metadata, 2, 0, NULL);
	announce(DONE);
}

/* Session 0 is a round ahead of session 1 when session 2 joins. */
TEST_ROLES(a_spare_session_joins_in_lockstep, 4, 0, have(1, 2, 1, 0))
{
	if (role == 3) {
		AWAIT(SENT);
		start_as_newcomer(_metadata, BERTH_FREE_RANK);
		round_trip(_metadata, 30, 0, NULL);
		return;
	}
	start_as_member(_metadata, role);
	if (role == 0) {
		CHECK(peer_of(_metadata, sched, 2).flags & BERTH_SCHED_PEER_IS_DROPPED);
		echo(_metadata, 2, 0);
		AWAIT(ADMITTED);
		EVENTUALLY(!is_gone(_metadata, 2));
		echo(_metadata, 1, 0);
		CHECK(batch.layers[0] == 21 && peer_of(_metadata, sched, 2).rank == 3);
		announce(GO);
		echo(_metadata, 1, BERTH_BATCH_IS_RESENT);
		echo(_metadata, 3, 0);
		HAS(batch.layers, 12, 22, 30);
		ASSERT_EQ(0, echo_all(_metadata));
		return;
	}
	round_trip(_metadata, 10 * role, 0, NULL);
	if (role == 1) {
		OK(send_token(11, 0, NULL));
		announce(SENT);
		AWAIT(GO);
		ASSERT_EQ(11, get_token(PATIENCE));
	} else {
		AWAIT(ADMITTED);
		round_trip(_metadata, 21, 0, NULL);
	}
	round_trip(_metadata, 10 * role + 2, 0, NULL);
}

/* The session is stopped, so its thread cannot take part either. */
TEST_ROLES(a_dropped_session_is_replaced_even_if_it_is_stuck, 3, 0, have(1, 1, 0, 0))
{
	if (role == 2) {
		AWAIT(GO);
		start_as_newcomer(_metadata, BERTH_FREE_RANK);
		round_trip(_metadata, 1, 0, NULL);
		thaw(1);
		return;
	}
	start_as_member(_metadata, role);
	if (role == 1) {
		freeze();
		FAILS(EPIPE, "rank 0 has dropped this rank",
		      send_token(2, 0, NULL) ?: get_token(PATIENCE));
		return;
	}
	await_frozen(_metadata, 1);
	OK(berth_sched_drop(sched, 1));
	FAILS(ENOTCONN, NULL, berth_exchange_batch(sched, NULL, &batch, NULL, PATIENCE));
	FAILS(ETIMEDOUT, "a newcomer", berth_exchange_batch(sched, NULL, &batch, NULL, BRIEFLY));
	announce(GO);
	ASSERT_EQ(1, echo_all(_metadata));
}

/* The session's experts are all on the FFN rank that has not dropped it. */
TEST_ROLES(a_session_that_was_left_out_does_not_wait_for_a_newcomer, 4, 0,
	   have(2, 1, 1, BERTH_EXCHANGE_ASYNC))
{
	const int32_t on_rank_1[] = { 1, 1, 0, 0, 0, 1, 1, 1, 0, 0, 1, 1, 2, 0, 0, 1, 1, 3, 0, 0 };

	if (role == 3) {
		AWAIT(GO);
		start_as_newcomer(_metadata, 3);
		round_trip(_metadata, 1, 1, NULL);
		return;
	}
	start_as_member(_metadata, role);
	if (role == 2) {
		AWAIT(DONE);
		OK(send_token(1, 1, on_rank_1));
		for (int i = 0; i < 2; i++)
			FAILS(EPIPE, NULL, get_token(PATIENCE));
		return;
	}
	if (role == 0) {
		OK(berth_sched_drop(sched, 2));
		announce(GO);
	}
	EVENTUALLY(!is_gone(_metadata, 1));
	ASSERT_EQ(role, echo_all(_metadata));
	if (role == 1)
		announce(DONE);
}

static int failures_left, brief_newcomers;

typeof(berth_comm_newcomers) real_newcomers __asm__("__real_berth_comm_newcomers");
typeof(berth_comm_newcomers) wrapped_newcomers __asm__("__wrap_berth_comm_newcomers");

int wrapped_newcomers(struct berth_comm *comm, const struct berth_store *store)
{
	if (load_relaxed(&brief_newcomers))
		return fetch_add(&brief_newcomers, -1);
	if (!load_relaxed(&failures_left))
		return real_newcomers(comm, store);
	fetch_add(&failures_left, -1);
	return fail(-EMFILE, "too many open files");
}

TEST_ROLES(a_rank_that_was_short_of_fds_stays_in_the_exchange, 3, 0, have(1, 1, 1, 0))
{
	if (role == 2) {
		AWAIT(GO);
		start_as_newcomer(_metadata, 2);
		return;
	}
	start_as_member(_metadata, role);
	if (role == 0) {
		ASSERT_EQ(1, echo_all(_metadata));
		return;
	}
	store_relaxed(&failures_left, 2);
	EVENTUALLY(!load_relaxed(&failures_left));
	announce(GO);
	AWAIT(ADMITTED);
	round_trip(_metadata, 1, 0, NULL);
}

typeof(berth_comm_grow) real_grow __asm__("__real_berth_comm_grow");
typeof(berth_comm_grow) wrapped_grow __asm__("__wrap_berth_comm_grow");

int wrapped_grow(struct berth_comm *comm, const struct berth_grow_opts *opts, int64_t timeout_ns,
		 struct berth_comm **grown)
{
	int ret = real_grow(comm, opts, timeout_ns, grown);

	if (ret == -EAGAIN)
		announce(GREW_IN_VAIN);
	return ret;
}

/* A grow that stayed pending would slow the rounds, and show as a wait in "berth jobs". */
TEST_ROLES(a_grow_ends_if_only_one_rank_has_seen_a_newcomer_that_gave_up, 2, 0, have(1, 1, 0, 0))
{
	start_as_member(_metadata, role);
	if (role == 1)
		store_relaxed(&brief_newcomers, 1);
	EVENTUALLY(announced(GREW_IN_VAIN) == 2);
}

static void be_refused(TESTER)
{
	struct berth_sched_shape other = echo_shape();

	other.batch++;
	own_comm = join_running(_metadata, 0);
	FAILS(EINVAL, "differs from ours in batch", create_context(FFN, other));
	leave();
	own_comm = join_running(_metadata, 0);
	FAILS(EINVAL, "rank 0, whose mode must be FFN", create_context(ATTENTION, echo_shape()));
	leave();
	own_comm = join_running(_metadata, 3);
	FAILS(EINVAL, "only ranks 0 to 2", create_context(FFN, echo_shape()));
	leave();
	own_comm = join_running(_metadata, 0);
	OK(create_context(FFN, echo_shape()));
	FAILS(EINVAL, "differs from ours in hidden", init_exchange(2, PATIENCE));
	leave();
}

/* This takes the part of berth_exchange_init() only as far as the others hold back their rounds. */
static void die_while_confirming(TESTER)
{
	struct generation generation;
	struct rank_params *own;

	own_comm = join_running(_metadata, 0);
	OK(create_context(FFN, echo_shape()));
	generation = current_generation(sched);
	own = &generation.params[generation.ranks];
	own->hidden = 1;
	own->type = BERTH_F32;
	OK(berth_params_gather(sched, &generation, PATIENCE));
	OK(berth_params_gather(sched, &generation, PATIENCE));
	announce(GO);
	raise(SIGKILL);
}

TEST_ROLES(newcomers_that_are_refused_or_die_do_no_harm, 5, 1 | 1 << 3, have(2, 1, 0, 0))
{
	if (role == 3) {
		AWAIT(SENT);
		be_refused(_metadata);
		die_while_confirming(_metadata);
	}
	if (role == 4) {
		AWAIT(GO);
		start_as_newcomer(_metadata, 0);
		CHECK(echo_all(_metadata));
		return;
	}
	start_as_member(_metadata, role);
	if (role == 0)
		raise(SIGKILL);
	if (role == 1) {
		CHECK(echo_all(_metadata));
		return;
	}
	round_trip(_metadata, 1, 0, replicated);
	announce(SENT);
	for (int value = 2; is_gone(_metadata, 0); value++, sleep_ms(1))
		round_trip(_metadata, value, value % EXPERTS, replicated);
	round_trip(_metadata, 1, 0, NULL);
}

TEST_JOB(what_cannot_admit_newcomers_is_refused, 2)
{
	static char window[64 * KIB] __attribute__((aligned(64)));
	struct berth_sched_shape shape = SHAPE(1, 2, 1, 1, EXPERTS, ROW, ROW);
	enum berth_sched_mode mode = rank ? ATTENTION : FFN;

	have(1, 1, 0, 0);
	FAILS(EINVAL, "needs comm",
	      berth_sched_create(mode, &shape, OPTS(.flags = BERTH_SCHED_NEWCOMERS), 0, &sched));
	FAILS(EINVAL, "a window that berth allocates",
	      berth_sched_create(mode, &shape,
				 OPTS(.flags = BERTH_SCHED_NEWCOMERS, .comm = comm,
				      .window = window, .window_bytes = sizeof(window)),
				 PATIENCE, &sched));
	OK(berth_sched_create(mode, &shape,
			      OPTS(.flags = rank ? BERTH_SCHED_NEWCOMERS : 0, .comm = comm),
			      PATIENCE, &sched));
	FAILS(EINVAL, "in BERTH_SCHED_NEWCOMERS", berth_sched_init(sched, PATIENCE));
	berth_sched_close(sched);

	OK(berth_comm_split(comm, 0, !rank, PATIENCE, &own_comm));
	FAILS(EINVAL, "rank 0 was rank 1", create_context(mode, shape));
	leave();
}

TEST_ROLES(the_communicator_may_be_closed_first, 2, 0, have(1, 1, 0, 0))
{
	start_as_member(_metadata, role);
	FAILS(EEXIST, "already", init_exchange(1, 0));
	if (role == 0) {
		ASSERT_EQ(0, echo_all(_metadata));
		return;
	}
	berth_comm_close(own_comm);
	own_comm = NULL;
	FAILS(EBADF, "has been closed", get_token(0));
}

TEST_HARNESS_MAIN
