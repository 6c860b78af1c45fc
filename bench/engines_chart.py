"""Draws each engine's share of the limit by batch size, from engines.tsv. Needs matplotlib."""

import argparse
import csv
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import PercentFormatter

ENGINES = {"expertly": "Expertly", "vllm": "vLLM 0.26"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("--table", type=Path, default=Path(__file__).with_name("engines.tsv"))
    arguments = parser.parse_args()
    with arguments.table.open() as file:
        panels: dict[str, list[dict[str, str]]] = {}
        for row in csv.DictReader(file, delimiter="\t"):
            panels.setdefault(f"{row['model']}, {row['card']}", []).append(row)

    size = (5 * len(panels), 3.8)
    figure, axes = plt.subplots(
        1, len(panels), figsize=size, sharey=True, squeeze=False, layout="constrained"
    )
    for panel, (title, rows) in zip(axes[0], panels.items(), strict=True):
        for index, (column, label) in enumerate(ENGINES.items()):
            shares = {
                int(row["batch"]): float(row[column]) / float(row["limit"])
                for row in rows
                if row[column] != "-"
            }
            if shares:
                panel.plot(
                    list(shares), list(shares.values()), f"C{index}o-", label=label, lw=1.2 if index else 3
                )
        batches = [int(row["batch"]) for row in rows]
        panel.set_xscale("log", base=2)
        panel.set_xticks(batches, list(map(str, batches)))
        panel.set(title=title, xlabel="batch size", ylim=(0, 1))
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.grid(alpha=0.3)
        panel.legend(loc="lower right")
    axes[0, 0].set_ylabel("share of the memory's limit")
    figure.savefig(arguments.image, dpi=90)


if __name__ == "__main__":
    main()
