"""`doctor`."""

from typing import Annotated

import typer

from expertly.cli import options
from expertly.report import print_facts

_VERDICTS = {None: "", True: "ok: ", False: "FAILED: "}


def doctor(
    ranks: Annotated[int, typer.Option(min=1, max=64, help="Also try this many GPUs together.")] = 1,
    device: options.Device = "auto",
) -> None:
    """Prove this machine with small random models, and print what a report needs. Nothing is downloaded."""
    from expertly.doctor import examine

    failures = 0
    for finding in examine(device, ranks):
        print_facts([(finding.name, _VERDICTS[finding.passed] + finding.text)], width=30)
        failures += finding.passed is False
    if failures:
        raise typer.Exit(1)
