"""The benchmark's models, block by block against transformers in float32. `-s` prints the errors.

Both sides get the same decoded weights, the same inputs and the same experts, so no error carries over. Kimi
K3's judge is kimi_k3.py, in float64.
"""

import copy
import functools
import gc
import re
import time
import zlib
from collections import defaultdict

import numpy as np
import pytest
import torch
import transformers
from kimi_k3 import KimiK3
from layer_reference import decode, random_matrix
from tiny_models import distribution

import expertly as ex
from expertly import _core
from expertly.bench.presets import PRESETS, config_folder

PROMPT, DECODED = 310, 16  # beyond any window; decoding crosses into a new page
K3, QWEN4 = "kimi-k3-4-layers", "qwen3.8-flash-next"
# These need several GPUs, and one takes the layers that fit. The indexers' budgets exceed the prompt, since
# one other entry would outweigh every rounding. test_sparse.py judges the choice.
CUT_SHORT = {
    "glm-5.2": {
        "model_type": "glm_moe_dsa",
        "vocab_size": 154880,
        "hidden_size": 6144,
        "num_hidden_layers": 4,
        "max_position_embeddings": 1048576,
        "num_attention_heads": 64,
        "q_lora_rank": 2048,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "rope_theta": 8e6,
        "index_topk_freq": 4,
        "index_skip_topk_offset": 3,
        "first_k_dense_replace": 3,
        "intermediate_size": 12288,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    },
    "deepseek-v4-flash": {
        "model_type": "deepseek_v4",
        "vocab_size": 129280,
        "hidden_size": 4096,
        "num_hidden_layers": 4,
        "max_position_embeddings": 1048576,
        "num_attention_heads": 64,
        "compress_ratios": [0, 0] + [4, 128] * 21,
        "rope_scaling": {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536},
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 2048,
        "swiglu_limit": 10.0,
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": ["attn", "shared_experts"],
        },
    },
    K3: PRESETS[K3],
    # The judge holds the n-gram table in float32 on the GPU, so it has a hundredth of its rows.
    QWEN4: PRESETS[QWEN4] | {"num_hidden_layers": 4, "ngram_vocab_size_base": 200_000},
}
MODELS = [
    ("qwen3-30b-a3b", "bf16"),
    ("qwen3-30b-a3b", "fp8"),
    ("deepseek-v2-lite", "bf16"),
    ("deepseek-v2-lite", "nvfp4"),
    ("gpt-oss-20b", "mxfp4"),
    ("qwen3.5-35b-a3b", "bf16"),
    ("qwen3.5-35b-a3b", "fp8"),
    ("kimi-linear-48b-a3b", "nvfp4"),
    ("gemma-4-26b-a4b", "bf16"),
    ("laguna-xs", "bf16"),
    ("nemotron-3-nano", "bf16"),
    (K3, "mxfp4"),
    (QWEN4, "nvfp4"),
    ("glm-5.2", "fp8"),
    ("deepseek-v4-flash", "mxfp4"),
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
ALTERNATING = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
SHRUNKEN_MIXERS = {
    "qwen3.5-35b-a3b": ALTERNATING | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "kimi-linear-48b-a3b": ALTERNATING | {"linear_num_heads": 2, "num_attention_heads": 4},
    "gemma-4-26b-a4b": {"num_hidden_layers": 2, "num_attention_heads": 8, "sliding_window": 64},
    "glm-5.2": {"num_hidden_layers": 4, "num_attention_heads": 4, "q_lora_rank": 128, "index_n_heads": 4},
    "deepseek-v4-flash": {
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "o_groups": 2,
        "q_lora_rank": 128,
        "o_lora_rank": 128,
        "index_n_heads": 4,
    },
    QWEN4: ALTERNATING
    | {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "ple_layer_ids": [3],
        "ngram_vocab_size_base": 100,
        "eos_token_id": 1,
    },
    "laguna-xs": {
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "sliding_attention"],
        "num_attention_heads_per_layer": [6, 8],
        "num_key_value_heads": 1,
    },
    "nemotron-3-nano": {"hybrid_override_pattern": "ME*", "mamba_num_heads": 8},
    K3: {
        "linear_attn_config": PRESETS[K3]["linear_attn_config"] | {"full_attn_layers": [3], "num_heads": 2},
        "num_attention_heads": 4,
        "num_experts": 24,
        "routed_expert_hidden_size": 128,
    },
}
FUSED_SUFFIXES = {
    "bf16": {"weight": ""},
    "fp8": {"weight": "", "weight_scale": "_scale_inv"},
    "nvfp4": {"weight_packed": "", "weight_scale": "_weight_scale"},
    "mxfp4": {"weight_packed": "_blocks", "weight_scale": "_scales"},
}
KEPT_IN_BF16 = re.compile(
    r"\.(kv_b_proj|in_proj_[ab]|[fg]_[ab]_proj|b_proj|(key|value|index_qk)_proj|weights_proj)\."
)
DISTINCT_EXPERTS = 7
ONE_EXPERT = re.compile(r"\.experts\.(\d+)")
# Large embeddings keep tokens apart through all the layers, and so spread them over the experts, as do small
# correction biases.
SPREADS = {"embed_tokens.weight": 8, "embeddings.weight": 8, "e_score_correction_bias": 0.02, "A_log": 1.5}


