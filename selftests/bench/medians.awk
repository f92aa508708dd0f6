# SPDX-License-Identifier: MIT
# Turns rows of "case, contestant, nanoseconds" into one row a case.

function median(key,    n, i, j, value, sorted) {
	n = count[key]
	for (i = 1; i <= n; i++) {
		value = times[key, i]
		for (j = i; j > 1 && sorted[j - 1] > value; j--)
			sorted[j] = sorted[j - 1]
		sorted[j] = value
	}
	return (sorted[int((n + 1) / 2)] + sorted[int(n / 2) + 1]) / 2
}

!($1 in known) { known[$1]; cases[++case_count] = $1 }
{ names[$2]; times[$1, $2, ++count[$1, $2]] = $3 + 0 }

END {
	for (c = 1; c <= case_count; c++) {
		fastest = ""
		for (name in names) {
			if (name == "berth" || !((cases[c], name) in count))
				continue
			ns = median(cases[c] SUBSEP name)
			if (fastest == "" || ns < best) {
				fastest = name
				best = ns
			}
		}
		if (fastest == "" || !((cases[c], "berth") in count)) {
			print cases[c] " needs berth and a peer; run make deps-test" >"/dev/stderr"
			exit 1
		}
		ns = median(cases[c] SUBSEP "berth")
		printf "%s\t%.0f\t%s\t%.0f\t%.3f\n", cases[c], ns, fastest, best, ns / best
	}
}
