# SPDX-License-Identifier: MIT
"""The exchange: tokens go from attention ranks to their experts on FFN ranks, and back."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from . import _core
from ._comm import Communicator
from ._common import Resource, choose, index_of, renaming
from ._memory import Buffer, Data, Memory, describe, dtype_name

_ROW_TYPES = {"bfloat16": _core.BF16, "float16": _core.F16, "float32": _core.F32}
_ROW_ALIGNMENT = 512
_SCALE_BYTES = 4
_FP8_BLOCK = 128


@dataclass(frozen=True, kw_only=True)
class ExchangeShape:
    """What all ranks of an exchange agree on."""

    sessions: int
    """The number of attention ranks. All other ranks are FFN ranks."""
    hidden: int
    """The values in a token."""
    experts: int
    """The routed experts in a layer."""
    top_k: int
    """How many of them a token goes to."""
    batch: int
    """The most tokens in a round."""
    dtype: object = "bfloat16"
    """bfloat16, float16 or float32, by name or as a dtype of torch or NumPy."""
    micro_batches: int = 1
    """How many rounds an attention rank may have in flight."""
    shared_experts: int = 0
    """Experts that every token goes to. They are numbered after the routed ones."""
    int8: bool = False
    """Tokens reach the experts as int8, with a scale for each row."""
    fp8: bool = False
    """Tokens reach the experts as float8_e4m3fn, with a scale for each 128 values."""
    every_slot: bool = False
    """A token is sent once for each of its experts, not for each rank. Smoothing needs this."""
    ffn_sum: bool = False
    """FFN ranks apply the weights and sum, so that fewer rows return. dispatch() takes those."""
    newcomers: bool = False
    """A new process can take the place of a rank that is gone, while the others keep serving.

    It calls join(running=True) with that rank's number, and makes its end as the others did.
    sessions may then count spare ones too, which have the numbers after the last rank's.
    """

    @property
    def max_rows(self) -> int:
        """The most rows that an FFN rank can get in one batch."""
        return self.sessions * self.batch * (self.top_k + self.shared_experts)


@dataclass(frozen=True)
class Batch:
    """The rows that an FFN rank has been given, sorted by expert."""

    rows: Data
    """The used part of the array that was given to batch()."""
    groups: list[tuple[int, int]]
    """Each local expert that has rows, in order, with its number of rows."""
    resent: bool
    """Whether it is an extra batch of earlier rounds, after a rank was lost or replaced."""
    scales: Sequence[float] | None
    """With int8, the scale of each row. With fp8, a scale for each 128 values, row after row."""
    sessions: Sequence[int]
    """The session that each row came from. This and the other sequences are flat memoryviews."""
    micro_batches: Sequence[int]
    """Each row's micro-batch."""
    layers: Sequence[int]
    """Each row's layer."""
    tokens: Sequence[int]
    """The index of each row's token in its round."""
    slots: Sequence[int]
    """Which of its token's experts each row is for."""


def _table(name: str, data: Data, dtype: str, rows: int | None, columns: int | None) -> Memory:
    """Describe a two-dimensional argument. None allows any size."""
    memory = describe(data)
    if memory.dtype != dtype:
        raise TypeError(f"{name} must be of {dtype}, not {memory.dtype}")
    wanted = rows, columns
    if len(memory.shape) != len(wanted) or any(
        size not in (None, actual) for size, actual in zip(wanted, memory.shape, strict=True)
    ):
        sizes = ", ".join("any" if size is None else str(size) for size in wanted)
        raise ValueError(f"{name} must have the shape ({sizes}), not {memory.shape}")
    return memory


