# SPDX-License-Identifier: MIT
"""Turns the arguments of torch's collectives into those of the library's.

The library takes one contiguous buffer for the input and one for the output. Any other tensor, and
any list of tensors, goes through a temporary one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .. import _core
from .._memory import has_plain_storage, tensor_buffer

Finish: TypeAlias = Callable[[], None] | None
Buffer: TypeAlias = tuple[object, int, int]

_OPS = {
    ReduceOp.SUM: _core.SUM,
    ReduceOp.PREMUL_SUM: _core.SUM,
    ReduceOp.AVG: _core.AVG,
    ReduceOp.PRODUCT: _core.PROD,
    ReduceOp.MIN: _core.MIN,
    ReduceOp.MAX: _core.MAX,
    ReduceOp.BAND: _core.AND,
    ReduceOp.BOR: _core.OR,
    ReduceOp.BXOR: _core.XOR,
}
_BITWISE = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
_LINEAR = [ReduceOp.SUM, ReduceOp.PREMUL_SUM, ReduceOp.AVG]
_FOR_FLOATS = [*_LINEAR, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
# These give the same bits whether or not the type has a sign.
_WRAPPING = [ReduceOp.SUM, ReduceOp.PRODUCT, *_BITWISE]
_FOR_INTEGERS = [*_WRAPPING, ReduceOp.AVG, ReduceOp.MIN, ReduceOp.MAX]

_TYPES = [
    (torch.float16, _core.F16, _FOR_FLOATS),
    (torch.bfloat16, _core.BF16, _FOR_FLOATS),
    (torch.float32, _core.F32, _FOR_FLOATS),
    (torch.float64, _core.F64, _FOR_FLOATS),
    (torch.complex32, _core.F16, _LINEAR),
    (torch.complex64, _core.F32, _LINEAR),
    (torch.complex128, _core.F64, _LINEAR),
    (torch.int8, _core.I8, _FOR_INTEGERS),
    (torch.uint8, _core.U8, _FOR_INTEGERS),
    (torch.int16, _core.I16, _FOR_INTEGERS),
    (torch.int32, _core.I32, _FOR_INTEGERS),
    (torch.int64, _core.I64, _FOR_INTEGERS),
    (torch.uint16, _core.I16, _WRAPPING),
    (torch.uint32, _core.I32, _WRAPPING),
    (torch.uint64, _core.I64, _WRAPPING),
]
_BOOL_OPS = {
    **dict.fromkeys([ReduceOp.SUM, ReduceOp.MAX, ReduceOp.BOR], _core.OR),
    **dict.fromkeys([ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.BAND], _core.AND),
    ReduceOp.BXOR: _core.XOR,
}
# The library's type and operation, by torch's type and the number of its operation.
_REDUCTIONS = {
    **{(dtype, op.value): (type_, _OPS[op]) for dtype, type_, ops in _TYPES for op in ops},
    **{(torch.bool, op.value): (_core.U8, ours) for op, ours in _BOOL_OPS.items()},
}
_PREMUL_SUM = ReduceOp.PREMUL_SUM.value
_PLAIN_REDUCTIONS = {
    (dtype, hash(ReduceOp(ReduceOp.RedOpType(op)))): reduction
    for (dtype, op), reduction in _REDUCTIONS.items()
    if op != _PREMUL_SUM and not dtype.is_complex
}

# For a list of tensors on one rank, which are combined there first.
_LOCAL_OPS: dict[int, Callable[[Tensor, Tensor], Tensor]] = {
    _core.SUM: torch.add,
    _core.PROD: torch.mul,
    _core.MIN: torch.minimum,
    _core.MAX: torch.maximum,
    _core.AND: torch.bitwise_and,
    _core.OR: torch.bitwise_or,
    _core.XOR: torch.bitwise_xor,
}


class Call(NamedTuple):
    """A function of the binding, its arguments after the communicator, and what remains to do."""

    start: Callable[..., _core.Request]
    arguments: tuple[Any, ...]
    finish: Finish


def is_ready(tensor: Tensor) -> bool:
    """Whether the library can use the tensor's memory as it is."""
    if not has_plain_storage(tensor):
        raise ValueError(
            f"the berth back end takes dense tensors on the CPU or a GPU, not a "
            f"{type(tensor).__name__} of layout {tensor.layout} on {tensor.device}"
        )
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def buffer_of(tensor: Tensor | None) -> Buffer | None:
    return None if tensor is None else tensor_buffer(tensor)


