# SPDX-License-Identifier: MIT
"""The extension module. Its tuples have the fields of the library's structs, in their order."""

from collections.abc import Callable
from typing import Any, Final, TypeAlias, final

ALGORITHM_ACCURACY_DEPENDS_ON_BATCH: Final[int]
ALGORITHM_NAIVE: Final[int]
ALGORITHM_REPRODUCIBLE: Final[int]
ALGORITHM_USABLE_DEPENDS_ON_SHAPE: Final[int]
AND: Final[int]
AVG: Final[int]
BF16: Final[int]
BINDING_HAS_CPUS: Final[int]
BINDING_HAS_MEMORY: Final[int]
BINDING_STRICT: Final[int]
CACHE_IS_READ_ONLY: Final[int]
CACHE_READ_ONLY: Final[int]
CACHE_STRICT: Final[int]
CHANNEL_IS_NODE_ENFORCED: Final[int]
CHANNEL_IS_PINNED: Final[int]
CHANNEL_NODE: Final[int]
CHANNEL_SPIN: Final[int]
CHANNEL_STRICT: Final[int]
COMM_GPU: Final[int]
COMM_IS_CROWDED: Final[int]
COMM_IS_NODE_ENFORCED: Final[int]
COMM_IS_PINNED: Final[int]
COMM_NODE: Final[int]
COMM_RANK: Final[int]
COMM_SPIN: Final[int]
COMM_STRICT: Final[int]
CPU_CACHE_DATA: Final[int]
CPU_CACHE_INSTRUCTION: Final[int]
CPU_CACHE_UNIFIED: Final[int]
EXCHANGE_ASYNC: Final[int]
EXCHANGE_EVERY_SLOT: Final[int]
EXCHANGE_FFN_SUM: Final[int]
EXCHANGE_FP8: Final[int]
EXCHANGE_INT8: Final[int]
F16: Final[int]
F32: Final[int]
F64: Final[int]
I16: Final[int]
I32: Final[int]
I64: Final[int]
I8: Final[int]
IOMMU_BLOCKED: Final[int]
IOMMU_NONE: Final[int]
IOMMU_PASSTHROUGH: Final[int]
IOMMU_TRANSLATED: Final[int]
IOMMU_UNKNOWN: Final[int]
LOG_WARNING: Final[int]
MAX: Final[int]
MEMORY_MODE_BOUND: Final[int]
MEMORY_MODE_DEFAULT: Final[int]
MEMORY_MODE_INTERLEAVED: Final[int]
MEMORY_MODE_OTHER: Final[int]
MEMORY_MODE_PREFERRED: Final[int]
MEMORY_MODE_UNCHANGED: Final[int]
MIN: Final[int]
OR: Final[int]
PAGES_AUTO: Final[int]
PAGES_HUGETLB: Final[int]
PAGES_SMALL: Final[int]
PAGES_TRANSPARENT: Final[int]
PCI_BRIDGE: Final[int]
PCI_GPU: Final[int]
PCI_NIC: Final[int]
PCI_OTHER: Final[int]
PCI_STORAGE: Final[int]
PEER_ALIVE: Final[int]
PEER_CLOSED: Final[int]
PEER_DEAD: Final[int]
PEER_LEFT_OUT: Final[int]
PEER_UNREACHABLE: Final[int]
POLICY_IS_SHARED: Final[int]
POLICY_STRICT: Final[int]
PROD: Final[int]
PROFILE_LIMITS_WORKSPACE: Final[int]
REGION_INTERLEAVE: Final[int]
REGION_IS_NODE_ENFORCED: Final[int]
REGION_IS_PERSISTENT: Final[int]
REGION_IS_PINNED: Final[int]
REGION_IS_READ_ONLY: Final[int]
REGION_NODE: Final[int]
REGION_NO_PIN: Final[int]
REGION_PERSISTENT: Final[int]
REGION_READ_ONLY: Final[int]
REGION_SINGLE_WRITER: Final[int]
REGION_STRICT: Final[int]
SCHED_ATTENTION: Final[int]
SCHED_FFN: Final[int]
SCHED_NEWCOMERS: Final[int]
SIGNAL_ADD: Final[int]
SIGNAL_SET: Final[int]
SUM: Final[int]
TUNE_READ_ONLY: Final[int]
TUNE_WAS_MEASURED: Final[int]
TUNE_WAS_NOT_STORED: Final[int]
U8: Final[int]
WINDOW_IS_HUGE: Final[int]
WINDOW_IS_NODE_ENFORCED: Final[int]
WINDOW_IS_PINNED: Final[int]
WINDOW_STRICT: Final[int]
XOR: Final[int]
VERSION: Final[str]

