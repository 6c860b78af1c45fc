"""The benchmark's models, block by block against transformers in float32. `-s` prints the errors.

Both sides get the same decoded weights, the same inputs and the same experts, so no error carries over.
"""

import copy
import gc
import time
import zlib
from collections import defaultdict

import numpy as np
import pytest
import torch
import transformers
from layer_reference import decode, random_matrix

import expertly as ex
from expertly.bench.presets import PRESETS, config_folder

PROMPT, DECODED = 310, 16  # decoding crosses into a new page
MODELS = [
    ("qwen3-30b-a3b", "bf16"),
    ("qwen3-30b-a3b", "fp8"),
    ("deepseek-v2-lite", "bf16"),
    ("deepseek-v2-lite", "nvfp4"),
    ("gpt-oss-20b", "mxfp4"),
]
SHRUNKEN = {
    "vocab_size": 512,
    "hidden_size": 256,
    "num_hidden_layers": 3,
    "intermediate_size": 160,
    "moe_intermediate_size": 128,
    "num_experts": 16,
    "n_routed_experts": 16,
    "num_local_experts": 16,
}
FUSED_SUFFIXES = {
    "bf16": {"weight": ""},
    "fp8": {"weight": "", "weight_scale": "_scale_inv"},
    "nvfp4": {"weight_packed": "", "weight_scale": "_weight_scale"},
    "mxfp4": {"weight_packed": "_blocks", "weight_scale": "_scales"},
}


class Parameter:
    """One of transformers' parameters, drawn from its name: the tensors of a checkpoint, and their values."""

    def __init__(self, name, shape, weight_format, device):
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        self.fused = len(shape) == 3
        self.transposed = weight_format == "mxfp4" and self.fused  # as transformers holds gpt-oss
        self.shape = (shape[0], shape[2], shape[1]) if self.transposed else shape
        self.name = name.removesuffix(".weight")
        self.expert_scales = None
        if "norm" in name or "embed_tokens" in name or name.endswith(("bias", "sinks")):
            # Large embeddings keep tokens apart through all the layers, and so spread them over the experts.
            mean, spread = (0, 8) if "embed_tokens" in name else (0 if "bias" in name else 1, 0.2)
            values = (mean + spread * torch.randn(shape, generator=generator, device=device)).bfloat16()
            self.pieces, self.stored = {"weight": values}, {name: values}
            return
        quantized = self.fused if weight_format == "mxfp4" else "_proj" in name and "kv_b_proj" not in name
        weight_format = weight_format if quantized else "bf16"
        # All the experts are drawn as one tall matrix.
        self.pieces = random_matrix(weight_format, int(np.prod(self.shape[:-1])), self.shape[-1], generator)
        if not self.fused:
            self.stored = {f"{self.name}.{suffix}": piece for suffix, piece in self.pieces.items()}
            return
        self.stored = {
            name + fused: self.pieces[suffix].unflatten(0, (shape[0], -1))
            for suffix, fused in FUSED_SUFFIXES[weight_format].items()
        }
        if weight_format == "mxfp4":
            self.stored[f"{name}_blocks"] = self.stored[f"{name}_blocks"].unflatten(-1, (-1, 16))
        if weight_format == "nvfp4":
            factors = 0.5 + torch.rand(shape[0], generator=generator, device=device)
            self.expert_scales = self.stored[f"{name}_weight_scale_2"] = factors * self.pieces.pop(
                "weight_scale_2"
            )

    def values(self):
        values = (
            decode({f".{suffix}": piece for suffix, piece in self.pieces.items()}, "")
            .float()
            .view(self.shape)
        )
        if self.expert_scales is not None:
            values *= self.expert_scales[:, None, None]
        return values.mT if self.transposed else values


def skeleton(config):
    """transformers' model, with no memory behind it."""
    options = {key: value for key, value in copy.deepcopy(config).items() if key != "quantization_config"}
    if config["model_type"] == "deepseek_v2":
        options["q_lora_rank"] = None
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**options),
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
        ).eval()


def run_engine(config, weight_format, device, model):
    """Generates from the model's random weights, and returns the tokens, their experts and their trace."""
    quantize = None if weight_format in ("bf16", "mxfp4") else weight_format
    with config_folder(config) as folder:
        llm = ex.LLM(folder, device, quantize, random_weights=True, cache_tokens=1024)
    assert llm.info.bytes_by_format.keys() == {"bf16", weight_format}
    with llm.refit() as refit:
        for name, parameter in model.named_parameters():
            refit.load(Parameter(name, parameter.shape, weight_format, device).stored)

    prompt = np.random.default_rng(0).integers(config["vocab_size"], size=PROMPT).tolist()
    params = ex.SamplingParams(DECODED + 1, temperature=1.0, seed=0, ignore_eos=True, return_experts=True)
    completion = llm.generate([prompt], params)[0].outputs[0]
    tokens = prompt + completion.token_ids[:-1]
    return tokens, completion.experts, llm.trace(tokens, [PROMPT, 1])


