#!/bin/bash
# SPDX-License-Identifier: MIT
# Makes a folder that runs GPU tests on a host with nothing but a driver and bash.
# Tests in Python take pytest from VENV, and need the host to have Python and torch.
# usage, from the top of the tree: pack.sh BUILD FOLDER TEST...
set -euo pipefail
build=$1 folder=$2
shift 2

[[ ! -e $folder || -f $folder/tests.list ]] || {
	echo "$folder exists, and is not from an earlier run" >&2
	exit 2
}
rm -rf "$folder"
mkdir -p "$folder"/{bin,lib,libc}
: >"$folder/tests.list"
programs=("$build/bin/berth")
for test; do
	if [[ $test == *.sh || $test == *.py ]]; then
		cp --parents "$test" "$folder"
	else
		programs+=("$test")
	fi
	echo "${test#"$build"/}" >>"$folder/tests.list"
done
cp --parents selftests/run.sh selftests/support/tap.sh selftests/gpu/real/{run,drivers}.sh "$folder"
cp selftests/gpu/real/start.sh "$folder/run"

# The folder is laid out as a build, with a virtual environment whose Python is the host's.
pack_python() {
	local packages
	packages=$("${VENV:-build/venv}/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
	mkdir -p "$folder"/{python,venv/bin}
	tar -ch --exclude __pycache__ -C "$(realpath "$build")/python" . \
		-C "$packages" pytest _pytest py.py pluggy iniconfig packaging pygments | tar -x -C "$folder/python"
	# These are most of Pygments, and pytest imports none of them.
	find "$folder/python/pygments/lexers" -type f ! -name __init__.py ! -name _mapping.py ! -name diff.py ! -name python.py -delete
	cp -r "$packages"/pluggy-*.dist-info "$folder/python"
	strip --strip-debug "$folder"/python/berth/*.so
	cp selftests/gpu/real/python.sh "$folder/venv/bin/python"
	cp --parents selftests/python/pytest.sh selftests/support/pytest_to_tap.py selftests/gpu/real/time_all_reduce.py \
		selftests/python/backend/{conftest,forked_ranks,gpu_ranks,stand_in_torch}.py selftests/net/network.sh "$folder"
	modules=("$build"/python/berth/*.so)
}
modules=()
! grep -q '\.py$' "$folder/tests.list" || pack_python

# Each program is started by a script of its name, which picks the C library.
for program in "${programs[@]}"; do
	path=$folder/${program#"$build"/}
	mkdir -p "${path%/*}"
	strip -o "$path.elf" "$program"
	cp selftests/gpu/real/launch.sh "$path"
done

# The drivers need the rest of the C library, and it must all be of one release.
libraries=$(ldd "${programs[@]}" "${modules[@]}" | grep -oP '(=> |^\t)\K/\S+' | sort -u)
# berth loads libnuma at run time.
libraries+=$'\n'$(cc -print-file-name=libnuma.so.1)
libc=$(grep '/libc\.so' <<<"$libraries")
for library in $libraries "${libc%/*}"/lib{m.so.6,dl.so.2,pthread.so.0,rt.so.1}; do
	case ${library##*/} in
	ld-linux*) cp -L "$library" "$folder/libc/loader" ;;
	lib[cm].so.* | libdl.so.* | libpthread.so.* | librt.so.* | libgcc_s.so.* | libstdc++.so.*)
		cp -L "$library" "$folder/libc"
		;;
	*) strip --strip-debug -o "$folder/lib/${library##*/}" "$library" ;;
	esac
done

megabytes=$(du -s --apparent-size -BMB "$folder" | tr -dc '0-9\t' | cut -f1)
echo "$folder has $megabytes MB. Copy it to a host with a GPU, and start ./run there."
((megabytes < 50))
