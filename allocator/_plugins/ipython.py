"""The IPython extension."""

import ast
import dataclasses
from typing import Any

from .._api.installation import install, installed_or_none, warn_if_displaced
from .._history.holders import Holders
from .._inspect.peaks import Usage
from .._sizes import format_bytes
from . import measuring


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext allocator` calls this. It adds `%%gpu_memory`, and changes nothing else."""
    from IPython.core import magic
    from IPython.core.error import UsageError

    def gpu_memory(line: str, cell: str) -> object:
        """Run the cell, then show its peak GPU memory, and the lines that held it or still do."""
        if line.strip():
            raise UsageError("%%gpu_memory takes no arguments")
        if not installed_or_none():
            install()
            print("Called allocator.install(), which the measurement needs.")
        warn_if_displaced()
        usages: list[Usage] = []
        with measuring.history():
            try:
                with measuring.usage_by_device() as usages:
                    return _execute(shell, cell)
            finally:
                _show(shell, usages)

    setattr(gpu_memory, magic.MAGIC_OUTPUT_CAN_BE_SILENCED, True)
    shell.register_magic_function(gpu_memory, "cell")


def _execute(shell: Any, cell: str) -> object:
    """Run the cell and return its last expression's value. Unlike `run_cell`, this raises."""
    source = "\n" * (1 + len(cell) - len(cell.lstrip("\n"))) + shell.transform_cell(cell)
    name = shell.compile.cache(source, shell.displayhook.prompt_count, raw_code=source)
    tree = shell.transform_ast(shell.compile.ast_parse(source, name))
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    scopes = shell.user_global_ns, shell.user_ns
    exec(shell.compile(tree, name, "exec"), *scopes)
    return last and eval(shell.compile(ast.Expression(last.value), name, "eval"), *scopes)


def _show(shell: Any, usages: list[Usage]) -> None:
    from IPython.display import display

    used = {device: usage for device, usage in enumerate(usages) if usage.allocations}
    for device, usage in used.items():
        print(
            f"Peak on {measuring.name_of(device)}: {format_bytes(usage.peak_bytes)}; "
            f"allocations: {usage.allocations:,}"
        )
        for table in *measuring.peak_holders(usage), usage.holders():
            display(_by_cell(shell, table))
    for remark in measuring.caveats() if used else ["The cell allocated no GPU memory."]:
        print(remark)


def _by_cell(shell: Any, table: Holders) -> Holders:
    """Replace the file names that IPython makes up for cells with names such as `In[3]`."""
    for index, holder in enumerate(table):
        if kind_and_name := shell.compile.format_code_name(holder.filename):
            table[index] = dataclasses.replace(holder, filename=kind_and_name[1])
    return table
