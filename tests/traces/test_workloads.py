from benchmarks.workloads import workloads
from tests.traces.samples import check_consistent


def test_workloads_are_sound_repeatable_and_of_a_useful_size():
    traces = workloads()
    assert traces == workloads()
    assert len({trace.name for trace in traces}) == 8
    for trace in traces:
        check_consistent(trace)
        assert 2_000 <= len(trace) <= 30_000
        assert 0.2 <= trace.peak_live_bytes / 2**30 <= 8
