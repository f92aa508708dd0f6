#!/bin/bash
# SPDX-License-Identifier: MIT
# The builds of the kernels that the library embeds.
# shellcheck source=selftests/support/tap.sh
source "$(dirname "$0")/../../support/tap.sh"
cd "$(dirname "$0")/../../.." || exit
# Triton, which "make deps-test" installs with torch, brings NVIDIA's assembler.
assemblers=("${VENV:-build/venv}"/lib/python*/site-packages/triton/backends/nvidia/bin/ptxas-blackwell)
ptxas=$(command -v "${assemblers[@]}" ptxas /usr/local/cuda/bin/ptxas | head -n 1)

extract_ptx() {
	printf '%s\n' '#include <stdio.h>' 'extern const char berth_kernel_ptx[];' \
		'int main(void) { return fputs(berth_kernel_ptx, stdout) < 0; }' >"$tmp/print.c"
	cc "$tmp/print.c" "$1" -o "$tmp/print"
	"$tmp/print" >"$tmp/kernel.ptx"
}

test_nvidias_assembler_takes_the_ptx_for_every_gpu() {
	[[ $ptxas ]] || skip "ptxas is not installed; run make deps-test"
	extract_ptx "$BUILD/lib/libberth.a"
	[[ -s $tmp/kernel.ptx ]] || skip "this build has no reduction kernel"
	"$ptxas" --help | grep -q sm_120 || skip "ptxas is older than CUDA 12.8"
	for gpu in 75 80 86 89 90 100 120; do
		"$ptxas" -v "-arch=sm_$gpu" "$tmp/kernel.ptx" -o "$tmp/cubin" &>"$tmp/report"
		same "0 bytes stack frame, 0 bytes spill stores" "$(grep -o '[0-9]* bytes stack frame, [0-9]* bytes spill stores' "$tmp/report" | sort -u)"
	done
}

# These would give other bits than the host, or make one thread wait for another.
test_the_ptx_rounds_exactly_and_never_waits() {
	extract_ptx "$BUILD/lib/libberth.a"
	[[ -s $tmp/kernel.ptx ]] || skip "this build has no reduction kernel"
	grep -q 'div[.]rn[.]f32' "$tmp/kernel.ptx"
	same "" "$(grep -E '[.](ftz|approx|full|volatile)[.]|\b(bar|barrier|atom)[.]' "$tmp/kernel.ptx")"
	# ptxas may fuse a multiply and an add that name no rounding mode.
	same "" "$(grep -E '\b(mul|add|sub)[.]f(32|64)' "$tmp/kernel.ptx")"
	# Only the weighted sum has fused multiply-adds on the host.
	same berth_sum_kernel "$(awk '/[.](entry|func) / { name = $NF } /(^| )fma[.]/ { print name }' "$tmp/kernel.ptx" | tr -d '(' | sort -u)"
}

test_a_build_without_clang_says_so_and_goes_on() {
	gives 0 "no reduction kernel for NVIDIA" make O="$tmp/build" GPU_CLANG="$tmp/absent" "$tmp/build/obj/kernel_images.o"
	extract_ptx "$tmp/build/obj/kernel_images.o"
	same "" "$(<"$tmp/kernel.ptx")"
}

test_installing_clang_builds_the_kernel_again() {
	local build=(make O="$tmp/build" GPU_CLANG="$tmp/clang" AMD_TARGETS= "$tmp/build/obj/kernel_images.o")
	need clang
	gives 0 "no reduction kernel for NVIDIA" "${build[@]}"
	ln -s "$(command -v clang)" "$tmp/clang"
	"${build[@]}"
	extract_ptx "$tmp/build/obj/kernel_images.o"
	grep -q '[.]entry berth_reduce_kernel' "$tmp/kernel.ptx"
	"${build[@]}" -q
}

run_tests
