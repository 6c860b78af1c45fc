"""Kimi's tiktoken.model, judged by tiktoken."""

import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_tokenizers import KIMI_MERGES, KIMI_SPECIAL, write_kimi_tokenizer

from expertly.errors import Error
from expertly.text import load_tokenizer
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
