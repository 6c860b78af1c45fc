"""Chat templates, in the dialect of Jinja that transformers defines."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from expertly.errors import Error

# Of processor time. Some published templates take time quadratic in the number of messages.
MAX_SECONDS = 5.0
_deadline: ContextVar[float] = ContextVar("deadline")


def render(source: str, variables: Mapping[str, Any]) -> str:
    _deadline.set(time.thread_time() + MAX_SECONDS)
    with _blamed():
        return _compile(source).render(variables)


def check(source: str) -> None:
    with _blamed():
        _compile(source)


@contextmanager
def _blamed() -> Iterator[None]:
    try:
        yield
    except TemplateSyntaxError as error:
        raise Error(f"the chat template is invalid at line {error.lineno}: {error.message}") from error
    except Exception as error:  # A template is a program, and can fail as any program does.
        raise Error(f"the chat template failed: {error}") from error


@lru_cache(maxsize=16)
def _compile(source: str) -> Template:
    # Sandboxed because templates come with downloaded models.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters.update(tojson=_to_json, check_deadline=_check_deadline)
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    tree = environment.parse(source)
    checking = environment.parse("{{ none | check_deadline }}").body
    repeated: list[Any] = list(tree.find_all((nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block)))
    for statement in repeated:
        statement.body[:0] = checking
    return environment.from_string(tree)


@pass_context  # or Jinja would call it only once, while compiling
def _check_deadline(*_: object) -> str:
    if time.thread_time() > _deadline.get():
        raise TemplateError(f"it ran for more than {MAX_SECONDS:g} seconds")
    return ""


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it is only a scope."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
