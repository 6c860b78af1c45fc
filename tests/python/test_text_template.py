"""Chat templates, judged by transformers."""

import copy
import json

import pytest
from tiny_tokenizers import CHAT_TEMPLATE, write_byte_tokenizer, write_sentencepiece_tokenizer
from transformers import AutoTokenizer

from expertly.errors import Error
from expertly.text import load_tokenizer

MESSAGES = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<é & '😀'>"}}]
NAMED = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]


def chat(folder, **options):
    """Our text, once its ids are known to be those of transformers."""
    ours = load_tokenizer(folder)
    ids = ours.encode_chat(MESSAGES, **options)
    options.setdefault("add_generation_prompt", True)
    assert ids == AutoTokenizer.from_pretrained(folder).apply_chat_template(MESSAGES, **options)["input_ids"]
    return ours.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize(
    "template",
    [
        CHAT_TEMPLATE,
        "{% for m in messages %}\n  {% if loop.first %}{% continue %}{% endif %}\nx{% break %}{% endfor %}\n",
        "{{ tools | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}",
        "{{ tools | tojson(ensure_ascii=true, separators=(',', ':')) }}{{ tools | tojson(true, 1) }}",
        "{% set x = 1 %}{% generation %}\n{% set x = 2 %}{{ x }}{% endgeneration %}\n{{ x }}",
        "{{ bos_token }}{{ eos_token }}{{ pad_token is defined }}{{ documents is none }}{{ tools is none }}",
        "{{ strftime_now('%Y') | length }}{{ thinking }}",
    ],
)
@pytest.mark.parametrize(
    "options", [{}, {"tools": TOOLS, "add_generation_prompt": False, "thinking": True, "bos_token": "B"}]
)
def test_matches_transformers(tmp_path, template, options):
    chat(write_byte_tokenizer(tmp_path, template), **options)


def test_stepped_slices(tmp_path):
    assert (
        chat(write_byte_tokenizer(tmp_path, "{% for m in messages[::-1] %}{{ m.content }}{% endfor %}"))
        == "ba"
    )


def test_bos_is_not_doubled(tmp_path):
    assert chat(write_sentencepiece_tokenizer(tmp_path, chat_template="{{ bos_token }}a")).count("<s>") == 1


def test_named_templates(tmp_path):
    write_byte_tokenizer(tmp_path, NAMED)
    assert (chat(tmp_path), chat(tmp_path, tools=TOOLS)) == ("plain", "tools")


def test_which_file_wins(tmp_path):
    write_byte_tokenizer(tmp_path, None)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "json"}))
    assert load_tokenizer(tmp_path).encode_chat(MESSAGES) == list(b"json")
    assert chat(write_byte_tokenizer(tmp_path, "config")) == "config"
    (tmp_path / "chat_template.jinja").write_text("jinja")
    assert chat(tmp_path, tools=TOOLS) == "jinja"
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("tools")
    assert (chat(tmp_path), chat(tmp_path, tools=TOOLS)) == ("jinja", "tools")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        (NAMED[1:], "no default chat template.*tool_use"),
        ("\n{% unknown %}", "line 2.*unknown"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages[0].content + 1 }}", "failed"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ messages[0].update(role='x') }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ cycler.__init__.__globals__ }}", "unsafe"),
        ("{{ '{0.__class__.__name__}'.format(messages) }}", "unsafe"),
        ("{{ ('{0.__class__.__name__}' | attr('format'))(messages) }}", "unsafe"),
        ("{{ (messages | map('upper')).gi_frame.f_globals }}", "unsafe"),
        ("{{ messages | tojson(default=strftime_now) }}", "default"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{{ range(10 ** 9) | list }}", "too big"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_a_bad_template_fails_chat_only(tmp_path, template, message):
    ours, messages = load_tokenizer(write_byte_tokenizer(tmp_path, template)), copy.deepcopy(MESSAGES)
    with pytest.raises(Error, match=message):
        ours.encode_chat(messages)
    assert messages == MESSAGES
    assert ours.encode("a") == list(b"a")


@pytest.mark.parametrize(
    "template",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ n and f(n - 1) ~ f(n - 1) }}{% endmacro %}{{ f(50) }}",
    ],
)
def test_a_template_that_runs_too_long(tmp_path, template, monkeypatch):
    monkeypatch.setattr("expertly.text.template.MAX_SECONDS", 0.01)
    with pytest.raises(Error, match="ran for more than"):
        load_tokenizer(write_byte_tokenizer(tmp_path, template)).encode_chat(MESSAGES)


@pytest.mark.parametrize(
    ("messages", "tools", "message"),
    [
        ([], None, "at least one"),
        ("hello", None, "'hello'"),
        ([*MESSAGES, {"content": "c"}], None, r"messages\[2\]"),
        ([{"role": "user", "content": "\ud800"}], None, "surrogate"),
        (MESSAGES, ["f"], "tools"),
    ],
)
def test_bad_conversations(tmp_path, messages, tools, message):
    with pytest.raises(Error, match=message):
        load_tokenizer(write_byte_tokenizer(tmp_path)).encode_chat(messages, tools=tools)
