"""Have a release write its files: run this in the release's folder, with it on PYTHONPATH."""

import runpy
import sys
from importlib import import_module
from importlib.machinery import SourceFileLoader

# The stacks of marks, such as a capture's, go through these, and must hold no machine's paths.
IN_STACKS = ("contextlib", "allocator._api.graphs", "allocator._api.named_pools")


def get_code(loader, name, usual=SourceFileLoader.get_code):
    if name not in IN_STACKS:
        return usual(loader, name)
    return compile(loader.get_data(loader.path), name.replace(".", "/") + ".py", "exec")


if __name__ == "__main__":
    SourceFileLoader.get_code = get_code
    sys.modules.pop("contextlib", None)
    # Snapshots list the libraries' folders, which are this machine's too.
    import_module("allocator._inspect.snapshot").library_folders = lambda: ["/site-packages/cupy"]
    sys.argv[1:] = ["run", "--sim", "1GiB", "--trace", "trace.csv", "program.py"]
    runpy.run_module("allocator", run_name="__main__")
