/* SPDX-License-Identifier: MIT */
/* Making a policy from settings. Include it after test.h. */
#ifndef BERTH_TEST_POLICY_SUPPORT_H
#define BERTH_TEST_POLICY_SUPPORT_H

static struct berth_topo *topo;
static struct berth_policy *policy;
static struct berth_policy_opts opts = { .size = sizeof(opts) };
static struct berth_policy_info info = { .size = sizeof(info) };

static inline int open_host(const char *root)
{
	berth_topo_close(topo);
	topo = NULL;
	return berth_topo_open(
		&(struct berth_topo_opts){ .size = sizeof(struct berth_topo_opts), .root = root },
		&topo);
}

/* The policy called "p". @settings ends in NULL. */
static inline int parse_all(const char *const *settings)
{
	int count = 0;

	while (settings[count])
		count++;
	berth_policy_close(policy);
	policy = NULL;
	return berth_policy_parse(topo, settings, count, "p", &opts, &policy)
		       ?: berth_policy_get_info(policy, &info);
}

#define parse(...) parse_all((const char *[]){ __VA_ARGS__, NULL })

static inline bool is_list(const char *expected, const struct berth_set *set)
{
	char text[64];

	berth_set_format(set, text, sizeof(text));
	if (strcmp(text, expected) != 0)
		fprintf(stderr, "# \"%s\" is not \"%s\"\n", text, expected);
	return !strcmp(text, expected);
}

#endif
