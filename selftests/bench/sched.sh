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

# enter_mpi PIECE NAME KIND COMMAND...: results come back in messages of PIECE tokens.
enter_mpi() {
	local piece=$1 name=$2 program=$build/bench/sched-$3
	shift 3
	if [[ -x $program ]]; then
		enter "$name, by $piece" 2 env PIECE_TOKENS="$piece" "$@" "$program" {} "${cpus[@]}"
	else
		say "skipped $name, which is not installed"
	fi
}

enter_all() {
	enter_mpi "$1" "Open MPI" openmpi "${open_mpi[@]}" none
	enter_mpi "$1" "Open MPI (single copy)" openmpi "${open_mpi[@]}" cma
	enter_mpi "$1" MPICH mpich "${mpich[@]}" self,posix,sysv
	enter_mpi "$1" "MPICH (single copy)" mpich "${mpich[@]}" self,posix,sysv,cma
}

# With one token, every size of piece is the same program.
enter_all 1
for name in "${cases[@]}"; do
	[[ $name != *.1 ]] || compete "${BENCH_ROUNDS:-31}" "$name"
done
enter_all 4
enter_all 128
for name in "${cases[@]}"; do
	[[ $name == *.1 ]] || compete "${BENCH_ROUNDS:-15}" "$name"
done
dismiss
report
