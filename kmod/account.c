// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * The admin's limits, and what each user and cgroup has used of them.
 *
 * Users have a ledger of berth's own. user->locked_vm is shared with io_uring,
 * whose registrations would fail once the admin had granted berth more.
 */
#include <linux/cgroup.h>
#include <linux/hashtable.h>
#include <linux/module.h>
#include <linux/slab.h>

#include "berth.h"

struct berth_account {
	struct hlist_node node;
	struct cgroup *cgroup; /* or NULL for a user's */
	kuid_t uid;
	u64 pinned_bytes;
	unsigned int regions;
};

struct berth_counters berth_counters;
static DEFINE_HASHTABLE(accounts, 8);

static int set_bytes(const char *text, const struct kernel_param *param)
{
	static const char units[] = "KMGT";
	char digits[24];
	size_t length = strspn(text, "0123456789");
	const char *unit = strnchr(units, sizeof(units) - 1, text[length]);
	u64 bytes = BERTH_IOC_UNLIMITED;

	if (!sysfs_streq(text, "max")) {
		if (length >= sizeof(digits) || !sysfs_streq(text + length + !!unit, ""))
			return -EINVAL;
		strscpy(digits, text, length + 1);
		if (kstrtoull(digits, 10, &bytes) ||
		    check_shl_overflow(bytes, unit ? 10 * (unit - units + 1) : 0, &bytes))
			return -EINVAL;
	}
	WRITE_ONCE(*(u64 *)param->arg, bytes);
	return 0;
}

static int get_bytes(char *text, const struct kernel_param *param)
{
	u64 bytes = READ_ONCE(*(u64 *)param->arg);

	if (bytes == BERTH_IOC_UNLIMITED)
		return scnprintf(text, PAGE_SIZE, "max\n");
	return scnprintf(text, PAGE_SIZE, "%llu\n", bytes);
}

static const struct kernel_param_ops bytes_ops = { .set = set_bytes, .get = get_bytes };

#define HALF_OF_MEMORY (BERTH_IOC_UNLIMITED - 1)

static u64 max_pinned_bytes = HALF_OF_MEMORY;
module_param_cb(max_pinned_bytes, &bytes_ops, &max_pinned_bytes, 0644);
MODULE_PARM_DESC(max_pinned_bytes, "Pinned on the whole host (default: half of its memory)");

static u64 max_cgroup_bytes = BERTH_IOC_UNLIMITED;
module_param_cb(max_cgroup_bytes, &bytes_ops, &max_cgroup_bytes, 0644);
MODULE_PARM_DESC(max_cgroup_bytes, "Pinned by one cgroup, whatever its privileges (default: max)");

static u64 user_grant_bytes;
module_param_cb(user_grant_bytes, &bytes_ops, &user_grant_bytes, 0644);
MODULE_PARM_DESC(user_grant_bytes, "Pinned by one user, if above RLIMIT_MEMLOCK (default: 0)");

static u64 max_persistent_bytes;
module_param_cb(max_persistent_bytes, &bytes_ops, &max_persistent_bytes, 0644);
MODULE_PARM_DESC(max_persistent_bytes, "In regions that outlive their holders (default: 0)");

unsigned int berth_persist_seconds = 600;
module_param_named(persist_seconds, berth_persist_seconds, uint, 0644);
MODULE_PARM_DESC(persist_seconds, "How long they outlive them (default: 600)");

static unsigned int max_user_regions = 4096;
module_param(max_user_regions, uint, 0644);
MODULE_PARM_DESC(max_user_regions, "Regions created by one user (default: 4096)");

static bool draining;
module_param(draining, bool, 0644);
MODULE_PARM_DESC(draining, "Refuse new regions, to empty the host for an upgrade");

void __init berth_account_init(void)
{
	if (max_pinned_bytes == HALF_OF_MEMORY)
		max_pinned_bytes = totalram_pages() / 2 * PAGE_SIZE;
}

void berth_account_describe(struct berth_ioc_info *info)
{
	info->state = READ_ONCE(draining) ? BERTH_INFO_DRAINING : 0;
	info->max_pinned_bytes = READ_ONCE(max_pinned_bytes);
	info->max_cgroup_bytes = READ_ONCE(max_cgroup_bytes);
	info->max_persistent_bytes = READ_ONCE(max_persistent_bytes);
	info->user_grant_bytes = READ_ONCE(user_grant_bytes);
	info->max_user_regions = READ_ONCE(max_user_regions);
	info->persist_seconds = READ_ONCE(berth_persist_seconds);

	mutex_lock(&berth_lock);
	info->regions = berth_counters.regions;
	info->holders = berth_counters.holders;
	info->pinned_bytes = berth_counters.pinned_bytes;
	info->persistent_bytes = berth_counters.persistent_bytes;
	info->created = berth_counters.created;
	info->opened = berth_counters.opened;
	info->deaths = berth_counters.deaths;
	info->expired = berth_counters.expired;
	info->refusals = berth_counters.refusals;
	mutex_unlock(&berth_lock);
}

struct cgroup *berth_get_current_cgroup(void)
{
	struct cgroup *cgroup;

	rcu_read_lock();
	do {
		cgroup = task_dfl_cgroup(current);
#ifdef CONFIG_MEMCG
		/* On a cgroup v1 host, all tasks are in the default hierarchy's root. */
		if (!cgroup_parent(cgroup))
			cgroup = task_cgroup(current, memory_cgrp_id);
#endif
	} while (!cgroup_tryget(cgroup));
	rcu_read_unlock();
	return cgroup;
}

