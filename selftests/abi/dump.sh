#!/bin/bash
# SPDX-License-Identifier: MIT
# Prints a library's calls and their types, as abidiff reads them. usage: dump.sh LIBRARY
exec abidw --no-corpus-path --no-comp-dir-path --no-show-locs --no-architecture --no-elf-needed \
	--drop-undefined-syms --exported-interfaces-only --type-id-style hash \
	--suppressions "$(dirname "$0")/private.suppr" "$1"
