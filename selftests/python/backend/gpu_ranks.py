# SPDX-License-Identifier: MIT
"""Runs a test on ranks that share a GPU: the stand-in's or, with BERTH_TEST_GPU=real, the host's.

A parent must not start the driver, or its ranks could not. So only the ranks use torch.cuda.
"""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import time
from pathlib import Path

import forked_ranks
import pytest
import stand_in_torch
import torch
from forked_ranks import init, on_ranks

IS_REAL = os.environ.get("BERTH_TEST_GPU") == "real"
STAND_IN = Path(os.environ.get("BUILD", "build"), "stand_in/cuda/libcuda.so.1").absolute()
# The first is staged in host memory, and the second goes between the GPUs.
COUNTS = 6, 60_000
ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "GPU_MAX_HW_QUEUES": "1"}
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
REPORT_SECONDS = 5
MIN_RANK_SECONDS = 6

needs_real_gpu = pytest.mark.skipif(not IS_REAL, reason="it needs a real GPU")


@pytest.fixture(autouse=True)
def end_in_time(request, monkeypatch):
    """The packed run stops pytest at BERTH_TEST_END, and pytest reports failures only at its end.

    The last test may take all the time that is left.
    """
    if "BERTH_TEST_END" not in os.environ:
        return
    seconds = int(os.environ["BERTH_TEST_END"]) - time.time() - REPORT_SECONDS
    if seconds < MIN_RANK_SECONDS:
        pytest.fail("The run had no time left for this test.", pytrace=False)
    if request.node is not request.session.items[-1]:
        seconds = min(seconds, forked_ranks.DEADLINE)
    monkeypatch.setattr(forked_ranks, "DEADLINE", seconds)


def _use_given_gpus():
    """run.sh hides the variables, which on a shared host say which GPUs may be used."""
    for vendor in "CUDA", "HIP", "ROCR":
        if (given := os.environ.get(f"BERTH_TEST_{vendor}_VISIBLE_DEVICES")) is not None:
            os.environ[f"{vendor}_VISIBLE_DEVICES"] = given


def _exit_with_gpu_status():
    os._exit(not torch.cuda.is_available())


@functools.cache
def reason_to_skip():
    if IS_REAL:
        _use_given_gpus()
        trial = multiprocessing.get_context("fork").Process(target=_exit_with_gpu_status)
        trial.start()
        trial.join()
        return "torch finds no GPU" if trial.exitcode else None
    if not torch.version.cuda:
        return "this torch was built without CUDA"
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1")
        return "torch would load this host's driver beside the stand-in; use make check-gpu"
    return None if STAND_IN.exists() else "there is no stand-in driver; run make stand-ins"


def prepare_rank():
    if not IS_REAL:
        stand_in_torch.install(STAND_IN)
    elif setting := os.environ.get("PYTORCH_CUDA_ALLOC_CONF"):
        # torch may have read the variable before the fork.
        torch._C._accelerator_setAllocatorSettings(setting)


def _warm_up():
    """Some tests hold up a stream on purpose, and must then make no call that waits for it.

    A kernel's first launch does so, and CUDA allows an allocation to. torch keeps the freed blocks.
    """
    blocks = [torch.empty(1 << 18, device="cuda") for _ in range(8)]
    tensor = blocks[0][:4].zero_().fill_(1).clone()
    tensor[::2].copy_(tensor[::2].contiguous() * 2 + 1)
    tensor.add_(tensor * 2 + tensor)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()


def on_gpu(size, *, backend="berth", bound=True, environment=None, **options):
    """As on_ranks(). Without a back end, the test starts CUDA and makes the group itself."""

    def decorate(function):
        @functools.wraps(function)
        def be_rank(rank, size, **arguments):
            os.environ.update(environment or {})
            prepare_rank()
            if backend:
                _warm_up()
                init(backend, device_id=torch.device("cuda", 0) if bound else None)
            function(rank, size, **arguments)

        skip = pytest.mark.skipif(bool(reason_to_skip()), reason=reason_to_skip() or "")
        return skip(on_ranks(size, backend=None, **options)(be_rank))

    return decorate


def full(count, value, dtype=torch.float32):
    """Unlike a copy from the CPU, it does not wait for the stream."""
    return torch.empty(count, dtype=dtype, device="cuda").fill_(value)


def is_all(tensor, value):
    return bool((tensor.cpu() == value).all())


def delay_stream():
    """What is queued next runs late, so that a missing dependency gives a wrong result."""
    torch.cuda._sleep(100_000_000)
