# SPDX-License-Identifier: MIT
"""Communicators: joining a job, groups, recovery and messages."""

from __future__ import annotations

import contextlib
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from . import _core
from ._collectives import Collectives
from ._common import (
    Path,
    check_timeout,
    flag_if_given,
    index_of,
    lines,
    made_by,
    optional_index,
    optional_path,
    renaming,
)
from ._memory import Data, describe
from ._request import Request, Status, status_from
from ._window import Window

_PEER_STATES = {
    _core.PEER_ALIVE: "alive",
    _core.PEER_CLOSED: "closed",
    _core.PEER_DEAD: "dead",
    _core.PEER_UNREACHABLE: "unreachable",
    _core.PEER_LEFT_OUT: "left out",
}


class Store(Protocol):
    """A key-value store that all ranks can reach. Any object with these two methods will do."""

    def set(self, key: str, value: str, /) -> object:
        """Set or replace a value."""

    def get(self, key: str, /) -> str | bytes | None:
        """Return a value, or None if there is none yet."""


class LaunchInfo(NamedTuple):
    """The result of launch_info()."""

    rank: int
    """This process's rank in the job."""
    size: int
    """The number of ranks in the job."""
    local_rank: int | None
    """Its number on this host, if the launcher says."""


@dataclass(frozen=True)
class CommunicatorInfo:
    """The result of Communicator.info()."""

    pinned: bool
    """Whether the memory is locked in RAM."""
    node_enforced: bool
    """Whether the memory is bound to its NUMA node, and does not merely prefer it."""
    crowded: bool
    """Whether there are more ranks than CPUs or CPU quota, so that waits do not spin."""
    shared_bytes: int
    """The shared memory that the whole job has allocated on this host."""
    isa: str
    """The instruction set that copies and reduces: "avx512", "avx2", "neon" or "generic"."""
    node: int | None
    """The NUMA node of this rank's shared memory."""
    fallbacks: tuple[str, ...]
    """A line for each thing that was asked for and not obtained, with the reason."""


@dataclass(frozen=True)
class PeerInfo:
    """The result of Communicator.peer()."""

    state: str
    """One of "alive", "closed", "dead", "unreachable" and "left out"."""
    transport: str
    """How the peer is reached: "shm", "net" or "p2p"."""
    reason: str
    """Why that transport was chosen."""
    pid: int
    """The peer's process id, in its own PID namespace."""
    node: int | None
    """The peer's NUMA node."""
    host: int
    """The number of the peer's host, from 0. Ranks that share memory have the same."""


def _functions_of(
    store: Store | None,
) -> tuple[Callable[[str, str], object] | None, Callable[[str], str | bytes | None] | None]:
    return (None, None) if store is None else (store.set, store.get)


def _wait_or_cancel(request: Request, timeout: float | None) -> Status:
    try:
        return request.wait(timeout)
    except TimeoutError:
        if request.cancel():
            raise
        return request.wait()
    except BaseException:
        # The communicator may have been closed, which has ended the request too.
        with contextlib.suppress(ValueError):
            request.cancel()
        raise


