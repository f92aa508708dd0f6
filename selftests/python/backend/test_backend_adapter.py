# SPDX-License-Identifier: MIT
"""The ProcessGroup adapter for torch 2.11 to 2.13, which these tests put on a newer torch too."""

import os
from importlib import metadata

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from forked_ranks import SHORT, announce, die, init, job_file, meet, on_ranks, wait_for
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.torch_version import TorchVersion

import berth.torch
from berth.torch import _adapter, _versions


def init_adapter(*arguments, **options):
    # The flight recorder of newer releases needs a Backend to attach to.
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    _versions.NEEDS_ADAPTER = True
    berth.torch.register()
    init(*arguments, **options)
    assert type(dist.group.WORLD) is _adapter.Adapter


def run_older_names(group, rank):
    """torch 2.11 and 2.12 call these, and some calls give no options."""
    mine, both = torch.tensor([rank + 1]), torch.tensor([1, 2])
    for gather, scatter, wrap in (
        (group._allgather_base, group._reduce_scatter_base, lambda tensor: tensor),
        (
            group.allgather_into_tensor_coalesced,
            group.reduce_scatter_tensor_coalesced,
            lambda tensor: [tensor],
        ),
    ):
        gathered, part = torch.zeros_like(both), torch.zeros_like(mine)
        gather(wrap(gathered), wrap(mine)).wait()
        scatter(wrap(part), wrap(both), dist.ReduceScatterOptions()).wait()
        assert (gathered.tolist(), part.item()) == ([1, 2], 2 * (rank + 1))
    group.alltoall_base(gathered, both, [], []).wait()
    assert gathered.tolist() == [rank + 1] * 2


@on_ranks(2, backend=None)
def test_each_collective_reaches_the_back_end(rank, size):
    init_adapter()

    def result(function, *arguments, **options):
        """The first argument is the output."""
        function(*arguments, **options)
        return (
            torch.cat(arguments[0]).tolist()
            if type(arguments[0]) is list
            else arguments[0].tolist()
        )

    def mine():
        return torch.tensor([rank + 1.0])

    def pair():
        return [torch.tensor([10.0 * rank]), torch.tensor([10.0 * rank + 1])]

    assert result(dist.all_reduce, mine()) == [3]
    assert result(dist.all_reduce, mine(), dist._make_nccl_premul_sum(0.5)) == [1.5]
    assert result(dist.broadcast, mine(), 1) == [2]
    assert result(dist.reduce, mine(), 0) == [[3], [2]][rank]
    assert result(dist.all_gather, pair(), mine()) == [1, 2]
    assert result(dist.scatter, mine(), None if rank else pair()) == [rank]
    assert result(dist.reduce_scatter, mine(), pair()) == [10 + 2 * rank]
    assert result(dist.all_to_all, pair(), pair()) == [rank, 10 + rank]
    assert result(dist.all_to_all_single, torch.empty(2), torch.cat(pair())) == [rank, 10 + rank]
    outputs = pair()
    dist.gather(mine(), None if rank else outputs)
    assert rank or outputs == [1, 2]
    dist.all_gather_object(outputs, str(rank))
    assert outputs == ["0", "1"]
    tensor = mine()
    assert dist.all_reduce(tensor, async_op=True).get_future().wait() == [3]
    with dist._coalescing_manager(device=torch.device("cpu")):
        dist.all_reduce(tensor)
    assert tensor == 6
    run_older_names(dist.group.WORLD, rank)
    dist.barrier()
    dist.group.WORLD.monitored_barrier()


@on_ranks(2, backend=None)
def test_the_short_forms_of_a_groups_methods(rank, size):
    init_adapter()
    group, tensor = dist.group.WORLD, torch.tensor([rank + 1])
    group.allreduce(tensor, op=dist.ReduceOp.MAX).wait()
    group.allreduce([tensor]).wait()
    assert tensor == 4
    group.broadcast(tensor.add_(rank), 1).wait()
    assert tensor == 5
    group.barrier().wait()
    with pytest.raises(TypeError, match="ReduceOptions"):
        group.reduce(tensor, 0)