class Parameter:
    """One of the judge's tensors, drawn from its name: the tensors of a checkpoint, and their values."""

    def __init__(self, name, like, config, weight_format, device):
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        shape, self.dtype = like.shape, like.dtype
        self.fused = len(shape) == 3 and ".experts." in name
        self.transposed = config.model_type == "gpt_oss" and self.fused
        self.shape = (shape[0], shape[2], shape[1]) if self.transposed else shape
        self.name = name.removesuffix(".weight")
        self.expert_scales = None
        if name.endswith("tid2eid"):
            ranks = torch.rand(
                shape[0], config.n_routed_experts, generator=generator, device=device
            ).argsort()
            self.pieces = {"weight": ranks[:, : shape[1]].contiguous()}
            self.stored = {name: self.pieces["weight"]}
            return
        if not like.is_floating_point():  # the constants of an n-gram hash
            self.pieces = {"weight": like.to(device)}
            self.stored = {name: self.pieces["weight"]}
            return
        quantizable = ".experts." in name or ("_proj" in name and weight_format != "mxfp4")
        if not quantizable or name.endswith("bias") or KEPT_IN_BF16.search(name):
            mean, spread = distribution(name, like, config)
            spread = next((own for ending, own in SPREADS.items() if name.endswith(ending)), spread)
            if config.model_type == "gemma4_text" and "embed_tokens" in name:  # which scales them up
                spread /= config.hidden_size**0.5
            values = torch.empty(shape, dtype=torch.bfloat16, device=device)
            values.normal_(mean, spread, generator=generator)
            self.pieces, self.stored = {"weight": values}, {name: values}
            return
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
        if not self.dtype.is_floating_point:  # float64 would round a hash's multipliers
            return self.pieces["weight"]
        decoded = decode({f".{suffix}": piece for suffix, piece in self.pieces.items()}, "")
        values = decoded.to(self.dtype).view(self.shape)
        if self.expert_scales is not None:
            values *= self.expert_scales[:, None, None]
        return values.mT if self.transposed else values


class Weights:
    """A model's random tensors. Drawing and decoding thousands of experts one by one would be slow. So where
    each is a module of its own, expert e is the rows from e on of a matrix that its layer shares."""

    def __init__(self, config, weight_format, device):
        self.config = config
        self.draw = functools.partial(Parameter, config=config, weight_format=weight_format, device=device)
        self.shared = functools.lru_cache(3)(self._shared)  # gate, up and down

    def _shared(self, name, rows, cols, dtype):
        tall = self.draw(name, torch.empty(rows + self.config.num_experts, cols, dtype=dtype, device="meta"))
        return tall.pieces, tall.values()

    def _of_expert(self, name, like):
        first = int(ONE_EXPERT.search(name)[1])
        pieces, values = self.shared(ONE_EXPERT.sub(".experts.all", name), *like.shape, like.dtype)
        rows, module = slice(first, first + len(like)), name.removesuffix("weight")
        return {module + suffix: piece[rows] for suffix, piece in pieces.items()}, values[rows]

    def _repeated(self, like):
        """For fused experts too large to decode at once: a stack of a few, and which one each expert is."""
        if like.ndim != 3 or self.config.model_type not in ("glm_moe_dsa", "deepseek_v4"):
            return like, None
        return like[:DISTINCT_EXPERTS], [expert % DISTINCT_EXPERTS for expert in range(len(like))]

    def stored(self, name, like):
        if ONE_EXPERT.search(name):
            return self._of_expert(name, like)[0]
        few, which = self._repeated(like)
        stored = self.draw(name, few).stored
        return (
            stored
            if few is like
            else {key: each.view(torch.uint8)[which].view(each.dtype) for key, each in stored.items()}
        )

    def values(self, name, like):
        if ONE_EXPERT.search(name):
            return self._of_expert(name, like)[1]
        few, which = self._repeated(like)
        values = self.draw(name, few).values()
        return values if few is like else values[which]


