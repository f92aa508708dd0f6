// SPDX-License-Identifier: MIT
/* The settings that steer a plan, with each vendor's defaults. */
#include "plan.h"

/* Upstream goes on with its default after a level that it does not know, so a plan does too. */
static int read_level(struct berth_plan *plan, enum setting setting, struct limit *limit)
{
	static const enum berth_reach numbered[] = { BERTH_REACH_LOC, BERTH_REACH_PIX,
						     BERTH_REACH_PXB, BERTH_REACH_PHB,
						     BERTH_REACH_SYS };
	const char *text = berth_setting_text(setting), *at = text;
	const char *variable = berth_setting_name(setting);
	uint64_t number;

	if (!text)
		return 0;
	if (berth_scan_number(&at, INT32_MAX, &number) && !*at) {
		*limit = (struct limit){ numbered[min_size(number, ARRAY_SIZE(numbered) - 1)],
					 variable };
		return 0;
	}
	for (int reach = 0; reach <= BERTH_REACH_SYS; reach++) {
		if (reach_name(plan, reach) && !strcmp(text, reach_name(plan, reach))) {
			*limit = (struct limit){ reach, variable };
			return 0;
		}
	}
	return berth_fall_back(
		&plan->fallbacks, -EINVAL,
		"%s=\"%.80s\" is ignored: %s takes a number or a class such as LOC, %s, PIX, PXB, PHB or SYS",
		variable, text, plan->rules->name, plan->rules->fabric_class);
}

static int read_nics_per_gpu(int *count)
{
	const char *text = berth_setting_text(SETTING_NETDEVS_POLICY), *at;
	uint64_t most;

	if (!text || !strcasecmp(text, "AUTO"))
		return 0;
	*count = MAX_ENDS;
	if (!strcasecmp(text, "ALL"))
		return 0;
	at = strncasecmp(text, "MAX:", 4) ? "" : text + 4;
	if (!berth_scan_number(&at, INT32_MAX, &most) || *at || !most)
		return fail(-EINVAL, "%s=\"%.80s\" is not AUTO, ALL or MAX:N with N from 1",
			    berth_setting_name(SETTING_NETDEVS_POLICY), text);
	*count = (int)most;
	return 0;
}

/* Keeps the first error in *@ret. */
static int number(enum setting setting, int64_t value, int *ret)
{
	if (!*ret)
		*ret = berth_setting_number(setting, &value);
	return (int)value;
}

static int default_p2p_limit(const struct berth_plan *plan)
{
	enum cpu_kind kind = host_cpu(plan)->kind;

	return kind == CPU_AMD && plan->gpus.count <= plan->rules->few_gpus
		       ? BERTH_REACH_SYS
		       : plan->rules->p2p_limits[kind];
}

int berth_plan_read_settings(struct berth_plan *plan)
{
	struct plan_settings *settings = &plan->settings;
	const struct rules *rules = plan->rules;
	int ret = 0;

	settings->p2p.reach = default_p2p_limit(plan);
	settings->gdr.reach =
		number(SETTING_NET_GDR_C2C, 1, &ret) ? rules->gdr_limit : BERTH_REACH_PXB;
	settings->proxy_limit =
		number(SETTING_PXN_C2C, 1, &ret) ? BERTH_REACH_P2C : BERTH_REACH_PXB;
	settings->no_p2p = number(SETTING_P2P_DISABLE, 0, &ret);
	settings->no_shm = number(SETTING_SHM_DISABLE, 0, &ret);
	settings->compares_network =
		!number(SETTING_NET_DISABLE_INTRA, !rules->compares_network, &ret);
	settings->relays =
		!number(SETTING_NVB_DISABLE, 0, &ret) && rules->gpus_relay && !plan->native;
	settings->proxies =
		!number(SETTING_PXN_DISABLE, !rules->has_proxies, &ret) && !plan->native;
	settings->proxy_level = number(SETTING_P2P_PXN_LEVEL, 2, &ret);
	settings->cross_nic = number(SETTING_CROSS_NIC, 2, &ret);
	settings->gdr_send = number(SETTING_NET_GDR_READ, -1, &ret);
	settings->shared_buffers = number(SETTING_NET_SHARED_BUFFERS, 1, &ret);
	settings->collnet = number(SETTING_COLLNET_ENABLE, 0, &ret);
	settings->collnet_hosts = number(SETTING_COLLNET_NODE_THRESHOLD, 2, &ret);
	settings->intranet = number(SETTING_ENABLE_INTRANET, 0, &ret);
	settings->no_intranet = number(SETTING_P2P_NET_DISABLE, 0, &ret);
	settings->no_shm_variable = berth_setting_name(SETTING_SHM_DISABLE);
	settings->gdr_send_variable = berth_setting_name(SETTING_NET_GDR_READ);

	ret = ret ?: read_nics_per_gpu(&settings->nics_per_gpu);
	ret = ret ?: read_level(plan, SETTING_P2P_LEVEL, &settings->p2p);
	ret = ret ?: read_level(plan, SETTING_NET_GDR_LEVEL, &settings->gdr);
	if (settings->no_p2p)
		settings->p2p =
			(struct limit){ BERTH_REACH_LOC, berth_setting_name(SETTING_P2P_DISABLE) };
	if (!ret && settings->proxies && !rules->has_proxies)
		ret = berth_fall_back(&plan->fallbacks, -EINVAL,
				      "%s=0 is ignored: proxies are not planned under %s's rules",
				      berth_setting_name(SETTING_PXN_DISABLE), rules->name);
	settings->proxies &= rules->has_proxies;
	return ret;
}
