// SPDX-License-Identifier: MIT
/* Reading the variables of each launcher. */
#include "support/test.h"

#include "support/internals.h"

static struct identity identity;
static struct berth_comm_opts opts;

/* @variables are NAME=VALUE between spaces, and replace the whole environment. */
static int identify(const char *variables, int ranks)
{
	static char text[1024];
	char *rest = text;

	clearenv();
	snprintf(text, sizeof(text), "%s", variables);
	for (char *one; (one = strsep(&rest, " "));)
		putenv(one);
	opts = (struct berth_comm_opts){ .ranks = ranks };
	return berth_identify(&opts, &identity);
}

static void expect(TESTER, const char *variables, const char *expected)
{
	char text[256];

	OK(identify(variables, 0));
	snprintf(text, sizeof(text), "%d/%d %s at %s", opts.rank, opts.ranks, opts.job,
		 opts.address ? opts.address : "this host");
	ASSERT_STREQ(expected, text);
}

#define SLURM "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_JOB_ID=77 SLURM_STEP_ID=2 "
#define SLURM_ON(list) SLURM "SLURM_STEP_NUM_NODES=4 SLURM_STEP_NODELIST=" list
#define TORCH "RANK=3 WORLD_SIZE=4 MASTER_ADDR=gpu1 MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none "
#define OPEN_MPI "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=42 "
#define HYDRA "PMI_RANK=1 PMI_SIZE=4 MPI_LOCALNRANKS=2 "

TEST(srun_names_the_first_of_its_hosts)
{
	expect(_metadata, SLURM "SLURM_STEP_NUM_NODES=1 SLURM_STEP_NODELIST=a",
	       "5/8 srun-77.2 at this host");
	expect(_metadata, SLURM_ON("gpu-a,gpu-b"), "5/8 srun-77.2 at gpu-a");
	expect(_metadata, SLURM_ON("gpu[007-009,12]"), "5/8 srun-77.2 at gpu007");
	expect(_metadata, SLURM_ON("r[2,4]-n[3-4],x"), "5/8 srun-77.2 at r2-n3");
	/* With --mpi=pmi2 it sets two of Hydra's as well. */
	expect(_metadata, SLURM_ON("a,b") " PMI_RANK=5 PMI_SIZE=8", "5/8 srun-77.2 at a");
}

TEST(torchrun_outranks_the_launcher_that_started_it)
{
	expect(_metadata, TORCH "LOCAL_WORLD_SIZE=4", "3/4 torchrun-none-29500 at this host");
	expect(_metadata, TORCH "LOCAL_WORLD_SIZE=2 " SLURM_ON("a"),
	       "3/4 torchrun-none-29500 at gpu1");
	expect(_metadata, TORCH "BERTH_ADDRESS=b:7 BERTH_JOB=mine", "3/4 mine at b:7");
	expect(_metadata, TORCH "BERTH_RANK=0 BERTH_RANKS=2 BERTH_JOB=mine",
	       "0/2 mine at this host");
}

TEST(open_mpi_gives_the_addresses_of_mpirun)
{
	expect(_metadata, OPEN_MPI "OMPI_COMM_WORLD_LOCAL_SIZE=4", "1/4 mpirun-42 at this host");
	expect(_metadata,
	       OPEN_MPI
	       "OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_MCA_orte_hnp_uri=7.0;tcp://10.0.0.1,10.1.0.1:99",
	       "1/4 mpirun-42 at 10.0.0.1,10.1.0.1");
	expect(_metadata,
	       OPEN_MPI
	       "OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_MCA_orte_hnp_uri=7.0;tcp6://[fd00::1]:99",
	       "1/4 mpirun-42 at fd00::1");
}

TEST(hydra_gives_none_and_the_user_is_told)
{
	FAILS(EDESTADDRREQ, "set BERTH_ADDRESS", identify(HYDRA "A=b", 0));
	expect(_metadata, HYDRA "MASTER_ADDR=a", "1/4 mpirun-0 at a");
}

TEST(a_communicator_of_some_ranks_meets_on_its_host)
{
	OK(identify(HYDRA "BERTH_ADDRESS=a", 2));
	CHECK(!opts.address);
}

TEST(what_is_missing_or_malformed_is_named)
{
	FAILS(EINVAL, "WORLD_SIZE=\"four\"", identify("RANK=0 WORLD_SIZE=four", 0));
	FAILS(EINVAL, "there is no rank 4", identify("RANK=4 WORLD_SIZE=4", 0));
	FAILS(EINVAL, "mpirun, srun or torchrun", identify("SLURM_PROCID=0 SLURM_NTASKS=8", 0));
	expect(_metadata, "BERTH_RANK=1 BERTH_RANKS=2 BERTH_ADDRESS=a", "1/2 job at a");
}

TEST_HARNESS_MAIN
