#!/bin/bash
# SPDX-License-Identifier: MIT
# Stands in a packed folder for the program of its name, and starts that. The host's C library
# is the one that its driver was built for, so the folder's is used only if the host's is too old.
if [[ -n ${BERTH_TEST_LOADER:-} ]]; then
	exec "$BERTH_TEST_LOADER" --library-path "${BERTH_TEST_LOADER%/*}:$LD_LIBRARY_PATH" "$0.elf" "$@"
fi
exec "$0.elf" "$@"
