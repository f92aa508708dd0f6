# SPDX-License-Identifier: MIT
"""Regions: memory that processes share."""

from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

from . import _core
from ._common import (
    Path,
    Resource,
    choose,
    flag_if_given,
    lines,
    made_by,
    optional_index,
    optional_path,
    renaming,
)
from ._memory import SharedMemory

Pages: TypeAlias = Literal["auto", "small", "transparent", "hugetlb"]
"""The kind of pages: the best that is available, small ones, or one of two kinds of huge ones."""

_PAGES = {
    "auto": _core.PAGES_AUTO,
    "small": _core.PAGES_SMALL,
    "transparent": _core.PAGES_TRANSPARENT,
    "hugetlb": _core.PAGES_HUGETLB,
}


@dataclass(frozen=True)
class RegionInfo:
    """The result of Region.info()."""

    pinned: bool
    """Whether the memory is locked in RAM."""
    node_enforced: bool
    """Whether the memory is bound to its NUMA node, and does not merely prefer it."""
    persistent: bool
    """Whether the kernel module keeps the region when it has no holder."""
    pages: str
    """The kind of pages that this mapping has: "small", "transparent" or "hugetlb"."""
    node: int | None
    """The NUMA node that the memory was meant for."""
    huge_bytes: int
    """How many bytes are mapped by huge pages."""
    fallbacks: tuple[str, ...]
    """A line for each thing that was asked for and not obtained, with the reason."""


def _options(
    key: str | None,
    socket_dir: Path | None,
    *,
    strict: bool = False,
    pin: bool = True,
    read_only: bool = False,
    node: int | None = None,
    interleave: bool = False,
    pages: Pages = "auto",
    single_writer: bool = False,
    persistent: bool = False,
) -> tuple[int, int, int, str | None, str | None]:
    flags = (
        flag_if_given(node, _core.REGION_NODE)
        | (_core.REGION_STRICT if strict else 0)
        | (0 if pin else _core.REGION_NO_PIN)
        | (_core.REGION_READ_ONLY if read_only else 0)
        | (_core.REGION_INTERLEAVE if interleave else 0)
        | (_core.REGION_SINGLE_WRITER if single_writer else 0)
        | (_core.REGION_PERSISTENT if persistent else 0)
    )
    return flags, choose("pages", pages, _PAGES), node or 0, key, optional_path(socket_dir)


