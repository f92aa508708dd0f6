// SPDX-License-Identifier: MIT
/* Looking at the test's own process. */
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#include "support.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>

const char *__asan_default_options(void);
const char *__asan_default_options(void)
{
	return "allocator_may_return_null=1";
}
#endif

#ifdef __SANITIZE_THREAD__
const char *__tsan_default_options(void);
const char *__tsan_default_options(void)
{
	return "halt_on_error=1:die_after_fork=0:allocator_may_return_null=1:atexit_sleep_ms=0";
}
#endif

bool in_guest(void)
{
	return getenv("BERTH_TEST_GUEST");
}

bool is_emulated(void)
{
	return getenv("BERTH_TEST_EMULATED");
}

bool on_module(void)
{
	const char *mode = getenv("BERTH_MODULE");

	return !access("/dev/berth", R_OK | W_OK) && (!mode || strcmp(mode, "off") != 0);
}

bool nothing_leaked(void)
{
#ifdef __SANITIZE_ADDRESS__
	return !__lsan_do_recoverable_leak_check();
#else
	return true;
#endif
}

int count_fds(void)
{
	glob_t found = { 0 };
	size_t count = glob("/proc/self/fd/*", 0, NULL, &found) ? 0 : found.gl_pathc;

	globfree(&found);
	return (int)count;
}

char state_of(int pid)
{
	char path[64], state = 0;
	FILE *file;

	snprintf(path, sizeof(path), "/proc/%d/stat", pid);
	file = fopen(path, "re");
	if (file && fscanf(file, "%*s %*s %c", &state) != 1)
		state = 0;
	if (file)
		fclose(file);
	return state;
}

static int count_lines_with(const char *path, const char *text)
{
	FILE *file = fopen(path, "re");
	char line[512];
	int count = 0;

	while (file && fgets(line, sizeof(line), file))
		count += strstr(line, text) != NULL;
	if (file)
		fclose(file);
	return count;
}

int count_threads(void)
{
	glob_t found = { 0 };
	int count = 0;

	glob("/proc/self/task/*/comm", 0, NULL, &found);
	for (size_t i = 0; i < found.gl_pathc; i++)
		count += count_lines_with(found.gl_pathv[i], "berth-");
	globfree(&found);
	return count;
}

int count_mappings(void)
{
	return count_lines_with("/proc/self/maps", "memfd:berth");
}

static int64_t read_clock(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec * BERTH_SEC + now.tv_nsec;
}

int64_t now_ns(void)
{
	return read_clock(CLOCK_MONOTONIC);
}

int64_t cpu_ns(void)
{
	return read_clock(CLOCK_PROCESS_CPUTIME_ID);
}

void sleep_ms(int ms)
{
	usleep(ms * 1000);
}

bool is_readable(int fd, int timeout_ms)
{
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, timeout_ms) == 1;
}

static void ignore(int signal)
{
}

void interrupt_every(int ms)
{
	struct timeval period = { .tv_usec = ms * 1000L };

	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore, .sa_flags = SA_RESTART },
		  NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){ .it_interval = period, .it_value = period },
		  NULL);
}

const char *unique_name(void)
{
	static char name[64];

	if (!*name)
		snprintf(name, sizeof(name), "test-%d-%lld", getpid(), (long long)now_ns());
	return name;
}

static char scratch[64];

const char *scratch_folder(void)
{
	if (*scratch)
		return scratch;
	snprintf(scratch, sizeof(scratch), "/tmp/berth-test-XXXXXX");
	if (!mkdtemp(scratch) || chmod(scratch, 0777))
		abort();
	return scratch;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
	return remove(path);
}

void remove_scratch(void)
{
	if (*scratch)
		nftw(scratch, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

bool write_file(const char *folder, const char *path, const char *format, ...)
{
	char whole[PATH_MAX];
	va_list args;
	FILE *file;

	snprintf(whole, sizeof(whole), "%s/%s", folder, path);
	for (char *slash = whole + strlen(folder) + 1; (slash = strchr(slash, '/'));
	     *slash++ = '/') {
		*slash = '\0';
		mkdir(whole, 0777);
	}
	file = fopen(whole, "we");
	if (!file)
		return false;
	va_start(args, format);
	vfprintf(file, format, args);
	va_end(args);
	return !fclose(file);
}
