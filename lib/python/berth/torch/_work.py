# SPDX-License-Identifier: MIT
"""The Work of an operation that has been started, and the thread that completes its future.

The library advances the operation by itself. What is left for Python is to copy results out of
temporary tensors and to set the future. Whichever thread finds that it has ended does both.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import errno
import os
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _core
from ._calls import Finish
from ._group import Group

_IDLE_SECONDS = 5.0
_EXIT_SECONDS = 5.0
# Another thread may be just about to see that an overdue collective has ended.
_GRACE_SECONDS = 0.1
# How often a completer looks whether Python is exiting.
_SLICE_SECONDS = 0.1


class _ThisThread(threading.local):
    is_completer = False
    # Set by _holder.py to learn which Work is behind one of torch's holders.
    found: list[Work] | None = None


this_thread = _ThisThread()
_exiting = threading.Event()


def _wait(request: _core.Request, deadline: float) -> tuple[int, int, int]:
    while this_thread.is_completer and deadline - time.monotonic() > _SLICE_SECONDS:
        if _exiting.is_set():
            raise SystemExit
        try:
            return request.wait(_SLICE_SECONDS)
        except TimeoutError:
            if request.ended:
                raise
    return request.wait(max(0.0, deadline - time.monotonic()))


class Work(dist.Work):
    _is_collective = False

    def __init__(
        self,
        group: Group,
        steps: Sequence[tuple[_core.Request, Finish]],
        outputs: Sequence[Tensor],
        timeout: float,
    ) -> None:
        super().__init__()
        self.has_ended = False
        self._group = group
        self._steps = collections.deque(steps)
        self._outputs = list(outputs)
        self._timeout = timeout
        self._started = time.monotonic()
        self._peer = -1
        self._error: Exception | None = None
        # A signal handler may run just after it is taken, and take it again.
        self._driver = threading.RLock()
        self._driving_thread: int | None = None
        self._future: torch.futures.Future[list[Tensor]] | None = None
        # It holds the future that is still to be set, so that exactly one thread can pop that.
        self._promises: list[torch.futures.Future[None]] = []

    def _complete_later(self) -> None:
        """Messages end in any order, so by default a work has a thread of its own."""
        Completer(idle_seconds=0).submit(self)

    def _run_steps(self, deadline: float, only_polls: bool) -> bool:
        """Return whether none is left."""
        while self._steps:
            request, finish = self._steps[0]
            if only_polls and not request.done():
                return False
            self._peer, nbytes, _ = _wait(request, deadline)
            self._check_status(nbytes)
            if finish is not None:
                finish()
            self._steps.popleft()
        return True

    def _check_status(self, nbytes: int) -> None:
        """Raise ValueError if a message of that length is not what was expected."""

    def _mark_ended(self) -> None:
        self._steps.clear()
        self.has_ended = True

    def _drive(self, timeout: float, deadline: float, only_polls: bool) -> None:
        try:
            if not self._run_steps(deadline, only_polls):
                return
        except (OSError, ValueError) as error:
            self._error = self._group.explain(error, timeout, is_collective=self._is_collective)
        except RuntimeError as error:
            self._group.reraise_if_foreign(error)
            self._error = error.with_traceback(None)
        self._mark_ended()

    def is_interrupted(self) -> bool:
        """Whether the caller is a signal handler that runs inside a wait for this work."""
        return self._driving_thread == threading.get_ident()

    def _drive_alone(self, timeout: float, deadline: float, only_polls: bool) -> bool:
        """Return False if another thread was driving until the deadline."""
        seconds = min(max(0.0, deadline - time.monotonic()), threading.TIMEOUT_MAX)
        if not self._driver.acquire(timeout=seconds):
            return False
        try:
            self._driving_thread = threading.get_ident()
            if not self.has_ended:
                self._drive(timeout, deadline, only_polls)
        finally:
            self._driving_thread = None
            self._driver.release()
        return True

    def end(self, timeout: float | None = None, deadline: float | None = None) -> None:
        """Wait until the operation has ended, well or not. By default it has its own timeout.

        If a deadline is given, the timeout is only for the error message.
        """
        if self.is_interrupted() and not self.has_ended:
            raise RuntimeError("a signal handler cannot wait for the work that it has interrupted")
        timeout = self._timeout if timeout is None else timeout
        deadline = time.monotonic() + timeout if deadline is None else deadline
        while not self.has_ended and not self._drive_alone(timeout, deadline, only_polls=False):
            # The other thread has a longer timeout. Failing the group ends its wait too.
            error = TimeoutError("timed out while waiting for an operation")
            self._group.explain(error, timeout, is_collective=self._is_collective)
            deadline = time.monotonic() + _SLICE_SECONDS

    def is_over(self) -> bool:
        """Whether it has ended. It neither waits nor runs the future's callbacks."""
        if not self.has_ended and not self.is_interrupted():
            self._drive_alone(0, 0, only_polls=True)
        return self.has_ended

    def advance(self, timeout: float | None = None) -> None:
        self.end(timeout)
        self._set_future()

    def _set_future(self) -> None:
        with contextlib.suppress(IndexError):
            self._promises.pop().set_result(None)

    def _value(self, _: object = None) -> list[Tensor]:
        if self._error is not None:
            raise type(self._error)(*self._error.args)
        return self._outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.advance(timeout.total_seconds() if timeout and timeout > timedelta() else None)
        self._value()
        if self._future is not None:
            self._future.wait()
        return True

    def is_completed(self) -> bool:
        if not self.is_over():
            return False
        self._set_future()
        return True

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        self.wait()
        return self._peer

    def _source_rank(self) -> int:
        return self.source_rank()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        if this_thread.found is not None:
            this_thread.found.append(self)
            return torch.futures.Future()
        if self._future is None:
            # A future fails in a way that torch's C++ code can see only if a callback raises.
            promise: torch.futures.Future[None] = torch.futures.Future()
            self._future = promise.then(self._value)
            self._promises.append(promise)
            # A callback, as of DDP's PowerSGD hook, may wait for a future that it has just made.
            if self.has_ended or this_thread.is_completer or _exiting.is_set():
                self.advance()
            else:
                self._complete_later()
        return self._future


