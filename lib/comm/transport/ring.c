// SPDX-License-Identifier: MIT
/* Writing to a ring, and the slow parts of reading one. */
#include "ring.h"

/*
 * Short fragments let the reader start early. Long ones cost less per byte, above all with
 * non-temporal stores, which need a fence for each.
 */
#define MIN_FRAGMENT_BYTES (8 * KIB)
#define MIN_STREAMED_FRAGMENT_BYTES (16 * KIB)
#define MAX_FRAGMENT_BYTES (64 * KIB)

int berth_ring_writer_init(struct ring_writer *writer)
{
	writer->ends = calloc(writer->ring.slot_count, sizeof(*writer->ends));
	return writer->ends ? 0 : fail_no_memory();
}

void berth_ring_writer_close(struct ring_writer *writer, bool inherited)
{
	if (writer->ends && !inherited) {
		berth_ring_refresh(writer);
		for (struct bulk *bulk = writer->bulk; bulk < writer->bulk + RING_EXTENTS; bulk++) {
			if (bulk->busy_until <= writer->freed)
				berth_extent_free(&writer->endpoint->arena, &bulk->extent);
			berth_extent_unmap(&bulk->extent);
		}
	}
	free(writer->ends);
}

void berth_ring_free_bulk(struct ring_writer *writer)
{
	for (int i = 0; i < RING_EXTENTS; i++)
		berth_extent_free(&writer->endpoint->arena, &writer->bulk[i].extent);
}

bool berth_ring_refresh(struct ring_writer *writer)
{
	uint64_t consumed = writer->consumed(writer);

	if (consumed <= writer->freed || consumed > writer->head)
		return false;
	writer->freed = consumed;
	writer->freed_position = writer->ends[(consumed - 1) & (writer->ring.slot_count - 1)];
	return true;
}

/* One slot is always kept free, so that a message can be withdrawn without waiting. */
static __hot_inline bool fits(const struct ring_writer *writer, uint64_t end)
{
	return writer->head - writer->freed + 2 <= writer->ring.slot_count &&
	       end - writer->freed_position <= writer->ring.data_bytes;
}

static __hot_inline bool make_room(struct ring_writer *writer, uint64_t end)
{
	return likely(fits(writer, end)) || (berth_ring_refresh(writer) && fits(writer, end));
}

/* Returns the next position at which @bytes fit without wrapping. */
static __hot_inline uint64_t next_position(const struct ring_writer *writer, size_t bytes)
{
	size_t left = writer->ring.data_bytes - (writer->position & (writer->ring.data_bytes - 1));

	return writer->position + (bytes > left ? left : 0);
}

static __hot_inline char *data_at(const struct ring_writer *writer, uint64_t position)
{
	return writer->ring.data + (position & (writer->ring.data_bytes - 1));
}

static __hot_inline struct slot *next_slot(const struct ring_writer *writer)
{
	return ring_slot(&writer->ring, writer->head);
}

static __hot_inline void publish(struct ring_writer *writer, struct slot *slot, enum slot_kind kind,
				 size_t total)
{
	uint64_t head = writer->head++;

	store_relaxed(&slot->envelope, writer->envelope);
	if (kind != SLOT_INLINE)
		store_relaxed(&slot->total, total);
	store_release(&slot->header,
		      slot_header(head, kind) |
			      (kind == SLOT_INLINE ? total << SLOT_LENGTH_SHIFT : 0));
	writer->ends[head & (writer->ring.slot_count - 1)] = writer->position;
}

static __hot_inline void publish_data(struct ring_writer *writer, enum slot_kind kind, uint64_t at,
				      size_t bytes, size_t total)
{
	struct slot *slot = next_slot(writer);

	writer->position = at + align_up(bytes, CACHE_LINE);
	store_relaxed(&slot->offset, at & (writer->ring.data_bytes - 1));
	store_relaxed(&slot->bytes, bytes);
	publish(writer, slot, kind, total);
}

static __hot_inline void publish_inline(struct ring_writer *writer, const char *message,
					size_t bytes)
{
	struct slot *slot = next_slot(writer);

	copy_bytes(writer->endpoint->kernels, slot->data, message, bytes);
	publish(writer, slot, SLOT_INLINE, bytes);
}

static __hot_inline void wake_readers(struct ring_writer *writer)
{
	full_barrier();
	doorbell_ring(writer->readers, EVENT_MESSAGE);
}

/* Whether all fragments of @bytes fit now. Up to one @step is lost where the data wraps. */
static bool all_fit(const struct ring_writer *writer, size_t bytes, size_t step)
{
	return writer->head - writer->freed + (bytes >> __builtin_ctzl(step)) + 2 <=
		       writer->ring.slot_count &&
	       writer->position + align_up(bytes, CACHE_LINE) + step - writer->freed_position <=
		       writer->ring.data_bytes;
}

