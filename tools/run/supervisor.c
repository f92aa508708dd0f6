// SPDX-License-Identifier: MIT
/* The supervisor starts the ranks, and waits for them to end. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "launch.h"

/* The time for other ranks to notice a failure and report it, and then to obey SIGTERM. */
#define NOTICE_MS 250
#define GRACE_MS 3000

/*
 * Copies of a signal that arrive within this time are one signal. "pkill -f" signals both the
 * launcher and the supervisor, and timeout(1) both the launcher and its process group.
 */
#define MERGE_MS 50
/* How long a signal that was sent straight to us waits for the launcher to forward a copy. */
#define RELAY_MS 900

#define ENDING_SIGNALS \
	(SIGNAL_BIT(SIGHUP) | SIGNAL_BIT(SIGINT) | SIGNAL_BIT(SIGQUIT) | SIGNAL_BIT(SIGTERM))

struct supervisor {
	const struct handover *from;
	const struct launch *job;
	pid_t launcher_group;
	int signals; /* a signalfd of our own, since under gVisor one stays with its creator */
	pid_t pids[BERTH_HOST_RANKS_MAX];
	int running;
	int failed_rank, failed_status; /* as wait() gives it; 0 if no rank has failed */
	bool found_cause; /* that rank did not fail because it lost a peer */
	bool interrupted;
	int next_signal; /* to send at @deadline_ms, if not 0 */
	bool signalled; /* we have signalled the ranks to end */
	int64_t deadline_ms;
};

static int64_t now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* Returns an exit status if it cannot become the rank. */
static int become_rank(const struct supervisor *supervisor, pid_t parent, int rank,
		       const struct place *place)
{
	int code;

	if (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent)
		return EXIT_FAILED;
	if (place->policy &&
	    !take_place(supervisor->job, place, first_rank(supervisor->job) + rank))
		return EXIT_FAILED;
	if (rank) {
		int nothing = open("/dev/null", O_RDONLY);

		if (nothing > STDIN_FILENO && dup2(nothing, STDIN_FILENO) >= 0)
			close(nothing);
	}
	if (!set_number("BERTH_RANK", first_rank(supervisor->job) + rank) ||
	    !set_number("BERTH_LOCAL_RANK", rank) || !set_torch_rank(supervisor->job, rank))
		return complain(EXIT_FAILED, "out of memory");
	sigprocmask(SIG_SETMASK, &supervisor->from->old_mask, NULL);
	execvp(supervisor->job->program, supervisor->job->argv);

	code = errno;
	if (!rank)
		complain(0, "cannot run \"%s\": %s", supervisor->job->program, strerror(code));
	return code == ENOENT ? 127 : 126;
}

static int start_rank(struct supervisor *supervisor, const struct place *place, int rank)
{
	pid_t parent = getpid(), pid = fork();

	if (!pid)
		_exit(become_rank(supervisor, parent, rank, place));
	if (pid < 0)
		return complain(EXIT_FAILED, "cannot start rank %d: %s",
				first_rank(supervisor->job) + rank, strerror(errno));
	supervisor->pids[rank] = pid;
	supervisor->running++;
	return 0;
}

static void schedule(struct supervisor *supervisor, int signal, int64_t delay_ms)
{
	supervisor->next_signal = signal;
	supervisor->deadline_ms = now_ms() + delay_ms;
}

static bool is_our_doing(const struct supervisor *supervisor, int status)
{
	int signal = WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status) - 128;

	return supervisor->signalled &&
	       (signal == SIGTERM || (signal == SIGKILL && !supervisor->next_signal));
}

/* Returns the exit status that stands for the rank's. */
static int report(int rank, int status, const char *outcome)
{
	if (WIFSIGNALED(status))
		return complain(128 + WTERMSIG(status), "rank %d was killed by signal %d (%s)%s",
				rank, WTERMSIG(status), strsignal(WTERMSIG(status)), outcome);
	return status ? complain(WEXITSTATUS(status), "rank %d exited with status %d%s", rank,
				 WEXITSTATUS(status), outcome)
		      : EXIT_DONE;
}

