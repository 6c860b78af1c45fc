"""A published model, end to end."""

import json
import math
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers
from server_support import NAME, serving

import expertly as ex

pytestmark = pytest.mark.hub

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PASSAGE = (
    "The ferry leaves the harbour at seven each morning and reaches the island a little before nine. "
    "Most of its passengers are teachers, nurses and builders who live on the mainland, and who spend the "
    "crossing asleep or drinking coffee. In winter the wind often keeps the boat in port for days. The "
    "island's only shop then runs out of bread and milk, and the children, to their great delight, are "
    "told to stay at home until the weather improves."
)
LICENCE = (Path(__file__).parents[2] / "LICENSE").read_text()


@pytest.fixture(scope="module")
def folder():
    return ex.hub.resolve(MODEL)


@pytest.fixture(scope="module")
def llm(folder, device):
    return ex.LLM(folder, device, max_context=512, batch_invariant=True)


def perplexity(logits, tokens):
    return math.exp(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tokens[1:])))


def test_it_answers_questions_and_ends_its_turn(llm, record_property):
    questions = ["What is the capital of France?", "In one sentence, why is the sky blue?"]
    results = llm.chat([[{"role": "user", "content": each}] for each in questions], ex.SamplingParams(96))
    capital, sky = (result.outputs[0] for result in results)
    record_property("texts", (capital.text, sky.text))
    assert "Paris" in capital.text
    assert "scatter" in sky.text
    assert capital.finish_reason == sky.finish_reason == "stop"


def test_perplexity_is_within_one_percent_of_transformers(llm, folder, record_property):
    tokens = llm.tokenizer.encode(PASSAGE)
    assert tokens == transformers.AutoTokenizer.from_pretrained(folder).encode(PASSAGE)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        theirs = perplexity(model(torch.tensor([tokens])).logits[0], tokens)
    ours = perplexity(torch.tensor(llm.logits(tokens)), tokens)
    record_property("perplexity", {"tokens": len(tokens), "expertly": ours, "transformers": theirs})
    assert ours == pytest.approx(theirs, rel=0.01)


def test_an_fp8_cache_raises_perplexity_by_at_most_one_percent(llm, folder, device, record_property):
    # Rounding moves each token's log-probability either way, which over a hundred tokens alone is about 1%.
    texts = [llm.tokenizer.encode(text)[:512] for text in (PASSAGE, LICENCE, topics["execmodel"])]
    rounding = ex.LLM(folder, device, max_context=512, kv_format="fp8")
    exact, rounded = (
        math.exp(
            np.average(
                [math.log(perplexity(torch.tensor(each.logits(text)), text)) for text in texts],
                weights=list(map(len, texts)),
            )
        )
        for each in (llm, rounding)
    )
    record_property("perplexity", {"tokens": sum(map(len, texts)), "bf16": exact, "fp8": rounded})
    assert rounded <= 1.01 * exact


def test_it_recalls_its_prompt_from_an_fp8_cache(folder, device):
    llm = ex.LLM(folder, device, max_context=512, kv_format="fp8")
    question = {"role": "user", "content": f"{PASSAGE}\n\nWhich two foods does the shop run out of?"}
    answer = llm.chat([question], ex.SamplingParams(32))[0].outputs[0].text.lower()
    assert "bread" in answer
    assert "milk" in answer


@pytest.mark.filterwarnings("ignore:deprecated")  # what the client calls /v1/completions
def test_the_official_client_streamed_and_not(llm, folder):
    messages = [{"role": "user", "content": "What is the capital of France? Answer with an emoji too."}]
    fields = {"model": NAME, "max_tokens": 16, "temperature": 0}
    with serving(llm) as server:
        chat, complete = server.openai.chat.completions.create, server.openai.completions.create
        reply = chat(messages=messages, **fields, extra_body={"return_token_ids": True})
        deltas = [
            chunk.choices[0].delta.content or "" for chunk in chat(messages=messages, **fields, stream=True)
        ]
        fields |= {"prompt": "Monday, Tuesday, Wednesday,", "stop": " Saturday"}
        text = complete(**fields).choices[0].text
        pieces = [chunk.choices[0].text for chunk in complete(**fields, stream=True)]
    assert "Paris" in reply.choices[0].message.content == "".join(deltas)
    assert text == "".join(pieces) == " Thursday, Friday,"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert (
        reply.prompt_token_ids
        == tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    )


def test_the_official_client_gets_a_tool_call_and_json(llm):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    city["additionalProperties"] = False
    weather = {"name": "get_weather", "description": "The weather in a city.", "parameters": city}
    fields = {"model": NAME, "max_tokens": 48, "temperature": 0}
    with serving(llm) as server:
        chat = server.openai.chat.completions.create
        called = chat(
            messages=[{"role": "user", "content": "What is the weather in Oslo?"}],
            tools=[{"type": "function", "function": weather}],
            **fields,
        ).choices[0]
        answered = chat(
            messages=[{"role": "user", "content": "Name the capital of France, in JSON."}],
            response_format={"type": "json_schema", "json_schema": {"name": "capital", "schema": city}},
            **fields,
        ).choices[0]
    (call,) = called.message.tool_calls
    assert (called.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    assert json.loads(answered.message.content) == {"city": "Paris"}
