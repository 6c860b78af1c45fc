"""A chat request in OpenAI's terms: its prompt, the parser of its reply, and the grammar that holds it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from expertly.errors import Error
from expertly.text.constraint import Constraint
from expertly.text.dialects import Dialect, Expected, choose_dialect
from expertly.text.dialects.base import Stage
from expertly.text.grammar import JsonGrammar, Matcher
from expertly.text.messages import Message, check_tools, convert_messages
from expertly.text.prompter import Prompter
from expertly.text.reasoning import Reasoning
from expertly.text.reply import ReplyParser
from expertly.text.rules import Rules
from expertly.text.tokenizer import Tokenizer

_RESERVED_VARIABLES = ("self", "messages", "tools", "limit", "continue_final_message")
_NO_ARGUMENTS = {"additionalProperties": False}
_ENDING_TOKENS = 40  # enough for any dialect's opening, even spelt a byte at a time


@dataclass(frozen=True)
class Turn:
    """Each of a request's replies needs a parser and a matcher of its own."""

    prompt_ids: list[int]
    dialect: Dialect
    expected: Expected
    reasoning: Reasoning | None = None  # unless the reply cannot reason

    @property
    def constrained(self) -> bool:
        """Whether the request needs `matcher`."""
        return self.expected.constrained

    def parser(self) -> ReplyParser:
        return _parser(self.dialect, self.expected)

    def matcher(self, grammar: JsonGrammar) -> Matcher:
        """Leaves the reasoning free, and holds what follows it. Further replies take a `fork` of it."""
        rules = Rules(grammar)
        return rules.matcher(self.dialect.grammar(rules, self.expected))


class Chat:
    """One model's way of chatting. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        template = "\n".join(tokenizer.chat_templates.values())
        self.dialect = dialect = choose_dialect(template)
        self._prompter = Prompter(tokenizer, dialect)
        self._marker_ids = frozenset(tokenizer.markers.values())
        self._reasons = dialect.end_think in tokenizer.markers or any(
            sign in template for sign in dialect.reasoning_signs
        )
        # The special tokens that a parser must see, and those that must end a reply.
        self.keep_token_ids = self._ids(
            dialect.think, dialect.end_think, *dialect.openers, *dialect.other_markers
        )
        self.stop_token_ids = self._ids(*dialect.end_markers)

    @property
    def notice(self) -> str | None:
        """What to tell whoever starts a server, if some chat requests are bound to be refused."""
        if not self._tokenizer.chat_templates:
            return "the model has no chat template, so chat requests are refused; --chat-template gives one"
        if self.dialect.openers:
            return None
        lack = "writes tool calls in an unknown form" if self.reads("tools") else "has no form of tool call"
        return f"the chat template {lack}, so requests with tools are refused; --chat-template gives another"

    def reads(self, variable: str) -> bool:
        """Whether the chat template uses a variable."""
        return self._prompter.reads(variable)

    def prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> list[int]:
        """As `Tokenizer.encode_chat`, but what the template would drop is moved to where it is shown."""
        return self._prompter.encode(messages, tools, options)

    def reasoning(self, prompt_ids: Sequence[int], continued: bool = False) -> Reasoning | None:
        """How a reply to this prompt reasons, if it can. `continued` is as `continue_final_message`."""
        return self._reasoning(Expected(reasoning=self._stage(prompt_ids, continued)))

    def turn(
        self,
        messages: object,
        *,
        tools: object = None,
        tool_choice: object = None,
        parallel_tool_calls: bool = True,
        response_format: object = None,
        template_variables: Mapping[str, Any] | None = None,
        constraint: Constraint | None = None,
        continue_final_message: bool = False,
        limit: int | None = None,
    ) -> Turn:
        """Takes the request's fields as they came. The model sees the tools, whatever `tool_choice` is."""
        offered = check_tools(tools)
        expected = _expected_calls(offered, tool_choice)
        if offered and not self.dialect.openers:
            if expected.tools:
                raise Error(
                    "tools were given, but the model's chat template shows no known form of tool call"
                )
            offered = offered if self.reads("tools") else []
        schema = answer_schema(response_format)
        if schema is not None and constraint is not None:
            raise Error("response_format cannot be combined with another constraint on the answer")
        variables = template_variables or {}
        if not isinstance(variables, Mapping) or any(name in variables for name in _RESERVED_VARIABLES):
            raise Error(
                f"template variables must be an object without {', '.join(_RESERVED_VARIABLES)}: "
                f"{variables!r:.80}"
            )
        options = self.dialect.request_variables(tool_choice, response_format)
        options |= {**variables, "continue_final_message": continue_final_message, "limit": limit}
        ids = self._prompter.encode(self.dialect.adapt(convert_messages(messages)), offered or None, options)
        expected = replace(
            expected,
            reasoning=self._stage(ids, continue_final_message),
            parallel=expected.parallel and parallel_tool_calls,
            answer=constraint if schema is None else Constraint(json=schema),
        )
        return Turn(ids, self.dialect, expected, self._reasoning(expected))

    def _stage(self, ids: Sequence[int], continued: bool) -> Stage:
        """By how the prompt ends, or by the last marker of a message that is continued."""
        ends = [len(ids)]
        if continued:
            ends.append(next((i + 1 for i in reversed(range(len(ids))) if ids[i] in self._marker_ids), 0))
        for end in ends:
            ending = self._tokenizer.decode(ids[max(0, end - _ENDING_TOKENS) : end], False).rstrip()
            if ending.endswith(self.dialect.think):
                return "open"
            if ending.endswith(self.dialect.end_think):
                return "none"
        return "possible" if self._reasons else "none"

    def _reasoning(self, expected: Expected) -> Reasoning | None:
        if expected.reasoning == "none":
            return None
        closing = self._tokenizer.encode(self.dialect.closing(expected), add_special_tokens=False)
        parser = partial(_parser, self.dialect, expected)
        return Reasoning(self._tokenizer, parser, self.keep_token_ids, tuple(closing))

    def _ids(self, *markers: str) -> frozenset[int]:
        return frozenset(self._tokenizer.markers[m] for m in markers if m in self._tokenizer.markers)