def _new(like: Tensor, count: int) -> Tensor:
    return torch.empty(count, dtype=like.dtype, device=like.device)


def _copy(target: Tensor, source: Tensor) -> None:
    """Like the library's own writes, it is invisible to autograd, on any thread."""
    with torch.inference_mode():
        target.data.copy_(source.view(target.shape))


def _check_types(tensors: Sequence[Tensor], like: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype != like.dtype:
            raise TypeError(f"tensors of {like.dtype} and of {tensor.dtype} are in one collective")
        if not (tensor.is_cpu and like.is_cpu) and tensor.device != like.device:
            raise ValueError(f"tensors on {like.device} and {tensor.device} are in one collective")


def _check_copyable(tensors: Sequence[Tensor], like: Tensor) -> None:
    for tensor in tensors:
        is_ready(tensor)
    _check_types(tensors, like)


def _check_sizes(tensors: Sequence[Tensor], like: Tensor) -> None:
    _check_types(tensors, like)
    if any(tensor.numel() != like.numel() for tensor in tensors):
        sizes = [tensor.numel() for tensor in tensors]
        raise ValueError(f"each tensor must have {like.numel()} elements, not {sizes}")


def check_count(what: str, tensors: Sequence[object], count: int) -> None:
    if len(tensors) != count:
        raise ValueError(f"the {what} must be a list of {count}, not of {len(tensors)}")


def single(what: str, tensors: Sequence[Any]) -> Any:
    check_count(what, tensors, 1)
    return tensors[0]


def _split_into(targets: Sequence[Tensor], flat: Tensor) -> None:
    for target, part in zip(
        targets, flat.split_with_sizes([each.numel() for each in targets]), strict=True
    ):
        _copy(target, part)


def _copy_to_each(targets: Sequence[Sequence[Tensor]], flat: Tensor) -> None:
    for each in targets:
        _split_into(each, flat.view(-1))


def as_input(*tensors: Tensor) -> Tensor:
    """Return the tensors' elements, back to back."""
    if len(tensors) == 1 and is_ready(tensors[0]):
        return tensors[0]
    _check_copyable(tensors, tensors[0])
    flat = _new(tensors[0], sum(tensor.numel() for tensor in tensors))
    with torch.inference_mode():
        for part, tensor in zip(
            flat.split_with_sizes([t.numel() for t in tensors]), tensors, strict=True
        ):
            part.view(tensor.shape).copy_(tensor)
    return flat


def as_output(*tensors: Tensor) -> tuple[Tensor, Finish]:
    """Return room for the tensors' elements, and the function that then copies them there."""
    if len(tensors) == 1 and is_ready(tensors[0]):
        return tensors[0], None
    _check_copyable(tensors, tensors[0])
    flat = _new(tensors[0], sum(tensor.numel() for tensor in tensors))
    return flat, functools.partial(_split_into, tensors, flat)


def _apart(source: Tensor, target: Tensor, in_place_offset: int | None = None) -> Tensor:
    """Return the input, or a copy of it if it overlaps the output in a way that berth refuses."""
    _check_types([source], target)
    offset = source.data_ptr() - target.data_ptr()
    overlaps = -source.nbytes < offset < target.nbytes and offset != in_place_offset
    return source.detach().clone() if overlaps else source


def _reduction(tensor: Tensor, op: ReduceOp) -> tuple[int, int]:
    try:
        return _REDUCTIONS[tensor.dtype, op.op.value]
    except KeyError:
        raise TypeError(f"cannot use ReduceOp.{op.op.name} with {tensor.dtype}") from None


def _scaled(tensor: Tensor, op: ReduceOp) -> Tensor:
    if op.op.value != _PREMUL_SUM:
        return tensor
    # Older releases of torch have no op.factor.
    state: Any = op.__getstate__()
    factor = state[1]
    if isinstance(factor, Tensor):
        # Reading a factor from the GPU would block the host.
        factor = factor.detach().reshape(()) if factor.is_cuda and tensor.is_cuda else factor.item()
    scaled: Tensor = tensor.detach() * factor
    return scaled


def _call(
    start: Callable[..., _core.Request],
    source: Tensor | None,
    target: Tensor | None,
    finish: Finish,
    *,
    reduction: tuple[int, int] = (0, 0),
    root: int = 0,
    counts: tuple[list[int] | None, list[int] | None] = (None, None),
) -> Call:
    either = target if source is None else source
    itemsize = 1 if either is None else either.element_size()
    buffers = buffer_of(source), buffer_of(target)
    return Call(start, (*buffers, itemsize, *reduction, root, *counts), finish)


def _uneven(counts: list[int]) -> list[int] | None:
    return counts if len(set(counts)) > 1 else None


def barrier(finish: Finish) -> Call:
    return Call(_core.barrier, (), finish)


def broadcast(tensors: Sequence[Tensor], root: int, root_tensor: int, rank: int) -> Call:
    tensor = tensors[root_tensor]
    if len(tensors) > 1:
        _check_copyable(tensors, tensor)
        _check_sizes(tensors, tensor)
    is_root = rank == root
    flat = as_input(tensor) if is_root else as_output(tensor)[0]
    others = [[each] for each in tensors if each is not (tensor if is_root else flat)]
    finish = functools.partial(_copy_to_each, others, flat) if others else None
    source, target = (flat, None) if is_root else (None, flat)
    return _call(_core.broadcast, source, target, finish, root=root)


def _combine_locally(tensors: Sequence[Tensor], op: ReduceOp) -> Tensor:
    inputs = [_scaled(as_input(tensor), op) for tensor in tensors]
    if len(inputs) == 1:
        return inputs[0]
    _check_sizes(tensors, tensors[0])
    combine = _LOCAL_OPS.get(_reduction(tensors[0], op)[1])
    if combine is None:
        raise ValueError(f"ReduceOp.{op.op.name} takes one tensor on each rank")
    return functools.reduce(combine, [each.detach().view(-1) for each in inputs])


def share_storage(tensors: Sequence[Tensor]) -> bool:
    """Whether some may overlap. If they were reduced in place, that part would be reduced twice."""
    used = [tensor for tensor in tensors if has_plain_storage(tensor) and tensor.numel()]
    return len({tensor.untyped_storage().data_ptr() for tensor in used}) < len(used)


def allreduce(tensors: Sequence[Tensor], op: ReduceOp, *, on_copy: bool = False) -> Call:
    reduction = _reduction(tensors[0], op)
    flat = _combine_locally(tensors, op)
    if on_copy and flat is tensors[0]:
        flat = flat.detach().clone()
    targets = [[tensor] for tensor in tensors if tensor is not flat]
    finish = functools.partial(_copy_to_each, targets, flat) if targets else None
    return _call(_core.allreduce, flat, flat, finish, reduction=reduction)


def allreduce_in_place(tensors: Sequence[Tensor], op: ReduceOp) -> tuple[Any, ...] | None:
    """Return the binding's arguments, or None if the call needs more than the library does."""
    if len(tensors) != 1:
        return None
    tensor = tensors[0]
    # A ReduceOp's hash is its number, and is the quickest way to read that.
    reduction = _PLAIN_REDUCTIONS.get((tensor.dtype, hash(op)))
    if not reduction or type(tensor) is not Tensor or tensor.layout is not torch.strided:
        return None
    if not tensor.is_cpu or tensor.is_nested or not tensor.is_contiguous() or tensor.is_neg():
        return None
    storage, nbytes = tensor.untyped_storage(), tensor.nbytes
    address = tensor.data_ptr()
    if not address or address + nbytes > storage.data_ptr() + storage.nbytes():
        return None
    buffer = storage, address, nbytes
    return buffer, buffer, 0, *reduction


def reduce(tensors: Sequence[Tensor], op: ReduceOp, root: int, rank: int) -> Call:
    tensor = single("input", tensors)
    reduction = _reduction(tensor, op)
    source = _scaled(as_input(tensor), op)
    target, finish = as_output(tensor) if rank == root else (None, None)
    return _call(_core.reduce, source, target, finish, reduction=reduction, root=root)


def allgather_single(output: Tensor, tensor: Tensor, rank: int) -> Call:
    target, finish = as_output(output)
    source = _apart(as_input(tensor), target, rank * tensor.nbytes)
    return _call(_core.allgather, source, target, finish)


def allgather(outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], size: int) -> Call:
    """Each list of outputs has a tensor for each input of each rank."""
    check_count("output", outputs[0], size * len(inputs))
    sizes = [tensor.numel() for tensor in outputs[0]]
    for each in outputs:
        _check_copyable(each, inputs[0])
        if [tensor.numel() for tensor in each] != sizes:
            raise ValueError("the lists of outputs have tensors of different sizes")
    counts = [sum(sizes[at : at + len(inputs)]) for at in range(0, len(sizes), len(inputs))]
    flat = _new(inputs[0], sum(counts))
    finish = functools.partial(_copy_to_each, outputs, flat)
    return _call(_core.allgather, as_input(*inputs), flat, finish, counts=(None, _uneven(counts)))


