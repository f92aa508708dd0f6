# SPDX-License-Identifier: MIT
"""Keeps shrink_group() from connecting to a store whose server has died with its rank."""

from __future__ import annotations

from torch._C import _distributed_c10d as c10d
from torch.distributed.distributed_c10d import _world

from ._group import Group, find_group


class _ConnectedStore(c10d.PrefixStore):
    def clone(self) -> c10d.Store:
        return self


def keep_store_connection(group: Group) -> None:
    """Have torch give the shrunk group the connection that the old group has.

    torch would open a new one, and if rank 0 served the store and is gone, that goes on trying
    until the store's timeout. berth needs no store for the shrunk group or its sub-groups.
    """
    for process_group, (name, store) in _world.pg_map.items():
        if find_group(process_group) is group:
            _world.pg_map[process_group] = name, _ConnectedStore("shrunk", store)
