"""What most dialects share: reasoning in <think>, then content, in which a marker opens the tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from expertly.errors import Error
from expertly.text.messages import Message
from expertly.text.reply import Trimmed, Writer
from expertly.text.rules import Rules
from expertly.text.scanner import Scanner, Steps

THINK, END_THINK = "<think>", "</think>"
Schema = Mapping[str, Any]


@dataclass(frozen=True)
class Expected:
    """What one reply may hold."""

    reasoning: Literal["open", "possible", "none"] = "possible"  # as the prompt leaves it
    tools: Mapping[str, Schema] = field(default_factory=dict)  # the schema of each one's arguments
    enforced_tools: frozenset[str] = frozenset()  # the others take any arguments
    must_call: bool = False
    parallel: bool = True
    answer: Schema | None = None

    @property
    def constrained(self) -> bool:
        return (
            self.answer is not None or bool(self.enforced_tools) or (bool(self.tools) and not self.parallel)
        )


class Dialect:
    """On its own, the dialect of a model that calls no tools."""

    name = "plain"
    signs: ClassVar[tuple[str, ...]] = ()  # all of which its chat templates hold
    openers: ClassVar[tuple[str, ...]] = ()
    other_markers: ClassVar[tuple[str, ...]] = ()
    end_markers: ClassVar[tuple[str, ...]] = ()  # which must end a reply, whatever the model's config says

    # Reading

    def read(self, scanner: Scanner, writer: Writer, expected: Expected) -> Steps[None]:
        if expected.reasoning != "none":
            opened = yield from scanner.skip(THINK)
            if opened or expected.reasoning == "open":
                yield from scanner.until((END_THINK,), writer.reasoning.write)
                writer.content.trim_start = True
        openers = self.openers if expected.tools else ()
        if expected.answer is not None:
            yield from scanner.json(openers, writer.content.write)
        while opener := (yield from scanner.until(openers, writer.content.write)):
            if not (yield from self.read_calls(scanner, writer, expected)):
                writer.content.write(opener)

    def read_calls(self, scanner: Scanner, writer: Writer, expected: Expected) -> Steps[bool]:
        """Read what follows an opener. If that is no call, read nothing and return False."""
        raise NotImplementedError

    # Constraining

    def grammar(self, rules: Rules, expected: Expected) -> str:
        reasoning = ""
        if expected.reasoning != "none":
            reasoning = rf"{rules.until(END_THINK)} /\n{{1,2}}/?"
        if expected.reasoning == "possible":
            reasoning = f"({rules.literal(THINK)} {reasoning})?"

        choices = []
        free = expected.answer is None and not expected.must_call
        if expected.tools:
            opener = rules.until(*self.openers) if free else rules.literal(self.openers[0])
            call = self.any_call(rules, expected)
            choices.append(f"{opener} {self.calls_grammar(rules, call, expected.parallel)}")
        if not expected.must_call:
            choices.append(rules.TEXT if free else rules.json(expected.answer))
        return f"{reasoning} {rules.either(choices)}"

    def any_call(self, rules: Rules, expected: Expected) -> str:
        return rules.either(
            self.call_grammar(rules, name, schema, name in expected.enforced_tools)
            for name, schema in expected.tools.items()
        )

    def call_grammar(self, rules: Rules, name: str, schema: Schema, enforced: bool) -> str:
        raise NotImplementedError

    def calls_grammar(self, rules: Rules, call: str, parallel: bool) -> str:
        """What follows the opener."""
        raise NotImplementedError

    # Prompting

    def adapt(self, messages: list[Message], tools: list[Message]) -> tuple[list[Message], list[Message]]:
        """Meet the particular needs of the family's templates."""
        return messages, tools

    def describe_tools(self, tools: list[Message]) -> str:
        """For the system message, if the template has no place for tools."""
        raise Error("tools were given, but the model's chat template has no place for them")

    def write_calls(self, calls: list[Message]) -> str:
        """For an earlier turn's content, if the template has no place for its calls."""
        raise Error("a message has tool_calls, but the model's chat template has no place for them")


def read_arguments(scanner: Scanner, writer: Writer, markers: tuple[str, ...]) -> Steps[str | None]:
    """Read JSON up to one of `markers`, and return that."""
    arguments = Trimmed(writer.arguments)
    yield from scanner.json(markers, arguments.write)
    marker = yield from scanner.until(markers, arguments.write)
    if marker and arguments.empty:
        writer.arguments("{}")
    return marker
