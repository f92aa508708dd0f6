# SPDX-License-Identifier: MIT
"""Queues a group's operations on GPU streams, with the semantics of torch's NCCL back end.

A blocking collective goes on the current stream. Any other operation goes on a side stream, which
first waits for the current one. Temporary tensors are made and filled on the current stream.
"""

from __future__ import annotations

import collections
import contextlib
import errno
import functools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _core
from . import _cuda
from ._calls import Call, Finish, buffer_of
from ._cuda import Event, Stream
from ._group import Group
from ._work import AnySourceWork, Work, this_thread

# A driver's queue has room for about 170 messages. Sends that hold their stream must leave room for
# the receives, so those of a longer batch are requests instead.
_MAX_MESSAGES_ON_STREAM = 64
_MAX_POLL_SECONDS = 0.001
_CAPTURE_HINT = (
    "only all_reduce, all_gather_single and reduce_scatter_single can be captured in a graph, "
    "on tensors from berth.torch.zeros()"
)


class Message(NamedTuple):
    is_send: bool
    peer: int
    tag: int
    tensor: Tensor
    flat: Tensor
    finish: Finish


class _Stash:
    """Keeps the caching allocator from reusing memory that a side stream has yet to finish with."""

    def __init__(self) -> None:
        self._by_stream: dict[int, collections.deque[tuple[Event, list[object]]]] = {}
        self._lock = threading.RLock()

    def keep(self, stream: Stream, event: Event, owners: list[object]) -> None:
        """Keep the list until the event has passed, or until it is emptied."""
        with self._lock:
            entries = self._by_stream.setdefault(stream.cuda_stream, collections.deque())
            entries.append((event, owners))

    def release_finished(self) -> None:
        """A capture forbids it."""
        with self._lock:
            for entries in list(self._by_stream.values()):
                while entries and (not entries[0][1] or _cuda.has_passed(entries[0][0])):
                    entries.popleft()


# It outlives the groups, since the copies of an operation that was given up still run.
_stash = _Stash()


class _Queued(NamedTuple):
    """An operation that ends at the event. It was called on the stream that is its origin."""

    event: Event
    origin: Stream
    owners: list[object]


class StreamWork(Work):
    """Only a wait with a timeout blocks the host."""

    def __init__(
        self, streams: Streams, parts: Sequence[_Queued], outputs: Sequence[Tensor], peer: int = -1
    ) -> None:
        super().__init__(streams.group, [], outputs, streams.group.timeout)
        self._streams = streams
        self._parts = parts
        self._peer = peer

    @classmethod
    def of_all(cls, works: Sequence[StreamWork]) -> StreamWork:
        parts = [part for work in works for part in work._parts]
        return cls(works[0]._streams, parts, [each for work in works for each in work._outputs])

    def synchronize(self) -> None:
        """The allocator reuses memory on its own stream, which is safe once that has waited."""
        current = _cuda.current_stream(self._streams.gpu)
        for part in self._parts:
            current.wait_event(part.event)
            if part.origin == current:
                part.owners.clear()

    def block_current_stream(self) -> None:
        self.synchronize()

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.synchronize()
        if timeout and timeout > timedelta():
            self._streams.wait_for([part.event for part in self._parts], timeout.total_seconds())
        self._streams.comms.check()
        return True

    def is_completed(self) -> bool:
        return all(_cuda.has_passed(part.event) for part in self._parts)

    def exception(self) -> Exception | None:
        try:
            self._streams.comms.check()
        except dist.DistBackendError as error:
            return error.with_traceback(None)
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        if this_thread.found is not None:
            return super().get_future()
        if self._future is None:
            self._streams.comms.check()
            events = [part.event for part in self._parts]
            self._future = _cuda.future_after(self._streams.gpu, events, self._outputs)
        return self._future


