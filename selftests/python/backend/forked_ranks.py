# SPDX-License-Identifier: MIT
"""Runs a test on ranks that are forked from pytest, so that torch is imported only once."""

import contextlib
import ctypes
import faulthandler
import functools
import gc
import inspect
import multiprocessing.connection
import os
import signal
import subprocess
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import berth.torch

SELFTESTS = Path(__file__).resolve().parents[2]
DEADLINE = int(os.environ.get("BERTH_TEST_RANK_SECONDS", 90))
LONG = timedelta(seconds=60)
SHORT = timedelta(seconds=0.5)
_CLONE_NEWNET = 0x40000000

berth.torch.register()
# Its first call imports much of torch, which each rank would otherwise do again.
torch.testing.assert_close(torch.ones(1), torch.ones(1))
_folder = None


def job_file(name):
    """A path that all ranks of the job share."""
    return Path(_folder, name)


def eventually(condition):
    deadline = time.monotonic() + LONG.total_seconds()
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)


def announce(event):
    """Tell the other ranks of an event, without berth."""
    job_file(f"event {event}").touch()


def wait_for(*events):
    eventually(lambda: all(job_file(f"event {event}").exists() for event in events))


def meet(event, ranks=None):
    """Wait, without berth, until those ranks have come here. Any rank may call it."""
    announce(f"{event} {os.environ['RANK']}")
    ranks = range(int(os.environ["WORLD_SIZE"])) if ranks is None else ranks
    wait_for(*(f"{event} {rank}" for rank in ranks))


def init(backend="berth", **options):
    defaults = {"init_method": f"file://{job_file('store')}", "timeout": LONG}
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group(backend, **place, **(defaults | options))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def two_hosts():
    """Make the hosts of network.sh, and yield a process that is in their mount namespace."""
    unshare = ["unshare", "--net", "--mount"]
    trial = subprocess.run([*unshare, *"ip link add trial type veth".split()], capture_output=True)
    if trial.returncode:
        pytest.skip("it cannot make network namespaces with veth here")
    command = [*unshare, SELFTESTS / "net/network.sh", "2", "sh", "-c", "echo ready; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as switch:
        assert switch.stdout.readline() == b"ready\n"
        yield switch.pid


def _enter_host(switch, host):
    with open(f"/proc/{switch}/root/run/netns/host{host}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0


def _be_rank(function, rank, size, backend, switch):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    faulthandler.dump_traceback_later(DEADLINE - 5, file=2)
    try:
        if switch:
            _enter_host(switch, 2 * rank // size)
        if backend:
            init(backend)
        if switch and backend == "berth":
            comm = berth.torch.communicator()
            assert comm.peer(0).host != comm.peer(size - 1).host
        function(rank, size)
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException:
        job_file(f"failure {rank}").write_text(f"Rank {rank}:\n{traceback.format_exc()}")
        os._exit(1)


def _wait_for_ranks(processes, expected):
    """Return at the first unexpected status, since the other ranks may be waiting for that one."""
    deadline = time.monotonic() + DEADLINE
    while time.monotonic() < deadline:
        statuses = [process.exitcode for process in processes]
        running = [each.sentinel for each, status in zip(processes, statuses) if status is None]
        if not running or any(got not in (None, want) for got, want in zip(statuses, expected)):
            break
        multiprocessing.connection.wait(running, 0.2)
    return statuses


def run(function, size, *, backend="berth", hosts=1, killed=()):
    """Call function(rank, size) on each rank, in a process group unless the back end is None."""
    global _folder
    # A collection in a rank would otherwise copy every page of the parent's objects.
    gc.freeze()
    fork = multiprocessing.get_context("fork")
    network = two_hosts() if hosts == 2 else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as _folder, network as switch:
        processes = [
            fork.Process(target=_be_rank, args=(function, rank, size, backend, switch))
            for rank in range(size)
        ]
        expected = [-signal.SIGKILL if rank in killed else 0 for rank in range(size)]
        for process in processes:
            process.start()
        try:
            statuses = _wait_for_ranks(processes, expected)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()
        if statuses != expected:
            failures = [path.read_text() for path in sorted(Path(_folder).glob("failure *"))]
            pytest.fail("\n".join([f"The statuses are {statuses}.", *failures]), pytrace=False)


def on_ranks(*sizes, also_on_two_hosts=False, **options):
    """Make a test of function(rank, size, ...). pytest supplies its other arguments."""
    layouts = [pytest.param((size, 1), id=f"{size}_ranks") for size in sizes]
    if also_on_two_hosts:
        layouts.append(pytest.param((sizes[-1], 2), id="2_hosts"))

    def decorate(function):
        @functools.wraps(function)
        def test(layout, **arguments):
            run(functools.partial(function, **arguments), layout[0], hosts=layout[1], **options)

        first, _, *others = inspect.signature(function).parameters.values()
        test.__signature__ = inspect.Signature([first.replace(name="layout"), *others])
        return pytest.mark.parametrize("layout", layouts)(test)

    return decorate
