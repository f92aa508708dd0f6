// SPDX-License-Identifier: MIT
/*
 * Choosing which of a rank's processes get a signal. A rank may be a wrapper, with the program
 * beneath it, and the program may have children of its own.
 *
 * A process that handles the signal is the program, or a wrapper that forwards the signal, so
 * the processes beneath it are left to it. Two kinds of wrapper are exceptions. A shell passes
 * nothing to the command that it runs in the foreground, and timeout(1) passes a signal on
 * twice: to its child, and to its process group.
 *
 * A terminal sends Ctrl-C to a whole process group, and wrappers such as Python's
 * subprocess.run() count on that: they handle it and forward nothing. So a signal from the
 * keyboard also goes to the children that share their parent's group.
 */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "launch.h"

/* The signals that each process has been sent, so that stopping a job does not repeat one. */
static struct recipient {
	pid_t pid;
	unsigned long signals;
} * recipients;
static size_t recipient_count;

struct walk {
	const struct delivery *delivery;
	struct process_list list;
};

static struct recipient *find_recipient(pid_t pid)
{
	for (size_t i = 0; i < recipient_count; i++)
		if (recipients[i].pid == pid)
			return &recipients[i];
	return NULL;
}

static void record(pid_t pid, int signal)
{
	struct recipient *recipient = find_recipient(pid);

	if (!recipient) {
		struct recipient *more =
			reallocarray(recipients, recipient_count + 1, sizeof(*more));

		if (!more)
			return;
		recipients = more;
		recipient = &recipients[recipient_count++];
		*recipient = (struct recipient){ .pid = pid };
	}
	recipient->signals |= SIGNAL_BIT(signal);
}

static bool is_left_alone(const struct walk *walk, const struct process *process)
{
	const struct recipient *recipient = find_recipient(process->pid);

	return recipient && recipient->signals & walk->delivery->unless_sent;
}

static void deliver(const struct walk *walk, const struct process *process, int signal)
{
	if (!walk->delivery->reached_group || process->group != walk->delivery->reached_group)
		kill(process->pid, signal);
}

/* A script has its own process name, so this checks the executable. */
static bool is_shell(const struct process *process)
{
	static const char *const shells[] = { "sh",  "ash",   "bash", "busybox", "dash",
					      "ksh", "ksh93", "mksh", "zsh" };
	char link[64], path[PATH_MAX] = "";

	snprintf(link, sizeof(link), "/proc/%d/exe", process->pid);
	if (readlink(link, path, sizeof(path) - 1) < 0)
		return false;
	for (size_t i = 0; i < ARRAY_SIZE(shells); i++)
		if (!strcmp(basename(path), shells[i]))
			return true;
	return false;
}

static bool has_child(const struct walk *walk, const struct process *process)
{
	child_for_each(child, &walk->list, process->pid) {
		return true;
	}
	return false;
}

static bool is_timeout(const struct walk *walk, const struct process *process)
{
	return !strcmp(process->name, "timeout") && has_child(walk, process);
}

/* A program that blocks a signal reads it from a signalfd. Shells block signals only briefly. */
static bool handles(const struct walk *walk, const struct process *process)
{
	unsigned long bit = SIGNAL_BIT(walk->delivery->signal);

	return process->caught & bit || (process->blocked & bit && !is_shell(process));
}

/*
 * A shell with a trap can forward a signal to a command that it started with "&", and such a
 * command starts with SIGQUIT ignored. Shells catch SIGINT even without a trap.
 */
static bool is_left_to_parent(const struct walk *walk, const struct process *parent,
			      const struct process *child)
{
	if (!handles(walk, parent) || is_timeout(walk, parent) ||
	    (walk->delivery->from_keyboard && child->group == parent->group))
		return false;
	return !is_shell(parent) ||
	       (walk->delivery->signal != SIGINT && child->ignored & SIGNAL_BIT(SIGQUIT));
}

/* NOLINTBEGIN(misc-no-recursion): these walk a tree of processes. */

/* A signal that ends a job goes to wrappers too, or a script would run its next command. */
static void send_ending(const struct walk *walk, const struct process *process)
{
	if (is_left_alone(walk, process))
		return;
	if (!is_timeout(walk, process)) {
		deliver(walk, process, walk->delivery->signal);
		record(process->pid, walk->delivery->signal);
	}
	child_for_each(child, &walk->list, process->pid) {
		if (!is_left_to_parent(walk, process, child))
			send_ending(walk, child);
	}
}

/* Returns whether it found a handler. */
static bool send_to_handlers(const struct walk *walk, const struct process *process)
{
	bool found = false;

	child_for_each(child, &walk->list, process->pid) {
		if (!is_left_to_parent(walk, process, child))
			found |= send_to_handlers(walk, child);
	}
	if (found || !handles(walk, process) || is_timeout(walk, process))
		return found;
	deliver(walk, process, walk->delivery->signal);
	return true;
}

/* A program's handler is not visible in /proc while it is in sigwait(), or under gVisor. */
static void send_past_wrappers(const struct walk *walk, const struct process *process)
{
	if (!is_timeout(walk, process) && !(is_shell(process) && has_child(walk, process))) {
		deliver(walk, process, walk->delivery->signal);
		return;
	}
	child_for_each(child, &walk->list, process->pid) {
		send_past_wrappers(walk, child);
	}
}

/* The kernel discards SIGTSTP for a process that has started a session of its own. */
static void send_to_all(const struct walk *walk, const struct process *process)
{
	int signal = walk->delivery->signal;

	deliver(walk, process,
		signal == SIGTSTP && process->session != getsid(0) ? SIGSTOP : signal);
	child_for_each(child, &walk->list, process->pid) {
		send_to_all(walk, child);
	}
}

/* A stopped process acts on no signal but SIGKILL until it is continued. */
static void continue_stopped(const struct walk *walk, const struct process *process)
{
	if (process->is_stopped)
		kill(process->pid, SIGCONT);
	child_for_each(child, &walk->list, process->pid) {
		continue_stopped(walk, child);
	}
}

/* NOLINTEND(misc-no-recursion) */

static void send_to_tree(const struct walk *walk, const struct process *root, bool is_rank)
{
	switch (walk->delivery->signal) {
	case SIGTSTP:
	case SIGCONT:
	case SIGWINCH:
		send_to_all(walk, root);
		break;
	case SIGUSR1:
	case SIGUSR2:
		/* These would kill the wrappers and helpers of a program that expects them. */
		if (!send_to_handlers(walk, root) && is_rank)
			send_past_wrappers(walk, root);
		break;
	default:
		send_ending(walk, root);
		continue_stopped(walk, root);
	}
}

void forward_signal(const struct delivery *delivery, const pid_t *pids, int ranks)
{
	struct walk walk = { .delivery = delivery, .list = list_processes() };
	bool listed[BERTH_HOST_RANKS_MAX] = { false };
	pid_t self = getpid();

	child_for_each(child, &walk.list, self) {
		int rank = 0;

		while (rank < ranks && pids[rank] != child->pid)
			rank++;
		if (rank < ranks)
			listed[rank] = true;
		send_to_tree(&walk, child, rank < ranks);
	}
	/* Without /proc, only the ranks themselves are known. */
	for (int rank = 0; rank < ranks; rank++) {
		struct process unlisted = { .pid = pids[rank], .session = getsid(0) };

		if (!pids[rank] || listed[rank])
			continue;
		unlisted.group = getpgid(pids[rank]);
		send_to_tree(&walk, &unlisted, true);
	}
	free(walk.list.items);
}
