# SPDX-License-Identifier: MIT
"""Reads from torch's own frames what releases before 2.14 do not pass to a back end in Python."""

import inspect
from typing import Any


def locals_of(function: str) -> dict[str, Any] | None:
    """Return the variables of a function of torch.distributed that has led to this call."""
    frame = inspect.currentframe()
    while frame is not None:
        is_torchs = frame.f_globals.get("__name__") == "torch.distributed.distributed_c10d"
        if is_torchs and frame.f_code.co_name == function:
            return frame.f_locals
        frame = frame.f_back
    return None
