#!/bin/bash
# SPDX-License-Identifier: MIT
# The Python package as users get it, in new virtual environments without torch: from "make wheel",
# which links the objects in $BUILD, and from source, which is compiled once.
# WHEEL_PYTHON may name another interpreter to install it for.
# shellcheck source=selftests/package/common.sh
source "$(dirname "$0")/common.sh"
unset PYTHONPATH

VENV=$(realpath -ms "${VENV:-build/venv}")
scratch=$(realpath "$(mktemp -d)")
trap 'rm -rf "$scratch"' EXIT
version=$(berth --version | cut -d ' ' -f 2)
# The tool under test is the installed one, or none.
PATH=${PATH//"$BUILD/bin:"/}

# activate NAME: enters that new virtual environment, and leaves the checkout.
activate() {
	[[ -x $VENV/bin/python ]] || skip "there is no virtual environment at $VENV; run make deps-test"
	venv=$scratch/$1
	[[ -d $venv ]] || "${WHEEL_PYTHON:-$VENV/bin/python}" -m venv "$venv"
	PATH=$venv/bin:$PATH
	cd "$tmp"
}

install_wheel() {
	activate wheel
	package=$(echo "$venv"/lib/*/site-packages)/berth
	[[ ! -d $package ]] || return 0
	make -s -j"$(nproc)" -C "$top" wheel O="$(realpath --relative-base="$top" "$BUILD")"
	pip install --quiet --no-index "$BUILD"/wheel/*.whl
}

# Sets $source to an unpacked sdist.
unpack_sdist() {
	(cd "$top" && "$VENV/bin/python" -m hatchling build -t sdist -d "$tmp")
	tar -xf "libberth-$version.tar.gz"
	source=$tmp/libberth-$version
}

two_ranks_sum_an_array() {
	same "$venv/bin/berth" "$(command -v berth)"
	berth run -n 2 -- python -c '
import array, os, berth
values = array.array("f", [1, 2, 3 + int(os.environ["BERTH_RANK"])])
with berth.join() as comm:
    comm.allreduce(values)
os.write(1, f"{values.tolist()}\n".encode())' >sums
	same $'[2.0, 4.0, 7.0]\n[2.0, 4.0, 7.0]' "$(<sums)"
}

test_two_ranks_of_the_wheel_sum_an_array() {
	install_wheel
	two_ranks_sum_an_array
}

test_the_wheel_has_a_manylinux_tag_that_auditwheel_confirms() {
	install_wheel
	local name tag
	name=$(ls "$BUILD/wheel")
	[[ $name =~ ^libberth-$version-cp311-abi3-(manylinux_2_[0-9]+_$(uname -m))\.whl$ ]] || fail "$name"
	tag=${BASH_REMATCH[1]}
	gives 0 "\"$tag\"" "$VENV/bin/python" -m auditwheel show "$BUILD/wheel/$name"
	# The tag must cover the tool too, which is not among the package's files.
	same "" "$(find "$package" "$package/../libberth.libs" "$venv/bin/berth" \( -name '*.so*' -o -name berth \) -type f \
		-exec objdump -T {} + | grep -oP 'GLIBC_2\.\K\d+' | awk -v most="$(cut -d _ -f 3 <<<"$tag")" '$1 > most')"
}

test_the_libraries_that_are_loaded_are_those_of_the_wheel() {
	install_wheel
	local name
	LD_LIBRARY_PATH=$BUILD/lib python -I -c 'import berth; print(open("/proc/self/maps").read())' |
		awk '{ print $6 }' | sort -u >loaded
	same "$package/lib/libberth.so.0" "$(grep /libberth.so loaded)"
	for name in sodium expat sqlite3 uring; do
		grep -q "^$venv/.*/lib$name-" loaded || fail "lib$name is not the wheel's"
	done
	# Python may itself use the host's Expat or SQLite, so the library's own needs are checked too.
	same "" "$(ldd "$package/lib/libberth.so.0" "$venv/bin/berth" | grep -F '=>' | grep -vF "=> $venv/" |
		grep -vE '^\s*lib(c|m|dl|pthread|rt|gcc_s)\.so')"
}

test_the_wheel_has_the_gpu_kernel_the_types_and_the_licences() {
	install_wheel
	local file
	grep -aq '[.]entry berth_reduce_kernel' "$package/lib/libberth.so.0"
	grep -aq '[.]entry berth_reduce_kernel' "$venv/bin/berth"
	ls "$package"/{py.typed,_core.pyi} "$package/../libberth-$version.dist-info/licenses/LICENSE"
	for file in "$package"/licenses/lib{sodium,expat1,sqlite3,uring,jansson,xxhash}.txt; do
		grep -qi copyright "$file"
	done
}

test_the_module_uses_only_the_stable_abi_and_links_neither_python_nor_torch() {
	install_wheel
	"$VENV/bin/python" -m abi3audit --strict --assume-minimum-abi3 3.11 "$package/_core.abi3.so"
	same libberth.so.0 "$(dynamic NEEDED "$package/_core.abi3.so" | grep -vE '^(lib(c|m|pthread)\.so|ld-linux)')"
	same PyInit__core "$(nm -D --defined-only -j "$package/_core.abi3.so")"
}

test_the_wheel_needs_no_other_package_and_declares_the_back_end() {
	install_wheel
	python - "$version" <<-'END'
		import sys
		from importlib import metadata, util
		import berth
		assert not util.find_spec("torch") and not util.find_spec("numpy")
		assert metadata.version("libberth") == sys.argv[1]
		(entry,) = metadata.entry_points(group="torch.distributed.backends")
		assert (entry.name, entry.value) == ("berth", "berth.torch:register")
		assert util.find_spec("berth.torch")
		assert callable(metadata.entry_points(group="torch.backends")["berth"].load())
	END
}

# What a rank inherits through the command, in the C locale, for which Python sets LC_CTYPE.
inherited() {
	env -i PATH=/usr/bin:/bin "$@" run -n 1 -- sh -c \
		'grep -E "^Sig(Ign|Blk)" /proc/self/status; env | cut -d = -f 1 | sort'
}

test_the_command_passes_on_the_same_signals_and_environment_as_the_built_tool() {
	install_wheel
	local ignore=(env "--ignore-signal=PIPE,XFSZ")
	same "$(inherited "$BUILD/bin/berth")" "$(inherited "$venv/bin/berth")"
	same "$(inherited "${ignore[@]}" "$BUILD/bin/berth")" "$(inherited "${ignore[@]}" "$venv/bin/berth")"
	same "$(inherited env --default-signal "$BUILD/bin/berth")" "$(inherited env --default-signal "$venv/bin/python" -m berth)"
}

test_the_command_gives_the_exit_status_and_can_start_itself() {
	install_wheel
	local command
	for command in berth "python -m berth"; do
		# shellcheck disable=SC2086
		{
			gives 0 "berth $version" $command --version
			gives 7 "" $command run -n 2 -- sh -c 'exit 7'
			$command bench allreduce --max 1K --iterations 2
		}
	done
}

test_an_install_from_source_works_and_leaves_the_tree_and_its_build_folder_alone() {
	activate source
	unpack_sdist
	mkdir -p "$source/build/obj"
	echo "make would stop at this line" >"$source/build/obj/spoiled.d"
	cp -a "$source" before
	PYTHONDONTWRITEBYTECODE=1 CFLAGS=-O0 GPU_CLANG=false pip install --quiet "$source"
	diff -r before "$source"
	rm -r "$source"
	two_ranks_sum_an_array
}

test_an_install_from_source_names_the_packages_that_are_missing() {
	activate source
	unpack_sdist
	mkdir headers
	echo '#error' | tee headers/{sodium,liburing,Python}.h
	CPPFLAGS=-I$tmp/headers gives 1 "apt-get install python3-dev liburing-dev libsodium-dev"$'\n' pip install "$source"
	PATH=$venv/bin "$VENV/bin/python" -c '
import os, sys
os.chdir(sys.argv[1])
from hatchling.build import build_wheel
build_wheel(sys.argv[2])' "$source" "$tmp" 2>message && fail "it was built with no compiler"
	grep -q 'apt-get install make gcc$' message
}

run_tests
