# SPDX-License-Identifier: MIT
"""The tuner: finds the fastest of several functions, once for all processes that share a cache."""

import enum
import errno
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import _core
from ._cache import Cache, key_bytes
from ._common import flag_if_given, index_of

_MAX_SECONDS = 1e9
_log = logging.getLogger("berth")


class Attribute(enum.IntFlag):
    """Properties of a candidate, which tune() can require or forbid.

    They mean what they do in MegEngine. Bits 16 to 31 are the caller's to define.
    """

    REPRODUCIBLE = _core.ALGORITHM_REPRODUCIBLE
    """It gives the same bits on every run."""
    NAIVE = _core.ALGORITHM_NAIVE
    """It is a plain implementation, for reference."""
    USABLE_DEPENDS_ON_SHAPE = _core.ALGORITHM_USABLE_DEPENDS_ON_SHAPE
    """It works only for some shapes."""
    ACCURACY_DEPENDS_ON_BATCH = _core.ALGORITHM_ACCURACY_DEPENDS_ON_BATCH
    """Its accuracy changes with the size of the batch."""


@dataclass(frozen=True)
class Candidate:
    """A function for tune(), with the properties that its limits apply to."""

    run: Callable[[], Any]
    """The function to time."""
    workspace_bytes: int = 0
    """The temporary memory that it needs."""
    attributes: int = 0
    """Its Attribute flags."""
    times_itself: bool = False
    """Whether run returns its own time in seconds, as it must for work on a GPU."""


@dataclass(frozen=True)
class Winner:
    """The result of tune()."""

    name: str
    """The name of the fastest candidate."""
    seconds: float
    """The time of one run."""
    measured: bool
    """Whether this call measured, and did not find the results in the cache."""
    stored: bool
    """It is False if this call measured but could not write the results to the file."""


class Result(NamedTuple):
    """An item of tuning_results(): what is stored of one candidate."""

    name: str
    """The candidate's name."""
    seconds: float
    """The time of one run."""
    workspace_bytes: int
    """The temporary memory that it needs."""
    attributes: Attribute
    """Its properties."""


@dataclass
class _Trial:
    name: str
    candidate: Candidate
    failures: list[Exception] = field(repr=False)

    def __call__(self) -> int | None:
        """Return the time of one run in nanoseconds, or None if it has failed."""
        start = time.perf_counter_ns()
        try:
            result = self.candidate.run()
            if not self.candidate.times_itself:
                return time.perf_counter_ns() - start
            if result is None or not 0 <= result < _MAX_SECONDS:
                raise ValueError(f"{result} is not a time in seconds")
            return int(result * 1e9)
        except Exception as error:
            _log.warning("the candidate %s is skipped: %r", self.name, error)
            self.failures.append(error)
            return None


def tune(
    cache: Cache,
    category: str,
    key: str | bytes,
    candidates: Mapping[str, Callable[[], object] | Candidate],
    *,
    max_workspace: int | None = None,
    required: int = 0,
    forbidden: int = 0,
    warmups: int = 2,
    rounds: int = 9,
    read_only: bool = False,
    timeout: float | None = None,
) -> Winner:
    """Return the fastest of the named candidates that are within the limits.

    A candidate is within the limits if it needs at most max_workspace bytes, has all the required
    attributes, and has none of the forbidden ones. The candidates are measured only if the cache
    lacks a result for one of them. If several processes miss the same key, one measures and the
    others wait. Ctrl-C stores nothing.

    A candidate that raises is logged and skipped. Raises ExceptionGroup if all of them do, and
    ValueError if none is within the limits. With read_only nothing is measured, and a miss raises
    KeyError.
    """
    if not isinstance(cache, Cache):
        raise TypeError(f"the cache must be a berth.Cache, not {type(cache).__name__}")
    if not isinstance(candidates, Mapping):
        raise TypeError("the candidates must be a dict from names to functions")
    if warmups < 1 or rounds < 1:
        raise ValueError(f"warmups and rounds must be at least 1, not {warmups} and {rounds}")
    failures: list[Exception] = []
    rows = []
    for name, given in candidates.items():
        each = given if isinstance(given, Candidate) else Candidate(given)
        if not callable(each.run):
            raise TypeError(f"the candidate {name} is not callable: {each.run!r}")
        rows.append((name, _Trial(name, each, failures), each.workspace_bytes, each.attributes))
    has_limit = flag_if_given(max_workspace, _core.PROFILE_LIMITS_WORKSPACE)
    limits = has_limit, required, forbidden, max_workspace or 0
    options = _core.TUNE_READ_ONLY if read_only else 0, warmups, rounds
    try:
        flags, index, seconds = _core.tune(
            cache._handle, category, key_bytes(key), tuple(rows), limits, *options, timeout
        )
    except FileNotFoundError as error:
        raise KeyError(error.strerror) from None
    except OSError as error:
        if error.errno == errno.ENOEXEC and failures:
            raise ExceptionGroup("every candidate within the limits failed", failures) from None
        raise
    measured = bool(flags & _core.TUNE_WAS_MEASURED)
    return Winner(rows[index][0], seconds, measured, not flags & _core.TUNE_WAS_NOT_STORED)


def profile_category(operation: str, *, gpu: int | None = None) -> str:
    """Return a category that names the operation, and this host's CPU or one of its GPUs.

    Put the versions of your own code and libraries in the operation.
    """
    return _core.profile_category(operation, index_of("gpu", gpu))


def tuning_results(
    cache: Cache, category: str, key: str | bytes, *, timeout: float | None = None
) -> list[Result]:
    """Return the stored results of a key, fastest first.

    A result is not kept if another with the same attributes is as fast and needs no more workspace.
    So if the candidates differ in nothing but speed, the list has only the winner.
    """
    value = cache.get(category, key, timeout=timeout)
    rows = [] if value is None else _core.profile_decode(value)
    return [Result(name, seconds, nbytes, Attribute(bits)) for name, seconds, nbytes, bits in rows]