static int push_fragments(struct ring_writer *writer, const char *message, size_t bytes,
			  size_t *sent)
{
	size_t most = min_size(MAX_FRAGMENT_BYTES, writer->ring.data_bytes / 4);
	size_t least = sharer_may_stream(&writer->sharer, bytes) ? MIN_STREAMED_FRAGMENT_BYTES
								 : MIN_FRAGMENT_BYTES;
	size_t step = min_size(max_size(round_down_to_power(bytes) / 16, least), most);
	size_t before = *sent;

	if (!before) {
		bool certain = bytes <= step || all_fit(writer, bytes, step) ||
			       (berth_ring_refresh(writer) && all_fit(writer, bytes, step));

		writer->fragment_kind = certain ? SLOT_DATA : SLOT_TENTATIVE;
		writer->first_fragment = writer->head;
	}
	while (*sent < bytes) {
		size_t start = (bytes - *sent - 1) & -step, length = bytes - *sent - start;
		uint64_t at = next_position(writer, length);

		if (!make_room(writer, at + length))
			break;
		share_with(&writer->sharer, writer->endpoint->kernels, data_at(writer, at),
			   message + start, length);
		publish_data(writer, writer->fragment_kind, at, length, bytes);
		*sent += length;
		/* Wakes a sleeping reader early. wake_readers() catches any that this misses. */
		doorbell_ring(writer->readers, EVENT_MESSAGE);
	}
	if (*sent == before)
		return POLL_AGAIN;
	wake_readers(writer);
	return *sent == bytes ? 0 : POLL_PROGRESSED;
}

int berth_ring_push(struct ring_writer *writer, const char *message, size_t bytes, size_t *sent)
{
	if (bytes > INLINE_BYTES)
		return push_fragments(writer, message, bytes, sent);
	if (!make_room(writer, writer->position))
		return POLL_AGAIN;
	publish_inline(writer, message, bytes);
	wake_readers(writer);
	return 0;
}

int berth_ring_push_whole(struct ring_writer *writer, const char *message, size_t bytes)
{
	size_t sent = 0;
	void *space;
	int ret;

	if (bytes <= INLINE_BYTES)
		return berth_ring_push(writer, message, bytes, &sent);
	ret = berth_ring_reserve(writer, bytes, &space);
	if (ret)
		return ret;
	share_with(&writer->sharer, writer->endpoint->kernels, space, message, bytes);
	berth_ring_commit(writer, bytes);
	return 0;
}

/*
 * Takes back the last slot by giving it the number that it had one lap earlier. Fails if the reader
 * has claimed it.
 */
static bool retract_last(struct ring_writer *writer)
{
	const struct ring *ring = &writer->ring;
	uint64_t last = writer->head - 1, header = slot_header(last, SLOT_TENTATIVE);

	if (!compare_exchange(&ring_slot(ring, last)->header, &header,
			      slot_header(last - ring->slot_count, SLOT_DATA)))
		return false;
	writer->head = last;
	writer->position = writer->ends[(last - 1) & (ring->slot_count - 1)];
	return true;
}

/* The reader claims slots in order, so all that come before a claimed one are claimed too. */
bool berth_ring_withdraw(struct ring_writer *writer)
{
	while (writer->head > writer->first_fragment) {
		if (retract_last(writer))
			continue;
		publish(writer, next_slot(writer), SLOT_WITHDRAWN, 0);
		wake_readers(writer);
		return true;
	}
	return false;
}

int berth_ring_announce(struct ring_writer *writer, size_t bytes)
{
	if (!make_room(writer, writer->position))
		return POLL_AGAIN;
	publish_data(writer, SLOT_DATA, writer->position, 0, bytes);
	wake_readers(writer);
	return 0;
}

/* Rounds up by about an eighth, so that slowly growing messages seldom reallocate. */
static size_t bulk_size(size_t bytes)
{
	size_t step = max_size(round_down_to_power(bytes) / 8, berth_page_bytes());

	if (bytes >= berth_huge_page_bytes() / 2)
		step = max_size(step, berth_huge_page_bytes());
	return bytes > MAX_BYTES ? bytes : align_up(bytes, step);
}

/* Readers may still map the extent, but have consumed its last message. */
static void release_bulk(struct arena *arena, struct extent *extent)
{
	struct extent old = *extent;

	berth_extent_leave(arena, extent);
	if (old.data)
		berth_arena_release(arena, old.offset, old.bytes);
}

static __cold int grow_bulk(struct endpoint *endpoint, struct extent *extent, size_t bytes)
{
	struct arena *arena = &endpoint->arena;
	uint64_t offset;
	int ret;

	release_bulk(arena, extent);
	bytes = bulk_size(bytes);
	ret = berth_arena_claim(arena, bytes, &offset);
	if (ret)
		return ret;
	ret = berth_extent_map(arena, offset, bytes, extent);
	if (ret) {
		berth_arena_release(arena, offset, bytes);
		return ret;
	}
	ret = berth_populate(arena->access.memfd, extent, BERTH_PAGES_AUTO, &endpoint->placement,
			     &endpoint->fallbacks);
	ret = ret ?: berth_endpoint_pin(endpoint, extent->data, bytes);
	if (ret)
		release_bulk(arena, extent);
	return ret;
}

