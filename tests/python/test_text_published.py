"""Published chat templates, from TRL's package: what each one writes for a turn is what a model says."""

import json
import re
from importlib.metadata import distribution

import pytest
from grammar_walks import fits
from tiny_chats import parse, tool
from tiny_tokenizers import EOS, write_byte_tokenizer
from transformers import AutoTokenizer

from expertly.errors import Error
from expertly.text import Chat, JsonGrammar, load_tokenizer

DIALECTS = {
    "qwen2_5": "hermes",
    "qwen3": "hermes",
    "qwen3_instruct_2507": "hermes",  # as Qwen3-Next's
    "qwen3_thinking_2507": "hermes",
    "qwen3_coder": "qwen3-coder",
    "qwen3_coder_next": "qwen3-coder",
    "qwen3_5_think": "qwen3-coder",
    "qwen3_5_nothink": "qwen3-coder",
    "qwen3_6": "qwen3-coder",
    "qwen3_8": "qwen3-coder",  # as Qwen3.8-Flash-Next's
    "nemotron_3_nano": "qwen3-coder",
    "nemotron_3_super": "qwen3-coder",
    "glm4moe": "glm",
    "glm4_7": "glm",
    "glm5": "glm",
    "glm5_2": "glm",
    "glm5_3": "glm",
    "glm5_3_flash": "glm",
    "laguna": "glm",
    "laguna_v4": "glm",
    "llama3_1": "llama3",
    "llama3_2": "llama3",
    "gptoss": "harmony",
    "gemma4_v5": "gemma-4",
}
TURN_ENDS = r"<\|(im_end|eot_id|call)\|>\n?$|</assistant>\n$|<\|tool_response>$"
PARAMETERS = {
    "type": "object",
    "properties": {
        "note": {"type": "string"},
        "code": {"type": "string"},
        "n": {"type": "integer", "enum": [3, 4]},
        "sizes": {"type": "array", "items": {"type": "number"}},
        "fast": {"type": "boolean"},
    },
    "required": ["note"],
}
ARGUMENTS = {"note": 'a "b"\n  <c> é', "code": "12", "n": 3, "sizes": [1, 2.5], "fast": True}
TOOLS = [tool("ship", description="Ships.", parameters=PARAMETERS)]
ASK = [{"role": "user", "content": "Go"}]
templates = pytest.mark.parametrize("name", DIALECTS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_byte_tokenizer(tmp_path_factory.mktemp("published"))


def path(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")


@templates
def test_a_call_as_the_template_writes_it(folder, name):
    tokenizer = load_tokenizer(folder, path(name))
    chat = Chat(tokenizer)
    assert (chat.dialect.name, chat.notice) == (DIALECTS[name], None)
    turn = chat.turn(ASK, tools=TOOLS)
    thought = "Hm." if turn.expected.reasoning != "none" and name != "gptoss" else ""
    said = {"role": "assistant", "content": "", "tool_calls": [tool("ship", arguments=ARGUMENTS)]}
    said |= {"reasoning_content": thought} if thought else {}
    whole = tokenizer.render_chat([*ASK, said], tools=TOOLS, add_generation_prompt=False)
    prompt = tokenizer.decode(turn.prompt_ids, skip_special_tokens=False)
    assert whole.startswith(prompt)
    text = re.sub(TURN_ENDS, "", whole[len(prompt) :])

    reply = parse(turn, *text)
    assert (reply.reasoning, reply.content) == (thought, "")
    assert [(call.name, json.loads(call.arguments)) for call in reply.tool_calls] == [("ship", ARGUMENTS)]
    if name != "gptoss":  # Its template and its models put the recipient in different places.
        matcher = chat.turn(ASK, tools=TOOLS, tool_choice="required").matcher(
            JsonGrammar(tokenizer, 260, [EOS])
        )
        assert fits(matcher, [*text.replace("True", "true").rstrip().encode(), EOS])


@pytest.mark.parametrize("name", [*DIALECTS, "deepseekv3", "deepseekv3_v5"])
def test_nothing_is_lost(folder, name):
    calls = [{"id": f"c{i}", **tool("ship", arguments=f'{{"note": "said{i}"}}')} for i in (1, 2)]
    messages = [
        {"role": "system", "content": "said3"},
        {"role": "developer", "content": [{"type": "text", "text": "said4"}]},
        {"role": "user", "content": "said5"},
        {"role": "assistant", "content": "said6"},
        {"role": "system", "content": "said7"},
        {"role": "user", "content": "said8"},
        {"role": "assistant", "content": "said9", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c1", "content": "said10"},
        {"role": "tool", "tool_call_id": "c2", "content": "said11"},
    ]
    tokenizer = load_tokenizer(folder, path(name))
    chat = Chat(tokenizer)
    served = chat.turn(messages, tools=TOOLS).prompt_ids
    for call in calls:
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    for ids in (served, chat.prompt(messages, tools=TOOLS)):
        text = tokenizer.decode(ids)
        assert sorted(map(int, re.findall(r"said(\d+)", text))) == list(range(1, 12))
        assert "Ships." in text


@pytest.mark.parametrize("name", [name for name in DIALECTS if name != "gptoss"])
def test_what_a_template_can_show_is_left_alone(folder, name):
    ours, judge = Chat(load_tokenizer(folder, path(name))), AutoTokenizer.from_pretrained(folder)
    judge.chat_template = path(name).read_text()
    said = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "a", **tool("ship", arguments=ARGUMENTS)}],
    }
    messages = [{"role": "system", "content": "Be"}, *ASK, said, {"role": "tool", "content": "Done"}]
    expected = judge.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True)["input_ids"]
    assert ours.turn(messages, tools=TOOLS).prompt_ids == ours.prompt(messages, tools=TOOLS) == expected

    begun = [*ASK, {"role": "assistant", "content": "It is "}]
    expected = judge.apply_chat_template(begun, continue_final_message=True)["input_ids"]
    turn = ours.turn(begun, continue_final_message=True)
    assert turn.prompt_ids == ours.prompt(begun, continue_final_message=True) == expected
    assert parse(turn, " four.").content == " four."


