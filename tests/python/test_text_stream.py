"""Streaming, judged by decoding everything at once."""

from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_tokenizers import (
    END_OF_TURN,
    TURN,
    write_byte_tokenizer,
    write_kimi_tokenizer,
    write_sentencepiece_tokenizer,
)
from transformers import AutoTokenizer

from expertly.errors import Error
from expertly.text import TextStream, load_tokenizer

quick = settings(derandomize=True, database=None, deadline=None, max_examples=200)
MERGES = [(b"\xf0", b"\x9f"), (b"\x98", b"\x80"), (b"a", b"E"), (b"N", b"D"), (b"E", b"ND"), (b"?", b"END")]
ID = {bytes([byte]): byte for byte in range(256)} | {a + b: 260 + i for i, (a, b) in enumerate(MERGES)}
# Weighted towards the merged, special and unknown ids that follow the bytes.
token_ids = st.lists(st.integers(0, 255) | st.integers(256, 272), max_size=20)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("stream")
    write_byte_tokenizer(root / "bytes", merges=MERGES)
    write_sentencepiece_tokenizer(root / "sentencepiece")
    write_sentencepiece_tokenizer(root / "metaspace", metaspace=True)
    write_kimi_tokenizer(root / "kimi")
    return root


@pytest.fixture(scope="module")
def loaded(folders):
    return {folder.name: load_tokenizer(folder) for folder in folders.iterdir()}


@pytest.fixture(scope="module")
def judge(folders):
    return AutoTokenizer.from_pretrained(folders / "bytes")


def run(stream, ids):
    chunks = [*map(stream.push, ids), stream.flush()]
    assert "".join(chunks) == stream.text
    assert stream.flush() == ""
    return chunks


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece", "metaspace", "kimi"])
@quick
@given(prompt=st.sampled_from(["", " ", "a", "b 😀"]), ids=token_ids)
def test_streamed_equals_unstreamed(loaded, kind, prompt, ids):
    tokenizer = loaded[kind]
    prompt_ids = tokenizer.encode(prompt)
    streamed = "".join(run(TextStream(tokenizer, prompt_ids, []), ids))
    assert tokenizer.decode(prompt_ids) + streamed == tokenizer.decode(prompt_ids + ids)


@quick
@given(ids=token_ids)
def test_invalid_utf8_is_replaced_as_in_transformers(loaded, judge, ids):
    assert "".join(run(TextStream(loaded["bytes"], [], []), ids)) == judge.decode(
        ids, skip_special_tokens=True
    )


@pytest.mark.parametrize(
    ("pieces", "stop", "chunks", "stopped"),
    [
        ([b"\xf0\x9f", b"\x98\x80", b"\x80", b"A"], [], ["", "😀", "\ufffd", "A", ""], False),
        ([b"a", b"\xf0\x9f"], [], ["a", "", "\ufffd"], False),
        ([b"aE", b"ND", b"a"], ["END"], ["a", "", "", ""], True),
        ([b"?END"], ["END"], ["?", ""], True),
        ([b"aE"], ["END"], ["a", "E"], False),
        ([b"E", b"aE", b"a"], "END", ["", "Ea", "Ea", ""], False),
        ([b"a", b"\xf0\x9f", b"\x98\x80"], ["😀"], ["a", "", "", ""], True),
    ],
)
def test_chunks(loaded, pieces, stop, chunks, stopped):
    stream = TextStream(loaded["bytes"], list(b"EN"), stop)
    assert run(stream, [ID[piece] for piece in pieces]) == chunks
    assert stream.stopped == stopped


def test_special_tokens_can_be_kept(loaded):
    tokenizer, ids = loaded["bytes"], [TURN, ord("a"), END_OF_TURN]
    assert run(TextStream(tokenizer, [], keep={TURN}), ids) == ["<|turn|>", "a", "", ""]
    assert run(TextStream(tokenizer, [], skip_special_tokens=False), ids) == ["<|turn|>", "a", "<|end|>", ""]
    assert run(TextStream(tokenizer, []), ids) == ["", "a", "", ""]


def test_token_bytes_hold_parts_of_characters(loaded):
    spell = partial(loaded["bytes"].token_bytes, skip_special_tokens=False)
    assert {spell(token_id): token_id for token_id in ID.values()} == ID
    assert spell(TURN) == b"<|turn|>"


def test_a_long_prompt_is_not_read(loaded):
    prompt = iter(b"a" * 1000)
    TextStream(loaded["bytes"], prompt)
    assert len(list(prompt)) == 999


def test_a_stray_byte_spares_its_neighbours(loaded):
    # Here `tokenizers` would replace the whole run of byte tokens, taking back text already sent.
    assert loaded["sentencepiece"].decode(3 + byte for byte in b"\xf0\x9f\x98\x80\x80A") == "😀\ufffdA"


@pytest.mark.parametrize("kind", ["sentencepiece", "metaspace"])
def test_a_continuation_keeps_its_space(loaded, kind):
    tokenizer = loaded[kind]
    word = tokenizer.encode("b", add_special_tokens=False)
    assert run(TextStream(tokenizer, tokenizer.encode("a") + [2] * 20, []), word) == [" b", ""]
    assert run(TextStream(tokenizer, tokenizer.encode(""), []), word) == ["b", ""]


@quick
@given(
    pieces=st.lists(st.sampled_from([b"a", b"E", b"N", b"D", b"aE", b"ND", b"END", b"?END"])),
    stop=st.lists(st.text("aEND?", min_size=1, max_size=4), max_size=3),
)
def test_stops_do_not_depend_on_token_edges(loaded, pieces, stop):
    expected, stopped = "", False
    for letter in b"".join(pieces).decode():
        expected += letter
        if lengths := [len(string) for string in stop if expected.endswith(string)]:
            expected, stopped = expected[: -max(lengths)], True
            break
    stream = TextStream(loaded["bytes"], [], stop)
    run(stream, [ID[piece] for piece in pieces])
    assert (stream.text, stream.stopped) == (expected, stopped)


@pytest.mark.parametrize("stop", [[""], [7]])
def test_bad_stop_strings(loaded, stop):
    with pytest.raises(Error, match="non-empty strings"):
        TextStream(loaded["bytes"], [], stop)
