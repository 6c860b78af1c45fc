"""Small transformers models of each family, with weights that make every part of the maths matter."""

import contextlib
import copy
import json

import numpy as np
import safetensors.torch
import torch
import transformers
from kimi_k3 import KimiK3

VOCABULARY = 288  # holds the 260 ids of `write_byte_tokenizer`

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 160,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_GROUPED = {"head_dim": 64}
_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 64,
    "v_head_dim": 64,
}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3}
_QWEN = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 96, "intermediate_size": 224}
_DEEPSEEK = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_shared_experts": 1,
    "moe_intermediate_size": 96,
    "intermediate_size": 224,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
}
_FIRST_DENSE = {"first_k_dense_replace": 1}
# With few heads many scores are zero, and transformers breaks their ties by no rule.
_INDEXER = {"index_topk": 96, "index_n_heads": 16}
_ALTERNATING = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
_DELTA_NET = _ALTERNATING | {
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 64,
}
_QWEN_SHARED = _QWEN | {"shared_expert_intermediate_size": 160}
QWEN4 = (
    _DELTA_NET
    | _QWEN_SHARED
    | {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
        "output_gate_type": "sigmoid",
        "hc_lowrank": 24,
        "ple_layer_ids": [3],
        "ple_embed_dim": 96,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 100,
        "split_ngram_parts": 4,
        "eos_token_id": 257,  # that of `write_byte_tokenizer`
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_compress_ratio": 4,
        "indexer_budget": 512,  # every token; test_qwen4.py has a small one
    }
)

