"""A chat request in OpenAI's terms: its prompt, the parser of its reply, and the grammar that holds it."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any

from expertly.errors import Error
from expertly.text.dialects import Dialect, Expected, choose_dialect
from expertly.text.dialects.base import END_THINK, THINK
from expertly.text.grammar import JsonGrammar, Matcher
from expertly.text.messages import Message, check_tools, convert_messages
from expertly.text.reply import ReplyParser
from expertly.text.rules import Rules
from expertly.text.tokenizer import Tokenizer

_RESERVED_VARIABLES = ("self", "messages", "tools")
_NO_ARGUMENTS = {"additionalProperties": False}


@dataclass(frozen=True)
class Turn:
    """Each of a request's replies needs a parser and a matcher of its own."""

    prompt_ids: list[int]
    dialect: Dialect
    expected: Expected

    @property
    def constrained(self) -> bool:
        """Whether the request needs `matcher`."""
        return self.expected.constrained

    def parser(self) -> ReplyParser:
        return ReplyParser(partial(self.dialect.read, expected=self.expected))

    def matcher(self, grammar: JsonGrammar) -> Matcher:
        """Leaves the reasoning free, and holds what follows it."""
        rules = Rules(grammar)
        return rules.matcher(self.dialect.grammar(rules, self.expected))


class Chat:
    """One model's way of chatting. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        template = "\n".join(tokenizer.chat_templates.values())
        self._shows_tools = re.search(r"\btools\b", template) is not None
        self._reasons = THINK in template or END_THINK in template or END_THINK in tokenizer.markers
        self.dialect = dialect = choose_dialect(template)
        # The special tokens that a parser must see, and those that must end a reply.
        self.keep_token_ids = self._ids(THINK, END_THINK, *dialect.openers, *dialect.other_markers)
        self.stop_token_ids = self._ids(*dialect.end_markers)

    def turn(
        self,
        messages: object,
        *,
        tools: object = None,
        tool_choice: object = None,
        parallel_tool_calls: bool = True,
        response_format: object = None,
        template_variables: Mapping[str, Any] | None = None,
    ) -> Turn:
        """Takes the request's fields as they came. With `tool_choice="none"`, the model sees no tools."""
        offered = [] if tool_choice == "none" else check_tools(tools)
        if offered and not self.dialect.openers:
            raise Error("tools were given, but the model's chat template shows no known form of tool call")
        expected = _expected_calls(offered, tool_choice)
        parallel = expected.parallel and parallel_tool_calls
        expected = replace(expected, parallel=parallel, answer=answer_schema(response_format))
        ids = self._encode(convert_messages(messages), offered, template_variables or {})
        ending = self._tokenizer.decode(ids[-16:], skip_special_tokens=False).rstrip()
        if ending.endswith(THINK):
            expected = replace(expected, reasoning="open")
        elif ending.endswith(END_THINK) or not self._reasons:
            expected = replace(expected, reasoning="none")
        return Turn(ids, self.dialect, expected)

    def _encode(
        self, messages: list[Message], tools: list[Message], variables: Mapping[str, Any]
    ) -> list[int]:
        if not isinstance(variables, Mapping) or any(name in variables for name in _RESERVED_VARIABLES):
            raise Error(f"template variables must be an object with no messages or tools: {variables!r:.80}")
        messages, tools = self.dialect.adapt(messages, tools)
        if tools and not self._shows_tools:
            system = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
            content = "\n\n".join([*system, self.dialect.describe_tools(tools)])
            messages.insert(0, {"role": "system", "content": content})
        messages = [shown for message in messages for shown in self._with_calls_shown(message)]
        return self._tokenizer.encode_chat(messages, tools=tools or None, **variables)

    def _with_calls_shown(self, message: Message) -> Iterator[Message]:
        if "tool_calls" not in message:
            yield message
        elif self._call_style is None:
            calls = message.pop("tool_calls")
            yield message | {"content": message["content"] + self.dialect.write_calls(calls)}
        else:
            yield from _styled(message, *self._call_style)

    @cached_property
    def _call_style(self) -> tuple[bool, bool] | None:
        """Templates disagree on the form of earlier calls, and some pass over one that they do not know."""
        call = {"id": "0" * 9, "type": "function", "function": {"name": "f", "arguments": {"key": "a-probe"}}}
        message = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": "b", "tool_call_id": call["id"]}
        for null_content, text_arguments in product((False, True), repeat=2):
            styled = _styled(message, null_content, text_arguments)
            try:
                text = self._tokenizer.render_chat([{"role": "user", "content": "a"}, *styled, result])
            except Error:
                continue
            if "a-probe" in text and "'a-probe'" not in text:  # The second is Python's way, not JSON.
                return null_content, text_arguments
        return None

    def _ids(self, *markers: str) -> frozenset[int]:
        return frozenset(self._tokenizer.markers[m] for m in markers if m in self._tokenizer.markers)


def _styled(message: Message, null_content: bool, text_arguments: bool) -> list[Message]:
    if text_arguments:
        message = message | {"tool_calls": list(map(_with_text_arguments, message["tool_calls"]))}
    if not null_content:
        return [message]
    words = [{"role": "assistant", "content": message["content"]}] if message["content"] else []
    return [*words, message | {"content": None}]


def _with_text_arguments(call: Message) -> Message:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _expected_calls(tools: list[Message], choice: object) -> Expected:
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    schemas = {
        name: {"type": "object", **f.get("parameters", _NO_ARGUMENTS)} for name, f in functions.items()
    }
    match choice:
        case None | "auto" | "none":
            strict = frozenset(name for name, function in functions.items() if function.get("strict"))
            return Expected(tools=schemas, enforced_tools=strict)
        case "required" if tools:
            return Expected(tools=schemas, enforced_tools=frozenset(schemas), must_call=True)
        case {"type": "function", "function": {"name": str(name)}} if name in schemas:
            only = {name: schemas[name]}
            return Expected(tools=only, enforced_tools=frozenset(only), must_call=True, parallel=False)
    raise Error(
        f"tool_choice is {choice!r:.120}, and must be 'none', 'auto' or, given tools, 'required' or a tool"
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
