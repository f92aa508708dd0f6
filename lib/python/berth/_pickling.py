# SPDX-License-Identifier: MIT
"""Pickling with arrays and tensors out of band. NumPy does that itself, and torch does not."""

from __future__ import annotations

import copyreg
import io
import pickle
import sys
from typing import TYPE_CHECKING, Any

from . import _core
from ._memory import check_storage, is_dense, tensor_from

if TYPE_CHECKING:
    import torch

PROTOCOL = 5
_WITHOUT_TENSORS = frozenset([bytes, str, int, float, bool, type(None)])


def rebuild_tensor(buffer: Any, dtype: str, shape: list[int], requires_grad: bool) -> torch.Tensor:
    import torch

    view = memoryview(buffer)
    if view.readonly:
        # torch would warn that it has no read-only tensors. The caller has asked for this one.
        buffer = _core.view_of(view)
    return tensor_from(buffer, getattr(torch, dtype), shape).requires_grad_(requires_grad)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if tensor.__dict__ or not (tensor.is_cpu and is_dense(tensor)):
        return tensor.__reduce_ex__(PROTOCOL)  # type: ignore[no-untyped-call]
    check_storage(tensor)
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    buffer = pickle.PickleBuffer(_core.view_of((dense, dense.data_ptr(), dense.nbytes)))
    dtype = str(tensor.dtype).removeprefix("torch.")
    return rebuild_tensor, (buffer, dtype, list(tensor.shape), tensor.requires_grad)


def to_parts(message: object) -> list[Any]:
    """Return the pickle, followed by its buffers."""
    parts: list[Any] = [None]
    torch = sys.modules.get("torch")
    if torch is None or type(message) in _WITHOUT_TENSORS:
        parts[0] = pickle.dumps(message, PROTOCOL, buffer_callback=parts.append)
        return parts
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, PROTOCOL, buffer_callback=parts.append)
    pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_tensor}
    pickler.dump(message)
    parts[0] = stream.getvalue()
    return parts


def from_parts(parts: list[Any]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])
