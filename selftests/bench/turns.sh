#!/bin/bash
# SPDX-License-Identifier: MIT
# The driver's side of turns.h, for a group's script to source.

work=$(mktemp -d)
declare -A ranks_of pid_of answers_of
contestants=()

say() { echo "$*" >&2; }

# keep_two_cores BUILD: confines this script to the first CPUs of two cores, listed in $cpus.
keep_two_cores() {
	read -r -a cpus < <("$1/bin/berth" topo --json | jq -r '.allowed.cpus as $allowed |
		[.cpus[] | select(.id | IN($allowed[]))] | unique_by(.core)[:2] | map(.id) | join(" ")')
	if ((${#cpus[@]} < 2)); then
		say "this needs two cores, and jq"
		exit 1
	fi
	taskset -cp "${cpus[0]},${cpus[1]}" $$ >/dev/null
}

# Ends every contestant.
dismiss() {
	local name
	for name in "${contestants[@]}"; do
		tell "$name" quit
	done
	for name in "${contestants[@]}"; do
		wait "${pid_of[$name]}" || say "$name failed: $(tail -n 5 "$(folder_of "$name")/log")"
	done
	contestants=()
}

clean_up() {
	local name
	for name in "${contestants[@]}"; do
		kill "${pid_of[$name]}" 2>/dev/null
	done
	rm -rf "$work"
}
trap clean_up EXIT

folder_of() { echo "$work/${1//[^A-Za-z0-9]/_}.${ranks_of[$1]}"; }

tell() {
	local rank folder
	folder=$(folder_of "$1")
	for ((rank = 0; rank < ranks_of[$1]; rank++)); do
		echo "$2" >"$folder/$rank"
	done
}

# enter NAME RANKS COMMAND...: "{}" among its arguments stands for its folder.
enter() {
	local name=$1 rank folder fd _
	ranks_of[$name]=$2
	shift 2
	folder=$(folder_of "$name")
	mkdir "$folder"
	for rank in $(seq 0 $((ranks_of[$name] - 1))) out; do
		mkfifo "$folder/$rank"
		# Held open both ways, so that neither side blocks in open() or reads an end.
		exec {fd}<>"$folder/$rank"
	done
	answers_of[$name]=$fd
	timeout 300 "${@/#\{\}/$folder}" </dev/null >"$folder/log" 2>&1 &
	pid_of[$name]=$!
	if read -r -t 20 -u "$fd" _; then
		contestants+=("$name")
	else
		kill "${pid_of[$name]}" 2>/dev/null
		say "skipped $name, which did not start: $(tail -n 5 "$folder/log")"
	fi
}

# compete ROUNDS CASE...: appends "CASE, NAME, nanoseconds" rows to the results.
compete() {
	local rounds=$1 round case name ns
	shift
	for ((round = 1; round <= rounds; round++)); do
		say "round $round of $rounds"
		for case; do
			for name in "${contestants[@]}"; do
				tell "$name" "$case"
				if ! read -r -t 30 -u "${answers_of[$name]}" ns || [[ $ns == -* ]]; then
					say "$name gave a wrong result, or none, in $case"
					exit 1
				fi
				printf '%s\t%s\t%s\n' "$case" "$name" "$ns" >>"$work/results"
			done
		done
	done
}

# Prints for each case: berth's median, the fastest peer, its median, and the ratio.
report() {
	[[ -z ${BENCH_RAW:-} ]] || cp "$work/results" "$BENCH_RAW"
	awk -F '\t' -f "$(dirname "${BASH_SOURCE[0]}")/medians.awk" "$work/results"
}