static void note_end(struct supervisor *supervisor, int rank, int status)
{
	bool is_cause;

	supervisor->pids[rank] = 0;
	supervisor->running--;
	if (supervisor->job->keep_going && supervisor->running && !supervisor->signalled &&
	    !supervisor->interrupted)
		report(first_rank(supervisor->job) + rank, status, "; the others go on");
	if (!status || supervisor->found_cause)
		return;
	is_cause = !is_our_doing(supervisor, status) &&
		   !rank_lost_a_peer(first_rank(supervisor->job) + rank);
	if (supervisor->failed_status && !is_cause)
		return;

	supervisor->failed_rank = first_rank(supervisor->job) + rank;
	supervisor->failed_status = status;
	supervisor->found_cause = is_cause;
	/*
	 * The rank that caused the failure may still be exiting, and its status is the one to
	 * report.
	 */
	if (!supervisor->job->keep_going && !supervisor->signalled)
		schedule(supervisor, SIGTERM,
			 is_cause && !supervisor->interrupted ? NOTICE_MS : GRACE_MS);
}

static void reap(struct supervisor *supervisor)
{
	int status;
	pid_t pid;

	while ((pid = waitpid(-1, &status, WNOHANG)) > 0)
		for (int rank = 0; rank < supervisor->job->ranks; rank++)
			if (supervisor->pids[rank] == pid)
				note_end(supervisor, rank, status);
}

/* Without /proc, only the ranks themselves are known. */
static void kill_ranks(const struct supervisor *supervisor)
{
	signal_children(SIGKILL);
	for (int rank = 0; rank < supervisor->job->ranks; rank++)
		if (supervisor->pids[rank])
			kill(supervisor->pids[rank], SIGKILL);
}

static void forward(const struct supervisor *supervisor, struct delivery delivery)
{
	forward_signal(&delivery, supervisor->pids, supervisor->job->ranks);
}

/* A rank has been stopped for using the terminal from the background. */
static void lend_terminal(const struct supervisor *supervisor, int signal)
{
	if (move_terminal(supervisor->launcher_group, getpgrp()))
		kill(0, SIGCONT);
	else
		kill(supervisor->from->launcher, signal);
}

static void merge_copies(int signal, bool from_launcher)
{
	struct timespec timeout = { .tv_nsec = from_launcher ? 0 : RELAY_MS * 1000000L };
	sigset_t only;

	sigemptyset(&only);
	sigaddset(&only, signal);
	poll(NULL, 0, MERGE_MS);
	sigtimedwait(&only, NULL, &timeout);
}

static void handle_signal(struct supervisor *supervisor, const struct signalfd_siginfo *info)
{
	struct delivery delivery = { .signal = (int)info->ssi_signo };

	if (delivery.signal == SIGCHLD) {
		reap(supervisor);
		return;
	}
	if (delivery.signal == SIGTTIN || delivery.signal == SIGTTOU) {
		lend_terminal(supervisor, delivery.signal);
		return;
	}
	if ((pid_t)info->ssi_pid == getpid())
		return;
	if (info->ssi_code == SI_KERNEL) {
		/* The job has the terminal. */
		delivery.reached_group = getpgrp();
		kill(supervisor->from->launcher, delivery.signal);
	} else if (delivery.signal != SIGTSTP && delivery.signal != SIGCONT) {
		bool from_launcher = (pid_t)info->ssi_pid == supervisor->from->launcher;

		delivery.from_keyboard = from_launcher && info->ssi_code == SI_QUEUE;
		merge_copies(delivery.signal, from_launcher);
	}
	supervisor->interrupted |= !!(SIGNAL_BIT(delivery.signal) & ENDING_SIGNALS);
	forward(supervisor, delivery);
}

static bool launcher_is_alive(const struct supervisor *supervisor)
{
	return getppid() == supervisor->from->launcher;
}

/* Handles a signal if one comes in time. Returns false once the launcher is dead. */
static bool await_signal(struct supervisor *supervisor, int timeout_ms)
{
	struct pollfd signals = { .fd = supervisor->signals, .events = POLLIN };
	struct signalfd_siginfo info;

	if (poll(&signals, 1, timeout_ms) > 0 &&
	    read(signals.fd, &info, sizeof(info)) == sizeof(info) && launcher_is_alive(supervisor))
		handle_signal(supervisor, &info);
	return launcher_is_alive(supervisor);
}

