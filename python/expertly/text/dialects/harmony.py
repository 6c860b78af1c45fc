"""gpt-oss: a reply is a series of messages, each with a channel and perhaps a recipient."""

import re
from collections import deque

from expertly.text.dialects.base import Dialect, Expected, Schema, read_arguments
from expertly.text.messages import Message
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
    signs = (CHANNEL, MESSAGE)
    openers = (CHANNEL,)
    other_markers = (START, CONSTRAIN, MESSAGE, *ENDS)
    end_markers = ENDS[1:]

    def read(self, scanner: Scanner, writer: Writer, expected: Expected) -> Steps[None]:
        while True:
            header, marker = yield from scanner.read((MESSAGE, *ENDS))
            if marker == MESSAGE:
                yield from _read_message(scanner, writer, expected, header)
            elif not any(usual.startswith(header) for usual in _USUAL_HEADERS):
                writer.content.write(header)
            if marker is None:
                return

    def grammar(self, rules: Rules, expected: Expected) -> str:
        analysis = rules.literal(CHANNEL, "analysis", MESSAGE)
        choices = [self.any_call(rules, expected)] if expected.tools else []
        if not expected.must_call:
            answer = rules.TEXT if expected.answer is None else rules.json(expected.answer)
            typed = rules.literal(" ", CONSTRAIN, "json")
            choices.append(f'"final" ({typed})? {rules.literal(MESSAGE)} {answer}')
        reasoning = f"({analysis} {rules.until(*ENDS)} {rules.literal(START, 'assistant')})?"
        return f"{reasoning} {rules.literal(CHANNEL)} {rules.either(choices)}"

    def call_grammar(self, rules: Rules, name: str, schema: Schema, enforced: bool) -> str:
        head = f"{rules.literal(f'commentary to=functions.{name} ')} {rules.literal(CONSTRAIN)}?"
        return f"{head} {rules.literal('json', MESSAGE)} {rules.json(schema if enforced else None)}"

    def adapt(self, messages: list[Message], tools: list[Message]) -> tuple[list[Message], list[Message]]:
        """The template shows one system message, and one call in a message, whose result must come next."""
        system = [message["content"] for message in messages if message["role"] == "system"]
        adapted: list[Message] = [{"role": "system", "content": "\n\n".join(system)}] if system else []
        rest = deque(message for message in messages if message["role"] != "system")
        while rest:
            message = rest.popleft()
            if "reasoning_content" in message:
                message["thinking"] = message.pop("reasoning_content")
            adapted += _one_by_one(message, rest) if "tool_calls" in message else [message]
        return adapted, [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]


def _one_by_one(message: Message, rest: deque[Message]) -> list[Message]:
    """A message for each call, followed by its result, which is taken from the front of `rest`."""
    results: dict[str | None, deque[Message]] = {}
    while rest and rest[0]["role"] == "tool":
        result = rest.popleft()
        results.setdefault(result.get("tool_call_id"), deque()).append(result)
    # The template takes words or reasoning before a call, not both.
    words = "\n".join(text for text in (message.get("thinking"), message["content"]) if text)
    messages = []
    for call in message["tool_calls"]:
        messages.append({"role": "assistant", "content": words, "tool_calls": [call]})
        words = ""
        if matching := results.get(call["id"]) or results.get(None):
            messages.append(matching.popleft())
    return messages + [result for others in results.values() for result in others]


def _read_message(scanner: Scanner, writer: Writer, expected: Expected, header: str) -> Steps[None]:
    fields = {k: v for field in _FIELD.finditer(header) for k, v in field.groupdict().items() if v}
    if stray := _FIELD.sub("", header).strip():
        writer.content.write(stray)
    recipient = fields.get("recipient", "assistant")
    if recipient != "assistant" and expected.tools:
        writer.begin_call(recipient.removeprefix("functions."))
        yield from read_arguments(scanner, writer, ENDS)
        return

    text = writer.reasoning if fields.get("channel") == "analysis" else writer.content
    if not text.empty:
        text.write("\n")
    if recipient != "assistant":
        text.write(f"to={recipient} ")
    if text is writer.content and expected.answer is not None:
        yield from scanner.json(ENDS, text.write)
    yield from scanner.until(ENDS, text.write)
