"""Every family that the engine runs, judged by transformers in float32, or by kimi_k3.py in float64."""

import contextlib
import gc
import json
import shutil
import threading

import numpy as np
import pytest
import torch
import transformers
from family_judge import (
    BATCHES,
    DEEPSEEK_YARN,
    LAGUNA_ROPE,
    VARIANTS,
    YARN,
    Judge,
    judge_of,
    median_row_error,
    our_logits,
    their_logits,
)
from tiny_models import edit_config, edit_tensors, relative_error, save, tiny_model

import expertly as ex


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    "backend", ["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("auto", "cuda"))]
)
def test_logits_match_transformers(variant, backend, tmp_path, record_property):
    judge = judge_of(variant)
    llm = ex.LLM(save(judge.model, tmp_path), backend=backend)
    logits = our_logits(llm)
    error, typical = relative_error(logits, judge.expected), median_row_error(logits, judge.expected)
    record_property("errors", (error, typical, judge.limit))
    assert error <= judge.limit
    assert typical <= 0.01

    # Decoding, across a page's edge, against the prompt pass.
    prompts = [BATCHES[0][0, :50].tolist(), [7], BATCHES[1][0].tolist()]
    params = ex.SamplingParams(max_tokens=24, temperature=1, seed=0, logprobs=20)
    decoded, read = [], []
    for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
        output = result.outputs[0]
        rows = torch.tensor(llm.logits(prompt + output.token_ids)[len(prompt) - 1 : -1]).log_softmax(-1)
        for row, top in zip(rows, output.top_logprobs, strict=True):
            decoded.append(list(top.values()))
            read.append(row[list(top)].tolist())
    assert median_row_error(decoded, read) <= 0.005
    assert relative_error(decoded, read) <= judge.limit