/* The calling user's account, or @cgroup's. Follow it with settle(). */
static struct berth_account *find_account(struct cgroup *cgroup)
{
	kuid_t uid = cgroup ? INVALID_UID : current_euid();
	unsigned long key = cgroup ? (unsigned long)cgroup : __kuid_val(uid);
	struct berth_account *account;

	hash_for_each_possible(accounts, account, node, key)
		if (account->cgroup == cgroup && uid_eq(account->uid, uid))
			return account;

	account = kzalloc(sizeof(*account), GFP_KERNEL);
	if (!account)
		return NULL;
	account->uid = uid;
	account->cgroup = cgroup;
	if (cgroup)
		cgroup_get(cgroup);
	hash_add(accounts, &account->node, key);
	berth_counters.accounts++;
	return account;
}

/* An account lasts while something is charged to it. */
static void settle(struct berth_account *account)
{
	if (!account || account->pinned_bytes || account->regions)
		return;
	hash_del(&account->node);
	berth_counters.accounts--;
	if (account->cgroup)
		cgroup_put(account->cgroup);
	kfree(account);
}

/* A limit may have been lowered below what is used. */
static int check(enum berth_ioc_limit limit, u64 allowed, u64 used, u64 more,
		 struct berth_ioc_refusal *refusal)
{
	if (used <= allowed && more <= allowed - used)
		return 0;
	*refusal = (struct berth_ioc_refusal){ .limit = limit, .allowed = allowed, .used = used };
	berth_counters.refusals++;
	return -EDQUOT;
}

static int check_pin(const struct berth_charge *charge, struct berth_ioc_refusal *refusal)
{
	u64 memlock = rlimit(RLIMIT_MEMLOCK), grant = READ_ONCE(user_grant_bytes);
	int ret = 0;

	if (charge->user)
		ret = check(grant > memlock ? BERTH_LIMIT_USER_GRANT : BERTH_LIMIT_MEMLOCK,
			    max(grant, memlock), charge->user->pinned_bytes, charge->bytes,
			    refusal);
	if (!ret)
		ret = check(BERTH_LIMIT_CGROUP, READ_ONCE(max_cgroup_bytes),
			    charge->cgroup->pinned_bytes, charge->bytes, refusal);
	if (!ret)
		ret = check(BERTH_LIMIT_PINNED, READ_ONCE(max_pinned_bytes),
			    berth_counters.pinned_bytes, charge->bytes, refusal);
	return ret;
}

static void add_pinned(struct berth_charge *charge, s64 bytes)
{
	if (charge->user)
		charge->user->pinned_bytes += bytes;
	charge->cgroup->pinned_bytes += bytes;
	berth_counters.pinned_bytes += bytes;
}

int berth_charge_pin(struct berth_charge *charge, u64 bytes, struct berth_ioc_refusal *refusal)
{
	struct cgroup *cgroup = berth_get_current_cgroup();
	bool privileged = capable(CAP_IPC_LOCK);
	int ret = -ENOMEM;

	mutex_lock(&berth_lock);
	charge->bytes = bytes;
	charge->user = privileged ? NULL : find_account(NULL);
	charge->cgroup = find_account(cgroup);
	if (charge->cgroup && (charge->user || privileged))
		ret = check_pin(charge, refusal);
	if (!ret)
		add_pinned(charge, bytes);
	settle(charge->user);
	settle(charge->cgroup);
	mutex_unlock(&berth_lock);
	cgroup_put(cgroup);
	return ret;
}

/* Makes the charge at least @bytes, or leaves it as it was. */
int berth_raise_pin(struct berth_charge *charge, u64 bytes, struct berth_ioc_refusal *refusal)
{
	struct berth_charge raised = *charge;
	int ret;

	if (bytes <= charge->bytes)
		return 0;
	raised.bytes = bytes;
	mutex_lock(&berth_lock);
	add_pinned(charge, -charge->bytes);
	ret = check_pin(&raised, refusal);
	if (!ret)
		*charge = raised;
	add_pinned(charge, charge->bytes);
	mutex_unlock(&berth_lock);
	return ret;
}

void berth_refund_pin(struct berth_charge *charge)
{
	mutex_lock(&berth_lock);
	add_pinned(charge, -charge->bytes);
	settle(charge->user);
	settle(charge->cgroup);
	mutex_unlock(&berth_lock);
}

struct berth_account *berth_charge_region(struct berth_ioc_refusal *refusal)
{
	struct berth_account *user;
	int ret;

	if (READ_ONCE(draining))
		return ERR_PTR(check(BERTH_LIMIT_DRAINING, 0, berth_counters.regions, 1, refusal));
	user = find_account(NULL);
	if (!user)
		return ERR_PTR(-ENOMEM);
	ret = check(BERTH_LIMIT_REGIONS, READ_ONCE(max_user_regions), user->regions, 1, refusal);
	if (ret) {
		settle(user);
		return ERR_PTR(ret);
	}
	user->regions++;
	berth_counters.regions++;
	return user;
}

void berth_refund_region(struct berth_account *user)
{
	user->regions--;
	berth_counters.regions--;
	settle(user);
}

int berth_charge_persistent(u64 bytes, struct berth_ioc_refusal *refusal)
{
	int ret = check(BERTH_LIMIT_PERSISTENT, READ_ONCE(max_persistent_bytes),
			berth_counters.persistent_bytes, bytes, refusal);

	if (!ret)
		berth_counters.persistent_bytes += bytes;
	return ret;
}

void berth_refund_persistent(u64 bytes)
{
	berth_counters.persistent_bytes -= bytes;
}
