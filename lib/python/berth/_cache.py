# SPDX-License-Identifier: MIT
"""The cache: values by category and key, in memory or in a file that processes share."""

import os
import struct
from dataclasses import dataclass
from typing import NamedTuple, Self

from . import _core
from ._common import Path, Resource, lines
from ._memory import Data, describe

_ENTRY_HEADER = struct.Struct("4q")
_LAST_NS = 2**63 - 1


class CacheEntry(NamedTuple):
    """An item of Cache.entries()."""

    category: str
    """The name of the group of entries that it belongs to."""
    key: bytes
    """The key, which is unique in its category."""
    value: bytes
    """The bytes that were stored."""
    written: float
    """When it was written, in seconds since 1970."""


@dataclass(frozen=True)
class CacheInfo:
    """The result of Cache.info()."""

    path: str | None
    """The file's absolute path, or None if the cache is only in memory."""
    read_only: bool
    """Whether the file cannot be changed."""
    table_entries: int
    """How many entries are in the table in memory."""
    table_bytes: int
    """The bytes that those entries take."""
    evictions: int
    """How many entries the table has dropped to make room."""
    fallbacks: tuple[str, ...]
    """A line for each thing that was asked for and not obtained, with the reason."""


def key_bytes(key: str | bytes) -> bytes:
    return key.encode() if isinstance(key, str) else key


class Cache(Resource):
    """Stores bytes by category and key, in a file that processes share.

    The first change creates the file. Without a path, the cache is only in memory. A key that is
    text stands for its UTF-8 bytes. Entries that have been used are kept in a table of
    memory_bytes. Any thread may call, and a forked child too. Timeouts limit the waits for other
    processes.

    Raises ValueError if the file is another program's database, and OSError with EPROTONOSUPPORT if
    its format is newer. With read_only, changes raise OSError with EROFS. With strict, damage or a
    file that cannot be written raises OSError. Otherwise a file that is damaged, or is not a
    database at all, is renamed to `FILE.damaged-N` and replaced.
    """

    def __init__(
        self,
        path: Path | None = None,
        *,
        read_only: bool = False,
        memory_bytes: int = 64 << 20,
        strict: bool = False,
        timeout: float | None = None,
    ) -> None:
        flags = (_core.CACHE_READ_ONLY if read_only else 0) | (_core.CACHE_STRICT if strict else 0)
        name = None if path is None else os.fsencode(path)
        super().__init__(_core.cache_open(flags, name, memory_bytes, timeout))

    @classmethod
    def default(cls, *, timeout: float | None = None) -> Self:
        """Return the process's default cache: the user's file, unless C code has set another."""
        cache = cls.__new__(cls)
        Resource.__init__(cache, _core.cache_default(timeout))
        return cache

    def get(self, category: str, key: str | bytes, *, timeout: float | None = None) -> bytes | None:
        """Return a value, or None if there is none."""
        return _core.cache_get(self._handle, category, key_bytes(key), timeout)

    def put(
        self, category: str, key: str | bytes, value: Data, *, timeout: float | None = None
    ) -> None:
        """Add or replace an entry. It waits for the disk."""
        _core.cache_put(self._handle, category, key_bytes(key), describe(value).buffer, timeout)

    def entries(
        self, category: str | None = None, *, timeout: float | None = None
    ) -> list[CacheEntry]:
        """Return the undamaged entries of one category or of all, sorted by category and key."""
        data = _core.cache_entries(self._handle, category, timeout)
        entries, end = [], 0
        while end < len(data):
            *lengths, written_ns = _ENTRY_HEADER.unpack_from(data, end)
            end += _ENTRY_HEADER.size
            name, key, value = (data[end : (end := end + length)] for length in lengths)
            entries.append(CacheEntry(os.fsdecode(name), key, value, written_ns / 1e9))
        return entries

    def remove(
        self,
        category: str | None,
        key: str | bytes | None = None,
        *,
        written_before: float | None = None,
        timeout: float | None = None,
    ) -> int:
        """Remove the entries that match, where None matches all. Return how many there were."""
        before_ns = _LAST_NS if written_before is None else int(min(written_before * 1e9, 9e18))
        only = None if key is None else key_bytes(key)
        return _core.cache_prune(self._handle, category, only, before_ns, timeout)

    def merge(self, source: "Cache", *, timeout: float | None = None) -> int:
        """Copy another cache's entries, and return their number.

        Where both have a key, tuning results are combined, and otherwise the newer value is kept.
        """
        return _core.cache_merge(self._handle, source._handle, timeout)

    def import_megengine(self, path: Path, *, timeout: float | None = None) -> int:
        """Add the entries of a MegEngine cache file, and return their number.

        Raises OSError with EBADMSG if the file is malformed.
        """
        return _core.cache_import(self._handle, os.fsencode(path), timeout)

    def export_megengine(self, path: Path, *, timeout: float | None = None) -> int:
        """Write a MegEngine cache file, and return its number of entries."""
        return _core.cache_export(self._handle, os.fsencode(path), timeout)

    def refresh(self) -> None:
        """Empty the table, so as to see entries that other processes have replaced or removed."""
        _core.cache_refresh(self._handle)

    def info(self) -> CacheInfo:
        """Return a description of the cache."""
        flags, path, fallbacks, entries, nbytes, evictions = _core.cache_info(self._handle)
        read_only = bool(flags & _core.CACHE_IS_READ_ONLY)
        return CacheInfo(path or None, read_only, entries, nbytes, evictions, lines(fallbacks))
