# SPDX-License-Identifier: MIT
"""Makes the back end's name known to a torch that does not look for back ends itself.

Every `import torch` runs this module, through the entry point group `torch.backends`. It is outside
the package so that a program which does not use berth does not load it.
"""

from typing import Any


def _create(*arguments: Any) -> Any:
    import torch.distributed as dist

    import berth.torch

    berth.torch.register()
    return dist.Backend._plugins["BERTH"].creator_fn(*arguments)


def register_name() -> None:
    import torch
    import torch.distributed as dist

    if dist.is_available() and torch.__version__ < "2.14.1":
        dist.Backend.register_backend("berth", _create, extended_api=True, devices=["cpu", "cuda"])
