# SPDX-License-Identifier: MIT
"""GPU tensors: results, the order on streams, memory, graphs and failures."""

import contextlib
import logging.handlers
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from forked_ranks import LONG, SHORT, announce, die, eventually, init, meet, on_ranks, wait_for
from gpu_ranks import (
    COUNTS,
    EXPANDABLE,
    IS_REAL,
    ONE_QUEUE,
    delay_stream,
    end_in_time,  # noqa: F401
    full,
    is_all,
    needs_real_gpu,
    on_gpu,
)

import berth.torch

COUNT = COUNTS[1]
needs_2_14 = pytest.mark.skipif(berth.torch._versions.NEEDS_ADAPTER, reason="it needs torch 2.14.1")


def all_collectives(device, rank, size, count, step, async_op):
    """Return the outputs of each kind of collective."""
    generator = torch.Generator().manual_seed(rank)
    outputs = []

    def new(length=count, dtype=torch.float32):
        values = torch.randn(length * step, generator=generator).mul(9).to(dtype)
        outputs.append(values.to(device)[::step])
        return outputs[-1]

    def each(length=lambda peer: count):
        return [new(length(peer)) for peer in range(size)]

    def run(collective, *arguments, **options):
        works.append(collective(*arguments, async_op=async_op, **options))

    works = []
    run(dist.all_reduce, new(dtype=torch.bfloat16))
    run(dist.all_reduce, new(dtype=torch.int64), dist.ReduceOp.MAX)
    run(dist.all_reduce, new(), dist._make_nccl_premul_sum(0.5))
    run(dist.all_reduce, new(0))
    run(dist.all_reduce, new(dtype=torch.bool))
    run(dist.all_reduce, new(count + 2, torch.float16)[rank:][:count])
    run(dist.reduce, new(), 1, dist.ReduceOp.AVG)
    run(dist.broadcast, new(), 1)
    run(dist.all_gather, each(), new())
    run(dist.all_gather, each(lambda peer: count + peer), new(count + rank))
    run(dist.all_gather_into_tensor, new(count * size), new())
    run(dist.gather, new(), each() if rank == 1 else None, 1)
    run(dist.scatter, new(), each() if rank == 1 else None, 1)
    run(dist.reduce_scatter, new(count + rank), each(lambda peer: count + peer))
    run(dist.reduce_scatter_tensor, new(), new(count * size))
    run(dist.all_to_all_single, new(count * size), new(count * size))
    run(dist.all_to_all, each(lambda peer: count + peer), each(lambda peer: count + rank))
    with dist._coalescing_manager(device=torch.device(device), async_ops=True) as manager:
        dist.all_reduce(new())
        dist.all_reduce(new())
    for work in filter(None, [*works, manager]):
        work.wait()
    return [output.cpu() for output in outputs]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@on_gpu(3)
def test_collectives_give_the_bits_that_they_give_on_the_cpu(rank, size):
    for case in (COUNTS[0], 1, False), (COUNTS[0], 2, True), (20_000, 1, True), (20_000, 2, False):
        results = [all_collectives(device, rank, size, *case) for device in ("cuda", "cpu")]
        torch.testing.assert_close(*results, rtol=0, atol=0)


@on_gpu(2, environment=EXPANDABLE)
def test_tensors_cross_the_pieces_of_an_expandable_segment(rank, size):
    count = (24 if IS_REAL else 3) << 18
    tensor, received = full(count, rank + 1), full(count, 0)
    dist.all_reduce(tensor)
    exchange([(dist.isend, tensor, 1 - rank), (dist.irecv, received, 1 - rank)])
    assert is_all(received, 3)


@on_gpu(2)
def test_an_operation_follows_the_current_stream(rank, size):
    tensor = torch.ones(1000, device="cuda")
    work = dist.all_reduce(tensor, async_op=True)  # It runs on a side stream.
    work.wait()  # The current stream waits, but the host does not.
    result = tensor * 2
    assert is_all(result, 4)
    with torch.cuda.stream(torch.cuda.Stream()):
        for async_op in False, True:
            tensor = full(COUNT, 0)
            delay_stream()
            work = dist.all_reduce(tensor.fill_(1), async_op=async_op)
            assert work.wait() if async_op else work is None
            assert is_all(tensor, 2)
        delay_stream()
        (dist.recv if rank else dist.send)(tensor.fill_(5 - rank), 1 - rank)
        assert is_all(tensor, 5)


