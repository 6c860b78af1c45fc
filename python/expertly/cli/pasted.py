"""Turns a command line that was written for vLLM or SGLang into one for `serve`."""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from expertly.cli.foreign_flags import ALIASES, LACKING, NEEDLESS, OUR_DRAFTS
from expertly.errors import Error

_LISTS = ("--served-model-name", "--allowed-origins")  # each takes all the words up to the next flag
_SIZES = ("--max-context", "--step-tokens", "--cache-tokens")
_UNITS = {"k": 10**3, "m": 10**6, "K": 1 << 10, "M": 1 << 20}
_DEGREES = ("--tensor-parallel-size", "--data-parallel-size", "--ranks")
# With the key of vLLM's JSON object that each of SGLang's flags stands for.
_DRAFTING = {
    "--speculative-config": None,
    "--speculative-algorithm": "method",
    "--speculative-draft-model-path": "model",
    "--speculative-num-steps": "num_speculative_tokens",
    "--speculative-num-draft-tokens": "verified_tokens",
    "--speculative-eagle-topk": "tree_width",
}

# The flags that are read together with others, and whether each takes a value.
_TRANSLATED = dict.fromkeys([*_DEGREES, *_DRAFTING, "--model", "--config"], True)
_TRANSLATED["--enable-dp-attention"] = False


@dataclass(frozen=True)
class _Flag:
    typed: str
    name: str
    values: list[str]


@dataclass
class Translation:
    arguments: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # one for each flag that is not needed
    refusals: list[str] = field(default_factory=list)


def translate(words: list[str], own: Mapping[str, bool]) -> Translation:
    """`own` has the flags of `serve`, and whether each takes a value. It refuses unknown flags itself."""
    flags, models = _split(words, own)
    for file in [value for flag in flags if flag.name == "--config" for value in flag.values]:
        filed, typed = _split(list(_config_words(Path(file))), own)[0], {flag.name for flag in flags}
        flags = [flag for flag in filed if flag.name not in typed] + flags
    models = models or [value for flag in flags if flag.name == "--model" for value in flag.values][-1:]
    if not models and (listed := [f for f in flags if f.name in _LISTS and len(f.values) > 1]):
        models = [listed[-1].values.pop()]  # as in `--served-model-name NAME MODEL`

    result = Translation()
    for flag in flags:
        _translate(flag, own, result)
    _count_ranks(flags, result)
    _choose_draft([flag for flag in flags if flag.name in _DRAFTING], result)
    result.arguments += ["--", *models]
    return result


def _is_flag(word: str) -> bool:
    return re.match(r"--?[a-zA-Z]", word) is not None


def _canonical(typed: str) -> str:
    """vLLM also takes underscores, `--config.key` for a JSON flag, -O3, and --no- before a switch."""
    name = re.sub(r"^-O\d$", "-O", typed.partition(".")[0].replace("_", "-"))
    name = ALIASES.get(name, name)
    positive = name.replace("--no-", "--", 1)
    return positive if positive in NEEDLESS else name


def _split(words: list[str], own: Mapping[str, bool]) -> tuple[list[_Flag], list[str]]:
    """The flags with their values, and the other words."""
    takes_value = {name: each.takes_value for name, each in NEEDLESS.items()} | _TRANSLATED | dict(own)
    flags: list[_Flag] = []
    others: list[str] = []
    rest = deque(words)
    while rest:
        if (word := rest.popleft()) == "--":
            return flags, others + list(rest)
        if not _is_flag(word):
            others.append(word)
            continue
        typed, equals, attached = word.partition("=")
        name, values = _canonical(typed), [attached] if equals else []
        if not equals and takes_value.get(name, False) and not re.fullmatch(r"-O\d", typed):
            # Ours take any word, such as a key that begins with a dash.
            if not rest or (name not in own and _is_flag(rest[0])):
                raise Error(f"{typed} needs a value")
            values.append(rest.popleft())
        greedy = not equals and (name in _LISTS or name not in takes_value)
        while greedy and rest and not rest[0].startswith("-"):
            values.append(rest.popleft())
        flags.append(_Flag(typed, name, values))
    return flags, others


def _config_words(path: Path) -> Iterator[str]:
    """vLLM's YAML file, whose keys are flags."""
    import yaml

    try:
        entries = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise Error(f"cannot read --config {path}: {error}") from None
    if not isinstance(entries, dict):
        raise Error(f"--config {path} must map flags to their values")
    for key, value in entries.items():
        if value is True:
            yield f"--{key}"
        elif value is False:
            yield from [f"--no-{key}"] if _canonical(f"--no-{key}") in ALIASES.values() else []
        elif isinstance(value, list):
            yield from (f"--{key}={each}" for each in value)
        elif value is not None:
            yield f"--{key}={json.dumps(value, default=str) if isinstance(value, dict) else value}"


