"""For each dialect, a byte tokenizer with its markers, and a small template that gives it away."""

import json
import re
from typing import NamedTuple

from tiny_tokenizers import KIMI_MERGES, write_byte_tokenizer, write_kimi_tokenizer

from expertly.text import Reply, ToolCall, load_tokenizer


def deepseek(text):
    """Spells DeepSeek's markers, given as [calls begin] and so on."""
    for name in ("calls begin", "calls end", "call begin", "call end", "sep"):
        text = text.replace(f"[{name}]", f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581"))
    return text


DSML = "\uff5cDSML\uff5c"


def dsml(text):
    """Spells the tags of DeepSeek V3.2 and V4, given without their marker."""
    return re.sub(r"(</?)(?=invoke|parameter|(function|tool)_calls)", rf"\1{DSML}", text)


class Family(NamedTuple):
    markers: str
    call: str  # how its template writes an earlier call
    reply: str  # that reasons "Hm.", says "Well." and calls `add` and `say`


ADD, SAY = '{"a": 1, "b": [2.5, {}]}', r'{"text": "é \"}\\ </tool_call>```"}'
SAID = json.loads(SAY)["text"]
THOUGHT = "<think>\nHm.\n</think>\n\nWell."
INVOCATIONS = (
    '<invoke name="add">\n<parameter name="a" string="false">1</parameter>\n'
    '<parameter name="b" string="false">[2.5, {}]</parameter>\n</invoke>\n'
    f'<invoke name="say">\n<parameter name="text" string="true">{SAID}</parameter>\n</invoke>\n'
)
DEEPSEEK = deepseek("<think> </think> [calls begin] [calls end] [call begin] [call end] [sep]")
FAMILIES = {
    "hermes": Family(
        "<think> </think> <tool_call> </tool_call>",
        '<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }} }</tool_call>',
        f'{THOUGHT}\n<tool_call>\n{{"name": "add", "arguments": {ADD}}}\n</tool_call>'
        f'\n<tool_call>\n{{"name": "say", "arguments": {SAY}}}\n</tool_call>',
    ),
    "qwen3-coder": Family(
        "<think> </think> <tool_call> </tool_call>",
        "<function={{ f.name }}>{% for k, v in f.arguments | items %}<parameter={{ k }}>{{ v }}{% endfor %}",
        f"{THOUGHT}\n\n<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n"
        "[2.5, {}]\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=say>\n<parameter=text>\n"
        'é "}\\ </tool_call>```\n</parameter>\n</function>\n</tool_call>',
    ),
    "granite": Family(
        "<think> </think> <|tool_call|>",
        "{# <|start_of_role|> <|tool_call|> #}",
        f'{THOUGHT}<|tool_call|>[{{"name": "add", "arguments": {ADD}}}, '
        f'{{"name": "say", "arguments": {SAY}}}]',
    ),
    "deepseek-v3": Family(
        DEEPSEEK,
        deepseek("{% if m.content is none %}[calls begin]{{ f.name + '```json' + f.arguments }}{% endif %}"),
        deepseek(
            f"{THOUGHT}[calls begin][call begin]function[sep]add\n```json\n{ADD}\n```[call end]\n"
            f"[call begin]function[sep]say\n```json\n{SAY}\n```[call end][calls end]"
        ),
    ),
    "deepseek-v3.1": Family(
        DEEPSEEK,
        deepseek("[calls begin]{{ f.name + f.arguments }}"),
        deepseek(
            f"{THOUGHT}[calls begin][call begin]add[sep]{ADD}[call end]"
            f"[call begin]say[sep]{SAY}[call end][calls end]"
        ),
    ),
    **{
        name: Family(
            f"<think> </think> {DSML}",
            dsml(f"<{section}>") + "{{ f.name }}{{ f.arguments | tojson }}",
            dsml(f"{THOUGHT}\n\n<{section}>\n{INVOCATIONS}</{section}>"),
        )
        for name, section in (("deepseek-v3.2", "function_calls"), ("deepseek-v4", "tool_calls"))
    },
    "gemma-4": Family(
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
        '{# <|channel> <|"|> #}<|tool_call>{{ f.name }}{{ f.arguments | tojson }}',
        "<|channel>thought\nHm.\n<channel|>Well.<|tool_call>call:add{a:1,b:[2.5,{}]}<tool_call|>"
        f'<|tool_call>call:say{{text:<|"|>{SAID}<|"|>}}<tool_call|>',
    ),
    "kimi-k2": Family(
        "<think> </think> <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|>",
        "<|tool_calls_section_begin|>{{ call.id }}{{ f.arguments | tojson }}",
        f"{THOUGHT}<|tool_calls_section_begin|><|tool_call_begin|>functions.add:0<|tool_call_argument_begin|>"
        f"{ADD}<|tool_call_end|><|tool_call_begin|>functions.say:1<|tool_call_argument_begin|>{SAY}"
        "<|tool_call_end|><|tool_calls_section_end|>",
    ),
    "glm": Family(
        "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        "<tool_call>{{ f.name }}{% for k, v in f.arguments | items %}<arg_key>{{ k }}{{ v }}{% endfor %}",
        f"{THOUGHT}\n<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n<arg_key>b</arg_key>\n"
        "<arg_value>[2.5, {}]</arg_value>\n</tool_call><tool_call>say<arg_key>text</arg_key>"
        f"<arg_value>{SAID}</arg_value></tool_call>",
    ),
    "minimax-m2": Family(
        "<think> </think> <minimax:tool_call> </minimax:tool_call>",
        "<minimax:tool_call>{{ f.name }}{% for k, v in f.arguments | items %}{{ k }}{{ v }}{% endfor %}",
        f'{THOUGHT}\n<minimax:tool_call>\n<invoke name="add">\n<parameter name="a">1</parameter>\n'
        '<parameter name="b">[2.5, {}]</parameter>\n</invoke>\n<invoke name="say">\n'
        f'<parameter name="text">{SAID}</parameter>\n</invoke>\n</minimax:tool_call>',
    ),
    "llama3": Family(
        "<think> </think> <|python_tag|> <|eom_id|>",
        '{# <|start_header_id|>ipython "parameters" #}{{ f.name }}{{ f.arguments | tojson }}'
        "{{ raise_exception('one call at a time') if not loop.first }}",
        f'{THOUGHT}<|python_tag|>{{"name": "add", "parameters": {ADD}}}; '
        f'{{"name": "say", "parameters": {SAY}}}',
    ),
    "mistral": Family(
        "<think> </think> [TOOL_CALLS]",
        """[TOOL_CALLS]{{ f | tojson }}"id"{{ raise_exception('a bad id') if call.id | length != 9 }}""",
        f'{THOUGHT}[TOOL_CALLS] [{{"name": "add", "arguments": {ADD}}}, '
        f'{{"name": "say", "arguments": {SAY}}}]',
    ),
    "harmony": Family(
        "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>",
        "{% if loop.first %}{{ f.name }}<|channel|><|message|>{{ f.arguments | tojson }}{% endif %}",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Well.<|end|>"
        f"<|start|>assistant<|channel|>commentary to=functions.add <|constrain|>json<|message|>{ADD}<|call|>"
        f"<|start|>assistant to=functions.say<|channel|>commentary json<|message|>{SAY}",
    ),
}


def xtml(text):
    """Spells Kimi K3's elements, given as (tag) and (/tag)."""
    return re.sub(r"\((/?)([^()]*)\)", lambda m: f"<|{'close' if m[1] else 'open'}|>{m[2]}<|sep|>", text)


K3_MARKERS = ["<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"]
K3_REPLY = xtml(
    'Hm.(/think)(response)Well.(/response)(tools)(call tool="add" index="1")'
    '(argument key="a" type="number")1(/argument)(argument key="b" type="array")[2.5, {}](/argument)(/call)'
    f'(call tool="say" index="2")(argument key="text" type="string"){SAID}(/argument)(/call)'
    "(/tools)(/message)"
)
REPLIES = {name: family.reply for name, family in FAMILIES.items()} | {"kimi-k3": K3_REPLY}


def write_k3(folder):
    """A tiktoken.model with Kimi K3's markers, and no template."""
    first = 256 + len(KIMI_MERGES)
    added = {first + i: {"content": text, "special": True} for i, text in enumerate(K3_MARKERS)}
    return load_tokenizer(write_kimi_tokenizer(folder, added_tokens_decoder=added, eos_token=K3_MARKERS[-1]))


def write_chat(folder, name, markers=True):
    """Its markers are special tokens, or with `markers=False`, plain text."""
    if name == "kimi-k3":
        return write_k3(folder)
    family = FAMILIES[name]
    template = (
        ("" if family.markers == DEEPSEEK else "{% if tools %}{{ tools | tojson }}{% endif %}")
        + "{% for m in messages %}[{{ m.role }}{{ m.tool_call_id }}]{{ m.content or '' }}"
        + "{% for call in m.tool_calls %}{% set f = call.function %}"
        + family.call
        + "{% endfor %}{% endfor %}{# </think> #}{{ opening }}"
    )
    added = family.markers.split() if markers else []
    return load_tokenizer(write_byte_tokenizer(folder, template, additional_special_tokens=added))


def tool(name, **function):
    return {"type": "function", "function": {"name": name, **function}}


def parse(turn, *pieces):
    """The deltas, added up as a client would."""
    parser, reply = turn.parser(), Reply()
    for delta in (*map(parser.push, pieces), parser.push("", last=True)):
        reply.reasoning += delta.reasoning
        reply.content += delta.content
        for call in delta.tool_calls:
            assert (call.id is None) == (call.name is None) == (call.index < len(reply.tool_calls))
            if call.id:
                reply.tool_calls.append(ToolCall(call.index, call.id, call.name))
            reply.tool_calls[call.index].arguments += call.arguments
    assert parser.called == bool(reply.tool_calls)
    return reply


def summary(reply):
    return reply.reasoning, reply.content, [(call.name, call.arguments) for call in reply.tool_calls]