class Communicator(Collectives):
    """Ranks that exchange messages, run collectives and share windows. Get one from join().

    Any thread may call. A forked child is not a rank, and can only close the communicator.
    """

    @made_by("berth.join()")
    def __init__(self, handle: _core.Handle, store: Store | None = None) -> None:
        super().__init__(handle)
        self._store = store
        # The end of an exchange whose making was interrupted, by the arguments that made it.
        self._unfinished_exchange: dict[object, _core.Handle] = {}
        rank, size = _core.comm_rank(handle)
        self.rank: int = rank
        """This rank's number, from 0."""
        self.size: int = size
        """The number of ranks."""

    def __repr__(self) -> str:
        return f"<berth.Communicator rank {self.rank} of {self.size}>"

    def isend(self, data: Data, peer: int, tag: int = 0) -> Request:
        """Start send(), and return its request."""
        if tag < 0:
            raise ValueError(f"the tag must be 0 or more, not {tag}")
        return Request(_core.comm_isend(self._handle, describe(data).buffer, peer, tag))

    def irecv(self, out: Data, peer: int | None = None, tag: int | None = 0) -> Request:
        """Start recv(), and return its request."""
        source = index_of("peer", peer), index_of("tag", tag)
        return Request(_core.comm_irecv(self._handle, describe(out).buffer, *source))

    def send(self, data: Data, peer: int, tag: int = 0, *, timeout: float | None = None) -> None:
        """Send a message. It waits for the receiver only if the pair's queue is full.

        After a timeout nothing was sent.
        """
        check_timeout(timeout)
        _wait_or_cancel(self.isend(data, peer, tag), timeout)

    def recv(
        self,
        out: Data,
        peer: int | None = None,
        tag: int | None = 0,
        *,
        timeout: float | None = None,
    ) -> Status:
        """Receive the next message from that peer with that tag into `out`, and return its status.

        A peer or a tag of None matches any. A message that is longer than `out` raises OSError
        with EMSGSIZE, and stays queued. After a timeout nothing was received.
        """
        check_timeout(timeout)
        return _wait_or_cancel(self.irecv(out, peer, tag), timeout)

    def probe(
        self, peer: int | None = None, tag: int | None = 0, *, timeout: float | None = None
    ) -> Status:
        """Wait for the message that recv() would take, and return its status. It stays queued."""
        source = index_of("peer", peer), index_of("tag", tag)
        return status_from(_core.comm_probe(self._handle, *source, timeout))

    def flush(self, peer: int | None = None, *, timeout: float | None = None) -> None:
        """Wait until what was sent to that peer, or to all, is in the receiver's memory."""
        _core.comm_flush(self._handle, index_of("peer", peer), timeout)

    def split(
        self, color: int | None, key: int = 0, *, timeout: float | None = None
    ) -> Communicator | None:
        """Return a communicator of the ranks that give the same color, numbered in order of key.

        It is a collective. A rank whose color is None gets None. After a timeout, repeat the call.
        """
        with self._checking_arguments():
            number = index_of("color", color)
        handle = _core.comm_split(self._handle, number, key, timeout)
        return None if handle is None else Communicator(handle, self._store)

    def group(self, ranks: Iterable[int], *, timeout: float | None = None) -> Communicator:
        """Return a communicator of these ranks, in this order. Only they call it.

        After a timeout, repeat the call.
        """
        handle = _core.comm_create_group(self._handle, array("i", ranks), timeout)
        return Communicator(handle, self._store)

    def shrink(
        self, leave_out: Iterable[int] = (), *, timeout: float | None = None
    ) -> Communicator:
        """Return a communicator of the ranks that are not gone, in the same order.

        Each of them calls it, whatever state its collectives are in, and all get the same members.
        A rank that any caller lists in leave_out does not call, and its operations on this
        communicator raise ConnectionAbortedError. Across hosts, a minority that cannot reach the
        others raises OSError with ENETUNREACH.

        After a timeout, repeat the call, which may leave more ranks out.
        """
        handle = _core.comm_shrink(self._handle, array("i", leave_out), timeout)
        return Communicator(handle, self._store)

    def grow(
        self,
        newcomers: int = 1,
        *,
        wait: float | None = None,
        leave_out: Iterable[int] = (),
        timeout: float | None = None,
    ) -> Communicator:
        """Like shrink(), and also admits the processes that are waiting in join(running=True).

        The ranks are in the order of their original ranks. If fewer than that many newcomers have
        come after `wait` seconds, or a process is lost while they join, all ranks raise
        BlockingIOError and can go on with this communicator.

        A group can grow unless it has changed the order of its ranks. After a timeout, repeat the
        call.
        """
        if newcomers < 1:
            raise ValueError(f"a job grows by at least 1 newcomer, not {newcomers}")
        arguments = array("i", leave_out), newcomers, wait, *_functions_of(self._store)
        return Communicator(_core.comm_grow(self._handle, *arguments, timeout), self._store)

    def newcomers(self) -> int:
        """Return how many processes are waiting to join.

        If the job was joined by address or through a store, only the ranks of one host see each.
        """
        return _core.comm_newcomers(self._handle, *_functions_of(self._store))

    def previous_rank(self, rank: int) -> int | None:
        """Return a rank's number before the last shrink or grow, or None for a newcomer."""
        return optional_index(_core.comm_earlier_ranks(self._handle, rank)[0])

    def original_rank(self, rank: int) -> int:
        """Return a rank's number in the first join, or the one that it took as a newcomer."""
        return _core.comm_earlier_ranks(self._handle, rank)[1]

    def window(
        self, nbytes: int, *, signals: int = 64, strict: bool = False, timeout: float | None = None
    ) -> Window:
        """Return a new window, in which this rank has nbytes of zeros and that many signals.

        It is a collective, and each rank chooses its own size. With strict, any fallback raises
        OSError. After a timeout, repeat the call.
        """
        self._check_finished()
        flags = _core.WINDOW_STRICT if strict else 0
        return Window(_core.window_create(self._handle, nbytes, flags, signals, timeout), self.rank)

    def info(self) -> CommunicatorInfo:
        """Return a description of this rank."""
        flags, shared_bytes, isa, fallbacks, node = _core.comm_info(self._handle)
        return CommunicatorInfo(
            pinned=bool(flags & _core.COMM_IS_PINNED),
            node_enforced=bool(flags & _core.COMM_IS_NODE_ENFORCED),
            crowded=bool(flags & _core.COMM_IS_CROWDED),
            shared_bytes=shared_bytes,
            isa=isa,
            node=optional_index(node),
            fallbacks=lines(fallbacks),
        )

    def peer(self, rank: int) -> PeerInfo:
        """Return another rank's state, and how it is reached."""
        state, transport, reason, pid, node, host = _core.comm_peer(self._handle, rank)
        return PeerInfo(_PEER_STATES[state], transport, reason, pid, optional_index(node), host)


