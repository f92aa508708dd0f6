# SPDX-License-Identifier: MIT
"""Dead, stopped and late ranks, aborts and interrupts."""

import contextlib
import functools
import os
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch._dynamo  # DDP imports it, which each rank would otherwise do.
import torch.distributed as dist
from forked_ranks import (
    LONG,
    SHORT,
    announce,
    die,
    eventually,
    init,
    job_file,
    meet,
    on_ranks,
    wait_for,
)
from torch._C._distributed_c10d import ErrorType
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

OPERATIONS = {
    "all_reduce": lambda group, peer: dist.all_reduce(torch.ones(3), group=group),
    "long_all_reduce": lambda group, peer: dist.all_reduce(torch.ones(1 << 19), group=group),
    "async_barrier": lambda group, peer: dist.barrier(group, async_op=True).wait(),
    "recv": lambda group, peer: dist.recv(torch.ones(3), peer, group),
}


def error_of(operation, *arguments):
    with pytest.raises(dist.DistBackendError) as caught:
        operation(*arguments)
    return str(caught.value)


def catch_up(group):
    """A late rank may still complete the collective that the others had started."""
    with contextlib.suppress(dist.DistBackendError):
        dist.barrier(group)


def state_of(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("cpu")).get_error()


def names_as_late(message, rank):
    if "did not respond" in message:
        return f"Rank {rank} did not respond" in message
    return f"waiting for rank {rank} " in message or f"a message from rank {rank}," in message


@on_ranks(4, also_on_two_hosts=True, killed=[3])
def test_a_dead_rank_is_named_on_every_other_rank(rank, size):
    victim = 3
    groups = {name: dist.new_group() for name in OPERATIONS}
    others = dist.new_group([each for each in range(size) if each != victim])
    pending = None if rank == victim else dist.all_reduce(torch.ones(3), async_op=True)
    meet("ready")
    if rank == victim:
        die()
    assert f"rank {victim} " in error_of(pending.wait)
    assert pending.is_completed() and not pending.is_success()
    assert state_of() == ErrorType.COMM_ERROR
    for name, operation in OPERATIONS.items():
        assert f"rank {victim} " in error_of(operation, groups[name], victim)
    assert f"Rank {victim} " in error_of(dist.monitored_barrier, groups["recv"])
    dist.barrier(others)


@on_ranks(4, also_on_two_hosts=True)
def test_the_first_rank_to_leave_is_named_after_others_have_followed(rank, size):
    dist.barrier()
    if rank != 3:
        wait_for(f"left {(rank - 1) % size}")
        assert "rank 3 " in error_of(dist.barrier)
    dist.destroy_process_group()
    announce(f"left {rank}")


@pytest.mark.parametrize("late", [2, 3])
@on_ranks(4, also_on_two_hosts=True)
def test_a_late_rank_is_named_on_every_other_rank(rank, size, late):
    """Rank 1 starts last and has a short timeout. The others learn the reason from it."""
    for length in 3, 1 << 19:
        group = dist.new_group()
        tensor = torch.ones(length)
        dist.all_reduce(tensor, group=group)
        if rank not in (1, late):
            operation = dist.all_reduce(tensor, group=group, async_op=True).wait
        else:
            operation = functools.partial(dist.all_reduce, tensor, group=group)
        meet(f"started {length}")
        if rank == 1:
            dist.set_timeout(2 * SHORT, group)
        if rank != late:
            message = error_of(operation)
            assert names_as_late(message, late), message
        meet(f"failed {length}")
        if rank == late:
            catch_up(group)
        assert "timed out" in error_of(dist.barrier, group)
    dist.barrier()


@on_ranks(4, also_on_two_hosts=True)
def test_a_stopped_rank_is_named_with_the_groups_global_ranks(rank, size):
    group = dist.new_group([1, 2, 3])
    dist.barrier()
    if rank == 3:
        job_file("pid").write_text(str(os.getpid()))
    meet("ready")
    pid = int(job_file("pid").read_text())
    if rank == 0:
        os.kill(pid, signal.SIGSTOP)
        announce("stopped")
        meet("failed", [0, 1, 2])
        os.kill(pid, signal.SIGCONT)
    elif rank != 3:
        work = dist.barrier(group, async_op=True)
        meet("started", [1, 2])
        wait_for("stopped")
        message = error_of(work.wait, 2 * SHORT)
        assert names_as_late(message, 2) and "global ranks [1, 2, 3]" in message, message
        meet("failed", [0, 1, 2])
    dist.barrier()


@pytest.mark.parametrize("how", ["group", "call", "wait", "future", "poll", "recv"])
@on_ranks(2)
def test_a_group_that_has_timed_out_stays_failed(rank, size, how):
    group = dist.new_group()
    tensor = torch.ones(2)
    if how not in ("call", "wait"):
        dist.set_timeout(SHORT, group)
    if rank == 0:
        with pytest.raises(RuntimeError, match="timed out .* rank 1"):
            if how == "group":
                dist.all_reduce(tensor, group=group)
            elif how == "call":
                dist.barrier(group, timeout=SHORT)
            elif how == "recv":
                dist.recv(tensor, 1, group)
            else:
                work = dist.all_reduce(tensor, group=group, async_op=True)
                if how == "poll":
                    eventually(work.is_completed)
                work.get_future().wait() if how == "future" else work.wait(SHORT)
        assert state_of(group) == ErrorType.TIMEOUT
    meet("timed out")
    dist.set_timeout(LONG, group)
    if rank == 1:
        catch_up(group)
    for operation in OPERATIONS.values():
        assert "timed out" in error_of(operation, group, 1 - rank)
    assert state_of() == ErrorType.SUCCESS
    dist.barrier(dist.new_group(timeout=timedelta(days=100_000)))