@on_ranks(2, backend=None)
def test_messages(rank, size):
    init_adapter()
    tensor = torch.tensor([rank])
    if rank:
        dist.send(tensor, 0, tag=5)
    else:
        assert dist.recv(tensor, tag=5) == 1
    received = torch.empty_like(tensor)
    batch = [
        dist.P2POp(dist.isend, tensor + rank, 1 - rank),
        dist.P2POp(dist.irecv, received, 1 - rank),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert received == 2 - rank


@on_ranks(3, backend=None)
def test_a_sub_group_has_its_own_name_and_is_destroyed_alone(rank, size):
    init_adapter()
    group = dist.new_group([1, 2], group_desc="last two")
    if rank:
        assert (group.name(), group.group_desc, group.rank()) == ("berth", "last two", rank - 1)
        assert group.group_name != dist.group.WORLD.group_name
        assert torch.device("cpu") in group._device_types
        tensor = berth.torch.zeros(1, group=group).fill_(rank)
        dist.all_reduce(tensor, group=group)
        assert tensor == 3
        comm = berth.torch.communicator(group)
        dist.destroy_process_group(group)
        assert comm.closed
    dist.barrier()


@on_ranks(2, backend=None)
def test_torchs_own_code_calls_it_from_cpp(rank, size):
    init_adapter()
    total = functional.all_reduce(torch.tensor([rank + 1.0]), "sum", dist.group.WORLD)
    dist.all_reduce(total)
    assert total.tolist() == [6]

    whole = torch.arange(4.0)
    part = distribute_tensor(whole, init_device_mesh("cpu", (size,)), [Shard(0)])
    assert part.to_local().numel() == 2 and part.full_tensor().equal(whole)

    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    model(torch.tensor([rank + 1.0])).backward()
    assert model.module.weight.grad == 1.5


@on_ranks(2, backend=None, killed=[1])
def test_a_late_rank_and_a_dead_one_are_named(rank, size):
    init_adapter()
    group = dist.new_group()
    meet("ready")
    if rank:
        wait_for("timed out")
        die()
    group.set_timeout(SHORT)
    with pytest.raises(dist.DistBackendError, match="timed out.* 1"):
        dist.barrier(group)
    announce("timed out")
    with pytest.raises(dist.DistBackendError, match="rank 1"):
        dist.all_reduce(torch.ones(1))


@on_ranks(2, backend=None)
def test_what_it_cannot_do_is_refused(rank, size):
    for attempt, mixed in enumerate(["cpu:berth,cuda:gloo", "cuda:gloo,cpu:berth"]):
        with pytest.raises(ValueError, match="needs torch 2.14.1 or later"):
            init_adapter(mixed, init_method=f"file://{job_file(f'store {attempt}')}")
    init_adapter()
    with pytest.raises(TypeError, match="does not support shrinking"):
        dist.shrink_group([1 - rank])
    dist.barrier()


def test_a_torch_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.11.0a0+eb65b36"))
    _versions.check_version()
    for version in "2.10.0+cu128", "2.9.1":
        monkeypatch.setattr(torch, "__version__", TorchVersion(version))
        with pytest.raises(RuntimeError, match="needs torch 2.11 or later") as raised:
            berth.torch.register()
        assert version in str(raised.value)


@on_ranks(1, backend=None)
def test_an_older_torch_finds_the_name_through_its_entry_point(rank, size):
    del dist.Backend._plugins["BERTH"]
    torch.__version__ = TorchVersion("2.11.0")
    metadata.entry_points(group="torch.backends")["berth"].load()()
    assert dist.Backend._plugins["BERTH"].creator_fn.__module__ == "_berth_autoload"
    init()
    assert berth.torch.communicator().size == 1
