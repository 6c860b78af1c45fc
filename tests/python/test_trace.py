"""The interface of `trace`. test_accuracy.py judges its values."""

from dataclasses import astuple

import numpy as np
import pytest
from engine_support import assert_idle, complete, engine, sampled, text

import expertly as ex


@pytest.mark.parametrize(("family", "routed"), [("deepseek_v2", (1, 3)), ("llama", (0, 0))])
def test_the_steps_do_not_change_a_batch_invariant_trace(device, family, routed):
    llm, tokens = engine(device, family=family, step_tokens=64), text(100)
    whole = astuple(llm.trace(tokens))
    assert [each.shape for each in whole] == [(2, 100, 160)] * 4 + [(100, *routed)]
    assert llm.info.moe_layer_ids == [1][: routed[0]]
    assert [each.dtype for each in whole] == [np.float32] * 4 + [np.int32]
    for step_tokens in (1, 7, [64, 1], np.array([3, 1, 50]), [60] * 5):
        np.testing.assert_equal(astuple(llm.trace(tokens, step_tokens)), whole)
    assert_idle(llm)


def test_a_trace_agrees_with_generation_and_leaves_it_alone(device):
    llm, prompt, params = engine(device), text(70), sampled(return_experts=True)
    before = complete(llm, prompt, params)
    trace = llm.trace(prompt + before.token_ids[:-1], [70, 1])
    np.testing.assert_array_equal(trace.experts, before.experts)
    assert complete(llm, prompt, params).logprobs == before.logprobs


@pytest.mark.parametrize(
    ("tokens", "step_tokens", "message"),
    [
        ([1, 2], 0, "step_tokens has 0"),
        ([1, 2], [1, 65], "step_tokens has 65, .* 1 to 64"),
        ([1, 2], 1.5, "step_tokens is 1.5"),
        ([1, 2], [[1], 2], r"step_tokens is \[1\]"),
        ([1, 999], None, "999"),
        ([], None, "empty"),
    ],
)
def test_bad_arguments(tokens, step_tokens, message):
    with pytest.raises(ex.Error, match=message):
        engine("cpu", step_tokens=64).trace(tokens, step_tokens)


def test_it_refuses_beside_a_stream_and_asleep(device):
    llm = engine(device)
    expected = complete(llm, text(5), sampled()).token_ids
    stream = llm.stream([text(5)], sampled())
    first = next(stream)
    with pytest.raises(ex.Error, match="cannot trace while requests are unfinished"):
        llm.trace([1, 2])
    assert [piece.token_id for piece in (first, *stream)] == expected
    llm.sleep()
    with pytest.raises(ex.Error, match="asleep"):
        llm.trace([1, 2])
