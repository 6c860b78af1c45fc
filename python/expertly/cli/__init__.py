"""The `expertly` command. Results go to standard output, and all else to standard error."""

import io
import sys
import warnings
from typing import Annotated, Any

import typer

import expertly
from expertly.cli import bench, checkpoint, doctor, experts, serve, text

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    text.generate,
    text.chat,
    serve.serve,
    experts.experts,
    checkpoint.inspect,
    checkpoint.quantize,
    doctor.doctor,
):
    app.command(cls=serve.ServeCommand if command is serve.serve else None)(command)
app.add_typer(bench.app, name="bench")


def _print_version(wanted: bool) -> None:
    if wanted:
        print("expertly", expertly.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """A fast inference engine for Mixture-of-Experts language models."""


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    text.complain(message, "warning")


def main() -> None:
    """Typer itself ends quietly on Ctrl-C and on a closed pipe."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace", line_buffering=True)
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(prog_name="expertly")
        except (expertly.Error, OSError) as error:
            text.complain(error)
            sys.exit(1)
