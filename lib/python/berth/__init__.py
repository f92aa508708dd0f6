# SPDX-License-Identifier: MIT
"""Shared memory, messages and collectives for multi-process services on Linux GPU hosts.

A timeout is in seconds. None waits for ever, and 0 only checks. A wait releases the GIL, and ends
when a signal handler raises, as that of Ctrl-C does.

A bad argument raises ValueError, TypeError or OverflowError, and the use of a closed object raises
ValueError. Other failures raise OSError or one of its subclasses. A call that waits raises
TimeoutError when its time is up. A call that needs a peer raises BrokenPipeError if that peer has
closed its end, ConnectionResetError if it has died, and OSError with EHOSTUNREACH if its host does
not answer.

A fallback is something that berth could not get and went on without, such as pinned memory. An
object's info() lists its fallbacks, and the argument strict=True makes each one an error instead.

An object that has close() is also closed at the end of a with block, and when it is garbage
collected. It belongs to its process, and cannot be pickled.

The PyTorch back end is in the module `berth.torch`, which you import separately. Neither torch nor
NumPy is imported until it is needed. The release's number is in berth.__version__.
"""

from . import _core, _log
from ._cache import Cache, CacheEntry, CacheInfo
from ._channel import Channel, ChannelInfo
from ._comm import Communicator, CommunicatorInfo, LaunchInfo, PeerInfo, Store, join, launch_info
from ._exchange import AttentionExchange, Batch, ExchangeShape, FfnExchange
from ._memory import Data, SharedMemory
from ._policy import Binding, Policy
from ._region import Region, RegionInfo
from ._request import Request, Status, wait_all, wait_any
from ._topology import Cpu, CpuCache, Node, PciDevice, Topology
from ._tuner import Attribute, Candidate, Result, Winner, profile_category, tune, tuning_results
from ._weights import share_safetensors
from ._window import Window, WindowInfo

__version__ = _core.VERSION

_log.start()

__all__ = [
    "AttentionExchange",
    "Attribute",
    "Batch",
    "Binding",
    "Cache",
    "CacheEntry",
    "CacheInfo",
    "Candidate",
    "Channel",
    "ChannelInfo",
    "Communicator",
    "CommunicatorInfo",
    "Cpu",
    "CpuCache",
    "Data",
    "ExchangeShape",
    "FfnExchange",
    "LaunchInfo",
    "Node",
    "PciDevice",
    "PeerInfo",
    "Policy",
    "Region",
    "RegionInfo",
    "Request",
    "Result",
    "SharedMemory",
    "Status",
    "Store",
    "Topology",
    "Window",
    "WindowInfo",
    "Winner",
    "join",
    "launch_info",
    "profile_category",
    "share_safetensors",
    "tune",
    "tuning_results",
    "wait_all",
    "wait_any",
]
