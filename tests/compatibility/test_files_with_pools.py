"""Files that release 0.2.0 wrote open whole. The figures follow from its `program.py`."""

import json
from pathlib import Path

import pytest

from tests.compatibility.test_files import command
from tests.internals import describe_snapshot, read_snapshot, read_trace
from tests.support import GiB, MiB

FILES = Path(__file__).with_name("0.2.0")
SNAPSHOTS = ["snapshot.json", "snapshot.pickle"]
REQUESTS = [100 * MiB, 1000, 120 * MiB, 30 * MiB, 12 * MiB]
POOLS = ["model", "requests, small", "default", "scratch", "default"]


@pytest.mark.parametrize("name", [*SNAPSHOTS, "trace.csv"])
def test_each_file_has_every_request_in_its_pool(name):
    trace = read_trace(FILES / name)
    events = zip(trace.sizes, trace.pools, strict=True)
    requests = [(size, trace.pool_names[pool]) for size, pool in events if size > 0]
    assert requests == list(zip(REQUESTS, POOLS, strict=True))
    assert (len(trace), trace.peak_live_bytes) == (8, 130 * MiB + 1000)


def test_the_trace_replays_to_the_peak_of_its_run():
    row, _ = json.loads(command("replay", FILES / "trace.csv", "--json"))["results"]
    assert (row["peak_reserved_bytes"], row["error"]) == (194 * MiB, None)


def test_the_trace_has_its_options_and_every_step():
    steps = read_trace(FILES / "trace.csv").steps
    assert " ".join(step.op for step in steps) == (
        "pool pool pause trim resume pool close capture end fail"
    )
    assert [step.options for step in steps[:2]] == [
        {"expandable": True},
        {"limit": 128 * MiB, "reserve": 64 * MiB},
    ]


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_a_snapshot_has_its_label_pause_reserve_capture_and_failure(name):
    (device,) = describe_snapshot(read_snapshot(FILES / name))["devices"]
    assert (device["peakAllocated"], device["peakReserved"]) == (130 * MiB + 1024, 194 * MiB)
    assert [label for *_, label in device["labels"]] == ["load"]
    assert [device["pools"][pool]["name"] for *_, pool in device["pauses"]] == ["model"]
    assert [each["size"] for each in device["segments"] if each["reserve"]] == [64 * MiB]
    assert (device["pinning"], device["captureCount"]) == ([], 1)
    (failure,) = device["failures"]
    assert (failure["size"], failure["caught"], failure["reasons"][0]) == (
        2 * GiB,
        True,
        ["limit", "off"],
    )
