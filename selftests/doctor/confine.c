// SPDX-License-Identifier: MIT
/*
 * Runs a command under a container's hardships.
 * usage: confine [-e CALL] [-n CALL] [-k CALL] [-t CALL] [-p] [-c] COMMAND...
 *
 * A call gives EPERM (-e) or ENOSYS (-n), kills (-k), or raises SIGSYS (-t). -p turns
 * huge pages off, and -c ignores SIGCHLD.
 */
#include <err.h>
#include <errno.h>
#include <seccomp.h>
#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

static uint32_t action_of(int option)
{
	switch (option) {
	case 'e':
		return SCMP_ACT_ERRNO(EPERM);
	case 'n':
		return SCMP_ACT_ERRNO(ENOSYS);
	case 'k':
		return SCMP_ACT_KILL_PROCESS;
	case 't':
		return SCMP_ACT_TRAP;
	default:
		errx(125, "bad usage");
	}
}

int main(int argc, char **argv)
{
	scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);
	int option;

	while ((option = getopt(argc, argv, "+e:n:k:t:pc")) != -1) {
		if (option == 'p') {
			if (prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0))
				err(125, "prctl");
		} else if (option == 'c') {
			signal(SIGCHLD, SIG_IGN);
		} else {
			uint32_t action = action_of(option);

			if (seccomp_rule_add(filter, action, seccomp_syscall_resolve_name(optarg),
					     0))
				errx(125, "cannot filter %s", optarg);
		}
	}
	if (optind == argc || seccomp_load(filter))
		errx(125, "there is no command, or no seccomp");
	execvp(argv[optind], argv + optind);
	err(127, "%s", argv[optind]);
}
