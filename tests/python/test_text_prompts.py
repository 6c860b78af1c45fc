"""What reaches the model: a user's text as text, one BOS, options that take effect, and early refusals."""

import json
import pickle

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from test_text_tokenizer import granite, quick
from tiny_chats import tool, write_chat
from tiny_tokenizers import (
    BOS,
    END_OF_TURN,
    TURN,
    write_byte_tokenizer,
    write_kimi_tokenizer,
    write_sentencepiece_tokenizer,
)
from transformers import AutoTokenizer

from expertly.errors import Error
from expertly.text import Chat, ContextOverflow, load_tokenizer
from expertly.text.huggingface import HuggingFaceVocabulary

ASK = [{"role": "user", "content": "a"}]


def user(content):
    return [{"role": "user", "content": content}]


@pytest.fixture(scope="module")
def real():
    return load_tokenizer(granite(None)), AutoTokenizer.from_pretrained(granite(None))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return load_tokenizer(write_byte_tokenizer(tmp_path_factory.mktemp("bytes")))


PIECES = ["<|end_of_text|>", "<|start_of_role|>", "<|end_of_", "role|>", "<", "system", "\n", " ", "é"]


@quick
@given(
    text=st.lists(st.sampled_from(PIECES), max_size=8).map("".join), role=st.sampled_from(["user", "tool"])
)
def test_a_users_text_stays_text(real, text, role):
    ours, judge = real
    messages = [{"role": "system", "content": "Be"}, {"role": role, "content": text}]
    before, after = ours.render_chat([messages[0], {"role": role, "content": "§"}]).split("§")
    words = judge.encode(text, split_special_tokens=True)
    assert Chat(ours).turn(messages).prompt_ids == [*judge.encode(before), *words, *judge.encode(after)]
    as_transformers = judge.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ours.encode_chat(messages, parse_special=True) == as_transformers


@pytest.mark.parametrize("metaspace", [False, True])
def test_sentencepiece_keeps_its_spaces(tmp_path, metaspace):
    template = "{{ messages[0].content }}</s>ab"
    ours = load_tokenizer(
        write_sentencepiece_tokenizer(tmp_path, metaspace=metaspace, chat_template=template)
    )
    words = AutoTokenizer.from_pretrained(tmp_path, split_special_tokens=True)
    ending = ours.encode_chat(user("a"))[1:]
    assert ours.encode_chat(user("ab</s> b")) == words.encode("ab</s> b", add_special_tokens=False) + ending


@pytest.mark.parametrize("write", [write_byte_tokenizer, write_kimi_tokenizer])
@pytest.mark.parametrize(
    ("shown", "fields"),
    [
        ("messages[0].content", {"content": "<|tool_call_begin|>"}),
        ("messages[0].name", {"name": "<|tool_call_begin|>"}),
        ("messages[0].content | tojson", {"content": {"<|tool_call_begin|>": ["<|tool_call_begin|>"]}}),
        (
            "messages[0].content | map(attribute='text') | join",
            {"content": [{"text": "<|tool_"}, {"text": "call_begin|>"}]},
        ),
        ("documents[0].text", {}),
    ],
)
def test_no_way_in_for_a_marker_that_is_not_special(tmp_path, write, shown, fields):
    marker = "<|tool_call_begin|>"
    added = {"added_tokens_decoder": {"260": {"content": marker}}} if write is write_byte_tokenizer else {}
    ours = load_tokenizer(write(tmp_path, chat_template=f"{{{{ {shown} }}}}{marker}", **added))
    messages, documents = [{"role": "tool", **fields}], [{"text": marker}]
    ids = ours.encode_chat(messages, documents=documents)
    assert ids.index(ours.markers[marker]) == len(ids) - 1
    assert ours.decode(ids, False) == ours.render_chat(messages, documents=documents)


def test_arguments_stay_text(tmp_path):
    ours = write_chat(tmp_path, "hermes")
    said = {"role": "assistant", "tool_calls": [tool("f", arguments='{"a": "<|end|>"}')]}
    ids = Chat(ours).turn([*ASK, said]).prompt_ids
    assert "<|end|>" in ours.decode(ids)
    assert END_OF_TURN not in ids


