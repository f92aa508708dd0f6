// SPDX-License-Identifier: MIT
/*
 * Sending from the caller's own pages, by way of a pipe. Most of the cost of a long
 * send is clearing the socket's buffers and copying into them.
 *
 * MSG_ZEROCOPY would count the pages against the memlock limit, and copies after
 * all between two containers of one machine.
 */
#include <fcntl.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "engine.h"

static bool open_pipe(struct net *net)
{
	int ends[2] = { -1, -1 };

	berth_private_fd_begin();
	if (pipe2(ends, O_CLOEXEC | O_NONBLOCK))
		ends[0] = ends[1] = -1;
	net->pipe[0] = berth_private_fd_end(ends[0]);
	net->pipe[1] = private_fd(ends[1]);
	/* A header and a payload that is not aligned take two more pages. */
	return net->pipe[0] >= 0 && net->pipe[1] >= 0 &&
	       fcntl(net->pipe[1], F_SETPIPE_SZ, 2 * MAX_FRAME_BYTES) > 0;
}

void berth_splice_close(struct net *net)
{
	berth_private_fd_close(net->pipe[0]);
	berth_private_fd_close(net->pipe[1]);
	net->pipe[0] = net->pipe[1] = -1;
}

bool berth_splice_is_possible(struct net *net)
{
	if (net->pipe[0] < 0 && !net->cannot_splice && !open_pipe(net)) {
		net->cannot_splice = true;
		berth_splice_close(net);
	}
	return !net->cannot_splice;
}

/* There is no MSG_NOSIGNAL for it. A SIGPIPE that the program has pending stays. */
static ssize_t splice_quietly(int pipe, int socket, size_t bytes)
{
	sigset_t broken_pipe, old, pending;
	ssize_t sent;
	bool theirs;

	sigemptyset(&broken_pipe);
	sigaddset(&broken_pipe, SIGPIPE);
	pthread_sigmask(SIG_BLOCK, &broken_pipe, &old);
	theirs = sigismember(&old, SIGPIPE) && !sigpending(&pending) &&
		 sigismember(&pending, SIGPIPE);
	sent = syscall(SYS_splice, pipe, NULL, socket, NULL, bytes, SPLICE_F_NONBLOCK);
	if (sent < 0)
		sent = -errno;
	if (sent != (ssize_t)bytes && !theirs)
		sigtimedwait(&broken_pipe, NULL, &(struct timespec){ 0 });
	pthread_sigmask(SIG_SETMASK, &old, NULL);
	return sent;
}

ssize_t berth_splice(struct connection *connection, const struct frame *frame, const char *payload)
{
	struct iovec pages = { (void *)payload, frame->bytes };
	struct net *net = connection->net;
	ssize_t queued = syscall(SYS_write, net->pipe[1], frame, sizeof(*frame));
	ssize_t taken = syscall(SYS_vmsplice, net->pipe[1], &pages, 1, SPLICE_F_NONBLOCK);
	ssize_t sent = -ENOSYS;

	if (queued == sizeof(*frame) && taken > 0)
		sent = splice_quietly(net->pipe[0], connection->sock.fd, queued + taken);
	if (sent > 0 && sent == queued + taken)
		return sent;
	while (syscall(SYS_read, net->pipe[0], net->scratch, MAX_TRANSFERS * SCRATCH_BYTES) > 0)
		continue;
	if (sent > 0 || sent == -EAGAIN || sent == -EPIPE || sent == -ECONNRESET)
		return sent;
	/* A sandbox denies it, or this is memory that has no pages. */
	net->cannot_splice = true;
	berth_splice_close(net);
	return 0;
}
