"""The terminal: one console, tables, and progress bars that leave no trace."""

import logging
import os
import time
from collections.abc import Iterable, Iterator, Sequence, Sized
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from sfod.errors import printable

logger = logging.getLogger(__name__)


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


console = _Console(
    highlight=False,
    markup=False,
    emoji=False,
    soft_wrap=True,
    quiet=os.environ.get("RANK", "0") != "0",
)

_WORTH_LOGGING = 10  # seconds
_LINE_PERIOD = 60  # seconds between lines where a bar cannot be drawn
_bars = Progress(
    *Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True
)


def track[T](items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """`items`, with a bar that shows the time left. Into a file or pipe, a line a minute.

    The log gets the duration of a long loop.
    """
    total = len(items) if total is None and isinstance(items, Sized) else total
    task = _bars.add_task(description, total=total)
    if console.is_terminal:
        _bars.start()
    start = shown = time.monotonic()
    try:
        for done, item in enumerate(items, 1):
            yield item
            _bars.advance(task)
            if not console.is_terminal and total and time.monotonic() - shown > _LINE_PERIOD:
                shown = time.monotonic()
                left = timedelta(seconds=round((shown - start) / done * (total - done)))
                console.print(f"{description}: {done}/{total}, {left} left")
        if (seconds := time.monotonic() - start) > _WORTH_LOGGING:
            logger.info("%s took %.0f s.", description, seconds)
    finally:
        _bars.remove_task(task)
        if console.is_terminal and not _bars.tasks:
            _bars.stop()


def show(title: str, rows: Sequence[Sequence[str]]) -> None:
    """Print a table."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for index, heading in enumerate(rows[0]):
        table.add_column(heading, justify="right" if index else "left")
    for row in rows[1:]:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console.print(f"\n{title}", style="bold")
    console.print(table, soft_wrap=False)
