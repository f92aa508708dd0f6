# SPDX-License-Identifier: MIT
"""Runs torch's CUDA tensors on the stand-in driver, which CUDA's runtime cannot use.

The tensors are torch's own, on the device "cuda", and the host faults if it touches their memory.
This replaces what is below them:

- A few operators are queued on the current stream, where they run on the CPU. The first use of each
  with a given type and layout waits for all streams, as the loading of a kernel does.
- The allocator gives freed memory to the next tensor of that size on the same stream, at once.
- Streams, events and graphs are the stand-in's.
- A future with devices records an event when it is set, and wait() makes the stream wait for it.

A process uses one GPU. Call install() in a forked rank, since it cannot be undone.
"""

import collections
import contextlib
import ctypes
import functools
import os
import threading
import time
import traceback
import warnings
import weakref
from ctypes import byref, c_int, c_size_t, c_void_p

import torch
from torch.utils._pytree import tree_map_only

GPUS = 2
OPERATORS = "copy_ fill_.Scalar zero_ add.Tensor add_.Tensor mul.Tensor".split()
HEAP_BYTES = 128 << 20
PIECE_BYTES = 2 << 20
SCRATCH_BYTES = 4 << 30
NOT_READY = 600
CYCLES_PER_SECOND = 1e9

_driver = None
_gpu = 0
_local = threading.local()
_streams = {}
# The driver holds only the addresses of these.
_host_functions = []
_library = torch.library.Library("aten", "IMPL")


@functools.cache
def _context():
    context = c_void_p()
    assert _driver.cuInit(0) == 0 and _driver.cuDevicePrimaryCtxRetain(byref(context), _gpu) == 0
    return context


def _call(name, *arguments, may_give=0):
    """A plain number is passed as a pointer or a size."""
    assert _driver.cuCtxSetCurrent(_context()) == 0
    code = getattr(_driver, name)(*(c_size_t(a) if isinstance(a, int) else a for a in arguments))
    if code not in (0, may_give):
        raise RuntimeError(f"{name} gave {code}")
    return code


def _make(name, *arguments):
    made = c_void_p()
    _call(name, byref(made), *arguments)
    return made.value


class Event:
    def __init__(self):
        self.handle = _make("cuEventCreate", 2)
        weakref.finalize(self, _call, "cuEventDestroy_v2", self.handle).atexit = False

    def record(self, stream=None):
        _call("cuEventRecord", self.handle, (stream or current_stream()).cuda_stream)

    def query(self):
        return _call("cuEventQuery", self.handle, may_give=NOT_READY) == 0


class Stream:
    def __init__(self, device=None, priority=0, *, is_default=False):
        self.cuda_stream = 0 if is_default else _make("cuStreamCreate", 1)
        _streams[self.cuda_stream] = self

    def wait_event(self, event):
        _call("cuStreamWaitEvent", self.cuda_stream, event.handle, 0)

    def query(self):
        return _call("cuStreamQuery", self.cuda_stream, may_give=NOT_READY) == 0

    def synchronize(self):
        while not self.query():
            time.sleep(0.0005)


def current_stream(device=None):
    return getattr(_local, "stream", None) or _streams.get(0) or Stream(is_default=True)


@contextlib.contextmanager
def stream(chosen):
    previous, _local.stream = current_stream(), chosen
    try:
        yield
    finally:
        _local.stream = previous


def synchronize(device=None):
    for each in list(_streams.values()):
        each.synchronize()


def is_current_stream_capturing():
    status = c_int()
    _call("cuStreamIsCapturing", current_stream().cuda_stream, byref(status))
    return status.value != 0


class CUDAGraph:
    def replay(self):
        _call("cuGraphLaunch", self.handle, current_stream().cuda_stream)


@contextlib.contextmanager
def graph(target):
    synchronize()
    captured = c_void_p()
    with stream(Stream()):
        _call("cuStreamBeginCapture_v2", current_stream().cuda_stream, 0)
        try:
            yield
        finally:
            _call("cuStreamEndCapture", current_stream().cuda_stream, byref(captured))
    target.handle = _make("cuGraphInstantiateWithFlags", captured, 0)


def set_device(device):
    global _gpu
    assert device == _gpu or not is_initialized()
    _gpu = device


def is_initialized():
    return _context.cache_info().currsize > 0


class Future(torch.futures.Future):
    """torch's C++ code passes on only the value, so the event is kept with its first tensor."""

    def __init__(self, *, devices=None):
        super().__init__()
        self.has_devices = bool(devices)

    def set_result(self, tensors):
        if self.has_devices:
            tensors[0].event_of_future = Event()
            tensors[0].event_of_future.record()
        super().set_result(tensors)


def _wait_for_future(future, wait=torch._C.Future.wait):
    value = wait(future)
    if value and hasattr(value[0], "event_of_future"):
        current_stream().wait_event(value[0].event_of_future)
    return value


