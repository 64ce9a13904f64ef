"""What the page says of real programs is true, at any moment and any width."""

import asyncio
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import allocator
from tests.internals import command_line, find
from tests.report.browsing import point_at, rows, text
from tests.report.snapshots import Program, frame, small_program
from tests.report.test_programs import helper, place, recorded  # noqa: F401
from tests.support import GiB, MiB


@pytest.fixture
def report(show):
    def report(**options):
        page = show(allocator.memory_snapshot(), ignore=helper, **options)
        page.click("text=By event")
        return page

    return report


def moments(page):
    page.press(".plot", "Home")
    for _ in range(int(page.get_attribute(".plot", "aria-valuemax"))):
        page.press(".plot", "Control+ArrowRight")
        yield


def test_a_leak_is_one_row_with_its_labels_beneath(report):
    kept, line = [helper(8)], place(3)
    for step in range(30):
        with allocator.label(f"step {step}"):
            kept.append(helper(2))
    page = report()
    leak, _ = rows(page, "#now")
    assert leak.startswith(line)
    assert leak.endswith("60.00 MiB step 0 step 1 step 2 and 27 more labels")
    page.click("#now summary")
    assert text(page, "#now .by-label").startswith("step 0 2.00 MiB step 1 2.00 MiB")
    assert page.locator("#now .site").count() == 1


@pytest.mark.parametrize("closed", [False, True])
def test_a_reserve_is_shown_as_one_and_never_as_pinned(report, closed):
    with allocator.mempool("kept", reserve=256 * MiB) as pool:
        small = helper(2)
    if closed:
        del small
        pool.close()
    page = report()
    assert not any(page.is_visible("#pins") for _ in moments(page))
    assert ("256.00 MiB reserve" in text(page, "#map")) != closed
    assert find(allocator.memory_snapshot())[0].pinning == []


def test_an_array_that_pins_a_segment_in_mid_run_is_listed_then(report):
    with allocator.mempool("a", limit="1GiB"):
        helper(1024)
        large = helper(1022)
        small, line = helper(2), place()
        del large, small
    page = report()
    assert not page.is_visible("#pins")
    (row,) = {row for _ in moments(page) for row in rows(page, "#pins")}
    assert row.startswith(line)
    assert row.endswith("2.00 MiB in 1 block pins 1022.00 MiB")


def caught_flags():
    (events, *_) = allocator.memory_snapshot()["device_traces"]
    return [event["caught"] for event in events if event["action"] == "oom"]


def test_a_failure_that_ends_a_thread_is_fatal(report, monkeypatch):
    allocator.record_history(False)
    monkeypatch.setattr(threading, "excepthook", (seen := []).append)
    allocator.record_history()
    threading.excepthook = functools.partial(threading.excepthook)  # The program wraps our hook.
    allocator.record_history()
    with pytest.raises(MemoryError):
        helper(9000)
    thread = threading.Thread(target=helper, args=[9000])
    thread.start(), thread.join()
    with pytest.raises(MemoryError):
        helper(9000)
    assert (caught_flags(), len(seen)) == ([True, False, True], 1)
    assert text(report(), "#failures summary").startswith("Out of memory.")


def test_failures_in_a_task_group_or_in_pytorchs_words_are_fatal():
    async def fail():
        helper(9000)

    async def both():
        async with asyncio.TaskGroup() as group:
            group.create_task(fail()), group.create_task(fail())

    try:
        with ThreadPoolExecutor(1) as executor:  # The browser's event loop has this thread.
            executor.submit(asyncio.run, both()).result()
    except ExceptionGroup as group:
        assert caught_flags() == [False, False]
        message = f"CUDA out of memory. {group.exceptions[1]}"
    try:
        raise RuntimeError(message)
    except RuntimeError:
        assert caught_flags() == [True, False]


def test_a_pause_is_marked(report):
    with allocator.mempool("model", expandable=True) as model:
        _weights = helper(64)
    model.pause()
    helper(10)
    model.resume()
    page = report()
    assert "A pool is paused" in text(page, "#chart .legend")
    point_at(page, ".pauses")
    assert "pool model is paused" in text(page, "#tooltip")


def test_it_opens_on_the_device_that_ran_out(show):
    first, second = Program(), Program(device=1)
    first.alloc(900 * MiB), second.alloc(MiB), second.record("oom", size=GiB)
    traces = [first.events, second.events]
    page = show({"segments": first.segments + second.segments, "device_traces": traces})
    assert text(page, "#devices [aria-pressed=true]") == "Device 1 (out of memory)"
    assert page.is_visible(".notice.fatal")