@pytest.mark.parametrize(
    ("variant", "wrong"),
    [
        ("deepseek_v2", {"scoring_func": "sigmoid"}),
        ("deepseek_v2", {"norm_topk_prob": True}),
        ("deepseek_v3", {"routed_scaling_factor": 1.0}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("v2_groups", {"topk_method": "greedy"}),
        ("v3_groups", {"topk_group": 4}),
        ("v2_lite", {"rope_parameters": {"rope_theta": 1e4}}),
        ("v2_lite", {"rope_parameters": DEEPSEEK_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
        ("gemma4_text", {"final_logit_softcapping": None}),
        ("gemma_dense", {"rope_parameters": {"full_attention": {"rope_type": "default"}}}),
        ("gemma4_text", {"sliding_window": 11}),
        ("glm4_moe", {"rope_parameters": {"partial_rotary_factor": 1.0}}),
        ("gpt_oss", {"sliding_window": 11}),
        ("granitemoe", {"attention_multiplier": 0.125}),
        ("granitemoe", {"residual_multiplier": 0.5}),
        ("granitemoehybrid", {"position_embedding_type": "rope"}),
        ("kimi_linear", {"linear_attn_config": {"gate_lower_bound": -5.0}}),
        ("kimi_linear", {"mla_use_nope": False}),
        ("laguna", {"sliding_window": 11}),
        ("laguna_s", {"rope_parameters": LAGUNA_ROPE | {"full_attention": YARN}}),
        ("llama3", {"rope_parameters": {"rope_theta": 1e4}}),
        ("mixtral", {"rope_parameters": {"rope_theta": 1e4}}),
        ("mixtral", {"num_experts_per_tok": 2}),
        ("nemotron_h", {"time_step_limit": [0.0, 0.1]}),
        ("olmoe_clip", {"clip_qkv": None}),
        ("qwen3_5_text", {"rope_parameters": {"partial_rotary_factor": 0.5}}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen4_exp_text", {"output_gate_type": "silu"}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_a_wrong_config_exceeds_the_limit(variant, wrong, tmp_path):
    judge = judge_of(variant)
    assert judge.error(ex.LLM(edit_config(save(judge.model, tmp_path), **wrong), "cpu")) > judge.limit


V3_LABEL = {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("k2", {"model_type": "kimi_k2", "scoring_func": "sigmoid", "topk_method": "noaux_tc"}),
        ("v2_lite", V3_LABEL | {"scoring_func": "softmax"}),
        ("v2_lite", V3_LABEL | {"scoring_func": "softmax", "drop": ["topk_method", "norm_topk_prob"]}),
        ("v2_groups", V3_LABEL),
        ("minimax_partial", {"rotary_dim": 32, "drop": ["rope_parameters", "partial_rotary_factor"]}),
        ("gpt_oss", {"drop": ["layer_types"]}),
        ("qwen2_window", {"drop": ["layer_types"]}),
        ("glm4_moe_lite", {"first_k_dense_replace": 1, "drop": ["mlp_layer_types"]}),
    ],
)
def test_the_keys_decide_and_not_the_label(variant, changes, device, tmp_path):
    judge = judge_of(variant)
    assert judge.error(ex.LLM(edit_config(save(judge.model, tmp_path), **changes), device)) <= judge.limit


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3", "glm4_moe", "glm4_moe_lite"])
def test_absent_routing_keys_mean_what_they_do_in_transformers(family, tmp_path):
    absent = ["routed_scaling_factor", "n_group", "topk_group", "norm_topk_prob", "topk_method"]
    edit_config(save(tiny_model(family, n_routed_experts=16), tmp_path), drop=absent)
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    ours = ex.LLM(tmp_path, "cpu").info.moe.routing
    assert ours.scale == pytest.approx(theirs.routed_scaling_factor)
    assert (ours.groups, ours.top_groups) == (theirs.n_group or 1, theirs.topk_group or 1)
    assert ours.normalize == theirs.norm_topk_prob


def test_an_absent_correction_bias_is_zero(device, tmp_path):
    model = tiny_model("deepseek_v3")
    model.model.layers[1].mlp.gate.e_score_correction_bias.zero_()
    with_zeros = ex.LLM(save(model, tmp_path), device).logits(BATCHES[1][0])
    with edit_tensors(tmp_path) as tensors:
        del tensors["model.layers.1.mlp.gate.e_score_correction_bias"]
    with pytest.warns(UserWarning, match="e_score_correction_bias"):
        assert np.array_equal(ex.LLM(tmp_path, device).logits(BATCHES[1][0]), with_zeros)


def to_fp8(x, block_rows):
    """Codes, scales and decoded values, for blocks of `block_rows` by 128."""
    rows, cols = x.shape
    blocks = torch.nn.functional.pad(x, (0, -cols % 128, 0, -rows % block_rows))
    scales = blocks.unflatten(1, (-1, 128)).unflatten(0, (-1, block_rows)).abs().amax((1, 3)) / 448
    spread = scales.repeat_interleave(block_rows, 0).repeat_interleave(128, 1)[:rows, :cols].clamp(min=1e-30)
    codes = (x / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


class Fp8Activations(torch.overrides.TorchFunctionMode):
    """Makes transformers round the inputs of a model's FP8 matrices, as the GPU does."""

    def __init__(self, model):
        super().__init__()
        self.addresses = {
            matrix.data_ptr()
            for name, weight in model.named_parameters()
            if "_proj" in name and "kv_b_proj" not in name and weight.ndim > 1
            for matrix in weight.view(-1, *weight.shape[-2:])
        }

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and args[1].data_ptr() in self.addresses:
            args = (to_fp8(args[0].flatten(0, -2), 1)[2].view(args[0].shape), *args[1:])
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("stored", [True, False], ids=["checkpoint", "while_loading"])
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("deepseek_v3", {"kv_lora_rank": 512, "intermediate_size": 10944, "moe_intermediate_size": 320}),
        ("qwen2_moe", {}),
    ],
    ids=["deepseek_v3", "qwen2_moe"],
)
def test_block_fp8_with_ragged_widths(family, overrides, stored, device, tmp_path, record_property):
    ours, theirs = save(tiny_model(family, **overrides), tmp_path / "ours"), tmp_path / "theirs"
    shutil.copytree(ours, theirs)
    with edit_tensors(ours) as tensors, edit_tensors(theirs) as decoded:
        for name, weight in list(tensors.items()):
            if "_proj" in name and weight.ndim == 2 and (stored or "kv_b_proj" not in name):
                weight[:128, 128:] *= 2  # so that a misplaced scale shows
                weight[128:, :128] /= 2
                codes, scales, decoded[name] = to_fp8(weight, 128)
                if stored:
                    tensors |= {name: codes, name + "_scale_inv": scales}
    if stored:
        edit_config(ours, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    model = transformers.AutoModelForCausalLM.from_pretrained(theirs, experts_implementation="eager")
    judge = Judge(model)
    with Fp8Activations(model):
        gpu_limit = 1.5 * relative_error(their_logits(model), judge.expected)

    llm = ex.LLM(ours, device, quantize=None if stored else "fp8")
    error = judge.error(llm)
    record_property("errors", (error, judge.limit, gpu_limit))
    assert llm.info.bytes_by_format["fp8"] > llm.info.bytes_by_format["bf16"]
    assert error <= (judge.limit if device == "cpu" else gpu_limit)


def test_a_trained_model_agrees_with_transformers(device, tmp_path, record_property):
    text = list(b"A router sends each word to a few experts, and their answers are weighed and summed. " * 2)
    torch.manual_seed(0)
    model = tiny_model("deepseek_v2", q_lora_rank=None, n_routed_experts=4, num_experts_per_tok=2)
    optimizer = torch.optim.Adam(model.requires_grad_().parameters(), lr=3e-3)
    for _ in range(50):
        batch = torch.tensor([text[start : start + 64] for start in [0, *torch.randint(85, (2,)).tolist()]])
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for parameter in model.requires_grad_(False).parameters():
        parameter.copy_(parameter.bfloat16())
    expected = model(torch.tensor([text[:64]])).logits[0]
    assert expected.argmax(-1).tolist()[15:-1] == text[16:64], "the model has not learnt its sentence"

    for quantize in [None, "fp8"]:
        llm = ex.LLM(save(model, tmp_path), device, quantize)
        assert llm.generate([text[:16]], ex.SamplingParams(48))[0].outputs[0].token_ids == text[16:64]
        if quantize is None:
            error = relative_error(llm.logits(text[:64]), expected)
            record_property("errors", error)
            assert error <= 0.02


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_full_size_v2_lite_generates_with_one_copy_of_its_weights(quantize, tmp_path, record_property):
    config = {
        "model_type": "deepseek_v2",
        "vocab_size": 102400,
        "hidden_size": 2048,
        "max_position_embeddings": 163840,
        "num_hidden_layers": 27,
        "first_k_dense_replace": 1,
        "intermediate_size": 10944,
        "n_routed_experts": 64,
        "num_experts_per_tok": 6,
        "n_shared_experts": 2,
        "moe_intermediate_size": 1408,
        "num_attention_heads": 16,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rope_scaling": DEEPSEEK_YARN | {"factor": 40, "original_max_position_embeddings": 4096},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    with free_memory_samples() as free:
        llm = ex.LLM(tmp_path, "cuda", quantize, max_context=512, random_weights=True)
    prompts = [[1, 2, 3], BATCHES[0][0].tolist()]
    params = ex.SamplingParams(max_tokens=32, logprobs=0)
    first = llm.generate(prompts, params)
    llm.flush_cache()  # a prefix hit would change the batch, and so its bits
    second = llm.generate(prompts, params)
    free.append(torch.cuda.mem_get_info()[0])
    assert first == second
    assert all(len(each.outputs[0].logprobs) == 32 and min(each.outputs[0].logprobs) > -12 for each in first)

    assert llm.info.weight_bytes == pytest.approx(16.3e9 if quantize else 31.5e9, rel=0.02)
    overhead = free[0] - min(free) - llm.info.weight_bytes - llm.cache_bytes
    record_property("overhead_bytes", overhead)
    assert overhead < 3 * 2**30  # scratch, staging, kernels and graphs


@contextlib.contextmanager
def free_memory_samples():
    """Yields a list of samples of the GPU's free bytes, which grows while the block runs."""
    gc.collect()
    samples = [torch.cuda.mem_get_info()[0]]
    done = threading.Event()

    def watch():
        while not done.wait(0.002):
            samples.append(torch.cuda.mem_get_info()[0])

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()