def gather(outputs: Sequence[Tensor] | None, tensor: Tensor, root: int) -> Call:
    """Only the root has outputs."""
    source = as_input(tensor)
    if outputs is None:
        return _call(_core.gather, source, None, None, root=root)
    if len(outputs) > 1:
        _check_sizes(outputs, tensor)
    target, finish = as_output(*outputs)
    source = _apart(source, target, root * tensor.nbytes)
    return _call(_core.gather, source, target, finish, root=root)


def scatter(output: Tensor, inputs: Sequence[Tensor] | None, root: int) -> Call:
    """Only the root has inputs."""
    target, finish = as_output(output)
    if inputs is None:
        return _call(_core.scatter, None, target, finish, root=root)
    _check_sizes(inputs, output)
    return _call(_core.scatter, _apart(as_input(*inputs), target), target, finish, root=root)


def reduce_scatter(output: Tensor, inputs: Sequence[Tensor], op: ReduceOp, rank: int) -> Call:
    """There is one input for each rank, or a single one with equal parts."""
    reduction = _reduction(output, op)
    target, finish = as_output(output)
    source = _apart(_scaled(as_input(*inputs), op), target, -rank * output.nbytes)
    # The counts are of the type that is reduced, of which a complex number has two.
    counts = _uneven([tensor.numel() * (1 + tensor.is_complex()) for tensor in inputs])
    return _call(
        _core.reduce_scatter, source, target, finish, reduction=reduction, counts=(counts, None)
    )


