# SPDX-License-Identifier: MIT
"""Sub-groups, stores, mixed back ends, window tensors and torch's tools."""

import gc
import os
import socket

import pytest
import torch
import torch._dynamo  # torch.compile imports it, which each rank would otherwise do.
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from forked_ranks import announce, init, job_file, meet, on_ranks, wait_for

import berth.torch

CAN_SPLIT = torch.__version__ >= "2.16"


def check_members(group, ranks):
    """The group has these global ranks, in this order, and runs on berth."""
    if dist.get_rank() not in ranks:
        assert group == dist.GroupMember.NON_GROUP_MEMBER
        return
    assert berth.torch.communicator(group).rank == ranks.index(dist.get_rank())
    members = torch.empty(len(ranks), dtype=torch.int64)
    dist.all_gather_single(members, torch.tensor([dist.get_rank()]), group)
    assert members.tolist() == ranks
    tensor = torch.tensor(dist.get_rank())
    dist.broadcast(tensor, ranks[-1], group)
    assert tensor == ranks[-1]


def threads_and_fds():
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


@on_ranks(4, also_on_two_hosts=True)
def test_every_way_to_make_a_group(rank, size):
    check_members(dist.new_group(), [0, 1, 2, 3])
    check_members(dist.new_group([2]), [2])
    check_members(dist.new_group([3, 0, 2], backend="berth"), [0, 2, 3])
    check_members(dist.new_group([3, 0, 2], sort_ranks=False), [3, 0, 2])
    check_members(dist.new_subgroups(2)[0], [0, 1] if rank < 2 else [2, 3])
    halves = [[0, 3], [1, 2]]
    mine = halves[rank in halves[1]]
    check_members(dist.new_subgroups_by_enumeration(halves)[0], mine)
    check_members(dist.new_group(mine, use_local_synchronization=True), mine)


@pytest.mark.skipif(not CAN_SPLIT, reason="torch 2.14 splits only groups that have a GPU")
@on_ranks(4, also_on_two_hosts=True, backend=None)
def test_a_group_that_is_bound_to_a_device_is_split_and_split_again(rank, size):
    init(device_id=torch.device("cpu", 0))
    check_members(dist.new_group([0, 1]), [0, 1])
    check_members(dist.split_group(split_ranks=[[0, 2], [1, 3]]), [rank % 2, rank % 2 + 2])
    three = dist.split_group(split_ranks=[[3, 1, 2]])
    check_members(three, [3, 1, 2])
    if rank:
        check_members(dist.split_group(three, [[0, 2]]), [3, 2])


@on_ranks(3)
def test_a_group_is_made_after_a_rank_outside_it_has_left(rank, size):
    dist.barrier()
    if rank == 0:
        dist.destroy_process_group()
        announce("left")
    else:
        wait_for("left")
        check_members(dist.new_group([1, 2]), [1, 2])


@on_ranks(2, also_on_two_hosts=True)
def test_fifty_groups_add_no_thread_or_fd_and_give_their_memory_back(rank, size):
    check_members(dist.new_group(), [0, 1])
    before = threads_and_fds()
    groups = [dist.new_group() for _ in range(50)]
    for group in groups:
        check_members(group, [0, 1])
        dist.barrier(group, async_op=True).wait()
    assert threads_and_fds() == before
    shared_bytes = berth.torch.communicator().info().shared_bytes
    meet("measured")
    # Rank 0 frees the first page of each group, at its next call that makes or closes one.
    if rank == 1:
        wait_for("closed 0")
    for group in groups:
        dist.destroy_process_group(group)
    announce(f"closed {rank}")
    dist.barrier()
    check_members(dist.new_group(), [0, 1])
    assert berth.torch.communicator().info().shared_bytes < shared_bytes


@on_ranks(4, backend="gloo")
def test_disjoint_groups_under_a_default_group_of_gloo(rank, size):
    halves = [[0, 2], [1, 3]]
    check_members(dist.new_subgroups_by_enumeration(halves, backend="berth")[0], halves[rank % 2])
    check_members(dist.new_group(backend="berth"), [0, 1, 2, 3])
    with pytest.raises(ValueError, match="berth back end"):
        berth.torch.communicator()


