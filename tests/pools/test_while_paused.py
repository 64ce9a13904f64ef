"""No ordinary call on a paused pool ends in an illegal address, and nothing is lost."""

import contextlib
import pickle
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy
import pytest

import allocator
from tests.support import MiB, copy, empty, new_stream, stamp, stamp_of, stamped, synchronize

SIZE = 4 * MiB


@pytest.fixture
def model(any_pool):
    return allocator.mempool("model", expandable=True)


def test_every_threads_cached_fft_plans_are_dropped(model):
    signal = cupy.zeros(1 << 20, "complex64")
    with ThreadPoolExecutor(1) as thread:
        for run in (lambda call: call()), (lambda call: thread.submit(call).result()):
            run(model(lambda: cupy.fft.fft(signal).shape))
            model.pause()
            assert model.stats().paused_bytes == 0
            run(lambda: cupy.fft.fft(signal).shape)
            synchronize()
            run(lambda: cupy.fft.config.get_plan_cache().clear())
            model.resume()


def test_cupys_own_launch_is_refused(model):
    with model, new_stream() as stream:
        weights = stamped(SIZE, 7)
        stream.begin_capture()
        result = copy(weights, empty(SIZE))
        graph = stream.end_capture()
    assert type(graph) is cupy.cuda.Graph
    model.pause()
    with pytest.raises(RuntimeError, match="uses the pool 'model', which is paused"):
        graph.launch(stream)
    model.resume()
    graph.launch(stream=stream)
    assert stamp_of(result, stream) == 7


@pytest.mark.parametrize("dropped", ["inside", "afterwards"])
def test_state_that_only_a_graph_holds_is_saved(model, dropped):
    current, previous = stamped(SIZE, 1), empty(SIZE)
    with model, allocator.capture() as graph:
        state = [empty(SIZE)]
        copy(state[0], previous), copy(current, state[0])
        if dropped == "inside":
            state.clear()
    state.clear()
    graph.launch()
    model.pause(), model.resume()
    stamp(current, 2)
    graph.launch()
    assert stamp_of(previous) == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda x, other: x + 1,
        lambda x, other: other * x[::2, :].T.reshape(4, 2)[0, 0],
        lambda x, other: x == 1,
        lambda x, other: cupy.add(x, 1, out=other),
        lambda x, other: cupy.sum(x),
        lambda x, other: x.get(),
        lambda x, other: cupy.asnumpy(x),
        lambda x, other: cupy.copyto(other, x),
        lambda x, other: cupy.array(x),
        lambda x, other: other.__setitem__(..., x),
        lambda x, other: x.__setitem__(0, 1),
        lambda x, other: x[cupy.zeros(2, int)],
        lambda x, other: other @ x,
        lambda x, other: cupy.dot(other, x),
        lambda x, other: cupy.concatenate([other, x]),
        lambda x, other: cupy.fft.fft(x),
        lambda x, other: numpy.sin(x),
        lambda x, other: pickle.dumps(x),
        lambda x, other: x.__cuda_array_interface__,
        lambda x, other: x.__dlpack__(),
    ],
)
def test_using_an_array_raises_and_does_no_harm(model, use):
    values = numpy.arange(16, dtype="float32").reshape(4, 4)
    with model:
        array = cupy.asarray(values)
    other = cupy.asarray(values)
    model.pause()
    with pytest.raises(RuntimeError, match="pool 'model', which is paused"):
        use(array, other)
    synchronize()
    view = array[1:]
    assert (view.shape, "paused" in repr(view)) == ((3, 4), True)
    model.resume()
    assert (type(array), type(view)) == (cupy.ndarray, cupy.ndarray)
    assert (view.get() == values[1:]).all()


@pytest.mark.parametrize("verb", ["pause", "resume"])
@pytest.mark.slow
def test_ctrl_c_twice_in_a_row_leaves_it_whole(sim, model, verb):
    others = sim.used_bytes
    with model:
        array = stamped(3 * MiB, 7)
    for after in range(200):
        if verb == "resume":
            model.pause()
        interrupts = sim.fail("*", KeyboardInterrupt(), after, 2)
        with interrupts, contextlib.suppress(KeyboardInterrupt):
            getattr(model, verb)()
        if model.is_paused:
            assert sim.used_bytes == others
            model.resume()
        assert (bool(model.malloc(MiB)), stamp_of(array)) == (True, 7)
        if not interrupts.fired:
            break
    assert 10 < after < 199
