"""The note that the host has read what a kernel would have computed."""

import cupy
import numpy
import pytest

KERNEL = 'extern "C" __global__ void scale(const float *x, float *y, int n) {}'


@pytest.fixture
def is_noted(sim, pool):
    def is_noted(array):
        sim.notes.clear()
        array.get()
        return any("would have computed" in note for note in sim.notes)

    return is_noted


def given():
    return cupy.asarray(numpy.ones(64, "float32"))


def test_results_are_noted_and_inputs_are_not(is_noted):
    x, y = given(), given()
    assert is_noted(x * 2)
    assert is_noted(x.sum() > 0)
    assert is_noted(x.reshape(8, 8) @ x.reshape(8, 8))
    assert is_noted(cupy.fft.fft(x))
    cupy.RawKernel(KERNEL, "scale")((1,), (1,), (x, y, 64))
    assert (is_noted(x), is_noted(y)) == (False, True)
    x.sort()
    assert is_noted(x)


def test_copies_carry_it_and_fills_clear_it(is_noted):
    x, y = given(), cupy.zeros(64, "float32")
    x[32:] += 1
    assert not is_noted(y)
    y.data.copy_from_device_async(x.data, x.nbytes)
    assert (is_noted(y[:32]), is_noted(y[31:33])) == (False, True)
    y.data.memset_async(0, y.nbytes)
    x.set(numpy.ones(64, "float32"))
    assert (is_noted(x), is_noted(y)) == (False, False)
    x += 1
    del x
    assert not is_noted(given())
