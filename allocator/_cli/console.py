"""Terminal output. Only this module imports rich, and only when something is shown."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .._text import printable

SIMULATED = "simulated device: kernels are not executed, and timings are not a GPU's"
_WIDTH_WHEN_PIPED = 200


def _console(stderr: bool) -> Any:
    from rich.console import Console

    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _WIDTH_WHEN_PIPED
    return console


def print_table(
    title: str,
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    *,
    text_columns: int = 1,
    stderr: bool = False,
) -> None:
    """The first `text_columns` are aligned left, and the figures after them right."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for number, name in enumerate(header):
        table.add_column(
            name, justify="left" if number < text_columns else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = _console(stderr)
    console.print(Text(printable(title), style="bold"), soft_wrap=True)
    console.print(table)


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[str, int], None]]:
    """Yield `update(description, advance)`. The bar is drawn only if stderr is a terminal."""
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = _console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda text, advance: bar.update(task, description=printable(text), advance=advance)