def _translate(flag: _Flag, own: Mapping[str, bool], result: Translation) -> None:
    name, values = flag.name, flag.values
    if name in _TRANSLATED:
        return
    if (name, values) == ("--load-format", ["dummy"]):
        result.arguments.append("--random-weights")
        return
    if needless := NEEDLESS.get(name):
        for value in values:
            if not re.fullmatch(needless.harmless, value, re.DOTALL):
                result.refusals.append(f"{flag.typed} {value} is not supported: {needless.nearest}")
                return
        result.notes.append(f"{flag.typed} is not needed: {needless.reason}")
        if not needless.reported:
            return
    elif name not in own and (start := next(filter(name.startswith, LACKING), None)):
        result.refusals.append(f"{flag.typed} is not supported: {LACKING[start]}")
        return

    if name in _SIZES:
        if values == ["auto"] or (values == ["-1"] and flag.typed != name):
            return  # as much as fits, which is the default
        values = [_spelt_out(value) for value in values]
    result.arguments += [f"{name}={value}" for value in values] or [name]


def _spelt_out(size: str) -> str:
    """As vLLM reads it: 32k is 32,000, and 32K is 32,768."""
    found = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kKmM])", size)
    return str(round(float(found[1]) * _UNITS[found[2]])) if found else size


def _count_ranks(flags: list[_Flag], result: Translation) -> None:
    given = {flag.name: flag for flag in flags}
    degrees = {name: given[name].values[0] for name in _DEGREES if name in given}
    if degrees.keys() <= {"--ranks"}:
        result.arguments += [f"--ranks={value}" for value in degrees.values()]
        return
    for name, value in degrees.items():
        if not re.fullmatch(r"[1-9]\d{0,5}", value):
            raise Error(f"{given[name].typed} is {value!r}, and must be a number of GPUs")
    tensor, data = (int(degrees.get(name, 1)) for name in _DEGREES[:2])
    # With this flag of SGLang's, the replicas of attention lie within the tensor-parallel GPUs.
    ranks = tensor if "--enable-dp-attention" in given else tensor * data
    if int(degrees.get("--ranks", ranks)) != ranks:
        raise Error(f"--ranks is {degrees['--ranks']}, but the parallel sizes make {ranks}")
    if ranks % data:
        raise Error(f"{given['--data-parallel-size'].typed} is {data}, and must divide the {ranks} GPUs")
    if data > 1:
        result.notes.append(
            f"{given['--data-parallel-size'].typed} makes attention groups: the experts span all {ranks} GPUs"
        )
        result.arguments.insert(0, f"--attention-ranks={ranks // data}")  # our own flag, if given, then wins
    result.arguments.append(f"--ranks={ranks}")


def _choose_draft(flags: list[_Flag], result: Translation) -> None:
    if not flags:
        return
    config: dict[str, object] = {}
    for flag in flags:
        key = _DRAFTING[flag.name] or flag.typed.partition(".")[2].replace("-", "_")
        try:
            config |= {key: flag.values[0]} if key else json.loads(flag.values[0])
        except (ValueError, TypeError, RecursionError):
            raise Error(f"{flag.typed} is {flag.values[0]!r:.80}, and must be a JSON object") from None
    method, model = str(config.pop("method", None) or "").lower(), config.pop("model", None)
    is_sglang = any(flag.name == "--speculative-algorithm" for flag in flags)
    if (draft := _draft_for(method, model, is_sglang)) is None:
        wanted = f"the method {method!r}" if method else "no method"
        result.refusals.append(
            f"{flags[0].name} with {wanted} and {'a' if model else 'no'} model is not supported: {OUR_DRAFTS}"
        )
        return
    result.arguments.append(f"--draft={draft}")
    if (count := _draft_count(config)) is not None:
        result.arguments.append(f"--draft-tokens={count}")
    for key in sorted(config, key=str):
        result.notes.append(f"the draft's {key} is not needed: no such setting could change an answer here")


def _draft_for(method: str, model: object, is_sglang: bool) -> str | None:
    """vLLM has a method for each family's head. To SGLang, the head is EAGLE with no model, or NEXTN."""
    if method in ("ngram", "ngram_gpu", "suffix") or model in ("ngram", "[ngram]"):
        return "lookup"
    if method.rpartition("_")[2] in ("mtp", "nextn") or (is_sglang and method == "eagle" and not model):
        return "mtp"
    return str(model) if model and method in ("", "eagle3", "dflash") else None


def _draft_count(config: dict[str, object]) -> object:
    """Takes it out of the config. SGLang's tokens include the sampled one, and may form a tree."""
    count, verified = config.pop("num_speculative_tokens", None), config.pop("verified_tokens", None)
    if count is None and verified is not None:
        return int(str(verified)) - 1 if str(verified).isdecimal() else verified
    return count
