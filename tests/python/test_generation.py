"""Generation through ex.LLM: batches, sampling, stopping, streams, chat and limits."""

import inspect
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import VOCABULARY, edit_config, edit_tensors, save, tiny_model
from tiny_tokenizers import BOS, write_byte_tokenizer

import expertly as ex
from expertly import SamplingParams
from expertly.quantize import quantize_checkpoint

PROMPT = list(b"Hello")
SAMPLED = SamplingParams(max_tokens=12, temperature=1.0, seed=5, logprobs=0)


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3_moe", max_position_embeddings=1024)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return write_byte_tokenizer(save(model, tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def llm(folder, device):
    return ex.LLM(folder, device, batch_invariant=True)


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """A model in which each byte is followed by the next: "a" goes on "bcd"."""
    model = tiny_model("llama", hidden_size=VOCABULARY)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(VOCABULARY))
    model.lm_head.weight.copy_(torch.eye(VOCABULARY).roll(1, 0))
    return write_byte_tokenizer(save(model, tmp_path_factory.mktemp("reciter")))


def complete(llm, prompt=PROMPT, params=SAMPLED, **changes):
    return llm.generate([prompt], replace(params, **changes))[0].outputs[0]


def test_every_form_of_a_prompt_gives_the_same_tokens(llm):
    expected = complete(llm)
    for prompts in ["Hello", ["Hello"], PROMPT, (tuple(PROMPT),), np.array([PROMPT]), [torch.tensor(PROMPT)]]:
        (result,) = llm.generate(prompts, SAMPLED)
        assert (result.prompt_token_ids, result.outputs) == (PROMPT, [expected])
    assert llm.generate([]) == []
    assert expected.finish_reason == "length"
    assert len(expected.token_ids) == 12


def test_greedy_tokens_and_logprobs_are_those_of_the_logits(llm):
    output = complete(llm, temperature=0, logprobs=3)
    logits = llm.logits(PROMPT + output.token_ids)
    assert (logits.dtype, logits.shape) == (np.float32, (17, VOCABULARY))
    best = torch.tensor(logits[4:-1]).log_softmax(-1).topk(3)
    assert output.token_ids == best.indices[:, 0].tolist()
    assert [list(top) for top in output.top_logprobs] == best.indices.tolist()
    np.testing.assert_allclose([list(top.values()) for top in output.top_logprobs], best.values, atol=1e-4)
    np.testing.assert_allclose(output.logprobs, best.values[:, 0], atol=1e-4)
    assert complete(llm, logprobs=None).logprobs is None


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(0.3, 0, 1.0), (2.0, 5, 1.0), (0.5, 12, 0.6)])
def test_samples_follow_the_distribution_of_transformers(temperature, top_k, top_p, llm):
    scores = torch.tensor(llm.logits([1])) / temperature
    scores = transformers.TopKLogitsWarper(top_k or VOCABULARY)(None, scores)
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy()
    draws = 1000
    params = [SamplingParams(1, temperature, top_p, top_k, seed) for seed in range(draws)]
    tokens = [result.outputs[0].token_ids[0] for result in llm.generate([[1]] * draws, params)]
    counts = np.bincount(tokens, minlength=VOCABULARY)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - draws * expected) <= 4 * np.sqrt(draws * expected) + 2).all()


