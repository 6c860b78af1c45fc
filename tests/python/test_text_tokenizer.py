"""tokenizer.json, judged by transformers."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from huggingface_hub import snapshot_download
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_tokenizers import EOS, write_byte_tokenizer, write_sentencepiece_tokenizer
from transformers import AutoTokenizer

from expertly.errors import Error
from expertly.text import load_tokenizer

quick = settings(derandomize=True, database=None, deadline=None, max_examples=150)
FRAGMENTS = [" ", "  ", "\n", "a", "ab", " .", "😀", "中", "\ufffd", "<s>", "<|eos|>", "<|end_of_text|>"]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4), max_size=12).map("".join)


def granite(_):
    files = ["config.json", "tokenizer*.json", "special_tokens_map.json"]
    return Path(snapshot_download("ibm-granite/granite-3.1-1b-a400m-instruct", allow_patterns=files))


WRITERS = {
    "bytes": write_byte_tokenizer,
    "sentencepiece": write_sentencepiece_tokenizer,
    "metaspace": partial(write_sentencepiece_tokenizer, metaspace=True),
    "granite": granite,
}


def both(folder):
    return load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module", params=WRITERS)
def pair(request, tmp_path_factory):
    return both(WRITERS[request.param](tmp_path_factory.mktemp("tokenizer")))


def assert_same(ours, judge, text):
    assert ours.eos_token_id == judge.eos_token_id
    for special in (False, True):
        ids = judge.encode(text, add_special_tokens=special)
        assert ours.encode(text, special) == ids
        for skip in (False, True):
            assert ours.decode(ids, skip) == judge.decode(ids, skip_special_tokens=skip)


@quick
@given(text=texts)
def test_matches_transformers(pair, text):
    assert_same(*pair, text)


def test_every_token_decodes_as_in_transformers(pair):
    ours, judge = pair
    for i in range(len(judge)):
        assert ours.decode([i, i], False) == judge.decode([i, i])


@pytest.mark.parametrize("letter", ["A", " ", "\n", "中"])
def test_long_runs(pair, letter):
    ours, judge = pair
    assert ours.encode(letter * 200_000) == judge.encode(letter * 200_000)


@pytest.mark.parametrize("pair", ["granite"], indirect=True)
def test_a_published_chat_template(pair):
    ours, judge = pair
    messages = [{"role": "user", "content": "Wetter in Köln?"}]
    tools = [{"type": "function", "function": {"name": "weather", "description": "<°C>"}}]
    for options in ({}, {"tools": tools}, {"documents": [{"title": "a", "text": "b"}]}):
        expected = judge.apply_chat_template(messages, add_generation_prompt=True, **options)
        assert ours.encode_chat(messages, **options) == expected["input_ids"]


def test_ids_outside_the_vocabulary_decode_to_nothing(pair):
    ours, judge = pair
    ids = ours.encode("a b")
    assert ours.decode(np.array([len(judge), *ids, -1, 2**40])) == "a b"


@pytest.mark.parametrize(("text", "message"), [("a\ud83d", r"U\+D83D, at character 1"), (b"a", "not bytes")])
def test_bad_text(pair, text, message):
    with pytest.raises(Error, match=message):
        pair[0].encode(text)


@pytest.mark.parametrize("write", [write_byte_tokenizer, write_sentencepiece_tokenizer])
@pytest.mark.parametrize(
    "config",
    [
        {"add_bos_token": True, "add_eos_token": True},
        {"add_bos_token": False},
        {"eos_token": None},
        {"eos_token": "<x>"},
        {"pad_token": "<y>", "eos_token": "<x>"},
        {"image_token": "<y>", "pad_token": "<x>", "mask_token": "<z>"},
        {"eos_token": {"__type": "AddedToken", "content": "<x>", "lstrip": True, "normalized": False}},
        {"additional_special_tokens": ["<y>", "<x>"]},
        {"extra_special_tokens": {"image_token": "<x>"}},
        {"added_tokens_decoder": {"301": {"content": "<x>"}, "300": {"content": "<y>", "special": True}}},
        {"added_tokens_decoder": {"300": {"content": "<x>"}}, "eos_token": "<x>"},
        {"added_tokens_decoder": {"257": {"content": "<|eos|>", "special": True, "rstrip": True}}},
        {"split_special_tokens": True},
        {"clean_up_tokenization_spaces": True},
    ],
    ids=json.dumps,
)
def test_config_is_read_as_in_transformers(tmp_path, write, config):
    assert_same(*both(write(tmp_path, **config)), "a <x> b<y><z> <|eos|> a . </s>")


def test_empty_extra_tokens_do_not_hide_additional_ones(tmp_path):
    # transformers 5.17 drops them and 5.24 does not, so the judge reads the config without the empty key.
    _, judge = both(write_byte_tokenizer(tmp_path, additional_special_tokens=["<y>"]))
    ours, _ = both(write_byte_tokenizer(tmp_path, additional_special_tokens=["<y>"], extra_special_tokens={}))
    assert_same(ours, judge, "a<y>b")


@pytest.mark.parametrize("config", [{}, {"added_tokens_decoder": {}}])
def test_special_tokens_map(tmp_path, config):
    write_byte_tokenizer(tmp_path, **config)
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "<|end|>"}}')
    assert_same(*both(tmp_path), "a<|end|>")


def test_a_tokenizer_with_no_decoder_and_no_config(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"one": 0, "two": 1}, "absent"))
    words.save(str(tmp_path / "tokenizer.json"))
    ours = load_tokenizer(tmp_path)
    assert ours.decode([0, 1]) == words.decode([0, 1]) == "one two"
    assert ours.eos_token_id is None
    with pytest.raises(Error, match="cannot encode"):
        ours.encode("three")


def test_stored_truncation_and_padding_are_off(tmp_path):
    path = str(write_byte_tokenizer(tmp_path) / "tokenizer.json")
    stored = tokenizers.Tokenizer.from_file(path)
    stored.enable_truncation(2)
    stored.enable_padding(length=8)
    stored.save(path)
    assert load_tokenizer(tmp_path).encode("abcd") == list(b"abcd")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_files_saved_on_windows(tmp_path, encoding):
    (write_byte_tokenizer(tmp_path) / "chat_template.jinja").write_text("a\nb\n")
    for path in tmp_path.iterdir():
        path.write_bytes(("\ufeff" + path.read_text("utf-8").replace("\n", "\r\n")).encode(encoding))
    ours = load_tokenizer(tmp_path)
    assert ours.encode("é") == list("é".encode())
    assert ours.encode_chat([{"role": "user"}]) == list(b"a\nb")
    assert ours.eos_token_id == EOS


def test_no_tokenizer(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert load_tokenizer(tmp_path) is None


@pytest.mark.parametrize("name", ["tokenizer.model", "vocab.json", "tokenizer_config.json"])
def test_unsupported_kinds(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(Error, match=name):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.json"]
)
@pytest.mark.parametrize("content", [b"", b'{"a": ', b"[]", b"\x80\x81", None])
def test_damaged_files_are_named(tmp_path, name, content):
    path = write_byte_tokenizer(tmp_path, chat_template=None) / name
    path.unlink(missing_ok=True)
    if content is None:
        path.symlink_to(tmp_path / "deleted")
    else:
        path.write_bytes(content)
    with pytest.raises(Error, match=f"cannot read .*{name}"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        {"added_tokens_decoder": [1]},
        {"added_tokens_decoder": {"1": 2}},
        {"eos_token": {}},
        {"chat_template": 7},
        {"chat_template": [{"name": "default"}]},
    ],
)
def test_malformed_config(tmp_path, config):
    with pytest.raises(Error, match=r"tokenizer_config\.json"):
        load_tokenizer(write_byte_tokenizer(tmp_path, **config))


def test_only_the_libraries_in_use_are_imported(tmp_path):
    script = (
        "import sys; from expertly import hub, text;"
        "text.load_tokenizer(hub.resolve(sys.argv[1])).encode('a');"
        "print(*{'torch', 'transformers', 'jinja2', 'tiktoken', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, write_byte_tokenizer(tmp_path)]) == b"\n"
