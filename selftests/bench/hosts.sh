#!/bin/bash
# SPDX-License-Identifier: MIT
# Joining and faults on four test hosts. It needs root, for their namespaces.
exec unshare --net --mount "$(dirname "$0")/../net/network.sh" 4 "$1/bench/hosts"
