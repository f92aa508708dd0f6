#!/bin/bash
# SPDX-License-Identifier: MIT
# berth's exchange beside the same on Open MPI and MPICH. usage: sched.sh BUILD [CASE]...
set -u
build=$1
shift
# shellcheck source=selftests/bench/turns.sh
source "$(dirname "$0")/turns.sh"

cases=(sched.round.{1,128})
(($# == 0)) || cases=("$@")

keep_two_cores "$build"
enter berth 2 "$build/bin/berth" run -n 2 -- "$build/bench/sched-berth" {} "${cpus[@]}"

open_mpi=(mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none -n 2 --mca pml ob1
	--mca btl "self,vader" --mca mpi_yield_when_idle 0 --mca btl_vader_single_copy_mechanism)
mpich=(mpirun.mpich -n 2 -genv UCX_TLS)

# enter_mpi NAME KIND COMMAND...: once for each way of sending the results back.
enter_mpi() {
	local name=$1 program=$build/bench/sched-$2 piece
	shift 2
	[[ -x $program ]] || { say "skipped $name, which is not installed" && return; }
	for piece in 1 4 128; do
		enter "$name, by $piece" 2 env PIECE_TOKENS=$piece "$@" "$program" {} "${cpus[@]}"
	done
}

enter_mpi "Open MPI" openmpi "${open_mpi[@]}" none
enter_mpi "Open MPI (single copy)" openmpi "${open_mpi[@]}" cma
enter_mpi MPICH mpich "${mpich[@]}" self,posix,sysv
enter_mpi "MPICH (single copy)" mpich "${mpich[@]}" self,posix,sysv,cma

compete "${BENCH_ROUNDS:-15}" "${cases[@]}"
dismiss
report
