// SPDX-License-Identifier: MIT
/* The hardships of a container. */
#include <errno.h>
#include <grp.h>
#include <linux/capability.h>
#include <sched.h>
#include <seccomp.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support.h"

bool become_user(int uid)
{
	struct stat device;

	/* The new user keeps the use of the module. */
	if (!stat("/dev/berth", &device) && setgroups(1, &device.st_gid))
		return false;
	/* Changing ids clears both settings, and LeakSanitizer needs the first. */
	return !setresgid(uid, uid, uid) && !setresuid(uid, uid, uid) &&
	       !prctl(PR_SET_DUMPABLE, 1) && !prctl(PR_SET_PDEATHSIG, SIGKILL);
}

bool limit_memlock(size_t bytes)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct data[2];

	if (syscall(SYS_capget, &header, data))
		return false;
	data[0].effective &= ~(1U << CAP_IPC_LOCK);
	return !syscall(SYS_capset, &header, data) &&
	       !setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ bytes, bytes });
}

bool limit_fds(int count)
{
	return !setrlimit(RLIMIT_NOFILE, &(struct rlimit){ count, count });
}

bool deny_syscall(const char *name, int error)
{
	scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);
	bool done = filter &&
		    !seccomp_rule_add(filter, SCMP_ACT_ERRNO(error),
				      seccomp_syscall_resolve_name(name), 0) &&
		    !seccomp_load(filter);

	seccomp_release(filter);
	return done;
}

bool deny_mempolicy(void)
{
	return deny_syscall("mbind", EPERM) && deny_syscall("get_mempolicy", EPERM) &&
	       deny_syscall("set_mempolicy", EPERM) && deny_syscall("move_pages", EPERM);
}

bool hide_dev_shm(void)
{
	return !unshare(CLONE_NEWNS) && !mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) &&
	       !mount("none", "/dev/shm", "tmpfs", MS_RDONLY, "size=4k");
}

bool keep_cpus(int count)
{
	cpu_set_t cpus;

	if (sched_getaffinity(0, sizeof(cpus), &cpus))
		return false;
	for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &cpus) && count-- <= 0)
			CPU_CLR(cpu, &cpus);
	return count <= 0 && !sched_setaffinity(0, sizeof(cpus), &cpus);
}
