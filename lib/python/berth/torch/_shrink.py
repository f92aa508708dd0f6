# SPDX-License-Identifier: MIT
"""Corrects the process group that shrink_group() makes, which torch writes for gloo and NCCL."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d

from ._backend import Backend


class _ConnectedStore(c10d.PrefixStore):
    """A real clone connects again, which lasts until its timeout if rank 0 was the server."""

    def clone(self) -> c10d.Store:
        return self


@functools.cache
def correct_shrunk_groups() -> None:
    """torch registers the new back end for only one device, and as gloo or NCCL.

    DDP would then use it as an object of that class, and crash.
    """
    create = distributed_c10d._create_shrunk_process_group

    def create_for_berth(backend: Any, ranks: Any, metadata: Any, *rest: Any) -> c10d.ProcessGroup:
        if not isinstance(backend, Backend):
            return create(backend, ranks, metadata, *rest)
        store = _ConnectedStore("shrunk", metadata["store"])
        group = create(backend, ranks, metadata | {"store": store}, *rest)
        custom = c10d.ProcessGroup.BackendType.CUSTOM
        for device in "cpu", "cuda":
            group._register_backend(torch.device(device), custom, backend)
        group._set_default_backend(custom)
        return group

    distributed_c10d._create_shrunk_process_group = create_for_berth  # type: ignore[assignment]