def test_seeds(llm):
    assert complete(llm, seed=-1) == complete(llm, seed=2**64 - 1)
    assert complete(llm, seed=1).token_ids != complete(llm, seed=2).token_ids
    first, second = llm.generate([PROMPT, PROMPT], replace(SAMPLED, seed=None))
    assert first.outputs[0].token_ids != second.outputs[0].token_ids
    assert complete(llm, top_k=1) == complete(llm, top_p=1e-6) == complete(llm, temperature=0)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_batch_invariant_bits_depend_on_nothing_else_in_the_batch(family, quantize, device, tmp_path):
    llm = ex.LLM(save(tiny_model(family), tmp_path), device, quantize, batch_invariant=True)

    @settings(max_examples=3)
    @given(st.lists(st.tuples(st.integers(1, 140), st.integers(1, 8)), max_size=3))
    def check(shapes):
        shapes = [(300, 4), *shapes, (290, 3)]  # more than one step of the CPU holds
        prompts = [np.random.default_rng(length).integers(256, size=length).tolist() for length, _ in shapes]
        params = [replace(SAMPLED, max_tokens=count) for _, count in shapes]
        for prompt, each, result in zip(prompts, params, llm.generate(prompts, params), strict=True):
            output = result.outputs[0]
            assert complete(llm, prompt, each) == output
            # The last token again, now with the others as part of the prompt.
            again = complete(llm, prompt + output.token_ids[:-1], max_tokens=1)
            assert (again.token_ids, again.logprobs) == (output.token_ids[-1:], output.logprobs[-1:])

    check()


def test_the_same_batch_gives_the_same_bits(folder, device):
    llm = ex.LLM(folder, device)
    prompts = ["a", "b" * 200, "Hello"]
    assert llm.generate(prompts, SAMPLED) == llm.generate(prompts, SAMPLED)


def test_more_prompts_than_run_at_once(llm):
    params = [replace(SAMPLED, max_tokens=2 + i % 3) for i in range(300)]
    results = llm.generate([[i % 7] for i in range(300)], params)
    alone = [complete(llm, [i % 7], params[i]) for i in range(21)]
    assert [result.outputs[0] for result in results] == [alone[i % 21] for i in range(300)]


def test_returned_experts_are_those_of_transformers(llm, model):
    prompt = np.random.default_rng(0).integers(256, size=600).tolist()
    output = llm.generate([PROMPT, prompt], replace(SAMPLED, return_experts=True))[1].outputs[0]
    assert (output.experts.dtype, output.experts.shape) == (np.int32, (611, 2, 3))
    routers = model(torch.tensor([prompt + output.token_ids[:-1]]), output_router_logits=True).router_logits
    expected = torch.stack(routers, 1).topk(3).indices.numpy()
    same = (np.sort(output.experts) == np.sort(expected)).all(-1)
    assert same.mean() > 0.97  # near ties may fall either way
    assert same[600:].mean() > 0.8


def test_a_dense_model_returns_no_experts(reciter, device):
    assert complete(ex.LLM(reciter, device), "a", return_experts=True).experts.size == 0


def test_end_tokens_come_from_the_generation_config(reciter, device, tmp_path):
    folder = edit_config(shutil.copytree(reciter, tmp_path / "model"), eos_token_id=ord("h"))
    greedy = SamplingParams(max_tokens=9)
    assert complete(ex.LLM(folder, device), "a", greedy).text == "bcdefg"
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [ord("h"), ord("d")]}))
    llm = ex.LLM(folder, device)
    assert complete(llm, "a", greedy) == ex.Completion("bc", list(b"bcd"), finish_reason="stop")
    assert complete(llm, "a", greedy, max_tokens=3).finish_reason == "stop"
    assert complete(llm, "a", greedy, ignore_eos=True).text == "bcdefghij"
    assert complete(llm, "a", greedy, ignore_eos=True, stop_token_ids=[ord("f")]).text == "bcde"


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("de", "bc", "stop"),
        (["f", "cd"], "b", "stop"),
        ("gh", "bcdefg", "length"),
        ("ab", "bcdefg", "length"),
    ],
)
def test_stop_strings(stop, text, reason, reciter, device):
    llm = ex.LLM(reciter, device)
    params = SamplingParams(max_tokens=6, stop=stop)
    output = complete(llm, "a", params)
    assert (output.text, output.finish_reason) == (text, reason)
    assert "".join(piece.text for piece in llm.stream("a", params)) == text


