/* SPDX-License-Identifier: MIT */
/*
 * How a job's processes are arranged.
 *
 * The launcher is the process that the user started. Its child, the supervisor, starts the
 * ranks and adopts their orphans. If either of the two is killed, the other kills the job.
 *
 * The supervisor and the ranks have a process group of their own. A signal from the terminal,
 * or to the launcher's group, therefore reaches only the launcher, and is forwarded once.
 */
#ifndef BERTH_TOOL_LAUNCH_H
#define BERTH_TOOL_LAUNCH_H

#include <signal.h>
#include <sys/signalfd.h>

#include "place.h"

/* launch.c */

/* Sets an environment variable. */
bool set_number(const char *name, int value);
/* Whether an environment variable is set and not empty. */
bool is_set(const char *name);

/* The name of a job that was given --hosts. */
static inline const char *job_name(const struct launch *job)
{
	return job->name ? job->name : "run";
}

/* torch.c */

/* Sets what all ranks share. Call it before an outer job's BERTH_RUN_SOCKET is replaced. */
bool set_torch_job(const struct launch *job);
bool set_torch_rank(const struct launch *job, int local_rank);

/* supervisor.c */

/* What the supervisor inherits from the launcher. */
struct handover {
	const struct launch *job;
	struct place *places;
	pid_t launcher;
	sigset_t signals; /* blocked, to be read from a signalfd */
	sigset_t old_mask; /* for the ranks */
};

/* Runs the ranks until they end, and returns the job's exit status. */
int supervise(const struct handover *handover);

/* processes.c */

#define SIGNAL_BIT(signal) (1UL << ((signal)-1))

struct process {
	pid_t pid, parent, group, session;
	unsigned long blocked, ignored, caught; /* of SIGNAL_BIT(); gVisor leaves them 0 */
	bool is_stopped; /* by a signal */
	char name[16];
};

struct process_list {
	struct process *items;
	size_t count;
};

/* All processes but the caller, or none if there is no /proc. Free @items. */
struct process_list list_processes(void);
/*
 * For a group leader that cannot adopt orphans, as under older versions of gVisor. The
 * living orphans in its process group are listed as its children from now on.
 */
void claim_orphans_of_group(void);

#define child_for_each(child, list, pid)                                                          \
	for (const struct process *child = (list)->items; child != (list)->items + (list)->count; \
	     child++)                                                                             \
		if (child->parent == (pid))

/* children.c */

/* Spares the children that this process has now, such as a shell's ">(tee log)". */
void spare_children(void);
/* Signals all other children and their descendants. Returns how many children it signalled. */
int signal_children(int signal);
/* Kills and reaps those children, and the orphans that this process adopts from them. */
void kill_children(void);

/* forward.c */

struct delivery {
	int signal;
	bool from_keyboard; /* Ctrl-C or Ctrl-\ raised it */
	pid_t reached_group; /* a group that already got it from the terminal; or 0 */
	unsigned long unless_sent; /* skip processes that were sent one of these */
};

/* Delivers a signal once to the programs of the ranks in @pids, and of adopted processes. */
void forward_signal(const struct delivery *delivery, const pid_t *pids, int ranks);

/* terminal.c */

/*
 * If process group @from is in the foreground, puts @to there. Returns whether @to is there
 * now. The caller must block SIGTTOU.
 */
bool move_terminal(pid_t from, pid_t to);

#endif
