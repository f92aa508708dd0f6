# SPDX-License-Identifier: MIT
"""Channels: one writer and many readers on one host."""

import os
from dataclasses import dataclass
from typing import Any, Literal, Self, overload

from . import _core
from ._common import Path, Resource, flag_if_given, lines, made_by, optional_index, optional_path
from ._memory import Data, describe
from ._pickling import from_parts, to_parts

os.register_at_fork(before=_core.copy_viewed_messages)


@dataclass(frozen=True)
class ChannelInfo:
    """The result of Channel.info()."""

    position: int
    """The number of this end's next message, from 0."""
    readers: int
    """How many readers are attached and alive."""
    pinned: bool
    """Whether the memory is locked in RAM."""
    node_enforced: bool
    """Whether the memory is bound to its NUMA node, and does not merely prefer it."""
    node: int | None
    """The queue's NUMA node, which only the writer knows."""
    fallbacks: tuple[str, ...]
    """A line for each thing that was asked for and not obtained, with the reason."""


def _flags(spin: float | None, strict: bool) -> int:
    return flag_if_given(spin, _core.CHANNEL_SPIN) | (_core.CHANNEL_STRICT if strict else 0)


class Channel(Resource):
    """A broadcast queue in shared memory. Each message is written once, and every reader gets it.

    The writer gets its end from create(), and each reader from attach(). The writer waits when the
    slowest live reader is a full queue behind. A call that times out has no effect. Threads that
    share an end take turns. A forked child must attach for itself.
    """

    @made_by("Channel.create() or Channel.attach()")
    def __init__(self, handle: _core.Handle) -> None:
        super().__init__(handle)
        self.handle: str = _core.channel_handle(handle)
        """A short string with which readers attach, for as long as the writer is open."""

    @classmethod
    def create(
        cls,
        *,
        queue_bytes: int = 1 << 20,
        first_readers: int = 0,
        max_readers: int = 64,
        node: int | None = None,
        spin: float | None = None,
        key: str | None = None,
        socket_dir: Path | None = None,
        strict: bool = False,
    ) -> Self:
        """Create a channel, and return the writer's end.

        A message may be longer than the queue. If first_readers is N, the first N readers get every
        message, however late they attach. Later ones start at the next message. The arguments
        `key`, socket_dir and `strict` are as for a Region. A wait spins for `spin` seconds before
        it sleeps.
        """
        flags = _flags(spin, strict) | flag_if_given(node, _core.CHANNEL_NODE)
        sizes = queue_bytes, max_readers, first_readers
        options = (flags, *sizes, spin or 0, key, optional_path(socket_dir), node or 0)
        return cls(_core.channel_create(options))

    @classmethod
    def attach(
        cls,
        handle: str,
        *,
        spin: float | None = None,
        key: str | None = None,
        socket_dir: Path | None = None,
        strict: bool = False,
        timeout: float | None = None,
    ) -> Self:
        """Return a reader's end of the channel that has this handle.

        Raises FileNotFoundError if the writer is gone, and OSError with EUSERS if the channel has
        max_readers already.
        """
        options = (_flags(spin, strict), 0, 0, 0, spin or 0, key, optional_path(socket_dir), 0)
        return cls(_core.channel_attach(handle, options, timeout))

    def wait_for_readers(self, count: int, timeout: float | None = None) -> None:
        """Wait, as the writer, until at least that many readers are attached."""
        _core.channel_wait_readers(self._handle, count, timeout)

    def send(self, message: object, timeout: float | None = None) -> None:
        """Send any object that can be pickled.

        Its arrays and CPU tensors are not pickled, but copied straight into the queue.
        """
        _core.channel_send_parts(self._handle, to_parts(message), timeout)

    def recv(self, timeout: float | None = None, *, copy: bool = True) -> Any:
        """Return the next object. It is unpickled, so attach only to a writer that you trust.

        With copy=False its arrays and tensors are views of the queue, which all readers share and
        none may write. Delete them before the next receive, which otherwise raises BufferError.

        After the last message it raises BrokenPipeError if the writer has closed its end, and
        ConnectionResetError if the writer has died.
        """
        return from_parts(_core.channel_recv(self._handle, True, not copy, timeout))

    def send_bytes(self, data: Data, timeout: float | None = None) -> None:
        """Send the bytes of an array, a tensor or a buffer, as a program in C would."""
        buffer = data if type(data) is bytes else describe(data).buffer
        _core.channel_send(self._handle, buffer, timeout)

    @overload
    def recv_bytes(self, timeout: float | None = None, *, copy: Literal[True] = True) -> bytes: ...

    @overload
    def recv_bytes(self, timeout: float | None = None, *, copy: Literal[False]) -> memoryview: ...

    def recv_bytes(self, timeout: float | None = None, *, copy: bool = True) -> bytes | memoryview:
        """Return the next message as bytes, or with copy=False as a memoryview of the queue.

        The rules for views and the errors are those of recv().
        """
        message = _core.channel_recv(self._handle, False, not copy, timeout)
        return message if isinstance(message, bytes) else memoryview(message)

    def fileno(self) -> int:
        """Return an fd for an event loop.

        Call arm() before each poll, and afterwards send or receive with timeout=0.
        """
        return _core.channel_fd(self._handle)

    def arm(self) -> None:
        """Make the fd readable once a receive, or the send that timed out, would not wait."""
        _core.channel_arm(self._handle)

    def info(self) -> ChannelInfo:
        """Return a description of this end."""
        flags, position, fallbacks, readers, node = _core.channel_info(self._handle)
        return ChannelInfo(
            position=position,
            readers=readers,
            pinned=bool(flags & _core.CHANNEL_IS_PINNED),
            node_enforced=bool(flags & _core.CHANNEL_IS_NODE_ENFORCED),
            node=optional_index(node),
            fallbacks=lines(fallbacks),
        )