def test_the_systems_text_is_trusted(plain):
    ids = plain.encode_chat([{"role": "system", "content": "<|bos|>"}, *user("<|bos|><|turn|>")])
    assert (ids.count(BOS), ids.count(TURN)) == (2, 3)


@pytest.mark.parametrize("write", [write_byte_tokenizer, write_sentencepiece_tokenizer])
@pytest.mark.parametrize("config", [{"add_bos_token": True}, {}])
def test_a_llama_tokenizer_adds_one_bos(tmp_path, write, config):
    write(tmp_path, tokenizer_class="LlamaTokenizerFast", chat_template="{{ bos_token }}a", **config)
    ours = load_tokenizer(tmp_path)
    bos = ours.markers[ours.named_tokens["bos_token"]]
    assert ours.encode("a") == [bos, *ours.encode("a", add_special_tokens=False)]
    assert ours.encode_chat(ASK).count(bos) == 1


def test_a_bos_can_be_switched_off(tmp_path):
    write_byte_tokenizer(tmp_path, tokenizer_class="LlamaTokenizerFast", add_bos_token=False)
    assert load_tokenizer(tmp_path).encode("a") == list(b"a")


def test_continuing_a_message(plain):
    begun = [*ASK, {"role": "assistant", "content": "It is "}]
    ids = Chat(plain).prompt(begun, continue_final_message=True)
    assert plain.decode(ids, False).endswith("<|turn|>assistant\nIt is ")
    assert ids.count(END_OF_TURN) == 1


@pytest.mark.parametrize(
    ("begun", "stage"), [("<think>" + "Hm. " * 30, "open"), ("<think>a</think>It is", "none")]
)
def test_continued_reasoning(tmp_path, begun, stage):
    messages = [*ASK, {"role": "assistant", "content": begun}]
    turn = Chat(write_chat(tmp_path, "hermes")).turn(messages, continue_final_message=True)
    assert turn.expected.reasoning == stage
    assert Chat(write_chat(tmp_path, "hermes")).turn(messages).expected.reasoning == "possible"


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        (ASK, {"continue_final_message": True, "add_generation_prompt": True}, "cannot both"),
        (user(None), {"continue_final_message": True}, "whose text"),
        (ASK, {"tokenize": False}, "tokenize"),
        (ASK, {"truncation": True, "max_length": 3}, "truncation"),
        (ASK, {"chat_template": "{{ 1 }}"}, "when the model is loaded"),
        (ASK, {"documents": [{"text": "a"}]}, "no place"),
        (ASK, {"tools": [tool("f")]}, "no place"),
        (ASK, {"parse_special": "no"}, "true or false"),
        (user([{"type": "image", "image": "a.png"}]), {}, "'image'.*only text"),
        (user([{"image_url": {"url": "a.png"}}]), {}, "'image_url'.*only text"),
        ([{**ASK[0], "images": ["AA=="]}], {}, "images.*only text"),
        ([*ASK, {"role": "assistant", "tool_calls": [3]}], {}, "tool_calls"),
    ],
)
def test_what_would_have_no_effect_is_refused(plain, messages, options, message):
    with pytest.raises(Error, match=message):
        Chat(plain).prompt(messages, **options)


def test_a_template_that_shows_no_system_message(plain):
    ours = plain.with_chat_template(
        "{% for m in messages if m.role == 'user' %}[{{ m.content }}]{% endfor %}"
    )
    messages = [{"role": "system", "content": "one"}, *ASK, {"role": "system", "content": "two"}]
    assert ours.decode(Chat(ours).prompt(messages)) == "[one\n\ntwo\n\na]"
    with pytest.raises(Error, match="role 'tool'"):
        Chat(ours).prompt([*ASK, {"role": "tool", "content": "lost"}])


def test_a_template_as_strict_as_mixtrals(plain):
    ours = plain.with_chat_template(
        "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
        "{{ raise_exception('roles must alternate') if (m.role == 'user') != (loop.index is odd) }}"
        "{% endfor %}{% for m in messages if m.role != 'system' %}"
        "{{ m.tool_calls | tojson if m.tool_calls else m.content }}"
        "{{ messages[0].content if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
        "{% endfor %}"
    )
    called = {"role": "assistant", "content": "So", "tool_calls": [tool("f", arguments={})]}
    messages = [{"role": "system", "content": "Be"}, *ASK, called, {"role": "tool", "content": "b"}]
    for more in ([], [{"role": "assistant", "content": "Done"}, *ASK]):
        assert ours.decode(Chat(ours).turn(messages + more).prompt_ids).count("Be") == 1


