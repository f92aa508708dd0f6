# SPDX-License-Identifier: MIT
# The ABI's baseline.

BUILD_TESTS += selftests/abi/check.sh

.PHONY: abi-baseline

abi-baseline: all $(O)/hosts/made
	@selftests/abi/record.sh $(O)
