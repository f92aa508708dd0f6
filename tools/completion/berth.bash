# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# Completes berth from what its --help says, so that it suits whichever version is installed.

_berth_offer() { mapfile -t -O ${#COMPREPLY[@]} COMPREPLY < <(compgen -W "$1" -- "$cur"); }

# The line of $help that describes an option, from after the option's name, if it takes a value.
_berth_value() {
	[[ $1 =~ ^-[a-z-]+$ && $1 != -- ]] &&
		sed -nE "s/^  ($1, --[a-z-]+|(-., |    )$1) ([A-Z])/\3/p; s/^(usage:|      ) .* $1 ([A-Z]+).*/\2/p" <<<"$help" |
		tail -1 | grep .
}

_berth() {
	local cur prev words cword split help value verbs i
	_init_completion -s -n : || return
	local berth=${words[0]/#\~/$HOME}

	if ((cword == 1)); then
		_berth_offer "$("$berth" --help 2>/dev/null | sed -nE 's/^  ([a-z]+) .*/\1/p') --help --version"
		return
	fi
	help=$("$berth" "${words[1]}" --help 2>/dev/null) || return

	if [[ ${words[1]} == run ]]; then
		for ((i = 2; i < cword; i++)); do
			[[ ${words[i]} == -* && ${words[i]} != -- ]] || break
			! _berth_value "${words[i]}" >/dev/null || ((i++))
		done
		if ((i < cword)) || [[ $i == "$cword" && $cur != -* && $split == false ]]; then
			[[ $i == "$cword" || ${words[i]} != -- ]] || ((i++))
			# _command_offset counts words as readline splits them, at = and : too.
			value=$(printf %s "${words[@]:0:i}")
			for ((i = 0; ${#value}; i++)); do
				value=${value:${#COMP_WORDS[i]}}
			done
			_command_offset $i
			return
		fi
	fi

	if value=$(_berth_value "$prev"); then
		case $value in
		XML*) _filedir xml ;;
		FILE*) _filedir ;;
		DIR*) _filedir -d ;;
		*"  "*,*" or "*" ("*) _berth_offer "$(sed -E 's/^[A-Z]+ +| \(.*|,| or//g' <<<"$value")" ;;
		esac
	elif [[ $cur == -* ]]; then
		_berth_offer "$(grep -E '^(usage:| )' <<<"$help" | grep -oE -- '--[a-z][a-z-]*') --help"
	elif [[ $split == false ]]; then
		verbs=$(sed -nE "s/^(usage:|      ) berth ${words[1]} ([a-z][a-z0-9|]*).*/\2/p" <<<"$help" | tr '|' '\n')
		for ((i = 2; i < cword; i++)); do
			if grep -qxF -- "${words[i]}" <<<"$verbs"; then
				[[ $help != *"berth ${words[1]} ${words[i]} FILE"* ]] || _filedir
				return
			fi
		done
		_berth_offer "$verbs $(grep -xE ' ( [a-z0-9]+)+' <<<"$help")"
	fi
}

complete -F _berth berth
