"""Kimi's tiktoken.model, judged by tiktoken."""

import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_chats import parse, summary, tool, write_k3, xtml
from tiny_tokenizers import KIMI_MERGES, KIMI_SPECIAL, write_kimi_tokenizer

from expertly.errors import Error
from expertly.text import Chat, load_tokenizer
from expertly.text.kimi import SPLIT_PATTERN

quick = settings(derandomize=True, database=None, deadline=None, max_examples=150)
RANKS = {token: i for i, token in enumerate([bytes([byte]) for byte in range(256)] + KIMI_MERGES)}
BASE = len(RANKS)
RESERVED = KIMI_SPECIAL + [f"<|reserved_token_{BASE + i}|>" for i in range(len(KIMI_SPECIAL), 256)]
JUDGE = tiktoken.Encoding(
    "judge",
    pat_str=SPLIT_PATTERN,
    mergeable_ranks=RANKS,
    special_tokens={token: BASE + i for i, token in enumerate(RESERVED)},
)


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    template = "{{ messages[0].content }}<|im_end|>"
    return load_tokenizer(write_kimi_tokenizer(tmp_path_factory.mktemp("kimi"), chat_template=template))


@quick
@given(
    parts=st.lists(st.sampled_from([*"aA1 \n中", "'s", *RESERVED[:5], RESERVED[-1]]) | st.text(max_size=3))
)
def test_encode(kimi, parts):
    text = "".join(parts)
    assert kimi.encode(text) == JUDGE.encode(text, allowed_special="all")


@quick
@given(ids=st.lists(st.integers(0, BASE + 255)))
def test_decode(kimi, ids):
    assert kimi.decode([*ids, BASE + 256, -1, 2**40], skip_special_tokens=False) == JUDGE.decode(ids)


@pytest.mark.parametrize(
    "words", [["a", "A"], ["中", "a"], ["111", "1"], ["a's"], ["a", " ", " a"], ["a", "\n\n", "a"]]
)
def test_no_token_crosses_a_word(kimi, words):
    expected = [i for word in words for i in JUDGE.encode(word)]
    assert kimi.encode("".join(words)) == expected
    assert RANKS[b"aA"] not in expected and RANKS[b"\xada"] not in expected


@pytest.mark.parametrize("letter", ["A", " ", "\n", "中"])
def test_long_runs_are_cut_every_25000_characters(kimi, letter):
    assert kimi.encode(letter * 200_000) == JUDGE.encode(letter * 25_000) * 8


def test_cuts_fall_where_kimi_puts_them(kimi):
    # Each cut separates two letters that would otherwise merge.
    for head in ("a " + "." * 24_999 + "a", "b " * 199_999 + "ba"):
        assert kimi.encode(head + "a") == JUDGE.encode(head) + JUDGE.encode("a") != JUDGE.encode(head + "a")


def test_special_tokens(kimi):
    assert kimi.eos_token_id == BASE + 1
    assert kimi.decode(range(BASE, BASE + 4)) == "<|tool_call_begin|>"
    assert kimi.encode_chat([{"role": "user", "content": "b"}]) == [ord("b"), BASE + 2]
    with pytest.raises(Error, match="surrogate"):
        kimi.encode("\udc00")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lines: [], "no token for byte 0x00"),
        (lambda lines: lines[:100], "no token for byte 0x64"),
        (lambda lines: lines[1:], "not ranked"),
        (lambda lines: [*lines, "enp6 0"], "not ranked"),
        (lambda lines: ["version 1 of a pointer file"], "line 1"),
    ],
)
def test_damaged_ranks(tmp_path, damage, message):
    path = write_kimi_tokenizer(tmp_path) / "tiktoken.model"
    path.write_text("\n".join(damage(path.read_text().splitlines())))
    with pytest.raises(Error, match=rf"tiktoken\.model.*{message}"):
        load_tokenizer(tmp_path)


def test_another_models_ranks_are_refused(tmp_path):
    with pytest.raises(Error, match="OtherTokenizer"):
        load_tokenizer(write_kimi_tokenizer(tmp_path, tokenizer_class="OtherTokenizer"))