def test_a_stream_gives_what_generate_does(llm):
    prompts, params = ["Hello", "é"], replace(SAMPLED, max_tokens=40)
    pieces = list(llm.stream(prompts, params))
    for index, result in enumerate(llm.generate(prompts, params)):
        own, output = [piece for piece in pieces if piece.index == index], result.outputs[0]
        assert [piece.token_id for piece in own] == output.token_ids
        assert "".join(piece.text for piece in own) == output.text == llm.tokenizer.decode(output.token_ids)
        assert [piece.finish_reason for piece in own] == [None] * 39 + ["length"]


def test_closing_a_stream_cancels_it(llm):
    stream = llm.stream([PROMPT, PROMPT], SAMPLED)
    next(stream)
    with pytest.raises(ex.Error, match="unfinished"):
        llm.logits(PROMPT)
    stream.close()
    assert len(llm.logits(PROMPT)) == 5


def test_a_stream_is_a_generator(llm):
    params = replace(SAMPLED, max_tokens=6)
    expected, stream = list(llm.stream(PROMPT, params)), llm.stream(PROMPT, params)
    assert inspect.isgenerator(stream)
    assert [stream.send(value) for value in (None, 1, "ignored")] == expected[:3]
    with pytest.raises(ZeroDivisionError):
        stream.throw(ZeroDivisionError())
    assert list(stream) == [] and llm.stats().running == 0


def test_streams_may_overlap_and_change_threads(llm):
    expected = complete(llm).token_ids
    first, second = llm.stream(PROMPT, SAMPLED), llm.stream(PROMPT, SAMPLED)
    heads = [next(first)], [next(second), next(second)]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(complete, llm, max_tokens=3).result().token_ids == expected[:3]
        for head, rest in zip(heads, pool.map(list, [first, second]), strict=True):
            assert [piece.token_id for piece in head + rest] == expected


def test_threads_share_a_model(llm):
    def work(seed):
        return complete(llm, seed=seed), llm.logits([seed]).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(12))) == [work(seed) for seed in range(12)]


def test_chat_uses_the_template_as_transformers_does(llm, folder):
    chats = [[{"role": "user", "content": content}] for content in ["Hello", "Grüß dich"]]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    assert llm.chat(chats, SAMPLED) == llm.generate(prompts, SAMPLED)
    assert llm.chat(chats[0], SAMPLED) == llm.generate(prompts[0], SAMPLED)


@pytest.mark.parametrize("in_the_file", [True, False])
def test_a_llama_tokenizer_gives_one_bos_however_it_asks_for_it(in_the_file, folder, tmp_path):
    """transformers 5 heeds only tokenizer.json. SGLang heeds `add_bos_token` too, which DeepSeek needs."""
    copy = shutil.copytree(folder, tmp_path / "model")
    write_byte_tokenizer(copy, tokenizer_class="LlamaTokenizerFast", add_bos_token=not in_the_file)
    backend = tokenizers.Tokenizer.from_file(str(copy / "tokenizer.json"))
    backend.post_processor = (
        tokenizers.processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", BOS)])
        if in_the_file
        else tokenizers.processors.ByteLevel()
    )
    backend.save(str(copy / "tokenizer.json"))
    ours = ex.LLM(copy, "cpu").tokenizer.encode("Hi there")
    edit_config(copy, model_type="deepseek_v3")
    judge = transformers.AutoTokenizer.from_pretrained(copy)
    assert ours == [BOS, *judge.encode("Hi there", add_special_tokens=False)]


