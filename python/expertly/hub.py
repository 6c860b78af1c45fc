"""From a model's name to a folder on this machine."""

import glob
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from expertly.errors import Error

_CONFIG_FILES = ("config.json", "generation_config.json", "hf_quant_config.json")
_SMALL_FILES = (
    "*.json",
    "tiktoken.model",
    "tokenizer.model",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
# In the Hub client's patterns, `*` also matches a slash.
_DUPLICATES = ("*/*.json", "consolidated*.json")


def resolve(
    model: str | os.PathLike[str],
    *,
    weights: bool = True,
    progress: bool = True,
    needed: Callable[[str], bool] = lambda tensor: True,
    revision: str | None = None,
    check: Callable[[Path], object] = lambda config: None,
) -> Path:
    """Return the folder of a local or Hugging Face Hub model, downloading what it lacks.

    With `weights=False` only the config is fetched, and `model` may be a config file itself.
    A shard is fetched only if `needed` accepts the name of a tensor in it. Before the first one is,
    `check` gets the path of config.json, and may raise. A folder has only one revision.
    """
    if not isinstance(model, str | os.PathLike):
        raise Error(f"model is {model!r}, and must be a folder or a Hugging Face Hub id")
    if not isinstance(revision, str | None):
        raise Error(f"revision is {revision!r}, and must name a branch, a tag or a commit")
    name = os.fspath(model)
    local = os.path.expanduser(name)
    if os.path.isdir(local):
        return Path(local)
    if os.path.isfile(local):
        if weights:
            raise Error(f"model {name!r} is a file; pass the folder that holds config.json and the weights")
        return Path(local)

    folder = _download(name, _SMALL_FILES if weights else _CONFIG_FILES, revision=revision)
    _require(name, folder, ["config.json"])
    files = _weight_files(folder, needed) if weights else []
    if missing := [file for file in files if not (folder / file).is_file()]:
        check(folder / "config.json")
        # A snapshot is named after its commit, so the weights match the index even if the branch moves.
        _download(name, [glob.escape(file) for file in missing], revision=folder.name, progress=progress)
        _require(name, folder, missing)
    return folder


def resolve_draft(
    draft: str | os.PathLike[str] | None, *, weights: bool, progress: bool, check: Callable[[Path], object]
) -> str:
    """The name of a kind of draft, or else the folder of a separate one. Empty for none."""
    if draft is None or (isinstance(draft, str) and draft in ("", "mtp", "lookup")):
        return str(draft or "")
    name = os.fspath(draft) if isinstance(draft, str | os.PathLike) else ""
    if "/" not in name and not os.path.isdir(os.path.expanduser(name)):
        raise Error(
            f"draft is {draft!r}, and must be mtp, lookup, or the folder or Hugging Face Hub id of an "
            "EAGLE-3 or DFlash draft"
        )
    return str(resolve(name, weights=weights, progress=progress, check=check).absolute())


def _weight_files(folder: Path, needed: Callable[[str], bool]) -> list[str]:
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        return ["model.safetensors"]
    try:
        shard_of = json.loads(index.read_bytes())["weight_map"]
        return sorted({os.fspath(file) for tensor, file in shard_of.items() if needed(tensor)})
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Error(f"cannot read the weight_map of {index}: {error}") from error


def _require(repo: str, folder: Path, files: Sequence[str]) -> None:
    for file in files:
        if not (folder / file).is_file():
            raise Error(
                f"model {repo!r} has no {file}; in place of GGUF or .bin weights, use a safetensors release"
            )


def _download(
    repo: str, patterns: Sequence[str], *, revision: str | None = None, progress: bool = False
) -> Path:
    # Slow to import, and a local folder does not need it.
    from huggingface_hub import errors, snapshot_download

    try:
        with _progress_bars(progress):
            folder = snapshot_download(
                repo, revision=revision, allow_patterns=list(patterns), ignore_patterns=list(_DUPLICATES)
            )
    except errors.HFValidationError as error:
        raise Error(f"model folder {repo!r} does not exist") from error
    except errors.GatedRepoError as error:
        raise Error(f"model {repo!r} is gated: ask for access on its Hub page, then set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise Error(f"model {repo!r} has no revision {revision!r}") from error
    except errors.RepositoryNotFoundError as error:
        raise Error(
            f"model {repo!r} is neither a folder nor on the Hugging Face Hub (a private one needs HF_TOKEN)"
        ) from error
    except Exception as error:  # The client's HTTP library, and so its exceptions, vary by release.
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise Error(
            f"model {repo!r} is not a folder, is not fully cached, and cannot be downloaded: {reason}"
        ) from error
    return Path(folder)


@contextmanager
def _progress_bars(show: bool) -> Iterator[None]:
    """The client's switch is process-wide, so it is left as it was found."""
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    if show or are_progress_bars_disabled():
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()