def _stride(row_bytes: int) -> int:
    return -(-row_bytes // _ROW_ALIGNMENT) * _ROW_ALIGNMENT


def _sent_bytes(shape: ExchangeShape, row_bytes: int) -> int:
    """The size of a token on its way to an FFN rank."""
    if shape.fp8:
        return shape.hidden + _SCALE_BYTES * -(-shape.hidden // _FP8_BLOCK)
    return shape.hidden + _SCALE_BYTES if shape.int8 else row_bytes


class _Exchange(Resource):
    def __init__(
        self,
        comm: Communicator,
        shape: ExchangeShape,
        mode: int,
        ffn_options: tuple[int, int, int, int],
        timeout: float | None,
    ) -> None:
        with comm._checking_arguments():
            self.shape: ExchangeShape = shape
            """The shape that it was made with."""
            self._dtype = dtype_name(shape.dtype)
            row_type = choose("dtype", self._dtype, _ROW_TYPES)
            row_bytes = shape.hidden * (4 if row_type == _core.F32 else 2)
            sizes = (
                shape.sessions,
                shape.micro_batches,
                shape.batch,
                shape.top_k + shape.shared_experts,
                shape.experts + shape.shared_experts,
                _stride(_sent_bytes(shape, row_bytes)),
                _stride(row_bytes),
            )
            flags, *placement = ffn_options
            flags |= _core.EXCHANGE_INT8 if shape.int8 else 0
            flags |= _core.EXCHANGE_FP8 if shape.fp8 else 0
            flags |= _core.EXCHANGE_EVERY_SLOT if shape.every_slot else 0
            flags |= _core.EXCHANGE_FFN_SUM if shape.ffn_sum else 0
            options = flags, shape.hidden, row_type, shape.shared_experts, *placement
            context = mode, sizes, _core.SCHED_NEWCOMERS if shape.newcomers else 0
            unfinished = comm._unfinished_exchange.pop(context, None)
        with renaming(BERTH_SCHED_NEWCOMERS="newcomers=True"):
            super().__init__(unfinished or _core.exchange_create(comm._handle, *context, timeout))
        try:
            with renaming(BERTH_SCHED_NEWCOMERS="newcomers=True", BERTH_EXCHANGE_FFN_SUM="ffn_sum"):
                _core.exchange_init(self._handle, options, timeout)
        except BaseException as error:
            has_failed = isinstance(error, OSError | ValueError | TypeError)
            if has_failed and not isinstance(error, TimeoutError):
                self.close()
            else:
                comm._unfinished_exchange[context] = self._handle
            raise

    def lost_ranks(self) -> list[int]:
        """Return the other side's ranks that this end's calls have found to be gone.

        A rank is listed until it is replaced.
        """
        return [rank for rank, is_gone in _core.exchange_peers(self._handle) if is_gone]


class AttentionExchange(_Exchange):
    """An attention rank's end of an exchange. Making the ends is a collective.

    After a timeout, repeat the call with the same arguments.

    If an FFN rank dies or leaves, its rows go to the replicas that the placement gives, also for
    the rounds in flight. If an expert has no replica left, the exception names it. If the shape
    has newcomers, repeating that call then waits for one.
    """

    def __init__(
        self, comm: Communicator, shape: ExchangeShape, *, timeout: float | None = None
    ) -> None:
        super().__init__(comm, shape, _core.SCHED_ATTENTION, (0, 0, 0, 0), timeout)

    def _weights(self, weights: Data | None, rows: int, is_needed: bool) -> Buffer | None:
        if (weights is not None) != is_needed:
            call = "dispatch()" if self.shape.ffn_sum else "combine()"
            raise ValueError(f"with ffn_sum={self.shape.ffn_sum}, give the weights to {call} alone")
        if weights is None:
            return None
        return _table("weights", weights, "float32", rows, self.shape.top_k).buffer

    def dispatch(
        self,
        tokens: Data,
        experts: Data,
        *,
        weights: Data | None = None,
        layer: int = 0,
        placement: Data | None = None,
        smoothing: Data | None = None,
        timeout: float | None = None,
    ) -> None:
        """Start a round. Each row of tokens goes to the top_k experts in its int32 row of experts.

        An expert of -1 is padding: that slot is sent nowhere and left out of the sum.

        By default, expert E is local expert E // N on FFN rank number E % N, of the N there are. A
        placement overrides that with an int32 row for each expert: its number of replicas, and then
        a rank and a local expert for each. With int8 or fp8, smoothing may have a float32 row of
        factors for each expert. The weights are those of combine(), if the shape has ffn_sum.

        Raises OSError with EBUSY if all micro-batches are in flight.
        """
        shape = self.shape
        rows = _table("tokens", tokens, self._dtype, None, shape.hidden)
        count = rows.shape[0]
        ids = _table("experts", experts, "int32", count, shape.top_k)
        all_experts = shape.experts + shape.shared_experts
        table, factors, replicas = None, None, 0
        if placement is not None:
            table, _, _, (_, columns) = _table("placement", placement, "int32", all_experts, None)
            replicas, rest = divmod(columns - 1, 2)
            if rest or replicas < 1:
                raise ValueError(f"placement must have 1 + 2 x replicas columns, not {columns}")
        if smoothing is not None:
            if not shape.every_slot:
                raise ValueError("smoothing needs a shape with every_slot, and int8 or fp8")
            factors = _table("smoothing", smoothing, "float32", all_experts, shape.hidden).buffer
        buffers = rows.buffer, ids.buffer, self._weights(weights, count, shape.ffn_sum)
        _core.exchange_dispatch(
            self._handle, *buffers, table, factors, count, layer, replicas, timeout
        )

    def combine(self, weights: Data | None, out: Data, *, timeout: float | None = None) -> None:
        """Wait for the oldest round, and write a row of `out` for each of its tokens.

        That is the sum of its experts' results times its float32 row of weights, plus the shared
        experts' results. If the shape has ffn_sum, the weights here are None.

        Raises OSError with EBADMSG if an FFN rank lacked the expert or the layer of a row.
        """
        rows = _table("out", out, self._dtype, None, self.shape.hidden)
        factors = self._weights(weights, rows.shape[0], not self.shape.ffn_sum)
        _core.exchange_combine(self._handle, factors, rows.buffer, rows.shape[0], timeout)


class FfnExchange(_Exchange):
    """An FFN rank's end of an exchange. Making the ends is a collective.

    With layers, a batch's groups are numbered layer * local_experts + expert. By default a batch
    has a round of every session. With group_size it has those of any complete groups of that many
    sessions, and with asynchronous those of any sessions that are ready.
    """

    def __init__(
        self,
        comm: Communicator,
        shape: ExchangeShape,
        *,
        local_experts: int | None = None,
        layers: int | None = None,
        group_size: int | None = None,
        asynchronous: bool = False,
        timeout: float | None = None,
    ) -> None:
        flags = _core.EXCHANGE_ASYNC if asynchronous else 0
        options = flags, local_experts or 0, layers or 0, group_size or 0
        super().__init__(comm, shape, _core.SCHED_FFN, options, timeout)

    def batch(self, out: Data, *, timeout: float | None = None) -> Batch:
        """Wait for rounds, copy their rows to `out`, and return a description of them.

        `out` has shape.max_rows rows. With fp8 its type is float8_e4m3fn, or uint8 for those bytes.
        Until return_results() has been called, another batch raises OSError with EBUSY.

        Once a session is gone and its last round has been taken, it raises until drop() is called.
        With no session left it raises OSError with ENOTCONN. If the shape has newcomers, repeating
        the call then waits for one.
        """
        dtype = "int8" if self.shape.int8 else self._dtype
        if self.shape.fp8:
            dtype = "uint8" if describe(out).dtype == "uint8" else "float8_e4m3fn"
        packed = _table("out", out, dtype, self.shape.max_rows, self.shape.hidden)
        rows, resent, groups, scales, *tables = _core.exchange_batch(
            self._handle, packed.buffer, timeout
        )
        return Batch(
            out[:rows],
            list(struct.iter_unpack("qq", groups or b"")),
            resent,
            memoryview(scales or b"").cast("f") if self.shape.int8 or self.shape.fp8 else None,
            *(memoryview(table or b"").cast("i") for table in tables),
        )

    def return_results(self, results: Data, *, timeout: float | None = None) -> None:
        """Send a row of results for each row of the last batch."""
        rows = _table("results", results, self._dtype, None, self.shape.hidden)
        _core.exchange_return(self._handle, rows.buffer, rows.shape[0], timeout)

    def drop(self, rank: int | None = None) -> None:
        """Stop waiting for an attention rank, or by default for all that have made a call fail."""
        _core.exchange_drop(self._handle, index_of("rank", rank))
