"""A server whose model can reason and call tools, and says what a test tells it to."""

import json
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

from server_support import Script, serving
from tiny_models import save, tiny_model
from tiny_tokenizers import EOS, write_byte_tokenizer

import expertly as ex

TOOL_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TOOL_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]"
    "{% if enable_thinking is false %}<think></think>{% elif opening %}{{ opening }}{% endif %}{% endif %}"
)


@contextmanager
def replying(server, *replies):
    """The model gives these replies in turn, each with its end token. The list fills with its prompts."""
    tokenizer, prompts = server.llm.tokenizer, []
    scripts = iter([*tokenizer.encode(reply), EOS] for reply in replies)
    submit = ex.AsyncLLM.submit

    async def submit_scripted(engine, given, params):
        prompts.append(tokenizer.decode(given[0], skip_special_tokens=False))
        script = next(scripts)
        return await submit(engine, given, replace(params[0], matcher=lambda: Script(script)))

    with mock.patch.object(ex.AsyncLLM, "submit", submit_scripted):
        yield prompts


@contextmanager
def serving_chat(device, **settings):
    """The small model with a template that reasons and calls tools, as Qwen3's does."""
    with tempfile.TemporaryDirectory() as own:
        save(tiny_model("qwen3_moe", eos_token_id=EOS, max_position_embeddings=2048), Path(own))
        write_byte_tokenizer(Path(own), TOOL_TEMPLATE, additional_special_tokens=TOOL_MARKERS)
        llm = ex.LLM(own, device, batch_invariant=True, cache_tokens=4096)
        with serving(llm, **settings) as server:
            yield server


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
