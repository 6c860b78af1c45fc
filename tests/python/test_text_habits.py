"""Replies as real models write them, and replies damaged at random."""

import json
import random
import re
import sys

import pytest
from tiny_chats import REPLIES, deepseek, parse, summary, tool, write_chat, xtml

from expertly.text import Chat

ASK = [{"role": "user", "content": "a"}]
SHIP = {"properties": {"note": {"type": "string"}, "n": {"type": "integer"}, "box": {"type": "object"}}}
TOOLS = [
    tool("ship", parameters=SHIP),
    tool("add"),
    tool("say", parameters={"additionalProperties": {"type": "string"}}),
]
OPEN = {"template_variables": {"opening": "<think>"}}
BOTH = {"note": "fragile", "n": 3}
dialects = pytest.mark.parametrize("name", REPLIES)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return {name: Chat(write_chat(tmp_path_factory.mktemp("chat"), name)) for name in REPLIES}


def whole(turn, text):
    reply = parse(turn, text)
    assert summary(parse(turn, *text)) == summary(reply)
    return (
        reply.reasoning,
        reply.content,
        [(call.name, json.loads(call.arguments)) for call in reply.tool_calls],
    )


@dialects
def test_a_call_ends_the_reasoning(chats, name):
    turn, closed = chats[name].turn(ASK, tools=TOOLS), REPLIES[name]
    unclosed = re.sub(
        r"(</think>\n\n|<channel\|>)Well.|<\|close\|>think.*?(?=<\|open\|>tools)|<\|end\|>.*Well.<\|end\|>",
        "",
        closed,
    )
    assert unclosed != closed
    assert whole(turn, unclosed) == ("Hm.", "", whole(turn, closed)[2])
    assert len(whole(turn, closed)[2]) == 2


def test_reasoning_about_calls(chats):
    turn, call = chats["hermes"].turn(ASK, tools=TOOLS, **OPEN), '<tool_call>{"name": "add"}</tool_call>'
    assert whole(turn, "No <tool_call> yet.</think>Hi") == ("No <tool_call> yet.", "Hi", [])
    assert whole(turn, f"So.{call}{call}</think>") == ("So.", "", [("add", {})] * 2)


def qwen(text):
    return f"<tool_call>\n<function=ship>\n{text}\n</tool_call>"


NOTE, N = "<parameter=note>\nfragile\n", "<parameter=n>\n3\n"
GLM_NOTE, GLM_N = "<arg_key>note</arg_key><arg_value>fragile", "<arg_key>n</arg_key><arg_value>3"
ABOUT_TAGS = "<parameter=other>, </parameter> and </function> are tags"


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        (
            "qwen3-coder",
            f"<function=ship>\n{NOTE}</parameter>\n{N}</parameter>\n</function></tool_call>",
            BOTH,
        ),
        ("qwen3-coder", qwen(f"{NOTE}{N}</parameter>\n</function>"), BOTH),
        ("qwen3-coder", qwen(f"{N}{NOTE}</function>"), BOTH),
        ("qwen3-coder", qwen(f"{N}</parameter>\n{NOTE}</parameter>"), BOTH),
        ("qwen3-coder", f"<tool_call><function=ship>{N}{NOTE}</function>", BOTH),
        (
            "qwen3-coder",
            qwen(f"<parameter=note>\n{ABOUT_TAGS}\n</parameter></function>"),
            {"note": ABOUT_TAGS},
        ),
        ("qwen3-coder", qwen("<parameter=box>{'a': [True, None]}</parameter>"), {"box": {"a": [True, None]}}),
        ("glm", f"<tool_call>ship{GLM_NOTE}\n{GLM_N}</tool_call>", BOTH),
        ("glm", f"<tool_call>\nship {GLM_NOTE}</arg_value>{GLM_N}</arg_value></tool_call>", BOTH),
        ("glm", "<tool_call>ship</tool_call>", {}),
        (
            "minimax-m2",
            '<minimax:tool_call><invoke name="ship"><parameter name="note">fragile\n'
            '<parameter name="n">3</parameter></minimax:tool_call>',
            BOTH,
        ),
        ("hermes", '<tool_call>{"name": "ship", "arguments": {"note": "a\n\tb"}}', {"note": "a\n\tb"}),
        ("hermes", '<tool_call>{"name": "ship", "arguments": null}</tool_call>', {}),
        ("llama3", f'{{"name": "ship", "parameters": {json.dumps(BOTH)}}}', BOTH),
        ("llama3", json.dumps({"type": "function", "name": "ship", "parameters": BOTH}, indent=2), BOTH),
        ("mistral", '[TOOL_CALLS][{"name": "ship", "arguments": {}, "id": "a1b2c3d4e"}]', {}),
        ("deepseek-v3.1", deepseek('[calls begin][call begin]ship[sep]{"n": 3}[calls end]'), {"n": 3}),
        (
            "kimi-k3",
            xtml(
                '(/think)(tools)(call tool="ship" index="1")'
                '(json type="object"){"n": 3}(/json)(/call)(/tools)'
            ),
            {"n": 3},
        ),
        (
            "kimi-k3",
            xtml(
                '(/think)(tools)(call tool="ship" index="1")'
                '(argument key="a&amp;b" type="string")1(/argument)'
                '(argument key="note" type="number")1(/argument)(/call)(/tools)(/message)'
            ),
            {"a&b": "1", "note": 1},
        ),
    ],
)
def test_calls_that_are_not_quite_right(chats, name, text, arguments):
    assert whole(chats[name].turn(ASK, tools=TOOLS), text) == ("", "", [("ship", arguments)])


