// SPDX-License-Identifier: MIT
/* Load a model under a policy, as Triton does: build/examples/host_policy cpu,cpu-cores=0 */
#include <stdio.h>

#include <berth.h>

static int show(const char *when)
{
	struct berth_policy_info info = { .size = sizeof(info) };
	struct berth_policy *now = NULL;
	int failed = berth_policy_read(0, NULL, &now) || berth_policy_get_info(now, &info);

	if (!failed)
		printf("%s: %d CPUs\n", when, berth_set_count(info.cpus));
	berth_policy_close(now);
	return failed;
}

int main(int argc, char **argv)
{
	struct berth_binding_info got = { .size = sizeof(got) };
	struct berth_binding *binding = NULL;
	struct berth_policy *policy = NULL;
	struct berth_topo *topo = NULL;
	int failed = berth_topo_open(NULL, &topo) ||
		     berth_policy_parse(topo, (const char *const *)argv + 1, argc - 1, "cpu", NULL,
					&policy) ||
		     berth_policy_apply(policy, NULL, &binding) ||
		     berth_binding_get_info(binding, &got);

	if (!failed && *got.fallbacks)
		puts(got.fallbacks);
	failed = failed || show("loading") || berth_binding_restore(binding) || show("afterwards");
	if (failed)
		fprintf(stderr, "%s\n", berth_last_error());
	berth_binding_close(binding);
	berth_policy_close(policy);
	berth_topo_close(topo);
	return failed;
}
