# SPDX-License-Identifier: MIT
"""All that the back end uses of torch.cuda, which is also torch's interface to ROCm.

A GPU is named by its index. Only is_in_use() may be called before the caller has used a GPU.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import TypeAlias

import torch
from torch import Tensor

Stream: TypeAlias = "torch.cuda.Stream"
Event: TypeAlias = "torch.cuda.Event"


def is_in_use() -> bool:
    """It loads no driver."""
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


def current_stream(gpu: int) -> Stream:
    return torch.cuda.current_stream(gpu)


def side_stream(gpu: int) -> Stream:
    """torch takes it from a pool, and runs the callbacks of futures on that of normal priority."""
    return torch.cuda.Stream(gpu, priority=-1)  # type: ignore[no-untyped-call]


def using(stream: Stream) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.stream(stream)


def record(stream: Stream) -> Event:
    event = torch.cuda.Event()  # type: ignore[no-untyped-call]
    event.record(stream)
    return event


def has_passed(event: Event) -> bool:
    return bool(event.query())  # type: ignore[no-untyped-call]


def is_capturing(gpu: int) -> bool:
    """Whether the GPU's current stream is being captured in a graph."""
    with torch.cuda.device(gpu):
        return torch.cuda.is_current_stream_capturing()


def future_after(
    gpu: int, events: Iterable[Event], tensors: list[Tensor]
) -> torch.futures.Future[list[Tensor]]:
    """Return a future that is complete. Streams that use its value first wait for the events.

    A future records its own event on the current stream. A capture must not be left with a stream
    that nothing waits for.
    """
    if is_capturing(gpu):
        stream = current_stream(gpu)
    else:
        stream = torch.cuda.Stream(gpu)  # type: ignore[no-untyped-call]
    for event in events:
        stream.wait_event(event)
    future: torch.futures.Future[list[Tensor]]
    future = torch.futures.Future(devices=[torch.device("cuda", gpu)])
    with using(stream):
        future.set_result(tensors)
    return future