def skeleton(config):
    """The judge, with no memory behind it."""
    options = {key: value for key, value in copy.deepcopy(config).items() if key != "quantization_config"}
    options = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]) | options
    if "kv_lora_rank" in config:
        options = {"q_lora_rank": None, "num_key_value_heads": config["num_attention_heads"]} | options
    if config["model_type"] == "nemotron_h":
        options["time_step_min"] = 1e-12  # transformers 5.17 alone clamps a prompt's time steps to it
    with torch.device("meta"):
        if "attn_res_block_size" in config:
            return KimiK3(options)
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**options),
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
        )
    for module in model.modules():
        if hasattr(module, "layer_multipliers"):  # which a module works out as it is made
            narrow = type(module)(model.config, module.ngram_heads, module.layer_idx)
            module.load_state_dict(dict(narrow.named_buffers()), strict=False, assign=True)
    return model.eval()


def run_engine(config, weight_format, device, model, weights):
    """Generates from the model's random weights, and returns the tokens, their experts and their trace."""
    quantize = None if weight_format in ("bf16", "mxfp4") else weight_format
    limits = {"cache_tokens": 2048, "step_tokens": 2048, "max_sequences": 4, "memory_fraction": 1.0}
    with config_folder(config) as folder:
        llm = ex.LLM(folder, device, quantize, random_weights=True, **limits)
    assert llm.info.bytes_by_format.keys() == {"bf16", weight_format}
    with llm.refit() as refit:
        for name, tensor in model.state_dict().items():
            if name != "lm_head.weight" or not getattr(model.config, "tie_word_embeddings", False):
                refit.load(weights.stored(name, tensor))

    length = PROMPT + config.get("sliding_window", 0)
    prompt = np.random.default_rng(0).integers(config["vocab_size"], size=length).tolist()
    params = ex.SamplingParams(DECODED + 1, temperature=1.0, seed=0, ignore_eos=True, return_experts=True)
    completion = llm.generate([prompt], params)[0].outputs[0]
    tokens = prompt + completion.token_ids[:-1]
    return tokens, completion.experts, llm.trace(tokens, [length, 1])


class RouterSwap:
    """A hook that gives the judge's router our experts, and notes where it would have chosen others."""

    def __init__(self, experts, normalizes):
        self.layers = iter(experts.unbind(1))
        self.normalizes = normalizes
        self.shortfalls = []  # of our worst expert's score from theirs, for each token of each layer

    def __call__(self, router, inputs, outputs):
        logits, weights, ids = outputs
        ours = next(self.layers)
        if hasattr(router, "score_fn"):  # DeepSeek-V4's, whose hash layers have no bias
            scores = router.score_fn(logits)
            ranking, chosen = scores + getattr(router, "e_score_correction_bias", 0), scores.gather(-1, ours)
        elif hasattr(router, "e_score_correction_bias"):
            ranking, chosen = (
                logits.sigmoid() + router.e_score_correction_bias,
                logits.gather(-1, ours).sigmoid(),
            )
        elif hasattr(router, "per_expert_scale"):  # Gemma's, which returns its softmax
            ranking, chosen = logits.log(), logits.gather(-1, ours)
            chosen *= router.per_expert_scale[ours] / chosen.sum(-1, keepdim=True)
        else:
            ranking, chosen = logits, logits.softmax(-1).gather(-1, ours)
        if self.normalizes and not hasattr(
            router, "per_expert_scale"
        ):  # to the same sum, which includes the router's scale
            chosen *= weights.sum(-1, keepdim=True) / chosen.sum(-1, keepdim=True)
        same = (ours.sort().values == ids.sort().values).all(-1, keepdim=True)
        shortfall = ranking.gather(-1, ids).amin(-1) - ranking.gather(-1, ours).amin(-1)
        self.shortfalls.append(shortfall[~same[:, 0]])
        return logits, weights.where(same, chosen), ids.where(same, ours)


def fill_when_called(model, weights):
    """Gives a layer its weights only while it runs. So too an expert that is a module of its own."""

    def fill(module, prefix, skipped):
        tensors = {name: like for name, like in module.state_dict().items() if not skipped.search(name)}
        values = {name: weights.values(prefix + name, like) for name, like in tensors.items()}
        module.load_state_dict(values, strict=False, assign=True)

    fill(model.model, "model.", re.compile(r"^layers\."))
    for name, module in model.named_modules():
        if re.search(r"\.(layers|experts)\.\d+$", name):
            module.register_forward_pre_hook(lambda own, _, name=name: fill(own, f"{name}.", ONE_EXPERT))
            module.register_forward_hook(lambda own, _, output: own.to("meta") and output)


def parallel_ffn(layer):
    """Gemma's layer adds its two branches itself. This passes their sum through a module with its router."""
    block = torch.nn.Identity()
    block.router = layer.router
    layer.post_feedforward_layernorm.register_forward_pre_hook(lambda _, inputs: block(*inputs))
    layer.router.proj.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16().float())  # as ours is
    return block


