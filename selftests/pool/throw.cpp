// SPDX-License-Identifier: MIT
#include "throw.h"

void throw_number(int number)
{
	throw int{ number };
}

int catch_number(void (*fn)(void))
{
	try {
		fn();
	} catch (int number) {
		return number;
	}
	return 0;
}
