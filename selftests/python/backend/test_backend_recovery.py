# SPDX-License-Identifier: MIT
"""shrink_group(), and replacing a process with _reconfigure()."""

import os

import pytest
import torch
import torch.distributed as dist
from forked_ranks import LONG, SHORT, announce, die, init, job_file, meet, on_ranks, wait_for
from torch.distributed.distributed_c10d import SHRINK_ABORT, SHRINK_DEFAULT

import berth.torch


def total(value, group=None):
    tensor = torch.tensor([value])
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def lose(rank, victims):
    meet("ready")
    if rank in victims:
        die()
    with pytest.raises(dist.DistBackendError):
        total(1)


@pytest.mark.parametrize("flags", [SHRINK_DEFAULT, SHRINK_ABORT])
@on_ranks(4, also_on_two_hosts=True, killed=[0])
def test_the_survivors_shrink_the_default_group(rank, size, flags):
    lose(rank, [0])
    assert dist.shrink_group([0], shrink_flags=flags) is dist.group.WORLD
    assert (dist.get_rank(), dist.get_world_size()) == (rank - 1, 3)
    assert total(rank) == 6
    assert berth.torch.communicator().size == 3
    pair = dist.new_group([0, 2])
    if rank != 2:
        assert total(rank, pair) == 4
    dist.barrier()


@on_ranks(3, killed=[2])
def test_a_shrunk_group_takes_both_devices_and_runs_ddp(rank, size):
    name = dist.group.WORLD.name()
    lose(rank, [2])
    group = dist.shrink_group([2])
    assert group.name() == name
    assert {device.type for device in group._device_types} == {"cpu", "cuda"}
    layer = torch.nn.Linear(1, 1, bias=False)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    model(torch.tensor([2.0 * rank])).sum().backward()
    assert layer.weight.grad.item() == 1


@on_ranks(4, backend=None, killed=[0, 3])
def test_the_survivors_need_no_store_if_rank_0_served_it(rank, size):
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        job_file("port").write_text(str(store.port))
    meet("serving")
    if rank != 0:
        store = dist.TCPStore("127.0.0.1", int(job_file("port").read_text()))
    init(init_method=None, store=store)
    lose(rank, [0])
    dist.shrink_group([0])
    assert total(rank, dist.new_group()) == 6
    announce(f"summed {rank}")
    if rank == 3:
        wait_for("summed 1", "summed 2")
        die()
    dist.shrink_group([2], shrink_flags=SHRINK_ABORT)
    assert total(rank) == 3


@on_ranks(4, killed=[1, 2])
def test_a_lost_rank_that_is_not_excluded_is_named(rank, size):
    lose(rank, [1, 2])
    with pytest.raises(dist.DistBackendError, match=r"also lost ranks \[2\]"):
        dist.shrink_group([1])
    dist.shrink_group([1, 2])
    assert total(rank) == 3


@on_ranks(3)
def test_a_stuck_rank_is_excluded_from_a_sub_group_and_is_told(rank, size):
    group = dist.new_group()
    group._get_backend(torch.device("cpu")).set_timeout(SHORT)
    if rank == 2:
        wait_for("shrunk 0", "shrunk 1")
        with pytest.raises(dist.DistBackendError):
            for _ in range(2):
                total(1, group)
    else:
        with pytest.raises(dist.DistBackendError):
            total(1, group)
        options = torch._C._distributed_c10d.Backend.Options("berth", LONG)
        smaller = dist.shrink_group([2], group, SHRINK_ABORT, options)
        assert total(rank, smaller) == 1
        assert berth.torch.communicator(smaller).size == 2
        announce(f"shrunk {rank}")
    assert total(rank) == 3


def reconfigure(uuid, container=list):
    """The handles go round in files, as an orchestrator would pass them."""
    job_file(f"handle {uuid} {dist.get_rank()}").write_text(dist._get_reconfigure_handle())
    meet(f"handles {uuid}")
    files = [job_file(f"handle {uuid} {rank}") for rank in range(dist.get_world_size())]
    dist._reconfigure(uuid, container(file.read_text() for file in files)).wait()


@on_ranks(4, also_on_two_hosts=True, backend=None, killed=[1])
def test_a_new_process_takes_a_dead_ranks_place(process, count):
    os.environ.update(RANK=str(1 if process == 3 else process), WORLD_SIZE="3")
    if process == 3:
        wait_for("lost")
    init(enable_reconfigure=True)
    assert dist._supports_reconfigure()
    with pytest.raises(dist.DistBackendError, match="not been reconfigured"):
        total(1)
    if process < 3:
        reconfigure(1)
        assert total(process) == 3
        lose(process, [1])
        announce("lost")
    reconfigure(2, set)
    assert total(process) == 5
    pair = dist.new_group([0, 1])
    if process != 2:
        assert total(process, pair) == 3
    dist.barrier()


@on_ranks(2)
def test_handles_that_would_change_a_rank_or_the_size_are_refused(rank, size):
    handles = [None, None]
    dist.all_gather_object(handles, dist._get_reconfigure_handle())
    for wrong in handles[::-1], [handles[rank]], [handles[1 - rank]]:
        with pytest.raises(ValueError, match="handle"):
            dist._reconfigure(1, wrong)
    assert total(1) == 2
    meet("checked")
    dist._reconfigure(1, handles).wait()
    assert total(1) == 2
