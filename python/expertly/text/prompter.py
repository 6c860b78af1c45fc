"""A conversation, rearranged so that the model's chat template shows all of it.

Templates pass over what they do not expect, or fail on it. What each one does is found by rendering small
conversations, so no list of models is kept, and a conversation that a template can show is left alone.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import Any

from expertly.errors import Error
from expertly.text.conversation import check_conversation
from expertly.text.dialects import Dialect
from expertly.text.messages import Message, function_of, one_call_each, one_system_message, plain_text
from expertly.text.tokenizer import Tokenizer

_PROBE = "a-probe"
_ASK, _ANSWER = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}


class Prompter:
    def __init__(self, tokenizer: Tokenizer, dialect: Dialect) -> None:
        self._tokenizer, self._dialect = tokenizer, dialect
        self._source = "\n".join(tokenizer.chat_templates.values())

    def reads(self, variable: str) -> bool:
        return re.search(rf"\b{re.escape(variable)}\b", self._source) is not None

    def encode(
        self,
        conversation: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None,
        options: Mapping[str, Any],
    ) -> list[int]:
        check_conversation(conversation, tools)
        messages = [dict(message) for message in conversation]
        if options.get("documents") and not self.reads("documents"):
            raise Error("documents were given, but the model's chat template has no place for them")
        if tools and self._source and not self.reads("tools"):
            described = self._dialect.describe_tools([dict(tool) for tool in tools])
            if messages[0]["role"] == "system":
                described = f"{plain_text(messages.pop(0).get('content'))}\n\n{described}"
            messages.insert(0, {"role": "system", "content": described})
        if self._can_probe:
            messages = self._with_calls_shown(self._with_system_shown(list(map(self._readable, messages))))
        variables = self._dialect.tool_variables([dict(tool) for tool in tools], self.reads) if tools else {}
        return self._tokenizer.encode_chat(messages, **{"tools": tools, **variables, **options})

    def _readable(self, message: Message) -> Message:
        if message["role"] == "developer" and not self._shows_developer:
            message["role"] = "system"
        content = message.get("content")
        if message["role"] != "tool" and isinstance(content, list | tuple) and not self._shows_parts:
            message["content"] = plain_text(content)
        return message

    def _with_system_shown(self, messages: list[Message]) -> list[Message]:
        if any(message["role"] == "system" for message in messages[1:]) and not self._shows_late_system:
            messages = one_system_message(messages)
        if messages[0]["role"] == "system" and not self._shows_system[messages[-1]["role"] == "user"]:
            joined = messages[: 2 if messages[1:] and messages[1]["role"] == "user" else 1]
            content = "\n\n".join(plain_text(message.get("content")) for message in joined)
            messages[: len(joined)] = [{"role": "user", "content": content}]
        return messages

    def _with_calls_shown(self, messages: list[Message]) -> list[Message]:
        if any(len(message.get("tool_calls") or ()) > 1 for message in messages) and self._one_call_only:
            messages = one_call_each(messages)
        shown = [each for message in messages for each in self._shown_calls(message)]
        if any(message["role"] == "tool" for message in messages) and not self._shows_results:
            raise Error("a message has the role 'tool', but the model's chat template has no place for it")
        return shown

    def _shown_calls(self, message: Message) -> Iterator[Message]:
        if not message.get("tool_calls"):
            yield message
        elif self._call_style is None:
            calls = self._dialect.write_calls(message.pop("tool_calls"))
            yield message | {"content": plain_text(message.get("content")) + calls}
        else:
            if message.get("content") and not self._shows_words_with_calls:
                if self._shows_words_before_calls:  # If not, they have no place at all.
                    yield {"role": "assistant", "content": message["content"]}
                message["content"] = ""
            yield _styled(message, *self._call_style)

    # What the template does

    def _shows(self, *messages: Message, count: int = 1) -> bool:
        try:
            text = self._tokenizer.render_chat(list(messages))
        except Error:
            return False
        return text.count(_PROBE) >= count and f"'{_PROBE}'" not in text  # Python's quotes, not JSON's

    def _shows_turn(self, words: str, values: list[str], result: str = "b") -> bool:
        message, *results = _turn(words, values, result)
        styled = _styled(message, *self._call_style) if self._call_style else _ANSWER
        if words and styled["content"] is None:
            return False
        return self._shows(_ASK, styled, *results, count=[words, *values, result].count(_PROBE))

    @cached_property
    def _can_probe(self) -> bool:
        return self._shows(_said("user"))

    @cached_property
    def _shows_parts(self) -> bool:
        return self._shows({"role": "user", "content": [{"type": "text", "text": _PROBE}]})

    @cached_property
    def _shows_developer(self) -> bool:
        return self._shows(_said("developer"), _ASK, _ANSWER, _said("developer"), _ASK, count=2)

    @cached_property
    def _shows_system(self) -> dict[bool, bool]:
        """By whether a user speaks last: Mixtral's shows it only then."""
        return {True: self._shows(_said("system"), _ASK), False: self._shows(_said("system"), _ASK, _ANSWER)}

    @cached_property
    def _shows_late_system(self) -> bool:
        return self._shows(_said("system"), _said("system"), _ASK, _ANSWER, _said("system"), _ASK, count=3)

    @cached_property
    def _shows_results(self) -> bool:
        return self._shows_turn("", ["a"], _PROBE)

    @cached_property
    def _shows_words_with_calls(self) -> bool:
        return self._shows_turn(_PROBE, ["a"])

    @cached_property
    def _shows_words_before_calls(self) -> bool:
        message, result = _turn("", ["a"], "b")
        styled = _styled(message, *self._call_style or (False, False))
        return self._shows(_ASK, _said("assistant"), styled, result, _ANSWER, _ASK)

    @cached_property
    def _one_call_only(self) -> bool:
        return self._call_style is not None and not self._shows_turn("", [_PROBE, _PROBE])

    @cached_property
    def _call_style(self) -> tuple[bool, bool] | None:
        """Whether a message with calls needs null for content, and whether its arguments must be text."""
        message, result = _turn("", [_PROBE], "b")
        for null_content, text_arguments in product((False, True), repeat=2):
            if self._shows(_ASK, _styled(message, null_content, text_arguments), result):
                return null_content, text_arguments
        return None


def _said(role: str) -> Message:
    return {"role": role, "content": _PROBE}


def _turn(words: str, values: list[str], result: str) -> list[Message]:
    """A message with a call for each value, and their results."""
    calls = [
        {"id": f"{i:09d}", "type": "function", "function": {"name": "f", "arguments": {"key": value}}}
        for i, value in enumerate(values)
    ]
    results = [{"role": "tool", "content": result, "tool_call_id": call["id"]} for call in calls]
    return [{"role": "assistant", "content": words, "tool_calls": calls}, *results]


def _styled(message: Message, null_content: bool, text_arguments: bool) -> Message:
    if text_arguments:
        message = message | {"tool_calls": list(map(_with_text_arguments, message["tool_calls"]))}
    return message | {"content": None if null_content else message.get("content") or ""}


def _with_text_arguments(call: Message) -> Message:
    function = function_of(call)
    if not isinstance(arguments := function.get("arguments", {}), str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return {**call, "function": {**function, "arguments": arguments}}
