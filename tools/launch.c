// SPDX-License-Identifier: MIT
/*
 * Starting ranks and seeing them to their end. They stay in our process group,
 * so the terminal treats the job as one program.
 */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "place.h"

/* Time for the others to notice a failure and say so, and then to obey SIGTERM. */
#define NOTICE_MS 250
#define GRACE_MS 3000

struct supervisor {
	const struct launch *job;
	sigset_t signals, old_mask;
	pid_t pids[BERTH_RANKS_MAX];
	int running;
	int failed_rank, failed_status; /* as wait() gives it; 0 if none has */
	bool found_cause; /* that rank did not fail for want of a peer */
	bool interrupted;
	int next_signal; /* to send at @deadline_ms, if not 0 */
	bool signalled; /* ranks that end now do so at our word */
	int64_t deadline_ms;
};

static int64_t now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static bool set_number(const char *name, int value)
{
	char text[16];

	snprintf(text, sizeof(text), "%d", value);
	return !setenv(name, text, 1);
}

static bool set_random(const char *name, const char *prefix, size_t words)
{
	unsigned long long random[2];
	char text[64];

	if (getrandom(random, sizeof(random), 0) != sizeof(random))
		return false;
	snprintf(text, sizeof(text), "%s%016llx%016llx", prefix, random[0], random[1]);
	text[strlen(prefix) + 16 * words] = '\0';
	return !setenv(name, text, 1);
}

static bool is_set(const char *name)
{
	const char *value = getenv(name);

	return value && *value;
}

bool job_has_key(void)
{
	return is_set("BERTH_JOB_KEY") || is_set("BERTH_JOB_KEY_FILE");
}

static bool name_job(const struct launch *job)
{
	if (!set_number("BERTH_RANKS", job->ranks * (job->hosts ? job->hosts : 1)) ||
	    !set_number("BERTH_LOCAL_RANKS", job->ranks) || !set_random("BERTH_JOB", "run-", 1) ||
	    !blame_listen(getenv("BERTH_JOB")))
		return false;
	if (job->hosts)
		return !setenv("BERTH_JOB", job->name ? job->name : "run", 1) &&
		       !setenv("BERTH_ADDRESS", job->address, 1);
	return job_has_key() || set_random("BERTH_JOB_KEY", "", 2);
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
	    !set_number("BERTH_LOCAL_RANK", rank))
		return complain(EXIT_FAILED, "out of memory");
	sigprocmask(SIG_SETMASK, &supervisor->old_mask, NULL);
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

static void signal_ranks(struct supervisor *supervisor, int signal)
{
	for (int rank = 0; rank < supervisor->job->ranks; rank++)
		if (supervisor->pids[rank])
			kill(supervisor->pids[rank], signal);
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

static void note_end(struct supervisor *supervisor, int rank, int status)
{
	bool is_cause;

	supervisor->pids[rank] = 0;
	supervisor->running--;
	if (!status || supervisor->found_cause)
		return;
	is_cause = !is_our_doing(supervisor, status) &&
		   !blame_is_elsewhere(first_rank(supervisor->job) + rank);
	if (supervisor->failed_status && !is_cause)
		return;

	supervisor->failed_rank = first_rank(supervisor->job) + rank;
	supervisor->failed_status = status;
	supervisor->found_cause = is_cause;
	/* The rank that went first may still be on its way out, with the status that matters. */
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

static void supervise(struct supervisor *supervisor)
{
	while (supervisor->running) {
		int64_t left =
			supervisor->next_signal ? supervisor->deadline_ms - now_ms() : INT32_MAX;
		struct timespec timeout = { .tv_sec = left / 1000,
					    .tv_nsec = left % 1000 * 1000000 };
		siginfo_t info;
		int signal;

		if (left <= 0) {
			supervisor->signalled = true;
			signal_ranks(supervisor, supervisor->next_signal);
			schedule(supervisor, supervisor->next_signal == SIGTERM ? SIGKILL : 0,
				 GRACE_MS);
			continue;
		}
		signal = sigtimedwait(&supervisor->signals, &info, &timeout);
		if (signal == SIGCHLD) {
			reap(supervisor);
		} else if (signal > 0) {
			supervisor->interrupted |= signal != SIGUSR1 && signal != SIGUSR2;
			/* A key pressed at the terminal has reached the whole group. */
			if (info.si_code != SI_KERNEL || signal == SIGHUP)
				signal_ranks(supervisor, signal);
		}
	}
}

/* A rank that is a shell script dies and leaves the real one to us. */
static void end_orphans(void)
{
	int64_t deadline = now_ms() + GRACE_MS;

	for (int signal = SIGTERM; signal_children(signal);
	     signal = now_ms() < deadline ? 0 : SIGKILL) {
		nanosleep(&(struct timespec){ .tv_nsec = 10000000 }, NULL);
		while (waitpid(-1, NULL, WNOHANG) > 0)
			continue;
	}
}

static int report(const struct supervisor *supervisor)
{
	int status = supervisor->failed_status, rank = supervisor->failed_rank;

	if (WIFSIGNALED(status))
		return complain(128 + WTERMSIG(status), "rank %d was killed by signal %d (%s)",
				rank, WTERMSIG(status), strsignal(WTERMSIG(status)));
	return status ? complain(WEXITSTATUS(status), "rank %d exited with status %d", rank,
				 WEXITSTATUS(status))
		      : EXIT_DONE;
}

int launch(const struct launch *job)
{
	static const int handled[] = {
		SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2
	};
	struct supervisor supervisor = { .job = job };
	struct place places[BERTH_RANKS_MAX] = { 0 };
	bool adopts;
	int ret = job->unbound ? 0 : find_places(job, places);

	if (ret)
		return ret;
	tell_places(job, places);
	if (!name_job(job))
		ret = complain(EXIT_FAILED, "cannot name the job: %s", strerror(errno));
	/* If it were ignored, as it may be by inheritance, there would be no status to reap. */
	signal(SIGCHLD, SIG_DFL);
	sigemptyset(&supervisor.signals);
	for (size_t i = 0; i < ARRAY_SIZE(handled); i++)
		sigaddset(&supervisor.signals, handled[i]);
	sigprocmask(SIG_BLOCK, &supervisor.signals, &supervisor.old_mask);
	spare_children();
	adopts = !prctl(PR_SET_CHILD_SUBREAPER, 1);
	fflush(stdout);

	for (int rank = 0; !ret && rank < job->ranks; rank++)
		ret = start_rank(&supervisor, &places[rank], rank);
	close_places(job, places);
	if (ret)
		signal_ranks(&supervisor, SIGKILL);
	supervise(&supervisor);
	if (ret || supervisor.failed_status || supervisor.interrupted) {
		end_orphans();
		if (!adopts)
			complain(EXIT_DONE,
				 "cannot adopt orphans here, so the ranks' children may live on");
	}
	return ret ? ret : report(&supervisor);
}
