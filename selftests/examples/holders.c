// SPDX-License-Identifier: MIT
/* Who holds which of the module's regions: build/examples/holders */
#include <ctype.h>
#include <stdio.h>

#include <berth.h>

/* Names and commands are other people's bytes. */
static void print_safely(const char *text, char end)
{
	for (; *text; text++)
		putchar(isprint((unsigned char)*text) ? *text : '?');
	putchar(end);
}

int main(void)
{
	struct berth_module_region_info region = { .size = sizeof(region) };
	struct berth_holder_info holder = { .size = sizeof(holder) };
	struct berth_module *module;

	if (berth_module_open(NULL, &module)) {
		fprintf(stderr, "%s\n", berth_last_error());
		return 1;
	}
	for (int i = 0; !berth_module_region(module, i, &region); i++) {
		for (int j = 0; !berth_module_holder(module, i, j, &holder); j++) {
			printf("%s ", region.kind);
			print_safely(region.name, ' ');
			printf("is held by ");
			print_safely(holder.command, '\n');
		}
	}
	berth_module_close(module);
	return 0;
}
