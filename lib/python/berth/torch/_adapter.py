# SPDX-License-Identifier: MIT
"""A ProcessGroup that passes its calls to a Backend, for torch 2.11 to 2.13.

In those releases a back end in Python must be a whole process group. torch then uses it in place of
its own, and calls its methods directly rather than through the dispatcher.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from ._backend import NAME, Backend, create_backend
from ._callers import locals_of
from ._group import Group


def _unwrap(argument: Any) -> Any:
    """Wait for the results of functional collectives, as the dispatcher would."""
    if isinstance(argument, list | tuple):
        return [_unwrap(each) for each in argument]
    if type(argument) is AsyncCollectiveTensor:
        return argument.trigger_wait()  # type: ignore[no-untyped-call]
    return argument


def _collective(
    name: str, count: int, options: type, *, short_forms: str | None = None
) -> Callable[..., Any]:
    """Return a method that takes count arguments, and then options that may be left out.

    Short forms, such as group.broadcast(tensor, root), go to torch's method of the name in
    short_forms. That converts the arguments, and calls this method again.
    """

    def method(self: Adapter, *arguments: Any, **keywords: Any) -> Any:
        if "opts" in keywords:
            arguments = *arguments, keywords.pop("opts")
        if len(arguments) == count + 1 and isinstance(arguments[-1], options) and not keywords:
            return getattr(self._backend, name)(*map(_unwrap, arguments[:-1]), arguments[-1])
        if short_forms is not None:
            return getattr(dist.ProcessGroup, short_forms)(self, *arguments, **keywords)
        if len(arguments) == count and not keywords:
            return method(self, *arguments, options())
        raise TypeError(f"{name}() takes {count} positional arguments, and then {options.__name__}")

    return method


def _forward(name: str) -> Callable[..., Any]:
    def method(self: Adapter, *arguments: Any) -> Any:
        return getattr(self._backend, name)(*map(_unwrap, arguments))

    return method


class Adapter(dist.ProcessGroup):
    """It also answers for its back end, which torch's Python code gets from _get_backend()."""

    supports_coalescing = False
    # torch would put the new back end into a process group of its own, which takes only C++ ones.
    supports_shrinking = False
    supports_splitting = False

    def __init__(self, backend: Backend, opts: c10d._DistributedBackendOptions) -> None:
        super().__init__(opts.group_rank, opts.group_size)
        self._backend = backend
        self._store = opts.store
        self._name = self._description = ""

    allreduce = _collective("allreduce", 1, c10d.AllreduceOptions, short_forms="allreduce")
    allreduce_coalesced = _collective("allreduce_coalesced", 1, c10d.AllreduceCoalescedOptions)
    reduce = _collective("reduce", 1, c10d.ReduceOptions)
    broadcast = _collective("broadcast", 1, c10d.BroadcastOptions, short_forms="broadcast")
    allgather = _collective("allgather", 2, c10d.AllgatherOptions, short_forms="allgather")
    allgather_coalesced = _collective("allgather_coalesced", 2, c10d.AllgatherOptions)
    all_gather_single = _collective("all_gather_single", 2, c10d.AllgatherOptions)
    all_gather_single_coalesced = _collective(
        "all_gather_single_coalesced", 2, c10d.AllgatherOptions
    )
    gather = _collective("gather", 2, c10d.GatherOptions)
    scatter = _collective("scatter", 2, c10d.ScatterOptions)
    reduce_scatter = _collective(
        "reduce_scatter", 2, c10d.ReduceScatterOptions, short_forms="reduce_scatter"
    )
    reduce_scatter_single = _collective("reduce_scatter_single", 2, c10d.ReduceScatterOptions)
    reduce_scatter_single_coalesced = _collective(
        "reduce_scatter_single_coalesced", 2, c10d.ReduceScatterOptions
    )
    all_to_all_single = _collective(
        "all_to_all_single", 4, c10d.AllToAllOptions, short_forms="alltoall_base"
    )
    alltoall = _collective("alltoall", 2, c10d.AllToAllOptions)
    barrier = _collective("barrier", 0, c10d.BarrierOptions, short_forms="barrier")

    # These are the names in torch 2.11 and 2.12.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    send = _forward("send")
    recv = _forward("recv")
    recv_anysource = _forward("recv_anysource")

    abort = _forward("abort")
    shutdown = _forward("shutdown")
    get_error = _forward("get_error")
    set_timeout = _forward("set_timeout")
    _get_sequence_number_for_group = _forward("_get_sequence_number_for_group")
    _wait_for_pending_works = _forward("_wait_for_pending_works")

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        opts = c10d.BarrierOptions()
        if timeout is not None:
            opts.timeout = timeout
        self._backend.monitored_barrier(opts, wait_all_ranks)

    def _start_coalescing(self, device: torch.device) -> None:
        self._backend.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        return self._backend.end_coalescing()

    @property
    def berth_group(self) -> Group | None:
        return self._backend.berth_group

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in dist.Backend.backend_capability[NAME]]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def get_group_store(self) -> c10d.Store:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    # torch keeps a group's name and description in its C++ back ends, and this group has none.

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def _refuse_mixed_backends(config: dist.distributed_c10d.BackendConfig) -> None:
    """torch would drop the other back ends without a word, and give berth their tensors too."""
    if set(config.get_device_backend_map().values()) != {NAME}:
        raise ValueError(
            f'"{config}" needs torch 2.14.1 or later, but this is torch '
            f'{torch.__version__}; give berth a group of its own with backend="berth"'
        )


def create_adapter(opts: c10d._DistributedBackendOptions, backend_options: object) -> Adapter:
    caller = locals_of("_new_process_group_helper")
    if caller is not None:
        _refuse_mixed_backends(caller["backend_config"])
    backend = create_backend(opts, backend_options)
    backend.eager_connect_single_device(None if caller is None else caller["device_id"])
    return Adapter(backend, opts)
