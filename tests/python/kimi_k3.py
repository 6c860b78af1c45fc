"""Kimi K3's text model, token by token, since no release of transformers has it.

Its tensors have the published names, and it is called as a transformers model is. It is meant for float64. In
BF16 it keeps norms, routing and states in float32, as transformers does. test_kimi_k3.py judges its pieces.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from torch import nn

LATENT_EPS = 1e-6


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class Norm(nn.RMSNorm):
    def forward(self, x):
        return nn.functional.rms_norm(wide(x), self.normalized_shape, wide(self.weight), self.eps).to(x.dtype)


class Mlp(nn.Module):
    def __init__(self, config, width, inner, names=("gate_proj", "up_proj", "down_proj")):
        super().__init__()
        self.caps = config.activation_situ_beta, config.activation_situ_linear_beta
        for name, shape in zip(names, [(width, inner), (width, inner), (inner, width)], strict=True):
            self.add_module(name, linear(*shape))

    def forward(self, x):
        gate_proj, up_proj, down_proj = self.children()
        gate, up = wide(gate_proj(x)), wide(up_proj(x))
        gate_cap, up_cap = self.caps
        situ = gate_cap * (gate / gate_cap).tanh() * gate.sigmoid() * up_cap * (up / up_cap).tanh()
        return down_proj(situ.to(x.dtype))


class Router(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.top_k, self.scale = config.num_experts_per_token, config.routed_scaling_factor
        self.weight = nn.Parameter(torch.empty(config.num_experts, config.hidden_size))
        self.e_score_correction_bias = nn.Buffer(torch.empty(config.num_experts))

    def forward(self, x):
        logits = wide(x) @ wide(self.weight).T
        ids = (logits.sigmoid() + self.e_score_correction_bias).topk(self.top_k).indices
        scores = logits.sigmoid().gather(-1, ids)
        return logits, self.scale * scores / scores.sum(-1, keepdim=True), ids


class LatentMoe(nn.Module):
    def __init__(self, config):
        super().__init__()
        hidden, latent = config.hidden_size, config.routed_expert_hidden_size
        inner = config.moe_intermediate_size
        self.gate = Router(config)
        self.routed_expert_down_proj = linear(hidden, latent)
        self.experts = nn.ModuleList(
            Mlp(config, latent, inner, ("w1", "w3", "w2")) for _ in range(config.num_experts)
        )
        self.routed_expert_norm = Norm(latent, config.rms_norm_eps)
        self.routed_expert_up_proj = linear(latent, hidden)
        self.shared_experts = Mlp(config, hidden, inner * config.num_shared_experts)

    def forward(self, x):
        tokens = x.flatten(0, -2)
        _, weights, ids = self.gate(tokens)
        latent = self.routed_expert_down_proj(tokens)
        total = torch.zeros_like(wide(latent))
        for expert in ids.unique().tolist():
            rows, places = torch.where(ids == expert)
            total[rows] += weights[rows, places, None] * self.experts[expert](latent[rows])
        routed = self.routed_expert_up_proj(self.routed_expert_norm(total.to(x.dtype)))
        return routed.view_as(x) + self.shared_experts(x)


class Convolution(nn.Conv1d):
    """Causal and depthwise, with SiLU."""

    def __init__(self, channels, taps):
        super().__init__(channels, channels, taps, groups=channels, bias=False)

    def forward(self, x):
        (taps,) = self.kernel_size
        windows = nn.functional.pad(wide(x), (0, 0, taps - 1, 0)).unfold(1, taps, 1)
        return nn.functional.silu((windows * self.weight[:, 0]).sum(-1)).to(x.dtype)


class DeltaAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        own, hidden = SimpleNamespace(**config.linear_attn_config), config.hidden_size
        self.heads, self.width, self.lower_bound = own.num_heads, own.head_dim, own.gate_lower_bound
        channels = self.heads * self.width
        self.q_proj, self.k_proj, self.v_proj, self.g_proj = (linear(hidden, channels) for _ in range(4))
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (
            Convolution(channels, own.short_conv_kernel_size) for _ in range(3)
        )
        self.f_a_proj, self.f_b_proj = linear(hidden, self.width), linear(self.width, channels)
        self.b_proj = linear(hidden, self.heads)
        self.dt_bias, self.A_log = (nn.Parameter(torch.empty(size)) for size in (channels, self.heads))
        self.o_norm = Norm(self.width, config.rms_norm_eps)
        self.o_proj = linear(channels, hidden)

    def forward(self, x):
        def by_head(channels):
            return wide(channels).unflatten(-1, (self.heads, self.width))

        def unit(vectors):
            return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()

        q = unit(by_head(self.q_conv1d(self.q_proj(x)))) * self.width**-0.5
        k = unit(by_head(self.k_conv1d(self.k_proj(x))))
        v = by_head(self.v_conv1d(self.v_proj(x)))
        time = by_head(self.f_b_proj(self.f_a_proj(x))) + by_head(self.dt_bias)
        decay = (self.lower_bound * (wide(self.A_log).exp()[:, None] * time).sigmoid()).exp()
        beta = wide(self.b_proj(x)).sigmoid()

        state, reads = q.new_zeros(len(x), self.heads, self.width, self.width), []  # [..., key, value]
        for t in range(x.shape[1]):
            state *= decay[:, t, :, :, None]
            surprise = v[:, t, :, None] - k[:, t, :, None] @ state
            state.addcmul_(k[:, t, :, :, None], beta[:, t, :, None, None] * surprise)
            reads.append((q[:, t, :, None] @ state)[:, :, 0])
        gated = self.o_norm(torch.stack(reads, 1)) * by_head(self.g_proj(x)).sigmoid()
        return self.o_proj(gated.flatten(-2).to(x.dtype))


class LatentAttention(nn.Module):
    """Nothing rotates: the "rope" part of a key is only what all the heads share."""

    def __init__(self, config):
        super().__init__()
        hidden, heads = config.hidden_size, config.num_attention_heads
        own, shared, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        self.heads, self.entry, self.expanded = heads, [config.kv_lora_rank, shared], [own, value]
        self.q_a_proj = linear(hidden, config.q_lora_rank)
        self.q_a_layernorm = Norm(config.q_lora_rank, LATENT_EPS)
        self.q_b_proj = linear(config.q_lora_rank, heads * (own + shared))
        self.kv_a_proj_with_mqa = linear(hidden, sum(self.entry))
        self.kv_a_layernorm = Norm(config.kv_lora_rank, LATENT_EPS)
        self.kv_b_proj = linear(config.kv_lora_rank, heads * (own + value))
        self.g_proj, self.o_proj = linear(hidden, heads * value), linear(heads * value, hidden)

    def forward(self, x):
        def by_head(channels):
            return channels.unflatten(-1, (self.heads, -1)).transpose(1, 2)

        q = by_head(self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))))
        latent, shared = self.kv_a_proj_with_mqa(x).split(self.entry, -1)
        own, v = by_head(self.kv_b_proj(self.kv_a_layernorm(latent))).split(self.expanded, -1)
        k = torch.cat([own, shared[:, None].expand(-1, self.heads, -1, -1)], -1)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(-2) * self.g_proj(x).sigmoid())


def mix(vectors, norm, direction):
    """A softmax average of the raw vectors, each scored after a norm."""
    vectors = torch.stack(vectors)
    scores = norm(wide(vectors)) @ wide(direction.weight).T
    return (scores.softmax(0) * vectors).sum(0).to(vectors.dtype)


class Layer(nn.Module):
    def __init__(self, config, index):
        super().__init__()
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.starts_block = index % config.attn_res_block_size == 0
        self.self_attention_res_norm, self.self_attention_res_proj = Norm(hidden, eps), linear(hidden, 1)
        self.input_layernorm = Norm(hidden, eps)
        attends = index + 1 in config.linear_attn_config["full_attn_layers"]
        self.self_attn = LatentAttention(config) if attends else DeltaAttention(config)
        self.mlp_res_norm, self.mlp_res_proj = Norm(hidden, eps), linear(hidden, 1)
        self.post_attention_layernorm = Norm(hidden, eps)
        dense = index < config.first_k_dense_replace
        self.mlp = Mlp(config, hidden, config.intermediate_size) if dense else None
        self.block_sparse_moe = None if dense else LatentMoe(config)

    def forward(self, saved, stream):
        x = mix([*saved, stream], self.self_attention_res_norm, self.self_attention_res_proj)
        if self.starts_block:
            saved, stream = [*saved, stream], torch.zeros_like(stream)
        stream = stream + self.self_attn(self.input_layernorm(x))
        x = mix([*saved, stream], self.mlp_res_norm, self.mlp_res_proj)
        return saved, stream + (self.mlp or self.block_sparse_moe)(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.embed_tokens = nn.Embedding(config.vocab_size, hidden)
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.num_hidden_layers))
        self.output_attn_res_norm, self.output_attn_res_proj = Norm(hidden, eps), linear(hidden, 1)
        self.norm = Norm(hidden, eps)

    def forward(self, tokens, use_cache=False):
        saved, stream = [], self.embed_tokens(tokens)
        for layer in self.layers:
            saved, stream = layer(saved, stream)
        return self.norm(mix([*saved, stream], self.output_attn_res_norm, self.output_attn_res_proj))


class KimiK3(nn.Module):
    def __init__(self, text_config):
        super().__init__()
        self.config = SimpleNamespace(**text_config)
        self.model = Decoder(self.config)
        self.lm_head = linear(self.config.hidden_size, self.config.vocab_size)
        self.double()

    def forward(self, tokens):
        return SimpleNamespace(logits=self.lm_head(self.model(tokens)))

    def save_pretrained(self, folder, save_original_format=True):
        """The published files have a prefix, and pad A_log with zeros to the width of a head."""
        tensors = {name: tensor.bfloat16() for name, tensor in self.state_dict().items()}
        config = vars(self.config)
        if save_original_format:
            width = self.config.linear_attn_config["head_dim"]
            padded = {
                name: nn.functional.pad(tensor, (0, width - len(tensor)))
                for name, tensor in tensors.items()
                if name.endswith("A_log")
            }
            tensors = {f"language_model.{name}": tensor for name, tensor in (tensors | padded).items()}
            config = {"model_type": "kimi_k3", "text_config": config}
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "config.json").write_text(json.dumps(config))
        save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
