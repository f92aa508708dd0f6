// SPDX-License-Identifier: MIT
/* The one call of CUDA's runtime that berth makes, if the program has loaded it. */
int cudaRuntimeGetVersion(int *version);

int cudaRuntimeGetVersion(int *version)
{
	*version = 12040;
	return 0;
}
