# SPDX-License-Identifier: MIT
"""The host: CPUs, caches, NUMA nodes and PCI devices."""

from dataclasses import dataclass

from . import _core
from ._common import Path, optional_index, optional_path

_CACHE_KINDS = {
    _core.CPU_CACHE_UNIFIED: "unified",
    _core.CPU_CACHE_DATA: "data",
    _core.CPU_CACHE_INSTRUCTION: "instruction",
}
_PCI_KINDS = {
    _core.PCI_OTHER: "other",
    _core.PCI_BRIDGE: "bridge",
    _core.PCI_GPU: "gpu",
    _core.PCI_NIC: "nic",
    _core.PCI_STORAGE: "storage",
}
_IOMMU_MODES = {
    _core.IOMMU_NONE: "none",
    _core.IOMMU_PASSTHROUGH: "passthrough",
    _core.IOMMU_TRANSLATED: "translated",
    _core.IOMMU_BLOCKED: "blocked",
    _core.IOMMU_UNKNOWN: "unknown",
}


@dataclass(frozen=True)
class Cpu:
    """A hardware thread."""

    id: int
    """The kernel's number for it."""
    core: int
    """The number of its core, which is unique in the host. SMT siblings have the same."""
    package: int
    """The number of its socket."""
    node: int | None
    """Its NUMA node."""
    max_khz: int | None
    """Its highest frequency, if that is known."""


@dataclass(frozen=True)
class CpuCache:
    """A cache of the processor."""

    kind: str
    """One of "unified", "data" and "instruction"."""
    level: int
    """1 for L1, and so on."""
    line_bytes: int
    """The size of a cache line."""
    nbytes: int
    """The size of the cache."""
    cpus: frozenset[int]
    """The CPUs that share it."""


@dataclass(frozen=True)
class Node:
    """A NUMA node. It may have no memory, or no CPUs."""

    id: int
    """The kernel's number for it."""
    memory_bytes: int
    """All of its memory."""
    free_bytes: int
    """The memory that was free when the snapshot was taken."""
    cpus: frozenset[int]
    """Its CPUs."""


@dataclass(frozen=True)
class PciDevice:
    """A PCI device or bridge."""

    kind: str
    """One of "bridge", "gpu", "nic", "storage" and "other"."""
    bus_id: str
    """Its PCI address, such as "0000:3b:00.0"."""
    names: tuple[str, ...]
    """The kernel's names for it, such as that of a network interface."""
    parent: int | None
    """The index in Topology.devices of the bridge above it."""
    node: int | None
    """Its NUMA node."""
    class_code: int
    """Its PCI class code."""
    vendor: int
    """Its PCI vendor id."""
    device: int
    """Its PCI device id."""
    link: tuple[int, int]
    """The megatransfers a second on each lane, and the number of lanes. Both are 0 if unknown."""
    max_link: tuple[int, int]
    """The same, for the best link that the device supports."""
    acs_control: int | None
    """Its ACS control register: 0 if it has no ACS, and None if that cannot be read."""
    iommu: str
    """One of "none", "passthrough", "translated", "blocked" and "unknown"."""


def _device(fields: "_core._Pci") -> PciDevice:
    kind, bus_id, names, parent, node, class_code, vendor, device, link, most, acs, iommu = fields
    return PciDevice(
        kind=_PCI_KINDS[kind],
        bus_id=bus_id,
        names=tuple(filter(None, names.split(","))),
        parent=optional_index(parent),
        node=optional_index(node),
        class_code=class_code,
        vendor=vendor,
        device=device,
        link=link,
        max_link=most,
        acs_control=optional_index(acs),
        iommu=_IOMMU_MODES[iommu],
    )


class Topology:
    """A snapshot of this host, or of the one whose sys/ and proc/ are in the root folder."""

    def __init__(self, root: Path | None = None) -> None:
        self._handle = _core.topo_open(optional_path(root))
        host, cpus, caches, nodes, devices = _core.topo_describe(self._handle)
        packages, cores, millicpus, memory_limit, memory_room, model, may_run, may_allocate = host
        self.model: str = model
        """The CPU's model."""
        self.packages: int = packages
        """The number of sockets."""
        self.cores: int = cores
        """The number of cores."""
        self.cpus: tuple[Cpu, ...] = tuple(
            Cpu(number, core, package, optional_index(node), khz or None)
            for number, core, package, node, khz in cpus
        )
        """The hardware threads."""
        self.caches: tuple[CpuCache, ...] = tuple(
            CpuCache(_CACHE_KINDS[cache[0]], *cache[1:]) for cache in caches
        )
        """The processors' caches."""
        self.nodes: tuple[Node, ...] = tuple(Node(*node) for node in nodes)
        """The NUMA nodes."""
        self.devices: tuple[PciDevice, ...] = tuple(map(_device, devices))
        """The PCI devices, with each parent before its children."""
        self.allowed_cpus: frozenset[int] = may_run
        """The CPUs that this process may run on."""
        self.allowed_nodes: frozenset[int] = may_allocate
        """The NUMA nodes that it may take memory from."""
        self.cpu_quota: float | None = millicpus / 1000 or None
        """The cgroup's quota in CPUs, if it has one."""
        self.memory_limit: int | None = memory_limit or None
        """The cgroup's limit in bytes, if it has one."""
        self.memory_room: int | None = memory_room if memory_limit else None
        """The bytes that are left under that limit."""

    def distance(self, from_node: int, to_node: int) -> int | None:
        """Return the distance between two nodes, where 10 is local, or None if it is unknown."""
        return _core.topo_distance(self._handle, from_node, to_node) or None