SPIKE_WIDTH = """(area, y) => Array.from({ length: 1300 }, (_, x) => new DOMPoint(x + 0.5, y))
    .filter((point) => area.isPointInFill(point)).length"""


def test_a_short_spike_is_wider_than_the_mark_on_it_at_every_zoom(show):
    program = Program()
    for size in [MiB] * 3000 + [900 * MiB] + [MiB] * 3000:
        program.free(program.alloc(size))
    page = show(program.snapshot())
    for _ in range(6):
        below_top = float(page.get_attribute(".peak circle", "cy")) + 10
        assert page.eval_on_selector(".layer", SPIKE_WIDTH, below_top) >= 4
        page.press(".plot", "+")


def test_at_a_pools_limit_the_advice_counts_that_pool_alone(report):
    _elsewhere = helper(500)
    with allocator.mempool("small", limit="128MiB"):
        _kept = helper(60)
        try:
            helper(100)
        except MemoryError:
            page = report()
    assert "the 60.00 MiB of live arrays in this pool" in text(page, "#failures ul")
    assert "500.00" not in text(page, "#failures")
    assert page.locator("#failures dt").last.inner_text() == "not the cause"
    assert text(page, "#chosen .about").startswith("Pool small")


def test_no_events_is_not_no_history(report, show, tmp_path, capsys):
    with allocator.mempool("early"):
        _kept = helper(10)
    allocator.record_history()
    page = show(allocator.memory_snapshot())
    assert page.locator("#no-history").count() == 0
    assert text(page, "#no-events").startswith("Device 0 has no events.")
    allocator.dump_snapshot(tmp_path / "s.json")
    command_line(["report", str(tmp_path / "s.json"), "--text"])
    assert capsys.readouterr().out.endswith("Device 0 has no events in the history.\n")
    helper(1)
    report().select_option("select", "early")
    assert text(page, "#quiet-pool") == "Pool early has no events in the history."


def test_the_page_says_where_another_allocator_took_over(show):
    page = show(small_program().snapshot() | {"gaps": ["<b>job.py:3 set another allocator"]})
    assert (
        text(page, "#gap") == "These figures are not complete. <b>job.py:3 set another allocator."
    )


CUT_OFF = """[...document.querySelectorAll("html, main *:not(svg, svg *, option)")]
    .filter((node) => node.clientWidth && node.scrollWidth > node.clientWidth + 9)
    .map((node) => node.outerHTML.slice(0, 80))"""


@pytest.fixture
def narrow(report):
    kept = []
    for number in range(9):
        with allocator.mempool(f"the_pool_of_the_encoder_{number}"):
            kept.append(eval("\n" * number + "helper(1)"))
    return report(width=380)


def test_at_380_pixels_no_text_is_cut(narrow):
    assert narrow.evaluate(CUT_OFF) == []


def test_no_choice_by_keyboard_loses_the_focus(narrow):
    buttons = narrow.locator("button:visible").element_handles()
    assert len(buttons) > 20
    for button in reversed(buttons):
        if button.is_visible():
            button.press("Enter")
            assert narrow.evaluate("document.activeElement.checkVisibility()")
            assert narrow.evaluate("document.activeElement.tagName") != "BODY"


UNWINDER = [
    frame("??", 0, "torch::unwind::unwind()"),
    frame("", 0, "c10::cuda::CUDACachingAllocator::Native::DeviceCachingAllocator::malloc()"),
    frame("/lib/libtorch_cuda.so", 0, "at::native::empty_cuda()"),
]


@pytest.mark.parametrize("file", ["??", "<unknown>", "<invalid>", "/build/unwind.inl", "libtorch"])
def test_cpp_frames_are_charged_to_the_python_line(file):
    program = Program()
    inner = [frame(file, 0, "torch::unwind::unwind()"), frame(file, 0, "cfunction_call")]
    program.alloc(MiB, [*inner, frame("/app/train.py", 17), frame("??", 0, "_start")])
    assert [(each.filename, each.line) for each in find(program.snapshot())[0].now] == [
        ("/app/train.py", 17)
    ]


def test_a_backward_pass_has_no_python_line_and_is_charged_to_its_operation():
    program = Program()
    names = [f"torch::autograd::generated::{op}Backward0::apply()" for op in ("Mm", "Add")]
    for size, name in zip((2, 1), names, strict=True):
        program.alloc(size * MiB, [*UNWINDER, frame("??", 0, name), frame("??", 0, "clone")])
    assert [each.name for each in find(program.snapshot())[0].now] == names
