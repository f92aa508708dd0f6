// SPDX-License-Identifier: MIT
/*
 * berth doctor: running a check and collecting its report. Each has a process of its own,
 * since what is wrong with a host may hang a driver, or kill a process that makes a system
 * call.
 */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "doctor.h"

#define PAUSE_US 2000

static struct report *report;

const char *text(const char *format, ...)
{
	size_t room = sizeof(report->strings) - report->used;
	char *start = report->strings + report->used;
	va_list args;
	int length;

	va_start(args, format);
	length = vsnprintf(start, room, format, args);
	va_end(args);
	if (length < 0 || (size_t)length >= room)
		return "(too long)";
	for (int i = 0; i < length; i++)
		if (start[i] < ' ' || start[i] > '~')
			start[i] = '?';
	report->used += length + 1;
	return start;
}

const char *library_error(void)
{
	return text("%s", berth_last_error());
}

void add_word(struct words *words, const char *word)
{
	size_t length = strlen(words->text);

	item_for_each(item, words->text, ' ')
		if (!strncmp(item.text, word, item.length) && !word[item.length])
			return;
	if (length + strlen(word) + 2 <= sizeof(words->text))
		sprintf(words->text + length, "%s%s", length ? " " : "", word);
}

const char *joined(const struct words *words, const char *separator)
{
	char list[2 * sizeof(words->text)] = "";

	item_for_each(item, words->text, ' ')
		snprintf(list + strlen(list), sizeof(list) - strlen(list), "%s%.*s",
			 *list ? separator : "", item.length, item.text);
	return text("%s", list);
}

void add_finding(const struct finding *finding)
{
	if (finding->severity > report->verdict)
		report->verdict = finding->severity;
	if (report->count == MAX_FINDINGS)
		return;
	report->findings[report->count] = *finding;
	/* Publish the count last, since the check may be killed at any point. */
	__atomic_store_n(&report->count, report->count + 1, __ATOMIC_RELEASE);
}

void summarize(const char *summary)
{
	report->summary = summary;
}

void does_not_apply(const char *reason)
{
	report->summary = reason;
	if (!report->count)
		report->verdict = VERDICT_NOT_APPLICABLE;
}

/* Skip the exit handlers: they belong to the parent, or to a driver that may hang. */
__attribute__((noreturn)) static void finish(void)
{
	report->is_complete = true;
	_exit(0);
}

void give_up(void)
{
	find(UNKNOWN, "unchecked", .cause = library_error(),
	     .cure = "fix that, and run the doctor again");
	finish();
}

pid_t fork_quietly(void)
{
	pid_t parent = getpid(), child = fork();
	int null;

	if (child)
		return child;
	prctl(PR_SET_DUMPABLE, 0);
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	if (getppid() != parent)
		_exit(1);
	/* A child that is stuck in the kernel must not keep our output pipe open. */
	null = open("/dev/null", O_RDWR);
	for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
		if (null < 0 || dup2(null, fd) < 0)
			close(fd);
	return 0;
}

static int64_t now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * BERTH_SEC + now.tv_nsec;
}

static bool ends_within(pid_t child, int seconds, int *status)
{
	int64_t deadline = now_ns() + seconds * BERTH_SEC;

	while (!waitpid(child, status, WNOHANG)) {
		if (now_ns() > deadline)
			return false;
		usleep(PAUSE_US);
	}
	return true;
}

static void explain_end(int status)
{
	if (WIFSIGNALED(status) && WTERMSIG(status) == SIGSYS)
		find(ERROR, "killed",
		     .cause = "a seccomp filter killed this check, as it would a service",
		     .cure = "see \"berth doctor syscalls\", or the call's number in dmesg");
	else
		find(ERROR, "crashed",
		     .cause = WIFSIGNALED(status) ? text("this check died (%s), as a service might",
							 strsignal(WTERMSIG(status)))
						  : text("a library made this check exit with %d",
							 WEXITSTATUS(status)),
		     .cure = text(
			     "find the driver or library at fault with \"strace -f berth doctor %s\"",
			     report->id));
}

const struct report *run_check(const struct check *check, int seconds)
{
	int status = 0;
	pid_t child;

	report = mmap(NULL, sizeof(*report), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
		      0);
	if (report == MAP_FAILED)
		return NULL;
	report->id = check->id;
	report->verdict = VERDICT_OK;

	/* If it was inherited as ignored, children would leave no status. */
	signal(SIGCHLD, SIG_DFL);
	child = fork_quietly();
	if (!child) {
		check->run();
		finish();
	}
	if (child < 0) {
		find(ERROR, "no_process",
		     .cause = text("cannot start a process: %s", strerror(errno)),
		     .cure = "raise ulimit -u, or the cgroup's pids.max",
		     .docker = "--pids-limit -1");
	} else if (!ends_within(child, seconds, &status)) {
		kill(child, SIGKILL);
		ends_within(child, 1, &status);
		find(ERROR, "timeout",
		     .cause = text("this check did not end in %d s, so a service may hang too",
				   seconds),
		     .cure = "look in dmesg for a driver or device that is stuck; on a host that is only slow, raise --timeout");
	} else if (!report->is_complete) {
		explain_end(status);
	}
	return report;
}