def test_generation_ends_with_the_context(folder, device):
    llm = ex.LLM(folder, device, max_context=70)
    output = complete(llm, [1] * 60, max_tokens=2**31 - 1)
    assert (len(output.token_ids), output.finish_reason) == (10, "length")
    assert len(llm.logits([1] * 70)) == 70
    for length in [70, 71]:
        with pytest.raises(ex.Error, match=f"{length} tokens.* 70"):
            complete(llm, [1] * length)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([VOCABULARY], "token id 288"),
        ([-1], "token id -1"),
        ([2**40], "1099511627776"),
        ([1.5], "1.5"),
        ([], "empty"),
        ("", "empty"),
        (None, "NoneType"),
        (b"Hello", "bytes"),
        ({"role": "user"}, "dict"),
        ("a" * 1025, "1025 tokens"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_bad_prompt_is_named_and_leaves_the_engine_idle(prompt, cause, llm):
    with pytest.raises(ex.Error, match=cause):
        llm.generate([PROMPT, prompt])
    with pytest.raises(ex.Error, match=cause):
        llm.logits(prompt)
    assert len(llm.logits(PROMPT)) == 5


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", -1),
        ("max_tokens", 2.5),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "hot"),
        ("top_p", 0),
        ("top_p", 1.5),
        ("top_k", -2),
        ("seed", 2**64),
        ("stop", [""]),
        ("stop", [3]),
        ("logprobs", 21),
        ("stop_token_ids", ["a"]),
        ("n", 0),
        ("n", 1.5),
        ("min_p", 1.5),
        ("min_tokens", 65),
        ("presence_penalty", 2.5),
        ("frequency_penalty", float("nan")),
        ("repetition_penalty", 0),
        ("logit_bias", {1: float("inf")}),
        ("logit_bias", {"1": 1.0}),
        ("logit_bias", dict.fromkeys(range(1025), 1.0)),
        ("prompt_logprobs", 21),
        ("prompt_logprobs_start", -1),
        ("json_schema", "object"),
        ("matcher", 3),
        ("keep_token_ids", ["<think>"]),
        ("stop", np.array(["a", "b"])),
    ],
)
def test_a_bad_sampling_option_is_named(name, value):
    with pytest.raises(ex.Error, match=name):
        SamplingParams(**{name: value})


def test_a_misspelt_sampling_option_cannot_be_set():
    with pytest.raises(AttributeError, match="max_token"):
        SamplingParams().max_token = 5


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm, folder: ex.LLM(folder, progress="no"), "progress is 'no'"),
        (lambda llm, folder: quantize_checkpoint(folder, folder, "fp8", progress="no"), "progress is 'no'"),
        (lambda llm, folder: llm.tokenizer.decode("Hello"), "ids is 'Hello'"),
        (lambda llm, folder: llm.tokenizer.decode(5), "ids is 5"),
        (lambda llm, folder: ex.AsyncLLM("model"), "llm is 'model'"),
        (lambda llm, folder: ex.AsyncLLM(llm), "running event loop"),
    ],
)
def test_a_wrong_call_is_named(call, cause, llm, folder):
    with pytest.raises(ex.Error, match=cause):
        call(llm, folder)


@pytest.mark.parametrize("params", [{"max_tokens": 3}, {}, 0, [SAMPLED] * 2, [None]], ids=str)
def test_params_of_the_wrong_kind(params, llm):
    with pytest.raises(ex.Error, match="params"):
        llm.generate([PROMPT], params)


def test_without_a_tokenizer_only_token_ids_work(model, llm, device, tmp_path):
    bare = ex.LLM(save(model, tmp_path), device, batch_invariant=True)
    assert complete(bare) == replace(complete(llm), text="")
    for call in [lambda: bare.generate("Hello"), lambda: bare.chat([]), lambda: complete(bare, stop="a")]:
        with pytest.raises(ex.Error, match="no tokenizer"):
            call()


def test_logits_that_overflow_fail_their_request_alone(reciter, device, tmp_path):
    folder = shutil.copytree(reciter, tmp_path / "model")
    with edit_tensors(folder) as tensors:
        tensors["lm_head.weight"][0, ord("c")] = 1e38
    llm = ex.LLM(folder, device)
    bystander = llm.stream("m", SamplingParams(8))
    next(bystander)
    with pytest.warns(RuntimeWarning, match="prompt 0 failed.*not finite"):
        failed, fine = (result.outputs[0] for result in llm.generate(["a", "m"], SamplingParams(5)))
    assert (failed.text, failed.finish_reason, fine.text) == ("bc", "error", "nopqr")
    assert "not finite after 3 tokens" in failed.error
    assert "".join(piece.text for piece in bystander) == "opqrstu"