class Region(Resource, SharedMemory):
    """Shared memory that is allocated in full, has no file, and is freed with its last holder.

    Get one from create(), attach(), create_or_attach() or from_fd(). Its arrays and tensors stay
    valid after it is closed.

    A name is visible to the same user in the same container. With a key of 16 characters or more,
    it is also visible to other containers that have the kernel module or share the socket_dir. The
    memory is locked in RAM if the limits allow it, unless pin=False is given.
    """

    @made_by("Region.create(), Region.attach(), Region.create_or_attach() or Region.from_fd()")
    def __init__(self, handle: _core.Handle, created: bool) -> None:
        super().__init__(handle)
        flags, *_, nbytes = _core.region_info(handle)
        self.nbytes: int = nbytes
        """The size in bytes."""
        self.created: bool = created
        """Whether the caller created the region, and so must fill and publish it."""
        self.read_only: bool = bool(flags & _core.REGION_IS_READ_ONLY)
        """Whether the mapping is read-only."""

    @classmethod
    def create(
        cls,
        name: str | None,
        nbytes: int,
        *,
        node: int | None = None,
        interleave: bool = False,
        pages: Pages = "auto",
        pin: bool = True,
        single_writer: bool = False,
        persistent: bool = False,
        key: str | None = None,
        socket_dir: Path | None = None,
        strict: bool = False,
    ) -> Self:
        """Return a new region of zeros, on one NUMA node or interleaved over all of them.

        Others can attach once it is published. A region whose name is None is shared through its
        fileno(). With single_writer only this mapping can write. A persistent region needs a key
        and the kernel module, which keeps it for a restarted process.

        Raises FileExistsError if the name is taken, and OSError with ENOMEM if the host or the
        cgroup lacks the room.
        """
        options = _options(
            key,
            socket_dir,
            strict=strict,
            pin=pin,
            node=node,
            interleave=interleave,
            pages=pages,
            single_writer=single_writer,
            persistent=persistent,
        )
        return cls(_core.region_create(name, nbytes, options), created=True)

    @classmethod
    def attach(
        cls,
        name: str,
        *,
        read_only: bool = False,
        pin: bool = True,
        key: str | None = None,
        socket_dir: Path | None = None,
        strict: bool = False,
        timeout: float | None = None,
    ) -> Self:
        """Wait until the name is published, and return a mapping of that region.

        Raises PermissionError if the region has a single writer and read_only is not set.
        """
        options = _options(key, socket_dir, strict=strict, pin=pin, read_only=read_only)
        with renaming(BERTH_REGION_READ_ONLY="read_only=True"):
            return cls(_core.region_attach(name, options, timeout), created=False)

    @classmethod
    def create_or_attach(
        cls,
        name: str,
        nbytes: int,
        *,
        node: int | None = None,
        interleave: bool = False,
        pages: Pages = "auto",
        pin: bool = True,
        single_writer: bool = False,
        persistent: bool = False,
        key: str | None = None,
        socket_dir: Path | None = None,
        strict: bool = False,
        timeout: float | None = None,
    ) -> Self:
        """Create the region in exactly one caller, and attach to it in the others.

        The caller whose region has `created` set must fill and publish it, and the others wait for
        that. If it closes the region or dies first, one of them takes over.

        Raises ValueError if the existing region has another size, and PermissionError if it has a
        single writer and single_writer is not set.
        """
        options = _options(
            key,
            socket_dir,
            strict=strict,
            pin=pin,
            node=node,
            interleave=interleave,
            pages=pages,
            single_writer=single_writer,
            persistent=persistent,
        )
        with renaming(BERTH_REGION_READ_ONLY="single_writer=True"):
            return cls(*_core.region_create_or_attach(name, nbytes, options, timeout))

    @classmethod
    def from_fd(
        cls, fd: int, *, read_only: bool = False, pin: bool = True, strict: bool = False
    ) -> Self:
        """Return a mapping of the region whose fileno() this is. The caller keeps the fd."""
        options = _options(None, None, strict=strict, pin=pin, read_only=read_only)
        with renaming(BERTH_REGION_READ_ONLY="read_only=True"):
            return cls(_core.region_attach_fd(fd, options), created=False)

    @staticmethod
    def remove(name: str, *, key: str | None = None) -> None:
        """Remove a persistent region's name from the kernel module. Holders keep the memory."""
        _core.region_remove(name, _options(key, None))

    def publish(self) -> None:
        """Let others attach by name. Call it once the contents are ready."""
        _core.region_publish(self._handle)

    def fileno(self) -> int:
        """Return an fd to pass to another process. The region owns it."""
        return _core.region_fd(self._handle)

    def bytes_on_node(self, node: int) -> int:
        """Return how many of the region's bytes lie on that NUMA node now."""
        return _core.region_placement(self._handle, node)

    def info(self) -> RegionInfo:
        """Return a description of this mapping."""
        flags, pages, node, huge_bytes, fallbacks, _ = _core.region_info(self._handle)
        return RegionInfo(
            pinned=bool(flags & _core.REGION_IS_PINNED),
            node_enforced=bool(flags & _core.REGION_IS_NODE_ENFORCED),
            persistent=bool(flags & _core.REGION_IS_PERSISTENT),
            pages=next(name for name, value in _PAGES.items() if value == pages),
            node=optional_index(node),
            huge_bytes=huge_bytes,
            fallbacks=lines(fallbacks.replace("BERTH_REGION_NO_PIN", "pin=False")),
        )

    def _view(self) -> _core.View:
        return _core.region_view(self._handle, self.read_only)
