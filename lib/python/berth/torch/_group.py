# SPDX-License-Identifier: MIT
"""The communicators behind a process group, and what happens when it fails.

A group has two. Tensors go over the first, which is closed when the group fails, so that the other
ranks fail at once too. The second stays open until the group is destroyed. It carries the reason
for that failure and monitored barriers, and makes sub-groups. GPU tensors have communicators of
their own, which are in _gpu_comms.py.
"""

from __future__ import annotations

import contextlib
import errno
import time
import traceback
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from .._comm import Communicator, join
from .._request import Request
from ._gpu_comms import GpuComms

_FAILURE_TAG = 0
_BARRIER_TAG = 1
# How long a rank waits for the others' reports after a failure, and how often it polls.
_REPORT_SECONDS = 2.0
_POLL_SECONDS = 0.005
# How often a monitored barrier looks whether the group has been aborted.
_SLICE_SECONDS = 0.1
_GONE = errno.EPIPE, errno.ECONNRESET, errno.EHOSTUNREACH


class _Rendezvous:
    """torch's store, as join() uses it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._keys: set[str] = set()

    def set(self, key: str, value: str) -> None:
        self._keys.add(key)
        self._store.set(key, value)

    def get(self, key: str) -> bytes | None:
        return (self._store.check([key]) and self._store.get(key)) or None

    def clear(self) -> None:
        """The next group of the same name must not find this one's address."""
        for key in self._keys:
            self._store.set(key, "")


def _name_ranks(ranks: Sequence[int]) -> str:
    return f"Rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