def _parser(dialect: Dialect, expected: Expected) -> ReplyParser:
    return ReplyParser(partial(dialect.read, expected=expected))


def _expected_calls(tools: list[Message], choice: object) -> Expected:
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    schemas = {
        name: {"type": "object", **f.get("parameters", _NO_ARGUMENTS)} for name, f in functions.items()
    }
    strict = frozenset(name for name, function in functions.items() if function.get("strict"))
    match choice:
        case "none":
            return Expected()
        case None | "auto":
            return Expected(tools=schemas, enforced_tools=strict)
        case "required" if tools:
            return Expected(tools=schemas, enforced_tools=frozenset(schemas), must_call=True)
        case {"type": "function", "function": {"name": str(name)}} if name in schemas:
            only = {name: schemas[name]}
            return Expected(tools=only, enforced_tools=frozenset(only), must_call=True, parallel=False)
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": some}}:
            names = [tool["function"]["name"] for tool in check_tools(some)]
            if set(names) <= set(schemas):
                allowed = [tool for tool in tools if tool["function"]["name"] in names]
                return replace(_expected_calls(allowed, mode), restricted=len(names) < len(schemas))
    raise Error(
        f"tool_choice is {choice!r:.120}, and must be 'none', 'auto' or, given tools, 'required', "
        "one of them, or 'allowed_tools' among them"
    )


def answer_schema(response_format: object) -> Mapping[str, Any] | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object", "schema": Mapping() as schema}:
            return {"type": "object", **schema}
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": Mapping() as schema}}:
            return schema
    raise Error(
        f"response_format is {response_format!r:.120}, and its type must be 'text', 'json_object', "
        "or 'json_schema' with an object at json_schema.schema"
    )
