"""What gets installed, and the two ways to start it."""

import os
import re
import shutil
import subprocess
import tomllib

import pytest

from tests.support import ROOT, run_command

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

NVIDIA_SMI = """#!/bin/sh
case "$*" in
"") echo "| NVIDIA-SMI 580.65    Driver Version: 580.65    CUDA Version: {driver}    |" ;;
"--query-gpu=compute_cap --format=csv,noheader") printf '%s\\n' {capabilities} ;;
*) exit 2 ;;
esac
"""


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("driver", "capabilities", "extra"),
    [
        ("13.0", "7.0", "cuda12x"),
        ("13.0", "6.1", "cuda12x"),
        ("13.0", "9.0 7.0", "cuda12x"),
        ("13.0", "7.5", "cuda13x"),
        ("13.0", "10.0 12.0", "cuda13x"),
        ("13.0", "N/A", "cuda13x"),
        ("12.8", "9.0", "cuda12x"),
    ],
)
def test_make_picks_a_cupy_that_suits_driver_and_gpus(tmp_path, driver, capabilities, extra):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(NVIDIA_SMI.format(driver=driver, capabilities=capabilities))
    tool.chmod(0o755)
    plan = subprocess.check_output(
        ["make", "--dry-run", "demo", f"VENV={tmp_path / 'venv'}"],
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        cwd=ROOT,
        text=True,
    )
    assert f"--editable '.[{extra}]' 'cupy-{extra}[ctk]'" in plan


@pytest.mark.parametrize("extra", ["cuda12x", "cuda13x"])
def test_the_matrix_runs_the_oldest_cuda_bindings_that_are_allowed(extra):
    floor = re.search(r"cuda-bindings>=([\d.]+)", " ".join(PROJECT["optional-dependencies"][extra]))
    pinned = re.findall(rf'"\S+ {extra} \S+ ==([\d.]+)[ "]', (ROOT / ".ci/matrix").read_text())
    assert floor[1] in pinned


@pytest.fixture
def command(tmp_path):
    """The script that an installer writes."""
    module, function = PROJECT["scripts"]["cupy-allocator"].split(":")
    (script := tmp_path / "bin/cupy-allocator").parent.mkdir()
    script.write_text(f"from {module} import {function}\nraise SystemExit({function}())")
    return script


@pytest.mark.parametrize("words", [[], ["run"], ["compare"]])
def test_the_usage_names_the_command_as_it_was_typed(command, words):
    for start, name in ([command], "cupy-allocator"), (["-m", "allocator"], "python -m allocator"):
        usage = run_command(*start, *words, "--help").stdout
        assert usage.startswith(" ".join(["usage:", name, *words, "["]))


@pytest.mark.parametrize(
    ("program", "safe_path"), [("-m program", ""), ("program.py", ""), ("program.py", "1")]
)
@pytest.mark.slow
def test_the_command_runs_a_program_as_the_module_does(command, tmp_path, program, safe_path):
    (tmp_path / "program.py").write_text(
        "import allocator, cupy, sys\n"
        "allocator.record_history()\n"
        "array = cupy.empty(1)\n"
        "print(sys.path, allocator.holders()[0].stacks)\n"
        "sys.exit(7)"
    )
    words = "run", "--sim", "1GiB", *program.split()
    ours, expected = (
        run_command(*start, *words, cwd=tmp_path, env={"PYTHONSAFEPATH": safe_path})
        for start in ([command], ["-m", "allocator"])
    )
    assert (ours.returncode, ours.stdout) == (7, expected.stdout), ours.stderr


def test_a_source_folder_that_hides_a_wheel_says_what_to_do(tmp_path):
    built = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "allocator", tmp_path / "allocator", ignore=built)
    result = run_command("-m", "allocator", "doctor", "--sim", cwd=tmp_path)
    assert result.returncode != 0
    assert re.search(f"source in {re.escape(str(tmp_path))}, .*another folder", result.stderr)