_CONFIGS = {
    "deepseek_v2": _LATENT | _DEEPSEEK | _FIRST_DENSE,
    "deepseek_v3": _LATENT | _DEEPSEEK | _FIRST_DENSE,
    "deepseek_v32": _LATENT | _DEEPSEEK | _FIRST_DENSE | _INDEXER,
    "deepseek_v4": _DEEPSEEK
    | _INDEXER
    | {
        "num_hidden_layers": 3,
        "compress_ratios": [0, 4, 128],
        "num_hash_layers": 1,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "qk_rope_head_dim": 32,
        "q_lora_rank": 96,
        "o_groups": 2,
        "o_lora_rank": 128,
        "sliding_window": 12,
        "index_topk": 24,
        "intermediate_size": 96,  # another name for its experts' width
        "swiglu_limit": 2.0,  # lower than the real limit, so that it bites
    },
    "gemma4_text": _GROUPED
    | {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "sliding_window": 12,
        "global_head_dim": 512,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 96,
        "intermediate_size": 224,
        "final_logit_softcapping": 3.0,  # lower than the real cap, so that it bites
    },
    "glm4_moe": _GROUPED | _DEEPSEEK | _FIRST_DENSE,
    "glm4_moe_lite": _LATENT | _DEEPSEEK,
    "glm5_next_text": _LATENT
    | _DEEPSEEK
    | _INDEXER
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "full_attention"],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "qk_rope_head_dim": 0,
        "index_kpool": 4,
        "linear_num_heads": 2,
        "swiglu_limit": 2.0,
    },
    "glm_moe_dsa": _LATENT
    | _DEEPSEEK
    | _FIRST_DENSE
    | _INDEXER
    | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    "gpt_oss": _GROUPED | _EXPERTS | {"sliding_window": 12},
    "granitemoe": _EXPERTS
    | {
        "hidden_size": 256,
        "embedding_multiplier": 2.0,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.1,
        "logits_scaling": 1.5,
    },
    "granitemoehybrid": _EXPERTS
    | _ALTERNATING
    | {
        "hidden_size": 256,
        "shared_intermediate_size": 128,
        "mamba_n_heads": 8,
        "mamba_d_state": 128,
        "mamba_chunk_size": 32,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.1,
    },
    "kimi_k3": _LATENT
    | {
        "model_type": "kimi_linear",
        "num_hidden_layers": 3,
        "attn_res_block_size": 2,
        "rms_norm_eps": 1e-5,
        "linear_attn_config": {
            "full_attn_layers": [2],
            "num_heads": 2,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
            "gate_lower_bound": -5.0,
            "use_full_rank_gate": True,
        },
        "mla_use_output_gate": True,
        "hidden_act": "situ",
        "activation_situ_beta": 2.0,  # lower than the real caps, so that they bite
        "activation_situ_linear_beta": 3.0,
        "first_k_dense_replace": 1,
        "num_experts": 8,
        "num_experts_per_token": 3,
        "num_shared_experts": 2,
        "moe_intermediate_size": 96,
        "routed_expert_hidden_size": 128,
        "latent_moe_use_norm": True,
        "routed_scaling_factor": 1.0,
    },
    "kimi_linear": _LATENT
    | _ALTERNATING
    | _EXPERTS
    | {"moe_intermediate_size": 96, "linear_num_heads": 2, "routed_scaling_factor": 1.5},
    "laguna": _GROUPED
    | _QWEN_SHARED
    | {
        "layer_types": ["full_attention", "sliding_attention"],
        "num_attention_heads_per_layer": [4, 6],
        "sliding_window": 12,
        "moe_routed_scaling_factor": 1.5,
    },
    "llama": _GROUPED,
    "minimax_m2": _GROUPED | _EXPERTS,
    "mixtral": _GROUPED | _EXPERTS,
    "nemotron_h": _GROUPED
    | _DEEPSEEK
    | {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp", "linear_attention"],
        "num_hidden_layers": 5,
        "mamba_num_heads": 4,
        "n_groups": 2,
        "chunk_size": 32,
        "moe_shared_expert_intermediate_size": 160,
        "time_step_min": 1e-12,  # transformers 5.17 alone clamps a prompt's time steps to it
    },
    "olmoe": {"hidden_size": 256, "num_experts": 8, "num_experts_per_tok": 3},
    "qwen2_moe": _GROUPED | _QWEN_SHARED,
    "qwen3": _GROUPED,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _QWEN_SHARED,
    "qwen3_moe": _GROUPED | _QWEN | {"norm_topk_prob": True},
    "qwen3_next": _DELTA_NET | _QWEN_SHARED,
    "qwen4_exp_text": QWEN4,
}
FAMILIES = list(_CONFIGS)
_TOWER = dict.fromkeys(
    ["hidden_size", "intermediate_size", "out_hidden_size", "projection_intermediate_size"], 32
)
RECURRENT = ["granitemoehybrid", "kimi_k3", "kimi_linear", "nemotron_h", "qwen3_5_moe_text", "qwen3_next"]
RECURRENT += ["qwen4_exp_text", "glm5_next_text"]
DENSE = ["llama", "qwen3", "qwen3_5_text"]
_ZERO_CENTRED = ("qwen3_5", "qwen3_next", "qwen4")


def tiny_config(family, **overrides):
    if family == "gemma4_text" and "num_experts_per_tok" in overrides:
        overrides["top_k_experts"] = overrides.pop("num_experts_per_tok")
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(_COMMON | _CONFIGS[family] | overrides))


def tiny_model(family, seed=0, **config_overrides):
    """A float32 model in eval mode, or for Kimi K3 a float64 one. BF16 holds each of its weights exactly."""
    if family == "kimi_k3":
        return randomized(KimiK3(copy.deepcopy(_COMMON | _CONFIGS[family] | config_overrides)), seed)
    config, kind = tiny_config(family, **config_overrides), transformers.AutoModelForCausalLM
    if family == "glm5_next_text":  # transformers has no model of its text alone
        tower = _TOWER | {"depth": 1, "num_heads": 2}
        config = transformers.AutoConfig.for_model("glm5_next", text_config=config, vision_config=tower)
        kind = transformers.AutoModelForImageTextToText
    model = kind.from_config(
        config,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
    )
    return randomized(model, seed)


