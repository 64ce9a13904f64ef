"""A block is held for exactly as long as some process may use it."""

import multiprocessing
import os
import pickle
import time

import pytest

import allocator
from tests.peers import Peer, PeerError
from tests.support import MiB, eventually, run_on_device, stamp_of, stamped, stats

SIZE = 4 * MiB


def is_let_go():
    return eventually(lambda: stats().shared_bytes == stats().allocated_bytes == 0)


def stays_held():
    time.sleep(0.1)
    return stats().shared_bytes == SIZE


def shared(value=1):
    return allocator.share(stamped(SIZE, value))


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def test_a_pickle_a_handle_and_each_opened_array_hold_it(any_pool, reader):
    data = pickle.dumps(shared())
    assert stays_held()
    other = stamped(SIZE, 9)
    reader("handle = pickle.loads(data); y, z = handle.open(), handle.open()[:]", data=data)
    reader("del handle, y")
    assert stays_held()
    assert (reader("stamp_of(z)"), stamp_of(other)) == (1, 9)
    del other
    reader("del z")
    assert is_let_go()
    with pytest.raises(PeerError, match="the handle is stale"):
        reader("pickle.loads(data).open()")


def test_a_block_counts_once(pool):
    array = stamped(SIZE, 1)
    handles = [allocator.share(array), allocator.share(array[5:9])]
    assert stats().shared_bytes == SIZE
    del handles
    assert (stats().shared_bytes, stats().allocated_bytes) == (0, SIZE)


def test_closing_withdraws_what_was_never_received(pool, reader):
    data = pickle.dumps(handle := shared())
    handle.close()
    assert is_let_go()
    with pytest.raises(RuntimeError, match="closed"):
        handle.open()
    with pytest.raises(RuntimeError, match="stale"):
        pickle.loads(data).open()
    reader("pickle.dumps(handle); handle.close()", handle=shared())
    assert is_let_go()


@pytest.mark.parametrize("stream", ["new_stream()", "cupy.cuda.Stream.null"])
def test_the_readers_queued_work_holds_it(any_pool, reader, stream):
    reader(
        f"""
        y, z, s = handle.open(), empty(4 * MiB), {stream}
        synchronize()
        (stall := stalled(s)).__enter__()
        with s:
            copy(y, z)
        del handle, y
        """,
        handle=shared(),
    )
    assert stays_held()
    reader("stall.__exit__(None, None, None)")
    assert is_let_go()
    assert reader("stamp_of(z, s)") == 1


def test_so_does_work_on_streams_that_the_reader_was_not_seen_to_use(pool):
    with Peer() as peer:
        code = """
            worker, z = ThreadPoolExecutor(1), empty(4 * MiB)
            worker.submit((s := new_stream()).use).result()
            (stall := stalled(s)).__enter__()
            worker.submit(copy, y := handle.open(), z).result()
            del handle, y
        """
        peer(code, handle=shared())
        assert stays_held()
        peer("stall.__exit__(None, None, None)")
        assert is_let_go()
    # Beside other threads only a free waits for a foreign stream. That was measured on an H200,
    # but CUDA does not promise it, so the strict simulated device does not do it.
    with Peer(strict=False) as peer:
        code = """
            raw = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
            address = (y := handle.open()).__cuda_array_interface__["data"][0]
            synchronize()
            (stall := stalled(raw)).__enter__()
            runtime.memsetAsync(address, 0, 512, raw)
            del handle, y
        """
        peer(code, handle=shared())
        assert stays_held()
        peer("stall.__exit__(None, None, None)")
        assert is_let_go()


def test_a_readers_older_job_does_not_hold_it(pool, reader):
    reader("y = handle.open(); del handle, y", handle=shared())
    reader("(stall := stalled(s := new_stream())).__enter__()\nwith s: z = stamped(512, 1)")
    reader("y = handle.open(); del handle, y", handle=shared())
    try:
        assert is_let_go()
    finally:
        reader("stall.__exit__(None, None, None)")


def test_a_readers_graph_holds_it(any_pool, reader):
    reader(
        """
        y, z, s = handle.open(), empty(4 * MiB), new_stream()
        synchronize()
        with s:
            s.begin_capture()
            copy(y, z)
            del handle, y
            graph = s.end_capture()
        """,
        handle=shared(),
    )
    assert stays_held()
    assert reader("graph.launch(s) or stamp_of(z, s)") == 1
    reader("del graph")
    assert is_let_go()


