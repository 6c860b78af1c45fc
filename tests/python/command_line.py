"""Runs `expertly` in this process, which saves importing PyTorch again."""

import io
import re
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import pytest

from expertly.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def run(*arguments, stdin=""):
    with (
        mock.patch.multiple(sys, argv=["expertly", *map(str, arguments)], stdin=io.StringIO(stdin)),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return Outcome(ended.value.code, out.getvalue(), err.getvalue())


def output(*arguments, stdin=""):
    outcome = run(*arguments, stdin=stdin)
    assert outcome.status == 0, outcome
    return outcome.out


def facts(*arguments):
    return dict(re.split(r"  +", line.lstrip(), maxsplit=1) for line in output(*arguments).splitlines())


def refusal(*arguments, stdin=""):
    """The one line that a failing command prints."""
    outcome = run(*arguments, stdin=stdin)
    assert outcome.status == 1, outcome
    assert re.fullmatch(r"error: .+\n", outcome.err), outcome
    return outcome.err
