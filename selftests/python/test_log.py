# SPDX-License-Identifier: MIT
"""The library's log."""

import os
import subprocess
import sys

from processes import PATIENCE

# The refusal is logged by the thread that serves the region's name.
PROGRAM = """
import logging, sys, time
import berth

if sys.argv[2] == "configured":
    logging.basicConfig(format="%(name)s %(levelname)s %(message)s")
refused = []
logging.getLogger("berth.library").addFilter(
    lambda record: "another key" in record.getMessage() and refused.append(1) or True
)
with berth.Region.create(sys.argv[1], 4096, key="the first of two keys") as region:
    region.publish()
    try:
        berth.Region.attach(sys.argv[1], key="the second of two keys")
    except PermissionError:
        while not refused:
            time.sleep(0.01)
"""


def errors_of(how):
    name = f"log-%s-é-{os.getpid()}"
    command = [sys.executable, "-c", PROGRAM, name, how]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=True)
    return name, result.stderr


def test_a_warning_from_a_thread_of_the_library_reaches_logging():
    name, errors = errors_of("configured")
    line = next(line for line in errors.splitlines() if "another key" in line)
    assert line.startswith("berth.library WARNING ")
    assert name in line


def test_nothing_is_printed_unless_logging_is_set_up():
    assert errors_of("plain")[1] == ""
