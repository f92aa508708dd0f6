# SPDX-License-Identifier: MIT
"""Sends the C library's log to the logger "berth.library"."""

import atexit
import logging
import os

from . import _core

_logger = logging.getLogger("berth.library")


def _receive(level: int, message: bytes) -> None:
    severity = logging.WARNING if level == _core.LOG_WARNING else logging.INFO
    _logger.log(severity, "%s", os.fsdecode(message))


def start() -> None:
    # Fallbacks such as unpinned memory are common, so they are not printed by default.
    _logger.addHandler(logging.NullHandler())
    _core.log_set(_receive)
    # The library's threads may outlive the interpreter.
    atexit.register(_core.log_set, None)