def test_k3_conversation(tmp_path):
    tokenizer = write_k3(tmp_path)
    calls = [
        {
            "id": "x",
            **tool("f", arguments='{"a&b": "x\\"y", "n": 1.5, "ok": true, "no": null, "o": {"é": [1]}}'),
        },
        {"id": "y", **tool("g", arguments="{}")},
    ]
    messages = [
        {"role": "system", "content": "Be"},
        {"role": "user", "content": "Ask", "name": "Ada"},
        {"role": "assistant", "content": "So", "reasoning": "Hm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "y", "content": "two"},
        {"role": "tool", "tool_call_id": "x", "content": "one"},
    ]
    chat = Chat(tokenizer)
    turn = chat.turn(messages, tools=[tool("f")], tool_choice="required")
    declared, effort, *conversation, choice, opening = tokenizer.decode(turn.prompt_ids, False).split(
        xtml("(/message)<|end_of_msg|>")
    )
    assert declared.startswith(xtml('(message role="system" type="tool-declare")# Tools\n'))
    assert declared.endswith('\n\n```json\n[{"function":{"name":"f"},"type":"function"}]\n```')
    assert effort.endswith("`thinking_effort=max`.")
    assert conversation == [
        xtml('(message role="system")Be'),
        xtml('(message role="user" name="Ada")Ask'),
        xtml(
            '(message role="assistant")(think)Hm(/think)(response)So(/response)'
            '(tools)(call tool="f" index="1")(argument key="a&amp;b" type="string")x"y(/argument)'
            '(argument key="n" type="number")1.5(/argument)(argument key="ok" type="boolean")true(/argument)'
            '(argument key="no" type="null")null(/argument)'
            '(argument key="o" type="object"){"é": [1]}(/argument)(/call)'
            '(call tool="g" index="2")(/call)(/tools)'
        ),
        xtml('(message role="tool" tool="f" index="1")one'),
        xtml('(message role="tool" tool="g" index="2")two'),
    ]
    assert "`tool_choice=required`" in choice
    assert (opening, turn.expected.reasoning) == (xtml('(message role="assistant")(think)'), "open")
    assert chat.stop_token_ids == {tokenizer.eos_token_id}


@pytest.mark.parametrize(
    "off", [{"thinking": False}, {"enable_thinking": False}, {"reasoning_effort": "none"}]
)
def test_k3_without_reasoning(tmp_path, off):
    tokenizer = write_k3(tmp_path)
    turn = Chat(tokenizer).turn([{"role": "user", "content": "<|sep|>"}], template_variables=off)
    assert tokenizer.decode(turn.prompt_ids, False) == xtml(
        '(message role="user")<|sep|>(/message)<|end_of_msg|>(message role="assistant")(response)'
    )
    assert turn.prompt_ids.count(tokenizer.markers["<|sep|>"]) == 4
    assert summary(parse(turn, xtml("Hi(/response)(/message)"))) == ("", "Hi", [])


def test_k3_encodes_an_attribute_by_itself(tmp_path):
    pieces = ['<|open|>argument key="', "'s", '"<|sep|>']
    tokenizer = write_k3(tmp_path)
    assert tokenizer.encode("".join(pieces)) == [i for piece in pieces for i in tokenizer.encode(piece)]


def test_tools_in_typescript(tmp_path):
    template = "{# <|tool_calls_section_begin|> #}{{ tools_ts_str or tools | tojson }}"
    tokenizer = load_tokenizer(write_kimi_tokenizer(tmp_path, chat_template=template))

    def shown(parameters):
        tools = [tool("f", parameters=parameters, description="One.\n\nTwo.")]
        return tokenizer.decode(
            Chat(tokenizer).turn([{"role": "user", "content": "a"}], tools=tools).prompt_ids
        )

    properties = {
        "z": {"type": "integer", "minimum": 1, "description": "Count"},
        "b": {"type": "array", "items": {"$ref": "#/$defs/B"}},
        "a": {"enum": ["x", None], "default": "x"},
    }
    definitions = {"B": {"type": "object", "additionalProperties": {"type": ["string", "null"]}}}
    assert shown({"properties": properties, "required": ["z"], "$defs": definitions}) == (
        "# Tools\n\n## functions\nnamespace functions {\ninterface B {\n  [k: string]: string | null\n}\n"
        "// One.\n\n// Two.\ntype f = (_: {\n  // Count\n  // minimum: 1\n  z: number,\n"
        '  // Default: "x"\n  a?: "x" | None,\n  b?: Array<B>\n}) => any;\n}\n'
    )
    assert shown({"properties": {"a": {"const": 1}}}).startswith('[{"function": {"description"')