/* Prefers the first extent, since that one is more likely to be in the cache. */
static int reserve_bulk(struct ring_writer *writer, size_t bytes, void **space)
{
	struct bulk *bulk = writer->bulk;
	int ret;

	berth_ring_refresh(writer);
	if (bulk->busy_until > writer->freed)
		bulk++;
	if (bulk->busy_until > writer->freed || !fits(writer, writer->position))
		return POLL_AGAIN;
	ret = bytes > bulk->extent.bytes ? grow_bulk(writer->endpoint, &bulk->extent, bytes) : 0;
	if (ret)
		return ret;
	writer->reserved_kind = SLOT_BULK + (bulk - writer->bulk);
	*space = bulk->extent.data;
	return 0;
}

int berth_ring_reserve(struct ring_writer *writer, size_t bytes, void **space)
{
	uint64_t at = next_position(writer, bytes);

	if (bytes > writer->ring.data_bytes / 4)
		return reserve_bulk(writer, bytes, space);
	if (!make_room(writer, at + bytes))
		return POLL_AGAIN;
	writer->reserved_kind = SLOT_DATA;
	writer->reserved_at = at;
	*space = data_at(writer, at);
	return 0;
}

int berth_ring_reserve_overflow(struct ring_writer *writer, size_t start, void **space)
{
	struct extent *extent = &writer->bulk[SLOT_OVERFLOW - SLOT_BULK].extent;
	int ret;

	if (!fits(writer, writer->position))
		return POLL_AGAIN;
	ret = extent->data ? 0 : grow_bulk(writer->endpoint, extent, writer->ring.data_bytes);
	if (ret)
		return ret;
	writer->reserved_kind = SLOT_OVERFLOW;
	writer->reserved_at = start;
	*space = extent->data + start;
	return 0;
}

void berth_ring_commit(struct ring_writer *writer, size_t bytes)
{
	if (writer->reserved_kind != SLOT_DATA) {
		struct bulk *bulk = &writer->bulk[writer->reserved_kind - SLOT_BULK];
		struct slot *slot = next_slot(writer);

		store_relaxed(&slot->offset, bulk->extent.offset);
		store_relaxed(&slot->bytes, bulk->extent.bytes);
		if (writer->reserved_kind == SLOT_OVERFLOW)
			store_relaxed(&slot->start, writer->reserved_at);
		publish(writer, slot, writer->reserved_kind, bytes);
		bulk->busy_until = writer->head;
	} else if (bytes <= INLINE_BYTES) {
		publish_inline(writer, data_at(writer, writer->reserved_at), bytes);
	} else {
		publish_data(writer, SLOT_DATA, writer->reserved_at, bytes, bytes);
	}
	wake_readers(writer);
}

void berth_ring_reader_close(struct ring_reader *reader)
{
	for (int i = 0; i < RING_EXTENTS; i++)
		berth_extent_unmap(&reader->bulk[i]);
}

int berth_ring_peek_bulk(struct ring_reader *reader, const struct slot *slot, uint32_t kind,
			 struct fragment *fragment)
{
	uint64_t offset = load_relaxed(&slot->offset), bytes = load_relaxed(&slot->bytes);
	uint64_t start = kind == SLOT_OVERFLOW ? load_relaxed(&slot->start) : 0;
	struct extent *extent;

	if (kind < SLOT_BULK || kind > SLOT_OVERFLOW || !bytes || start % CACHE_LINE ||
	    !range_fits(start, fragment->total, bytes))
		return fail(-EPROTO,
			    "shared memory is damaged: slot %llu of a queue makes no sense",
			    (unsigned long long)reader->next);
	extent = &reader->bulk[kind - SLOT_BULK];
	if (extent->offset != offset || extent->bytes != bytes) {
		int ret;

		berth_extent_unmap(extent);
		ret = berth_extent_map(&reader->endpoint->arena, offset, bytes, extent);
		if (ret)
			return ret;
	}
	fragment->data = extent->data + start;
	/* The writer has few extents, so make ring_consume() report this one at once. */
	reader->peeked_bytes = reader->ring.data_bytes;
	return 0;
}

/* Only the peeked fragment has been claimed, so a withdrawal would be in the next slot. */
bool berth_ring_skip_withdrawn(struct ring_reader *reader)
{
	uint64_t after = reader->next + 1;

	if (load_acquire(&ring_slot(&reader->ring, after)->header) !=
	    slot_header(after, SLOT_WITHDRAWN))
		return false;
	reader->next = after + 1;
	berth_ring_report(reader);
	return true;
}

void berth_ring_report(struct ring_reader *reader)
{
	reader->reported = reader->next;
	reader->unreported_bytes = 0;
	store_release(reader->consumed, reader->next);
	full_barrier();
	doorbell_ring(reader->writer, EVENT_SPACE);
}
