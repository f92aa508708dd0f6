# SPDX-License-Identifier: MIT
# Turns what --help prints into a page. The caller sets command, which is empty for berth(1),
# and summary. "make install" fills in the folder of the manual.

function style(word) {
	if (word ~ /^[ (]-/)
		return substr(word, 1, 1) bold(substr(word, 2))
	return bold(word)
}

function prose(text) { fill(mark(" " text, "[ (]--[a-z][a-z-]*|(BERTH|NCCL)_[A-Z0-9_]+")) }

# Words to type are bold, and those to replace italic.
function syntax(text,    done, word) {
	while (match(text, /[A-Z][A-Z_]*|[a-z-][a-z0-9-]*/)) {
		word = substr(text, RSTART, RLENGTH)
		done = done substr(text, 1, RSTART - 1)
		text = substr(text, RSTART + RLENGTH)
		done = done (word ~ /^[A-Z]/ ? italic(word) : bold(word))
	}
	return done text
}

# Splits "TERM  TEXT" at its gap.
function split_entry(line) {
	line = trim(line)
	term = match(line, /   */) ? substr(line, 1, RSTART - 1) : line
	text = trim(substr(line, length(term) + 1))
}

function enter(title) {
	if (title != current)
		heading(current = title)
}

function flush() {
	if (pending != "")
		prose(pending)
	pending = ""
}

NR == 1 {
	page = command == "" ? "berth" : "berth-" command
	begin_page(page, 1, page, summary)
	heading("SYNOPSIS")
	in_usage = 1
}

in_usage && NF {
	sub(/^usage:/, "")
	split_entry($0)
	if (NR > 1 && $1 == "berth")
		print ".br"
	fill(syntax(term))
	if (text != "") {
		form[++forms] = term
		meaning[forms] = text
	}
	next
}

in_usage {
	in_usage = 0
	enter(command == "" ? "COMMANDS" : "DESCRIPTION")
	for (i = 1; i <= forms; i++) {
		tagged(7, syntax(form[i]))
		prose(meaning[i])
	}
}

!NF {
	flush()
	next
}

command == "" && /^  [a-z]/ {
	tagged(18, reference("berth-" $1, 1))
	$1 = ""
	prose($0)
	next
}

/^  (-[a-zA-Z], |    )--/ {
	flush()
	enter("OPTIONS")
	split_entry($0)
	print bare ? ".TQ" : ".TP"
	put(syntax(term))
	at_heading = 0
	pending = text
	bare = text == ""
	next
}

/^[a-z-]+   *[a-z]/ {
	flush()
	split_entry($0)
	tagged(7, bold(term))
	pending = text
	next
}

{
	if (pending == "" && !bare)
		paragraph()
	pending = pending " " $0
	bare = 0
}

END {
	flush()
	heading("EXIT STATUS")
	prose("0 when done, 1 on failure, and 2 for bad usage or input" \
	      (command == "run" ? "; once the ranks have started, theirs." : "."))
	heading("SEE ALSO")
	print command == "" ? reference("berth", 3) ", " reference("berth", 4) : reference("berth", 1)
	print ".PP\nThe manual is in\n" italic("@DOCDIR@") ":"
	fill(italic("operations/tool.md") " has the output and more on each command, and " \
	     italic("operations/settings.md") " the environment variables.")
}
