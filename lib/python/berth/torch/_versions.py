# SPDX-License-Identifier: MIT
"""Which releases of torch the back end supports, and which of them need _adapter.py."""

from typing import TYPE_CHECKING

import torch

__all__ = ["NEEDS_ADAPTER", "BackendBase", "check_version"]

NEEDS_ADAPTER = torch.__version__ < "2.14.1"

if TYPE_CHECKING or not NEEDS_ADAPTER:
    from torch._C._distributed_c10d import Backend as BackendBase
else:

    class BackendBase:
        """It takes the place of torch's Backend, which these releases cannot subclass in Python."""

        def __init__(self, rank: int, size: int) -> None:
            pass


def check_version() -> None:
    """Vendors' containers have builds with versions such as 2.11.0a0, which count as 2.11."""
    if torch.__version__ < "2.11.0.dev0":
        raise RuntimeError(
            f"the berth back end needs torch 2.11 or later, but this is torch {torch.__version__}"
        )
