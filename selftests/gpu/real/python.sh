#!/bin/bash
# SPDX-License-Identifier: MIT
# Stands in a packed folder for the host's Python, and starts that with the programs' C library.
# Python may need newer releases of Expat and SQLite than the folder's, so it keeps its own.
export LD_PRELOAD="${LD_PRELOAD:-} ${BERTH_TEST_PYTHON_LIBRARIES:-}"
if [[ -n ${BERTH_TEST_LOADER:-} ]]; then
	exec "$BERTH_TEST_LOADER" --library-path "${BERTH_TEST_LOADER%/*}:$LD_LIBRARY_PATH" "$BERTH_TEST_PYTHON" "$@"
fi
exec "$BERTH_TEST_PYTHON" "$@"
