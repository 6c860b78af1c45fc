"""Progress bars, on standard error. By default they show only on a terminal or in a notebook."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from expertly.errors import Error

Progress = bool | Callable[[int, int], None] | None  # a function takes the place of the bars


def require_progress(progress: object) -> None:
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise Error(f"progress is {progress!r}, and must be True, False, None or a function")


def _shown(enabled: Progress) -> bool:
    if callable(enabled):
        return False
    return sys.stderr.isatty() or "ipykernel" in sys.modules if enabled is None else enabled


@contextmanager
def byte_progress(label: str, enabled: Progress = None) -> Iterator[Callable[[int, int], None]]:
    """Yields update(done, total)."""
    if not _shown(enabled):
        # Calling into Python is still what lets Ctrl-C through.
        yield enabled if callable(enabled) else lambda done, total: None
        return

    from rich import console, progress

    columns = (progress.TextColumn(label), progress.BarColumn(), progress.DownloadColumn(binary_units=True))
    with progress.Progress(
        *columns, progress.TimeElapsedColumn(), console=console.Console(stderr=True)
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def generation_progress(
    completions: int, enabled: Progress = None
) -> Iterator[Callable[[int, int], None] | None]:
    """Yields update(completions that are done, tokens), if a bar is shown."""
    if not _shown(enabled):
        yield None
        return

    from rich import console, progress

    start = time.monotonic()
    rate = progress.TextColumn("{task.fields[rate]:,.0f} tokens/s")
    columns = (progress.TextColumn("Generating"), progress.BarColumn(), progress.MofNCompleteColumn(), rate)
    with progress.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("", total=completions, rate=0)
        yield lambda done, tokens: bar.update(
            task, completed=done, rate=tokens / max(time.monotonic() - start, 1e-6)
        )
