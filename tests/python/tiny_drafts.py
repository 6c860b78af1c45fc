"""EAGLE-3 and DFlash drafts for the tiny models, made of transformers' Llama and Qwen3 modules."""

import copy
import json

import safetensors.torch
import torch
from tiny_models import VOCABULARY, tiny_model


def _linear(inputs, outputs):
    linear = torch.nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
    linear.weight.copy_((torch.randn(outputs, inputs) / inputs**0.5).bfloat16())
    return linear


def _norm(like, width):
    norm = type(like)(width, like.variance_epsilon).requires_grad_(False)
    norm.weight.copy_((1 + 0.2 * torch.randn(width)).bfloat16())
    return norm


def _streams(model, tokens):
    """The input of each layer, and then the output of the last, before its norm."""
    seen = []
    modules = [*model.model.layers, model.model.norm]
    hooks = [each.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])) for each in modules]
    model.model(torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return seen


class _Draft(torch.nn.Module):
    def save(self, folder):
        folder.mkdir()
        safetensors.torch.save_file(self.state_dict(), folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config))
        return folder


class Eagle(_Draft):
    """With `speculators` it is laid out as by vLLM's library of that name, and else as by SpecForge."""

    TAPS = (1, 2, 3)

    def __init__(self, speculators=False, **options):
        super().__init__()
        torch.manual_seed(0)
        body = tiny_model("llama", 3, num_hidden_layers=1).model
        width, self.options, self.rotary = body.config.hidden_size, options, body.rotary_emb
        layer, self.norm = body.layers[0], body.norm
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(layer.self_attn, name, _linear(2 * width, getattr(layer.self_attn, name).out_features))
        layer.hidden_norm = _norm(self.norm, width)
        self.fc, self.lm_head = _linear(3 * width, width), _linear(width, VOCABULARY // 2)
        kept = torch.arange(1, VOCABULARY, 2)
        self.register_buffer("d2t", kept - torch.arange(len(kept)))
        self.register_buffer("t2d", torch.arange(VOCABULARY) % 2 == 1)
        if options.get("fc_norm"):
            self.fc_norm = torch.nn.ModuleList(_norm(self.norm, width) for _ in self.TAPS)
        if options.get("norm_before_fc"):
            self.input_norm = _norm(self.norm, 3 * width)

        self.config = options | {"draft_vocab_size": len(kept)}
        if speculators:
            self.layers, self.embed_tokens = body.layers, body.embed_tokens
            self.config["transformer_layer_config"] = body.config.to_dict()
            self.config["eagle_aux_hidden_state_layer_ids"] = self.TAPS
        else:
            self.midlayer = layer
            self.config |= body.config.to_dict()
            self.config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in self.TAPS]}

    def forward(self, embedded, hidden):
        layer = self.midlayer if hasattr(self, "midlayer") else self.layers[0]
        length, normed = hidden.shape[1], layer.hidden_norm(hidden)
        mixed, _ = layer.self_attn(
            torch.cat([layer.input_layernorm(embedded), normed], dim=-1),
            position_embeddings=self.rotary(hidden, torch.arange(length)[None]),
            attention_mask=torch.full((1, 1, length, length), -torch.inf).triu(1),
        )
        stream = mixed + (normed if self.options.get("norm_before_residual") else hidden)
        return stream + layer.mlp(layer.post_attention_layernorm(stream))

    def draft_logits(self, model, tokens, drafts):
        streams = _streams(model, tokens[:-1])
        norms = getattr(self, "fc_norm", [torch.nn.Identity()] * 3)
        taps = torch.cat([norm(streams[tap]) for norm, tap in zip(norms, self.TAPS, strict=True)], dim=-1)
        hidden = self.fc(getattr(self, "input_norm", torch.nn.Identity())(taps))
        embedded = getattr(self, "embed_tokens", model.model.embed_tokens)(torch.tensor([tokens + drafts]))
        logits = torch.full((len(drafts), VOCABULARY), -torch.inf)
        for row in logits:
            state = self(embedded[:, 1 : hidden.shape[1] + 1], hidden)[:, -1:]
            row[self.t2d] = self.lm_head(self.norm(state))[0, 0]
            hidden = torch.cat(
                [hidden, self.norm(state) if self.options.get("norm_output") else state], dim=1
            )
        return logits


class Dflash(_Draft):
    LAYERS, MASK = (0, 2), 280  # whose outputs it reads

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        body = tiny_model("qwen3", 4, num_key_value_heads=1).model
        width = body.config.hidden_size
        self.layers, self.norm, self.rotary = body.layers, body.norm, body.rotary_emb
        self.fc, self.hidden_norm = _linear(2 * width, width), _norm(self.norm, width)
        self.config = copy.deepcopy(body.config.to_dict()) | {"block_size": 6, "num_target_layers": 3}
        self.config["dflash_config"] = {"mask_token_id": self.MASK, "target_layer_ids": self.LAYERS}

    def draft_logits(self, model, tokens, drafts):
        """Attention has no mask here, and what it makes of the context's own queries is dropped."""
        streams = _streams(model, tokens[:-1])
        context = self.hidden_norm(self.fc(torch.cat([streams[i + 1] for i in self.LAYERS], dim=-1)))
        block = model.model.embed_tokens(torch.tensor([[tokens[-1]] + [self.MASK] * len(drafts)]))
        angles = self.rotary(block, torch.arange(len(tokens + drafts))[None])
        for layer in self.layers:
            both = torch.cat([context, layer.input_layernorm(block)], dim=1)
            mixed, _ = layer.self_attn(both, position_embeddings=angles, attention_mask=None)
            block = block + mixed[:, len(tokens) - 1 :]
            block = block + layer.mlp(layer.post_attention_layernorm(block))
        return model.lm_head(self.norm(block))[0, 1:]
