#!/bin/bash
# SPDX-License-Identifier: MIT
# "make install", from a clone of HEAD.
# shellcheck source=selftests/package/common.sh
source "$(dirname "$0")/common.sh"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
clone=$scratch/berth
version=$(berth --version | cut -d ' ' -f 2)

# The first test to call it pays for the build, and needs no optimisation.
make_clone() {
	need git
	[[ -e $top/.git ]] || skip "this tree is not a git checkout"
	[[ -d $clone ]] || git clone -q "file://$top" "$clone"
	make -s -j"$(nproc)" -C "$clone" CFLAGS=-Og "$@"
}

test_programs_build_and_run_against_a_prefix_once_the_clone_has_gone() {
	make_clone install PREFIX="$tmp/prefix" LIBDIR="$tmp/prefix/lib64"
	same "" "$(git -C "$clone" status --porcelain)"
	mv "$clone" "$scratch/hidden"
	trap 'mv "$scratch/hidden" "$clone"' EXIT
	export PKG_CONFIG_PATH=$tmp/prefix/lib64/pkgconfig
	programs_run "$tmp/prefix/bin/berth" -Wl,-rpath,"$tmp/prefix/lib64"
	same "$version" "$(pkg-config --modversion berth)"
	grep -qF "$tmp/prefix/share/doc/berth" "$tmp/prefix/share/man/man1/berth.1"
}

test_a_prefix_can_be_moved() {
	make_clone install PREFIX="$tmp/old" LIBDIR="$tmp/old/lib/deep"
	mv "$tmp/old" "$tmp/new"
	for file in bin/berth lib/deep/libberth-tvm.so; do
		same "$tmp/new/lib/deep/libberth.so.$version" "$(realpath "$(ldd "$tmp/new/$file" | awk '$1 == "libberth.so.0" { print $3 }')")"
	done
}

test_a_staged_tree_is_whole_readable_and_free_of_paths() {
	local stage="$tmp/the stage"
	umask 077
	make_clone install install-dkms PREFIX=/usr DESTDIR="$stage"
	cd "$stage"
	for library in libberth.so libberth-tvm.so; do
		same "$library.0 $library.$version" "$(readlink "usr/lib/$library" "usr/lib/$library.0" | xargs)"
		same "$library.0" "$(dynamic SONAME "usr/lib/$library")"
	done
	for file in usr/bin/berth usr/lib/*.so; do
		same "" "$(dynamic 'RPATH|RUNPATH' "$file")"
	done
	diff -r "$clone/include/berth" usr/include/berth
	ls -L etc/cdi/berth.yaml usr/lib/{udev/rules.d/70-berth.rules,{sysusers,modules-load}.d/berth.conf} \
		usr/share/{man/{man1/berth.1,man3/berth_allreduce.3,man4/berth.4},doc/berth/operations/tool.md} \
		usr/share/{bash-completion/completions/berth,zsh/site-functions/_berth} "usr/src/berth-$version/dkms.conf"
	same "" "$(find . -mindepth 1 \( ! -perm -o=r -o -xtype l -o -type d ! -perm -o=x \))"
	same "" "$(grep -rlE "$tmp|@[A-Z]+@" .)"
}

test_installing_twice_and_uninstalling_leaves_what_was_there() {
	local places=(DESTDIR="$tmp/stage" PREFIX=/opt/berth LIBDIR=/opt/lib)
	mkdir -p "$tmp/stage/opt"/{lib,berth/share/man/man3}
	touch "$tmp/stage/opt"/{lib/libberthed.so,berth/share/man/man3/berthed.3}
	make_clone install install-dkms "${places[@]}"
	make_clone install install-dkms "${places[@]}"
	make_clone uninstall uninstall-dkms "${places[@]}"
	cd "$tmp/stage/opt"
	same "berthed.3 libberthed.so" "$(find .. -mindepth 3 \( ! -type d -o -name 'berth*' \) -printf '%f\n' | sort | xargs)"
}

test_installing_writes_nothing_in_a_tree_that_is_built() {
	make_clone all
	state() { find "$clone" -name .git -prune -o -printf '%p %T@\n'; }
	rm -rf "$clone/build/man"
	state >"$tmp/before"
	make_clone install DESTDIR="$tmp/stage"
	diff "$tmp/before" <(state)
}

test_a_trailing_slash_changes_nothing() {
	make_clone install PREFIX=/usr DESTDIR="$tmp/plain"
	make_clone install PREFIX=/usr/ LIBDIR=/usr//lib/ DESTDIR="$tmp/slash"
	diff -r -I '^\.TH' "$tmp"/{plain,slash}
}

test_the_installed_manuals_links_resolve() {
	local links kind
	make_clone install PREFIX="$tmp" DOCDIR="$tmp/manual"
	cd "$tmp/manual"
	# Each link is relative to its page's folder.
	links=$(grep -roP --include='*.md' '\]\(\K[^#):]+(?=[#)])' . | sed 's|[^/]*:||' | sort -u)
	# One link of each kind that is rewritten, so that the check below covers them all.
	for kind in README.md include/berth/core.h examples/allreduce.c; do
		[[ $links == *"$kind"* ]] || fail "no installed page links to $kind"
	done
	xargs ls -d <<<"$links" >/dev/null
}

test_a_bad_path_is_refused_before_anything_is_written() {
	gives 2 'PREFIX must be an absolute path without spaces, not "here"' make install DESTDIR="$tmp/stage" PREFIX=here
	gives 2 'LIBDIR must be an absolute path' make install DESTDIR="$tmp/stage" LIBDIR="/a /b"
	gives 2 "PREFIX must be a path without '" make install DESTDIR="$tmp/stage" PREFIX="/it's"
	gives 2 'MANDIR must be a path without &' make uninstall DESTDIR="$tmp/stage" MANDIR='/r&d'
	[[ ! -e $tmp/stage ]]
}

run_tests
