// SPDX-License-Identifier: MIT
/*
 * Reading and setting a thread's memory policy. Not through libnuma, which makes these calls
 * as it loads: a seccomp filter that kills for them would end a program before main().
 */
#include <linux/mempolicy.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "internal.h"

/* The kernel's, which older copies of its header lack. */
#define MODE_LOCAL 4
#define MODE_PREFERRED_MANY 5
#define MODE_WEIGHTED_INTERLEAVE 6
#define MODE_BALANCING (1 << 13)
#define MODE_RELATIVE (1 << 14)
#define MODE_STATIC (1 << 15)
#define MODE_FLAGS (MODE_BALANCING | MODE_RELATIVE | MODE_STATIC)

/* The kernel refuses a mask too short for its nodes, of which it has at most 1024. */
#define MAX_NODES 4096

/* It reads one bit fewer than it is told. */
static unsigned long mask_bits(const struct berth_set *nodes)
{
	return nodes->words ? nodes->words * 8 * sizeof(long) + 1 : 0;
}

static int with_cure(int ret)
{
	if (ret == -EPERM)
		berth_error_append(" (a container needs CAP_SYS_NICE)");
	return ret;
}

static int get_own(struct memory_policy *memory)
{
	int ret = berth_set_add(&memory->nodes, MAX_NODES - 1), mode;

	berth_set_remove(&memory->nodes, MAX_NODES - 1);
	if (ret)
		return ret;
	if (syscall(SYS_get_mempolicy, &mode, memory->nodes.bits, mask_bits(&memory->nodes), NULL,
		    0L))
		return with_cure(fail_errno("cannot read the memory policy: get_mempolicy"));
	memory->mode = mode;
	return 0;
}

/* Reads the likes of "default", "prefer (many):0-1" and "bind=static:2". */
static int parse_policy(char *text, struct memory_policy *memory)
{
	static const struct {
		const char *name;
		int mode;
	} modes[] = {
		{ "default", MPOL_DEFAULT },
		{ "prefer (many)", MODE_PREFERRED_MANY },
		{ "prefer", MPOL_PREFERRED },
		{ "bind", MPOL_BIND },
		{ "interleave", MPOL_INTERLEAVE },
		{ "local", MODE_LOCAL },
		{ "weighted interleave", MODE_WEIGHTED_INTERLEAVE },
	};

	for (size_t i = 0; i < ARRAY_SIZE(modes); i++) {
		char *rest = text + strlen(modes[i].name);

		if (!starts_with(text, modes[i].name))
			continue;
		rest[strcspn(rest, " \n")] = '\0';
		memory->mode = modes[i].mode | (strstr(rest, "static") ? MODE_STATIC : 0) |
			       (strstr(rest, "relative") ? MODE_RELATIVE : 0) |
			       (strstr(rest, "balancing") ? MODE_BALANCING : 0);
		return berth_set_parse(&memory->nodes,
				       rest + strcspn(rest, ":") + !!strchr(rest, ':'));
	}
	return fail(-EPROTO, "cannot read the memory policy: \"%.40s\" is not one that berth knows",
		    text);
}

/*
 * No call reads another thread's. But its numa_maps shows it for every mapping
 * that has none of its own, and the first mapping is the program's.
 */
static int get_other(int thread, struct memory_policy *memory)
{
	char path[64], line[512];
	FILE *file;
	bool got;

	snprintf(path, sizeof(path), "/proc/%d/numa_maps", thread);
	file = fopen(path, "re");
	if (!file)
		return fail_errno("cannot read the memory policy: %s", path);
	got = fgets(line, sizeof(line), file) && strchr(line, ' ');
	fclose(file);
	return got ? parse_policy(strchr(line, ' ') + 1, memory)
		   : fail(-ESRCH, "cannot read the memory policy: %s is empty", path);
}

int berth_memory_get(int thread, struct memory_policy *memory)
{
	return !thread || thread == gettid() ? get_own(memory) : get_other(thread, memory);
}

int berth_memory_set(const struct memory_policy *memory)
{
	char list[128];

	berth_set_format(&memory->nodes, list, sizeof(list));
	if (syscall(SYS_set_mempolicy, memory->mode, memory->nodes.bits, mask_bits(&memory->nodes)))
		return with_cure(
			fail_errno("cannot bind memory to nodes \"%s\": set_mempolicy", list));
	return 0;
}

enum berth_memory_mode berth_memory_mode(const struct memory_policy *memory)
{
	if (memory->mode == MEMORY_UNCHANGED)
		return BERTH_MEMORY_MODE_UNCHANGED;
	switch (memory->mode & ~MODE_FLAGS) {
	case MPOL_DEFAULT:
		return BERTH_MEMORY_MODE_DEFAULT;
	case MPOL_PREFERRED:
	case MODE_PREFERRED_MANY:
		return BERTH_MEMORY_MODE_PREFERRED;
	case MPOL_BIND:
		return BERTH_MEMORY_MODE_BOUND;
	case MPOL_INTERLEAVE:
	case MODE_WEIGHTED_INTERLEAVE:
		return BERTH_MEMORY_MODE_INTERLEAVED;
	default:
		return BERTH_MEMORY_MODE_OTHER;
	}
}
