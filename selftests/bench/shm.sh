#!/bin/bash
# SPDX-License-Identifier: MIT
# berth beside Open MPI and MPICH. usage: shm.sh BUILD [CASE]...
set -u
build=$1
shift
# shellcheck source=selftests/bench/turns.sh
source "$(dirname "$0")/turns.sh"

cases=(shm.send.{8,14336,1048576,16777216} shm.inplace.{14336,1048576,16777216}
	shm.allreduce.{8,14336,1048576} shm.allreduce_window.{1048576,16777216}
	shm.oversubscribed.14336)
(($# == 0)) || cases=("$@")

keep_two_cores "$build"

enter_all() {
	local ranks=$1 open_mpi mpich
	enter berth "$ranks" "$build/bin/berth" run -n "$ranks" -- "$build/bench/shm-berth" {} "${cpus[@]}"

	if [[ -x $build/bench/shm-openmpi ]]; then
		open_mpi=(mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none -n "$ranks"
			--mca pml ob1 --mca btl "self,vader" --mca mpi_yield_when_idle $((ranks > 2))
			--mca btl_vader_single_copy_mechanism)
		enter "Open MPI" "$ranks" "${open_mpi[@]}" none "$build/bench/shm-openmpi" {} "${cpus[@]}"
		enter "Open MPI (single copy)" "$ranks" "${open_mpi[@]}" cma "$build/bench/shm-openmpi" {} "${cpus[@]}"
	else
		say "skipped Open MPI, which is not installed"
	fi

	# Debian's MPICH runs on UCX, and has no setting that makes it yield.
	if [[ -x $build/bench/shm-mpich ]]; then
		mpich=(mpirun.mpich -n "$ranks" -genv UCX_TLS)
		enter MPICH "$ranks" "${mpich[@]}" self,posix,sysv "$build/bench/shm-mpich" {} "${cpus[@]}"
		enter "MPICH (single copy)" "$ranks" "${mpich[@]}" self,posix,sysv,cma "$build/bench/shm-mpich" {} "${cpus[@]}"
	else
		say "skipped MPICH, which is not installed"
	fi
}

mapfile -t pairs < <(printf '%s\n' "${cases[@]}" | grep -v oversubscribed)
mapfile -t crowds < <(printf '%s\n' "${cases[@]}" | grep oversubscribed)
if ((${#pairs[@]})); then
	enter_all 2
	compete "${BENCH_ROUNDS:-15}" "${pairs[@]}"
	dismiss
fi
if ((${#crowds[@]})); then
	enter_all 8
	compete "${BENCH_ROUNDS:-7}" "${crowds[@]}"
	dismiss
fi
report
