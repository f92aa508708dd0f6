// SPDX-License-Identifier: MIT
/* The schedulers, batching and combining, on windows that the test writes by hand. */
#include "support.h"

#define EXAMPLE SHAPE(2, 2, 2, 5, 16, ROW, ROW)
#define IDS 0, 1, 2, 3, 4, 5, 6, 7, 8, 9
#define TEN(id) id, id, id, id, id, id, id, id, id, id

static struct berth_sched *sched;
static struct berth_sched_context *context;
static char *window;

static void open_context(TESTER, enum berth_sched_mode mode, struct berth_sched_shape shape,
			 const struct berth_sched_opts *opts)
{
	sched = new_context(_metadata, mode, shape, opts);
	context = context_of(_metadata, sched);
	window = info_of(_metadata, sched).data;
}

static int32_t *descriptor(int session, int micro_batch)
{
	int words = 2 + context->common.micro_batch_size * context->common.selected_expert_num;

	return (int32_t *)window +
	       (session * context->common.micro_batch_num + micro_batch) * words;
}

static void set_flag(int32_t *flag)
{
	__atomic_store_n(flag, 1, __ATOMIC_RELEASE);
}

#define READY(session, micro_batch, layer, ...)                                          \
	(memcpy(descriptor(session, micro_batch) + 1, (int32_t[]){ layer, __VA_ARGS__ }, \
		sizeof((int32_t[]){ layer, __VA_ARGS__ })),                              \
	 set_flag(descriptor(session, micro_batch)))

static void open_example(TESTER)
{
	open_context(_metadata, FFN, EXAMPLE, NULL);
	for (int i = 0; i < 4; i++)
		READY(i / 2, i % 2, 55, IDS);
}

TEST(one_group_takes_the_micro_batch_at_the_polling_index)
{
	open_example(_metadata);
	context->ffn.polling_index = 1;
	OK(berth_sched_ffn(sched, 2, 0));
	ASSERT_EQ(2, context->ffn.out_num);
	ASSERT_EQ(0, context->ffn.polling_index);
	HAS(array_at(context->ffn.layer_ids_buf), 55, 55);
	HAS(array_at(context->ffn.session_ids_buf), 0, 1);
	HAS(array_at(context->ffn.micro_batch_ids_buf), 1, 1);
	HAS(array_at(context->ffn.expert_ids_buf), IDS, IDS);
	HAS(window, 1, 55, IDS, 0, 55, TEN(0x7f7f7f7f), 1, 55, IDS, 0, 55, TEN(0x7f7f7f7f));

	/* It passes over a complete micro-batch that is out of turn, and any flag but 1. */
	context->ffn.polling_index = 1;
	READY(0, 1, 56, IDS);
	*descriptor(1, 1) = 2;
	FAILS(ETIMEDOUT, "a micro-batch", berth_sched_ffn(sched, 0, BRIEFLY));
	CHECK(!context->ffn.out_num && context->ffn.polling_index == 1 && *descriptor(0, 1) == 1);
	CHECK(!is_awaited(_metadata, sched, 0) && is_awaited(_metadata, sched, 1));
	berth_sched_close(sched);
}

TEST(several_groups_give_one_micro_batch_each)
{
	open_example(_metadata);
	for (int call = 0; call < 2; call++) {
		OK(berth_sched_ffn(sched, 1, 0));
		CHECK(context->ffn.out_num == 2 && context->ffn.polling_index == 0);
		HAS(array_at(context->ffn.session_ids_buf), 0, 1);
		HAS(array_at(context->ffn.micro_batch_ids_buf), call, call);
	}
	berth_sched_close(sched);

	open_context(_metadata, FFN, SHAPE(6, 3, 1, 1, 4, ROW, ROW), NULL);
	READY(0, 0, 7, 1), READY(1, 1, 7, 1);
	READY(2, 2, 8, 2), READY(3, 2, 8, 3);
	READY(4, 1, 9, 0), READY(5, 1, 9, 1), READY(5, 0, 9, 2);
	OK(berth_sched_ffn(sched, 2, 0));
	ASSERT_EQ(4, context->ffn.out_num);
	HAS(array_at(context->ffn.session_ids_buf), 2, 3, 4, 5);
	HAS(array_at(context->ffn.micro_batch_ids_buf), 2, 2, 1, 1);
	HAS(array_at(context->ffn.layer_ids_buf), 8, 8, 9, 9);
	HAS(array_at(context->ffn.expert_ids_buf), 2, 3, 0, 1);
	FAILS(ETIMEDOUT, NULL, berth_sched_ffn(sched, 2, 0));
	berth_sched_close(sched);
}

