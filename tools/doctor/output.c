// SPDX-License-Identifier: MIT
/* berth doctor: the reports as text and as JSON. */
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "doctor.h"

#define INDENT 9
#define LABEL_WIDTH 12

static const struct {
	const char *name, *label, *colour;
} verdicts[] = {
	[VERDICT_NOT_APPLICABLE] = { "not_applicable", "n/a", "2" },
	[VERDICT_OK] = { "ok", "ok", "32" },
	[VERDICT_NOTE] = { "note", "note", "36" },
	[VERDICT_UNKNOWN] = { "unknown", "unknown", "35" },
	[VERDICT_WARNING] = { "warning", "warning", "33" },
	[VERDICT_ERROR] = { "error", "error", "1;31" },
};

enum verdict worst_verdict(const struct report *const *reports, int count)
{
	enum verdict worst = VERDICT_OK;

	for (int i = 0; i < count; i++)
		if (reports[i]->verdict > worst)
			worst = reports[i]->verdict;
	return worst;
}

static void print_verdict(enum verdict verdict)
{
	const char *plain = getenv("NO_COLOR"), *terminal = getenv("TERM");

	if (isatty(STDOUT_FILENO) && !(plain && *plain) && !(terminal && !strcmp(terminal, "dumb")))
		printf("\033[%sm%-*s\033[0m", verdicts[verdict].colour, INDENT,
		       verdicts[verdict].label);
	else
		printf("%-*s", INDENT, verdicts[verdict].label);
}

/* Lines are wrapped only on a terminal, so that a log has whole messages to search. */
static void print_folded(const char *error_text)
{
	const int margin = INDENT + LABEL_WIDTH;
	struct winsize window;
	int column = margin;

	if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) || window.ws_col < 2 * margin) {
		puts(error_text);
		return;
	}
	item_for_each(word, error_text, ' ') {
		if (column > margin && column + 1 + word.length >= window.ws_col)
			column = printf("\n%*s", margin, "") - 1;
		column += printf("%s%.*s", column > margin ? " " : "", word.length, word.text);
	}
	putchar('\n');
}

static void print_field(const char *label, const char *value)
{
	if (!value)
		return;
	printf("%*s%-*s", INDENT, "", LABEL_WIDTH, label);
	print_folded(value);
}

static void print_report(const struct report *report)
{
	if (!report->count) {
		print_verdict(report->verdict);
		printf("%-*s", LABEL_WIDTH, report->id);
		print_folded(report->summary);
	}
	for (int i = 0; i < report->count; i++) {
		const struct finding *finding = &report->findings[i];

		print_verdict(finding->severity);
		printf("%s.%s\n", report->id, finding->id);
		print_field("cause:", finding->cause);
		print_field("cure:", finding->cure);
		print_field("Docker:", finding->docker);
		print_field("Kubernetes:", finding->kubernetes);
	}
}

void print_reports(const struct report *const *reports, int count)
{
	int totals[ARRAY_SIZE(verdicts)] = { 0 };
	bool any = false;

	for (int i = 0; i < count; i++) {
		print_report(reports[i]);
		for (int j = 0; j < reports[i]->count; j++)
			totals[reports[i]->findings[j].severity]++;
	}
	putchar('\n');
	for (int verdict = VERDICT_ERROR; verdict >= VERDICT_NOTE; verdict--) {
		if (totals[verdict])
			printf("%s%d %s%s", any ? ", " : "", totals[verdict],
			       verdicts[verdict].label, plural(totals[verdict]));
		any |= totals[verdict] > 0;
	}
	puts(any ? "" : "no problems found");
}

static json_t *report_to_json(const struct report *report)
{
	json_t *findings = json_array();

	for (int i = 0; i < report->count; i++) {
		const struct finding *finding = &report->findings[i];

		json_array_append_new(
			findings,
			json_pack("{so ss so ss ss ss? ss?}", "id",
				  json_sprintf("%s.%s", report->id, finding->id), "severity",
				  verdicts[finding->severity].name, "subjects",
				  json_split(finding->subjects ?: "", ' '), "cause", finding->cause,
				  "cure", finding->cure, "docker", finding->docker, "kubernetes",
				  finding->kubernetes));
	}
	return json_pack("{ss ss ss? so}", "id", report->id, "status",
			 verdicts[report->verdict].name, "summary",
			 report->count ? NULL : report->summary, "findings", findings);
}

json_t *reports_to_json(const struct report *const *reports, int count)
{
	json_t *checks = json_array();

	for (int i = 0; i < count; i++)
		json_array_append_new(checks, report_to_json(reports[i]));
	return json_pack("{ss ss so}", "version", berth_version(), "status",
			 verdicts[worst_verdict(reports, count)].name, "checks", checks);
}