@on_ranks(3, backend=None)
def test_a_rank_that_does_not_join_is_named(rank, size):
    if rank != 2:
        meet("ready", [0, 1])
        message = error_of(lambda: init(timeout=4 * SHORT))
        assert "cannot join" in message and (rank or "rank 2" in message), message
    meet("end")


@on_ranks(2)
def test_a_rank_that_does_not_make_a_group_is_named(rank, size):
    if rank == 0:
        assert "rank 1" in error_of(lambda: dist.new_group(timeout=SHORT))
    meet("end")
    dist.barrier()


@pytest.mark.parametrize("name", [*OPERATIONS, "monitored_barrier"])
@on_ranks(2)
def test_an_abort_ends_the_waits_of_this_rank_and_fails_its_peers(rank, size, name):
    group = dist.new_group(timeout=timedelta(hours=1))
    operation = OPERATIONS.get(name, lambda group, peer: dist.monitored_barrier(group))
    if rank == 0:
        future = dist.irecv(torch.ones(1), 1, group, tag=1).get_future()
        threading.Timer(0.1, group.abort).start()
        assert "aborted" in error_of(operation, group, 1)
        with pytest.raises(RuntimeError, match="aborted"):
            future.wait()
    meet("aborted")
    if rank == 1:
        catch_up(group)
    assert "aborted" in error_of(dist.barrier, group)
    dist.barrier()


@on_ranks(2)
def test_the_default_group_can_be_made_again_after_an_abort(rank, size):
    work = dist.barrier(async_op=True) if rank == 0 else None
    meet("started")
    dist.distributed_c10d._abort_process_group()
    assert rank or "aborted" in error_of(work.wait)
    init(init_method=f"file://{job_file('second store')}")
    dist.barrier(dist.new_group())


@pytest.mark.parametrize("name", ["all_reduce", "async_barrier", "recv"])
@on_ranks(2)
def test_ctrl_c_ends_a_wait(rank, size, name):
    dist.set_timeout(timedelta(hours=1))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if rank == 0:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            OPERATIONS[name](None, 1)
    meet("interrupted")
    if rank == 1 and name != "recv":
        OPERATIONS[name](None, 0)
    tensor = torch.ones(1)
    dist.all_reduce(tensor)
    assert tensor == 2


def wait_with_handler(work, action):
    """Wait for the work, and run the action in a signal handler inside that wait."""

    def handler(number, frame):
        if frame.f_code.co_name == "_wait":
            signal.setitimer(signal.ITIMER_REAL, 0)
            action()

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
    work.wait()


@on_ranks(2)
def test_a_signal_handler_can_run_a_barrier_inside_a_wait(rank, size):
    def action():
        with pytest.raises(RuntimeError, match="signal handler cannot wait"):
            work.wait()
        assert not work.is_completed()
        announce("interrupted")
        dist.barrier()

    tensor = torch.ones(1)
    if rank == 0:
        work = dist.all_reduce(tensor, async_op=True)
        wait_with_handler(work, action)
    else:
        wait_for("interrupted")
        dist.all_reduce(tensor)
        dist.barrier()
    assert tensor == 2


@on_ranks(2)
def test_a_signal_handler_can_destroy_the_group_inside_a_wait(rank, size):
    if rank == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        with pytest.raises(dist.DistBackendError, match="destroyed"):
            wait_with_handler(work, dist.destroy_process_group)
    meet("destroyed")


@pytest.mark.parametrize("hook", [None, allreduce_hook], ids=["no_hook", "hook"])
@on_ranks(2, killed=[1])
def test_a_failed_future_is_an_error_in_backward(rank, size, hook):
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    if hook:
        model.register_comm_hook(None, hook)
    loss = model(torch.ones(2)).sum()
    meet("ready")
    if rank == 1:
        die()
    with pytest.raises(RuntimeError, match="rank 1 .* died"):
        loss.backward()


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(2)
def test_a_signal_handlers_timeout_is_not_the_groups(rank, size, async_op):
    places = []

    def handler(_, frame):
        """The caller is in its wait once it stays in one place."""
        places.append((frame.f_code.co_name, frame.f_lasti))
        if places[-1][0] in ("allreduce", "_wait") and places.count(places[-1]) == 3:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise TimeoutError("of the handler")

    tensor = torch.ones(1)
    if rank == 0:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        with pytest.raises(TimeoutError, match="^of the handler$"):
            dist.all_reduce(tensor, async_op=async_op).wait()
    meet("interrupted")
    if rank == 1:
        dist.all_reduce(tensor)
    dist.barrier()
    assert tensor.item() == 2