@final
class Handle:
    @property
    def closed(self) -> bool: ...
    def close(self) -> None: ...

@final
class View:
    def __buffer__(self, flags: int, /) -> memoryview: ...

_Status: TypeAlias = tuple[int, int, int]
_Time: TypeAlias = float | None
_Text: TypeAlias = str | None
# An object with the buffer protocol, or a tuple of an owner, an address and a length.
_Buffer: TypeAlias = Any
_Ids: TypeAlias = frozenset[int]

@final
class Request:
    @property
    def ended(self) -> bool: ...
    def wait(self, timeout: _Time, /) -> _Status: ...
    def done(self) -> bool: ...
    def cancel(self) -> bool: ...

def wait_any(requests: tuple[Request, ...], timeout: _Time, /) -> int: ...
def view_of(buffer: _Buffer, /) -> View: ...

# Communicators
_StoreSet: TypeAlias = Callable[[str, str], object] | None
_StoreGet: TypeAlias = Callable[[str], str | bytes | None] | None

def comm_join(
    running: bool,
    flags: int,
    job: _Text,
    group: _Text,
    key: _Text,
    socket_dir: _Text,
    address: _Text,
    rank: int,
    ranks: int,
    spin: float,
    node: int,
    store_set: _StoreSet,
    store_get: _StoreGet,
    timeout: _Time,
    gpu: int = 0,
    /,
) -> Handle: ...
def launch_info() -> tuple[int, int, int] | None: ...
def comm_split(comm: Handle, color: int, key: int, timeout: _Time, /) -> Handle | None: ...
def comm_create_group(comm: Handle, ranks: _Buffer, timeout: _Time, /) -> Handle: ...
def comm_shrink(comm: Handle, leave_out: _Buffer, timeout: _Time, /) -> Handle: ...
def comm_grow(
    comm: Handle,
    leave_out: _Buffer,
    newcomers: int,
    wait: _Time,
    store_set: _StoreSet,
    store_get: _StoreGet,
    timeout: _Time,
    /,
) -> Handle: ...
def comm_newcomers(comm: Handle, store_set: _StoreSet, store_get: _StoreGet, /) -> int: ...
def comm_earlier_ranks(comm: Handle, rank: int, /) -> tuple[int, int]: ...
def comm_rank(comm: Handle, /) -> tuple[int, int]: ...
def comm_info(comm: Handle, /) -> tuple[int, int, str, str, int]: ...
def comm_peer(comm: Handle, peer: int, /) -> tuple[int, str, str, int, int, int]: ...
def comm_isend(comm: Handle, data: _Buffer, peer: int, tag: int, /) -> Request: ...
def comm_irecv(comm: Handle, out: _Buffer, peer: int, tag: int, /) -> Request: ...
def comm_probe(comm: Handle, peer: int, tag: int, timeout: _Time, /) -> _Status: ...
def comm_flush(comm: Handle, peer: int, timeout: _Time, /) -> None: ...

