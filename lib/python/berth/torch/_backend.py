# SPDX-License-Identifier: MIT
"""The Backend, whose methods torch calls by these names."""

from __future__ import annotations

import collections
import functools
import os
import uuid
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .. import _core
from . import _calls as calls
from . import _cuda, _versions
from ._callers import locals_of
from ._calls import Call, as_input, as_output, buffer_of, single
from ._group import Group, find_group
from ._streams import Message, Streams, StreamWork
from ._work import AnySourceWork, CoalescedWork, CollectiveWork, Completer, MessageWork, Work

NAME = "berth"
_ANY_PEER = -1

# Under TORCH_DISTRIBUTED_DEBUG=DETAIL, torch 2.14 keeps only the C++ part of a Backend alive.
_in_use: set[Backend] = set()


def _timeout_of(opts: Any, default: float) -> float:
    seconds: float = opts.timeout.total_seconds()
    return seconds if seconds > 0 else default


def _flatten(lists: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [tensor for tensors in lists for tensor in tensors]


class Backend(_versions.BackendBase):
    """A blocking collective returns None once it has ended, as NCCL's does."""

    def __init__(
        self, store: c10d.Store, rank: int, global_ranks: Sequence[int], timeout: float
    ) -> None:
        super().__init__(rank, len(global_ranks))
        # With enable_reconfigure it is None until the first reconfigure().
        self.berth_group: Group | None = None
        self._store = store
        self._rank = rank
        self._size = len(global_ranks)
        self._global_ranks = global_ranks
        self._timeout = timeout
        self._reconfigure_handle = f"{rank}/{uuid.uuid4().hex}"
        self._pid = os.getpid()
        self._collectives = 0
        self._completer = Completer()
        self._in_flight: collections.deque[Work] = collections.deque()
        # The works that have been started since start_coalescing().
        self._coalesced: list[Work] | None = None
        # The messages of GPU tensors since then, which are queued together.
        self._batch: list[Message] = []
        # Tells one call of batch_isend_irecv() from another, if torch does not coalesce it.
        self._batch_identity: object = None
        self._streams: Streams | None = None
        _in_use.add(self)

    @classmethod
    def of(cls, store: c10d.Store, group: Group) -> Backend:
        backend = cls(store, group.comm.rank, group.global_ranks, group.timeout)
        backend._use(group)
        return backend

    def _use(self, group: Group) -> None:
        self.berth_group = group
        self._handle = group.comm._handle
        self._streams = None

    @property
    def _group(self) -> Group:
        if self.berth_group is None:
            raise dist.DistBackendError("berth: the process group has not been reconfigured yet")
        return self.berth_group

    def _streams_of(self, gpu: int) -> Streams:
        if self._streams is None or self._streams.gpu != gpu:
            self._streams = Streams(self._group, gpu)
        return self._streams

    def _prepare(self, handle: _core.Handle, count: int, make: Callable[[int], Call]) -> list[Call]:
        try:
            return [make(index) for index in range(count)]
        except Exception:
            for _ in range(count):
                _core.refuse_collective(handle)
            raise

    def _run_on_gpu(
        self,
        gpu: int,
        opts: Any,
        outputs: Sequence[Tensor],
        count: int,
        make: Callable[[int], Call],
    ) -> Work | None:
        streams = self._streams_of(gpu)
        prepared = self._prepare(streams.connect(), count, make)
        timeout = _timeout_of(opts, self._group.timeout)
        work = streams.run_collectives(prepared, outputs, opts.asyncOp, timeout)
        return None if work is None else self._record(work)

    def _run_each(
        self,
        opts: Any,
        outputs: Sequence[Tensor],
        count: int,
        make: Callable[[int], Call],
        inputs: Sequence[Tensor] = (),
    ) -> Work | None:
        """Run count collectives as one operation. If it has no outputs, give its inputs."""
        group = self._group
        self._collectives += 1
        for tensor in outputs or inputs:
            if tensor.is_cuda:
                return self._run_on_gpu(tensor.get_device(), opts, outputs, count, make)
        group.check()
        steps, error = [], None
        for call in self._prepare(self._handle, count, make):
            try:
                steps.append((call.start(self._handle, *call.arguments), call.finish))
            except (OSError, ValueError) as refusal:
                error = error or refusal
        if error is not None:
            raise group.explain(error) if isinstance(error, OSError) or group.failure else error
        timeout = _timeout_of(opts, group.timeout)
        if opts.asyncOp:
            queues = self._completer, self._in_flight
            return self._record(CollectiveWork(*queues, group, steps, outputs, timeout))
        for request, finish in steps:
            self._wait(request, timeout)
            if finish is not None:
                finish()
        return None

    def _run(self, opts: Any, outputs: Sequence[Tensor], make: Callable[[], Call]) -> Work | None:
        return self._run_each(opts, outputs, 1, lambda _: make())

    def _wait(self, request: _core.Request, timeout: float) -> None:
        try:
            request.wait(timeout)
        except (OSError, ValueError) as error:
            raise self._group.explain(error, timeout) from None

    def _record(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def start_coalescing(self) -> None:
        self._coalesced, self._batch = [], []

    def end_coalescing(self) -> Work:
        parts, batch = self._coalesced or [], self._batch
        self._coalesced, self._batch = None, []
        if batch:
            parts.append(self._streams_of(batch[0].flat.get_device()).run_messages(batch))
        on_streams = [part for part in parts if isinstance(part, StreamWork)]
        if on_streams and len(on_streams) < len(parts):
            raise ValueError("operations on the CPU and on a GPU cannot be coalesced")
        return StreamWork.of_all(on_streams) if on_streams else CoalescedWork(self._group, parts)

    # Collectives

    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work | None:
        """Tensor parallelism makes many short blocking calls, so those take the shortest way."""
        arguments = None if opts.asyncOp else calls.allreduce_in_place(tensors, opts.reduceOp)
        if arguments is None:
            return self._run(opts, tensors, lambda: calls.allreduce(tensors, opts.reduceOp))
        self._collectives += 1
        timeout = _timeout_of(opts, self._group.timeout)
        try:
            _core.allreduce(self._handle, *arguments).wait(timeout)
        except (OSError, ValueError) as error:
            raise self._group.explain(error, timeout) from None
        return None

    def allreduce_sparse(self, tensors: list[Tensor], opts: Any) -> Work | None:
        return self.allreduce(tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work | None:
        on_copies = calls.share_storage(tensors)

        def make(index: int) -> Call:
            return calls.allreduce([tensors[index]], opts.reduceOp, on_copy=on_copies)

        return self._run_each(opts, tensors, len(tensors), make)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work | None:
        return self._run(
            opts, tensors, lambda: calls.reduce(tensors, opts.reduceOp, opts.rootRank, self._rank)
        )

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work | None:
        root = opts.rootRank, opts.rootTensor
        return self._run(opts, tensors, lambda: calls.broadcast(tensors, *root, self._rank))

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> Work | None:
        return self._run(
            opts, _flatten(outputs), lambda: calls.allgather(outputs, inputs, self._size)
        )

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> Work | None:
        def make(index: int) -> Call:
            for tensors in outputs:
                calls.check_count("output of each rank", tensors, len(inputs))
            parts = [tensors[index] for tensors in outputs]
            return calls.allgather([parts], [inputs[index]], self._size)

        return self._run_each(opts, _flatten(outputs), len(inputs), make)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        return self._run(opts, [output], lambda: calls.allgather_single(output, tensor, self._rank))

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work | None:
        def make(index: int) -> Call:
            calls.check_count("output", outputs, len(inputs))
            return calls.allgather_single(outputs[index], inputs[index], self._rank)

        return self._run_each(opts, outputs, len(inputs), make)

    def _roots_list(self, what: str, lists: list[list[Tensor]], root: int) -> list[Tensor] | None:
        if self._rank != root:
            return None
        tensors: list[Tensor] = single(what, lists)
        calls.check_count(what, tensors, self._size)
        return tensors

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work | None:
        def make(_: int) -> Call:
            targets = self._roots_list("output", outputs, opts.rootRank)
            return calls.gather(targets, single("input", inputs), opts.rootRank)

        return self._run_each(opts, _flatten(outputs), 1, make, inputs)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        targets = [output] if self._rank == opts.rootRank else None
        return self._run_each(
            opts, targets or [], 1, lambda _: calls.gather(targets, tensor, opts.rootRank), [tensor]
        )

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work | None:
        def make() -> Call:
            sources = self._roots_list("input", inputs, opts.rootRank)
            return calls.scatter(single("output", outputs), sources, opts.rootRank)

        return self._run(opts, outputs, make)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any
    ) -> Work | None:
        def make(index: int) -> Call:
            calls.check_count("input", inputs, len(outputs))
            calls.check_count("input", inputs[index], self._size)
            return calls.reduce_scatter(outputs[index], inputs[index], opts.reduceOp, self._rank)

        return self._run_each(opts, outputs, len(outputs), make)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work | None:
        def make(index: int) -> Call:
            calls.check_count("input", inputs, len(outputs))
            return calls.reduce_scatter(outputs[index], [inputs[index]], opts.reduceOp, self._rank)

        return self._run_each(opts, outputs, len(outputs), make)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any,
    ) -> Work | None:
        splits = output_splits, input_splits
        return self._run(
            opts, [output], lambda: calls.alltoall_single(output, tensor, *splits, self._size)
        )

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work | None:
        return self._run(opts, outputs, lambda: calls.alltoall(outputs, inputs, self._size))

    def barrier(self, opts: Any) -> Work | None:
        """As with gloo, earlier collectives have their results once it has ended."""
        if self._streams is not None:
            self._streams.wait_for_collectives(_timeout_of(opts, self._group.timeout))
        earlier = self._pending_works()

        def finish() -> None:
            for work in earlier:
                work.end()

        return self._run(opts, [], lambda: calls.barrier(finish if earlier else None))

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Unlike a collective, it takes a timeout of 0 to mean that."""
        timeout = opts.timeout.total_seconds()
        self._group.monitored_barrier(
            self._group.timeout if timeout < 0 else timeout, wait_all_ranks
        )

    # Messages

    def _message_on_gpu(self, message: Message) -> Work | None:
        """As with NCCL, a message in a batch has no work of its own."""
        streams = self._streams_of(message.flat.get_device())
        if message.peer == _ANY_PEER and not message.is_send:
            return self._record(streams.receive_from_any(message))
        if not 0 <= message.peer < self._size:
            raise ValueError(f"there is no rank {message.peer} in a group of {self._size}")
        if self._coalesced is not None:
            self._batch.append(message)
            return None
        batch = self._complete_batch(message) if _versions.NEEDS_ADAPTER else [message]
        return streams.run_messages(batch) if batch else None

    def _complete_batch(self, message: Message) -> list[Message]:
        """Return the messages to queue now. torch gives the adapter those of a batch one by one."""
        caller = locals_of("batch_isend_irecv")
        if caller is None:
            return [message]
        if self._batch_identity is not caller["reqs"]:
            self._batch_identity, self._batch = caller["reqs"], []
        self._batch.append(message)
        if len(self._batch) < sum(op.tensor.is_cuda for op in caller["p2p_op_list"]):
            return []
        batch, self._batch, self._batch_identity = self._batch, [], None
        return batch

    def _message(
        self,
        start: Callable[..., _core.Request],
        tensors: list[Tensor],
        flat: tuple[Tensor, calls.Finish],
        peer: int,
        tag: int,
    ) -> Work | None:
        if tag < 0:
            raise ValueError(f"a tag must be 0 or more, not {tag}")
        if flat[0].is_cuda:
            is_send = start is _core.comm_isend
            return self._message_on_gpu(Message(is_send, peer, tag, tensors[0], *flat))
        group = self._group
        group.check()
        start = functools.partial(start, self._handle, buffer_of(flat[0]), peer, tag)
        try:
            arguments = flat[0].nbytes, group, [(start(), flat[1])], tensors, group.timeout
        except OSError as error:
            raise group.explain(error, is_collective=False) from None
        is_any = peer == _ANY_PEER
        return self._record(AnySourceWork(start, *arguments) if is_any else MessageWork(*arguments))

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Work | None:
        flat = as_input(single("input", tensors)), None
        return self._message(_core.comm_isend, tensors, flat, peer, tag)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Work | None:
        flat = as_output(single("output", tensors))
        return self._message(_core.comm_irecv, tensors, flat, peer, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work | None:
        return self.recv(tensors, _ANY_PEER, tag)

    # The group

    @property
    def supports_coalescing(self) -> bool:
        """Only messages on a GPU need batching to be free of deadlock."""
        return _cuda.is_in_use()

    @property
    def supports_splitting(self) -> bool:
        return True

    @property
    def options(self) -> c10d.Backend.Options:
        return c10d.Backend.Options(NAME, timedelta(seconds=self._timeout))

    def getBackendName(self) -> str:
        return NAME

    def split(self, store: c10d.Store, ranks: list[int], opts: Any) -> Backend | None:
        if self._rank not in ranks:
            return None
        return Backend.of(store, self._group.sub_group(ranks, opts._timeout.total_seconds()))

    @property
    def supports_shrinking(self) -> bool:
        return True

    def shrink(
        self, ranks_to_exclude: list[int], shrink_flags: int = 0, opts_override: Any = None
    ) -> Backend:
        """torch then destroys or aborts this group, as the flags say."""
        timeout = self._timeout if opts_override is None else opts_override._timeout.total_seconds()
        return Backend.of(self._store, self._group.shrink(ranks_to_exclude, timeout))

    @property
    def supports_reconfigure(self) -> bool:
        return True

    def get_reconfigure_handle(self) -> str:
        return self._reconfigure_handle

    def _check_handles(self, handles: set[str] | list[str]) -> None:
        """torch gives a back end in Python no way to change its rank or its size."""
        if self._reconfigure_handle not in handles:
            raise ValueError("the handles do not include this rank's own")
        ranks = [int(handle.partition("/")[0]) for handle in handles]
        if (ranks if isinstance(handles, list) else sorted(ranks)) != list(range(self._size)):
            raise ValueError(
                f"berth needs a handle from each of ranks 0 to {self._size - 1}, in order, but "
                f"these are from ranks {ranks}; use shrink_group() to go on with fewer"
            )

    def reconfigure(self, opts: Any) -> Work:
        """Give up the operations in flight, and meet the processes that now have the ranks."""
        self._check_handles(opts.handles)
        if self.berth_group is not None:
            self.berth_group.fail("it was reconfigured")
            self.berth_group.close()
        self._in_flight.clear()
        self._collectives = 0
        store = c10d.PrefixStore(f"reconfigure/{opts.uuid}", self._store)
        timeout = self._timeout if opts.timeout is None else opts.timeout.total_seconds()
        group = Group.join(store, self._rank, self._global_ranks, timeout)
        group.timeout = self._timeout
        self._use(group)
        return CoalescedWork(group, [])

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()
        if self.berth_group is not None:
            self.berth_group.timeout = self._timeout

    def eager_connect_single_device(self, device: torch.device | None) -> None:
        """torch calls it on all ranks if the group has a device_id."""
        if device is not None and device.type == "cuda" and self.berth_group is not None:
            self._streams_of(device.index).connect()

    def perform_nocolor_split(self, device: torch.device | None) -> None:
        """Only a group's members take part in making it."""

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts its collectives from 0."""

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def get_error(self) -> c10d.ErrorType:
        group = self.berth_group
        if group is None or (group.failure is None and not group.has_reported):
            return c10d.ErrorType.SUCCESS
        return c10d.ErrorType.TIMEOUT if group.has_timed_out else c10d.ErrorType.COMM_ERROR

    def _pending_works(self) -> list[Work]:
        """A work whose wait a signal handler has interrupted cannot end until that returns."""
        return [work for work in list(self._in_flight) if not work.is_interrupted()]

    def _wait_for_pending_works(self) -> None:
        for work in self._pending_works():
            work.advance()

    def abort(self) -> None:
        _in_use.discard(self)
        if os.getpid() == self._pid and self.berth_group is not None:
            self.berth_group.fail("it was aborted")

    def shutdown(self) -> None:
        """The other ranks need this one's part in the collectives that nobody here waits for."""
        try:
            if os.getpid() == self._pid:
                self._wait_for_pending_works()
                if self._streams is not None:
                    self._streams.flush()
        finally:
            self._in_flight.clear()
            if self.berth_group is not None:
                self.berth_group.close()
            _in_use.discard(self)


def create_backend(opts: c10d._DistributedBackendOptions, _: object) -> Backend:
    """The default group has no global ranks. Sub-groups share its threads and connections."""
    rank, ranks = opts.group_rank, opts.global_ranks_in_group or range(opts.group_size)
    timeout = opts.timeout.total_seconds()
    if getattr(opts, "enable_reconfigure", False):
        return Backend(opts.store, rank, ranks, timeout)
    parent = find_group(None) if opts.global_ranks_in_group else None
    if parent is not None:
        return Backend.of(opts.store, parent.sub_group(ranks, timeout))
    return Backend.of(opts.store, Group.join(opts.store, rank, ranks, timeout))
