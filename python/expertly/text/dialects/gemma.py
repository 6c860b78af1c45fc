"""Gemma 4: reasoning in a channel, and <|tool_call>call:f{x:<|"|>text<|"|>,n:1}<tool_call|>."""

from expertly.text.dialects.base import Dialect, Expected, Schema
from expertly.text.dialects.gemma_values import QUOTE, ValueGrammar, read_object
from expertly.text.dialects.tagged import read_name
from expertly.text.messages import Message
from expertly.text.reply import Writer
from expertly.text.rules import Rules
from expertly.text.scanner import Scanner, Steps
from expertly.text.schema import checked_schema

CHANNEL, END_CHANNEL = "<|channel>", "<channel|>"
BEGIN, END = "<|tool_call>", "<tool_call|>"


class Gemma4(Dialect):
    name = "gemma-4"
    signs = (BEGIN, QUOTE)
    reasoning_signs = (CHANNEL,)
    think, end_think = f"{CHANNEL}thought", END_CHANNEL
    openers = (BEGIN,)
    other_markers = (CHANNEL, END, QUOTE)
    end_markers = ("<turn|>", "<|tool_response>")  # A result belongs to the model's own turn.

    def read_calls(self, scanner: Scanner, writer: Writer, expected: Expected, opener: str) -> Steps[bool]:
        if name := (yield from scanner.attempt(read_name(scanner, "call:", "{"))):
            writer.begin_call(name)
            yield from read_object(scanner, writer.arguments, (END, BEGIN))
            yield from scanner.skip(END)
        return bool(name)

    def call_grammar(self, rules: Rules, name: str, schema: Schema, enforced: bool) -> str:
        if enforced:
            rules.check(schema)
        arguments = ValueGrammar(rules, checked_schema(schema) if enforced else {"type": "object"}).whole()
        return f"{rules.literal('call:', name)} {arguments} {rules.literal(END)}"

    def calls_grammar(self, rules: Rules, call: str, parallel: bool, opener: str) -> str:
        return f"{call} ({rules.literal(BEGIN)} {call})*" if parallel else call

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The template would put a call's words after its result, and end the turn there."""
        adapted: list[Message] = []
        for message in messages:
            if message.get("tool_calls") and message["content"].strip():
                words = {key: value for key, value in message.items() if key != "tool_calls"}
                adapted += [words, {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}]
            else:
                adapted.append(message)
        return adapted
