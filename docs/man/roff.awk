# SPDX-License-Identifier: MIT
# Writing man(7), for the two programs beside this one. The caller sets version and date.

function begin_page(title, section, names, summary) {
	printf ".TH %s %s %s \"berth %s\" \"berth Manual\"\n", toupper(title), section, date, version
	print ".nh\n.ad l\n.SH NAME"
	if (summary ~ /^[A-Z][a-z ]/)
		summary = tolower(substr(summary, 1, 1)) substr(summary, 2)
	fill(literal(names) " \\- " escape(summary))
}

function escape(text) {
	gsub(/\\/, "\\e", text)
	return text
}

# For what a reader may copy.
function literal(text) {
	text = escape(text)
	gsub(/-/, "\\-", text)
	gsub(/'/, "\\(aq", text)
	gsub(/~/, "\\(ti", text)
	gsub(/\^/, "\\(ha", text)
	return text
}

function bold(text) { return "\\fB" literal(text) "\\fR" }
function italic(text) { return "\\fI" literal(text) "\\fR" }
function reference(page, section) { return bold(page) "(" section ")" }

function trim(text) {
	gsub(/^[ \t]+|[ \t]+$/, "", text)
	return text
}

function put(line) { print (line ~ /^[.']/ ? "\\&" : "") line }

# Splits text into lines[] of at most width characters, and returns their number.
function wrap(text, width, lines,    words, count, i, n) {
	count = split(text, words, " ")
	for (i = 1; i <= count; i++) {
		if (n && length(lines[n] " " words[i]) <= width)
			lines[n] = lines[n] " " words[i]
		else
			lines[++n] = words[i]
	}
	return n
}

function fill(text,    lines, count, i) {
	count = wrap(text, 76, lines)
	for (i = 1; i <= count; i++)
		put(lines[i])
}

# Sets what matches the pattern as the program's style() says.
function mark(text, pattern,    done, word) {
	while (match(text, pattern)) {
		word = substr(text, RSTART, RLENGTH)
		done = done escape(substr(text, 1, RSTART - 1))
		text = substr(text, RSTART + RLENGTH)
		done = done style(word)
	}
	return done escape(text)
}

function heading(title) {
	print ".SH " title
	at_heading = 1
}

# A heading begins one by itself.
function paragraph() {
	if (!at_heading)
		print ".PP"
	at_heading = 0
}

function tagged(indent, tag) {
	print ".TP " indent
	put(tag)
	at_heading = 0
}
