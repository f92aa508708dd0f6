#!/bin/bash
# SPDX-License-Identifier: MIT
# The same program under real launchers, on one host and on two.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"

program=$BUILD/examples/allreduce
key="a key for tests, and no secret"
sums=$(printf 'rank %d: 4 8 12 16\n' 0 1 2 3)

# in_network COMMAND...: runs it on the switch of two test hosts.
in_network() {
	need ip
	unshare --net --mount ip link add trial type veth 2>/dev/null ||
		skip "it cannot make network namespaces with veth here"
	timeout 90 unshare --net --mount "$BUILD/hosts/network.sh" 2 "$@" >"$tmp/out"
}

# The virtual environment's torchrun comes before any other.
need_torchrun() {
	PATH=$(realpath -ms "${VENV:-build/venv}")/bin:$PATH
	need torchrun
}

all_have_summed() { same "$sums" "$(grep ^rank "$tmp/out" | sort)"; }

# A stand-in for ssh, which takes options and then the host and a command.
write_remote_shell() {
	cat >"$tmp/remote" <<-'END'
		#!/bin/sh
		while [ "${1#-}" != "$1" ]; do shift; done
		exec ip netns exec "$1" unshare --uts sh -c 'hostname "$1"; shift; eval "$@"' - "$@"
	END
	chmod +x "$tmp/remote"
}

on_host0=(ip netns exec host0 unshare --uts sh -c 'hostname host0; exec "$@"' -)
pod=(env RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost MASTER_PORT=23456)
open_mpi=(mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none)

test_berth_run_on_two_hosts() {
	# shellcheck disable=SC2016
	BERTH_JOB_KEY=$key in_network bash -ec 'for host in 1 0; do
		ip netns exec host$host berth run -n 2 --hosts 2 --host-index $host --address host0 -- "$0" &
		pids+=($!)
	done; wait ${pids[0]}; wait ${pids[1]}' "$program"
	all_have_summed
}

test_a_newcomer_under_its_own_berth_run_finds_a_job_at_an_address() {
	# shellcheck disable=SC2016
	BERTH_JOB_KEY=$key in_network bash -ec 'for host in 1 0; do
		ip netns exec host$host berth run -n 2 --hosts 2 --host-index $host --address host0 --job served \
			--keep-going -- "$0" 2>&1 &
	done
	BERTH_ADDRESS=host0 ip netns exec host0 berth run -n 1 --job served -- "$0" replace
	wait' "$BUILD/examples/recover"
	grep -x "rank 0 of 4: the sum is 4" "$tmp/out"
	grep "rank 0 was killed by signal 9 .*; the others go on" "$tmp/out"
}

test_berth_run_says_what_a_job_on_several_hosts_lacks() {
	gives 2 "takes --host-index" berth run -n 1 --hosts 2 --address a -- true
	gives 2 "takes --address" berth run -n 1 --hosts 2 --host-index 0 -- true
	gives 2 "take --hosts" berth run -n 1 --address a -- true
	gives 2 "no host 2" berth run -n 1 --hosts 2 --host-index 2 --address a -- true
	gives 2 "at most 4096" berth run -n 8 --hosts 513 --host-index 2 --address a -- true
	gives 1 "BERTH_JOB_KEY" berth run -n 1 --hosts 2 --host-index 0 --address 127.0.0.1 -- "$BUILD/examples/allreduce"
	# shellcheck disable=SC2016
	BERTH_JOB_KEY=$key gives 3 "rank 5 exited" berth run -n 2 --hosts 3 --host-index 2 --address a -- \
		sh -c '[ "$BERTH_RANKS $BERTH_LOCAL_RANK" != "6 1" ] || exit 3'
}

test_open_mpi_on_one_host_needs_no_key() {
	need mpirun.openmpi
	in_network "${on_host0[@]}" "${open_mpi[@]}" -n 4 "$program"
	all_have_summed
}

test_open_mpi_on_two_hosts_needs_only_the_key() {
	need mpirun.openmpi
	write_remote_shell
	BERTH_JOB_KEY=$key in_network "${on_host0[@]}" "${open_mpi[@]}" --mca plm_rsh_agent "$tmp/remote" \
		--mca oob_tcp_if_include eth0 --mca rtc ^hwloc -H host0:2,host1:2 -x BERTH_JOB_KEY "$program"
	all_have_summed
}