def blocks_of(layer):
    """Its norms, each with the block that follows, and whether that is a mixer."""
    if hasattr(layer, "mixer"):  # Nemotron's layers have one block
        return [(layer.norm, layer.mixer, "attention" in layer.block_type)]
    mixer = getattr(layer, "linear_attn", None) or layer.self_attn
    if hasattr(layer, "pre_feedforward_layernorm"):
        return [
            (layer.input_layernorm, mixer, True),
            (layer.pre_feedforward_layernorm, parallel_ffn(layer), False),
        ]
    mlp = layer.mlp or layer.block_sparse_moe
    if hasattr(layer, "attn_hyper_connection"):  # Qwen4's, whose first output is the block's input
        return [(layer.attn_hyper_connection, mixer, True), (layer.mlp_hyper_connection, mlp, False)]
    return [(layer.input_layernorm, mixer, True), (layer.post_attention_layernorm, mlp, False)]


def compare(model, device, tokens, trace):
    """The errors of each kind of block, as [layers, (prompt, decoded)], and the RouterSwap."""

    def note(kind, ours, theirs):
        pairs = zip(*(each.tensor_split([-DECODED], 1) for each in (ours - theirs, theirs)), strict=True)
        errors[kind].append(torch.stack([difference.norm() / whole.norm() for difference, whole in pairs]))

    def judge_and_replace(module, kind, ours):
        def hook(module, inputs, output):
            theirs, *rest = output if isinstance(output, tuple) else [output]
            replacement = torch.from_numpy(ours[None]).to(theirs)
            note(kind, replacement, theirs)
            return (replacement, *rest) if isinstance(output, tuple) else replacement

        module.register_forward_hook(hook)

    config, errors = model.config, defaultdict(list)
    swap = RouterSwap(
        torch.from_numpy(trace.experts).to(device).long(), getattr(config, "norm_topk_prob", True)
    )
    if rope := getattr(model.model, "rotary_emb", None):
        model.model.rotary_emb = type(rope)(config).to(device)
    for module in list(model.model.layers.modules()):
        if hasattr(module, "rotary_emb"):  # DeepSeek-V4's compressors have their own
            module.register_forward_pre_hook(
                lambda own, _: setattr(own, "rotary_emb", type(rope)(config).to(device))
            )
    if config.model_type == "gemma4_text":  # as in a BF16 model
        model.model.embed_tokens.embed_scale = torch.tensor(config.hidden_size**0.5, device=device).bfloat16()
    for index, layer in enumerate(model.model.layers):
        for norm, block, mixes in blocks_of(layer):
            judge_and_replace(norm, "norm", (trace.attention_input if mixes else trace.mlp_input)[index])
            kind, outputs = (
                (type(block).__name__, trace.attention_output) if mixes else ("MLP", trace.mlp_output)
            )
            judge_and_replace(block, kind, outputs[index])
            if router := getattr(block, "gate", None) or getattr(block, "router", None):
                router.register_forward_hook(swap)
    model.model(torch.tensor([tokens], device=device), use_cache=False)
    return {kind: torch.stack(each).cpu().numpy() for kind, each in errors.items()}, swap


@torch.no_grad()
def check(name, config, weight_format, device):
    start = time.perf_counter()
    model = skeleton(config)
    weights = Weights(model.config, weight_format, device)
    tokens, experts, trace = run_engine(config, weight_format, device, model, weights)
    gc.collect()  # the engine's memory
    fill_when_called(model, weights)
    errors, swap = compare(model, device, tokens, trace)
    shortfalls = torch.cat(swap.shortfalls)
    worst = ", ".join(
        f"{kind} {' / '.join(f'{e:.2%}' for e in each.max(0))}" for kind, each in errors.items()
    )
    print(
        f"\n{name} {weight_format} on {device}, {config['num_hidden_layers']} layers: worst error (prompt / "
        f"decoded): {worst}; other experts for {len(shortfalls)} of {trace.experts[..., 0].size} choices; "
        f"{time.perf_counter() - start:.1f} s"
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
    config = {key: SHRUNKEN.get(key, value) for key, value in (PRESETS | CUT_SHORT)[name].items()}
    check(name, config | SHRUNKEN_MIXERS.get(name, {}), weight_format, device)


def with_the_layers_that_fit(config):
    room = torch.cuda.mem_get_info()[0] - (12 << 30)  # scratch, and the largest tensor of the refit
    while True:
        deeper = config | {"num_hidden_layers": config["num_hidden_layers"] + 1}
        with config_folder(deeper) as folder:
            if _core.inspect(folder, None).weight_bytes > room:
                return config
        config = deeper


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize(("name", "weight_format"), MODELS)
def test_full_size(name, weight_format):
    gc.collect()
    torch.cuda.empty_cache()  # the engine needs nearly all of the memory
    config = with_the_layers_that_fit(CUT_SHORT[name]) if name in CUT_SHORT else PRESETS[name]
    try:
        check(name, config, weight_format, "cuda")
    finally:
        gc.collect()
        torch.cuda.empty_cache()
