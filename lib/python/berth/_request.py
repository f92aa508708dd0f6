# SPDX-License-Identifier: MIT
"""Requests: operations that run while the caller does something else."""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from . import _core
from ._common import optional_index


class Status(NamedTuple):
    """A description of a message, or of a collective that has ended."""

    peer: int | None
    """The other rank, or None for a collective."""
    nbytes: int
    """The length of the message."""
    tag: int
    """The tag of the message."""


def status_from(fields: tuple[int, int, int]) -> Status:
    peer, nbytes, tag = fields
    return Status(optional_index(peer), nbytes, tag)


class Request:
    """A message or a collective that has been started.

    Leave its buffers alone until it has ended. It keeps them alive, and goes on even if it is
    dropped. One thread at a time may wait for it.
    """

    __slots__ = ("_request",)

    def __init__(self, request: _core.Request) -> None:
        self._request = request

    def wait(self, timeout: float | None = None) -> Status:
        """Wait until the operation has ended, and return its status or raise its error.

        After a TimeoutError the operation goes on, and the call can be repeated. Raises
        RuntimeError if another thread is waiting for this request.
        """
        return status_from(self._request.wait(timeout))

    def done(self) -> bool:
        """Return whether the operation has ended, even with an error."""
        return self._request.done()

    def cancel(self) -> bool:
        """Undo a send or a receive, and return True.

        It returns False if the operation has ended already, or is a collective.
        """
        return self._request.cancel()


def wait_any(requests: Sequence[Request], timeout: float | None = None) -> int:
    """Wait until one of the requests has ended, and return its index.

    That request's wait() has the result or the error. Raises ValueError if there is no request.
    """
    if not requests:
        raise ValueError("there is no request to wait for")
    return _core.wait_any(tuple(request._request for request in requests), timeout)


def wait_all(requests: Iterable[Request], timeout: float | None = None) -> list[Status]:
    """Wait until all have ended. Then return their statuses, or raise the first one's error."""
    requests = list(requests)
    start = time.monotonic()
    left = timeout
    for request in requests:
        try:
            request.wait(left)
        except (OSError, ValueError):
            if not request._request.ended:
                raise
        if timeout is not None:
            left = max(0.0, timeout - (time.monotonic() - start))
    return [request.wait() for request in requests]
