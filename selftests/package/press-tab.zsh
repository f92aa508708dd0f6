# SPDX-License-Identifier: MIT
# Types each line and Tab at a shell on a terminal, and writes what it offers to FOLDER/offered.N.
# usage: zsh -f press-tab.zsh COMPLETIONS FOLDER bash|zsh LINE...
zmodload zsh/zpty || exit
export COMPLETIONS=$1 FOLDER=$2 HOME=$2 TERM=dumb

cat >$FOLDER/bash.rc <<'END'
source /usr/share/bash-completion/bash_completion
source "$COMPLETIONS/berth.bash"
record() {
	"$tested" "$@"
	printf '%s\n' "${COMPREPLY[@]}" >"$FOLDER/offered"
}
tested=$(complete -p berth | cut -d ' ' -f 3)
complete -F record berth
END

cat >$FOLDER/zsh.rc <<'END'
ln -sf $COMPLETIONS/berth.zsh $FOLDER/_berth
fpath=($FOLDER $fpath)
autoload compinit && compinit -u -D
bindkey -e
unsetopt autolist
compadd() {
	local -a found
	if [[ ${@[1,(i)(-|--)]} != *-[OAD]\ * ]]; then
		builtin compadd -O found "$@"
		print -rl -- $found >>$FOLDER/offered
	fi
	builtin compadd "$@"
}
END

# Once the shell has run this, it has dealt with all that was typed before.
finish() {
	zpty -w shell "$1; echo do''ne"
	zpty -r shell output '*done*' || exit
}

zpty shell $3 ${${3/bash/--norc}/zsh/-f} -i
finish "source $FOLDER/$3.rc"
for line in "${@:4}"; do
	: >$FOLDER/offered
	zpty -wn shell "$line"$'\t\C-a\C-k'
	finish :
	mv $FOLDER/offered $FOLDER/offered.$((++number))
done
zpty -d shell
