// SPDX-License-Identifier: MIT
/* A channel's status record. The writer is its rank 0, and each reader has its slot's number. */
#include "channel.h"

int berth_channel_add_record(struct berth_channel *channel)
{
	const struct endpoint *endpoint = &channel->endpoint;
	struct record_header *header;

	channel->record = berth_record_create(sizeof(*channel->record));
	if (!channel->record)
		return -ENOMEM;
	header = &channel->record->header;
	header->id = berth_memfd_id(endpoint->arena.access.memfd);
	header->shared_bytes = channel->writing ? channel->writer.ring.data_bytes
						: channel->reader.ring.data_bytes;
	header->rank = (int32_t)(endpoint->service.rank_slot - channel->rank_slots);
	header->ranks = (int32_t)channel->max_readers + 1;
	header->node = berth_placement_node(&endpoint->placement);
	berth_record_publish(header, BERTH_JOB_KIND_CHANNEL, channel->handle, NULL);
	return 0;
}

/* It writes each word once, so that a snapshot never finds the set empty. */
static void list_slowest_readers(const struct berth_channel *channel, struct wait_record *wait)
{
	for (uint32_t first = 0; first <= channel->max_readers; first += 64) {
		uint64_t word = 0;

		for (uint32_t rank = first ?: 1; rank < first + 64 && rank <= channel->max_readers;
		     rank++)
			if (channel->wait_kind == OPERATION_SEND &&
			    rank_slot_is_taken(&channel->rank_slots[rank]) &&
			    load_relaxed(&channel->positions[rank - 1].consumed) <=
				    channel->writer.freed)
				word |= UINT64_C(1) << rank % 64;
		wait->waiting_for[first / 64] = word;
	}
}

void berth_channel_record_wait(struct berth_channel *channel)
{
	struct wait_record *wait = &channel->record->wait;
	struct operation_record *operation = &wait->operation;

	if (operation->kind != channel->wait_kind ||
	    (channel->timed_out_at && berth_now_ns() - channel->timed_out_at > REPEAT_GAP_NS))
		operation->start = read_ticks();
	if (channel->writing)
		list_slowest_readers(channel, wait);
	else
		wait_record_add(wait, 0);
	operation->end = 0;
	operation->sequence = channel->wait_kind == OPERATION_READER_WAIT
				      ? 0
				      : channel->record->header.operations + 1;
	operation->peer = BERTH_ANY_PEER;
	operation->flags = BERTH_OPERATION_IS_AWAITED;
	store_release(&operation->kind, channel->wait_kind);
	channel->timed_out_at = 0;
	channel->is_waiting = true;
}

void berth_channel_record_result(struct berth_channel *channel, int result)
{
	struct operation_record *operation = &channel->record->wait.operation;

	if (result == -ETIMEDOUT || result == -EINTR) {
		operation->end = read_ticks();
		channel->timed_out_at = berth_now_ns();
	} else {
		store_relaxed(&operation->kind, OPERATION_NONE);
		channel->is_waiting = false;
	}
}

/* A writer waits only if its last call has timed out. */
void berth_channel_record_arming(struct berth_channel *channel)
{
	if (channel->writing ? !channel->is_waiting : channel->busy)
		return;
	if (!channel->writing)
		channel->wait_kind = OPERATION_RECEIVE;
	berth_channel_record_wait(channel);
}
