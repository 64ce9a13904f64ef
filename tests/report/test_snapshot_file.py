import gzip
import json
import lzma
import os
import pickle
import pickletools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.internals import (
    SnapshotError,
    looks_like_snapshot,
    plain_data,
    read_snapshot,
    snapshot_file,
    write_snapshot,
)
from tests.report.snapshots import frame, small_program

SNAPSHOT = small_program().snapshot()
TEXT = json.dumps(SNAPSHOT, indent=1, ensure_ascii=False)
SEGMENT = {"address": 0, "total_size": 512, "blocks": [{"size": 512, "state": "inactive"}]}

FORMS = {
    "utf-8": TEXT.encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16-be": TEXT.encode("utf-16-be"),
    "crlf": f"\n{TEXT}\n".replace("\n", "\r\n").encode(),
    "doubles": json.dumps(json.loads(TEXT, parse_int=float)).encode(),
    "gzip": gzip.compress(TEXT.encode()),
    "xz": lzma.compress(pickle.dumps(SNAPSHOT)),
    "optimised": pickletools.optimize(pickle.dumps(SNAPSHOT, 2)),
    **{f"protocol-{number}": pickle.dumps(SNAPSHOT, number) for number in (2, 3, 4, 5)},
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "snapshot"
        path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
        return read_snapshot(path)

    return read


@pytest.fixture
def refusal(read, tmp_path):
    """The cause given for a file that cannot be read."""

    def refusal(content):
        with pytest.raises(SnapshotError) as caught:
            read(content)
        name, _, cause = str(caught.value).partition(": ")
        assert name == str(tmp_path / "snapshot")
        assert cause.isprintable()
        return cause

    return refusal


@pytest.mark.parametrize(
    ("name", "start"), [("a.JSON", b"{"), ("a.pickle", b"\x80\x04"), ("a.Pkl", b"\x80\x04")]
)
def test_the_suffix_chooses_what_is_written(tmp_path, name, start):
    write_snapshot(SNAPSHOT, tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)
    assert read_snapshot(tmp_path / name) == SNAPSHOT


def test_another_suffix_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"\.json, \.pickle or \.pkl, not .*a\.txt"):
        write_snapshot(SNAPSHOT, tmp_path / "a.txt")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same(read, form):
    assert read(FORMS[form]) == SNAPSHOT


@pytest.mark.parametrize("form", sorted(FORMS.keys() - {"gzip", "xz"}))
def test_a_snapshot_is_known_by_its_head(form):
    assert looks_like_snapshot(FORMS[form][:1024])


@pytest.mark.parametrize(
    "head", [b"", b"op,id,size\n", b"[12:00:01] start", b"PK\x03\x04", b"\x80"]
)
def test_other_heads_are_not_snapshots(head):
    assert not looks_like_snapshot(head)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda inner: (
            st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner)
        ),
        max_leaves=12,
    ),
    st.integers(2, 5),
)
def test_plain_pickles_decode_as_python_decodes_them(value, protocol):
    value = [value, "long" * 100, [[n] for n in range(300)] * 2]
    assert repr(plain_data.load_pickle(pickle.dumps(value, protocol))) == repr(value)


def test_json_keeps_one_copy_of_each_frame(read):
    stacks = [event["frames"] for event in read(TEXT.encode())["device_traces"][0]]
    assert len({id(frames[0]) for frames in stacks if frames}) == 1


def test_an_old_pytorch_list_of_segments_is_completed(read):
    history = [{"addr": 4096, "real_size": 500, "frames": [frame("old.py")]}]
    blocks = [
        {"size": 512, "state": "active_allocated", "history": history},
        {"size": 1024, "state": "active_awaiting_free"},
        {"size": 512, "state": "inactive", "history": history},
    ]
    snapshot = read([{"device": 1, "address": 4096, "total_size": 2048, "blocks": blocks}])
    (segment,) = snapshot["segments"]
    assert snapshot["device_traces"] == [[], []]
    assert (segment["segment_pool_id"], segment["allocated_size"]) == ((0, 0), 512)
    assert [
        (b["address"], b["requested_size"], b["state"], b["frames"]) for b in segment["blocks"]
    ] == [
        (4096, 500, "active_allocated", [frame("old.py")]),
        (4608, 1024, "active_pending_free", []),
        (5632, 0, "inactive", []),
    ]


def test_unknown_things_are_kept_and_nulls_count_as_absent(read):
    event = {"action": "defragment", "moved": {1: [2]}, "time_us": None, "frames": None}
    assert read({"segments": [], "device_traces": [[event]]})["device_traces"] == [
        [{"action": "defragment", "moved": {"1": [2]}, "size": 0, "stream": 0, "frames": []}]
    ]