@on_gpu(2)
def test_a_wait_holds_the_stream_and_not_the_host(rank, size):
    for by_future, step in (False, 1), (False, 2), (True, 2):
        tensor = full(COUNT * step, 1)[::step]
        if rank == 1:
            wait_for(f"queued {by_future} {step}")
            delay_stream()
        work = dist.all_reduce(tensor, async_op=True)
        (work.get_future() if by_future else work).wait()
        copy = tensor.clone()
        if rank == 0:
            assert not work.is_completed()
            announce(f"queued {by_future} {step}")
        assert is_all(copy, 2) and work.is_completed() and work.is_success()


@pytest.mark.skipif(
    os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1", reason="it needs two hardware queues"
)
@on_gpu(2)
def test_the_current_stream_computes_during_an_asynchronous_collective(rank, size):
    tensor = full(COUNT, 1)
    if rank == 1:
        wait_for("computed")
    work = dist.all_reduce(tensor, async_op=True)
    assert is_all(full(4, 1) * 2, 2)
    announce("computed")
    assert work.wait(LONG) and work.is_completed() and is_all(work.result()[0], 2)


@on_gpu(2)
def test_memory_is_not_reused_until_its_operation_has_ended(rank, size):
    output, strided = full(2 * COUNT, 0), full(4 * COUNT, 0)[::2]
    if rank == 1:
        wait_for("overwritten")
    dist.all_gather_into_tensor(output, full(COUNT, 1), async_op=True)
    dist.all_gather_into_tensor(strided, full(COUNT, 1), async_op=True)
    if rank == 0:
        dist.isend(full(COUNT, 3), 1)
    others = [full(count, -1) for count in (COUNT, COUNT, COUNT, 2 * COUNT)]
    announce("overwritten")
    if rank == 1:
        received = full(COUNT, 0)
        dist.recv(received, 0)
        assert is_all(received, 3)
    torch.cuda.synchronize()
    assert is_all(output, 1) and is_all(strided, 1) and all(is_all(each, -1) for each in others)


@on_gpu(2)
def test_memory_is_reused_after_a_wait_or_once_its_operation_has_ended(rank, size):
    for end in lambda work: work.wait(), lambda _: (dist.barrier(), dist.all_reduce(full(1, 0))):
        tensor = full(COUNT, 1)
        storage = torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
        end(dist.all_reduce(tensor, async_op=True))
        del tensor
        assert storage.expired()


def exchange(operations):
    for work in dist.batch_isend_irecv([dist.P2POp(*each) for each in operations]):
        work.wait()


def pass_around_a_ring(rank, size, count, messages, step=1):
    inputs = [full(count * step, rank + 10 * number)[::step] for number in range(messages)]
    outputs = [full(count * step, -1)[::step] for _ in range(messages)]
    receives = [(dist.irecv, tensor, (rank - 1) % size) for tensor in outputs]
    exchange(receives + [(dist.isend, tensor, (rank + 1) % size) for tensor in inputs])
    for number, tensor in enumerate(outputs):
        assert is_all(tensor, (rank - 1) % size + 10 * number)


@on_gpu(3, bound=False, environment=ONE_QUEUE, also_on_two_hosts=True)
def test_a_batch_that_receives_first_ends_on_one_hardware_queue(rank, size):
    """The first batches connect pairs, which the later ones keep using."""
    for _ in range(2):
        for count in COUNTS:
            pass_around_a_ring(rank, size, count, 2, step=2)
        dist.all_reduce(full(1, 0))


@on_gpu(2, backend=None, environment=ONE_QUEUE | {"TORCH_FR_BUFFER_SIZE": "0"})
def test_the_adapter_for_older_releases_connects_and_finds_batches(rank, size):
    berth.torch._versions.NEEDS_ADAPTER = True
    berth.torch.register()
    init(device_id=torch.device("cuda", 0))
    pass_around_a_ring(rank, size, COUNT, 2)
    # A receive from any source shows that the group was connected before that batch.
    tensor = full(1, rank)
    if rank:
        dist.send(tensor, 0)
    else:
        assert dist.recv(tensor) == 1 and is_all(tensor, 1)


@on_gpu(2, environment=ONE_QUEUE)
def test_a_batch_may_be_longer_than_the_drivers_queue(rank, size):
    pass_around_a_ring(rank, size, 17_000, 250)


@on_gpu(3)
def test_messages_have_tags_and_come_from_any_source(rank, size):
    if rank:
        dist.send(full(COUNT, rank), 0, tag=rank)
        dist.send(full(COUNT, 10 * rank), 0, tag=7)
        return
    tensor, sources = full(2 * COUNT, 0)[::2], set()
    for source in 2, 1:
        assert dist.recv(tensor, source, tag=source) == source and is_all(tensor, source)
    for _ in range(2):
        sources.add(source := dist.recv(tensor, tag=7))
        assert is_all(tensor, 10 * source)
    assert sources == {1, 2}


