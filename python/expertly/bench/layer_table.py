"""The layer benchmark's table: its columns, the peers' times, and the geometric means."""

import csv
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from expertly.bench.layer import Row
from expertly.bench.workload import cost
from expertly.errors import Error


class Recorded(NamedTuple):
    best_us: float | None = None
    torch_us: float | None = None


Peers = Mapping[tuple[str, str, int], Recorded]  # by shape, format and tokens

_COLUMNS = {
    "shape": "",
    "format": "",
    "tokens": "d",
    "expertly_us": ".1f",
    "torch_us": ".1f",
    "best_us": ".1f",
    "floor_us": ".1f",
    "vs_torch": ".2f",
    "vs_best": ".2f",
    "vs_floor": ".2f",
    "error": ".4f",
}
_MAX_DRIFT = 0.05


def read_peers(path: Path, card: str) -> Peers:
    try:
        with path.open(newline="") as file:
            peers = {
                (row["shape"], row["format"], int(row["tokens"])): Recorded(
                    *(None if row[name] == "-" else float(row[name]) for name in Recorded._fields)
                )
                for row in csv.DictReader(file, delimiter="\t")
                if row["card"] == card
            }
    except (OSError, KeyError, TypeError, ValueError, csv.Error) as error:
        raise Error(f"cannot read peers from {path}: {error!r}") from None
    if not peers:
        raise Error(f"{path} has no times for this card, {card}")
    return peers


def report(results: Iterable[Row | str], peers: Peers | None, output: Path | None) -> None:
    """Prints and writes each row as it comes. Raises at the end if an output was wrong."""
    columns = [name for name in _COLUMNS if peers or "best" not in name]
    rows: list[Row] = []
    with open(output or os.devnull, "w", buffering=1) as file:

        def emit(cells: Sequence[str]) -> None:
            print(
                f"{cells[0]:<16}",
                *(f"{c:>{max(len(n), 9)}}" for c, n in zip(cells[1:], columns[1:], strict=True)),
            )
            print(*cells, sep="\t", file=file)

        emit(columns)
        for row in results:
            if isinstance(row, str):
                print(row)
                continue
            rows.append(row)
            values = _values(row, peers or {})
            emit(["-" if values[name] is None else format(values[name], _COLUMNS[name]) for name in columns])

    for line in _summary(rows, peers or {}):
        print(line)
    for row in rows:
        if row.error is not None and not row.error <= (limit := cost(row.format).error_limit):
            raise Error(
                f"{row.shape} in {row.format} at {row.tokens} tokens differs from the peer by "
                f"{row.error:.4f}, and the limit is {limit}"
            )


def _recorded(row: Row, peers: Peers) -> Recorded:
    """Four-bit formats have no peer, and stand against FP8 while weights bound the time, and then BF16."""
    if not _is_four_bit(row.format):
        return peers.get((row.shape, row.format, row.tokens), Recorded())
    rival = "fp8" if row.tokens <= 512 else "bf16"
    return Recorded(peers.get((row.shape, rival, row.tokens), Recorded()).best_us)


def _is_four_bit(weight_format: str) -> bool:
    return cost(weight_format).bytes_per_weight < 1


def _values(row: Row, peers: Peers) -> dict[str, Any]:
    values = row._asdict() | {"best_us": _recorded(row, peers).best_us}
    for other in ("torch", "best", "floor"):
        time = values[f"{other}_us"]
        values[f"vs_{other}"] = time and time / row.expertly_us
    return values


def _summary(rows: Sequence[Row], peers: Peers) -> Iterator[str]:
    for weight_format in dict.fromkeys(row.format for row in rows):
        table = [_values(row, peers) for row in rows if row.format == weight_format]
        means = [
            f"{name} {geometric_mean(ratios):.3f}"
            for name in ("vs_torch", "vs_best", "vs_floor")
            if (ratios := [values[name] for values in table if values[name]])
        ]
        if means:
            yield f"geometric mean, {weight_format}: {', '.join(means)}"
        if _is_four_bit(weight_format):
            for label, counts in (("up to 64", range(65)), ("from 4096", range(4096, 1 << 32))):
                if ratios := [v["vs_best"] for v in table if v["vs_best"] and v["tokens"] in counts]:
                    yield f"  {label} tokens: vs_best {geometric_mean(ratios):.3f}"

    drifts = [
        row.torch_us / then for row in rows if row.torch_us and (then := _recorded(row, peers).torch_us)
    ]
    if drifts:
        far = sum(abs(drift - 1) > _MAX_DRIFT for drift in drifts)
        yield (
            f"PyTorch took {geometric_mean(drifts):.3f} times its recorded time; "
            f"{far} of {len(drifts)} rows are more than {_MAX_DRIFT:.0%} from it"
        )