@pytest.mark.parametrize("form", ["utf-8", "utf-16", "protocol-2", "protocol-4", "gzip", "xz"])
def test_a_file_cut_anywhere_is_called_truncated(refusal, form):
    data = FORMS[form]
    for length in range(8, len(data), len(data) // 80 | 1):
        assert "truncated" in refusal(data[:length]), length


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "the file is empty"),
        (b"<!doctype html>", "not a memory snapshot"),
        (b'{"traceEvents": []}', "a profiler trace"),
        (b'{"segments": null}', "it has no 'segments'"),
        ([1, 2], "it has no 'segments'"),
        (b'{"segments": [],\n?}', "not valid JSON at line 2, column 1"),
        (b'{"segments": []}\n{"segments": []}', "more text follows"),
        (pickle.dumps({"segments": []}) * 2, "more data follows"),
        (TEXT.encode("cp1252"), "save it as UTF-8"),
        (b'{"segments": ' + b"9" * 5000 + b"}", "too many digits"),
        ({"format_version": 2}, "format version 2 is newer"),
        ({"segments": {1}}, "not plain data"),
        ({"segments": [7]}, "segments[0] must be a dict"),
        ([{**SEGMENT, "total_size": -1}], "segments[0].total_size must be a whole number"),
        ([{**SEGMENT, "total_size": "512"}], "must be a number, not the text '512'"),
        ([{**SEGMENT, "total_size": 511}], "add up to more than"),
        ([{**SEGMENT, "device": 10**9}], "segments[0].device must be below 1024"),
        ([{**SEGMENT, "blocks": [{"size": 1}]}], "segments[0].blocks[0] has no 'state'"),
        ({"segments": [], "device_traces": [[{"action": "alloc"}]]}, "[0][0] has no 'addr'"),
        (b'{"segments": [], "device_traces": [[{"time_us": NaN}]]}', "time_us must be a number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named(refusal, content, cause):
    assert cause in refusal(content)


@pytest.mark.parametrize(
    ("name", "cause"), [("a\nb", r"a\nb: No such file"), (".", ".: Is a directory")]
)
def test_a_path_that_is_no_file(tmp_path, monkeypatch, name, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SnapshotError) as caught:
        read_snapshot(name)
    assert str(caught.value).startswith(cause)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_runs_nothing(refusal, tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert "refers to a class" in refusal(pickle.dumps({"segments": MakesAFolder()}, protocol))
    assert not (tmp_path / "ran").exists()


def cycle():
    loop = []
    loop.append(loop)
    return {"segments": [], "extra": loop}


def doubled(times):
    value = ()
    for _ in range(times):
        value = value, value
    return value


BOMBS = {
    "deep json": (b"[" * 100_000 + b"]" * 100_000, "too deeply nested"),
    "deep extra": (b'{"segments": [], "a": ' + b"[" * 40 + b"]" * 40 + b"}", "too deeply nested"),
    "deep marks": (b"\x80\x04" + b"(" * 100_000 + b".", "too deeply nested"),
    "deep key": (b"\x80\x04})" + b"\x85" * 100_000 + b"Ns.", "dict key"),
    "huge memo index": (b"\x80\x04Nr\xff\xff\xff\xff.", "damaged"),
    "huge string": (b"\x80\x04X\xff\xff\xff\xffabc.", "damaged"),
    "cycle": (cycle(), "too deeply nested"),
    "doubling": ({"segments": [], "extra": doubled(30)}, "too large"),
    "shared lists": (
        {
            "segments": [],
            "device_traces": [[dict.fromkeys(map(str, range(99))) | {"action": "snapshot"}] * 1000]
            * 1000,
        },
        "too large",
    ),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_small_files_that_describe_huge_data_are_refused(refusal, bomb):
    content, cause = BOMBS[bomb]
    assert cause in refusal(content)


def test_a_shared_stack_is_not_taken_for_a_bomb(read):
    frames = [frame("deep.py", line) for line in range(2000)]
    events = [{"action": "alloc", "addr": n, "size": 1, "frames": frames} for n in range(2000)]
    assert (
        read({"segments": [], "device_traces": [events]})["device_traces"][0][-1]["frames"]
        == frames
    )


def test_an_oversized_file_is_refused_unread(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(snapshot_file.MAX_BYTES + 1)
    with pytest.raises(SnapshotError, match=r"too large \(the limit is 2\.00 GiB"):
        read_snapshot(tmp_path / "huge")


def test_the_size_limit_applies_after_decompression(refusal, monkeypatch):
    monkeypatch.setattr(snapshot_file, "MAX_BYTES", 10_000)
    assert "too large" in refusal(gzip.compress(b"{" + b" " * 10_000))


@pytest.mark.parametrize("limit", ["MAX_VALUES", "MAX_CONTAINERS"])
@pytest.mark.parametrize("form", ["utf-8", "protocol-4"])
def test_the_number_of_values_is_limited(refusal, monkeypatch, limit, form):
    monkeypatch.setattr(plain_data, limit, 20)
    assert "too large" in refusal(FORMS[form])
