"""What most dialects share: reasoning in <think>, then content, in which a marker opens the tool calls."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal

from expertly.errors import Error
from expertly.text.constraint import Constraint
from expertly.text.messages import Message
from expertly.text.reply import Trimmed, Writer
from expertly.text.rules import Rules
from expertly.text.scanner import Scanner, Steps
from expertly.text.schema import checked_schema

THINK, END_THINK = "<think>", "</think>"
Schema = Mapping[str, Any]
Stage = Literal["open", "possible", "none"]


@dataclass(frozen=True)
class Expected:
    """What one reply may hold."""

    reasoning: Stage = "possible"  # as the prompt leaves it
    tools: Mapping[str, Schema] = field(default_factory=dict)  # the schema of each one's arguments
    enforced_tools: frozenset[str] = frozenset()  # the others take any arguments
    must_call: bool = False
    parallel: bool = True
    answer: Constraint | None = None
    restricted: bool = False  # The prompt shows more tools than these.

    @property
    def constrained(self) -> bool:
        limited = self.restricted or not self.parallel
        return self.answer is not None or bool(self.enforced_tools) or (bool(self.tools) and limited)

    @cached_property
    def enforced_schemas(self) -> dict[str, Schema]:
        """As the grammar reads them."""
        return {name: checked_schema(self.tools[name]) for name in self.enforced_tools}

    @property
    def json_answer(self) -> bool:
        return self.answer is not None and self.answer.json is not None


class Dialect:
    """On its own, the dialect of a model that calls no tools."""

    name = "plain"
    signs: ClassVar[tuple[str, ...]] = ()  # all of which its chat templates hold
    reasoning_signs: ClassVar[tuple[str, ...]] = (THINK, END_THINK)  # any of which shows that it can reason
    think, end_think = THINK, END_THINK
    answer_opening = ""  # after the reasoning
    layout: ClassVar[tuple[str, ...]] = ()  # markers that are dropped from the answer
    openers: ClassVar[tuple[str, ...]] = ()
    other_markers: ClassVar[tuple[str, ...]] = ()
    end_markers: ClassVar[tuple[str, ...]] = ()  # which must end a reply, whatever the model's config says

    # Reading

    def read(self, scanner: Scanner, writer: Writer, expected: Expected) -> Steps[None]:
        writer.thinking = expected.reasoning == "open"
        if expected.reasoning != "none" and ((yield from scanner.skip(self.think)) or writer.thinking):
            yield from self._read_reasoning(scanner, writer, expected)
            writer.answer_start = yield from scanner.look(scanner.skip_space())
        else:
            writer.answer_start = 0
        yield from self.read_answer(scanner, writer, expected)

    def _read_reasoning(self, scanner: Scanner, writer: Writer, expected: Expected) -> Steps[None]:
        """Models often go from reasoning straight to a call. A mere mention of an opener ends nothing."""
        writer.thinking = True
        ends = (self.end_think, *self.openers_for(expected))
        while (marker := (yield from scanner.until(ends, writer.reasoning.write))) and marker != ends[0]:
            if (yield from self.read_calls(scanner, writer, expected, marker)):
                break
            writer.reasoning.write(marker)
        writer.thinking, writer.content.trim_start = False, True
        yield from scanner.skip(self.answer_opening)

    def read_answer(self, scanner: Scanner, writer: Writer, expected: Expected) -> Steps[None]:
        openers = self.openers_for(expected)
        markers = (*openers, *self.layout, *([self.end_think] if writer.calls else []))
        if expected.json_answer and not (yield from scanner.peek(*openers)):
            yield from scanner.json(markers, writer.content.write)
        while marker := (yield from scanner.until(markers, writer.content.write)):
            if marker in openers and not (yield from self.read_calls(scanner, writer, expected, marker)):
                writer.content.write(marker)

    def openers_for(self, expected: Expected) -> tuple[str, ...]:
        """Beside a constrained answer only the first counts, since the others may be mere text."""
        if not expected.tools:
            return ()
        return self.openers if expected.answer is None else self.openers[:1]

    def read_calls(self, scanner: Scanner, writer: Writer, expected: Expected, opener: str) -> Steps[bool]:
        """Read what follows an opener. If that is no call, read nothing and return False."""
        raise NotImplementedError

    # Constraining

    def closing(self, expected: Expected) -> str:
        """What ends the reasoning, once its budget is spent."""
        return self.end_think + self.answer_opening

    def grammar(self, rules: Rules, expected: Expected) -> str:
        call = self.any_call(rules, expected) if expected.tools else ""
        calls = {
            opener: self.calls_grammar(rules, call, expected.parallel, opener)
            for opener in self.openers_for(expected)
        }
        answer = self.answer_grammar(rules, expected, calls)
        if expected.reasoning == "none":
            return rf'"\n"? {answer}' if expected.must_call else answer
        closed = rf"{rules.until(self.end_think)} /\n{{1,3}}/? {answer}"
        reasoned = rules.either(
            [closed, *(f"{rules.until(opener)} {rest}" for opener, rest in calls.items())]
        )
        if expected.reasoning == "open":
            return reasoned
        # GLM-4.5 writes a newline first.
        return rules.either([rf'"\n"? {rules.literal(self.think)} {reasoned}', answer])

    def answer_grammar(self, rules: Rules, expected: Expected, calls: Mapping[str, str]) -> str:
        """`calls` has what follows each opener."""
        free = expected.answer is None and not expected.must_call
        choices = [
            f"{(rules.until if free else rules.literal)(opener)} {rest}" for opener, rest in calls.items()
        ]
        if not expected.must_call:
            choices.append(rules.TEXT if expected.answer is None else rules.answer(expected.answer))
        return rules.either(choices)

    def any_call(self, rules: Rules, expected: Expected) -> str:
        return rules.either(
            self.call_grammar(rules, name, schema, name in expected.enforced_tools)
            for name, schema in expected.tools.items()
        )

    def call_grammar(self, rules: Rules, name: str, schema: Schema, enforced: bool) -> str:
        raise NotImplementedError

    def calls_grammar(self, rules: Rules, call: str, parallel: bool, opener: str) -> str:
        """What follows the opener."""
        raise NotImplementedError

    # Prompting

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Put messages from OpenAI's clients in the terms of the family's templates."""
        return messages

    def request_variables(self, tool_choice: object, response_format: object) -> dict[str, Any]:
        """For a template that tells the model what is asked of its reply."""
        return {}

    def tool_variables(self, tools: list[Message], reads: Callable[[str], bool]) -> dict[str, Any]:
        """What the model's own code gives its template, besides the tools as they came or in their place."""
        return {}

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
