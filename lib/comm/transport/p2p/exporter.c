// SPDX-License-Identifier: MIT
/*
 * Passing mapped memory (VMM) to another process. It may consist of thousands of allocations, and
 * both open fds and fds in flight are limited. So a client asks for one allocation at a time, and a
 * thread of the owner exports it then. All clients share one socket for their requests, and each
 * request carries the socket for its reply.
 */
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>

#include "memory.h"

/* A dedicated thread replies, so this is far more time than it needs. */
#define REPLY_NS (10 * BERTH_SEC)

struct exporter {
	char *base;
	size_t bytes;
	int socket;
	pthread_t thread;
};

struct reply {
	uint64_t bytes; /* of the allocation; or 0 after a failure */
	struct gpu_ipc_handle fabric; /* unless an fd comes with the reply */
	char failure[200];
};

static int open_sockets(int ends[2])
{
	int ret;

	berth_private_fd_begin();
	ret = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends);
	if (ret)
		ends[0] = ends[1] = -1;
	berth_private_fds_end(ends, 2);
	if (ends[0] >= 0 && ends[1] >= 0)
		return 0;
	ret = fail_errno("cannot open a pair of Unix sockets");
	berth_private_fd_close(ends[0]);
	berth_private_fd_close(ends[1]);
	return ret;
}

/* @fd may be -1. */
static bool send_packet(int socket, void *data, size_t bytes, int fd)
{
	return berth_send_with_fds(socket, data, bytes, &fd, fd >= 0);
}

/* *@fd gets a private fd or -1, even if the packet has the wrong length. */
static bool receive_packet(int socket, void *data, size_t bytes, int *fd)
{
	return berth_receive_with_fds(socket, data, bytes, fd, 1) == (ssize_t)bytes;
}

static void answer(const struct exporter *exporter, uint64_t offset, int socket)
{
	struct gpu_mapped_handle handle = { .fd = -1 };
	struct gpu_pointer pointer = { 0 };
	struct reply reply = { 0 };
	int ret =
		offset < exporter->bytes ? berth_gpu_locate(exporter->base + offset, &pointer) : 0;

	if (!ret && (!pointer.base || (uint64_t)(pointer.base - exporter->base) != offset))
		ret = fail(-EINVAL, "no allocation starts at offset %llu",
			   (unsigned long long)offset);
	ret = ret ?: gpu_call(pointer.gpu, mapped_export, &pointer, &handle);
	if (ret)
		snprintf(reply.failure, sizeof(reply.failure), "%s", berth_last_error());
	reply.bytes = ret ? 0 : pointer.bytes;
	reply.fabric = handle.fabric;
	send_packet(socket, &reply, sizeof(reply), handle.fd);
	berth_private_fd_close(handle.fd);
}

static void *serve(void *arg)
{
	const struct exporter *exporter = arg;
	struct pollfd requests = { .fd = exporter->socket, .events = POLLIN };

	while (poll(&requests, 1, -1) < 0 || requests.revents == POLLIN) {
		uint64_t offset;
		int socket;

		if (receive_packet(exporter->socket, &offset, sizeof(offset), &socket) &&
		    socket >= 0)
			answer(exporter, offset, socket);
		berth_private_fd_close(socket);
	}
	return NULL;
}

int berth_exporter_start(char *base, size_t bytes, struct exporter **out, int *socket)
{
	struct exporter *exporter = malloc(sizeof(*exporter));
	int ends[2], ret = exporter ? open_sockets(ends) : fail_no_memory();

	if (ret) {
		free(exporter);
		return ret;
	}
	*exporter = (struct exporter){ .base = base, .bytes = bytes, .socket = ends[0] };
	ret = berth_thread_start(&exporter->thread, "berth-export", serve, exporter);
	if (ret) {
		berth_private_fd_close(ends[0]);
		berth_private_fd_close(ends[1]);
		free(exporter);
		return ret;
	}
	*out = exporter;
	*socket = ends[1];
	return 0;
}

void berth_exporter_stop(struct exporter *exporter, bool inherited)
{
	if (exporter && !inherited) {
		shutdown(exporter->socket, SHUT_RDWR);
		pthread_join(exporter->thread, NULL);
		berth_private_fd_close(exporter->socket);
	}
	free(exporter);
}

/* @ends are the sockets for the reply. *@fd is set even after a failure. */
static int ask(int socket, const int ends[2], uint64_t offset, struct reply *reply, int *fd)
{
	struct pollfd fds[] = { { .fd = ends[0], .events = POLLIN }, { .fd = socket } };
	int64_t deadline = berth_deadline(REPLY_NS);

	*fd = -1;
	if (!send_packet(socket, &offset, sizeof(offset), ends[1]))
		return fail_errno("cannot ask the owner for its memory");
	while (poll(fds, ARRAY_SIZE(fds), (int)(berth_time_left(deadline) / BERTH_MSEC)) < 0 &&
	       errno == EINTR)
		continue;
	if (!receive_packet(ends[0], reply, sizeof(*reply), fd))
		return fail(-EIO, "the owner did not pass its memory");
	if (!reply->bytes)
		return fail(-EIO, "the owner cannot export its memory: %.*s",
			    (int)sizeof(reply->failure), reply->failure);
	return 0;
}

static int import_all(struct gpu *gpu, int socket, char *base, size_t bytes, size_t *mapped)
{
	int ends[2], ret = open_sockets(ends);

	if (ret)
		return ret;
	while (!ret && *mapped < bytes) {
		struct gpu_mapped_handle handle;
		struct reply reply = { 0 };

		ret = ask(socket, ends, *mapped, &reply, &handle.fd);
		if (!ret && reply.bytes > bytes - *mapped)
			ret = fail(-EIO, "the owner passed more memory than it described");
		handle.fabric = reply.fabric;
		ret = ret
			      ?: gpu_call(gpu, mapped_import, gpu, &handle, base + *mapped,
					  reply.bytes);
		*mapped += ret ? 0 : reply.bytes;
		berth_private_fd_close(handle.fd);
	}
	berth_private_fd_close(ends[0]);
	berth_private_fd_close(ends[1]);
	return ret;
}

int berth_exporter_import(struct gpu *gpu, int socket, size_t bytes, void **base)
{
	size_t mapped = 0;
	int ret = gpu_call(gpu, mapped_reserve, bytes, base);

	if (ret)
		return ret;
	ret = import_all(gpu, socket, *base, bytes, &mapped);
	if (ret)
		gpu_call(gpu, mapped_release, *base, mapped, bytes);
	return ret;
}