def test_harmony_continues_its_answer(folder):
    markers = ["<|channel|>", "<|message|>"]
    tokenizer = load_tokenizer(
        write_byte_tokenizer(folder / "own", additional_special_tokens=markers), path("gptoss")
    )
    turn = Chat(tokenizer).turn(
        [*ASK, {"role": "assistant", "content": "It is"}], continue_final_message=True
    )
    assert tokenizer.decode(turn.prompt_ids, False).endswith("<|channel|>final<|message|>It is")
    assert turn.parser().push("<b> four").content == "<b> four"


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        ({"enum": [1, 2], "default": 1}, "// default: 1"),
        ({"type": "string", "enum": ["a", None], "default": None}, "// default: null"),
        ({"oneOf": [{"type": "integer"}, {"type": "boolean"}], "default": False}, "// default: false"),
        ({"type": "string", "description": ["odd"]}, '// ["odd"]'),
    ],
)
def test_harmony_takes_any_schema(folder, schema, shown):
    tokenizer = load_tokenizer(folder, path("gptoss"))
    tools = [tool("f", parameters={"properties": {"x": schema}})]
    for ids in (Chat(tokenizer).turn(ASK, tools=tools).prompt_ids, Chat(tokenizer).prompt(ASK, tools=tools)):
        assert shown in tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("name", "lack"),
    [("olmo3_instruct", "unknown form"), ("mistral_large_4", "unknown form"), ("llama3", "no form")],
)
def test_an_unknown_form_of_call_is_announced(folder, name, lack):
    chat = Chat(load_tokenizer(folder, path(name)))
    assert lack in chat.notice
    with pytest.raises(Error, match="no known form"):
        chat.turn(ASK, tools=TOOLS)
    assert chat.turn(ASK, tools=TOOLS, tool_choice="none").prompt_ids