static void escalate(struct supervisor *supervisor)
{
	supervisor->signalled = true;
	if (supervisor->next_signal == SIGTERM) {
		forward(supervisor,
			(struct delivery){ .signal = SIGTERM, .unless_sent = SIGNAL_BIT(SIGTERM) });
		schedule(supervisor, SIGKILL, GRACE_MS);
	} else {
		kill_ranks(supervisor);
		supervisor->next_signal = 0;
	}
}

static void await_ranks(struct supervisor *supervisor)
{
	while (supervisor->running) {
		int64_t left = supervisor->deadline_ms - now_ms();

		if (supervisor->next_signal && left <= 0)
			escalate(supervisor);
		else if (!await_signal(supervisor, supervisor->next_signal ? (int)left : -1))
			return;
	}
}

/* Sends SIGTERM to the orphans that have not had one of @signals, and waits for them all. */
static void await_orphans(struct supervisor *supervisor, unsigned long signals)
{
	int64_t deadline = now_ms() + GRACE_MS;

	while (launcher_is_alive(supervisor) && signal_children(0) && now_ms() < deadline) {
		forward(supervisor, (struct delivery){ .signal = SIGTERM, .unless_sent = signals });
		await_signal(supervisor, 50);
	}
}

/* A wrapper may die of a signal that its program is still handling. */
static void end_job(struct supervisor *supervisor)
{
	if (supervisor->interrupted)
		await_orphans(supervisor, ENDING_SIGNALS);
	await_orphans(supervisor, SIGNAL_BIT(SIGTERM));
	kill_ranks(supervisor);
	kill_children();
}

/*
 * While this is @armed, the kernel kills our process group when we die, which covers a kill
 * of the launcher and the supervisor together. Whichever end of the pipe is closed first
 * raises the signal on the other.
 */
static void arm_pipe(const int ends[2], bool armed)
{
	for (int i = 0; i < 2; i++) {
		fcntl(ends[i], F_SETFL, armed ? O_ASYNC : 0);
		fcntl(ends[i], F_SETSIG, SIGKILL);
		/* This comes last, since gVisor signals an owner as soon as O_ASYNC is set. */
		fcntl(ends[i], F_SETOWN, armed ? -getpid() : 0);
	}
}

int supervise(const struct handover *handover)
{
	struct supervisor supervisor = {
		.from = handover,
		.job = handover->job,
		.launcher_group = getpgrp(),
		.signals = signalfd(-1, &handover->signals, SFD_CLOEXEC),
	};
	int ends[2], ret = 0;

	/* SIGCONT tells us of the launcher's death even while we are stopped. */
	if (supervisor.signals < 0 || setpgid(0, 0) || prctl(PR_SET_PDEATHSIG, SIGCONT) ||
	    pipe2(ends, O_CLOEXEC))
		return complain(EXIT_FAILED, "cannot start the job: %s", strerror(errno));
	if (!launcher_is_alive(&supervisor))
		return EXIT_FAILED;
	if (prctl(PR_SET_CHILD_SUBREAPER, 1))
		claim_orphans_of_group();
	arm_pipe(ends, true);
	/*
	 * With another name, we survive "killall -9 berth" and can kill the processes outside
	 * our group.
	 */
	prctl(PR_SET_NAME, "rank-supervisor");

	for (int rank = 0; !ret && rank < supervisor.job->ranks; rank++)
		ret = start_rank(&supervisor, &handover->places[rank], rank);
	if (ret)
		kill_ranks(&supervisor);
	await_ranks(&supervisor);
	if (ret || supervisor.failed_status || supervisor.interrupted ||
	    !launcher_is_alive(&supervisor))
		end_job(&supervisor);
	move_terminal(getpgrp(), supervisor.launcher_group);
	if (!launcher_is_alive(&supervisor))
		return EXIT_FAILED;
	arm_pipe(ends, false);
	return ret ? ret : report(supervisor.failed_rank, supervisor.failed_status, "");
}