@on_gpu(3, backend=None)
def test_the_gpu_may_be_chosen_after_the_groups_are_made(rank, size):
    init()
    early = dist.new_group([0, 2])
    objects = [None] * size
    dist.all_gather_object(objects, rank)
    dist.barrier()
    assert objects == [0, 1, 2] and not torch.cuda.is_initialized()
    torch.cuda.set_device(rank % torch.cuda.device_count())
    tensor = full(COUNT, rank)
    if rank < 2:
        (dist.recv if rank else dist.send)(tensor, 1 - rank)
    dist.all_reduce(tensor)
    for group in early, dist.new_group([0, 2]):
        if rank != 1:
            dist.all_reduce(tensor, group=group)
    assert is_all(tensor, 2 if rank == 1 else 8)


@on_gpu(2)
def test_functional_collectives_run_on_the_groups_of_a_mesh(rank, size):
    functional = torch.ops._c10d_functional
    for group in dist.init_device_mesh("cuda", (1, 2)).get_all_groups():
        total = functional.all_reduce(full(COUNT, 1), "sum", group.group_name)
        assert is_all(functional.wait_tensor(total), group.size())


@on_gpu(2, backend=None)
def test_jobs_of_one_rank_share_a_host(rank, size):
    dist.init_process_group("berth", store=dist.HashStore(), rank=0, world_size=1, timeout=LONG)
    pass_around_a_ring(0, 1, COUNT, 1)
    tensor = full(COUNT, 1)
    dist.all_reduce(tensor)
    assert is_all(tensor, 1)
    meet("end")


@needs_2_14
@on_gpu(2, backend="cpu:gloo,cuda:berth")
def test_another_back_end_may_have_the_cpu_tensors(rank, size):
    tensors = [full(COUNT, 1), torch.ones(1)]
    for tensor in tensors:
        dist.all_reduce(tensor)
        dist.all_reduce(tensor, group=dist.new_group())
    dist.barrier()
    assert all(is_all(tensor, 4) for tensor in tensors)


@needs_2_14
@on_gpu(3)
def test_a_group_can_be_split_and_shrunk(rank, size):
    tensor = full(COUNT, 1)
    dist.all_reduce(tensor, group=dist.split_group(split_ranks=[[0, 1], [2]]))
    assert is_all(tensor, 1 if rank == 2 else 2)
    meet("split")
    if rank < 2:
        dist.all_reduce(tensor, group=dist.shrink_group([2]))
        assert is_all(tensor, 4)


@on_gpu(2)
def test_a_barrier_waits_for_a_collective_whose_successor_has_ended(rank, size, monkeypatch):
    copy = berth.torch._calls._copy
    monkeypatch.setattr(berth.torch._calls, "_copy", lambda *both: (delay_stream(), copy(*both)))
    work = dist.all_reduce(full(2 * COUNT, 1)[::2], async_op=True)
    dist.all_reduce(full(1, 0))
    dist.barrier()
    assert work.is_completed()


@on_gpu(2)
def test_a_barrier_and_the_end_of_a_group_wait_for_earlier_operations(rank, size):
    for value, end in enumerate([dist.barrier, dist.destroy_process_group], 1):
        tensor = full(COUNT, value)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            if rank == 1:
                delay_stream()
            work = dist.all_reduce(tensor, async_op=True)
        end()
        assert work.is_completed() and is_all(tensor, 2 * value)