def join(
    job: str | None = None,
    *,
    rank: int | None = None,
    size: int | None = None,
    group: str | None = None,
    address: str | None = None,
    store: Store | None = None,
    key: str | None = None,
    socket_dir: Path | None = None,
    node: int | None = None,
    spin: float | None = None,
    strict: bool = False,
    running: bool = False,
    timeout: float | None = None,
) -> Communicator:
    """Wait until all ranks of a job have joined, and return this rank's communicator.

    Under `berth run`, torchrun, mpirun or srun it needs no arguments. Otherwise give the job's
    name, this rank and the size. Ranks on several hosts also need rank 0's address and a key of 16
    characters or more, or else a store. Containers that share only a volume need the key and a
    socket_dir there.

    `group` is a name that tells several joins of one job apart. `node` is the NUMA node of this
    rank's shared memory. A wait spins for `spin` seconds before it sleeps. With strict=True, any
    fallback raises OSError.

    With running=True, this process is a newcomer to a job that is already running, and waits until
    the job's ranks call grow(). It needs the job's name, key and address, but no size. `rank` is
    the number of the rank that it replaces, or by default the lowest number that no member has.

    Raises TimeoutError with the ranks that are missing, FileExistsError if the rank is taken,
    ValueError if the ranks disagree about the size, and PermissionError if the key or the user
    differs.
    """
    if size is not None and size < 1:
        raise ValueError(f"a job has at least 1 rank, not {size}")
    flags = (
        flag_if_given(rank, _core.COMM_RANK)
        | flag_if_given(node, _core.COMM_NODE)
        | flag_if_given(spin, _core.COMM_SPIN)
        | (_core.COMM_STRICT if strict else 0)
    )
    names = job, group, key, optional_path(socket_dir), address
    numbers = rank or 0, size or 0, spin or 0, node or 0
    with renaming(BERTH_FREE_RANK="None"):
        handle = _core.comm_join(running, flags, *names, *numbers, *_functions_of(store), timeout)
    return Communicator(handle, store)


def launch_info() -> LaunchInfo | None:
    """Return the rank that join() would give this process, or None if no launcher started it.

    Raises ValueError if the variables of several launchers leave that unclear.
    """
    found = _core.launch_info()
    return None if found is None else LaunchInfo(found[0], found[1], optional_index(found[2]))
