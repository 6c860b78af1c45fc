"""Draws each kernel's time over the floor, from the output of `expertly bench layer`. Needs matplotlib."""

import argparse
import csv
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

KERNELS = {
    "expertly_us": "Expertly",
    "deepgemm_us": "DeepGEMM",
    "sglang-triton_us": "SGLang Triton",
    "hpc-ops_us": "hpc-ops",
    "torch_us": "PyTorch",
}
Table = dict[tuple[str, str, int], dict[str, str]]


def read(path: Path, card: str) -> Table:
    with path.open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row.get("card", card) == card]
    return {(row["shape"], row["format"], int(row["tokens"])): row for row in rows}


def over_floor(ours: Table, peers: Table, weight_format: str, column: str) -> dict[int, float]:
    ratios = defaultdict(list)
    for key, row in ours.items():
        time = (row if column == "expertly_us" else peers.get(key, {})).get(column, "-")
        if key[1] == weight_format and time != "-":
            ratios[key[2]].append(float(time) / float(row["floor_us"]))
    return {tokens: geometric_mean(values) for tokens, values in sorted(ratios.items())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measured", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("--card", default="H100")
    arguments = parser.parse_args()
    ours = read(arguments.measured, arguments.card)
    peers = read(Path(__file__).with_name("peers.tsv"), arguments.card)

    figure, panels = plt.subplots(1, 2, figsize=(10, 3.8), sharey=True, layout="constrained")
    for panel, weight_format in zip(panels, ("bf16", "fp8"), strict=True):
        for index, (column, label) in enumerate(KERNELS.items()):
            if line := over_floor(ours, peers, weight_format, column):
                width = 3 if index == 0 else 1.2
                panel.plot(list(map(str, line)), list(line.values()), f"C{index}o-", label=label, lw=width)
        panel.set(title=f"{weight_format.upper()}, {arguments.card}", xlabel="tokens")
        panel.grid(alpha=0.3)
        panel.legend()
    panels[0].set_ylabel("time over the floor (lower is better)")
    figure.savefig(arguments.image, dpi=90)


if __name__ == "__main__":
    main()
