"""A progress bar for bytes, on standard error."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def byte_progress(label: str, enabled: bool | None = None) -> Iterator[Callable[[int, int], None]]:
    """Yields update(done, total). By default the bar shows only on a terminal or in a notebook."""
    if not (sys.stderr.isatty() or "ipykernel" in sys.modules if enabled is None else enabled):
        yield lambda done, total: None  # calling into Python is still what lets Ctrl-C through
        return

    from rich import console, progress

    columns = (progress.TextColumn(label), progress.BarColumn(), progress.DownloadColumn(binary_units=True))
    with progress.Progress(
        *columns, progress.TimeElapsedColumn(), console=console.Console(stderr=True)
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
