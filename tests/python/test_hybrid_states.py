"""What the engine promises, for models whose sequences carry a state."""

import numpy as np
import pytest
import torch
from command_line import output
from engine_support import (
    alone,
    assert_bits_survive_preemption,
    assert_idle,
    bits,
    complete,
    engine,
    folder,
    model,
    sampled,
    text,
)
from published import read_tensors
from refit_support import refit
from tiny_models import RECURRENT, edit_tensors, save, tiny_model

import expertly as ex
from expertly import _core
from expertly.bench.presets import PRESETS, config_folder
from expertly.report import human_bytes

PAGE = 64
QWEN = "qwen3_5_moe_text"
PROMPT = text(5 * PAGE + 10)
WIDE_HYBRIDS = ["qwen4_exp_text", "glm5_next_text"]
each_mixer = pytest.mark.parametrize("family", [QWEN, "kimi_k3", "nemotron_h", *WIDE_HYBRIDS])


@pytest.mark.parametrize("family", [*RECURRENT, "laguna", "gemma4_text"])
def test_bits_survive_chunking_prefix_hits_and_preemption(family, device):
    cramped = engine(device, family=family, cache_tokens=512 if family in RECURRENT else 384, step_tokens=50)
    assert_bits_survive_preemption(cramped, engine(device, family=family), PROMPT, (130, 120, 123, 58, 50, 0))


@pytest.mark.parametrize("family", [QWEN, "kimi_k3", "nemotron_h", "laguna", "gemma4_text", *WIDE_HYBRIDS])
def test_repeats_groups_and_next_turns_reuse_all_but_two_pages(family, device):
    llm, fresh = engine(device, family=family), engine(device, family=family)

    def check(completion, prompt, params, shared):
        assert completion.cached_tokens >= shared - 2 * PAGE
        assert bits(completion) == alone(fresh, prompt, params)

    group = [sampled(140, seed=seed, return_experts=True) for seed in range(3)]
    first, *others = (result.outputs[0] for result in llm.generate([PROMPT] * 3, group))
    for completion, params in zip(others, group[1:], strict=True):
        check(completion, PROMPT, params, len(PROMPT))
    reply, brief = first.token_ids, sampled(4, return_experts=True)
    for prompt, shared in [
        (PROMPT, len(PROMPT)),
        (PROMPT + reply + text(9), len(PROMPT + reply)),
        (PROMPT[:-3] + text(40, 1), len(PROMPT) - 3),  # as when a template drops the reasoning
    ]:
        check(complete(llm, prompt, brief), prompt, brief, shared)
    assert_idle(llm)


@each_mixer
def test_a_snapshot_serves_the_chunked_kernel_too(family, device):
    """Without batch_invariant, a hit may change bits and no more."""
    llm, params = ex.LLM(folder(0, family), device), sampled(1, logprobs=20)
    missed, hit = complete(llm, PROMPT, params), complete(llm, PROMPT, params)
    assert (missed.cached_tokens, hit.cached_tokens) == (0, 4 * PAGE)
    expected, actual = (list(each.top_logprobs[0].values()) for each in (missed, hit))
    assert actual == pytest.approx(expected, rel=0.02)


@each_mixer
def test_reused_slots_single_tokens_and_padding_touch_no_other_state(family, device):
    """Each that ends hands its slot to a prompt of one token, and graphs pad the steps of 35 and 33."""
    llm, fresh = engine(device, family=family, max_sequences=36), engine(device, family=family)
    prompts = [text(70), *([token] for token in range(40)), text(2), text(3)]
    params = [sampled(40), *(sampled(2 + i if i < 10 else 12, seed=i) for i in range(42))]
    for prompt, each, result in zip(prompts, params, llm.generate(prompts, params), strict=True):
        assert bits(result.outputs[0]) == alone(fresh, prompt, each)


def test_snapshots_have_a_budget_and_the_oldest_go(device):
    """Every prompt's pages fit in the cache."""
    llm = engine(device, family=QWEN, max_sequences=1, cache_tokens=4096)
    prompts, params = [text(100, seed) for seed in range(6)], sampled(2)
    expected = [bits(complete(llm, prompt, params)) for prompt in prompts]
    newest, oldest = complete(llm, prompts[-1], params), complete(llm, prompts[0], params)
    assert (newest.cached_tokens, oldest.cached_tokens) == (PAGE, 0)
    assert (bits(newest), bits(oldest)) == (expected[-1], expected[0])