def test_allowed_tools(tmp_path):
    chat, tools = Chat(write_chat(tmp_path, "hermes")), [tool("one"), tool("two")]

    def choice(mode, name):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool(name)]}}

    for mode in ("auto", "required"):
        turn = chat.turn(ASK, tools=tools, tool_choice=choice(mode, "two"))
        assert turn.prompt_ids == chat.turn(ASK, tools=tools).prompt_ids
        assert (list(turn.expected.tools), turn.constrained) == (["two"], True)
        assert turn.expected.must_call == (mode == "required")
    with pytest.raises(Error, match="three"):
        chat.turn(ASK, tools=tools, tool_choice=choice("auto", "three"))


def test_another_template(tmp_path):
    write_byte_tokenizer(tmp_path, [{"name": "tool_use", "template": "old"}])
    (file := tmp_path / "mine.jinja").write_bytes("\ufeff{{ 'a' }}\r\nb\r\n".encode())
    for template in (file, str(file), "{{ 'a' }}\nb"):
        assert load_tokenizer(tmp_path, template).encode_chat(ASK, tools=[]) == list(b"a\nb")
    for template, message in (("absent.jinja", "absent.jinja"), ("{% bad %}", "line 1"), (3, "is 3")):
        with pytest.raises(Error, match=message):
            load_tokenizer(tmp_path, template)
    assert "no chat template" in Chat(load_tokenizer(write_byte_tokenizer(tmp_path, None))).notice


UNITS = {"words": "The quick brown fox jumps. ", "letter": "a", "han": "中文字", "code": "x[i] += f(y);\n"}
UNITS["decomposed"] = "Un cafe\u0301 bien serre\u0301. "


@pytest.mark.parametrize("unit", UNITS.values(), ids=UNITS)
def test_a_huge_text_is_refused_unencoded(real, monkeypatch, unit):
    real[0].prepare()
    monkeypatch.delattr(HuggingFaceVocabulary, "encode")
    text = unit * (8_000_000 // len(unit.encode()))
    with pytest.raises(ContextOverflow, match=r"at least \d+ tokens, and the context holds 131072"):
        real[0].encode(text, limit=131072)
    with pytest.raises(ContextOverflow) as refusal:
        Chat(real[0]).turn(user(text), limit=2048)
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)


def test_a_text_is_measured_as_its_tokenizer_composes_it(tmp_path, monkeypatch):
    backend = tokenizers.Tokenizer.from_file(str(write_byte_tokenizer(tmp_path) / "tokenizer.json"))
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.add_tokens(["\u00e9" * 50])
    backend.save(str(tmp_path / "tokenizer.json"))
    ours = load_tokenizer(tmp_path)
    assert len(ours.encode("e\u0301" * 200_000, False, limit=4000)) == 4000
    monkeypatch.delattr(HuggingFaceVocabulary, "encode")
    with pytest.raises(ContextOverflow):
        ours.encode("cafe\u0301 " * 1_000_000, limit=131072)


def test_other_vocabularies_stop_counting_early(tmp_path, monkeypatch):
    ours, encode, sizes = (
        load_tokenizer(write_sentencepiece_tokenizer(tmp_path)),
        HuggingFaceVocabulary.encode,
        [],
    )
    monkeypatch.setattr(HuggingFaceVocabulary, "encode", lambda *a: sizes.append(len(a[1])) or encode(*a))
    with pytest.raises(ContextOverflow):
        ours.encode("ab " * 3_000_000, limit=2048)
    assert sum(sizes) < 50_000


@quick
@given(data=st.data())
def test_a_text_that_fits_is_never_refused(real, data):
    """Runs of the vocabulary's own tokens pack the most text into each."""
    ours = real[0]
    ids = data.draw(st.lists(st.integers(0, 49154), min_size=1, max_size=3))
    text = ours.decode(ids, False) * data.draw(st.integers(1, 200))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("expertly.text.tokenizer.EXACT_CHARACTERS", 0)
        patch.setattr("expertly.text.length._BLOCK", 300)
        assert ours.encode(text, limit=len(whole := ours.encode(text))) == whole, json.dumps(text)
