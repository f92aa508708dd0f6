#!/bin/bash
# SPDX-License-Identifier: MIT
# Stands in a packed folder for the host's Python, and starts that with the programs' C library.
if [[ -n ${BERTH_TEST_LOADER:-} ]]; then
	exec "$BERTH_TEST_LOADER" --library-path "${BERTH_TEST_LOADER%/*}:$LD_LIBRARY_PATH" "$BERTH_TEST_PYTHON" "$@"
fi
exec "$BERTH_TEST_PYTHON" "$@"
