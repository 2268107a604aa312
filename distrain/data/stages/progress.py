"""Shows how far a long pass over a table has come."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_LINE_SECONDS = 10.0


@contextlib.contextmanager
def progress(doing: str, rows: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each further number of rows. A terminal gets a bar, and a log gets lines."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    # With no thread to refresh it and the streams left alone, processes can be forked while it shows.
    bar = Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
    task, shown_at = bar.add_task(doing, total=rows), time.monotonic()

    def advance(more: int) -> None:
        nonlocal shown_at
        bar.advance(task, more)
        done, waited = int(bar.tasks[0].completed), time.monotonic() - shown_at
        if console.is_terminal and waited >= 0.1:
            bar.refresh()
            shown_at += waited
        elif not console.is_terminal and (done == rows or waited >= _LINE_SECONDS):
            console.print(f"{doing}: {done:,} of {rows:,} rows")
            shown_at += waited

    with bar if console.is_terminal else contextlib.nullcontext():
        yield advance