class RouterSwap:
    """A hook that gives transformers' router our experts, and notes where it would have chosen others."""

    def __init__(self, experts, normalizes):
        self.layers = iter(experts.unbind(1))
        self.normalizes = normalizes
        self.shortfalls = []  # of our worst expert's logit from theirs, for each token of each layer

    def __call__(self, router, inputs, outputs):
        logits, weights, ids = outputs
        ours = next(self.layers)
        same = (ours.sort().values == ids.sort().values).all(-1, keepdim=True)
        shortfall = logits.gather(-1, ids).amin(-1) - logits.gather(-1, ours).amin(-1)
        self.shortfalls.append(shortfall[~same[:, 0]])
        chosen = (
            logits.gather(-1, ours).softmax(-1) if self.normalizes else logits.softmax(-1).gather(-1, ours)
        )
        return logits, weights.where(same, chosen), ids.where(same, ours)


def compare(model, weight_format, device, tokens, trace):
    """The errors of each kind of block, as [layers, (prompt, decoded)], and the RouterSwap."""

    def fill(module, prefix):
        values = {
            name: Parameter(f"{prefix}.{name}", parameter.shape, weight_format, device).values()
            for name, parameter in module.named_parameters()
        }
        module.load_state_dict(values, assign=True)
        return module

    def note(kind, ours, theirs):
        pairs = zip(*(each.split([PROMPT, DECODED], 1) for each in (ours - theirs, theirs)), strict=True)
        errors[kind].append(torch.stack([difference.norm() / whole.norm() for difference, whole in pairs]))

    config, errors = model.config, defaultdict(list)
    swap = RouterSwap(
        torch.from_numpy(trace.experts).to(device).long(), getattr(config, "norm_topk_prob", True)
    )
    residual = fill(model.model.embed_tokens, "model.embed_tokens")(torch.tensor([tokens], device=device))
    positions = torch.arange(len(tokens), device=device)
    rope = type(model.model.rotary_emb)(config).to(device)(residual, positions[None])
    age = positions[:, None] - positions
    blocks = trace.attention_input, trace.attention_output, trace.mlp_input, trace.mlp_output
    for index, layer in enumerate(model.model.layers):
        fill(layer, f"model.layers.{index}")
        x, y, mlp_x, mlp_y = (torch.from_numpy(each[None, index]).to(device) for each in blocks)
        window = getattr(layer.self_attn, "sliding_window", None) or len(tokens)
        mask = torch.where((age >= 0) & (age < window), 0.0, -torch.inf)[None, None]
        note("attention", y, layer.self_attn(x, position_embeddings=rope, attention_mask=mask)[0])
        if router := getattr(layer.mlp, "gate", None) or getattr(layer.mlp, "router", None):
            router.register_forward_hook(swap)
        expected = layer.mlp(mlp_x)
        note("MLP", mlp_y, expected[0] if isinstance(expected, tuple) else expected)
        note("norm", x, layer.input_layernorm(residual))
        note("norm", mlp_x, layer.post_attention_layernorm(residual + y))
        residual = residual + y + mlp_y
        layer.to("meta")
    return {kind: torch.stack(each).cpu().numpy() for kind, each in errors.items()}, swap


@torch.no_grad()
def check(name, config, weight_format, device):
    start = time.perf_counter()
    model = skeleton(config)
    tokens, experts, trace = run_engine(config, weight_format, device, model)
    gc.collect()  # the engine's memory
    errors, swap = compare(model, weight_format, device, tokens, trace)
    shortfalls = torch.cat(swap.shortfalls)
    worst = ", ".join("{} {:.2%} / {:.2%}".format(kind, *each.max(0)) for kind, each in errors.items())
    print(
        f"\n{name} {weight_format} on {device}: worst error (prompt / decoded): {worst}; other experts for "
        f"{len(shortfalls)} of {trace.experts[..., 0].size} choices; {time.perf_counter() - start:.1f} s"
    )
    for kind, each in errors.items():
        limit = 0.06 if (weight_format, device) == ("fp8", "cuda") and kind != "norm" else 0.01
        assert (each <= limit).all(), f"{kind}, by layer: {each.round(4).tolist()}"
    assert len(swap.shortfalls) == trace.experts.shape[1]
    assert (shortfalls.abs() < 1e-3).all(), "the routers may differ only at a near tie"
    # Any other bits, as from a race that only a graph shows, would turn some of these thousands of choices.
    np.testing.assert_array_equal(trace.experts, experts)


@pytest.mark.parametrize(("name", "weight_format"), MODELS)
def test_shrunken(device, name, weight_format):
    config = {key: SHRUNKEN.get(key, value) for key, value in PRESETS[name].items()}
    check(name, config, weight_format, device)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize(("name", "weight_format"), MODELS)
def test_full_size(name, weight_format):
    try:
        check(name, PRESETS[name], weight_format, "cuda")
    finally:
        torch.cuda.empty_cache()  # the next engine needs nearly all of the memory
