"""Variants of each family, their expected logits, and the error that is allowed."""

import copy
import functools

import numpy as np
import torch
from tiny_models import FAMILIES, VOCABULARY, relative_error, tiny_model

# A near tie in a router can fall either way and change one token's logits a lot. Many tokens keep that
# from deciding a test, and short prompts keep attention from averaging a fault away.
_draw = np.random.default_rng(0).integers
BATCHES = [_draw(VOCABULARY, size=shape) for shape in [(1, 270), (64, 32)]]

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
DEEPSEEK_YARN = YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GROUPS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2}
WINDOW = {"use_sliding_window": True, "sliding_window": 9}
LAGUNA_ROPE = {
    "full_attention": YARN | {"attention_factor": 1.4, "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}

VARIANTS = {family: (family, {}) for family in FAMILIES} | {
    "v2_lite": (
        "deepseek_v2",
        {"q_lora_rank": None, "n_shared_experts": 2, "rope_parameters": DEEPSEEK_YARN},
    ),
    "v2_groups": ("deepseek_v2", GROUPS | {"topk_method": "group_limited_greedy"}),
    "v3_groups": ("deepseek_v3", GROUPS | {"rope_parameters": DEEPSEEK_YARN | {"mscale": 1.0}}),
    "v3_halves": ("deepseek_v3", {"rope_interleave": False, "attention_bias": True, "norm_topk_prob": False}),
    "k2": ("deepseek_v3", {"rope_parameters": DEEPSEEK_YARN | {"beta_fast": 1.0, "beta_slow": 1.0}}),
    "gemma_dense": ("gemma4_text", {"enable_moe_block": False, "tie_word_embeddings": True}),
    "gemma_values": (
        "gemma4_text",
        {"attention_k_eq_v": False, "global_head_dim": 128, "attention_bias": True},
    ),
    "glm_norms": ("glm4_moe", GROUPS | {"use_qk_norm": True, "attention_bias": True}),
    "glm_lite_wide": ("glm4_moe_lite", {"qk_nope_head_dim": 192, "v_head_dim": 256, "kv_lora_rank": 512}),
    "granite_tied": ("granitemoe", {"tie_word_embeddings": True, "attention_bias": True}),
    "granite_hybrid_dense": (
        "granitemoehybrid",
        {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_d_conv": 3},
    ),
    "laguna_s": (
        "laguna",
        {"rope_parameters": LAGUNA_ROPE, "num_attention_heads_per_layer": [12, 18], "gating": "per-element"},
    ),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "head_dim": 128}),
    "llama_biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
    "llama_linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
    "llama_gelu": ("llama", {"hidden_act": "gelu", "vocab_size": VOCABULARY + 3}),
    "minimax_partial": ("minimax_m2", {"partial_rotary_factor": 0.5}),
    "mixtral_window": ("mixtral", {"sliding_window": 9}),
    "nemotron_super": (
        "nemotron_h",
        {"n_routed_experts": 32, "num_experts_per_tok": 22, "moe_latent_size": 128, "ssm_state_size": 64},
    ),
    "olmoe_clip": ("olmoe", {"clip_qkv": 0.8}),
    "qwen2_window": ("qwen2_moe", WINDOW | {"decoder_sparse_step": 2}),
    "qwen3_5_square": ("qwen3_5_text", {"linear_num_value_heads": 6, "linear_value_head_dim": 128}),
    "qwen4_two_tables": (
        "qwen4_exp_text",
        {
            "ple_layer_ids": [1, 3],
            "ngram_size": 4,
            "ple_conv_kernel_size": 3,
            "seed": 7,
            "output_gate_type": None,
        },
    ),
    "qwen3_window": ("qwen3_moe", WINDOW | {"mlp_only_layers": [0], "rope_parameters": YARN}),
}


@torch.no_grad()
def their_logits(model):
    # A few rows at a time, since transformers' chunked recurrences make very large temporaries.
    batches = (rows for batch in BATCHES for rows in torch.tensor(batch).split(4))
    return torch.cat([model(rows).logits.flatten(0, 1) for rows in batches]).float()


def our_logits(llm):
    return np.concatenate([llm.logits(prompt) for batch in BATCHES for prompt in batch])


class Judge:
    """The limit is 2%, or 1.5 times the error of transformers' own BF16 run."""

    def __init__(self, model):
        self.model = model
        self.expected = their_logits(model)
        rounded = copy.deepcopy(model)
        for parameter in rounded.parameters():  # as from_pretrained, which keeps the buffers in float32
            parameter.data = parameter.data.bfloat16()
        self.limit = max(0.02, 1.5 * relative_error(their_logits(rounded), self.expected))

    def error(self, llm):
        return relative_error(our_logits(llm), self.expected)


@functools.cache
def judge_of(variant):
    family, overrides = VARIANTS[variant]
    return Judge(tiny_model(family, **overrides))


def median_row_error(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    return float(np.median(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)))
