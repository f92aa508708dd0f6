/* SPDX-License-Identifier: MIT */
/* What the subcommands share. */
#ifndef BERTH_TOOL_H
#define BERTH_TOOL_H

#include <getopt.h>
#include <jansson.h>
#include <stdbool.h>

#include <berth.h>

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))

enum exit_status {
	EXIT_DONE = 0,
	EXIT_FAILED = 1,
	EXIT_USAGE = 2, /* or bad input */
};

/* Each takes its own name as argv[0]. */
int command_topo(int argc, char **argv);
int command_plan(int argc, char **argv);
int command_run(int argc, char **argv);
int command_bench(int argc, char **argv);
int command_status(int argc, char **argv);
int command_region(int argc, char **argv);
int command_sched(int argc, char **argv);
int command_cache(int argc, char **argv);
int command_jobs(int argc, char **argv);
int command_doctor(int argc, char **argv);

/* arguments.c */

/* As getopt_long(), but it reports a bad option in the tool's words and returns '?'. */
int next_option(int argc, char **argv, const char *letters, const struct option *options);
/* These report what is wrong and return false. A size may end in K, M or G. */
bool parse_count(const char *what, const char *text, long min, long max, long *count);
bool parse_size(const char *what, const char *text, size_t *bytes);
/* @names has an entry for each value, or NULL. */
bool parse_name(const char *what, const char *text, const char *const *names, size_t count,
		int *value);

/* output.c */

extern const char *command_name;

/* Writes one line to standard error, and returns @status. */
__attribute__((format(printf, 2, 3))) int complain(int status, const char *format, ...);
/* Reports the library's last error, and returns the exit status for @code. */
int complain_of_library(int code);
/* Prints and frees @json. */
int print_json(json_t *json);
/* Text from the host may not be UTF-8. */
json_t *json_text(const char *text);
/* These return one of four buffers, which are reused in rotation. */
const char *human_bytes(uint64_t bytes);
const char *set_text(const struct berth_set *set);
/* One word of printable ASCII with no quotes: other bytes, and backslashes, become \xNN. */
const char *escaped(const char *text);
/* These print Prometheus's text format. A name that has "_total" is a counter's. */
void begin_family(const char *name, const char *help);
void print_metric_label(const char *text);

/* watch.c */

#define WATCH_HELP "  -w, --watch[=SECONDS]  print again every 2 seconds, or every SECONDS\n"

/* @text is the option's value, or NULL if it has none. */
bool parse_watch(const char *text, long *seconds);
/*
 * Calls @report every @seconds, until that returns EXIT_USAGE or the output fails. If @seconds
 * is 0, it calls it once and returns its status.
 */
int watch_report(int (*report)(const void *arg), const void *arg, long seconds, bool may_redraw);

/* run/launch.c */

struct launch {
	int ranks; /* on this host */
	int hosts, host; /* the number of hosts, or 0 if only this one; and this host's index */
	const char *address, *name; /* for a job on several hosts */
	bool keep_going;
	bool unbound;
	bool verbose; /* print each rank's place */
	bool strict; /* a fallback in placing a rank is an error */
	const char **settings; /* of host policies */
	int setting_count;
	const char *policy; /* the name of the policy for all ranks */
	const char *program;
	char **argv;
};

/* Runs the ranks until they end, and returns the job's exit status. */
int launch(const struct launch *job);

/* run/lost_peers.c */

/* Listens for reports of lost peers, and sets BERTH_RUN_SOCKET for the ranks. */
bool lost_peers_listen(const char *job);
/* Whether @rank, which has ended, reported that it had lost a peer. */
bool rank_lost_a_peer(int rank);

#endif
