// SPDX-License-Identifier: MIT
/* Which rank of which job this is, from the options, the settings or a launcher. */
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "internal.h"

#define NO_SETTING SETTING_COUNT

struct launcher {
	enum setting rank, ranks;
	enum setting mark; /* must be set too, where others set the same two */
	enum setting local_ranks, hosts; /* either says whether all are on this host */
	void (*name)(char *text, size_t capacity, bool one_host);
	void (*locate)(char *text, size_t capacity);
};

static const char *text_of(enum setting setting)
{
	const char *text = berth_setting_text(setting);

	return text ? text : "";
}

/* A static rendezvous has the run id "none", but no two jobs of a host have one port. */
static void name_torch(char *text, size_t capacity, bool one_host)
{
	(void)one_host;
	snprintf(text, capacity, "torchrun-%.80s-%.8s", text_of(SETTING_TORCH_RUN),
		 text_of(SETTING_MASTER_PORT));
}

static void name_open_mpi(char *text, size_t capacity, bool one_host)
{
	(void)one_host;
	snprintf(text, capacity, "mpirun-%s", text_of(SETTING_OMPI_JOB));
}

/* It reads "7.0;tcp://10.0.0.1,10.1.0.1:4000;tcp6://[fd00::1]:4001". The ports are mpirun's. */
static void locate_open_mpi(char *text, size_t capacity)
{
	const char *uri = text_of(SETTING_OMPI_URI), *four = strstr(uri, "tcp://");
	const char *six = strstr(uri, "tcp6://[");

	if (four)
		snprintf(text, capacity, "%.*s", (int)strcspn(four + 6, ":;"), four + 6);
	else if (six)
		snprintf(text, capacity, "%.*s", (int)strcspn(six + 8, "]"), six + 8);
}

/* Hydra names no job. Its proxy on this host made the socket, and is the ranks' ancestor. */
static void name_hydra(char *text, size_t capacity, bool one_host)
{
	struct ucred proxy = { .pid = getppid() };
	socklen_t length = sizeof(proxy);
	int64_t fd = -1;

	if (!berth_setting_number(SETTING_HYDRA_FD, &fd))
		getsockopt((int)fd, SOL_SOCKET, SO_PEERCRED, &proxy, &length);
	snprintf(text, capacity, "mpirun-%d", one_host ? proxy.pid : 0);
}

static void name_slurm(char *text, size_t capacity, bool one_host)
{
	(void)one_host;
	snprintf(text, capacity, "srun-%.20s.%.20s", text_of(SETTING_SLURM_JOB),
		 text_of(SETTING_SLURM_STEP));
}

/* The first of a list such as "rack[2-3]-gpu[07,09],spare" is rack2-gpu07. */
static void locate_slurm(char *text, size_t capacity)
{
	bool in_range = false, skipping = false;
	size_t length = 0;

	for (const char *at = text_of(SETTING_SLURM_HOST_LIST);
	     *at && (in_range || *at != ',') && length + 1 < capacity; at++) {
		if (*at == '[' || *at == ']') {
			in_range = *at == '[';
			skipping = false;
		} else if (in_range && (*at == '-' || *at == ',')) {
			skipping = true;
		} else if (!skipping) {
			text[length++] = *at;
		}
	}
	text[length] = '\0';
}

/* One launcher may start another, and the inner one comes first. */
static const struct launcher launchers[] = {
	{ SETTING_RANK, SETTING_RANKS, NO_SETTING, SETTING_LOCAL_RANKS, NO_SETTING, NULL, NULL },
	{ SETTING_TORCH_RANK, SETTING_TORCH_RANKS, NO_SETTING, SETTING_TORCH_LOCAL_RANKS,
	  NO_SETTING, name_torch, NULL },
	{ SETTING_OMPI_RANK, SETTING_OMPI_RANKS, NO_SETTING, SETTING_OMPI_LOCAL_RANKS, NO_SETTING,
	  name_open_mpi, locate_open_mpi },
	{ SETTING_HYDRA_RANK, SETTING_HYDRA_RANKS, SETTING_HYDRA_LOCAL_RANKS,
	  SETTING_HYDRA_LOCAL_RANKS, NO_SETTING, name_hydra, NULL },
	{ SETTING_SLURM_RANK, SETTING_SLURM_RANKS, NO_SETTING, NO_SETTING, SETTING_SLURM_HOSTS,
	  name_slurm, locate_slurm },
};