# Collectives. After the communicator, each may have its input, its output, the bytes in an element,
# the type, the operation, the root, the counts to send and to receive, and a stream. With a stream
# it returns None.
def barrier(comm: Handle, /, *args: Any) -> Request: ...
def broadcast(comm: Handle, /, *args: Any) -> Request: ...
def gather(comm: Handle, /, *args: Any) -> Request: ...
def scatter(comm: Handle, /, *args: Any) -> Request: ...
def allgather(comm: Handle, /, *args: Any) -> Request: ...
def reduce(comm: Handle, /, *args: Any) -> Request: ...
def allreduce(comm: Handle, /, *args: Any) -> Request: ...
def reduce_scatter(comm: Handle, /, *args: Any) -> Request: ...
def alltoall(comm: Handle, /, *args: Any) -> Request: ...
def refuse_collective(comm: Handle, /) -> None: ...

# Operations on GPU streams. A stream is the driver's handle and the operation's timeout.
_Stream: TypeAlias = tuple[int, _Time]

def stream_send(
    comm: Handle, data: _Buffer, peer: int, tag: int, stream: _Stream, has_request: bool, /
) -> Request | None: ...
def stream_recv(
    comm: Handle, out: _Buffer, peer: int, tag: int, stream: _Stream, has_request: bool, /
) -> Request | None: ...
def comm_poll_streams(comm: Handle, /) -> bool: ...
def comm_watch_streams(comm: Handle, /) -> None: ...

# Windows
def window_create(
    comm: Handle, nbytes: int, flags: int, signals: int, timeout: _Time, memory: int = 0, /
) -> Handle: ...
def share_viewed_windows() -> None: ...
def window_part(window: Handle, rank: int, /) -> tuple[View | None, int]: ...
def window_put(
    window: Handle,
    data: _Buffer,
    peer: int,
    offset: int,
    signal: int,
    op: int,
    value: int,
    timeout: _Time,
    /,
) -> None: ...
def window_wait(window: Handle, peer: int, signal: int, value: int, timeout: _Time, /) -> int: ...
def window_info(window: Handle, /) -> tuple[int, str, int, int]: ...

# Regions
_RegionOptions: TypeAlias = tuple[int, int, int, _Text, _Text]

def region_create(name: _Text, nbytes: int, options: _RegionOptions, /) -> Handle: ...
def region_attach(name: str, options: _RegionOptions, timeout: _Time, /) -> Handle: ...
def region_attach_fd(fd: int, options: _RegionOptions, /) -> Handle: ...
def region_create_or_attach(
    name: str, nbytes: int, options: _RegionOptions, timeout: _Time, /
) -> tuple[Handle, bool]: ...
def region_publish(region: Handle, /) -> None: ...
def region_remove(name: str, options: _RegionOptions, /) -> None: ...
def region_view(region: Handle, read_only: bool, /) -> View: ...
def region_fd(region: Handle, /) -> int: ...
def region_info(region: Handle, /) -> tuple[int, int, int, int, str, int]: ...
def region_placement(region: Handle, node: int, /) -> int: ...

# Channels
_ChannelOptions: TypeAlias = tuple[int, int, int, int, float, _Text, _Text, int]

def copy_viewed_messages() -> None: ...
def channel_create(options: _ChannelOptions, /) -> Handle: ...
def channel_attach(handle: str, options: _ChannelOptions, timeout: _Time, /) -> Handle: ...
def channel_handle(channel: Handle, /) -> str: ...
def channel_wait_readers(channel: Handle, count: int, timeout: _Time, /) -> None: ...
def channel_send(channel: Handle, data: _Buffer, timeout: _Time, /) -> None: ...
def channel_send_parts(channel: Handle, parts: list[_Buffer], timeout: _Time, /) -> None: ...
def channel_recv(channel: Handle, as_parts: bool, in_place: bool, timeout: _Time, /) -> Any: ...
def channel_info(channel: Handle, /) -> tuple[int, int, str, int, int]: ...
def channel_fd(channel: Handle, /) -> int: ...
def channel_arm(channel: Handle, /) -> None: ...

# The exchange
_Table: TypeAlias = bytes | None