class Group:
    def __init__(self, control: Communicator, global_ranks: Sequence[int], timeout: float) -> None:
        try:
            self.comm = control.group(range(control.size), timeout=timeout)
        except BaseException:
            control.close()
            raise
        self.timeout = timeout
        self.failure: str | None = None
        self.has_timed_out = False
        self.control = control
        self._spans_hosts = len({control.peer(peer).host for peer in range(control.size)}) > 1
        self.global_ranks = list(global_ranks)
        # Why each peer has failed. The report of one that failed because of another is empty.
        self._reports: dict[int, str] = {}
        self.has_reported = False
        self._gpu_comms: GpuComms | None = None

    @classmethod
    def join(cls, store: Store, rank: int, global_ranks: Sequence[int], timeout: float) -> Group:
        """Make a group with threads and connections of its own."""
        rendezvous = _Rendezvous(store)
        try:
            size = len(global_ranks)
            control = join("torch", rank=rank, size=size, store=rendezvous, timeout=timeout)
            rendezvous.clear()
            return cls(control, global_ranks, timeout)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise dist.DistBackendError(f"berth: rank {rank} cannot join: {reason}") from None

    def on_gpu(self, gpu: int) -> GpuComms:
        self._gpu_comms = comms = self._gpu_comms or GpuComms(self, gpu)
        if comms.gpu != gpu:
            raise ValueError(f"this rank uses GPU {comms.gpu} in the group, and so not GPU {gpu}")
        return comms

    def sub_group(self, ranks: Sequence[int], timeout: float) -> Group:
        try:
            control = self.control.group(ranks, timeout=timeout)
            group = Group(control, [self.global_ranks[rank] for rank in ranks], timeout)
            if self._gpu_comms is not None:
                self._gpu_comms.share_with(group, ranks)
            return group
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise self.error(f"cannot make a group of ranks {list(ranks)}: {reason}") from None

    def shrink(self, excluded: Sequence[int], timeout: float) -> Group:
        """torch numbers the new group from its list, so it must have exactly the other ranks."""
        ranks = [rank for rank in range(self.comm.size) if rank not in excluded]
        is_default = self is find_group(None)
        try:
            control = self.control.shrink(excluded, timeout=timeout)
            if control.size == len(ranks):
                old_ranks = [self.global_ranks[rank] for rank in ranks]
                return Group(control, range(len(ranks)) if is_default else old_ranks, timeout)
            control.close()
            gone = [rank for rank in ranks if self.control.peer(rank).state != "alive"]
            reason = f"it has also lost ranks {gone}; exclude those too"
        except (OSError, ValueError) as error:
            reason = str(getattr(error, "strerror", error))
        raise self.error(f"cannot shrink the group: {reason}")

    def error(self, reason: str) -> dist.DistBackendError:
        if self.global_ranks != list(range(self.comm.size)):
            reason += f" (the ranks of this group are global ranks {self.global_ranks})"
        return dist.DistBackendError(f"berth, on rank {self.comm.rank}: {reason}")

    def check(self) -> None:
        if self.failure is not None:
            raise self.error(f"the process group cannot be used any more: {self.failure}")

    def _other_ranks(self) -> list[int]:
        return [rank for rank in range(self.comm.size) if rank != self.comm.rank]

    def _report(self, reason: str) -> None:
        if self.has_reported:
            return
        self.has_reported = True
        for peer in self._other_ranks():
            with contextlib.suppress(OSError, ValueError):
                self.control.isend(reason.encode(), peer, _FAILURE_TAG)

    def fail(self, reason: str) -> None:
        """End this rank's operations, now and from now on, and the peers' that need this rank."""
        if self.failure is not None:
            return
        self.failure = reason
        self._report(reason)
        if self._gpu_comms is not None:
            self._gpu_comms.release_streams()
        self.comm.close()

    def close(self) -> None:
        self.failure = self.failure or "it was destroyed"
        if self._gpu_comms is not None:
            self._gpu_comms.close()
        self.comm.close()
        self.control.close()

    def _read_reports(self) -> list[int]:
        """Return the peers that have sent none."""
        for peer in set(self._other_ranks()).difference(self._reports):
            with contextlib.suppress(OSError, ValueError):
                reason = bytearray(self.control.probe(peer, _FAILURE_TAG, timeout=0).nbytes)
                self.control.recv(reason, peer, _FAILURE_TAG, timeout=0)
                self._reports[peer] = reason.decode(errors="replace")
        return [peer for peer in self._other_ranks() if peer not in self._reports]

    def peers_failure(self) -> tuple[int, str] | None:
        """Return a peer that has failed, and why. It is gone, but may not be the one to blame."""
        self._read_reports()
        return next((report for report in self._reports.copy().items() if report[1]), None)

    def _name_silent_ranks(self) -> str:
        """Across hosts the library knows only which host is late, and on a stream not even that.

        A timeout fails the collective on every rank that waits for it, and each of those reports.
        """
        if not self._spans_hosts and self._gpu_comms is None:
            return ""
        deadline = time.monotonic() + _REPORT_SECONDS
        while len(silent := self._read_reports()) > 1 and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return f". {_name_ranks(silent)} did not respond" if silent else ""

    def _has_lost_a_peer(self) -> bool:
        try:
            return any(self.control.peer(peer).state != "alive" for peer in self._other_ranks())
        except (OSError, ValueError):
            return True

    def _wait_for_peers_failure(self) -> tuple[int, str] | None:
        """A peer's report may arrive after the news that its first communicator is closed.

        If that peer has left instead, the second is closed too.
        """
        deadline = time.monotonic() + _REPORT_SECONDS
        while not (self.peers_failure() or self._has_lost_a_peer() or time.monotonic() > deadline):
            time.sleep(_POLL_SECONDS)
        return self.peers_failure()

    def _explain_absence(self, reason: str, is_collective: bool) -> str:
        found = self._wait_for_peers_failure()
        self._report("" if found else reason)
        if found is None or found[1] == reason:
            return reason
        reason += f". Rank {found[0]} had failed: {found[1]}"
        is_late = is_collective and found[1].startswith("timed out")
        return reason + self._name_silent_ranks() if is_late else reason

    @staticmethod
    def reraise_if_foreign(error: Exception) -> None:
        """A signal handler runs inside a wait, and its exception is not the operation's."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if frames and frames[-1].f_globals.get("__package__") not in ("berth", "berth.torch"):
            raise error

    def explain(
        self,
        error: OSError | ValueError,
        timeout: float = 0,
        *,
        is_collective: bool = True,
        is_fatal: bool = False,
    ) -> dist.DistBackendError:
        """Return the exception for an operation's error. A timeout is always fatal to the group."""
        self.reraise_if_foreign(error)
        reason = str(getattr(error, "strerror", None) or error)
        if self.failure is not None:
            reason = f"the process group cannot be used any more: {self.failure}"
        elif isinstance(error, TimeoutError):
            self.has_timed_out = True
            reason += f", with a timeout of {timeout:g} s"
            self.fail(reason)
            self.failure = reason = reason + (self._name_silent_ranks() if is_collective else "")
        elif isinstance(error, OSError) and error.errno in _GONE:
            reason = self._explain_absence(reason, is_collective)
        if is_fatal:
            self.fail(reason)
        return self.error(reason)

    def _wait_for_arrival(self, arrival: Request, deadline: float) -> None:
        while self.failure is None and deadline - time.monotonic() > _SLICE_SECONDS:
            try:
                arrival.wait(_SLICE_SECONDS)
                return
            except TimeoutError as error:
                self.reraise_if_foreign(error)
        self.check()
        arrival.wait(max(0.0, deadline - time.monotonic()))

    def monitored_barrier(self, timeout: float, wait_all_ranks: bool) -> None:
        """Each rank hears from every other, so each can name those that are missing."""
        self.check()
        deadline = time.monotonic() + timeout
        peers = self._other_ranks()
        arrivals = [self.control.irecv(bytearray(), peer, _BARRIER_TAG) for peer in peers]
        for peer in peers:
            with contextlib.suppress(OSError):
                self.control.isend(b"", peer, _BARRIER_TAG)
        missing, reasons = [], []
        for peer, arrival in zip(peers, arrivals, strict=True):
            try:
                self._wait_for_arrival(arrival, deadline)
            except ValueError as error:
                raise self.explain(error) from None
            except OSError as error:
                self.reraise_if_foreign(error)
                missing.append(peer)
                reasons.append(error.strerror)
                if not wait_all_ranks:
                    break
        if missing:
            reason = (
                f"{_name_ranks(missing)} failed to pass monitoredBarrier in "
                f"{timeout * 1000:.0f} ms: {reasons[0]}"
            )
            self.fail(reason)
            raise self.error(reason)


def find_group(process_group: dist.ProcessGroup | None) -> Group | None:
    """Return the group behind a process group, or behind the default one, if it is open."""
    process_group = dist.group.WORLD if process_group is None else process_group
    if not isinstance(process_group, dist.ProcessGroup):
        return None
    for device in "cpu", "cuda":
        try:
            backend = process_group._get_backend(torch.device(device))
        except RuntimeError:
            continue
        # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around the back end.
        group = getattr(getattr(backend, "wrapped_pg", backend), "berth_group", None)
        if isinstance(group, Group) and not group.control.closed:
            return group
    return None


def group_of(process_group: dist.ProcessGroup | None) -> Group:
    group = find_group(process_group)
    if group is None:
        raise ValueError("this rank is not in such a process group with the berth back end")
    return group