class Streams:
    def __init__(self, group: Group, gpu: int) -> None:
        self.group = group
        self.gpu = gpu
        self.comms = group.on_gpu(gpu)
        self._side_streams: dict[str, Stream] = {}
        # The end of the last operation of each kind on each stream.
        self._last: dict[tuple[str, int], Event] = {}
        self._has_captured = False

    def _refuse_capture(self, what: str) -> None:
        if _cuda.is_capturing(self.gpu):
            raise self.group.error(f"{what} cannot be captured; {_CAPTURE_HINT}")

    def connect(self) -> _core.Handle:
        self.comms.check()
        if self.comms.comm is None:
            self._refuse_capture("a group's first collective on the GPU")
        return self.comms.connect()._handle

    def _explain(self, error: OSError | ValueError) -> Exception:
        """If the watchdog has ended the call, the error that it found is the cause."""
        self.group.reraise_if_foreign(error)
        self.comms.check()
        if isinstance(error, ValueError):
            return error
        if error.errno == errno.EOPNOTSUPP:
            return self.group.error(f"{error.strerror}; {_CAPTURE_HINT}")
        return self.comms.fail(error, self.group.timeout)

    def _side_stream(self, name: str, origin: Stream) -> Stream:
        if name not in self._side_streams:
            self._side_streams[name] = _cuda.side_stream(self.gpu)
        self._side_streams[name].wait_event(_cuda.record(origin))
        return self._side_streams[name]

    def _queue(
        self,
        name: str,
        is_async: bool,
        start: Callable[[int], None],
        finishes: Iterable[Finish],
        owners: list[object],
    ) -> _Queued:
        """Call start() with the stream's handle, and queue the copies that follow."""
        stream = origin = _cuda.current_stream(self.gpu)
        is_captured = _cuda.is_capturing(self.gpu)
        if not is_captured:
            _stash.release_finished()
            if is_async:
                stream = self._side_stream(name, origin)
        try:
            start(stream.cuda_stream)
            for finish in filter(None, finishes):
                with _cuda.using(stream):
                    finish()
        except (OSError, ValueError) as error:
            raise self._explain(error) from None
        finally:
            event = _cuda.record(stream)
            if stream is not origin:
                _stash.keep(stream, event, owners)
        if is_captured:
            self._has_captured = True
        else:
            self._last[name, stream.cuda_stream] = event
        return _Queued(event, origin, owners)

    def run_collectives(
        self, calls: Sequence[Call], outputs: Sequence[Tensor], is_async: bool, timeout: float
    ) -> StreamWork | None:
        handle = self.comms.connect()._handle

        def start(stream: int) -> None:
            """A call that is refused still takes its turn, so the later ones must take theirs."""
            errors = []
            for call in calls:
                try:
                    call.start(handle, *call.arguments, (stream, timeout))
                except (OSError, ValueError) as error:
                    errors.append(error)
            if errors:
                raise errors.pop(0)

        self.comms.last_was_collective = True
        finishes = [call.finish for call in calls]
        queued = self._queue("collectives", is_async, start, finishes, [*calls, *outputs])
        return StreamWork(self, [queued], outputs) if is_async else None

    def run_messages(self, messages: Sequence[Message]) -> StreamWork:
        """Queue the sends first, since a receive may hold up all later work of the process."""
        self.comms.check()
        self._refuse_capture("a message")
        # Pairs connect in one order on all ranks, so no ring of them waits for itself.
        peers = sorted({message.peer for message in messages})
        routes = {peer: self.comms.connect_to(peer) for peer in peers}
        timeout = self.group.timeout

        def start(stream: int) -> None:
            requests = []
            for message in sorted(messages, key=lambda each: not each.is_send):
                comm, peer = routes[message.peer]
                queue = _core.stream_send if message.is_send else _core.stream_recv
                as_request = message.is_send and len(messages) > _MAX_MESSAGES_ON_STREAM
                place = buffer_of(message.flat), peer, message.tag
                requests.append(queue(comm._handle, *place, (stream, timeout), as_request))
            for request in filter(None, requests):
                request.wait(None)

        first = messages[0]
        name = f"{'send' if first.is_send else 'receive'} {first.peer}"
        if len(messages) > 1:
            name = "batch"
        self.comms.last_was_collective = False
        owners: list[object] = [(each, buffer_of(each.flat)) for each in messages]
        queued = self._queue(name, True, start, [each.finish for each in messages], owners)
        return StreamWork(self, [queued], [each.tensor for each in messages], first.peer)

    def receive_from_any(self, message: Message) -> Work:
        """Only the host can learn the sender, so this work's wait blocks the host."""
        self.comms.check()
        self._refuse_capture("a message")
        if self.comms.comm is None or self.comms.pairs:
            raise ValueError(
                "a receive from any source needs the group's GPUs to be connected before its first "
                "message; give init_process_group() a device_id, or call a collective first"
            )
        stream = self._side_stream("receive", _cuda.current_stream(self.gpu))
        timeout = self.group.timeout

        def finish(copy: Callable[[], None]) -> None:
            with _cuda.using(stream):
                copy()
            self.wait_for([_cuda.record(stream)], timeout)

        place = buffer_of(message.flat), message.peer, message.tag, (stream.cuda_stream, timeout)
        start: Any = functools.partial(_core.stream_recv, self.comms.comm._handle, *place, True)
        self.comms.last_was_collective = False
        try:
            step = start(), message.finish and functools.partial(finish, message.finish)
        except (OSError, ValueError) as error:
            raise self._explain(error) from None
        return AnySourceWork(
            start, message.flat.nbytes, self.group, [step], [message.tensor], timeout
        )

    def wait_for(self, events: Iterable[Event], timeout: float) -> None:
        """Block the host. Unlike the driver's own wait, it has a timeout and handles signals."""
        started = time.monotonic()
        for event in events:
            while not _cuda.has_passed(event):
                self.comms.check()
                waited = time.monotonic() - started
                if waited > timeout:
                    error = TimeoutError("timed out while waiting for an operation on a stream")
                    raise self.comms.fail(error, timeout)
                time.sleep(min(waited / 8, _MAX_POLL_SECONDS))
        self.comms.check()

    def wait_for_collectives(self, timeout: float) -> None:
        """Also wait for the current stream, as NCCL's barrier does."""
        self._refuse_capture("a barrier")
        events = [event for (name, _), event in self._last.copy().items() if name == "collectives"]
        self.wait_for([*events, _cuda.record(_cuda.current_stream(self.gpu))], timeout)

    def flush(self) -> None:
        """Wait for all operations but single receives. A failure has been logged."""
        last = self._last.copy().items()
        events = [event for (name, _), event in last if not name.startswith("receive")]
        # The back end does not see replays, but torch queues them on the current stream.
        if self._has_captured:
            events.append(_cuda.record(_cuda.current_stream(self.gpu)))
        with contextlib.suppress(dist.DistBackendError):
            self.wait_for(events, self.group.timeout)
            _stash.release_finished()
