# SPDX-License-Identifier: MIT
# A line for each key of a report: $name, and the way to the key.
paths | select(last | strings) | $name + " " + (map(if numbers // false then "[]" else "." + . end) | add)