def _counts_of_rows(tensor: Tensor, splits: Sequence[int], size: int) -> list[int] | None:
    if tensor.dim() == 0 or (not splits and tensor.size(0) % size):
        raise ValueError(f"dimension 0 of {tuple(tensor.shape)} cannot be split among {size} ranks")
    if splits and sum(splits) != tensor.size(0):
        raise ValueError(f"the split sizes {list(splits)} do not add up to {tensor.size(0)}")
    return [rows * math.prod(tensor.shape[1:]) for rows in splits] or None


def alltoall_single(
    output: Tensor,
    tensor: Tensor,
    output_splits: Sequence[int],
    input_splits: Sequence[int],
    size: int,
) -> Call:
    sent = _counts_of_rows(tensor, input_splits, size)
    received = _counts_of_rows(output, output_splits, size)
    target, finish = as_output(output)
    source = _apart(as_input(tensor), target)
    return _call(_core.alltoall, source, target, finish, counts=(sent, received))


def alltoall(outputs: Sequence[Tensor], inputs: Sequence[Tensor], size: int) -> Call:
    check_count("input", inputs, size)
    check_count("output", outputs, size)
    target, finish = as_output(*outputs)
    counts = [each.numel() for each in inputs], [each.numel() for each in outputs]
    return _call(_core.alltoall, _apart(as_input(*inputs), target), target, finish, counts=counts)
