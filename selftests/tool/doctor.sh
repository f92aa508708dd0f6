#!/bin/bash
# SPDX-License-Identifier: MIT
# berth doctor. Each test gives a copy of a healthy host one fault at a time. For the states of
# the module, see selftests/vm/guest-doctor.sh.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../support/tap.sh"

confine=$BUILD/helpers/confine
top=$(realpath "$(dirname "$0")/../..")

# finds "SEVERITY ID SUBJECT,...; ..." CHECK [WRAPPER...]: the check finds just that, each with a
# cause and a cure, and fails if one is an error.
finds() {
	local wanted=$1 check=$2 status=0
	shift 2
	"$@" berth doctor --json "$check" >"$tmp/report" </dev/null || status=$?
	same "$wanted" "$(jq -r --arg check "$check" '[.checks[0].findings[] | select(.cause != "" and .cure != "") |
		"\(.severity) \(.id | ltrimstr($check + ".")) \(.subjects | join(","))" | rtrimstr(" ")] | join("; ")' "$tmp/report")"
	same "$([[ $wanted == *"error "* ]] && echo 1 || echo 0)" "$status"
}

# says TEXT...: the last report has each.
says() {
	local text
	for text; do
		gives 0 "$text" jq -r '.. | strings' "$tmp/report"
	done
}

healthy() {
	need jq
	root=$tmp/root pci=sys/bus/pci/devices
	rm -rf "$root"
	cp -a "$BUILD/hosts/healthy" "$root"
	export BERTH_SYSROOT=$root BERTH_GPU=off BERTH_MODULE=off
	unset OMP_NUM_THREADS
}

put() { printf '%b\n' "$2" >"$root/$1"; }

set_acs() { printf '%b' "\\x$2" | dd of="$root/$pci/$1/config" bs=1 seek=326 conv=notrunc status=none; }

stand_in() {
	export LD_LIBRARY_PATH=$BUILD/stand_in/$1 BERTH_TEST_STAND_IN=${2:-gpus=3}
	export BERTH_GPU=auto
	# Or a real CUDA driver on this host would be chosen first.
	[[ $1 == cuda ]] || export BERTH_GPU=$1
}

# Root without its capabilities is held to limits and to the modes of its own files.
powerless() {
	if ((EUID)); then "$@"; else setpriv --bounding-set -all --inh-caps -all "$@"; fi
}

memlock() { powerless prlimit --memlock="$1" "${@:2}"; }

# A library of that name, whose constructor runs the C code.
library() {
	need cc
	printf '#include <stdio.h>\n#include <stdlib.h>\n#include <unistd.h>\n__attribute__((constructor)) static void f(void) { %s; }\n' "$2" |
		cc -shared -fPIC -xc - -o "$tmp/$1"
	export LD_LIBRARY_PATH=$tmp
}

# The host is judged without the doctor, or a false alarm would only skip a test.
need_huge_pages() {
	[[ $(printf '6.1\n%s\n' "$(uname -r)" | sort -V | head -1) == 6.1 &&
		$(cat /sys/kernel/mm/transparent_hugepage/shmem_enabled) == *" deny "* ]] ||
		skip "this host gives no huge pages"
}

need_all_calls() {
	grep -q '^Seccomp:.0' /proc/self/status || skip "this host filters system calls"
	! grep -qs '[12]' /proc/sys/kernel/io_uring_disabled || skip "this host has io_uring off"
}

