"""Results go to standard output, and all else to standard error. Users' text is never read as markup."""

import csv as csv_format
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import box, progress
from rich.console import Console
from rich.table import Table

from wsi_assets.engine.exporting import defused

_UNWRAPPED = 10_000
_messages = Console(stderr=True, markup=False, highlight=False, emoji=False)


def say(message: str) -> None:
    _messages.print(message, soft_wrap=True)


def complain(message: str) -> None:
    _messages.print(message, style="red", soft_wrap=True)


def print_answer(
    columns: Sequence[str], rows: Sequence[Sequence[object]], *, csv: bool = False, decimals: int = 4
) -> None:
    if csv:
        csv_format.writer(sys.stdout, lineterminator="\n").writerows(map(defused, row) for row in (columns, *rows))
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(columns):
        numeric = any(isinstance(row[index], int | float) for row in rows)
        table.add_column(name, justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(_shown(cell, decimals) for cell in row))
    width = None if sys.stdout.isatty() else _UNWRAPPED
    Console(markup=False, highlight=False, emoji=False, width=width).print(table)


def _shown(cell: object, decimals: int) -> str:
    if not isinstance(cell, float):
        return "" if cell is None else str(cell)
    return f"{cell:.1e}" if cell and not round(cell, decimals) else f"{cell:.{decimals}f}"  # A small p is not zero.


@contextmanager
def progress_bars() -> Iterator[Callable[[str, float, int], None]]:
    """Yield a function that takes a bar's name, how much is done, and the total."""
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
    )
    display = progress.Progress(*columns, console=_messages, refresh_per_second=4, speed_estimate_period=600)
    bars: dict[str, progress.TaskID] = {}

    def update(name: str, done: float, total: int) -> None:
        if name not in bars:
            display.start()
            bars[name] = display.add_task(name)
            if not _messages.is_terminal:  # A log file sees the bars only at the end.
                say(f"Making {name}...")
        display.update(bars[name], completed=done, total=total)

    try:
        yield update
    finally:
        if bars:
            display.stop()