def test_a_call_that_the_next_one_ends(chats):
    text = f"<tool_call><function=ship>{N}</parameter>\n<tool_call><function=say>{N}{NOTE}</function>"
    calls = whole(chats["qwen3-coder"].turn(ASK, tools=TOOLS), text)[2]
    assert calls == [("ship", {"n": 3}), ("say", {"n": "3", "note": "fragile"})]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3-coder", "Write <function=ship> and then <function=other><parameter=a>."),
        ("glm", "Use <tool_call> tags."),
        ("llama3", '{"name": "Ada", "age": 36} or {"name": "Ada"}'),
    ],
)
def test_words_that_are_no_call(chats, name, text):
    assert whole(chats[name].turn(ASK, tools=TOOLS), text) == ("", text, [])


def damaged(reply, rng):
    parts = re.findall(r"<[^<>]*>|\w+|.", reply, re.DOTALL)
    strays = [*parts, "take note", "\\ud800", "NaN", "\n", " ", "<|channel|>final<|message|>"]
    for _ in range(rng.randrange(5)):
        at = rng.randrange(len(parts))
        parts[at : at + rng.randrange(3)] = rng.choices(strays, k=rng.randrange(3))
    text = "".join(parts)
    return text[: rng.choice([len(text), rng.randrange(len(text))])]


@dialects
def test_any_reply_streams_as_it_is_whole_and_is_taken_back(chats, name):
    chat, rng, outcomes = chats[name], random.Random(name), set()
    turn = chat.turn(ASK, tools=TOOLS)
    for _ in range(200):
        text, parser = damaged(REPLIES[name], rng), turn.parser()
        reply = parser.push(text, last=True)
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([3, 30, 300])))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert summary(parse(turn, *pieces)) == summary(reply), text

        outcomes.add((parser.called, parser.calls_whole))
        if parser.calls_whole:
            assert all(isinstance(json.loads(call.arguments), dict) for call in reply.tool_calls)
        calls = [{"id": call.id, **tool(call.name, arguments=call.arguments)} for call in reply.tool_calls]
        said = {"role": "assistant", "content": reply.content or None, "reasoning": reply.reasoning}
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "b"} for call in calls]
        chat.turn([*ASK, said | {"tool_calls": calls}, *results, *ASK], tools=TOOLS)
    assert outcomes == {(False, False), (True, False), (True, True)}


@dialects
@pytest.mark.parametrize("arguments", ['{"city": "Trom', '["Trom"]', '{"Trom": NaN}', '{"Trom": "\\ud800"}'])
def test_broken_arguments_stay_in_the_history(chats, name, arguments):
    said = {"role": "assistant", "tool_calls": [{"id": "a", **tool("take note", arguments=arguments)}]}
    ids = chats[name].turn([*ASK, said, {"role": "tool", "tool_call_id": "a", "content": "b"}]).prompt_ids
    assert b"Trom" in bytes(token for token in ids if token < 256)


def work(turn, pieces):
    """The lines that the parser runs, and the characters of each new string in its frames and objects."""
    total, seen = 0, {}

    def trace(frame, event, _):
        nonlocal total
        total += 1
        owner = frame.f_locals.get("self")
        for value in (*frame.f_locals.values(), *getattr(owner, "__dict__", {}).values()):
            if isinstance(value, str) and len(value) > 64 and id(value) not in seen:
                seen[id(value)] = value
                total += len(value)
        return trace

    parser, before = turn.parser(), sys.gettrace()
    sys.settrace(trace)
    try:
        for piece in pieces:
            parser.push(piece)
        parser.push("", last=True)
    finally:
        sys.settrace(before)
    return total


@dialects
def test_work_is_linear(chats, name):
    """A long run is put at a few places in a reply: of blanks, of letters, or of calls that never end."""
    turn, text, rng = chats[name].turn(ASK, tools=TOOLS), REPLIES[name], random.Random(name)
    places = [found.end() for found in re.finditer(r"[>\]]", text)]
    opener = turn.dialect.openers[0]
    runs = [(at, unit) for at in (0, *rng.sample(places, 2)) for unit in (" \n" * 8, "a" * 16)]
    for at, unit in (*runs, (text.index("Well"), opener + '{\\"' * (name == "hermes"))):
        small, large = (work(turn, [text[:at], *[unit] * count, text[at:]]) for count in (50, 200))
        assert large < 5.5 * small, (text[:at], unit)
