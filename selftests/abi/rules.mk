# SPDX-License-Identifier: MIT
# The ABI's baseline.

BUILD_TESTS += selftests/abi/check.sh

.PHONY: abi-baseline

abi-baseline: tests
	@selftests/abi/record.sh $(O)
