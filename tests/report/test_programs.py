"""Questions that people ask of real programs, answered in the page."""

import sys
from pathlib import Path

import cupy
import pytest

import allocator
from tests.internals import command_line, read_snapshot
from tests.report.browsing import drag, point_at, rows, text
from tests.support import GiB, MiB


def place(offset=0):
    """The caller's line, as the page names it."""
    caller = sys._getframe(1)
    return f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno + offset} "


def helper(size):
    return cupy.empty(size * MiB, "uint8")


@pytest.fixture(autouse=True)
def recorded(install_on):
    install_on(8 * GiB)
    allocator.record_history()


@pytest.fixture
def report(show, tmp_path):
    """The page of the program so far, by way of a file. The helper is ignored by default."""

    def report(ignore=helper, **options):
        allocator.dump_snapshot(tmp_path / "snapshot.json")
        page = show(read_snapshot(tmp_path / "snapshot.json"), ignore=ignore, **options)
        page.click("text=By event")
        return page

    return report


def test_a_leak_that_is_neither_at_the_peak_nor_at_the_end_is_found_on_its_ramp(report):
    helper(600)
    leaked, leak = [helper(2) for _ in range(100)], place()
    del leaked
    page = report()
    assert leak not in text(page, "#chosen") + text(page, "#now")
    point_at(page, ".plot", 0.3)
    assert leak in text(page, "#tooltip")
    drag(page, 0.3, 0.3)
    assert rows(page, "#chosen")[0].startswith(leak)
    drag(page, 0.15, 0.3)
    assert text(page, "#chosen h2") == "Change over the range"
    (grown,) = rows(page, "#chosen")
    assert grown.startswith(leak)
    assert " blocks · +" in grown


def test_reserves_and_paused_pools_are_named(report, tmp_path, capsys):
    allocator.mempool("<b>kept", reserve=32 * MiB)
    with allocator.mempool("model", expandable=True) as model:
        _weights = helper(64)
    model.pause(keep=False)
    page = report()
    assert text(page, "#reserved strong") == "32.00 MiB"
    command_line(["report", str(tmp_path / "snapshot.json"), "--text"])
    for shown in text(page, "#pool-notes"), capsys.readouterr().out:
        assert "'<b>kept' on device 0 keeps a reserve of 32.00 MiB" in shown
        assert "'model' on device 0 is paused: its 64.00 MiB" in shown


def test_the_lists_follow_a_lower_spike_and_a_pool(report):
    highest, lower, pooled = place(1), place(2), place(4)
    helper(600)
    helper(300)
    with allocator.mempool("a"):
        _kept = helper(10)
    page = report()
    assert rows(page, "#chosen")[0].startswith(highest)
    for _ in range(10):
        page.press(".plot", "ArrowRight")
        if "300.00 MiB" in page.get_attribute(".plot", "aria-valuetext"):
            break
    assert rows(page, "#chosen")[0].startswith(lower)
    page.click("button:text-is('Peak')")
    page.select_option("select", "a")
    assert text(page, "#chosen h2") == "Held at the peak"
    assert rows(page, "#chosen")[0].startswith(pooled)
    page.select_option("select", "default")
    assert rows(page, "#now") == []


def test_running_out_is_blamed_on_what_was_held_then(report):
    helper(7680)
    culprit = place(2)
    try:
        [helper(1024) for _ in range(9)]
    except MemoryError as error:
        held, page = error.allocated_bytes, report()
    assert text(page, "#allocated").startswith(f"Allocated at the failure {held / GiB:.2f} GiB")
    assert page.locator("#cached").count() == 0
    for card in ".fatal", "#chosen":
        assert rows(page, card)[0].startswith(culprit)


def test_a_caught_failure_shows_its_pool_limit_reasons_and_advice(report):
    _elsewhere = helper(500)
    with allocator.mempool("small", limit="128MiB"):
        _kept, holder = helper(60), place()
        with pytest.raises(MemoryError):
            helper(100)
    page = report()
    summary = text(page, "#failures summary")
    assert summary.startswith("A request failed, and the program went on. No room for 100.00 MiB")
    assert "in pool “small”" in summary
    assert summary.endswith("the pool's limit was 128.00 MiB.")
    assert page.locator(".fatal").count() == 0
    page.click("#failures summary")
    assert "which leaves too little" in text(page, "#failures dl")
    assert "Raise the limit by at least" in text(page, "#failures ul")
    (row,) = rows(page, "#failures")
    assert row.startswith(holder)
    page.click("text=Show on the chart")
    assert (text(page, "#chosen h2"), rows(page, "#chosen")) == ("Held at the failure", [row])


