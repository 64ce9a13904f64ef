"""Run the checks from a given one on, and print one JSON record for each step."""

import json
import sys

from .. import sim
from .._cli.devices import device_name
from .._clients.cupy import binding
from .._cuda import driver
from .._cuda.cupy import cupy
from .._cuda.libraries import bindings
from . import allocator_checks, cuda_checks, memory_checks, sharing_checks, stress_checks
from .tools import Skipped


def _report(kind: str, name: str, text: str = "") -> None:
    print(json.dumps({"kind": kind, "name": name, "text": text}), flush=True)


def _report_facts() -> None:
    runtime = cupy.cuda.runtime
    _report("fact", "device", f"{device_name()} (of {runtime.getDeviceCount()})")
    _report("fact", "driver", str(bindings.cuDriverGetVersion()[1]))
    _report("fact", "runtime", str(runtime.runtimeGetVersion()))
    fallback = "off: this CuPy's objects are not laid out as expected, so allocation is slower"
    _report("fact", "fast path", "on" if binding.fast_path_is_on() else fallback)


def main() -> None:
    simulator = sim.install(devices=2, strict=True) if "--sim" in sys.argv else None
    driver.start()
    cupy.cuda.runtime.setDevice(0)  # The driver's calls need the context that this makes.
    if not (first := int(sys.argv[1])):
        _report_facts()

    checks = cuda_checks.CHECKS + memory_checks.CHECKS + allocator_checks.CHECKS
    for check in (checks + sharing_checks.CHECKS + stress_checks.CHECKS)[first:]:
        name = check.__name__.replace("_", " ")
        _report("start", name)
        try:
            check()
            if simulator and simulator.violations:
                raise RuntimeError(simulator.violations.pop())
        except Skipped as reason:
            _report("skipped", name, str(reason))
        except Exception as error:
            _report("MISMATCH", name, f"{type(error).__name__}: {error}")
        else:
            _report("ok", name)


if __name__ == "__main__":
    main()
