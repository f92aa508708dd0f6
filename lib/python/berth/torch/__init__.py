# SPDX-License-Identifier: MIT
"""The back end of torch.distributed.

torch finds it by an entry point, so `init_process_group("berth")` needs no import of this module.
"""

import math

import torch
import torch.distributed as dist

from .._comm import Communicator
from .._memory import Shape, as_shape
from . import _versions

__all__ = ["communicator", "register", "zeros"]


def register() -> None:
    """Make the name "berth" known to torch.distributed.

    torch calls this itself if the package is installed. Raises RuntimeError if torch is older than
    2.11.
    """
    _versions.check_version()
    from ._holder import forward_missing_methods

    if _versions.NEEDS_ADAPTER:
        from ._adapter import create_adapter as create
    else:
        from ._backend import create_backend as create  # type: ignore[assignment]
        from ._shrink import correct_shrunk_groups

        correct_shrunk_groups()

    forward_missing_methods()
    dist.Backend.register_backend("berth", create, extended_api=True, devices=["cpu", "cuda"])


def communicator(group: dist.ProcessGroup | None = None) -> Communicator:
    """Return the communicator of a process group, or of the default one. The group owns it.

    Raises ValueError if the group has another back end, or this rank is not in it.
    """
    from ._group import group_of

    return group_of(group).comm


def zeros(
    shape: Shape,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """Return a tensor of zeros in window memory, whose collectives on the group skip staging.

    On a GPU they can instead be captured in a graph, and the group keeps the tensor alive.

    It is a collective. Making a window takes far longer than an all-reduce, so keep the tensor.
    Raises ValueError as communicator() does, and DistBackendError if the collective fails.
    """
    from ._group import group_of

    found = group_of(group)
    dtype = dtype or torch.get_default_dtype()
    sizes = as_shape(shape)
    kind = torch.device(device).type
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"a window tensor is on the CPU or on a GPU, not on {device}")
    found.check()
    try:
        if kind == "cuda":
            tensor = torch.zeros(sizes, dtype=dtype, device=device)
            return found.on_gpu(tensor.get_device()).add_window(tensor)
        nbytes = math.prod(sizes) * dtype.itemsize
        return found.comm.window(nbytes, signals=1, timeout=found.timeout).tensor(dtype, sizes)
    except (OSError, ValueError) as error:
        raise found.explain(error, found.timeout) from None
