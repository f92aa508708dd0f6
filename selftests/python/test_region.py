# SPDX-License-Identifier: MIT
"""Regions, and the arrays that view shared memory."""

import math
import os
import pickle

import numpy
import pytest
from processes import KEY, PATIENCE, in_child, in_children, inode_at, is_mapped

from berth import Region


def test_two_processes_have_the_same_pages(name):
    with Region.create(name, 4096) as region:
        array = region.array("float32", (32, 32))
        region.publish()

        def write():
            other = Region.attach(name, timeout=PATIENCE).array("float32")
            other[33] = 42
            return inode_at(other.ctypes.data)

        assert in_child(write) == inode_at(array.ctypes.data) is not None
        assert array[1, 1] == array.sum() == 42


def test_a_name_is_visible_from_publishing_until_closing(name):
    name += "-größe"
    region = Region.create(name, 100)
    view = region.buffer
    with pytest.raises(TimeoutError):
        Region.attach(name, timeout=0.03)
    with pytest.raises(FileExistsError, match=name):
        Region.create(name, 100)
    region.publish()
    with Region.attach(name, timeout=PATIENCE) as other:
        assert (other.nbytes, other.created, region.created) == (100, False, True)
    region.close()
    with Region.create(name, 100) as second:
        view[0] = 1
        assert second.buffer[0] == 0


def test_the_mapping_lasts_exactly_as_long_as_its_last_view():
    with Region.create(None, 4096) as region:
        array = region.array("int32", (32, 32))
    inode, view = inode_at(array.ctypes.data), memoryview(array[1:].T[3])
    array[:] = 7
    del array
    assert view.tolist() == [7] * 31 == in_child(view.tolist)
    del view
    assert region.closed and not is_mapped(inode)


def test_a_region_that_is_dropped_is_closed(name):
    inode = inode_at(Region.create(name, 10).array("uint8").ctypes.data)
    assert not is_mapped(inode)
    assert Region.create(name, 10).created


def test_exactly_one_caller_creates(name, local_job):
    def run(comm):
        with Region.create_or_attach(name, 8, timeout=PATIENCE) as region:
            if region.created:
                region.array("int64")[0] = 5
                region.publish()
            comm.barrier()
            return region.created, region.array("int64")[0]

    assert sorted(local_job.run(run, 3)) == [(False, 5), (False, 5), (True, 5)]


@pytest.mark.parametrize("single_writer", [False, True])
def test_a_read_only_mapping_refuses_writes(name, solo, single_writer):
    with Region.create(name, 8, single_writer=single_writer) as region:
        region.publish()
        if single_writer:
            with pytest.raises(PermissionError, match="attach with read_only=True"):
                Region.attach(name, timeout=PATIENCE)
            with pytest.raises(PermissionError, match="attach with single_writer=True"):
                Region.create_or_attach(name, 8, timeout=PATIENCE)
        other = Region.attach(name, read_only=True, timeout=PATIENCE)
        region.buffer[0] = 3
    assert other.read_only and other.buffer.readonly and other.buffer[0] == 3
    with pytest.raises(ValueError, match="read-only"):
        other.array("uint8")[0] = 1
    with pytest.raises(ValueError, match="read-only"):
        solo.irecv(other.buffer)


def test_an_fd_reaches_a_region_with_no_name():
    with Region.create(None, 8) as region:

        def write(number):
            Region.from_fd(region.fileno()).buffer[number] = 9

        in_children(write, 2)
        assert region.buffer[:3].tolist() == [9, 9, 0]
    with open(os.devnull) as stream, pytest.raises((OSError, ValueError)):
        Region.from_fd(stream.fileno())


def test_a_key_and_a_socket_folder(name, socket_folder):
    options = {"key": KEY, "socket_dir": socket_folder}
    with Region.create(name, 8, **options) as region:
        region.publish()
        assert os.listdir(socket_folder)
        assert Region.attach(name, timeout=PATIENCE, **options).nbytes == 8
        with pytest.raises(TimeoutError):
            Region.attach(name, timeout=0)


def test_removing_a_name_that_the_module_lacks(name):
    with pytest.raises(OSError):
        Region.remove(name, key=KEY)


def test_info_says_what_it_got():
    with Region.create(None, 1 << 16, pages="small", pin=False) as region:
        info = region.info()
    assert (info.pages, info.pinned, info.persistent, info.huge_bytes) == ("small", False, False, 0)


def test_bytes_on_node():
    with Region.create(None, 1 << 16, node=0) as region:
        try:
            assert region.bytes_on_node(0) == 1 << 16
        except OSError as error:
            pytest.skip(f"the kernel does not say where pages are: {error}")


def test_shapes_and_offsets():
    region = Region.create(None, 100)
    region.buffer[:] = bytes(range(100))
    assert region.array("int64").shape == (12,)
    assert region.array(numpy.uint8, (2, 2), 96).tolist() == [[96, 97], [98, 99]]
    assert region.array("uint8", (), 7) == 7
    assert region.array("uint8", numpy.int64(3)).tolist() == [0, 1, 2]
    assert region.array("uint8", offset=100).shape == (0,)


@pytest.mark.parametrize(
    "arguments",
    [
        ("int32", 26),
        ("int32", -1),
        ("int32", (2**62, 4)),
        ("int32", 1, 2),
        ("int32", 1, -4),
        ("int32", 0, 104),
        ("int32", 1.5),
        ("S0",),
        (object,),
        ("no such type",),
    ],
    ids=str,
)
def test_a_bad_view_is_refused(arguments):
    with pytest.raises((ValueError, TypeError)):
        Region.create(None, 100).array(*arguments)


@pytest.mark.parametrize(
    "options, error",
    [
        ({"nbytes": 0}, ValueError),
        ({"nbytes": -1}, ValueError),
        ({"nbytes": 2**64}, ValueError),
        ({"nbytes": 2**60}, (OSError, ValueError)),
        ({"nbytes": 1e3}, TypeError),
        ({"name": "a\0b"}, ValueError),
        ({"name": "x" * 10000}, (OSError, ValueError)),
        ({"name": 3}, TypeError),
        ({"pages": "large"}, ValueError),
        ({"node": 2**40}, OverflowError),
        ({"node": -5}, (OSError, ValueError)),
        ({"key": "short"}, ValueError),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_option_is_refused(name, options, error):
    with pytest.raises(error):
        Region.create(**{"name": name, "nbytes": 8} | options)


@pytest.mark.parametrize("timeout", [-1, math.nan, -math.inf, "1"])
def test_a_bad_timeout_is_refused(name, timeout):
    with pytest.raises((ValueError, TypeError)):
        Region.attach(name, timeout=timeout)


def test_a_closed_region_refuses_calls():
    region = Region.create(None, 8)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(region)
    region.close()
    region.close()
    for call in region.publish, region.fileno, region.info, lambda: region.buffer:
        with pytest.raises(ValueError, match="the region is closed"):
            call()
