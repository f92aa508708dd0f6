# SPDX-License-Identifier: MIT
"""Arrays and tensors as memory for the library, and the library's memory as arrays and tensors."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from . import _core

if TYPE_CHECKING:
    import torch
    from numpy.typing import DTypeLike, NDArray

Data: TypeAlias = Any
"""A C-contiguous NumPy array, a contiguous CPU tensor, or any other object with a buffer."""

Shape: TypeAlias = int | Sequence[int]
"""A number of elements, or a size for each dimension."""
# For the binding: an object with the buffer protocol, or an owner, an address and a length.
Buffer: TypeAlias = Any

_HOLDS_OBJECTS = "an array of Python objects cannot be shared; send it on a Channel"
_STRUCT_KINDS = {
    **dict.fromkeys("efd", "float"),
    **dict.fromkeys("bhilqn", "int"),
    **dict.fromkeys("BHILQN", "uint"),
}


class Memory(NamedTuple):
    """What the library needs to know of an array."""

    buffer: Buffer
    dtype: str  # by NumPy's and torch's name, such as "float32"
    itemsize: int
    shape: tuple[int, ...]


@functools.lru_cache(maxsize=64)
def dtype_name(dtype: object) -> str:
    """The name of a dtype of torch or NumPy. One with the other byte order has a name like >f4."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def is_tensor(data: object) -> bool:
    return isinstance(data, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_array(data: object) -> bool:
    return isinstance(data, getattr(sys.modules.get("numpy"), "ndarray", ()))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary strided tensor on the CPU or on a GPU."""
    torch = sys.modules["torch"]
    return (
        (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def _fits_storage(tensor: torch.Tensor) -> bool:
    """A storage can be resized under its tensor, as FSDP does to free a parameter."""
    span = tensor.numel()
    if span == 0:
        return True
    if not tensor.is_contiguous():
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    needed = (tensor.storage_offset() + span) * tensor.element_size()
    return bool(needed <= tensor.untyped_storage().nbytes()) and tensor.data_ptr() != 0


def has_plain_storage(tensor: torch.Tensor) -> bool:
    """Whether the tensor's elements lie in its storage, as its strides say."""
    return is_dense(tensor) and _fits_storage(tensor)


def check_storage(tensor: torch.Tensor) -> None:
    """The tensor is dense."""
    if not _fits_storage(tensor):
        raise ValueError(f"the tensor's storage is too small for its shape {tuple(tensor.shape)}")


def tensor_buffer(tensor: torch.Tensor) -> tuple[object, int, int]:
    # The storage, unlike the tensor, keeps its memory if the tensor is given other data.
    return tensor.untyped_storage(), tensor.data_ptr(), tensor.nbytes


def _describe_tensor(tensor: torch.Tensor) -> Memory:
    if not (tensor.is_cpu and is_dense(tensor)):
        raise ValueError(
            "berth needs a dense tensor in CPU memory, not a "
            f"{type(tensor).__name__} of {tensor.dtype} and {tensor.layout} on {tensor.device}"
        )
    check_storage(tensor)
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        raise ValueError("the tensor is not contiguous, or is a conjugate or negative view")
    buffer = tensor_buffer(tensor)
    return Memory(buffer, dtype_name(tensor.dtype), tensor.element_size(), tuple(tensor.shape))


def describe(data: Data) -> Memory:
    if is_tensor(data):
        return _describe_tensor(data)
    if _is_array(data):
        if data.dtype.hasobject:
            raise TypeError(_HOLDS_OBJECTS)
        return Memory(data, dtype_name(data.dtype), data.itemsize, data.shape)
    try:
        view = memoryview(data)
    except TypeError:
        wanted = "a NumPy array, a CPU tensor or a bytes-like object"
        raise TypeError(f"the data must be {wanted}, not {type(data).__name__}") from None
    code = view.format.lstrip("@=<")
    if code == "O":
        raise TypeError(_HOLDS_OBJECTS)
    kind = _STRUCT_KINDS.get(code)
    name = f"{kind}{8 * view.itemsize}" if kind else view.format
    return Memory(view, name, view.itemsize, view.shape or ())


def as_shape(shape: Shape) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    if any(size < 0 for size in sizes):
        raise ValueError(f"the shape {sizes} has a negative size")
    return sizes


def tensor_from(
    buffer: Any, dtype: torch.dtype, shape: Sequence[int], offset: int = 0
) -> torch.Tensor:
    """A tensor that keeps the buffer alive, and whose storage is only its own part of that."""
    import torch

    count = math.prod(shape)
    if count == 0:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    return torch.frombuffer(buffer, dtype=dtype, count=count, offset=offset).view(tuple(shape))


class SharedMemory:
    """Memory that other processes can see: a Region, a Window, or a peer's part of a window.

    It stays mapped for as long as any array, tensor or memoryview of it lives.
    """

    def _view(self) -> _core.View:
        raise NotImplementedError

    @property
    def buffer(self) -> memoryview:
        """All of the memory, as bytes."""
        return memoryview(self._view())

    def _fit(self, itemsize: int, shape: Shape | None, offset: int) -> tuple[int, ...]:
        room = self.buffer.nbytes - offset
        if offset < 0 or room < 0 or itemsize == 0 or offset % min(itemsize & -itemsize, 16):
            raise ValueError(
                f"offset {offset} is outside the {room + offset} bytes, "
                f"or is not aligned for elements of {itemsize} bytes"
            )
        sizes = (room // itemsize,) if shape is None else as_shape(shape)
        if math.prod(sizes) * itemsize > room:
            raise ValueError(
                f"the shape {sizes} needs {math.prod(sizes) * itemsize} bytes, "
                f"but there are {room} after offset {offset}"
            )
        return sizes

    def array(self, dtype: DTypeLike, shape: Shape | None = None, offset: int = 0) -> NDArray[Any]:
        """Return a NumPy array of the memory, which begins at the byte offset.

        Without a shape it has one dimension, and all the elements that fit. Raises ValueError if
        the shape does not fit or the offset is not aligned.
        """
        import numpy

        sizes = self._fit(numpy.dtype(dtype).itemsize, shape, offset)
        return numpy.frombuffer(self.buffer, dtype, math.prod(sizes), offset).reshape(sizes)

    def tensor(
        self, dtype: torch.dtype, shape: Shape | None = None, offset: int = 0
    ) -> torch.Tensor:
        """Return a torch tensor of the memory. The arguments and errors are those of array().

        torch has no read-only tensors. It warns if the memory is read-only, and a write to such a
        tensor crashes the process.
        """
        import torch

        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"a tensor needs a dtype of torch, not {dtype!r}")
        return tensor_from(self._view(), dtype, self._fit(dtype.itemsize, shape, offset), offset)