@pytest.mark.parametrize("kind", ["file", "tcp", "same_store"])
@on_ranks(3, backend=None)
def test_the_default_group_is_destroyed_and_made_again(rank, size, kind):
    store = dist.FileStore(str(job_file("kept")), size)
    counts = []
    for attempt in range(3):
        if kind == "tcp":
            if rank == 0:
                with socket.create_server(("127.0.0.1", 0)) as free:
                    store.set(f"port {attempt}", str(free.getsockname()[1]))
            init(init_method=f"tcp://127.0.0.1:{int(store.get(f'port {attempt}'))}")
        elif kind == "file":
            init(init_method=f"file://{job_file(f'store {attempt}')}")
        else:
            init(init_method=None, store=store)
        check_members(dist.new_group([1, 2]), [1, 2])
        check_members(dist.group.WORLD, [0, 1, 2])
        dist.destroy_process_group()
        gc.collect()
        counts.append(len(os.listdir("/proc/self/fd")))
    assert counts[0] == counts[-1]


@on_ranks(2)
def test_a_destroyed_group_raises(rank, size):
    group = dist.new_group()
    dist.destroy_process_group(group)
    with pytest.raises(dist.DistBackendError, match="destroyed"):
        group.allreduce([torch.ones(1)])


@on_ranks(2, backend="cpu:berth,cuda:gloo")
def test_a_mixed_back_end_gives_cpu_tensors_to_berth(rank, size):
    groups = [dist.group.WORLD, dist.new_group()]
    if CAN_SPLIT:
        groups.append(dist.split_group(split_ranks=[[0, 1]]))
    for group in groups:
        check_members(group, [0, 1])
        assert group._get_backend(torch.device("cpu")).name() == "berth"
        assert group._get_backend(torch.device("cuda")).name() == "gloo"
        dist.barrier(group)
        dist.monitored_barrier(group)
        names = [None] * size
        dist.all_gather_object(names, str(rank), group)
        assert names == ["0", "1"]


@on_ranks(2)
def test_collectives_on_a_window_tensor_need_no_staging(rank, size):
    """A group's staging memory is allocated by the first collective that needs it."""
    tensor = berth.torch.zeros((512, 512))
    assert tensor.dtype == torch.float32 and not tensor.any()

    def growth_during_all_reduce(tensor):
        before = berth.torch.communicator().info().shared_bytes
        meet(f"measured {tensor.dtype}")
        dist.all_reduce(tensor.fill_(rank + 1))
        assert (tensor == 3).all()
        after = berth.torch.communicator().info().shared_bytes
        meet(f"measured again {tensor.dtype}")
        return after - before

    dist.barrier()
    assert growth_during_all_reduce(tensor) == 0
    assert growth_during_all_reduce(torch.empty(512, 512, dtype=torch.int32)) > 0
    dist.destroy_process_group()
    assert (tensor == 3).all()


@on_ranks(4, also_on_two_hosts=True)
def test_window_tensors_work_in_any_group(rank, size):
    group = dist.new_group([1, 2, 3])
    assert berth.torch.zeros(0).shape == (0,)
    if rank:
        tensor = berth.torch.zeros(1 << 16, dtype=torch.bfloat16, group=group)
        dist.all_reduce(tensor.fill_(rank), group=group, async_op=True).wait()
        assert (tensor == 6).all()
    else:
        with pytest.raises(ValueError, match="not in such a process group"):
            berth.torch.zeros(1, group=group)


@on_ranks(2, backend=None)
def test_the_detailed_debug_level_checks_collectives(rank, size):
    os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
    dist.set_debug_level_from_env()
    init()
    check_members(dist.new_group(), [0, 1])
    tensor = torch.ones(2)
    dist.all_reduce(tensor)
    dist.all_reduce(tensor, async_op=True).get_future().wait()
    dist.barrier()
    dist.monitored_barrier()
    assert dist.recv(tensor) == 0 if rank else dist.send(tensor, 1) is None
    assert tensor.tolist() == [4, 4]
    with pytest.raises(RuntimeError, match="Detected mismatch"):
        dist.all_reduce(torch.ones(1 + rank))


@on_ranks(2)
def test_the_profiler_sees_collectives(rank, size):
    tensor = torch.ones(2)
    with torch.autograd.profiler.profile() as profiler:
        dist.all_reduce(tensor)
        dist.all_reduce(tensor, async_op=True).wait()
    assert [event.name for event in profiler.function_events].count("c10d::allreduce_") == 2
    assert tensor.tolist() == [4, 4]


@on_ranks(2)
def test_a_functional_all_reduce_is_compiled(rank, size):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def function(tensor):
        return functional.all_reduce(2 * tensor, "sum", dist.group.WORLD) + 1

    assert function(torch.full((2,), rank + 1.0)).tolist() == [7, 7]
