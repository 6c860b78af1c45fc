"""The prefix cache, preemption, experts, and refits while requests are unfinished."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
from engine_support import assert_idle, complete, engine, folder, model, sampled, text

import expertly as ex

PROMPT = text(150)


def scores(llm, prompt, tokens):
    return llm.generate(prompt + tokens, sampled(1, prompt_logprobs=0))[0].prompt_logprobs[len(prompt) :]


def logprobs(pieces):
    return [piece.logprob for piece in pieces]


def token_ids(pieces):
    return [piece.token_id for piece in pieces]


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_bits_survive_chunking_prefix_hits_and_preemption(family, device):
    cramped = engine(device, family=family, cache_tokens=512, step_tokens=50)
    roomy = engine(device, family=family)
    prompts = [PROMPT[:length] + text(5, length) for length in (130, 120, 123, 58, 50, 0)]
    params = [
        sampled(80, seed=i, top_p=0.9, return_experts=True, frequency_penalty=i % 2, prompt_logprobs=scored)
        for i, scored in enumerate([None, None, 0, None, 1, None])
    ]
    results = cramped.generate(prompts, params)
    assert cramped.stats().preemptions > 0
    assert results[1].outputs[0].cached_tokens == 64
    assert_idle(cramped)
    for prompt, each, result in zip(prompts, params, results, strict=True):
        roomy.flush_cache()
        (alone,) = roomy.generate(prompt, each)
        output = result.outputs[0]
        assert (output.token_ids, output.logprobs) == (alone.outputs[0].token_ids, alone.outputs[0].logprobs)
        assert result.prompt_logprobs == alone.prompt_logprobs
        np.testing.assert_array_equal(output.experts, alone.outputs[0].experts)
        assert output.logprobs == scores(roomy, prompt, output.token_ids)


def test_experts_come_with_pages_that_another_request_filled(device):
    llm = engine(device)
    llm.generate(PROMPT, sampled())
    hit = complete(llm, PROMPT, sampled(return_experts=True))
    llm.flush_cache()
    miss = complete(llm, PROMPT, sampled(return_experts=True))
    assert (hit.cached_tokens, miss.cached_tokens) == (128, 0)
    np.testing.assert_array_equal(hit.experts, miss.experts)


def test_load_counts_neither_padding_nor_discarded_tokens(device):
    llm = engine(device)
    params = sampled(9, return_experts=True, stop_token_ids=range(10))
    outputs = [result.outputs[0] for result in llm.generate([text(4, seed) for seed in range(37)], params)]
    assert {output.finish_reason for output in outputs} == {"stop", "length"}
    chosen = np.concatenate([output.experts for output in outputs])
    expected = [np.bincount(chosen[:, layer].ravel(), minlength=8) for layer in range(2)]
    np.testing.assert_array_equal(llm.expert_load(reset=True), expected)
    assert not llm.expert_load().any()
    stats = llm.stats()
    assert (stats.prompt_tokens, stats.generated_tokens) == (
        4 * 37,
        sum(len(each.token_ids) for each in outputs),
    )


def test_more_sequences_than_the_head_takes_at_once(device):
    llm = engine(device, max_sequences=300)
    results = llm.generate([[i % 7] for i in range(300)], sampled(3))
    assert llm.stats().steps == 3
    assert results == llm.generate([[i] for i in range(7)], sampled(3)) * 42 + results[:6]


@pytest.mark.parametrize(
    "options",
    [
        {"max_sequences": 0},
        {"step_tokens": 10**6},
        {"cache_tokens": -1},
        {"cache_tokens": 64, "max_context": 65},
    ],
    ids=str,
)
def test_a_wrong_limit_is_named(options):
    with pytest.raises(ex.Error, match=next(iter(options))):
        engine("cpu", **options)


def fail_a_refit_and_heal(llm):
    llm.refit().load({"model.norm.weight": np.ones(160, np.float32)})
    llm.refit_from(folder(1))


def sleep_and_wake(llm):
    llm.refit_from(folder(1))
    llm.generate(PROMPT, sampled(1))
    llm.sleep()
    llm.wake()


@pytest.mark.parametrize(
    "change", [lambda llm: llm.refit_from(folder(1)), fail_a_refit_and_heal, sleep_and_wake]
)
def test_no_kv_outlives_its_weights_or_its_memory(change, device):
    llm = engine(device)
    llm.generate(PROMPT, sampled())
    change(llm)
    output = complete(llm, PROMPT, sampled())
    assert output == complete(engine(device, seed=1), PROMPT, sampled())
    assert (output.cached_tokens, output.weight_versions) == (0, [1] * 12)


def test_a_partial_refit_empties_the_prefix_cache(device):
    llm = engine(device)
    llm.generate(PROMPT, sampled())
    with llm.refit(partial=True) as refit:
        refit.load({"model.layers.0.input_layernorm.weight": np.ones(160, np.float32)})
    assert complete(llm, PROMPT, sampled()).cached_tokens == 0


@pytest.mark.parametrize(("mode", "sleeps"), [("retract", False), ("in_place", False), ("in_place", True)])
def test_a_request_goes_on_across_a_refit(mode, sleeps, device):
    llm, old, new = engine(device), engine(device), engine(device, seed=1)
    stream = llm.stream(PROMPT, sampled(60))
    pieces = list(islice(stream, 5))
    llm.pause(mode)
    if sleeps:
        llm.sleep(weights=True)
        with pytest.raises(ex.Error, match="dropped the weights"):
            llm.resume()
        llm.wake()
    with llm.refit() as refit:
        with pytest.raises(ex.Error, match="refit"):
            llm.resume()
        refit.load(model(1).state_dict())
    llm.resume()
    pieces += stream

    tokens = token_ids(pieces)
    assert [piece.weight_version for piece in pieces] == [0] * 6 + [1] * 54  # one more was under way
    assert logprobs(pieces[:6]) == scores(old, PROMPT, tokens[:6])
    recomputed = mode == "retract" or sleeps
    assert (logprobs(pieces[6:]) == scores(new, PROMPT + tokens[:6], tokens[6:])) == recomputed
    later = complete(llm, PROMPT + tokens, sampled())
    assert later == complete(new, PROMPT + tokens, sampled())
    assert later.cached_tokens == (192 if recomputed else 0)


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_pause_alone_changes_nothing(mode, device):
    llm = engine(device, step_tokens=64)
    pieces = []
    for piece in llm.stream([[1], PROMPT], sampled(presence_penalty=1.0)):
        pieces.append(piece)
        llm.pause(mode)
        llm.resume()
    for index, result in enumerate(llm.generate([[1], PROMPT], sampled(presence_penalty=1.0))):
        assert logprobs(piece for piece in pieces if piece.index == index) == result.outputs[0].logprobs


def test_a_pause_aborts_running_and_waiting_requests(device):
    llm = engine(device, max_sequences=1)
    stream = llm.stream([PROMPT, PROMPT], sampled(return_experts=True))
    next(stream)
    llm.pause("abort")
    ends = [(piece.index, piece.token_id, piece.finish_reason) for piece in stream if piece.finish_reason]
    assert ends == [(0, None, "abort"), (1, None, "abort")]
    with pytest.raises(ex.Error, match="resume"):
        llm.generate(PROMPT)
    with pytest.raises(ex.Error, match="pause mode 'soon'"):
        llm.pause("soon")
    assert_idle(llm)


def test_another_thread_may_pause_a_batch(device):
    llm = engine(device)

    class Pauser:
        """Lets all tokens through, and has another thread pause after the third."""

        def mask(self):
            return np.full(9, -1, np.int32)

        def accept(self, token):
            if llm.stats().generated_tokens == 3:
                pausing.append(pool.submit(llm.pause, "retract"))
                while llm._dispatcher._queues[os.getpid()].empty():
                    os.sched_yield()

    pausing = []
    with ThreadPoolExecutor(3) as pool:
        batch = pool.submit(complete, llm, PROMPT, sampled(matcher=Pauser))
        while not pausing and not batch.done():
            os.sched_yield()
        pausing[0].result()
        llm.refit_from(folder(1))
        llm.resume()
        assert batch.result().weight_versions == [0] * 3 + [1] * 9


def test_ctrl_c_leaves_the_engine_idle_and_right(device, request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    llm = engine(device)
    expected = complete(llm, PROMPT, sampled())

    class Interrupter:
        def mask(self):
            return np.full(9, -1, np.int32)

        def accept(self, token):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        llm.generate([PROMPT] * 2, [sampled(200), sampled(matcher=Interrupter)])
    assert_idle(llm)
    assert complete(llm, PROMPT, sampled()) == expected


def test_the_progress_bar_counts_completions(capsys):
    engine("cpu", progress=True).generate([[1], [2]], sampled(n=2))
    assert "4/4" in capsys.readouterr().err


@pytest.mark.parametrize("length", [1, 70, 128])
def test_no_new_tokens_only_reads_a_prompt_that_may_fill_the_context(device, length):
    wanted = {"prompt_logprobs": 1, "return_experts": True, "repetition_penalty": 1.1}
    llm = engine(device, max_context=128, cache_tokens=128)
    (expected,) = engine(device).generate([text(length)], sampled(1, **wanted))
    for read in llm.generate([text(length)] * 2, sampled(0, **wanted)):
        (output,) = read.outputs
        assert (output.token_ids, output.logprobs, output.finish_reason) == ([], [], "length")
        assert read.prompt_logprobs == expected.prompt_logprobs
        assert np.array_equal(output.experts, expected.outputs[0].experts)
    assert llm.stats().generated_tokens == 0
    assert_idle(llm)
