// SPDX-License-Identifier: MIT
/* Which rank of which job this is, from the options, the settings or a launcher. */
#include <stdio.h>

#include <berth/recovery.h>

#include "../transport/socket/socket.h"
#include "bootstrap.h"
#include "launcher.h"

/* What the launcher says of the job. */
struct layout {
	int64_t rank; /* -1 if it does not say */
	int64_t ranks; /* 0 if it does not say */
	bool one_host, several_hosts;
	/*
	 * Only MPI and Slurm are trusted for this. Other launchers' hosts may be agents on one
	 * machine.
	 */
	bool several_machines;
};

static int explain_rivals(const struct launch *launch)
{
	const struct launcher *a = launch->launcher, *b = launch->rival;

	return fail(
		-EINVAL,
		"cannot tell which launcher started this process: one set %s=%.20s and %s=%.20s, and another %s=%.20s and %s=%.20s; unset the pair that does not apply",
		berth_setting_name(a->rank), berth_setting_text(a->rank) ?: "",
		berth_setting_name(a->ranks), berth_setting_text(a->ranks) ?: "",
		berth_setting_name(b->rank), berth_setting_text(b->rank) ?: "",
		berth_setting_name(b->ranks), berth_setting_text(b->ranks) ?: "");
}

static int count_hosts(struct layout *layout, const struct launch *launch)
{
	int ret = berth_launcher_count_hosts(launch->launcher, layout->ranks, &layout->one_host,
					     &layout->several_hosts);
	bool one_machine;

	layout->several_machines = layout->several_hosts && launch->launcher->daemons;
	if (ret || !launch->original || layout->one_host)
		return ret;
	ret = berth_launcher_count_hosts(launch->original, layout->ranks, &one_machine,
					 &layout->several_machines);
	layout->several_hosts |= layout->several_machines;
	return ret;
}

/* A variable that an option overrides causes no error, whatever it holds. */
static int read_layout(struct layout *layout, const struct launch *launch,
		       const struct berth_comm_opts *opts)
{
	const struct launcher *launcher = launch->launcher;
	bool has_rank = opts->flags & BERTH_COMM_RANK;

	*layout = (struct layout){ .rank = -1 };
	if (launch->rival && !(has_rank && opts->ranks))
		return explain_rivals(launch);
	if (!has_rank && berth_setting_number(launcher->rank, &layout->rank))
		return -EINVAL;
	if (berth_setting_number(launcher->ranks, &layout->ranks) && !opts->ranks)
		return -EINVAL;
	return count_hosts(layout, launch);
}

static int missing(const char *variable)
{
	return fail(
		-EINVAL,
		"%s is not set; start the program with \"berth run\", mpirun, srun or torchrun, or else give the job's name, its size and this rank to the join",
		variable);
}

static int number_rank(struct berth_comm_opts *opts, const struct layout *layout)
{
	int64_t rank = opts->flags & BERTH_COMM_RANK ? opts->rank : layout->rank;
	int64_t ranks = opts->ranks ? opts->ranks : layout->ranks;

	if (!ranks)
		return missing("BERTH_RANKS");
	if (rank < 0 && !(opts->flags & BERTH_COMM_RANK))
		return missing("BERTH_RANK");
	if (ranks < 1 || ranks > BERTH_RANKS_MAX)
		return fail(-EINVAL, "a job has 1 to %d ranks, not %lld", BERTH_RANKS_MAX,
			    (long long)ranks);
	if (rank < 0 || rank >= ranks)
		return fail(-EINVAL, "there is no rank %lld; the ranks are 0 to %lld",
			    (long long)rank, (long long)ranks - 1);
	opts->rank = (int32_t)rank;
	opts->ranks = (int32_t)ranks;
	return 0;
}

static bool has_key(const struct berth_comm_opts *opts)
{
	return opts->key || berth_setting_text(SETTING_JOB_KEY) ||
	       berth_setting_text(SETTING_JOB_KEY_FILE);
}

