# SPDX-License-Identifier: MIT
"""Making objects, Python's exit, forked children that exit, and leaks."""

import contextlib
import gc
import os
import sys

import numpy
import pytest
from processes import PATIENCE, in_child, in_thread, on_both, run_python, shared_mappings

import berth

VIEWS = """
    import atexit, os, sys, threading, berth
    atexit.register(lambda: print([view[0] for view in views]))
    comm = berth.join(f"test-{os.getpid()}", rank=0, size=1)
    region, window, writer = berth.Region.create(None, 8), comm.window(8), berth.Channel.create()
    reader, idle = berth.Channel.attach(writer.handle), berth.Channel.attach(writer.handle)
    writer.send_bytes(b"\\3")
    idle.recv_bytes()
    views = [region.buffer, window.buffer, reader.recv_bytes(copy=False)]
    views[0][0], views[1][0] = 1, 2
"""


def test_a_window_keeps_its_contents_until_a_forked_child_has_gone():
    source = """
    import os, berth
    comm = berth.join(f"test-{os.getpid()}", rank=0, size=1)
    comm.window(1).close()
    before = comm.info().shared_bytes
    view = comm.window(8 << 20).buffer
    view[5] = 7
    wait_end, go_end = os.pipe()
    import warnings; warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    if not os.fork():
        os.read(wait_end, 1)
        os._exit(view[5])
    del view
    comm.window(8 << 20).close()
    os.write(go_end, b"x")
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    comm.window(1).close()
    print(comm.info().shared_bytes - before)
    """
    assert run_python(source) == "7\n0\n"


@pytest.mark.parametrize("ending", ["pass", "comm.close(); region.close(); reader.close()"])
def test_an_exit_handler_can_use_views(ending):
    assert run_python(f"{VIEWS}\n    {ending}") == "[1, 2, 3]\n"


def test_daemon_threads_can_be_waiting_and_reading_at_exit():
    source = """
    def read():
        while True:
            for view in views:
                os.write(null, view)

    null = os.open(os.devnull, os.O_WRONLY)
    waits = comm.probe, lambda: comm.recv(bytearray(1)), lambda: window.wait(peer=0), idle.recv
    threads = [threading.Thread(target=wait, daemon=True) for wait in (*waits, read)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(0.01)
        assert thread.is_alive()
    """
    assert run_python(VIEWS + source) == "[1, 2, 3]\n"


def test_a_forked_child_exits_without_disturbing_its_parent():
    source = """
    named = berth.Region.create(f"test-{os.getpid()}", 8)
    named.publish()
    request, got = comm.irecv(bytearray(1)), []
    thread = threading.Thread(target=lambda: got.append(idle.recv()))
    thread.start()
    thread.join(0.01)
    import warnings; warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    if not os.fork():
        sys.exit()
    assert os.wait()[1] == 0
    comm.send(b"x", 0)
    writer.send("y")
    thread.join()
    window.signal(0)
    attached = berth.Region.attach(f"test-{os.getpid()}")
    print(request.wait().nbytes, got, window.wait(), attached.nbytes, writer.info().readers)
    """
    assert run_python(VIEWS + source) == "[1, 2, 3]\n1 ['y'] 1 8 2\n[1, 2, 3]\n"


@pytest.mark.parametrize("ending", ["pass", "ctypes.pythonapi.Py_IncRef(ctypes.py_object(comm))"])
def test_exiting_without_closing_delivers_what_was_sent(job, ending):
    source = f"""
    import ctypes, berth
    comm = berth.join(**{job.options(1, 2)})
    for number in range(40):
        comm.send(bytes([number]) * 100_000, 0)
    {ending}
    """
    sender, out = in_thread(run_python, source), bytearray(100_000)
    with job.join(0, 2) as comm:
        for number in range(40):
            comm.recv(out, 1, timeout=PATIENCE)
            assert set(out) == {number}
        with pytest.raises(BrokenPipeError):
            comm.recv(out, 1, timeout=PATIENCE)
    sender.result(PATIENCE)


def test_importing_needs_neither_numpy_nor_torch():
    assert run_python("import sys, berth; print({'numpy', 'torch'} & {*sys.modules})") == "set()\n"


def test_objects_that_are_dropped_leave_no_fd_or_mapping(job, name, tmp_path):
    def make_everything():
        pair = job.pair()
        windows = on_both(pair, lambda comm: comm.split(0).window(8).array("uint8"))
        pair[0].irecv(windows[0])
        region, writer = berth.Region.create(name, 8), berth.Channel.create()
        region.publish()
        reader = berth.Channel.attach(writer.handle)
        writer.send(berth.Region.attach(name).array("uint8"))
        reader.recv(copy=False)
        berth.Cache(tmp_path / "cache").put("category", "key", b"")
        pair[0].close()

    def count():
        return len(os.listdir("/proc/self/fd")), len(shared_mappings())

    def run():
        gc.disable()
        make_everything()
        before = count()
        for _ in range(5):
            make_everything()
        assert count() == before

    in_child(run)


def test_calls_leak_no_references(solo):
    data, window, cache = numpy.ones(4), solo.window(64), berth.Cache()
    writer = berth.Channel.create()
    reader = berth.Channel.attach(writer.handle)
    calls = [
        lambda: (solo.send(data, 0), solo.probe(), solo.recv(data)),
        lambda: berth.wait_any([solo.isend(data, 0), solo.irecv(data)]),
        lambda: solo.recv(data, timeout=0),
        lambda: solo.isend(data, "bad"),
        lambda: solo.allreduce(data, timeout=1),
        lambda: solo.allgather(data, data, counts=[3]),
        lambda: (window.put(data, 0), window.array("uint8"), window.info(), solo.peer(0)),
        lambda: window.put(data, 0, -1),
        lambda: (writer.send([data]), reader.recv(), writer.send([data]), reader.recv(copy=False)),
        lambda: (writer.send_bytes(data), reader.recv_bytes(), reader.info()),
        lambda: (cache.put("a", "b", data), cache.get("a", "b"), cache.entries(), cache.info()),
        lambda: berth.tune(cache, "c", "d", {"only": data.sum}),
    ]

    def repeat(times):
        for call in calls * times:
            with contextlib.suppress(TimeoutError, TypeError, ValueError):
                call()
        gc.collect()
        # It keeps the names of attributes that have been looked up.
        sys._clear_type_cache()
        return sys.getrefcount(data), sys.getallocatedblocks()

    times = 100
    references, blocks = repeat(times)
    references_after, blocks_after = repeat(times)
    assert references_after == references and blocks_after - blocks < times / 2


@pytest.mark.parametrize(
    "kind, call",
    [
        (berth.Region, "Region.create"),
        (berth.Channel, "Channel.create"),
        (berth.Communicator, "berth.join"),
        (berth.Window, "Communicator.window"),
        (berth.Policy, "Policy.derive"),
        (berth.Binding, "Policy.apply"),
    ],
)
def test_calling_a_class_that_wraps_a_handle_names_the_right_call(kind, call):
    for arguments in (), ("name", 4096):
        with pytest.raises(TypeError, match=f"cannot be made directly; call {call}"):
            kind(*arguments)
