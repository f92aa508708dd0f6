# SPDX-License-Identifier: MIT
"""Windows: memory of which each rank owns a part that its peers can write."""

import errno
import os
from dataclasses import dataclass

from . import _core
from ._common import Resource, index_of, lines, made_by, optional_index
from ._memory import Data, SharedMemory, describe

os.register_at_fork(before=_core.share_viewed_windows)


@dataclass(frozen=True)
class WindowInfo:
    """The result of Window.info()."""

    pinned: bool
    """Whether the memory is locked in RAM."""
    node_enforced: bool
    """Whether the memory is bound to its NUMA node, and does not merely prefer it."""
    huge_pages: bool
    """Whether the memory is on huge pages."""
    node: int | None
    """The NUMA node of this rank's part."""
    signals: int
    """How many signals this rank has."""
    fallbacks: tuple[str, ...]
    """A line for each thing that was asked for and not obtained, with the reason."""


class _Part(SharedMemory):
    def __init__(self, window: _core.Handle, rank: int) -> None:
        self._window = window
        self._rank = rank

    def _view(self) -> _core.View:
        view, _ = _core.window_part(self._window, self._rank)
        if view is None:
            raise OSError(errno.EREMOTE, f"rank {self._rank}'s part is not in this host's memory")
        return view


class Window(Resource, _Part):
    """Memory of which each rank owns a part that its peers can write.

    Get one from Communicator.window(). Each rank also has signals: numbered counters that start at
    0, which peers change and which it can wait for.

    A window's arrays and tensors are of this rank's part, and stay valid after the window or its
    communicator is closed. A long collective on them reads the peers' parts directly, if all ranks
    are on one host and use the same window.
    """

    @made_by("Communicator.window()")
    def __init__(self, handle: _core.Handle, rank: int) -> None:
        Resource.__init__(self, handle)
        _Part.__init__(self, handle, rank)
        self.nbytes: int = self.part_nbytes(rank)
        """The size of this rank's part."""

    def part(self, rank: int) -> SharedMemory:
        """Return another rank's part, to read and write directly.

        Raises OSError with EREMOTE if that rank is on another host.
        """
        part = _Part(self._handle, rank)
        part._view()
        return part

    def part_nbytes(self, rank: int) -> int:
        """Return the size of any rank's part."""
        return _core.window_part(self._handle, rank)[1]

    def put(
        self,
        data: Data,
        peer: int,
        offset: int = 0,
        *,
        signal: int | None = None,
        value: int = 1,
        add: bool = True,
        timeout: float | None = None,
    ) -> None:
        """Copy data to a byte offset in a peer's part.

        If a signal is given, the value is then added to it, or with add=False replaces it. The peer
        may rely on the data after a signal from this rank, or after a collective. Raises ValueError
        if the data does not fit.
        """
        op = 0 if signal is None else _core.SIGNAL_ADD if add else _core.SIGNAL_SET
        buffer = describe(data).buffer
        _core.window_put(self._handle, buffer, peer, offset, signal or 0, op, value, timeout)

    def signal(
        self,
        peer: int,
        signal: int = 0,
        value: int = 1,
        *,
        add: bool = True,
        timeout: float | None = None,
    ) -> None:
        """Add the value to a peer's signal, or set it, after this thread's earlier writes."""
        self.put(b"", peer, signal=signal, value=value, add=add, timeout=timeout)

    def wait(
        self,
        signal: int = 0,
        value: int = 1,
        *,
        peer: int | None = None,
        timeout: float | None = None,
    ) -> int:
        """Wait until this rank's signal is at least the value, and return the signal's value.

        Raises BrokenPipeError or ConnectionResetError if the given peer is gone. If no peer is
        given, each one that is gone makes one wait raise.
        """
        return _core.window_wait(self._handle, index_of("peer", peer), signal, value, timeout)

    def info(self) -> WindowInfo:
        """Return a description of this rank's part."""
        flags, fallbacks, node, signals = _core.window_info(self._handle)
        return WindowInfo(
            pinned=bool(flags & _core.WINDOW_IS_PINNED),
            node_enforced=bool(flags & _core.WINDOW_IS_NODE_ENFORCED),
            huge_pages=bool(flags & _core.WINDOW_IS_HUGE),
            node=optional_index(node),
            signals=signals,
            fallbacks=lines(fallbacks),
        )