def test_a_small_array_that_pins_a_large_segment_is_listed_and_can_be_pointed_at(report):
    with allocator.mempool("a", limit="1GiB"):
        helper(1024)
        _large = helper(1022)
        _small, line = helper(2), place()
        del _large
    page = report()
    (row,) = rows(page, "#pins")
    assert row.startswith(line)
    assert row.endswith("2.00 MiB in 1 block pins 1022.00 MiB")
    point_at(page, ".segment svg", 0.999)
    assert line in text(page, "#tooltip")


def test_memory_held_for_a_graph_has_its_line(report):
    with allocator.capture() as _graph:
        line = place(1)
        helper(64)
    page = report()
    assert rows(page, "#graphs")[0].startswith(line)
    point_at(page, ".segment svg")
    assert text(page, "#tooltip").startswith("Held for a graph 64.00 MiB")
    assert line in text(page, "#tooltip")


def test_one_helpers_arrays_are_told_apart_by_caller(report):
    _first, first = helper(30), place()
    _second, second = helper(10), place()
    page = report(ignore=())
    assert len(rows(page, "#now")) == 1
    calls = [page.locator(f"#callers button:has-text('{line}')") for line in (first, second)]
    wide, narrow = (call.bounding_box()["width"] for call in calls)
    assert wide / narrow == pytest.approx(3, rel=0.01)
    calls[1].press("Enter")
    assert calls[0].count() == 0
    assert calls[1].bounding_box()["width"] == pytest.approx(wide + narrow, abs=1)


def test_the_keyboard_chooses_zooms_and_walks_the_map(report):
    arrays = [cupy.empty(1024, "uint8") for _ in range(3)]
    _last, line = cupy.empty(2048, "uint8"), place()
    page = report()
    page.focus("text=By event")
    for key in "Tab", "Home", "Shift+End":
        page.keyboard.press(key)
    assert text(page, "#chosen .heading") == "Change over the range +5.00 KiB"
    for key in "Escape", "+":
        page.keyboard.press(key)
    assert "event 0" not in page.text_content(".plot")
    page.keyboard.press("Home")
    assert "event 0" in page.text_content(".plot")
    page.focus("#pools button")
    for key in ["Tab"] + ["ArrowRight"] * len(arrays):
        page.keyboard.press(key)
    assert text(page, "#map .picked").startswith("Allocated 2.00 KiB")
    assert line in text(page, "#map .site")


OVERFLOWING = """[...document.querySelectorAll("html, .holder *, .key, .key *, .notice, .card")]
    .filter((node) => node.clientWidth && node.scrollWidth > node.clientWidth + 1)
    .map((node) => node.outerHTML.slice(0, 80))"""


def test_a_narrow_page_cuts_nothing_off_and_tells_like_names_apart(report):
    arrays = []
    for folder in "ab":
        with allocator.mempool(
            "an_encoder_pool_with_a_name_that_is_very_long_indeed_" * 2 + folder
        ):
            source = "\n" * 1233 + "cupy.empty(1 << 20)"
            arrays.append(eval(compile(source, f"/app/{folder}/utils.py", "eval")))
    for _ in range(12):
        with allocator.mempool("request") as pool:
            arrays.append(helper(2))
        pool.close()
    page = report(width=380)
    page.click("#pools .more")
    assert page.evaluate(OVERFLOWING) == []
    assert [row.split()[0] for row in rows(page, "#now")[:2]] == [
        "a/utils.py:1234",
        "b/utils.py:1234",
    ]
    names = page.locator("#pools td:first-child").all_inner_texts()
    assert len(set(names)) == 14
    assert "request #12" in names


def test_a_long_history_is_exact_however_far_it_is_zoomed(report):
    for number in range(5000):
        cupy.empty(512 * (1 + number % 1000), "uint8")
    page = report()
    for key in ["+"] * 8:
        page.press(".plot", key)
    sizes = []
    for _ in range(6):
        page.press(".plot", "ArrowLeft")
        sizes.append(text(page, "#chosen .heading .muted"))
    assert sizes == ["0 B", "0 B", "499.50 KiB", "0 B", "0 B", "499.00 KiB"]


def test_the_page_says_if_the_device_was_simulated_or_the_ring_wrapped(report):
    allocator.record_history(max_entries=5)
    helper(1), helper(1), helper(1)
    page = report()
    assert page.locator("#simulated").count() == bool(allocator.sim.current())
    assert "events were dropped" in text(page, "#dropped")