def randomized(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            ranks = torch.rand(len(tensor), model.config.n_routed_experts, generator=generator).argsort()
            tensor.copy_(ranks[:, : tensor.shape[1]])
        if not tensor.is_floating_point():
            continue
        mean, spread = distribution(name, tensor, model.config)
        tensor.copy_((mean + spread * torch.randn(tensor.shape, generator=generator)).bfloat16())
    return model.eval().requires_grad_(False)


def distribution(name, tensor, config):
    """The mean and the spread of a tensor's values."""
    if config.model_type.startswith("gemma4"):  # whose attention has no scale, and whose embedding has one
        if name.endswith("q_norm.weight"):
            return len(tensor) ** -0.5, 0.2 * len(tensor) ** -0.5
        if "embed_tokens" in name:
            return 0, tensor.shape[-1] ** -0.5
        if name.endswith("router.scale"):
            return len(tensor) ** 0.5, 0.2 * len(tensor) ** 0.5
        if name.endswith(("per_expert_scale", "layer_scalar")):
            return 1, 0.2
    if "norm" in name:
        zero_centred = config.model_type.startswith(_ZERO_CENTRED) and "linear_attn" not in name
        return (0 if zero_centred else 1), 0.2
    if name.endswith("dt_bias"):  # so that a state remembers tens of tokens
        return -3, 1
    if name.endswith(("A_log", ".D")):
        return 0, 0.5
    if name.endswith("res_proj.weight"):  # so that no one vector takes over an attention residual
        return 0, 0.5 * tensor.shape[-1] ** -0.5
    if name.endswith("block_inject_weight.weight"):  # the model divides its product by the four streams
        return 0, 4 * tensor.shape[-1] ** -0.5
    if name.endswith(("position_bias", "compress_ape", "hc.base", "hc_base")):
        return 0, 1
    if name.endswith("sinks"):
        return 1, 1
    if name.endswith("e_score_correction_bias"):
        return 0, 0.3
    if name.endswith("bias"):
        return 0, 0.2
    if "embed_tokens" in name or "embedding" in name:
        return 0, 1
    transposed = config.model_type == "gpt_oss" and tensor.ndim == 3
    return 0, tensor.shape[1 if transposed else -1] ** -0.5


def with_indexer_channels_moved(model, width, first, count):
    """A copy whose indexers' queries and keys have `count` channels reordered alike, the even ones first.
    That changes no product, unless RoPE turns those channels: then it pairs the wrong ones."""
    order = torch.arange(width)
    order[first : first + count] = first + torch.arange(count).view(-1, 2).T.flatten()
    moved = copy.deepcopy(model)
    for name, weight in moved.named_parameters():
        if ".indexer." in name and "weights_proj" not in name:
            rows = weight.data.T if name.endswith("position_bias") else weight.data
            rows.copy_(rows.unflatten(0, (-1, width))[:, order].flatten(0, 1))
    return moved


def save(model, folder, **options):
    """`options` are those of save_pretrained. Experts are spelt as their makers publish them by default."""
    transformers.utils.logging.disable_progress_bar()
    model.save_pretrained(folder, **options)
    if type(model).__name__ == "KimiLinearForCausalLM":  # it gives its dense MLP the name of its MoE blocks
        with edit_tensors(folder) as tensors:
            for name in [name for name in tensors if ".0.block_sparse_moe." in name]:
                tensors[name.replace("block_sparse_moe", "mlp")] = tensors.pop(name)
    return folder


def deepseeks_name(saved):
    """transformers does not quite restore DeepSeek-V4's names as it saves."""
    name = saved.removeprefix("model.").replace("embed_tokens", "embed").replace("lm_head", "head")
    return name.replace("hc_head.hc_", "hc_head_").replace("attn.norm", "attn.kv_norm")


def relative_error(actual, expected):
    """The L2 norm of the difference, over that of `expected`."""
    actual, expected = (
        each.detach().cpu().double().numpy() if torch.is_tensor(each) else np.asarray(each, np.float64)
        for each in (actual, expected)
    )
    assert actual.shape == expected.shape
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in drop}))
    return folder


@contextlib.contextmanager
def edit_tensors(folder, file="model.safetensors"):
    """Yields a file's tensors by name, and writes them back."""
    tensors = safetensors.torch.load((folder / file).read_bytes())
    yield tensors
    safetensors.torch.save_file(tensors, folder / file, {"format": "pt"})
