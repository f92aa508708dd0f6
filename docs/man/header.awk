# SPDX-License-Identifier: MIT
# Turns a public header into its page. The caller sets page, section and include.
# The header is read twice: the first time for its calls, which head the page.

function style(word) {
	if (word ~ /^@/)
		return italic(substr(word, 2))
	if (word ~ /^</)
		return reference("berth-" substr(word, 8, length(word) - 10), 3)
	return sub(/\(\)$/, "", word) ? bold(word) "()" : bold(word)
}

function prose(text) {
	fill(mark(text, "@[a-z0-9_]+|<berth/[a-z]+\\.h>|[a-z][a-z0-9_]*\\(\\)|BERTH_[A-Z0-9_]+|-E[A-Z2]+"))
}

function uncomment(line) {
	sub(/[ \t]*\*\/$/, "", line)
	sub(/^[ \t]*\/?\* ?/, "", line)
	return line
}

# Reads the comment that begins on this line into lines[], and returns their number.
function read_comment(lines,    count) {
	for (;; getline) {
		if (uncomment($0) != "" || $0 ~ /^[ \t]*\*$/)
			lines[++count] = uncomment($0)
		if (/\*\/$/)
			return count
	}
}

function read_statement(    text) {
	for (text = $0; text !~ /;/ && getline > 0;)
		text = text (text ~ /\($/ ? "" : " ") trim($0)
	sub(/^BERTH_API /, "", text)
	gsub(/\* /, "*", text)
	return text
}

# A comment has paragraphs, entries whose label two spaces follow, and displays behind a tab.
function put_comment(indented,    i, line, text) {
	for (i = 1; i <= comments; i++) {
		line = comment[i]
		if (line == "")
			continue
		if (match(line, /^\t[A-Z0-9]+  +/)) {
			tagged(12, bold(trim(substr(line, 1, RLENGTH))))
			prose(substr(line, RLENGTH + 1))
			continue
		}
		if (line ~ /^\t/) {
			print ".IP\n.EX"
			for (; i <= comments && comment[i] ~ /^\t/; i++)
				put(literal(substr(comment[i], 2)))
			print ".EE\n.nh"
			continue
		}
		if (match(line, /^[^ ]+  +/) || (comment[i + 1] ~ /^ / && match(line, /^[^ ]+ /))) {
			tagged(10, bold(trim(substr(line, 1, RLENGTH))))
			line = substr(line, RLENGTH + 1)
		} else if (!indented || i > 1) {
			paragraph()
		}
		for (text = line; i < comments && comment[i + 1] != "" && comment[i + 1] !~ /^([^ ]+  |\t)/;) {
			if (comment[i] ~ /^ |^[^ ]+  / && comment[i + 1] !~ /^ /)
				break
			text = text " " comment[++i]
		}
		prose(text == "@flags" ? "In @flags:" : text)
	}
	comments = 0
}

function put_explanation() {
	if (comments) {
		print ".RS 4"
		put_comment(1)
		print ".RE"
	}
}

function put_prototype(text,    start, line, width, parameters, count, i, name) {
	start = text ~ /^typedef/ ? index(text, ")(") + 1 : index(text, "(")
	line = bold(substr(text, 1, start))
	width = start
	count = split(substr(text, start + 1, length(text) - start - 2), parameters, ", ")
	for (i = 1; i <= count; i++) {
		if (width + length(parameters[i]) > 68) {
			put(line)
			line = "        "
			width = 8
		} else if (i > 1) {
			line = line " "
		}
		name = match(parameters[i], /[ *][a-z0-9_]+$/) ? RSTART : length(parameters[i])
		line = line bold(substr(parameters[i], 1, name)) italic(substr(parameters[i], name + 1))
		line = line bold(i < count ? "," : ");")
		width += length(parameters[i]) + 2
	}
	put(line)
}

# Within a type, a comment is folded to fit a terminal, beside its code or above it.
function put_remark(code, text,    column, lines, count, i, lead) {
	gsub(/@/, "", text)
	column = code ~ /[^ ]/ ? 32 : length(code)
	if (length(code) > column - 1 && code ~ /[^ ]/) {
		if (length(code text) < 64) {
			column = length(code) + 1
		} else {
			put(literal(code))
			code = ""
		}
	}
	count = wrap(text, 64 - column, lines)
	for (i = 1; i <= count; i++) {
		lead = sprintf("%-" column "s", i == 1 ? code : "") (i == 1 ? "/* " : "   ")
		put(literal(lead lines[i] (i == count ? " */" : "")))
	}
}

# It breaks only after commas.
function put_code(indent, text,    lines, count, i) {
	gsub(/ /, "@", text)
	gsub(/,@/, ", ", text)
	count = wrap(text, 60, lines)
	for (i = 1; i <= count; i++) {
		gsub(/@/, " ", lines[i])
		put(literal(indent (i > 1 ? "    " : "") lines[i]))
	}
}

function put_type(    code, lines, count, text, i) {
	print ".EX"
	do {
		code = $0
		gsub(/\t/, "    ", code)
		if (/^\t+\/\*/) {
			count = read_comment(lines)
			for (i = 1; i <= count; i++)
				text = (i > 1 ? text " " : "") lines[i]
			put_remark(substr(code, 1, index(code, "/") - 1), text)
		} else if (i = index(code, " /* ")) {
			put_remark(substr(code, 1, i - 1), uncomment(substr(code, i)))
		} else if (/\(\*/) {
			put_code(substr(code, 1, match(code, /[^ ]/) - 1), trim(read_statement()))
		} else {
			put(literal(code))
		}
	} while ($0 !~ /^}/ && getline > 0)
	print ".EE\n.nh"
	put_explanation()
}

# The declarations under one comment are kept until it is known how many there are.
function put_group(    i, text, name, remarks) {
	for (i = 1; i <= members; i++)
		remarks += member[i] ~ /\/\*/
	if (members && !remarks) {
		paragraph()
		print ".nf"
		for (i = 1; i <= members; i++) {
			if (member[i] ~ /^#|^struct [a-z_]+;/)
				put(bold(member[i]))
			else
				put_prototype(member[i])
		}
		print ".fi"
		put_explanation()
	} else {
		put_comment()
		for (i = 1; i <= members; i++) {
			text = member[i]
			if (!match(text, / \/\* /)) {
				paragraph()
				put(bold(text))
				continue
			}
			name = substr(text, 1, RSTART - 1)
			tagged(4, bold(name))
			prose(uncomment(substr(text, length(name) + 1)))
		}
	}
	members = 0
}

function put_top(    i, summary, names) {
	for (i = 1; i <= comments && summary !~ /\.( |$)/; i++)
		summary = summary " " comment[i]
	sub(/\.( .*)?$/, "", summary)
	names = page
	for (i = 1; i <= calls; i++) {
		match(call[i], /berth_[a-z0-9_]+\(/)
		names = names ", " substr(call[i], RSTART, RLENGTH - 1)
	}
	begin_page(page, section, names, trim(summary))
	if (section == 3)
		print ".SH LIBRARY\nlibberth (" italic("pkg-config --cflags --libs berth") ")"
	print ".SH SYNOPSIS\n.nf\n" bold("#include <" include ">") (calls ? "\n.PP" : "")
	for (i = 1; i <= calls; i++)
		put_prototype(call[i])
	print ".fi"
	heading("DESCRIPTION")
	put_comment()
}

NR == FNR {
	if (/^BERTH_API/)
		call[++calls] = read_statement()
	next
}

/SPDX-License-Identifier/ { next }
/^#include <berth\// { related = related reference("berth-" substr($2, 8, length($2) - 10), 3) ", " }
/^#define [A-Z_]+_H$|^#define BERTH_API|^#(if|endif|include)|^extern "C"|^}$/ { next }

/^\/\*/ {
	put_group()
	comments = read_comment(comment)
	if (!begun++)
		put_top()
	next
}

/^$/ {
	put_group()
	next
}

!declared++ {
	print ".SS Declarations"
	at_heading = 1
}

/\{$/ {
	if (members)
		put_group()
	paragraph()
	put_type()
	next
}

{ member[++members] = /^#/ ? $0 : read_statement() }

END {
	put_group()
	heading("SEE ALSO")
	if (section == 3 && page != "berth-core" && related !~ /-core/)
		related = reference("berth-core", 3) ", " related
	fill(reference("berth", 1) ", " related reference("berth", page == "berth" && section == 3 ? 4 : 3))
}
