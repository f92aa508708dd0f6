# SPDX-License-Identifier: MIT
"""The collectives of a communicator."""

import contextlib
import errno
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, TypeAlias

from . import _core
from ._common import Resource, check_timeout, choose
from ._memory import Buffer, Data, describe
from ._request import Request

Op: TypeAlias = Literal["sum", "min", "max", "avg", "prod", "and", "or", "xor"]
"""How a reduction combines values. The last three are bitwise, and take only integers."""

OPS = {
    "sum": _core.SUM,
    "min": _core.MIN,
    "max": _core.MAX,
    "avg": _core.AVG,
    "prod": _core.PROD,
    "and": _core.AND,
    "or": _core.OR,
    "xor": _core.XOR,
}
TYPES = {
    "float16": _core.F16,
    "bfloat16": _core.BF16,
    "float32": _core.F32,
    "float64": _core.F64,
    "int8": _core.I8,
    "uint8": _core.U8,
    "int16": _core.I16,
    "int32": _core.I32,
    "int64": _core.I64,
}


def _arguments(
    data: Data | None, out: Data | None, op: Op | None
) -> tuple[Buffer | None, Buffer | None, int, int, int]:
    """Return the input, the output, the bytes in an element, the type and the operation."""
    source = None if data is None else describe(data)
    target = source if out is data else None if out is None else describe(out)
    either = source or target
    if either is None:
        raise TypeError("a collective needs an array, not None")
    if source and target and source.dtype != target.dtype:
        raise TypeError(f"the input is of {source.dtype}, but the output of {target.dtype}")
    if op is not None and either.dtype not in TYPES:
        raise TypeError(f"berth reduces {', '.join(TYPES)}, and not {either.dtype}")
    return (
        source.buffer if source else None,
        target.buffer if target else None,
        either.itemsize,
        0 if op is None else TYPES[either.dtype],
        0 if op is None else choose("op", op, OPS),
    )


