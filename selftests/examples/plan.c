// SPDX-License-Identifier: MIT
/* How the first GPU reaches the last: build/examples/plan docs/hosts/pcie.xml */
#include <stdio.h>

#include <berth.h>

static int describe(const struct berth_wiring *wiring, const struct berth_plan *plan)
{
	static const char *const transports[] = { "P2P", "SHM", "NET" };
	struct berth_wiring_info host = { .size = sizeof(host) };
	struct berth_plan_end from = { .size = sizeof(from), .process = 1 };
	struct berth_plan_end to = { .size = sizeof(to), .process = 2 };
	struct berth_connection_info connection = { .size = sizeof(connection) };
	int ret = berth_wiring_get_info(wiring, &host);

	if (ret)
		return ret;
	from.part = host.gpus ? host.gpu_parts[0] : BERTH_NO_PART;
	to.part = host.gpus ? host.gpu_parts[host.gpus - 1] : BERTH_NO_PART;
	ret = berth_plan_connection(plan, &from, &to, NULL, &connection);
	if (ret)
		return ret;
	printf("%s: %s\n", transports[connection.transport], connection.reason);
	if (*connection.no_p2p)
		printf("not P2P: %s\n", connection.no_p2p);
	return 0;
}

int main(int argc, char **argv)
{
	const char *files[] = { argc > 1 ? argv[1] : NULL, NULL };
	struct berth_wiring_opts source = { .size = sizeof(source), .files = files };
	struct berth_plan_opts opts = { .size = sizeof(opts), .flags = BERTH_PLAN_NATIVE };
	struct berth_wiring *wiring = NULL;
	struct berth_topo *topo = NULL;
	struct berth_plan *plan = NULL;
	int failed = berth_topo_open(NULL, &topo) || berth_wiring_open(topo, &source, &wiring) ||
		     berth_plan_create(wiring, &opts, &plan) || describe(wiring, plan);

	if (failed)
		fprintf(stderr, "%s\n", berth_last_error());
	berth_plan_close(plan);
	berth_wiring_close(wiring);
	berth_topo_close(topo);
	return failed;
}