TEST(no_micro_batch_starves)
{
	open_context(_metadata, FFN, SHAPE(2, 64, 1, 1, 4, ROW, ROW), NULL);
	for (int call = 0; call < 130; call++) {
		for (int micro_batch = 0; micro_batch < 64; micro_batch++)
			READY(1, micro_batch, 0, 0);
		OK(berth_sched_ffn(sched, 1, 0));
		HAS(array_at(context->ffn.micro_batch_ids_buf), call % 64);
	}
	berth_sched_close(sched);
}

TEST(the_attention_scheduler_takes_the_next_micro_batch)
{
	int32_t *flags;

	open_context(_metadata, ATTENTION, SHAPE(1, 2, 6, 2, 8, ROW, ROW), NULL);
	flags = (int32_t *)window;
	for (int i = 0; i < 24; i++)
		flags[i] = i != 11;
	FAILS(ETIMEDOUT, "results", berth_sched_attention(sched, BRIEFLY));
	ASSERT_EQ(1, context->attention.micro_batch_id);
	flags[11] = 1;
	OK(berth_sched_attention(sched, 0));
	ASSERT_EQ(0, context->attention.micro_batch_id);
	HAS(flags, TEN(0), 0, 0, TEN(1), 1, 1);

	OK(berth_sched_stop(sched));
	FAILS(ECANCELED, "stopped", berth_sched_attention(sched, PATIENCE));
	CHECK(context->attention.micro_batch_id == 0 && flags[12] == 1);
	FAILS(EINVAL, "mode is FFN", berth_sched_ffn(sched, 0, 0));
	context->attention.micro_batch_id = 2;
	FAILS(EINVAL, "micro_batch_id is 2", berth_sched_attention(sched, 0));
	berth_sched_close(sched);
}

TEST(a_stopped_or_damaged_context_consumes_nothing)
{
	open_example(_metadata);
	FAILS(EINVAL, "mode is attention", berth_sched_attention(sched, 0));
	FAILS(EINVAL, "group_size is 3", berth_sched_ffn(sched, 3, 0));
	context->ffn.polling_index = 2;
	FAILS(EINVAL, "polling_index is 2", berth_sched_ffn(sched, 1, 0));
	context->ffn.polling_index = 0;
	context->common.schedule_mode = 1;
	FAILS(EINVAL, "schedule_mode", berth_sched_ffn(sched, 1, 0));
	context->common.schedule_mode = 0;
	context->ffn.expert_ids_buf_size--;
	FAILS(EINVAL, "expert_ids_buf_size", berth_sched_ffn(sched, 1, 0));
	context->ffn.expert_ids_buf_size++;

	context->ffn.out_num = 9;
	context->control.run_flag = 0;
	FAILS(ECANCELED, "stopped", berth_sched_ffn(sched, 2, PATIENCE));
	ASSERT_EQ(0, context->ffn.out_num);
	HAS(window, 1, 55, IDS, 1, 55, IDS, 1, 55, IDS, 1, 55, IDS);
	berth_sched_close(sched);
}

enum ending {
	BY_STOP,
	BY_CLOSE,
	BY_FLAGS,
	BY_FLAGS_UNANNOUNCED,
	ENDINGS
};

static enum ending ending;

static void wait_or_end_it(TESTER, int index)
{
	if (!index) {
		int ret = berth_sched_ffn(sched, 0, BERTH_FOREVER);

		ASSERT_EQ(ending <= BY_CLOSE ? -ECANCELED : 0, ret);
		return;
	}
	EVENTUALLY(is_awaited(_metadata, sched, 1));
	FAILS(EBUSY, "another thread", berth_sched_ffn(sched, 0, 0));
	if (ending == BY_STOP)
		OK(berth_sched_stop(sched));
	else if (ending == BY_CLOSE)
		berth_sched_close(sched);
	else
		READY(0, 0, 1, IDS), READY(1, 0, 1, IDS);
	if (ending == BY_FLAGS)
		OK(berth_sched_notify(sched));
}

TEST(another_thread_ends_a_wait)
{
	for (ending = 0; ending < ENDINGS; ending++) {
		open_context(_metadata, FFN, EXAMPLE, OPTS(.flags = BERTH_SCHED_SPIN));
		run_threads(_metadata, 2, wait_or_end_it);
		if (ending != BY_CLOSE)
			berth_sched_close(sched);
	}
}

