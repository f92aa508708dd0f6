#compdef berth
# SPDX-License-Identifier: MIT
# Completes berth from what its --help says, so that it suits whichever version is installed.

local berth=${~words[1]} help line name action
local -a choices specs

if ((CURRENT == 2)); then
	choices=(${(f)"$($berth --help 2>/dev/null | sed -nE 's/^  ([a-z]+) +/\1:/p')"})
	_describe command choices
	return
fi
shift words
((CURRENT--))
help=$($berth $words[1] --help 2>/dev/null) || return

# The lines that describe options, and then the options that are only mentioned.
for line in ${(M)${(f)help}:#  (-?, |    )--*} ${(f)"$(grep -E '^(usage:| )' <<<$help | grep -oE -- '--[a-z][a-z-]*( [A-Z]+)?')"}; do
	[[ $line =~ '^ *((-.), )?(--[a-z-]+)( ([A-Z][^ ]*))?[^ ]* *(.*)' ]] || continue
	case $match[5] in
	XML | FILE) action=_files ;;
	DIR) action='_files -/' ;;
	*) action=' ' ;;
	esac
	for name in $match[2] $match[3]; do
		((choices[(Ie)$name])) && continue
		choices+=($name)
		specs+=("*${name}${match[6]:+[${match[6]//[][]}]}${match[5]:+:${match[5]//[^A-Z]*}:$action}")
	done
done

choices=($(sed -nE "s/^(usage:|      ) berth $words[1] ([a-z][a-z0-9|]*).*/\2/p" <<<$help | tr '|' ' '))
(($#choices)) && specs+=("1:action:($choices)")
choices=($(grep -xE ' ( [a-z0-9]+)+' <<<$help))
(($#choices)) && specs+=("*:name:($choices)")
[[ $help == *FILE...* ]] && specs+=('*:file:_files')
[[ $words[1] == run ]] && specs+=('(-)*::command:_normal')
_arguments -S --help $specs
