"""gpt-oss: a reply is a series of messages, each with a channel and perhaps a recipient."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from expertly.text.dialects.base import Dialect, Expected, Schema, read_arguments
from expertly.text.messages import Message, function_of, one_call_each, one_system_message
from expertly.text.reply import Writer
from expertly.text.rules import Rules
from expertly.text.scanner import Scanner, Steps

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
ENDS = ("<|end|>", "<|call|>", "<|return|>")
_FIELD = re.compile(
    r"<\|start\|>\s*\w*|<\|channel\|>\s*(?P<channel>\w*)|\bto=(?P<recipient>[^\s<]+)"
    r"|<\|constrain\|>\s*\w*|\b(?:json|code)\s*$"
)
_USUAL_HEADERS = [
    f"{start}{CHANNEL}{channel}"
    for start in ("", f"{START}assistant")
    for channel in ("analysis", "commentary", "final")
]


class Harmony(Dialect):
    name = "harmony"
    signs = reasoning_signs = (CHANNEL, MESSAGE)
    think, end_think = f"{CHANNEL}analysis{MESSAGE}", f"{CHANNEL}final{MESSAGE}"
    openers = (CHANNEL,)
    other_markers = (START, CONSTRAIN, MESSAGE, *ENDS)
    end_markers = ENDS[1:]

    def read(self, scanner: Scanner, writer: Writer, expected: Expected) -> Steps[None]:
        if expected.reasoning != "possible":  # The prompt ends inside a message.
            header = self.think if expected.reasoning == "open" else self.end_think
            yield from _read_message(scanner, writer, expected, header.removesuffix(MESSAGE))
        elif not (yield from scanner.peek("<", "to=")):
            yield from _read_message(scanner, writer, expected, "")
        while True:
            header, marker = yield from scanner.read((MESSAGE, *ENDS))
            if marker == MESSAGE:
                yield from _read_message(scanner, writer, expected, header)
            elif not any(usual.startswith(header) for usual in _USUAL_HEADERS):
                writer.content.write(header)
            if marker is None:
                return

    def closing(self, expected: Expected) -> str:
        return f"{ENDS[0]}{START}assistant{CHANNEL if expected.tools else self.end_think}"

    def grammar(self, rules: Rules, expected: Expected) -> str:
        answer = rules.TEXT if expected.answer is None else rules.answer(expected.answer)
        if expected.reasoning == "none" and not expected.must_call:
            return answer
        choices = [self.any_call(rules, expected)] if expected.tools else []
        if not expected.must_call:
            typed = rules.literal(" ", CONSTRAIN, "json")
            choices.append(f'"final" ({typed})? {rules.literal(MESSAGE)} {answer}')
        earlier = f"{rules.until(*ENDS)} {rules.literal(START, 'assistant')}"
        if expected.reasoning == "possible":
            earlier = f"({rules.literal(CHANNEL, 'analysis', MESSAGE)} {earlier})?"
        return f"{earlier} {rules.literal(CHANNEL)} {rules.either(choices)}"

    def call_grammar(self, rules: Rules, name: str, schema: Schema, enforced: bool) -> str:
        head = f"{rules.literal(f'commentary to=functions.{name} ')} {rules.literal(CONSTRAIN)}?"
        return f"{head} {rules.literal('json', MESSAGE)} {rules.json(schema if enforced else None)}"

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The template shows one system message, and one call in a message, whose result must come next."""
        for message in messages:
            if message["role"] != "assistant":
                continue
            # It refuses a whole header in either, and takes words or reasoning before a call, not both.
            thinking = message.pop("reasoning_content", "").replace(MESSAGE, " ")
            message["content"] = message["content"].replace(MESSAGE, " ")
            if "tool_calls" in message:
                message["content"] = "\n".join(filter(None, (thinking, message["content"])))
            elif thinking:
                message["thinking"] = thinking
        return one_call_each(one_system_message(messages))

    def tool_variables(self, tools: list[Message], reads: Callable[[str], bool]) -> dict[str, Any]:
        return {"tools": [t | {"function": _with_text({"description": "", **function_of(t)})} for t in tools]}


def _with_text(schema: Any) -> Any:
    """The template adds descriptions, and the defaults of choices, to strings as they are."""
    if not isinstance(schema, Mapping):
        return schema
    result = dict(schema)
    for key in ("description", "default") if schema.get("enum") or schema.get("oneOf") else ("description",):
        if not isinstance(value := schema.get(key, ""), str) and (value or key == "default"):
            result[key] = json.dumps(value, ensure_ascii=False)
    for key in ("parameters", "items"):
        if key in schema:
            result[key] = _with_text(schema[key])
    if isinstance(schema.get("oneOf"), list):
        result["oneOf"] = list(map(_with_text, schema["oneOf"]))
    if isinstance(schema.get("properties"), Mapping):
        result["properties"] = {key: _with_text(value) for key, value in schema["properties"].items()}
    return result


def _read_message(scanner: Scanner, writer: Writer, expected: Expected, header: str) -> Steps[None]:
    fields = {k: v for field in _FIELD.finditer(header) for k, v in field.groupdict().items() if v}
    if stray := _FIELD.sub("", header).strip():
        writer.content.write(stray)
    recipient = fields.get("recipient", "assistant")
    calling = recipient != "assistant" and bool(expected.tools)
    writer.thinking = fields.get("channel") == "analysis" and not calling
    if not writer.thinking and writer.answer_start is None:
        writer.answer_start = scanner.position
    if calling:
        writer.begin_call(recipient.removeprefix("functions."))
        yield from read_arguments(scanner, writer, ENDS)
        return

    text = writer.reasoning if writer.thinking else writer.content
    if not text.empty:
        text.write("\n")
    if recipient != "assistant":
        text.write(f"to={recipient} ")
    if text is writer.content and expected.json_answer:
        yield from scanner.json(ENDS, text.write)
    # Left to itself, a model may begin the next message without ending this one.
    starts = () if expected.constrained else (START, CHANNEL)
    if (marker := (yield from scanner.until((*ENDS, *starts), text.write))) and marker in starts:
        scanner.unread(marker)
    writer.thinking = False