def _map_pieces():
    """An expandable segment is many allocations, mapped side by side."""
    base = _make("cuMemAddressReserve", HEAP_BYTES, 0, 0, 0)
    pinned_and_shared_by_fd = (c_int * 8)(1, 1, 1, _gpu)
    for address in range(base, base + HEAP_BYTES, PIECE_BYTES):
        piece = _make("cuMemCreate", PIECE_BYTES, pinned_and_shared_by_fd, 0)
        _call("cuMemMap", address, PIECE_BYTES, 0, piece, 0)
        _call("cuMemRelease", piece)
    _call("cuMemSetAccess", base, HEAP_BYTES, (c_int * 3)(1, _gpu, 3), 1)
    return base


class _Arena:
    def __init__(self, base, nbytes):
        self._next, self._end = base, base + nbytes

    def take(self, nbytes):
        address, self._next = self._next, self._next + -(-nbytes // 512) * 512
        assert self._next <= self._end, "the stand-in is out of memory"
        return address


@functools.cache
def _arenas():
    """Return device memory, and managed memory in which the operators work."""
    is_expandable = "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    heap = _map_pieces() if is_expandable else _make("cuMemAlloc_v2", HEAP_BYTES)
    scratch = _make("cuMemAllocManaged", SCRATCH_BYTES, 1)
    return _Arena(heap, HEAP_BYTES), _Arena(scratch, SCRATCH_BYTES)


_free_blocks = collections.defaultdict(list)


def _span(size, stride, dtype):
    last = sum((count - 1) * step for count, step in zip(size, stride))
    return 0 if 0 in size else (last + 1) * dtype.itemsize


def _empty_strided(size, stride, dtype=None, **_):
    dtype, device = dtype or torch.get_default_dtype(), torch.device("cuda", _gpu)
    nbytes = _span(size, stride, dtype)
    free = _free_blocks[current_stream().cuda_stream, nbytes]
    address = free.pop() if free else nbytes and _arenas()[0].take(nbytes)
    storage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    weakref.finalize(storage, free.append, address)
    layout = {"size": tuple(size), "stride": tuple(stride), "storage_offset": 0}
    memory = {"nbytes": nbytes, "data_ptr": address, "dtype": dtype, "device": device}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout | memory, storage)


def _empty(size, dtype=None, **_):
    return _empty_strided(size, torch.empty(size, device="meta").stride(), dtype)


def _launch(function):
    @ctypes.CFUNCTYPE(None, c_void_p)
    def run(_):
        try:
            with torch.inference_mode():
                function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    _host_functions.append(run)
    _call("cuLaunchHostFunc", current_stream().cuda_stream, run, 0)


def _copy_span(target, source):
    nbytes = _span(source.shape, source.stride(), source.dtype)
    _call(
        "cuMemcpyAsync", target.data_ptr(), source.data_ptr(), nbytes, current_stream().cuda_stream
    )


def _on_host(tensor):
    """Return a CPU tensor that will have the values once the current stream has come this far."""
    if tensor.is_cpu or not tensor.numel():
        return tensor if tensor.is_cpu else torch.empty(tensor.shape, dtype=tensor.dtype)
    nbytes = _span(tensor.shape, tensor.stride(), tensor.dtype)
    memory = (ctypes.c_char * nbytes).from_address(_arenas()[1].take(nbytes))
    copy = torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())
    _copy_span(copy, tensor)
    return copy


@functools.cache
def _load_kernel(name, layouts):
    if not is_current_stream_capturing():
        synchronize()


def _run_operator(name, first, *others, **keywords):
    """Its result is its first argument, or is like that."""
    base, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, base), overload or "default")
    crosses = base == "copy_" and first.is_cpu != others[0].is_cpu
    if not crosses:
        tensors = [each for each in (first, *others) if isinstance(each, torch.Tensor)]
        _load_kernel(name, tuple((each.dtype, each.is_contiguous()) for each in tensors))
    result = first if base.endswith("_") else _empty(first.shape, first.dtype)
    operands = tree_map_only(torch.Tensor, _on_host, (first, *others))
    computed = operands[0] if result is first else _on_host(result)
    _launch(lambda: computed.copy_(operator(*operands, **keywords)))
    if result.is_cuda and result.numel():
        _copy_span(result, computed)
    if crosses:
        current_stream().synchronize()
    return result


def _sleep(cycles):
    _launch(lambda: time.sleep(cycles / CYCLES_PER_SECOND))


def install(library):
    global _driver
    with warnings.catch_warnings(action="ignore"):
        torch._C._ensureCUDADeviceGuardSet()
        _library.impl("empty_strided", _empty_strided, "CUDA")
        _library.impl("empty.memory_format", _empty, "CUDA")
        for name in OPERATORS:
            _library.impl(name, functools.partial(_run_operator, name), "CUDA")
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    _driver = ctypes.CDLL(library)
    replacements = [Event, Stream, CUDAGraph, current_stream, stream, synchronize, graph, _sleep]
    for each in [*replacements, set_device, is_initialized, is_current_stream_capturing]:
        setattr(torch.cuda, each.__name__, each)
    torch.cuda._lazy_init = _context
    torch.cuda.device = contextlib.nullcontext
    torch.cuda.get_device_capability = lambda device: (9, 0)
    torch.cuda.device_count = torch.accelerator.device_count = lambda: GPUS
    torch.cuda.is_available = torch.accelerator.is_available = lambda: True
    torch.futures.Future = Future
    torch._C.Future.wait = _wait_for_future