def test_a_long_reply_leaves_its_prompts_snapshot(device):
    llm = engine(device, family=QWEN, max_sequences=1, cache_tokens=4096)
    prompt = text(100)
    group = llm.generate([prompt], sampled(200, n=3))[0].outputs
    assert [each.cached_tokens for each in group] == [0, PAGE, PAGE]
    assert complete(llm, prompt + group[-1].token_ids, sampled(1)).cached_tokens == 4 * PAGE


@each_mixer
def test_no_state_outlives_its_weights_or_its_memory(family, device):
    llm, prompt = engine(device, family=family), PROMPT[:100]
    expected = [bits(complete(engine(device, seed, family), prompt, sampled())) for seed in (0, 1)]

    def check(seed):
        completion = complete(llm, prompt, sampled())
        assert (bits(completion), completion.cached_tokens) == (expected[seed], 0)

    check(0)
    for weights in (False, "host"):
        llm.sleep(weights=weights)
        llm.wake()
        check(0)
    llm.sleep(weights=True)
    llm.wake()
    refit(llm, {name: tensor.float() for name, tensor in model(1, family).state_dict().items()})
    check(1)
    refit(llm, read_tensors(folder(0, family)))  # by the published names
    check(0)


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_state_survives_a_pause_and_sleep(mode, device):
    llm = engine(device, family=QWEN)
    expected = complete(llm, PROMPT, sampled(20)).logprobs
    stream = llm.stream(PROMPT, sampled(20))
    pieces = [next(stream) for _ in range(5)]
    llm.pause(mode)
    llm.sleep()
    llm.wake()
    llm.resume()
    assert [piece.logprob for piece in (*pieces, *stream)] == expected


def test_zero_centred_norms_keep_their_bits(device, tmp_path):
    """BF16 rounds 1 + w to 1 for all of these weights."""
    policy = tiny_model("qwen3_5_text")
    names = [name for name in policy.state_dict() if "norm" in name and "linear_attn" not in name]
    with edit_tensors(save(policy, tmp_path)) as tensors:
        stored = [name for name in tensors if "norm" in name and "linear_attn" not in name]
        tensors |= {name: torch.zeros_like(tensors[name]) for name in stored}
    llm = ex.LLM(tmp_path, device)
    logits = [llm.logits(PROMPT[:20])]
    for name in names:
        small = torch.full_like(policy.get_parameter(name), 2**-9, dtype=torch.bfloat16)
        refit(llm, {name: small}, partial=True)
        logits.append(llm.logits(PROMPT[:20]))
        assert not np.array_equal(*logits[-2:]), name
    assert len(names) == 9


@pytest.mark.parametrize(
    ("preset", "mebibytes"), [("qwen3.5-35b-a3b", 60), ("kimi-linear-48b-a3b", 40), ("nemotron-3-nano", 46)]
)
def test_inspect_shows_the_state(preset, mebibytes):
    """Beside the float32 matrices, it has the convolutions' last inputs."""
    with config_folder(PRESETS[preset]) as config:
        info = _core.inspect(config, None)
        assert mebibytes < info.state_bytes / 2**20 < 1.07 * mebibytes
        assert f"{human_bytes(info.state_bytes)} for each sequence" in output("inspect", config)


def test_max_sequences_follows_from_memory_and_too_little_is_an_error(device):
    wide = {"linear_num_key_heads": 1, "linear_num_value_heads": 256, "linear_value_head_dim": 128}
    small = {"vocab_size": 64, "hidden_size": 32, "num_experts": 8, "max_position_embeddings": 64}
    with config_folder(PRESETS["qwen3.5-35b-a3b"] | wide | small | {"num_hidden_layers": 4}) as config:
        state = _core.inspect(config, None).state_bytes

        def with_room_for(states, **options):
            fraction = states * state / _core.free_memory(device)
            return ex.LLM(
                config, device, memory_fraction=fraction, step_tokens=32, random_weights=True, **options
            )

        llm = with_room_for(10)
        most = max(llm.stats().running for _ in llm.stream([[1]] * 12, sampled(3)))
        assert 3 <= most < 9 and llm.cache_bytes < 10 * state
        with pytest.raises(
            ex.Error, match=r"not enough memory.*state of 4\d.\d MiB for each of max_sequences 1\b"
        ):
            with_room_for(1)
        with pytest.raises(ex.Error, match="for each of max_sequences 20"):
            with_room_for(10, max_sequences=20)
