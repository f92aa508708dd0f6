#!/bin/bash
# SPDX-License-Identifier: MIT
# berth beside Open MPI and UCX, all over TCP on loopback. usage: net.sh BUILD [CASE]...
set -u
build=$1
shift
# shellcheck source=selftests/bench/turns.sh
source "$(dirname "$0")/turns.sh"

cases=(net.send.{8,1048576})
(($# == 0)) || cases=("$@")

keep_two_cores "$build"
enter berth 2 env BERTH_SHM_DISABLE=1 "$build/bin/berth" run -n 2 -- "$build/bench/shm-berth" {} "${cpus[@]}"

open_mpi=(mpirun.openmpi --allow-run-as-root --bind-to none -n 2 --mca pml ob1 --mca btl "self,tcp"
	--mca btl_tcp_if_include lo)
ucx=("${open_mpi[@]}" -x UCX_TLS=tcp -x UCX_NET_DEVICES=lo)
# Each also runs without the rendezvous that it would hold before a long message.
if [[ -x $build/bench/shm-openmpi ]]; then
	enter "Open MPI" 2 "${open_mpi[@]}" "$build/bench/shm-openmpi" {} "${cpus[@]}"
	enter "Open MPI (eager)" 2 "${open_mpi[@]}" --mca btl_tcp_eager_limit 2097152 \
		--mca btl_tcp_max_send_size 2097152 "$build/bench/shm-openmpi" {} "${cpus[@]}"
	enter UCX 2 "${ucx[@]}" "$build/bench/net-ucx" {} "${cpus[@]}"
	enter "UCX (eager)" 2 "${ucx[@]}" -x UCX_RNDV_THRESH=inf -x UCX_TCP_TX_SEG_SIZE=256k \
		-x UCX_TCP_RX_SEG_SIZE=256k "$build/bench/net-ucx" {} "${cpus[@]}"
else
	say "skipped Open MPI and UCX, since Open MPI is not installed"
fi

compete "${BENCH_ROUNDS:-41}" "${cases[@]}"
dismiss
report