static bool is_whole_job(const struct berth_comm_opts *opts, const struct layout *layout)
{
	return !opts->ranks || !layout->ranks || opts->ranks == layout->ranks;
}

static const char *use_master_addr(const struct berth_comm_opts *opts, const struct launch *launch,
				   const struct layout *layout, struct identity *identity)
{
	if (!berth_net_is_loopback(launch->master_addr))
		return launch->master_addr;
	/* PyTorch listens on every interface, so its users may give each host another address. */
	identity->listens_everywhere = layout->several_hosts;
	/* All ranks are on this host, where they need no key. */
	return layout->several_hosts || has_key(opts) ? launch->master_addr : "";
}

/* Returns "" if the ranks join by name on this host, and NULL if nothing says where rank 0 is. */
static const char *choose_address(const struct berth_comm_opts *opts, const struct launch *launch,
				  const struct layout *layout, struct identity *identity)
{
	const char *master = launch->master_addr;

	/*
	 * A subset of the launcher's ranks may not include its rank 0, so they join on their own
	 * host.
	 */
	if (layout->one_host || !is_whole_job(opts, layout))
		return "";
	if (launch->address)
		return launch->address;
	if (!layout->several_hosts && launch->launcher->id == BERTH_LAUNCHER_BERTH)
		return "";
	if (launch->launcher->find_first_host)
		launch->launcher->find_first_host(identity->address, sizeof(identity->address));
	/* Scripts that were written for one host leave MASTER_ADDR=localhost behind. */
	if (master &&
	    !(*identity->address && layout->several_hosts && berth_net_is_loopback(master)))
		return use_master_addr(opts, launch, layout, identity);
	identity->address_is_launchers = *identity->address;
	return *identity->address || !layout->several_hosts ? identity->address : NULL;
}

static int find_address(struct berth_comm_opts *opts, const struct launch *launch,
			const struct layout *layout, struct identity *identity)
{
	/*
	 * If the caller gives both a rank and an address, the ranks may be threads or child
	 * processes, so the launcher's hosts do not apply.
	 */
	if (opts->address && opts->flags & BERTH_COMM_RANK)
		return 0;
	if (!opts->address)
		opts->address = choose_address(opts, launch, layout, identity);
	if (!opts->address)
		return fail(
			-EDESTADDRREQ,
			"the job has several hosts, and its launcher does not say where rank 0 is; set BERTH_ADDRESS to that host");
	if (layout->several_machines && is_whole_job(opts, layout) &&
	    berth_net_is_loopback(opts->address))
		return fail(
			-EADDRNOTAVAIL,
			"the job has several hosts, and they cannot reach rank 0 at the loopback address %.200s; set BERTH_ADDRESS to an address of its host",
			opts->address);
	return 0;
}

static int name_job(struct berth_comm_opts *opts, const struct launch *launch,
		    const struct layout *layout, struct identity *identity)
{
	if (!opts->job)
		opts->job = launch->job;
	if (opts->job)
		return 0;
	if (launch->launcher->name_job)
		launch->launcher->name_job(identity->job, sizeof(identity->job), layout->one_host);
	else if (!*opts->address)
		return missing("BERTH_JOB");
	opts->job = identity->job;
	return 0;
}

/*
 * Trims blanks from an option, as is done for its variable. One that is too long is refused later.
 */
static void trim_option(const char **option, char *room, size_t capacity)
{
	const char *text = *option;
	size_t length = text ? berth_trim(&text, strlen(text)) : capacity;

	if (length >= capacity)
		return;
	memcpy(room, text, length);
	room[length] = '\0';
	*option = room;
}

/* People set NCCL_SHM_DISABLE because /dev/shm is small, and berth does not use it. */
static int read_shm_disabled(struct identity *identity)
{
	int64_t disabled = 0;
	int ret = berth_setting_is_nccls(SETTING_SHM_DISABLE)
			  ? 0
			  : berth_setting_number(SETTING_SHM_DISABLE, &disabled);

	identity->shm_disabled = disabled;
	return ret;
}

