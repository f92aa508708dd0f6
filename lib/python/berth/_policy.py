# SPDX-License-Identifier: MIT
"""Host policies: which CPUs a thread runs on, and which NUMA node its memory comes from."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Self

from . import _core
from ._common import lines, made_by, optional_index
from ._topology import Topology

_MEMORY_MODES = {
    _core.MEMORY_MODE_UNCHANGED: "unchanged",
    _core.MEMORY_MODE_DEFAULT: "default",
    _core.MEMORY_MODE_PREFERRED: "preferred",
    _core.MEMORY_MODE_BOUND: "bound",
    _core.MEMORY_MODE_INTERLEAVED: "interleaved",
    _core.MEMORY_MODE_OTHER: "other",
}


class Binding:
    """The result of Policy.apply(). At the end of a with block it is restored."""

    @made_by("Policy.apply()")
    def __init__(self, handle: _core.Handle, flags: int, fallbacks: str) -> None:
        self._handle = handle
        self.has_cpus: bool = bool(flags & _core.BINDING_HAS_CPUS)
        """Whether the thread was bound to the policy's CPUs."""
        self.has_memory: bool = bool(flags & _core.BINDING_HAS_MEMORY)
        """Whether the thread's memory policy was set."""
        self.fallbacks: tuple[str, ...] = lines(fallbacks)
        """A line for each thing that was asked for and not obtained, with the reason."""

    def restore(self) -> None:
        """Put back the CPUs and the memory policy that the thread had before.

        Raises PermissionError if the memory policy was set and another thread calls.
        """
        _core.binding_restore(self._handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()


class Policy:
    """The CPUs that a thread runs on, and the NUMA nodes that its memory comes from.

    Get one from derive(), parse() or current(). With strict, any fallback is an error.
    """

    @made_by("Policy.derive(), Policy.parse() or Policy.current()")
    def __init__(self, handle: _core.Handle) -> None:
        self._handle = handle
        flags, cpus, node, cores, memory_nodes, mode, gpu, fallbacks = _core.policy_info(handle)
        self.cpus: frozenset[int] = cpus
        """The CPUs. It is empty if the policy does not change the affinity."""
        self.node: int | None = optional_index(node)
        """The NUMA node of those CPUs."""
        self.cores: int = cores
        """How many cores those CPUs belong to."""
        self.memory_nodes: frozenset[int] = memory_nodes
        """The NUMA nodes that memory_mode refers to."""
        self.memory_mode: str = _MEMORY_MODES[mode]
        """One of "unchanged", "default", "preferred", "bound", "interleaved" and "other"."""
        self.gpu: int | None = optional_index(gpu)
        """The GPU that it was derived for."""
        self.shared: bool = bool(flags & _core.POLICY_IS_SHARED)
        """Whether another rank has the same CPU."""
        self.fallbacks: tuple[str, ...] = lines(fallbacks)
        """A line for each thing that was asked for and not obtained, with the reason."""

    def __repr__(self) -> str:
        memory = f"{self.memory_mode} {sorted(self.memory_nodes)}"
        return f"<berth.Policy CPUs {sorted(self.cpus)}, memory {memory}>"

    @classmethod
    def parse(
        cls,
        settings: str | Iterable[str],
        name: str,
        *,
        topology: Topology | None = None,
        strict: bool = False,
    ) -> Self:
        """Return the policy of that name, from settings in the syntax of Triton's --host-policy.

        Those are "NAME,numa-node=N" and "NAME,cpu-cores=LIST". Raises ValueError if a setting is
        malformed or names a CPU or a node that the host lacks, and FileNotFoundError if none has
        the name.
        """
        each = (settings,) if isinstance(settings, str) else tuple(settings)
        flags = _core.POLICY_STRICT if strict else 0
        return cls(_core.policy_parse((topology or Topology())._handle, each, name, flags))

    @classmethod
    def derive(
        cls,
        rank: int,
        size: int,
        *,
        gpus: Sequence[int | None] | None = None,
        topology: Topology | None = None,
        strict: bool = False,
    ) -> Self:
        """Divide the allowed CPUs among this host's ranks, and return one rank's share.

        A rank runs near its GPU. By default rank N has GPU N, modulo the number of GPUs. The list
        `gpus` may instead give each rank's GPU, or None for a rank that has none.
        """
        if gpus is not None and len(gpus) != size:
            raise ValueError(f"gpus must have an entry for each of {size} ranks, not {len(gpus)}")
        numbers = None if gpus is None else array("i", [-1 if gpu is None else gpu for gpu in gpus])
        flags = _core.POLICY_STRICT if strict else 0
        host = (topology or Topology())._handle
        return cls(_core.policy_derive(host, rank, size, flags, numbers))

    @classmethod
    def current(cls, thread: int | None = None) -> Self:
        """Return the policy of the calling thread, or of the one with that native id."""
        return cls(_core.policy_read(thread or 0))

    def apply(self, thread: int | None = None, *, strict: bool = False) -> Binding:
        """Bind the calling thread, or the one with that native id, and return the binding.

        Threads and processes that it starts later inherit the policy, so apply it before importing
        a library that starts threads.
        """
        flags = _core.BINDING_STRICT if strict else 0
        return Binding(*_core.policy_apply(self._handle, flags, thread or 0))
