"""A folder that appears whole or not at all."""

import secrets
import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from expertly.errors import Error

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGINT, signal.SIGXCPU)


def require_vacant(out: Path, source: Path) -> None:
    if out.exists() and out.samefile(source):
        raise Error(f"{out} is the source checkpoint, which is never overwritten: name a new folder")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise Error(f"{out} already exists and is not an empty folder")


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yields a hidden folder, which becomes `out` if the block ends well and is removed otherwise."""
    beside = next(parent for parent in out.parents if parent.exists())
    hidden = beside / f".{out.name}.partial-{secrets.token_hex(4)}"

    def remove() -> None:
        shutil.rmtree(hidden, ignore_errors=True)

    with _before_dying(remove):
        try:
            hidden.mkdir()
            yield hidden
            out.parent.mkdir(parents=True, exist_ok=True)
            hidden.rename(out)
        finally:
            remove()


@contextmanager
def _before_dying(clean_up: Callable[[], None]) -> Iterator[None]:
    """A signal that would end the process still does, after `clean_up`. The program's own handlers stay."""

    def die(number: int, _: object) -> None:
        clean_up()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        raise SystemExit(128 + number)  # a container's first process survives its own signal

    may_handle = threading.current_thread() is threading.main_thread()
    fatal = [each for each in _ENDING_SIGNALS if may_handle and signal.getsignal(each) == signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, die)
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
