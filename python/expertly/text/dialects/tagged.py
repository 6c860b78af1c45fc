"""Calls that give each argument its own tag. A string is written bare, and anything else as JSON."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

from expertly.errors import Error
from expertly.text.dialects.base import Dialect, Expected, Schema
from expertly.text.dialects.values import Value, dump
from expertly.text.messages import TOOL_NAME
from expertly.text.reply import Writer
from expertly.text.rules import Rules
from expertly.text.scanner import Scanner, Sink, Steps
from expertly.text.schema import checked_schema
from expertly.text.shapes import Case, Shapes

_AROUND_PARAMETERS = ("type", "properties", "required", "additionalProperties", "$defs", "definitions")
_WORK_FOR_A_CALL = 30_000  # on a schema that no limit has been checked against
_KeyTest = Callable[[str], bool]


class Key(NamedTuple):
    name: str
    is_string: bool | None = None  # if the tag says so


class Tagged(Dialect):
    begin_call: ClassVar[str]  # before the name
    call_ends: ClassVar[tuple[str, ...]]  # the call's own, and then those of what holds it
    begin_key: ClassVar[str]
    key_ends: ClassVar[tuple[str, ...]]  # between the key and the value
    end_value: ClassVar[str]
    padding: ClassVar[str] = ""  # on each side of a value
    gap: ClassVar[str] = r'"\n"'  # between tags, in Lark

    @property
    def _after_call(self) -> tuple[str, ...]:
        return (*self.call_ends[1:], self.begin_call, *self.openers)

    # Reading

    def read_parameters(self, scanner: Scanner, writer: Writer, expected: Expected, name: str) -> Steps[None]:
        """Read a call from its first parameter to its own end. One that is cut off never looks whole."""
        enforced = name in expected.enforced_tools
        schema = expected.enforced_schemas[name] if enforced else expected.tools.get(name, {})
        shapes = Shapes(schema) if enforced else Shapes(schema, _WORK_FOR_A_CALL)
        objects = [case for case in shapes.cases(schema) if "object" in case.types]
        named, given = {key for case in objects for key in case.properties}, set[str]()

        def awaits(key: str) -> bool:
            return key not in given and (key in named or not named)

        writer.arguments("{")
        while key := (yield from scanner.attempt(self.read_key(scanner))):
            writer.arguments(f"{', ' if given else ''}{dump(key.name)}: ")
            given.add(key.name)
            value = Value(shapes, objects, key.name, self.end_value)
            if self.padding:
                yield from scanner.skip_newline()
            lenient = None if expected.constrained else awaits
            if not (yield from self._read_value(scanner, writer, value, key, enforced, lenient)):
                return
        if (yield from scanner.skip(self.call_ends[0])) or (yield from scanner.peek(*self._after_call)):
            writer.arguments("}")

    def read_key(self, scanner: Scanner) -> Steps[Key | None]:
        name = yield from read_word(scanner, self.begin_key, *self.key_ends)
        return Key(name) if name else None

    def _read_value(
        self,
        scanner: Scanner,
        writer: Writer,
        value: Value,
        key: Key,
        enforced: bool,
        awaits: _KeyTest | None,
    ) -> Steps[bool]:
        """Returns whether the value is whole."""
        quoted = enforced and not value.bare
        is_string = value.types == {"string"} if enforced or key.is_string is None else key.is_string
        if is_string and not quoted:
            writer.arguments('"')
            whole = yield from self._read_text(scanner, lambda t: writer.arguments(dump(t)[1:-1]), awaits)
            writer.arguments('"' * whole)
            return whole
        parts: list[str] = []
        if quoted:
            yield from scanner.json((self.end_value,), parts.append)
        whole = yield from self._read_text(scanner, parts.append, awaits)
        text = "".join(parts)
        writer.arguments(
            text.strip() if quoted else value.as_json(text, key.is_string is False and not enforced)
        )
        return whole

    def _read_text(self, scanner: Scanner, sink: Sink, awaits: _KeyTest | None) -> Steps[bool]:
        """Under a grammar, a value ends at its closing tag. Otherwise it ends where the call goes on.

        For models leave that tag out before a key that the call `awaits` or its end, and write it in strings.
        """
        ends = (self.padding + self.end_value, self.end_value)
        if awaits is None:
            return bool((yield from scanner.until(ends, sink)))
        others = (self.begin_key, *self.call_ends)
        while marker := (yield from scanner.until((*ends, *others, *(f"\n{tag}" for tag in others)), sink)):
            if marker in ends:
                if (yield from scanner.peek(*others, *self._after_call)) or (yield from scanner.at_end()):
                    return True
            else:
                scanner.unread(marker)
                if (yield from scanner.look(self._goes_on(scanner, marker.lstrip(), awaits))):
                    return True
                yield from scanner.skip(marker.lstrip())
            sink(marker)
        return False

    def _goes_on(self, scanner: Scanner, tag: str, awaits: _KeyTest) -> Steps[bool]:
        if tag == self.begin_key:
            key = yield from self.read_key(scanner)
            return key is not None and awaits(key.name)
        yield from scanner.skip(tag)
        return (yield from scanner.peek(*self._after_call)) or (yield from scanner.at_end())

    # Constraining

    def parameters_grammar(self, rules: Rules, name: str, schema: Schema, enforced: bool) -> str:
        if not enforced:
            key = f'{rules.literal(self.begin_key)} /[^<>"\\n]{{1,128}}/ {self.key_end_grammar(rules)}'
            return f"({key} {rules.until(self.end_value)} {self.gap})*"
        rules.check(schema)
        shapes = Shapes(checked := checked_schema(schema))
        objects = [case for case in shapes.cases(checked) if "object" in case.types]
        return rules.either(self._object_grammar(rules, name, shapes, objects, case) for case in objects)

    def key_end_grammar(self, rules: Rules) -> str:
        return rules.literal(*self.key_ends, self.padding)

    def _object_grammar(
        self, rules: Rules, tool: str, shapes: Shapes, objects: list[Case], case: Case
    ) -> str:
        if other := next((key for key in case.keywords if key not in _AROUND_PARAMETERS), None):
            raise Error(f"tool {tool!r} has {other!r} around its parameters, which this model cannot enforce")
        required, parameters = set(case.required), []
        for key in dict.fromkeys([*case.properties, *case.required]):
            own, parsed = (Value(shapes, among, key, self.end_value) for among in ([case], objects))
            if shapes.exhausted:
                raise Error(f"tool {tool!r} has too many alternatives among its parameters")
            if not key or set(key) & {*"<>\n", self.key_ends[0][0]} or '"$ref": "#"' in dump(own.schema):
                raise Error(f"tool {tool!r} has a parameter, {key!r:.80}, which this model cannot enforce")
            if not own.types and key not in required:
                continue
            ending = self.padding + self.end_value
            if not parsed.bare:
                body = f"{rules.json(shapes.standalone(own.schema))} {rules.literal(ending)}"
            elif own.choices is None:
                body = rules.until(self.end_value)
            else:
                body = rules.either(rules.literal(choice, ending) for choice in own.choices)
            opening = f"{rules.literal(self.begin_key, key)} {self.key_end_grammar(rules)}"
            parameters.append(f"({opening} {body} {self.gap})" + ("" if key in required else "?"))
        return " ".join(parameters) or '""'


class Invoked(Tagged):
    """A section of calls, each of which begins with `begin_call`, the tool's name and `">`."""

    def read_calls(self, scanner: Scanner, writer: Writer, expected: Expected, opener: str) -> Steps[bool]:
        called = False
        while name := (yield from scanner.attempt(read_name(scanner, self.begin_call, '">'))):
            called = True
            writer.begin_call(name)
            yield from self.read_parameters(scanner, writer, expected, name)
            if (yield from scanner.skip(self.call_ends[1])):
                break
        return called

    def call_grammar(self, rules: Rules, name: str, schema: Schema, enforced: bool) -> str:
        head, end = rules.literal(self.begin_call, name, '">\n'), rules.literal(self.call_ends[0], "\n")
        return f"{head} {self.parameters_grammar(rules, name, schema, enforced)} {end}"

    def calls_grammar(self, rules: Rules, call: str, parallel: bool, opener: str) -> str:
        return rf'"\n" {call}{"+" if parallel else ""} {rules.literal(self.call_ends[1])}'


def read_word(scanner: Scanner, opening: str, *closing: str) -> Steps[str | None]:
    """A name or a key, with the tags around it."""
    if not (yield from scanner.skip(opening)):
        return None
    word, marker = yield from scanner.read(("<", "\n", closing[0][0]))
    scanner.unread(marker or "")
    return word if (yield from scanner.skip(*closing)) else None


def read_name(scanner: Scanner, opening: str, *closing: str) -> Steps[str | None]:
    name = yield from read_word(scanner, opening, *closing)
    return name if name and TOOL_NAME.fullmatch(name) else None