class Collectives(Resource):
    """All ranks must call the same collectives in the same order.

    A collective writes its result into the caller's array. If one rank's arguments are invalid, or
    disagree with another's, the call raises ValueError or TypeError on all ranks, and the
    communicator stays usable. Once a rank is gone, every collective raises.

    Reductions take float16, bfloat16, float32, float64, uint8 and the signed integers, and give
    every rank the same bits. The other collectives move data of any type.

    Each collective has a form that begins with "i", which returns a Request at once. Any number of
    those may be in flight. If a blocking one times out or is interrupted, it goes on in the
    background. Until resume() has finished it, another raises OSError with EBUSY.
    """

    rank: int
    _unfinished: Request | None = None

    def _check_finished(self) -> None:
        if self._unfinished is not None:
            raise OSError(errno.EBUSY, "a collective is still in progress; call resume() first")

    @contextlib.contextmanager
    def _checking_arguments(self) -> Iterator[None]:
        """An exception within it makes the next collective fail on the other ranks too."""
        self._check_finished()
        try:
            yield
        except Exception:
            _core.refuse_collective(self._handle)
            raise

    def _checked(self, timeout: float | None) -> float | None:
        if timeout is not None:
            with self._checking_arguments():
                check_timeout(timeout)
        return timeout

    def _start(
        self,
        start: Callable[..., _core.Request],
        data: Data | None,
        out: Data | None,
        op: Op | None = None,
        root: int = 0,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
    ) -> Request:
        # This is _checking_arguments(), which would cost as much as a short collective.
        self._check_finished()
        try:
            arguments = _arguments(data, out, op)
            counts = [None if each is None else list(each) for each in (send_counts, recv_counts)]
        except Exception:
            _core.refuse_collective(self._handle)
            raise
        return Request(start(self._handle, *arguments, root, *counts))

    def _finish(self, timeout: float | None, request: Request) -> None:
        try:
            request._request.wait(timeout)
        except BaseException:
            if not (self.closed or request._request.ended):
                self._unfinished = request
            raise

    def resume(self, timeout: float | None = None) -> None:
        """Wait for the collective that timed out or was interrupted, if there is one."""
        request, self._unfinished = self._unfinished, None
        if request is not None:
            self._finish(timeout, request)

    def ibarrier(self) -> Request:
        """Start barrier(), and return its request."""
        self._check_finished()
        return Request(_core.barrier(self._handle))

    def barrier(self, *, timeout: float | None = None) -> None:
        """Wait until all ranks have called it."""
        self._finish(self._checked(timeout), self.ibarrier())

    def ibroadcast(self, data: Data, root: int = 0) -> Request:
        """Start broadcast(), and return its request."""
        source, target = (data, None) if root == self.rank else (None, data)
        return self._start(_core.broadcast, source, target, root=root)

    def broadcast(self, data: Data, root: int = 0, *, timeout: float | None = None) -> None:
        """Copy the root's data into that of every other rank."""
        self._finish(self._checked(timeout), self.ibroadcast(data, root))

    def iallreduce(self, data: Data, op: Op = "sum", *, out: Data | None = None) -> Request:
        """Start allreduce(), and return its request."""
        return self._start(_core.allreduce, data, data if out is None else out, op)

    def allreduce(
        self, data: Data, op: Op = "sum", *, out: Data | None = None, timeout: float | None = None
    ) -> None:
        """Combine all ranks' data, element by element. By default the result replaces the data."""
        self._finish(self._checked(timeout), self.iallreduce(data, op, out=out))

    def ireduce(
        self, data: Data, op: Op = "sum", root: int = 0, *, out: Data | None = None
    ) -> Request:
        """Start reduce(), and return its request."""
        target = None if root != self.rank else data if out is None else out
        return self._start(_core.reduce, data, target, op, root)

    def reduce(
        self,
        data: Data,
        op: Op = "sum",
        root: int = 0,
        *,
        out: Data | None = None,
        timeout: float | None = None,
    ) -> None:
        """Like allreduce(), but only the root gets the result."""
        self._finish(self._checked(timeout), self.ireduce(data, op, root, out=out))

    def iallgather(self, data: Data, out: Data, *, counts: Sequence[int] | None = None) -> Request:
        """Start allgather(), and return its request."""
        return self._start(_core.allgather, data, out, recv_counts=counts)

    def allgather(
        self,
        data: Data,
        out: Data,
        *,
        counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Fill `out` with all ranks' data, in rank order.

        If their lengths differ, counts has the number of elements of each rank.
        """
        self._finish(self._checked(timeout), self.iallgather(data, out, counts=counts))

    def igather(self, data: Data, out: Data | None, root: int = 0) -> Request:
        """Start gather(), and return its request."""
        return self._start(_core.gather, data, out if root == self.rank else None, root=root)

    def gather(
        self, data: Data, out: Data | None, root: int = 0, *, timeout: float | None = None
    ) -> None:
        """Fill the root's `out` with all ranks' data, in rank order. The others may pass None."""
        self._finish(self._checked(timeout), self.igather(data, out, root))

    def iscatter(self, data: Data | None, out: Data, root: int = 0) -> Request:
        """Start scatter(), and return its request."""
        return self._start(_core.scatter, data if root == self.rank else None, out, root=root)

    def scatter(
        self, data: Data | None, out: Data, root: int = 0, *, timeout: float | None = None
    ) -> None:
        """Fill `out` with this rank's equal part of the root's data.

        The other ranks may pass None as their data.
        """
        self._finish(self._checked(timeout), self.iscatter(data, out, root))

    def ireduce_scatter(
        self, data: Data, out: Data, op: Op = "sum", *, counts: Sequence[int] | None = None
    ) -> Request:
        """Start reduce_scatter(), and return its request."""
        return self._start(_core.reduce_scatter, data, out, op, send_counts=counts)

    def reduce_scatter(
        self,
        data: Data,
        out: Data,
        op: Op = "sum",
        *,
        counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Combine all ranks' data, and give each rank its part of the result.

        If the parts differ in length, counts has the number of elements for each rank.
        """
        self._finish(self._checked(timeout), self.ireduce_scatter(data, out, op, counts=counts))

    def ialltoall(
        self,
        data: Data,
        out: Data,
        *,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
    ) -> Request:
        """Start alltoall(), and return its request."""
        return self._start(
            _core.alltoall, data, out, send_counts=send_counts, recv_counts=recv_counts
        )

    def alltoall(
        self,
        data: Data,
        out: Data,
        *,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Send each rank its part of the data, and fill `out` with theirs, in rank order.

        If the parts differ in length, the counts have the number of elements for each rank.
        """
        self._finish(
            self._checked(timeout),
            self.ialltoall(data, out, send_counts=send_counts, recv_counts=recv_counts),
        )
