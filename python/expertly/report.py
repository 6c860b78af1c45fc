"""Plain text for the command line and the benchmarks. Lines never wrap, so that they can be searched."""

from collections.abc import Iterable

from expertly import _core


def human_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def kv_bytes(info: _core.ModelInfo, length: int) -> int:
    """The entries that a sequence of this length keeps."""
    return sum(each * min(window or length, length) for window, each in info.kv_bytes_by_window.items())


def print_facts(facts: Iterable[tuple[str, str]], width: int | None = None) -> None:
    """Two columns. Given the first one's width, each fact appears as soon as it is known."""
    if width is None:
        facts = list(facts)
        width = max((len(name) for name, _ in facts), default=0)
    for name, value in facts:
        print(f"{name:<{width}}  {value}")
