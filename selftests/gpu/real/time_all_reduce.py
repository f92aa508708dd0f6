# SPDX-License-Identifier: MIT
"""Times an all-reduce between two ranks on one GPU, with berth and with gloo, and a local copy.

It imports the helpers in selftests/python/backend.
"""

import functools
import os
import statistics
import sys
import time

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import pytest
import torch
import torch.distributed as dist
from forked_ranks import init, run
from gpu_ranks import full, is_all, prepare_rank, reason_to_skip

SIZES = 1536, 1 << 20, 16 << 20
CALLS = 5
ROUNDS = 5


def microseconds(operation, tensor):
    """Return the median time of a call, without the first round."""
    times = []
    for _ in range(1 + ROUNDS):
        tensor.fill_(1)
        torch.cuda.synchronize()
        dist.barrier()
        start = time.perf_counter()
        for _ in range(CALLS):
            operation()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / CALLS)
    return statistics.median(times[1:]) * 1e6


def print_row(name, cells):
    print(f"{name:<8}", *(f"{cell:>12}" for cell in cells), flush=True)


def measure(name, rank):
    prepare_rank()
    init("gloo" if name == "gloo" else "berth")
    times = []
    for nbytes in SIZES:
        tensor = full(nbytes // 4, 1)
        operation = functools.partial(dist.all_reduce, tensor)
        if name == "copy":
            operation = functools.partial(tensor.copy_, full(nbytes // 4, 2**CALLS))
        times.append(microseconds(operation, tensor))
        assert is_all(tensor, 2**CALLS)
    if rank == 0:
        print_row(name, [f"{each:.1f}" for each in times])


def main():
    if reason_to_skip():
        print(f"skipped: {reason_to_skip()}")
        return 0
    print(f"Microseconds for float32 tensors, under torch {torch.__version__}")
    print_row("bytes", SIZES)
    status = 0
    for name in "berth", "gloo", "copy":
        try:
            run(lambda rank, _, name=name: measure(name, rank), 2, backend=None)
        except pytest.fail.Exception as failure:
            print(f"{name} failed. {failure}", flush=True)
            status = 1
    return status


sys.exit(main())
