"""Sizes that differ a little and then stay fixed, as in convolutions.

There CuPy's pool does well.
"""

import cupy
import pytest

import allocator
from tests.support import MiB, empty, new_stream, stalled, stamped


def _outgrows_once(unit):
    kept = [empty(100 * unit) for _ in range(4)]
    empty(110 * unit)
    kept += [empty(120 * unit) for _ in range(2)]


def _fills_no_shared_segment(unit):
    kept = [empty(9 * unit + 512)]
    kept.append(empty(13 * unit // 2))


@pytest.mark.sim
@pytest.mark.parametrize("program", [_outgrows_once, _fills_no_shared_segment])
def test_padding_does_not_take_it_past_cupys_pool(sim, cupys_pool, program):
    def growth():
        sim.reset_peak()
        before = sim.used_bytes
        program(MiB)
        return sim.peak_bytes - before

    with cupy.cuda.using_allocator(cupys_pool.malloc):
        cupys = growth()
    allocator.install()
    with stalled(busy := new_stream()):
        with busy:
            job = stamped(512, 1)
        assert growth() <= cupys
    del job
