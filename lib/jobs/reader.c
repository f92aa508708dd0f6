// SPDX-License-Identifier: MIT
/*
 * Copying the records out of another process's status file. That process may be hostile, so the
 * file is read and never mapped, and a copy is checked after it has been made.
 */
#include <sys/stat.h>

#include "snapshot.h"

#define MAX_FILE_BYTES (256 * MIB)
/* With 64 KiB pages, a record is rounded up by nearly so much. */
#define MAX_RECORD_BYTES (rank_record_bytes(BERTH_RANKS_MAX) + 64 * KIB)
/* A record that changes during each of so many copies is taken as it is. */
#define COPY_ATTEMPTS 8

static bool read_at(int fd, void *data, size_t bytes, size_t offset)
{
	return TEMP_FAILURE_RETRY(pread(fd, data, bytes, (off_t)offset)) == (ssize_t)bytes;
}

/* Returns how many bytes of the record are in use, or 0 if its header makes no sense. */
static size_t used_bytes(const struct record_header *header)
{
	bool has_rank = header->rank >= 0 && header->rank < header->ranks;

	if (header->kind == BERTH_JOB_KIND_JOB && has_rank && header->ranks <= BERTH_RANKS_MAX)
		return rank_record_bytes(header->ranks);
	if (header->kind == BERTH_JOB_KIND_CHANNEL && has_rank && header->ranks <= MAX_RECORD_RANKS)
		return sizeof(struct channel_record);
	return header->kind == BERTH_JOB_KIND_REGION ? sizeof(*header) : 0;
}

static bool is_same_record(const struct record_header *one, const struct record_header *other)
{
	return one->magic == other->magic && one->kind == other->kind && one->rank == other->rank &&
	       one->ranks == other->ranks;
}

/*
 * The header is read before and after the body. The counts in the first say what had been written
 * by then, and those in the second what may have been overwritten. Returns false if the record has
 * been closed.
 */
static bool copy_record(int fd, size_t offset, struct record_header before,
			struct record_copy *copy)
{
	size_t body_bytes = used_bytes(&before) - sizeof(before);
	struct record_header after;

	for (int attempt = 1;; attempt++, before = after) {
		uint64_t overwritten;

		if (!read_at(fd, copy->header + 1, body_bytes, offset + sizeof(before)) ||
		    !read_at(fd, &after, sizeof(after), offset) || !is_same_record(&before, &after))
			return false;
		overwritten = min_size(after.operations - before.operations, HISTORY_LENGTH - 1);
		copy->history_length =
			(int)min_size(before.operations, HISTORY_LENGTH - 1 - overwritten);
		if (attempt == COPY_ATTEMPTS || (after.tables_written == before.tables_written &&
						 overwritten < HISTORY_LENGTH / 4))
			break;
	}
	before.name[BERTH_NAME_MAX] = before.group[BERTH_NAME_MAX] = '\0';
	*copy->header = before;
	copy->read_at = read_ticks();
	return true;
}

static void clean_peers(struct rank_record *record)
{
	for (int rank = 0; rank < record->header.ranks; rank++) {
		struct pair_record *peer = &record->peers[rank];

		peer->transport[sizeof(peer->transport) - 1] = '\0';
		peer->pid = peer->pid > 0 ? peer->pid : 0;
	}
}

static int add_record(struct berth_jobs *jobs, int process, int fd, size_t offset,
		      const struct record_header *header)
{
	struct record_copy copy = { .process = process };
	int ret = grow_array(jobs->records, jobs->record_count);

	if (ret)
		return ret;
	copy.header = malloc(used_bytes(header));
	if (!copy.header)
		return fail_no_memory();
	if (!copy_record(fd, offset, *header, &copy)) {
		free(copy.header);
		return 0;
	}
	if (header->kind == BERTH_JOB_KIND_JOB)
		clean_peers((struct rank_record *)copy.header);
	jobs->records[jobs->record_count++] = copy;
	return 0;
}

int berth_records_read(struct berth_jobs *jobs, int process, int fd)
{
	const struct process *owner = &jobs->processes[process];
	struct record_header header;
	size_t offset = 0, allocated;
	struct stat status;
	int ret = 0;

	if (fstat(fd, &status))
		return 0;
	/* A sparse file must not make the reader allocate more than its owner has. */
	allocated = min_size(status.st_blocks, MAX_FILE_BYTES / 512) * 512;
	while (!ret && offset < MAX_FILE_BYTES && allocated >= RECORD_ALIGNMENT &&
	       read_at(fd, &header, sizeof(header), offset)) {
		size_t bytes = header.record_bytes;

		if (header.magic != RECORD_MAGIC || !bytes || bytes % RECORD_ALIGNMENT ||
		    bytes > min_size(allocated, MAX_RECORD_BYTES)) {
			offset += RECORD_ALIGNMENT;
			continue;
		}
		if (header.version != RECORD_VERSION)
			return berth_set_add(&jobs->unreadable_pids, owner->pid);
		if (header.pid == owner->own_pid && used_bytes(&header) &&
		    used_bytes(&header) <= bytes)
			ret = add_record(jobs, process, fd, offset, &header);
		offset += bytes;
		allocated -= bytes;
	}
	return ret;
}
