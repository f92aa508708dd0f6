#!/bin/bash
# SPDX-License-Identifier: MIT
# Compiles the kernels, and prints a C file that holds the results: PTX text for
# NVIDIA's GPUs, and a bundle of code objects for AMD's. What cannot be built is left empty.
# usage, from the top of the tree: build.sh CLANG AMD_TARGET...
set -euo pipefail
clang=$1
shift
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
touch "$scratch"/{ptx,amd}

# A multiply and an add that the compiler fused would round differently from the host.
flags=(-O2 -std=gnu++17 -Wall -Wextra -ffreestanding -ffp-contract=off -Iinclude -nostdlibinc
	--cuda-device-only -nogpuinc -nogpulib)
# The driver compiles this PTX for any later GPU. An installed toolkit must not raise its version.
nvidia=(-x cuda --cuda-path=/dev/null --offload-arch=sm_70 -Xclang -target-feature -Xclang +ptx63 -S)
# ROCm 5.2 to 7 all load version 4.
amd=(-x hip -mcode-object-version=4 -c)

can_build() { "$clang" "${flags[@]}" "$@" /dev/null -o "$scratch/empty" 2>/dev/null; }
build() { "$clang" "${flags[@]}" "${@:2}" lib/gpu/kernel/kernels.cu -o "$scratch/$1"; }
lacks() { echo "note: there is no reduction kernel for $1, so those GPUs will reduce on the CPU; $2" >&2; }

if can_build "${nvidia[@]}"; then
	build ptx "${nvidia[@]}"
	# Comments and alignment are a third of the text.
	sed -Ei '2,$s,//.*,,; s/[[:blank:]]+/ /g; s/^ //; s/, /,/g; /^$/d' "$scratch/ptx"
else
	lacks NVIDIA "install clang, or name one with GPU_CLANG"
fi

found=() missing=()
for target; do
	if can_build "${amd[@]}" "--offload-arch=$target"; then
		found+=("--offload-arch=$target")
	else
		missing+=("$target")
	fi
done
((${#found[@]} == 0)) || build amd "${amd[@]}" "${found[@]}"
((${#missing[@]} == 0)) || lacks "${missing[*]}" "install clang 20 or later, with its lld, llvm and clang-tools"

echo '#include "lib/gpu/backend.h"'
for name in ptx amd; do
	echo "const unsigned char berth_kernel_${name}[] __attribute__((aligned(4096))) = {"
	od -An -v -tu1 "$scratch/$name" | sed 's/[0-9]\+/&,/g'
	echo '0 };'
done