# CAP_IPC_LOCK is bit 14, and counts only in the first user namespace.
may_lock() {
	((16#$(awk '/^CapEff/ { print $2 }' /proc/self/status) >> 14 & 1)) && grep -q 4294967295 /proc/self/uid_map
}

test_a_healthy_host_is_quiet_and_short() {
	healthy
	need_huge_pages
	may_lock || skip "it needs CAP_IPC_LOCK"
	need_all_calls
	[[ ! -e /sys/module/berth ]] || skip "the module is loaded"
	library libucp.so.0 ""
	export LD_LIBRARY_PATH=$tmp:$BUILD/stand_in/cuda BERTH_TEST_STAND_IN=gpus=3 BERTH_GPU=auto
	prlimit --memlock=65536 berth doctor --strict >"$tmp/text"
	diff - <(grep -v hugepages "$tmp/text") <<-END
		ok       settings    3 BERTH_ variables, well formed
		n/a      module      BERTH_MODULE=off
		ok       memlock     no limit on pinning
		ok       memory      the cgroup sets no limit
		ok       cpu         8 CPUs (0-7), and no quota
		ok       syscalls    none of 20 is denied
		ok       gpu         3 GPUs through $BUILD/stand_in/cuda/libcuda.so.1
		ok       numa        2 nodes, and that of each GPU and NIC is known
		ok       pcie        6 links at full width; 2 slowed, as an idle GPU's are
		ok       p2p         neither ACS nor an IOMMU is in the way on 3 paths
		ok       rdma        UCX loads, and can reach mlx5_0:1

		no problems found
	END
}

test_what_does_not_apply_is_said() {
	healthy
	same '["gpu: this host has no GPU","numa: all CPUs are on one node","pcie: no GPU or NIC has a PCIe link","p2p: no GPU reaches another, or a NIC, directly over PCI","rdma: this host has no RDMA device"]' \
		"$(stand_in cuda gpus=0
		BERTH_SYSROOT=$BUILD/hosts/bare berth doctor --json gpu numa pcie p2p rdma |
			jq -c '[.checks[] | select(.status == "not_applicable") | .id + ": " + .summary]')"
}

test_the_json_keys_and_check_ids_are_permanent() {
	healthy
	put sys/fs/cgroup/cpu.max "200000 100000"
	berth doctor --json >"$tmp/json"
	same '["version","status","checks"] ["id","status","summary","findings"] ["id","severity","subjects","cause","cure","docker","kubernetes"]' \
		"$(jq -c 'keys_unsorted, (.checks[5] | keys_unsorted, (.findings[0] | keys_unsorted))' "$tmp/json" | paste -sd ' ')"
	ids="settings module memlock hugepages memory cpu syscalls gpu numa pcie p2p rdma"
	same "$ids" "$(jq -r '.checks[].id' "$tmp/json" | xargs)"
	same "warning warning null" "$(jq -r '.status, .checks[5].status, .checks[5].summary' "$tmp/json" | xargs)"
	gives 0 "$ids" berth doctor --help
}

test_only_errors_fail_unless_it_is_strict() {
	healthy
	gives 0 "no problems found" berth doctor --strict cpu
	put $pci/0000:04:00.0/max_link_speed "32.0 GT/s PCIe"
	gives 0 $'\n1 note' berth doctor --strict pcie
	put sys/fs/cgroup/cpu.max "200000 100000"
	gives 0 $'\n1 warning, 1 note' berth doctor cpu pcie
	gives 1 "Docker:     --cpuset-cpus 0,1 in" berth doctor --strict cpu
	BERTH_ISA=sse gives 1 $'\n1 error, 1 warning' berth doctor cpu settings
	rm "$root/$pci/0000:02:00.0/config"
	gives 0 "1 unknown" berth doctor p2p
	gives 1 "1 unknown" berth doctor p2p --strict
}

test_bad_usage() {
	gives 2 'p2p, rdma, not "acs"' berth doctor acs
	gives 2 "from 1 to 3600" berth doctor --timeout 0
	gives 2 "no option --fix" berth doctor --fix
	gives 1 "cannot write" sh -c 'berth doctor cpu >/dev/full'
}

test_colour_and_folding_are_for_a_terminal() {
	healthy
	need script
	put sys/fs/cgroup/cpu.max "200000 100000"
	on_terminal() { TERM=xterm script -qec "stty cols 72; $*" /dev/null </dev/null | tr -d '\r'; }
	gives 0 $'\e[33mwarning' on_terminal NO_COLOR= berth doctor cpu
	on_terminal NO_COLOR=1 berth doctor cpu >"$tmp/folded"
	berth doctor cpu >"$tmp/plain"
	same "" "$(awk 'length > 72' "$tmp/folded")"
	same "$(tr -s ' \n' ' ' <"$tmp/plain")" "$(tr -s ' \n' ' ' <"$tmp/folded")"
	same 0 "$(tr -d ' -~\n' <"$tmp/plain" | wc -c)"
}

test_it_changes_nothing() {
	healthy
	mkdir "$root/shared"
	state() { find "$root" -printf '%p %s %T@ %m\n'; }
	state >"$tmp/before"
	HOME=$root TMPDIR=$root BERTH_SOCKET_DIR=$root/shared BERTH_JOB_KEY=0123456789abcdef berth doctor >"$tmp/text"
	diff "$tmp/before" <(state)
}

test_settings() {
	healthy
	BERTH_SPIN_US=10 BERTH_LOCAL_RANK=0 BERTH_SERVICE_HOST=x finds "" settings
	BERTH_SPIN_US=soon BERTH_MODULE=yes finds "error malformed BERTH_MODULE; error malformed BERTH_SPIN_US" settings
	says '"soon" is not a whole number'
	NCCL_P2P_DISABLE=yes finds "warning ignored NCCL_P2P_DISABLE" settings
	says '"yes" is read as 0'
	OMP_NUM_THREADS=all finds "warning ignored OMP_NUM_THREADS" settings
	NCCL_NETDEVS_POLICY=some finds "warning ignored NCCL_NETDEVS_POLICY" settings
	BERTH_NETDEVS_POLICY=some finds "error malformed BERTH_NETDEVS_POLICY" settings
	BERTH_PCI_NODES=0000:03:00.0=7 finds "error malformed BERTH_PCI_NODES" settings
	BERTH_PCI_NODES=0000:03:00.0=7 finds "unknown unchecked" numa
	NCCL_TOPO_FILE=$tmp/none.xml finds "warning ignored NCCL_TOPO_FILE" settings
	BERTH_TOPO_FILE=$tmp/none.xml finds "error malformed BERTH_TOPO_FILE" settings
	BERTH_JOB_KEY_FILE=$tmp/none finds "error malformed BERTH_JOB_KEY_FILE" settings
	BERTH_ISA=generic finds "" settings
	BERTH_ISA=$([[ $(uname -m) == aarch64 ]] && echo avx2 || echo neon) finds "error malformed BERTH_ISA" settings
	says "this CPU lacks it"
	BERTH_GPU=yes finds "unknown unchecked" gpu
	BERTH_ISA=$'\e[2J\xff' gives 1 '"?[2J?"' berth doctor settings
}

test_settings_from_a_file_of_nccl_are_traced_to_it() {
	healthy
	echo NCCL_P2P_DISABLE=1 >"$tmp/nccl.conf"
	NCCL_CONF_FILE=$tmp/nccl.conf gives 0 "sets NCCL_P2P_DISABLE" berth doctor settings
	echo 'NCCL_P2P_LEVEL="SYS"' >"$tmp/nccl.conf"
	NCCL_CONF_FILE=$tmp/nccl.conf finds "warning ignored NCCL_P2P_LEVEL" settings
	says "unset NCCL_P2P_LEVEL in $tmp/nccl.conf"
}

test_a_level_that_the_planner_ignores() {
	healthy
	NCCL_P2P_LEVEL=PHB finds "" settings
	NCCL_P2P_LEVEL=NVLINK BERTH_NET_GDR_LEVEL=far finds "warning ignored NCCL_P2P_LEVEL; warning ignored BERTH_NET_GDR_LEVEL" settings
	says '"NVLINK" is ignored'
}

test_ranks_that_no_job_can_have() {
	healthy
	BERTH_RANK=4095 BERTH_RANKS=4096 finds "" settings
	BERTH_RANK=3 finds "" settings
	BERTH_RANKS=4097 finds "error malformed BERTH_RANKS" settings
	BERTH_RANK=2 BERTH_RANKS=2 finds "error malformed BERTH_RANK" settings
	says "the ranks are 0 to 1"
}

test_keys_are_never_shown() {
	healthy
	BERTH_JOB_KEY=secret BERTH_JOBKEY=secret finds "warning unknown_name BERTH_JOBKEY; error malformed BERTH_JOB_KEY" settings
	same 0 "$(grep -c secret "$tmp/report")"
}

test_the_socket_folder() {
	healthy
	export BERTH_SOCKET_DIR=$tmp/shared BERTH_JOB_KEY=0123456789abcdef
	finds "error socket_dir BERTH_SOCKET_DIR" settings
	mkdir -m 555 "$tmp/shared"
	finds "error socket_dir BERTH_SOCKET_DIR" settings powerless
	says "chmod 777"
	chmod 755 "$tmp/shared"
	finds "" settings powerless
	BERTH_JOB_KEY='' finds "error socket_dir BERTH_SOCKET_DIR" settings
	says "takes a key"
}

test_a_module_that_is_not_loaded() {
	healthy
	[[ ! -e /sys/module/berth ]] || skip "the module is loaded"
	finds "" module
	BERTH_MODULE=auto BERTH_JOB_KEY=short finds "note not_loaded" module
	says "modprobe berth"
	BERTH_MODULE=require finds "error not_loaded" module
	says "require, but the module is not loaded" berth-dkms
}

test_memlock() {
	healthy
	finds "warning low" memlock memlock 65536
	says "may pin 64 KiB" "--ulimit memlock=-1" LimitMEMLOCK=infinity
	finds "warning low" memlock memlock 0
	! may_lock || finds "" memlock prlimit --memlock=65536
	# No more can be pinned than the cgroup has.
	put sys/fs/cgroup/memory.max 65536
	finds "" memlock memlock 65536
	finds "warning refused" memlock memlock 65536 "$confine" -e mlock2
}

test_huge_pages() {
	local mode=sys/kernel/mm/transparent_hugepage/shmem_enabled
	healthy
	need_huge_pages
	finds "warning process_off" hugepages "$confine" -p
	# A trial that fails, and the host's reasons for it.
	put $mode "always within_size advise never [deny] force"
	finds "" hugepages
	finds "warning host_off" hugepages "$confine" -p
	says "echo advise"
	put $mode "always within_size advise [never] deny force"
	put proc/sys/kernel/osrelease 5.15.0-91-generic
	finds "warning host_off" hugepages "$confine" -p
	rm "$root/$mode"
	finds "warning unsupported" hugepages "$confine" -p
	rm -r "$root/sys/kernel/mm"
	finds "warning process_off" hugepages "$confine" -p
	finds "unknown unchecked" hugepages "$confine" -p -n prctl
	healthy
	finds "warning unavailable" hugepages "$confine" -p -n prctl
}

test_memory() {
	healthy
	put sys/fs/cgroup/memory.max $((1000 << 20))
	put sys/fs/cgroup/memory.current $((890 << 20))
	finds "" memory
	put sys/fs/cgroup/memory.current $((910 << 20))
	finds "warning nearly_full" memory
	says "90 MiB left of 1000 MiB" resources.limits.memory
	put sys/fs/cgroup/memory.current $((990 << 20))
	finds "error full" memory
	put sys/fs/cgroup/memory.stat "inactive_file $((500 << 20))"
	finds "" memory
	finds "error file_limit" memory prlimit --fsize=1000000
	put proc/meminfo "MemAvailable:  4096 kB"
	finds "error full" memory
	says "the host has 4194304 available"
}

test_a_limit_on_address_space_is_not_the_hosts_fault() {
	local bytes=$((4 << 20))
	healthy
	need_exec
	[[ $(ldd "$BUILD/lib/../bin/berth") != *libasan* ]] || skip "AddressSanitizer needs the space"
	# The least that the tool starts in, and a little more.
	until prlimit --as=$bytes --core=0 berth --version &>/dev/null; do
		(((bytes += 2 << 20) < 100 << 20)) || skip "the tool does not start in 100 MiB here"
	done
	finds "error full" memory prlimit --as=$((bytes + (8 << 20)))
	says LimitAS=infinity
}

test_the_quota_against_the_cpus() {
	healthy
	OMP_NUM_THREADS=8 finds "" cpu
	BERTH_THREADS=9 finds "warning threads BERTH_THREADS" cpu
	put sys/fs/cgroup/cpu.max "250000 100000"
	OMP_NUM_THREADS=3 finds "warning quota" cpu
	says "2.5 CPUs but may run on 8" "--cpuset-cpus 0,1,2 "
	OMP_NUM_THREADS=4,2 finds "warning quota; warning threads OMP_NUM_THREADS" cpu
	put proc/self/status "Cpus_allowed_list:\t0-2"
	finds "" cpu
}

test_each_denied_call() {
	local severity id calls call
	healthy
	need_all_calls
	while read -r severity id calls; do
		for call in $calls; do
			finds "$severity $id $call" syscalls "$confine" -e "$call"
		done
	done <<-END
		error required memfd_create sched_getaffinity getrandom futex socket eventfd2 epoll_create1
		error required timerfd_create timerfd_settime set_robust_list
		warning madvise madvise
		warning mempolicy mbind set_mempolicy get_mempolicy
		note move_pages move_pages
		warning affinity sched_setaffinity
		warning mlock mlock2 munlock
		note io_uring io_uring_setup io_uring_enter
	END
}

test_it_says_that_berth_cannot_work_only_when_that_is_so() {
	local call verdict
	healthy
	need_all_calls
	for call in memfd_create getrandom eventfd2 epoll_create1 set_robust_list madvise; do
		verdict=$("$confine" -e $call berth doctor syscalls) || true
		if BERTH_SYSROOT='' "$confine" -e $call berth bench allreduce --max 8 --iterations 2; then
			[[ $verdict != *"cannot work"* ]] || fail "a job ran without $call"
		else
			[[ $verdict == *"cannot work"* ]] || fail "a job failed without $call"
		fi
	done
}

test_the_cure_fits_the_denial() {
	local docker=(-e mbind -e set_mempolicy -e get_mempolicy -e move_pages -e io_uring_setup)
	healthy
	need_all_calls
	finds "warning mempolicy mbind,set_mempolicy,get_mempolicy; note move_pages move_pages; note io_uring io_uring_setup" \
		syscalls "$confine" "${docker[@]}"
	says "--cap-add SYS_NICE" SystemCallFilter=io_uring_setup
	put proc/sys/kernel/io_uring_disabled 2
	finds "note io_uring io_uring_setup" syscalls "$confine" -e io_uring_setup
	says kernel.io_uring_disabled=0
	put sys/devices/system/node/online 0
	finds "note mempolicy mbind" syscalls "$confine" -e mbind
	finds "" syscalls "$confine" -n mbind -n move_pages
}

test_a_filter_that_kills_spares_the_doctor() {
	healthy
	need_all_calls
	finds "error fatal mbind,io_uring_setup" syscalls "$confine" -c -k mbind -t io_uring_setup
	says SystemCallErrorNumber=EPERM
	finds "error killed" hugepages "$confine" -k memfd_create
	gives 1 $'\nok       numa' "$confine" -k memfd_create berth doctor
}

# libnuma would make these calls before main().
test_a_filter_that_kills_for_memory_policies_spares_it_too() {
	healthy
	need_all_calls
	[[ $(ldd "$BUILD/bin/berth") != *libnuma* ]] || skip "this build links libnuma"
	finds "error fatal set_mempolicy,get_mempolicy" syscalls "$confine" -k set_mempolicy -k get_mempolicy
}

test_no_process_can_be_started() {
	healthy
	# LeakSanitizer needs one too.
	ASAN_OPTIONS=detect_leaks=0 finds "error no_process" cpu "$confine" -e clone -e clone3
}

test_each_state_of_the_gpu_driver() {
	local knobs finding
	healthy
	while read -r knobs finding; do
		stand_in cuda "$knobs"
		finds "$finding" gpu
	done <<-END
		gpus=3
		gpus=0 warning no_device
		fail_init=34 error stub
		fail_init=802 error not_ready
		fail_init=803 error mismatch
		fail_init=999 error failed
		version=10020 error too_old
	END
	stand_in hip gpus=0
	finds "error no_device" gpu
	says "--device /dev/kfd"
	stand_in cuda fail_init=34
	BERTH_SYSROOT=$BUILD/hosts/bare finds "note stub" gpu
}

test_gpus_without_their_vendors_driver() {
	healthy
	[[ $(ldconfig -p) != *libcuda.so.1* ]] || skip "this host has a CUDA driver"
	BERTH_GPU=cuda finds "error no_driver" gpu
	stand_in hip gpus=0
	BERTH_GPU=auto finds "warning no_driver" gpu
	says "the host has 3 GPUs" "--gpus all"
}

is_gone() { [[ ! -e /proc/$1 || $(<"/proc/$1/stat") == *") Z "* ]]; }

test_a_driver_that_hangs_or_crashes_ends_only_its_check() {
	healthy
	export BERTH_GPU=cuda
	library libcuda.so.1 "FILE *f = fopen(\"$tmp/pid\", \"w\"); fprintf(f, \"%d\", getpid()); fclose(f); sleep(100)"
	gives 1 "did not end in 2 s" timeout 60 berth doctor --timeout 2 gpu
	eventually is_gone "$(<"$tmp/pid")"
	rm "$tmp/pid"
	berth doctor gpu &
	eventually test -s "$tmp/pid"
	kill -KILL $!
	eventually is_gone "$(<"$tmp/pid")"

	library libcuda.so.1 'puts("noise"); fflush(stdout); abort()'
	finds "error crashed" gpu
	gives 1 $'\nok       numa' berth doctor gpu numa
	library libcuda.so.1 "_exit(0)"
	finds "error crashed" gpu
}

test_unknown_nodes() {
	healthy
	finds "" numa
	export BERTH_SYSROOT=$BUILD/hosts/vm
	finds "warning unknown_node 0000:00:05.0,0000:00:06.0" numa
	says BERTH_PCI_NODES=0000:00:05.0=NODE,0000:00:06.0=NODE
	BERTH_PCI_NODES=0000:00:05.0=0,0000:00:06.0=1 finds "" numa
	healthy
	put $pci/0000:03:00.0/numa_node -1
	finds "warning unknown_node 0000:03:00.0" numa
	put sys/devices/system/node/node1/cpulist ""
	finds "" numa
}

test_a_cpuset_away_from_its_gpu() {
	healthy
	put proc/self/status "Cpus_allowed_list:\t0-3"
	finds "warning remote_gpu 0000:81:00.0" numa
	CUDA_VISIBLE_DEVICES=0,1 finds "" numa
	put proc/self/status "Mems_allowed_list:\t1"
	finds "warning remote_gpu 0000:03:00.0,0000:04:00.0" numa
}

test_degraded_links() {
	local device file value finding
	while read -r device file value finding; do
		healthy
		put "$pci/0000:$device/$file" "$value"
		finds "$finding" pcie
	done <<-END
		03:00.0 current_link_speed 2.5
		03:00.0 current_link_width 8 warning degraded 0000:03:00.0
		05:00.0 current_link_speed 8.0 warning degraded 0000:05:00.0
		01:00.0 current_link_speed 2.5 warning degraded 0000:01:00.0
		7f:00.0 current_link_width 4 warning degraded 0000:7f:00.0
		02:01.0 max_link_speed 8.0 note slow_slot 0000:04:00.0
		02:02.0 max_link_width 8 note slow_slot 0000:05:00.0
		04:00.0 current_link_width 63 unknown unknown 0000:04:00.0
	END
	put "$pci/0000:04:00.0/current_link_width" 1
	finds "warning degraded 0000:04:00.0" pcie
	says "runs at 16 GT/s x1, though both of its ends can do 16 GT/s x16"
	CUDA_VISIBLE_DEVICES=0 finds "" pcie
}

test_acs() {
	healthy
	finds "" p2p
	set_acs 0000:02:01.0 1d
	finds "warning acs 0000:02:01.0" p2p
	gives 0 "ACS on bridge 0000:02:01.0" berth plan
	set_acs 0000:02:02.0 20
	finds "warning acs 0000:02:01.0,0000:02:02.0" p2p
	says "pci=disable_acs_redir=0000:02:01.0;0000:02:02.0"
	NCCL_P2P_DISABLE=1 NCCL_NET_GDR_LEVEL=LOC finds "" p2p
	healthy
	truncate -s 64 "$root/$pci/0000:02:00.0/config"
	finds "unknown acs_unknown 0000:02:00.0" p2p
}

test_acs_does_not_matter_between_gpus_with_nvlink() {
	healthy
	set_acs 0000:02:00.0 1d
	rm -r "$root/sys/module/nvidia_peermem"
	stand_in cuda
	finds "warning acs 0000:02:00.0" p2p
	LD_LIBRARY_PATH+=:$BUILD/stand_in/nvml BERTH_TEST_NVML=03-04x4 finds "" p2p
}

test_the_iommu() {
	local groups=sys/kernel/iommu_groups
	healthy
	# That GPU is on no direct path.
	put $groups/3/type DMA-FQ
	finds "" p2p
	put $groups/0/type DMA-FQ
	put $groups/1/type blocked
	rm "$root/$groups/2/type"
	finds "warning iommu 0000:03:00.0; error iommu_blocked 0000:04:00.0; unknown iommu_unknown 0000:05:00.0" p2p
	says iommu.passthrough=1
}

# With a cgroup that is so small, this host's memlock limit is enough.
with_rdma() {
	healthy
	library libucp.so.0 ""
	put sys/fs/cgroup/memory.max 65536
}

test_rdma_ports() {
	local ports=sys/class/infiniband/mlx5_0/ports
	with_rdma
	finds "" rdma
	mkdir "$root/$ports/2"
	put $ports/2/state "1: DOWN"
	finds "note port_down mlx5_0:2" rdma
	put $ports/1/state "2: INIT"
	finds "warning port_down mlx5_0:2; warning no_manager mlx5_0:1" rdma
	BERTH_NET=tcp finds "" rdma
}

test_rdma_access() {
	with_rdma
	chmod 0 "$root/dev/infiniband/uverbs0"
	finds "warning denied mlx5_0" rdma powerless
	rm -f "$root/dev/infiniband/uverbs0"
	finds "warning no_device mlx5_0" rdma
	says "--device /dev/infiniband"
	UCX_NET_DEVICES=mlx5_01:1,mlx5_0:1 finds "warning no_device mlx5_0" rdma
	UCX_NET_DEVICES=mlx5_01:1 finds "" rdma
	rm -r "$root/sys/class/infiniband_verbs"
	finds "warning no_verbs mlx5_0" rdma
}

test_rdma_needs_ucx_and_memlock() {
	with_rdma
	finds "warning memlock" rdma memlock 4096
	echo cut >"$tmp/libucp.so.0"
	finds "warning no_ucx" rdma
	rm -r "$root/sys/class/infiniband"
	finds "" rdma
	BERTH_NET=ucx finds "error no_ucx" rdma
}

test_the_manual_has_each_finding() {
	local file id
	for file in "$top"/tools/doctor/*.c; do
		for id in $(tr -d '\n\t' <"$file" | grep -oP '(find\(\w+, *|\.id = |\{ *(?="\w+", *VERDICT))"\K\w+'); do
			grep -qE "\`(\w+\.)?$id\`" "$top/docs/operations/troubleshooting.md" || fail "docs/operations/troubleshooting.md lacks $id"
		done
	done
	[[ $id ]]
}

run_tests