@pytest.mark.skipif(bool(torch.version.hip), reason="HIP cannot capture a wait")
@on_gpu(2)
def test_a_graph_has_collectives_on_window_tensors_and_refuses_the_rest(rank, size):
    tensor = berth.torch.zeros(COUNT, device="cuda")
    source, gathered, scattered = full(COUNT, 0), full(2 * COUNT, 0), full(COUNT // 2, 0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensor.copy_(source)
        dist.all_reduce(tensor)
        dist.all_gather_into_tensor(gathered, tensor, async_op=True).wait()
        dist.reduce_scatter_tensor(scattered, tensor, async_op=True).get_future().wait()
        for refused in (
            lambda: dist.all_reduce(source),
            lambda: dist.broadcast(tensor, 0, async_op=True),
            lambda: dist.send(tensor, 1 - rank),
        ):
            with pytest.raises(dist.DistBackendError, match=r"captured.*berth\.torch\.zeros"):
                refused()
    for value in 1, 2, 3:
        source.fill_(value + rank)
        graph.replay()
        assert is_all(gathered, 2 * value + 1) and is_all(scattered, 4 * value + 2)
    source.fill_(4)
    if rank == 1:
        delay_stream()
    graph.replay()
    dist.destroy_process_group()
    assert is_all(tensor, 8) and is_all(scattered, 16)


@contextlib.contextmanager
def failing_with(pattern):
    """The streams go on, the failure is logged, and the group's next call raises it."""
    log = logging.handlers.BufferingHandler(10)
    logging.getLogger("berth").addHandler(log)
    with contextlib.suppress(dist.DistBackendError):
        yield
    torch.cuda.synchronize()
    eventually(lambda: log.buffer)
    with pytest.raises(dist.DistBackendError, match=pattern) as caught:
        dist.all_reduce(full(1, 0))
    assert str(caught.value).rpartition("any more: ")[2] in log.buffer[0].getMessage()


@on_gpu(3, killed=[2])
def test_a_death_releases_the_streams_and_names_the_rank(rank, size):
    tensor = full(COUNT, 1)
    if rank == 2:
        wait_for("queued 0", "queued 1")
        die()
    with failing_with("rank 2"):
        work = dist.all_reduce(tensor, async_op=True)
        work.wait()
        announce(f"queued {rank}")
    assert not work.is_success()
    meet("end", [0, 1])


@on_gpu(2)
def test_a_short_message_fails_the_group_while_another_receive_waits(rank, size):
    if rank == 0:
        with failing_with("rank 1 sent .* is for exactly"):
            works = [dist.irecv(full(COUNT, 0), 1) for _ in range(2)]
            announce("queued")
            works[1].wait()
    else:
        wait_for("queued")
        with contextlib.suppress(dist.DistBackendError):  # Rank 0 may fail the group at once.
            dist.send(full(1, 1), 0)
    meet("end")


@pytest.mark.parametrize("by_wait", [False, True], ids=["of the group", "of a wait"])
@on_gpu(2)
def test_a_timeout_releases_the_streams_and_names_the_late_rank(rank, size, by_wait):
    tensor = full(COUNT, 1)
    if rank == 0:
        if not by_wait:
            dist.distributed_c10d._get_default_group().set_timeout(SHORT)
        with failing_with("timed out.*0.5 s. Rank 1 did not respond"):
            dist.all_reduce(tensor, async_op=True).wait(*[SHORT] * by_wait)
    meet("timed out")
    if rank == 1:
        with failing_with("Rank 0 had failed: timed out"):
            dist.all_reduce(tensor)
    meet("end")


@on_gpu(2)
def test_a_mistake_of_all_ranks_is_harmless_and_a_mismatch_fails_the_group(rank, size):
    tensor = full(COUNT, 1)
    with pytest.raises(TypeError, match="BAND"):
        dist.all_reduce(tensor, dist.ReduceOp.BAND)
    with pytest.raises(ValueError, match="the output has"):
        dist.all_gather_into_tensor(full(1, 0), tensor)
    with pytest.raises(ValueError, match="cpu.*in one collective"):
        dist.all_gather_into_tensor(torch.ones(2 * COUNT), tensor)
    dist.all_reduce(tensor)
    assert is_all(tensor, 2)
    meet("usable")
    with failing_with("do not match"):
        dist.all_reduce(tensor[rank:])
    meet("end")


@on_gpu(2, bound=False, killed=[1])
def test_connecting_fails_at_once_if_a_rank_is_gone(rank, size):
    meet("joined")
    if rank == 1:
        die()
    with pytest.raises(dist.DistBackendError, match="cannot connect GPU 0.*rank 1"):
        dist.all_reduce(full(1, 0))


@needs_real_gpu
@needs_2_14
@on_gpu(1, backend="cpu:berth,cuda:nccl")
def test_nccl_may_have_the_gpu_tensors(rank, size):
    for tensor in full(COUNT, 1), torch.ones(1):
        dist.all_reduce(tensor)
        assert is_all(tensor, 1)
    assert dist.group.WORLD._get_backend(torch.device("cpu")).berth_group._gpu_comms is None


@on_ranks(2)
def test_cpu_tensors_start_no_gpu(rank, size):
    dist.all_reduce(torch.ones(1), group=dist.new_group(), async_op=True).get_future().wait()
    exchange([(dist.isend, torch.ones(1), 1 - rank), (dist.irecv, torch.ones(1), 1 - rank)])
    dist.barrier()
    threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    assert not torch.cuda.is_initialized() and "berth-device\n" not in threads


@needs_real_gpu
@on_gpu(2)
def test_ddp_averages_gradients(rank, size):
    """It is the last test, because DDP imports torch's compiler, which can take long."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(300, 300).cuda())
    for _ in range(3):
        model.zero_grad()
        model(full(300, 2 * rank + 1)).sum().backward()
        assert is_all(model.module.weight.grad, 2) and is_all(model.module.bias.grad, 1)
