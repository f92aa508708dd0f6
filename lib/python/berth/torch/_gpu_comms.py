# SPDX-License-Identifier: MIT
"""The communicators that carry a process group's GPU tensors, and their watchdogs.

A rank names its GPU when it joins, but torch may not know the GPU until it sees a tensor. So the
ranks join again, at the first collective. If a message comes before that, its two ranks join as a
pair, and keep that communicator for all their messages.

The library cannot say which operation on a stream has failed, so any failure fails the group.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch import Tensor

from .. import _core
from .._comm import Communicator

if TYPE_CHECKING:
    from ._group import Group

# On the group's control communicator, whose lower tags are the group's own.
_GROUP_TAG = 2
_PAIR_TAG = 3
_POLL_SECONDS = 0.002


class _MessageStore:
    """The store of one join. It has only the first rank's address, which goes in messages."""

    def __init__(self, group: Group, ranks: Sequence[int], tag: int) -> None:
        self._group = group
        self._first, *self._others = ranks
        self._tag = tag
        self._address: bytes | None = None

    def _receive(self, peer: int) -> bytes | None:
        control = self._group.control
        self._group.check()
        if failure := self._group.peers_failure():
            raise ValueError(f"rank {failure[0]} has failed: {failure[1]}")
        try:
            message = bytearray(control.probe(peer, self._tag, timeout=0).nbytes)
        except TimeoutError:
            return None
        control.recv(message, peer, self._tag, timeout=0)
        return bytes(message)

    def wait_for_all(self, timeout: float) -> None:
        """Unlike a join, this sees at once that a rank is gone."""
        if self._group.comm.rank != self._first:
            self._group.control.send(b"", self._first, self._tag, timeout=timeout)
            return
        deadline = time.monotonic() + timeout
        for peer in self._others:
            while self._receive(peer) is None:
                if time.monotonic() > deadline:
                    raise ValueError(f"timed out after {timeout:g} s while waiting for rank {peer}")
                time.sleep(_POLL_SECONDS)

    def set(self, key: str, value: str) -> None:
        for peer in self._others:
            self._group.control.isend(value.encode(), peer, self._tag)

    def get(self, key: str) -> bytes | None:
        self._address = self._address or self._receive(self._first)
        return self._address


class GpuComms:
    def __init__(self, group: Group, gpu: int) -> None:
        self.gpu = gpu
        self.comm: Communicator | None = None
        self.pairs: dict[int, Communicator] = {}
        # Windows over torch's memory, each with the storage that must outlive it.
        self._windows: list[tuple[_core.Handle, object]] = []
        self.last_was_collective = False
        self._group = group
        # Like the group's control communicator, it outlasts a failure and makes sub-groups.
        self._parent: Communicator | None = None
        self._watched: list[Communicator] = []
        self._joining = threading.RLock()
        self._failing = threading.RLock()

    def _join(self, ranks: Sequence[int], tag: int) -> Communicator:
        group = self._group
        store = _MessageStore(group, ranks, tag)
        store.wait_for_all(group.timeout)
        flags = _core.COMM_RANK | _core.COMM_GPU
        names = "torch", None, None, None, None
        numbers = ranks.index(group.comm.rank), len(ranks), 0, 0
        meeting = store.set, store.get, group.timeout
        return Communicator(_core.comm_join(False, flags, *names, *numbers, *meeting, self.gpu))

    def _fail_to_join(self, error: OSError | ValueError) -> dist.DistBackendError:
        self._group.reraise_if_foreign(error)
        reason = f"cannot connect GPU {self.gpu}: {getattr(error, 'strerror', None) or error}"
        self._group.fail(reason)
        return self._group.error(reason)

    def _use(self, parent: Communicator) -> Communicator:
        self._parent = parent
        self.comm = self._watch(parent.group(range(parent.size), timeout=self._group.timeout))
        return self.comm

    def connect(self) -> Communicator:
        """Return the communicator of all ranks. The first call is a collective."""
        with self._joining:
            try:
                return self.comm or self._use(self._join(range(self._group.comm.size), _GROUP_TAG))
            except (OSError, ValueError) as error:
                raise self._fail_to_join(error) from None

    def connect_to(self, peer: int) -> tuple[Communicator, int]:
        """Return the communicator for messages with the peer, and the peer's rank in that."""
        rank = self._group.comm.rank
        if self.comm is not None and peer not in self.pairs:
            return self.comm, peer
        with self._joining:
            try:
                if peer not in self.pairs:
                    self.pairs[peer] = self._watch(self._join(sorted({rank, peer}), _PAIR_TAG))
            except (OSError, ValueError) as error:
                raise self._fail_to_join(error) from None
        return self.pairs[peer], int(peer > rank)

    def share_with(self, sub_group: Group, ranks: Sequence[int]) -> None:
        """A sub-group of a connected group needs no join of its own."""
        if self._parent is not None:
            sub_group.on_gpu(self.gpu)._use(self._parent.group(ranks, timeout=sub_group.timeout))

    def add_window(self, tensor: Tensor) -> Tensor:
        """Make a window of the tensor's memory. It is a collective."""
        options = 0, 1, self._group.timeout, tensor.data_ptr()
        window = _core.window_create(self.connect()._handle, tensor.nbytes, *options)
        self._windows.append((window, tensor.untyped_storage()))
        return tensor

    def _watch(self, comm: Communicator) -> Communicator:
        def run() -> None:
            try:
                _core.comm_watch_streams(comm._handle)
                self._poll(comm)
            except (ValueError, dist.DistBackendError):
                pass  # The communicator is closed, or the group now has the error.

        self._watched.append(comm)
        threading.Thread(target=run, name="berth-watchdog", daemon=True).start()
        return comm

    def _poll(self, comm: Communicator) -> None:
        try:
            _core.comm_poll_streams(comm._handle)
        except (OSError, ValueError) as error:
            raise self.fail(error, self._group.timeout) from None

    def fail(self, error: OSError | ValueError, timeout: float) -> dist.DistBackendError:
        """The program may already be using the results, so the failure is also logged."""
        with self._failing:
            is_first = self._group.failure is None
            explained = self._group.explain(
                error, timeout, is_collective=self.last_was_collective, is_fatal=True
            )
        if is_first:
            logging.getLogger("berth").error("%s. Results on the GPU may be wrong.", explained)
        return explained

    def check(self) -> None:
        """Raise if the group has failed, or an operation on a stream has."""
        with self._failing:
            self._group.check()
        for comm in self._watched:
            self._poll(comm)

    def release_streams(self) -> None:
        """Give up the operations, here and on the ranks that wait for them."""
        for comm in self._watched:
            comm.close()

    def close(self) -> None:
        self.release_streams()
        if self._parent is not None:
            self._parent.close()
        self._windows.clear()