static void schedule_twice(TESTER, int index)
{
	open_context(_metadata, FFN, EXAMPLE, OPTS(.name = unique_name()));
	OK(berth_sched_ffn(sched, 1, BERTH_FOREVER));
	HAS(array_at(context->ffn.layer_ids_buf), 41);
	announce(0);
	FAILS(ECANCELED, "stopped", berth_sched_ffn(sched, 1, BERTH_FOREVER));
	berth_sched_close(sched);
}

TEST(another_process_feeds_and_stops_a_scheduler_that_sleeps)
{
	pid_t pid = spawn(_metadata, schedule_twice, 0);

	NEEDS(partial_pages);
	OK(berth_sched_attach(unique_name(), NULL, PATIENCE, &sched));
	context = context_of(_metadata, sched);
	window = info_of(_metadata, sched).data;
	EVENTUALLY(is_awaited(_metadata, sched, 1) && state_of(pid) == 'S');
	READY(1, 1, 41, IDS);
	OK(berth_sched_notify(sched));
	AWAIT(0);
	EVENTUALLY(is_awaited(_metadata, sched, 1) && state_of(pid) == 'S');
	OK(berth_sched_stop(sched));
	reap(_metadata, pid);
	berth_sched_close(sched);
}

TEST(a_signal_interrupts_a_wait)
{
	open_context(_metadata, FFN, EXAMPLE, NULL);
	interrupt_every(5);
	FAILS(EINTR, "interrupted", berth_sched_ffn(sched, 0, BERTH_FOREVER));
	interrupt_every(0);
	berth_sched_close(sched);
}

/* By atomic stores where there is a direct pointer, and else by a put. */
static void write_words(TESTER, int peer, const int32_t *words, size_t count)
{
	struct berth_window *shared_window = info_of(_metadata, sched).window;
	int32_t *direct = NULL;

	OK(berth_window_part(shared_window, peer, (void **)&direct, NULL));
	for (size_t i = count; direct && i--;)
		__atomic_store_n(&direct[i], words[i], __ATOMIC_RELEASE);
	OK(berth_window_put_signal(shared_window, peer, 0, words,
				   direct ? 0 : count * sizeof(*words), BERTH_SCHED_SIGNAL,
				   BERTH_SIGNAL_ADD, 1, NULL, PATIENCE));
}

static void await_put(TESTER, int peer)
{
	struct berth_window *shared_window = info_of(_metadata, sched).window;
	void *direct = NULL;

	OK(berth_window_part(shared_window, peer, &direct, NULL));
	if (!direct)
		OK(berth_window_wait(shared_window, peer, BERTH_SCHED_SIGNAL, 1, NULL, NULL,
				     PATIENCE));
}

TEST_SHM_AND_NET(peers_write_flags_through_the_window_until_one_dies, 2, 0)
{
	open_context(_metadata, rank ? FFN : ATTENTION, SHAPE(1, 2, 1, 2, 8, ROW, ROW),
		     OPTS(.comm = comm));
	if (!rank) {
		write_words(_metadata, 1, (int32_t[]){ 1, 17, 5, 6 }, 4);
		await_put(_metadata, 1);
		OK(berth_sched_attention(sched, PATIENCE));
		ASSERT_EQ(0, context->attention.micro_batch_id);
		raise(SIGKILL);
	}
	await_put(_metadata, 0);
	OK(berth_sched_ffn(sched, 0, PATIENCE));
	HAS(array_at(context->ffn.layer_ids_buf), 17);
	HAS(array_at(context->ffn.expert_ids_buf), 5, 6);
	write_words(_metadata, 0, (int32_t[]){ 1, 1 }, 2);
	FAILS(ECONNRESET, "rank 0", berth_sched_ffn(sched, 0, PATIENCE));
	berth_sched_close(sched);
}

static const int64_t *groups_of(const struct berth_batch *batch)
{
	return &batch->group_list->expert;
}

