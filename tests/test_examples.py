"""The examples, the benchmarks and the manual's code all run."""

import re

import pytest

import allocator.sim
from tests.internals import Options, command_line
from tests.support import ROOT, run_command, run_on_device, run_python

SIMULATE = ["--sim", "8GiB"] * bool(allocator.sim.current())
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("drop_in", r"default +200.00 MiB"),
        ("take_turns", r"(is right: True\n.*){4}They need 132 MiB, and held 66 at most"),
        ("pools", r"peaks at 64 MiB(.|\n)*weights +64.00 MiB"),
        ("overflow", "32 MiB is on the host. Right: True"),
        ("graphs", "right: True\nThe later array is intact: True"),
    ],
)
def test_an_example(name, printed):
    result = run_command("-m", "allocator", "run", *SIMULATE, f"examples/{name}.py")
    assert result.returncode == 0, result.stderr
    assert re.search(printed, result.stdout)


@pytest.mark.sim  # On a GPU they need the device to themselves, as `make gpu-check` runs them.
@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("speed", "inside a named pool"),
        ("scaling", "bytes a block"),
        ("memory", "handles created"),
        ("latency", "after a warm-up"),
        ("trade_off", "(chosen)"),
        ("fitting", "expandable, smallest limit"),
        ("whole_programs", "slower than CuPy's pool"),
        ("pinned", "held over live"),
        ("busy", "worse on ours"),
        ("third_party", "More than on CuPy's pool"),
    ],
)
@pytest.mark.slow
def test_a_benchmark(name, printed):
    result = run_command("-m", f"benchmarks.{name}", "--quick")
    assert result.returncode == 0, result.stderr
    assert printed in result.stdout


def name_of(page):
    return str(page.relative_to(ROOT))


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=name_of)
def test_a_pages_code(page, tmp_path):
    code = f"import os; os.chdir({str(tmp_path)!r})\n{code_of(page)}\nprint('ran')"
    code = f"import warnings; warnings.filterwarnings('ignore', '.* is in host memory')\n{code}"
    for package in re.findall(r"(?:from|import) (distributed|nvtx|prometheus_client|rmm)\b", code):
        pytest.importorskip(package)
    if "allocator.sim.install" in code:
        assert run_python(code).stdout.endswith("ran\n")
    else:
        assert run_on_device(code).endswith("ran")


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors_of(target), (name, anchor)


def test_every_name_option_and_flag_is_in_the_manual(capsys):
    for command in "demo", "compare", "run", "replay", "report", "doctor":
        with pytest.raises(SystemExit):
            command_line([command, "--help"])
    flags = set(re.findall(r"--(?:no-)?([a-z-]+)", capsys.readouterr().out))
    options = vars(Options()).keys() | {"pinned", "pinned_limit"}
    names = {*allocator.__all__, *allocator.sim.__all__, *allocator.MemoryStats().as_dict()}
    names |= {name for kind in (allocator.Pool, allocator.Graph) for name in vars(kind)}
    names |= options | {f"--{flag}" for flag in flags if flag.replace("-", "_") not in options}
    manual = "".join(page.read_text() for page in PAGES)
    words = set(re.findall(r"[\w-]+", "\n".join(re.findall(r"`+([^`]+)`+", manual))))
    assert {name for name in names - words if not name.startswith("_")} == set()
