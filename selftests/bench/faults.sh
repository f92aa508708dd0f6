#!/bin/bash
# SPDX-License-Identifier: MIT
# usage: faults.sh BUILD
exec "$1/bench/faults"
