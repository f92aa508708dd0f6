# SPDX-License-Identifier: MIT
"""Sharing a model's weights between processes."""

from __future__ import annotations

import hashlib
import itertools
import math
import mmap
import os
import pathlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from ._common import Path, choose
from ._memory import tensor_from
from ._region import Region
from ._safetensors import StoredTensor, find_tensors

# The region begins with the model's fingerprint. Its tensors follow, each aligned to this.
_ALIGNMENT = 64
_SAMPLE_BYTES = 4096
# Ctrl-C takes effect between reads.
_READ_BYTES = 16 << 20
_MAP_NORESERVE = 0x4000


class _PrivateMapping(mmap.mmap):
    """The region's own pages, except that a write makes a copy which only this process sees."""

    region: Region


def _with_files(tensors: list[StoredTensor]) -> Iterator[tuple[StoredTensor, int]]:
    for file, group in itertools.groupby(tensors, key=lambda tensor: tensor.file):
        with file.open("rb", buffering=0) as stream:
            yield from ((tensor, stream.fileno()) for tensor in group)


def _default_name(tensors: list[StoredTensor]) -> str:
    """A file that is replaced or changed gives another name."""
    files = [file.stat() for file in dict.fromkeys(tensor.file for tensor in tensors)]
    identity = [(file.st_dev, file.st_ino, file.st_size, file.st_mtime_ns) for file in files]
    return f"safetensors-{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"


def _fingerprint(tensors: list[StoredTensor]) -> bytes:
    """Tell models apart by their layout and the start of each tensor, wherever they lie."""
    digest = hashlib.sha256()
    for tensor, fd in _with_files(tensors):
        digest.update(repr((tensor.name, tensor.dtype, tensor.shape)).encode())
        digest.update(os.pread(fd, min(tensor.nbytes, _SAMPLE_BYTES), tensor.offset))
    return digest.digest()


def _load(memory: memoryview, tensors: list[StoredTensor], offsets: list[int]) -> None:
    for (tensor, fd), offset in zip(_with_files(tensors), offsets, strict=True):
        done = 0
        while done < tensor.nbytes:
            end = min(done + _READ_BYTES, tensor.nbytes)
            count = os.preadv(fd, [memory[offset + done : offset + end]], tensor.offset + done)
            if count == 0:
                raise ValueError(f"{tensor.file} was cut short while it was being read")
            done += count


def _torch_view(mapping: mmap.mmap, tensor: StoredTensor, offset: int) -> Any:
    import torch

    return tensor_from(mapping, getattr(torch, tensor.dtype), tensor.shape, offset)


def _numpy_view(mapping: mmap.mmap, tensor: StoredTensor, offset: int) -> Any:
    import numpy

    try:
        dtype = numpy.dtype(tensor.dtype)
    except TypeError:
        raise TypeError(
            f"{tensor.name} is of {tensor.dtype}, which NumPy has only after importing ml_dtypes"
        ) from None
    read_only = memoryview(mapping).toreadonly()
    return numpy.frombuffer(read_only, dtype, math.prod(tensor.shape), offset).reshape(tensor.shape)


_VIEWS: dict[str, Callable[[mmap.mmap, StoredTensor, int], Any]] = {
    "torch": _torch_view,
    "numpy": _numpy_view,
}


def share_safetensors(
    path: Path | Iterable[Path],
    *,
    framework: Literal["torch", "numpy"] = "torch",
    name: str | None = None,
    node: int | None = None,
    interleave: bool = False,
    persistent: bool = False,
    key: str | None = None,
    socket_dir: Path | None = None,
    strict: bool = False,
    timeout: float | None = None,
) -> dict[str, Any]:
    """Return a model's state dict, in memory that is shared with all processes that do the same.

    The path is a safetensors file, its index, a model's folder, or a list of files. The first
    caller loads them into a region, and the others wait for that. The region is held for as long as
    any of the tensors lives. Give them to `model.load_state_dict(state, assign=True)`, or for a
    Hugging Face model to its class's `from_pretrained(None, config=..., state_dict=state)`.

    No process can change another's weights. NumPy arrays are read-only. torch has no such tensors,
    so a write to one makes a private copy of the pages that it touches.

    Processes meet if they read the same files, or else if they give the same name. The other
    options are those of Region.create_or_attach().

    Raises FileNotFoundError if there is no such file, and ValueError if a file is malformed or the
    name belongs to another model.
    """
    make_view = choose("framework", framework, _VIEWS)
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not paths:
        raise ValueError("the list of safetensors files is empty")
    tensors = list(find_tensors([pathlib.Path(each).expanduser() for each in paths]))
    sizes = (-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)
    *offsets, nbytes = itertools.accumulate(sizes, initial=_ALIGNMENT)
    fingerprint = _fingerprint(tensors)
    name = _default_name(tensors) if name is None else name

    region = Region.create_or_attach(
        name,
        nbytes,
        node=node,
        interleave=interleave,
        persistent=persistent,
        key=key,
        socket_dir=socket_dir,
        strict=strict,
        timeout=timeout,
    )
    try:
        if region.created:
            _load(region.buffer, tensors, offsets)
            region.buffer[: len(fingerprint)] = fingerprint
            region.publish()
        elif region.buffer[: len(fingerprint)] != fingerprint:
            raise ValueError(f"the region {name!r} holds another model than {tensors[0].file}")
        mapping = _PrivateMapping(region.fileno(), nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        mapping.region = region
        return {
            tensor.name: make_view(mapping, tensor, offset)
            for tensor, offset in zip(tensors, offsets, strict=True)
        }
    except BaseException:
        region.close()
        raise