static const struct launcher *find_launcher(void)
{
	if (berth_setting_text(SETTING_RANK) || berth_setting_text(SETTING_RANKS))
		return launchers;
	for (const struct launcher *launcher = launchers + 1;
	     launcher < launchers + ARRAY_SIZE(launchers); launcher++)
		if (berth_setting_text(launcher->rank) && berth_setting_text(launcher->ranks) &&
		    (launcher->mark == NO_SETTING || berth_setting_text(launcher->mark)))
			return launcher;
	return launchers;
}

/* What a launcher says. Counts are 0 where it does not. */
struct launch {
	const struct launcher *launcher;
	int64_t rank, ranks;
	bool one_host, several_hosts;
};

static int read_launch(struct launch *launch, const struct berth_comm_opts *opts)
{
	const struct launcher *launcher = find_launcher();
	int64_t local_ranks = 0, hosts = 0;
	int ret;

	*launch = (struct launch){ .launcher = launcher, .rank = -1 };
	ret = opts->flags & BERTH_COMM_RANK ? 0
					    : berth_setting_number(launcher->rank, &launch->rank);
	/* A variable that an option outranks is no error, whatever it holds. */
	if (!ret && berth_setting_number(launcher->ranks, &launch->ranks) && !opts->ranks)
		ret = -EINVAL;
	if (!ret)
		ret = launcher->hosts == NO_SETTING
			      ? berth_setting_number(launcher->local_ranks, &local_ranks)
			      : berth_setting_number(launcher->hosts, &hosts);
	launch->one_host = hosts == 1 || (local_ranks && local_ranks == launch->ranks);
	launch->several_hosts = hosts > 1 || (local_ranks && local_ranks < launch->ranks);
	return ret;
}

static int missing(const char *variable)
{
	return fail(
		-EINVAL,
		"%s is not set; start the program with \"berth run\", mpirun, srun or torchrun, set it, or give it in the options",
		variable);
}

static int number_rank(struct berth_comm_opts *opts, const struct launch *launch)
{
	int64_t rank = opts->flags & BERTH_COMM_RANK ? opts->rank : launch->rank;
	int64_t ranks = opts->ranks ? opts->ranks : launch->ranks;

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

/* Fewer ranks than the job's may lack its rank 0, so they meet on their host. */
static const char *find_address(const struct berth_comm_opts *opts, const struct launch *launch,
				struct identity *identity)
{
	if (launch->one_host || (opts->ranks && launch->ranks && opts->ranks != launch->ranks))
		return "";
	if (berth_setting_text(SETTING_ADDRESS))
		return text_of(SETTING_ADDRESS);
	if (!launch->several_hosts && launch->launcher == launchers)
		return "";
	if (berth_setting_text(SETTING_MASTER_ADDR))
		return text_of(SETTING_MASTER_ADDR);
	if (launch->launcher->locate)
		launch->launcher->locate(identity->address, sizeof(identity->address));
	return *identity->address || !launch->several_hosts ? identity->address : NULL;
}

int berth_identify(struct berth_comm_opts *opts, struct identity *identity)
{
	int64_t shm_disabled = 0;
	struct launch launch;
	int ret = read_launch(&launch, opts);

	*identity = (struct identity){ .job = "job" };
	if (!ret)
		ret = berth_setting_number(SETTING_SHM_DISABLE, &shm_disabled);
	if (ret)
		return ret;
	identity->shm_disabled = shm_disabled;

	if (!opts->address)
		opts->address = find_address(opts, &launch, identity);
	if (!opts->address)
		return fail(
			-EDESTADDRREQ,
			"the job has several hosts, and its launcher does not say where rank 0 is; set BERTH_ADDRESS to that host");
	if (!opts->job)
		opts->job = berth_setting_text(SETTING_JOB);
	if (!opts->job && launch.launcher->name)
		launch.launcher->name(identity->job, sizeof(identity->job), launch.one_host);
	else if (!opts->job && !*opts->address)
		return missing("BERTH_JOB");
	if (!opts->job)
		opts->job = identity->job;

	ret = number_rank(opts, &launch);
	if (!*opts->address)
		opts->address = shm_disabled ? "127.0.0.1" : NULL;
	if (opts->ranks == 1)
		opts->address = NULL;
	return ret;
}