static int read_launch(struct berth_comm_opts *opts, struct identity *identity,
		       struct launch *launch, struct layout *layout)
{
	*identity = (struct identity){ .job = "job" };
	trim_option(&opts->job, identity->job, sizeof(identity->job));
	trim_option(&opts->address, identity->address, sizeof(identity->address));
	berth_launch_find(launch);
	return read_layout(layout, launch, opts) ?: read_shm_disabled(identity);
}

static int find_job(struct berth_comm_opts *opts, struct identity *identity,
		    const struct launch *launch, const struct layout *layout)
{
	int ret;

	if (opts->store) {
		opts->job = opts->job ?: "store";
		return 0;
	}
	ret = find_address(opts, launch, layout, identity)
		      ?: name_job(opts, launch, layout, identity);
	if (ret)
		return ret;
	identity->may_span_hosts = *opts->address;
	if (!*opts->address)
		opts->address = identity->shm_disabled ? "127.0.0.1" : NULL;
	identity->job_address = opts->address;
	return 0;
}

int berth_identify(struct berth_comm_opts *opts, struct identity *identity)
{
	struct launch launch;
	struct layout layout;
	int ret = read_launch(opts, identity, &launch, &layout);

	if (!ret && launch.in_srun_shell && !(opts->flags & BERTH_COMM_RANK) && layout.ranks > 1 &&
	    opts->ranks != 1)
		return fail(
			-EINVAL,
			"this process was started from the shell of \"srun --pty\", so the rest of its %d ranks will not come; start them all with \"berth run\" or \"srun --overlap\"",
			(int)layout.ranks);
	ret = ret ?: find_job(opts, identity, &launch, &layout);
	ret = ret ?: number_rank(opts, &layout);
	if (!ret && opts->ranks == 1)
		opts->address = NULL;
	return ret;
}

int berth_identify_newcomer(struct berth_comm_opts *opts, struct identity *identity)
{
	struct launch launch;
	struct layout layout;
	int64_t rank;
	int ret;

	opts->ranks = 0;
	ret = read_launch(opts, identity, &launch, &layout);
	if (ret)
		return ret;
	/* A launcher that has started only this process says nothing about the running job. */
	if (layout.ranks == 1)
		layout = (struct layout){ .rank = BERTH_FREE_RANK, .one_host = !launch.address };
	ret = find_job(opts, identity, &launch, &layout);
	if (ret)
		return ret;
	rank = opts->flags & BERTH_COMM_RANK ? opts->rank : layout.rank;
	if (rank < BERTH_FREE_RANK || rank >= BERTH_RANKS_MAX)
		return fail(-EINVAL, "a newcomer's rank is 0 to %d or BERTH_FREE_RANK, not %lld",
			    BERTH_RANKS_MAX - 1, (long long)rank);
	opts->rank = (int32_t)rank;
	return 0;
}

int berth_launch_get_info(struct berth_launch_info *info)
{
	struct berth_comm_opts opts = { 0 };
	struct berth_launch_info result;
	int64_t local_rank = -1;
	struct launch launch;
	struct layout layout;
	int ret;

	berth_launch_find(&launch);
	ret = read_layout(&layout, &launch, &opts);
	if (!ret && layout.rank < 0)
		return fail(-ENOENT, "no launcher started this process");
	ret = ret ?: number_rank(&opts, &layout);
	ret = ret ?: berth_setting_number(launch.launcher->local_rank, &local_rank);
	if (ret)
		return ret;
	result = (struct berth_launch_info){
		.flags = (berth_launcher_is_manual(launch.launcher) ? BERTH_LAUNCH_IS_MANUAL : 0) |
			 (launch.in_srun_shell ? BERTH_LAUNCH_IS_SHELL : 0),
		.launcher = launch.launcher->id,
		.rank = opts.rank,
		.ranks = opts.ranks,
		.local_rank = (int32_t)local_rank,
	};
	return result_write(berth_launch_info, local_rank, info, &result);
}