def test_a_killed_reader_holds_nothing(any_pool):
    with Peer() as peer:
        peer("y, data = handle.open(), pickle.dumps(handle)", handle=shared())
        assert stays_held()
    assert is_let_go()


def test_a_reader_that_has_hung_up_holds_it_until_it_is_dead_though_not_reaped(pool):
    with Peer() as peer:
        peer("y = handle.open()", handle=shared())
        peer("handle._hold._link.socket.close()")
        assert stays_held()
        peer.process.kill()
        assert is_let_go()


def test_it_passes_through_a_process_that_exits_and_through_a_fork(pool, reader):
    with Peer("import os, pickle, time") as middle:
        code = """
            wait, go = os.pipe()
            if not os.fork():
                os.read(wait, 1)
                os._exit(int(handle.open()[:1].get()[0]))
            del handle
        """
        middle(code, handle=shared(4))
        assert stays_held()
        assert middle("os.write(go, b'.') and os.waitstatus_to_exitcode(os.wait()[1])") == 4
        assert is_let_go()
        data = middle("pickle.dumps(handle)", handle=shared(5))
        middle.exit()
    assert stays_held()
    assert reader("stamp_of(pickle.loads(data).open())", data=data) == 5
    assert is_let_go()


def test_an_owner_that_is_gone_gives_an_error(reader):
    with Peer() as owner:
        owner("allocator.install(); pages = allocator.mempool('a', expandable=True)")
        owner("with pages: x = stamped(MiB, 1)")
        data = owner("pickle.dumps([allocator.share(x), allocator.share(stamped(MiB, 1))])")
        reader("handles = pickle.loads(data)", data=data)
    for handle in "handles[0]", "handles[1]", "pickle.loads(data)[0]":
        with pytest.raises(PeerError, match="process that shared the array has exited"):
            reader(f"{handle}.open()")


def test_an_owner_finishes_awaited_work_before_it_exits(reader):
    with Peer() as owner:
        owner("pool = allocator.install(expandable=True)")
        data = owner("pickle.dumps(allocator.share(stamped(MiB, 6)))")
        reader("y = pickle.loads(data).open()", data=data)
        owner.exit()
    assert reader("stamp_of(y)") == 6


def test_a_child_forked_after_cuda_started_gets_an_error_and_disturbs_nothing():
    code = """
        import os, pickle
        from tests.support import stamp_of, stamped
        allocator.install()
        handle = allocator.share(x := stamped(512, 1))
        if not os.fork():
            for refused in handle.open, lambda: allocator.share(x):
                try:
                    refused()
                except RuntimeError as error:
                    print("spawn" in str(error), flush=True)
            del handle, refused
            os._exit(0)
        print(os.wait()[1], stamp_of(handle.open()))
    """
    printed = run_on_device(code, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"})
    assert printed.split() == ["True", "True", "0", "1"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to become another user")
def test_another_user_cannot_open_it(pool):
    data = pickle.dumps(handle := shared())
    with Peer("import os, pickle, numpy, allocator; allocator.share") as peer:
        peer("os.seteuid(65534)")
        with pytest.raises(PeerError, match=r"PermissionError: .* another user's process"):
            peer("pickle.loads(data).open()", data=data)
        # The owner refuses too, should a reader take it for one of its own.
        peer("os.geteuid = lambda: 0")
        with pytest.raises(PeerError, match="stale"):
            peer("pickle.loads(data).open()")
    handle.close()


def test_many_arrays_through_a_queue_leave_nothing_behind(any_pool, reader):
    queue, usage = multiprocessing.get_context("spawn").Queue(), []
    for _ in range(2):
        for value in range(40):
            queue.put(shared(value))
            assert reader("stamp_of(globals().pop('handle').open())", handle=queue.get()) == value
        assert is_let_go()
        allocator.empty_cache()
        usage.append((descriptors(), reader("len(os.listdir('/proc/self/fd'))")))
    queue.close()
    queue.join_thread()
    assert all(later <= first for first, later in zip(*usage, strict=True))


def test_unreceived_handles_do_not_keep_an_event_each(pool, sim):
    array, created = stamped(512, 1), sim.calls["cuEventCreate"]
    sim.drain()
    handles = [allocator.share(array) for _ in range(600)]
    assert sim.calls["cuEventCreate"] - created < 300
    assert stamp_of(handles[0].open()) == 1