def exchange_create(
    comm: Handle, mode: int, shape: tuple[int, ...], flags: int, timeout: _Time, /
) -> Handle: ...
def exchange_init(exchange: Handle, options: tuple[int, ...], timeout: _Time, /) -> None: ...
def exchange_dispatch(
    exchange: Handle,
    tokens: _Buffer,
    experts: _Buffer,
    weights: _Buffer,
    placement: _Buffer,
    smoothing: _Buffer,
    count: int,
    layer: int,
    replicas: int,
    timeout: _Time,
    /,
) -> None: ...
def exchange_batch(
    exchange: Handle, out: _Buffer, timeout: _Time, /
) -> tuple[int, bool, _Table, _Table, _Table, _Table, _Table, _Table, _Table]: ...
def exchange_return(exchange: Handle, results: _Buffer, rows: int, timeout: _Time, /) -> None: ...
def exchange_combine(
    exchange: Handle, weights: _Buffer, out: _Buffer, rows: int, timeout: _Time, /
) -> None: ...
def exchange_drop(exchange: Handle, rank: int, /) -> None: ...
def exchange_peers(exchange: Handle, /) -> list[tuple[int, bool]]: ...

# The host
_Link: TypeAlias = tuple[int, int]
_Pci: TypeAlias = tuple[int, str, str, int, int, int, int, int, _Link, _Link, int, int]

def topo_open(root: _Text, /) -> Handle: ...
def topo_describe(
    topo: Handle, /
) -> tuple[
    tuple[int, int, int, int, int, str, _Ids, _Ids],
    list[tuple[int, int, int, int, int]],
    list[tuple[int, int, int, int, _Ids]],
    list[tuple[int, int, int, _Ids]],
    list[_Pci],
]: ...
def topo_distance(topo: Handle, from_node: int, to_node: int, /) -> int: ...
def policy_parse(topo: Handle, settings: tuple[str, ...], name: str, flags: int, /) -> Handle: ...
def policy_derive(topo: Handle, rank: int, ranks: int, flags: int, gpus: _Buffer, /) -> Handle: ...
def policy_read(thread: int, /) -> Handle: ...
def policy_info(policy: Handle, /) -> tuple[int, _Ids, int, int, _Ids, int, int, str]: ...
def policy_apply(policy: Handle, flags: int, thread: int, /) -> tuple[Handle, int, str]: ...
def binding_restore(binding: Handle, /) -> None: ...

# The cache and the tuner
def cache_open(flags: int, path: bytes | None, memory_bytes: int, timeout: _Time, /) -> Handle: ...
def cache_default(timeout: _Time, /) -> Handle: ...
def cache_get(cache: Handle, category: str, key: bytes, timeout: _Time, /) -> bytes | None: ...
def cache_put(
    cache: Handle, category: str, key: bytes, value: _Buffer, timeout: _Time, /
) -> None: ...
def cache_entries(cache: Handle, category: _Text, timeout: _Time, /) -> bytes: ...
def cache_prune(
    cache: Handle, category: _Text, key: bytes | None, before_ns: int, timeout: _Time, /
) -> int: ...
def cache_merge(cache: Handle, source: Handle, timeout: _Time, /) -> int: ...
def cache_import(cache: Handle, path: bytes, timeout: _Time, /) -> int: ...
def cache_export(cache: Handle, path: bytes, timeout: _Time, /) -> int: ...
def cache_refresh(cache: Handle, /) -> None: ...
def cache_info(cache: Handle, /) -> tuple[int, str, str, int, int, int]: ...
def tune(
    cache: Handle,
    category: str,
    key: bytes,
    candidates: tuple[tuple[str, Callable[[], int | None], int, int], ...],
    limits: tuple[int, int, int, int],
    flags: int,
    warmups: int,
    rounds: int,
    timeout: _Time,
    /,
) -> tuple[int, int, float]: ...
def profile_category(operation: str, gpu: int, /) -> str: ...
def profile_decode(value: bytes, /) -> list[tuple[str, float, int, int]]: ...
def log_set(receiver: Callable[[int, bytes], object] | None, /) -> None: ...
