"""A published model, end to end."""

import math

import pytest
import torch
import transformers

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


@pytest.fixture(scope="module")
def folder():
    try:
        return ex.hub.resolve(MODEL)
    except ex.Error as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def llm(folder, device):
    return ex.LLM(folder, device, max_context=512)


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