test_open_mpi_5_on_two_hosts_needs_only_the_key() {
	local mpirun=("${BERTH_TEST_OPEN_MPI_5:-mpirun.openmpi}")
	[[ $("${mpirun[@]}" --version 2>&1) == *"(Open MPI) "[5-9]* ]] ||
		skip "Open MPI 5 is not installed, and BERTH_TEST_OPEN_MPI_5 does not name its mpirun"
	write_remote_shell
	mpirun+=(--allow-run-as-root --bind-to none --prtemca plm_ssh_agent "$tmp/remote"
		--prtemca prte_if_include eth0 -x BERTH_JOB_KEY)
	export BERTH_JOB_KEY=$key
	in_network "${on_host0[@]}" "${pod[@]}" "${mpirun[@]}" -H host0:2,host1:2 "$program"
	all_have_summed
	gives 1 "rank 0 is on another host" in_network "${on_host0[@]}" "${mpirun[@]}" -H host1:2 \
		-n 2 "$program" : -H host0:2 -n 2 -x BERTH_JOB_KEY "$program"
}

test_each_mpi_outranks_the_variables_of_a_pod() {
	need mpirun.openmpi
	need mpirun.mpich
	in_network "${on_host0[@]}" "${pod[@]}" "${open_mpi[@]}" -n 4 "$program"
	all_have_summed
	in_network "${on_host0[@]}" "${pod[@]}" mpirun.mpich -n 4 "$program"
	all_have_summed
}

# under_slurm SCRIPT: runs it on a cluster of the two hosts, with the program as $0.
under_slurm() {
	need slurmctld
	need slurmd
	BERTH_JOB_KEY=$key in_network unshare --pid --fork --kill-child --mount-proc \
		"$(dirname "$0")/slurm.sh" bash -ec "$1" "$program" </dev/null
}

# shellcheck disable=SC2016
test_srun_alone_and_around_other_launchers() {
	need mpirun.mpich
	under_slurm 'MASTER_ADDR=localhost srun -N 2 -n 4 --mpi=pmi2 "$0"
		srun -N 1 -n 1 berth run -n 4 -- "$0"
		berth run -n 1 -- srun -N 2 -n 4 "$0"
		BERTH_ADDRESS=host0 salloc -N 2 -n 4 mpirun.mpich -n 4 "$0"'
	same "$(printf '%s\n' "$sums"{,,,} | sort)" "$(grep ^rank "$tmp/out" | sort)"
}

# shellcheck disable=SC2016
test_the_shell_of_srun_is_not_a_rank() {
	need script
	under_slurm 'echo "$0; berth bench allreduce -n 3 -e 8 -i 2; exit" |
		script -qec "srun -n 2 --pty bash --norc" /dev/null'
	gives 0 "the rest of its 2 ranks will not come" cat "$tmp/out"
	gives 0 "3 ranks" cat "$tmp/out"
}

# shellcheck disable=SC2016
test_torchrun_under_srun() {
	need_torchrun
	under_slurm 'srun -N 2 -n 2 sh -c "torchrun --nnodes 2 --node-rank \$SLURM_NODEID \
		--nproc-per-node 2 --master-addr host0 --no-python $0"'
	all_have_summed
}

test_mpich_on_one_host_and_the_benchmark_as_its_ranks() {
	need mpirun.mpich
	# shellcheck disable=SC2016
	in_network "${on_host0[@]}" mpirun.mpich -n 4 sh -c '"$0"; exit' "$program"
	all_have_summed
	in_network "${on_host0[@]}" mpirun.mpich -n 3 berth bench allreduce --max 8 --json
	same 3 "$(jq '.ranks | length' "$tmp/out")"
}

test_mpich_on_two_hosts() {
	need mpirun.mpich
	write_remote_shell
	BERTH_JOB_KEY=$key BERTH_ADDRESS=host0 in_network "${on_host0[@]}" mpirun.mpich -launcher ssh \
		-launcher-exec "$tmp/remote" -hosts host0:2,host1:2 -n 4 "$program"
	all_have_summed
}

test_torchrun_on_one_host_and_on_two() {
	need_torchrun
	in_network "${on_host0[@]}" "${pod[@]}" torchrun --standalone --nproc-per-node 4 --no-python "$program"
	all_have_summed
	# shellcheck disable=SC2016
	BERTH_JOB_KEY=$key in_network bash -ec 'for host in 1 0; do
		ip netns exec host$host torchrun --nnodes 2 --node-rank $host --nproc-per-node 2 \
			--master-addr host0 --no-python "$0" &
		pids+=($!)
	done; wait ${pids[0]}; wait ${pids[1]}' "$program"
	all_have_summed
}

run_tests