TEST(asynchronous_batching_takes_the_sessions_that_are_ready)
{
	static const int64_t groups[] = { 0, 1, 1, 2, 3, 1, 4, 1, 5, 2, 7, 1, 0, 0, 0, 0 };
	struct berth_batch batch = { .size = sizeof(batch) };
	int8_t packed[12][3];
	char *rows;

	open_context(_metadata, FFN, SHAPE(3, 2, 2, 2, 4, ROW, ROW), NULL);
	OK(berth_exchange_init(sched,
			       MODEL(.flags = BERTH_EXCHANGE_ASYNC | BERTH_EXCHANGE_INT8,
				     .hidden = 3, .type = BERTH_F16, .layers = 2),
			       0));
	rows = window + 512;
	for (int row = 0; row < 24; row++) {
		memset(rows + row * ROW, row, 3);
		memcpy(rows + row * ROW + 3, &(float){ (float)row }, sizeof(float));
	}
	READY(0, 1, 1, 1, 0, 3, 1), READY(1, 1, 0, 1, 0, 3, 1);
	OK(berth_exchange_batch(sched, packed, &batch, NULL, 0));
	CHECK(batch.rows == 8 && batch.groups == 6 && context->ffn.polling_index == 0);
	CHECK(!memcmp(groups_of(&batch), groups, sizeof(groups)));
	HAS(batch.sessions, 1, 1, 1, 1, 0, 0, 0, 0);
	HAS(batch.micro_batches, 1, 1, 1, 1, 1, 1, 1, 1);
	HAS(batch.layers, 0, 0, 0, 0, 1, 1, 1, 1);
	HAS(batch.tokens, 0, 0, 1, 1, 0, 0, 1, 1);
	HAS(batch.slots, 1, 0, 1, 0, 1, 0, 1, 0);
	for (int i = 0; i < 8; i++) {
		int row = (int[]){ 13, 12, 15, 14, 5, 4, 7, 6 }[i];

		CHECK(batch.inputs[i] == rows + row * ROW && batch.scales[i] == (float)row);
		CHECK(packed[i][0] == row && packed[i][2] == row);
	}
	HAS(descriptor(0, 1), 0, 1, INT32_MAX, INT32_MAX, INT32_MAX, INT32_MAX);

	/* Masked ids are dropped; so are bad ones and bad layers, and those are counted. */
	READY(0, 0, 2, 0, 1, 2, 1000000), READY(2, 0, 1, -1, 4, 1000000, 2),
		READY(1, 1, 0, 0, 0, 0, 0);
	OK(berth_exchange_batch(sched, NULL, &batch, NULL, 0));
	CHECK(batch.rows == 1 && batch.groups == 1 && context->ffn.polling_index == 1);
	CHECK(!memcmp(groups_of(&batch), (int64_t[16]){ 6, 1 }, sizeof(groups)));
	CHECK(peer_of(_metadata, sched, 0).bad_ids == 3 &&
	      peer_of(_metadata, sched, 2).bad_ids == 2);
	FAILS(EINVAL, "without a communicator", berth_exchange_return(sched, NULL, NULL, 0));
	FAILS(EBUSY, "the exchange runs", berth_sched_ffn(sched, 0, 0));
	berth_sched_close(sched);
}

TEST(combining_adds_the_shared_row_unweighted)
{
	uint16_t output = 0;

	open_context(_metadata, ATTENTION, SHAPE(1, 2, 1, 3, 8, ROW, ROW), NULL);
	OK(berth_exchange_init(sched, MODEL(.hidden = 1, .type = BERTH_F16, .shared_experts = 1),
			       0));
	for (int slot = 0; slot < 3; slot++) {
		FAILS(ETIMEDOUT, NULL,
		      berth_exchange_combine(sched, (float[]){ 0.25F, 0.5F }, &output, NULL, 0));
		*(uint16_t *)(window + 512 + slot * ROW) = to_half(BERTH_F16, (float)(1 << slot));
		set_flag((int32_t *)window + slot);
	}
	OK(berth_exchange_combine(sched, (float[]){ 0.25F, 0.5F }, &output, NULL, 0));
	CHECK(from_half(BERTH_F16, output) == 5.25F && context->attention.micro_batch_id == 0);
	HAS(window, 0, 0, 0);
	FAILS(ENOTCONN, "nowhere", berth_exchange_dispatch(sched, DISPATCH(.count = 0), NULL, 0));
	berth_sched_close(sched);
}

TEST(without_a_communicator_a_late_session_is_named_and_can_be_dropped)
{
	int32_t(*descriptors)[3];

	sched = new_context(_metadata, FFN, SHAPE(3, 1, 1, 1, 8, ROW, ROW), NULL);
	context = context_of(_metadata, sched);
	descriptors = info_of(_metadata, sched).data;
	descriptors[0][0] = 1;
	FAILS(ETIMEDOUT, "from sessions 1-2", berth_sched_ffn(sched, 0, 0));
	descriptors[2][0] = 1;
	FAILS(ETIMEDOUT, "from session 1", berth_sched_ffn(sched, 0, 0));
	FAILS(EINVAL, "no session 3", berth_sched_drop(sched, 3));
	OK(berth_sched_drop(sched, 1));
	OK(berth_sched_ffn(sched, 0, 0));
	ASSERT_EQ(2, context->ffn.out_num);
	HAS(array_at(context->ffn.session_ids_buf), 0, 2);
	berth_sched_close(sched);
}

TEST_HARNESS_MAIN