class CollectiveWork(Work):
    """It is in its group's queue of works in flight, oldest first, until it has ended."""

    _is_collective = True

    def __init__(
        self, completer: Completer, in_flight: collections.deque[Work], *args: Any
    ) -> None:
        super().__init__(*args)
        self._completer = completer
        self._in_flight = in_flight
        # Polling the oldest ends those that nobody waits for, so that they do not pile up.
        with contextlib.suppress(IndexError):
            while in_flight[0].is_over():
                pass
        in_flight.append(self)
        if any(finish is not None for _, finish in self._steps):
            self._complete_later()

    def _mark_ended(self) -> None:
        with contextlib.suppress(ValueError):
            self._in_flight.remove(self)
        super()._mark_ended()

    def _complete_later(self) -> None:
        self._completer.submit(self)

    def is_completed(self) -> bool:
        """A collective times out even if nobody waits for it, as it does with gloo."""
        if not self.is_over() and time.monotonic() > self._started + self._timeout:
            self.end(deadline=time.monotonic() + _GRACE_SECONDS)
        return super().is_completed()


class MessageWork(Work):
    def __init__(self, expected_bytes: int, *args: Any) -> None:
        super().__init__(*args)
        self._expected_bytes = expected_bytes

    def _check_status(self, nbytes: int) -> None:
        if nbytes != self._expected_bytes:
            raise ValueError(
                f"rank {self._peer} sent {nbytes} bytes for a tensor of {self._expected_bytes}"
            )


class AnySourceWork(MessageWork):
    """The library fails one such receive for each peer that has left, though others may send."""

    def __init__(self, restart: Callable[[], _core.Request], *args: Any) -> None:
        super().__init__(*args)
        self._restart = restart
        self._restarts_left = self._group.comm.size - 1

    def _run_steps(self, deadline: float, only_polls: bool) -> bool:
        while True:
            try:
                return super()._run_steps(deadline, only_polls)
            except OSError as error:
                may_restart = error.errno == errno.EPIPE and self._restarts_left > 0
                if not may_restart or self._group.peers_failure():
                    raise
            self._restarts_left -= 1
            self._steps[0] = self._restart(), self._steps[0][1]


class CoalescedWork(Work):
    """It ends when all of its parts have, with the first error among them."""

    def __init__(self, group: Group, parts: Sequence[Work]) -> None:
        outputs = [tensor for part in parts for tensor in part._outputs]
        super().__init__(group, [], outputs, group.timeout)
        self._parts = parts

    def _run_steps(self, deadline: float, only_polls: bool) -> bool:
        for part in self._parts:
            if only_polls and not part.is_over():
                return False
            part.end(deadline=deadline)
            self._error = self._error or part._error
        return True


class Completer:
    """A thread that waits for works in order. It exists only while there are some now and then."""

    def __init__(self, idle_seconds: float = _IDLE_SECONDS) -> None:
        self._idle_seconds = idle_seconds
        self._works: collections.deque[Work] = collections.deque()
        self._changed = threading.Condition()
        self._has_thread = False

    def submit(self, work: Work) -> None:
        with self._changed:
            self._works.append(work)
            self._changed.notify()
            if not self._has_thread and not _exiting.is_set():
                thread = threading.Thread(target=self._run, name="berth-futures", daemon=True)
                thread.start()
                _running[thread] = self
                self._has_thread = True

    def wake(self) -> None:
        with self._changed:
            self._changed.notify()

    def _next(self) -> Work | None:
        with self._changed:
            self._changed.wait_for(lambda: self._works or _exiting.is_set(), self._idle_seconds)
            self._has_thread = bool(self._works) and not _exiting.is_set()
            return self._works.popleft() if self._has_thread else None

    def _run(self) -> None:
        this_thread.is_completer = True
        while work := self._next():
            work.advance()
            del work
        del _running[threading.current_thread()]


_running: dict[threading.Thread, Completer] = {}
os.register_at_fork(after_in_child=_running.clear)


@atexit.register
def _end_completers() -> None:
    """A daemon thread that is in torch's C++ code when Python exits aborts the process."""
    _exiting.set()
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread, completer in _running.copy().items():
        completer.wake()
        thread.join(max(0.0, deadline - time.monotonic()))
