# SPDX-License-Identifier: MIT
"""Windows."""

import errno

import numpy
import pytest
from processes import PATIENCE, in_child, inode_at, is_mapped, on_both


@pytest.fixture
def windows(pair):
    return on_both(pair, lambda comm: comm.window(64 * (comm.rank + 1), signals=4))


def test_a_put_is_seen_after_its_signal(windows):
    first, second = windows
    assert (first.nbytes, first.part_nbytes(1), first.info().signals) == (64, 128, 4)
    first.put(numpy.array([1.5]), 1, 112)
    first.put(numpy.array([2.5]), 1, 120, signal=3)
    assert second.wait(3, peer=0, timeout=PATIENCE) == 1
    assert second.array("float64")[-3:].tolist() == [0, 1.5, 2.5]


def test_a_signal_is_added_to_or_set(windows):
    first, second = windows
    first.signal(1, value=2)
    first.signal(1, value=3)
    assert second.wait(value=5, timeout=PATIENCE) == 5
    with pytest.raises(TimeoutError):
        second.wait(value=6, timeout=0.03)
    first.signal(1, value=2**64 - 1, add=False)
    assert second.wait(value=6, timeout=PATIENCE) == 2**64 - 1


def test_only_a_part_on_this_host_can_be_viewed(job, windows):
    first, second = windows
    if job.hosts == 1:
        first.part(1).array("uint8")[127] = 9
        assert second.buffer[127] == 9
    else:
        with pytest.raises(OSError) as caught:
            first.part(1)
        assert caught.value.errno == errno.EREMOTE


def test_a_collective_on_window_memory(job):
    def run(comm):
        array = comm.window(1 << 20).array("float32")
        array[:] = comm.rank + 1
        comm.allreduce(array)
        return set(array)

    assert job.run(run, 3) == [{6}] * 3


def test_an_empty_part_has_an_empty_array(solo):
    assert solo.window(0).array("float32").shape == (0,)


@pytest.mark.parametrize("closes_window", [False, True])
def test_a_view_outlives_the_window_and_the_communicator(pair, windows, closes_window):
    array = windows[0].array("uint8")
    array[:] = 3
    inode = inode_at(array.ctypes.data)
    for each in *(windows if closes_window else ()), *pair:
        each.close()
    assert windows[0].closed
    with pytest.raises(ValueError, match="closed"):
        windows[0].signal(1)
    assert array.sum() == in_child(array.sum) == 3 * 64
    del array
    assert inode and not is_mapped(inode)


def test_a_wait_fails_when_its_peer_is_gone(pair, windows):
    pair[1].close()
    with pytest.raises(BrokenPipeError):
        windows[0].wait(peer=1, timeout=PATIENCE)


def test_bad_arguments_are_refused(windows):
    window = windows[0]
    for call in (
        lambda: window.put(bytes(129), 1),
        lambda: window.put(b"ab", 1, 127),
        lambda: window.put(b"ab", 1, -1),
        lambda: window.put(b"ab", 1, 2**64 - 1),
        lambda: window.put(b"ab", 2),
        lambda: window.signal(1, 4),
        lambda: window.signal(1, value=-1),
        lambda: window.wait(4, timeout=0),
        lambda: window.wait(peer=-1, timeout=0),
        lambda: window.part(2),
        lambda: window.array("uint8", 65),
    ):
        with pytest.raises(ValueError):
            call()
