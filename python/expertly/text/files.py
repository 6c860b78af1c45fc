"""Reading a tokenizer's files, whichever editor saved them."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from expertly.errors import Error


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame `path` for whatever fails inside. Nothing narrower works: `tokenizers` raises plain Exception."""
    try:
        yield
    except Error:
        raise
    except KeyError as error:
        raise Error(f"cannot read {path}: {error} is missing") from error
    except Exception as error:
        raise Error(f"cannot read {path}: {error}") from error


def present(path: Path) -> bool:
    """A dangling link counts: it is a damaged download to report, not a file to do without."""
    return path.is_symlink() or path.exists()


def read_text(path: Path) -> str:
    with reading(path):
        data = path.read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if utf16 else "utf-8-sig")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    if not present(path):
        return {}
    with reading(path):
        value = json.loads(read_text(path))
        if not isinstance(value, dict):
            raise ValueError(f"expected a JSON object, found {type(value).__name__}")
        return value
