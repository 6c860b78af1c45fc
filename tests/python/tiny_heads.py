"""Multi-token-prediction heads for the tiny models, made of transformers' own layers."""

import copy
import json
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from tiny_models import deepseeks_name, edit_config, edit_tensors, save, tiny_model

_DEEPSEEK = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
_QWEN = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
# What makes a model of the family into its head's layers and last norm.
_BODIES = {
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "deepseek_v4": {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0},
    "glm4_moe": _DEEPSEEK,
    "glm4_moe_lite": {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"]},
    "glm5_next_text": _QWEN | {"mlp_layer_types": ["sparse"], "indexer_types": ["full"]},
    "glm_moe_dsa": _DEEPSEEK | {"indexer_types": ["full"]},
    "nemotron_h": {"num_hidden_layers": 2, "layers_block_type": ["full_attention", "moe"]},
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN,
    "qwen3_next": _QWEN,
    "qwen4_exp_text": _QWEN | {"ple_layer_ids": []},
}
FAMILIES = list(_BODIES)
WIDE = ["deepseek_v4", "qwen4_exp_text"]
STREAMS = 4


def decoder_of(model):
    return getattr(model.base_model, "language_model", model.base_model)


class _PlainResidual(torch.nn.Module):
    """In place of a hyper-connection, it keeps all the streams equal."""

    def forward(self, streams):
        return torch.ones(streams.shape[:-1]), torch.eye(STREAMS), streams[..., 0, :]


class Head(torch.nn.Module):
    def __init__(self, model, seed=1, **overrides):
        super().__init__()
        config = model.config.get_text_config()
        self.family, self.depth = config.model_type, config.num_hidden_layers
        self.body = tiny_model(self.family, seed, **(overrides | _BODIES[self.family]))
        self.add_inputs(config.hidden_size, torch.Generator().manual_seed(seed))
        if self.family == "glm5_next_text":
            layer = decoder_of(self.body).layers[0]
            layer.attn_hc = layer.ffn_hc = _PlainResidual()

    def add_inputs(self, width, generator):
        decoder = decoder_of(self.body)
        norm = decoder.norm_f if self.family == "nemotron_h" else decoder.norm
        self.enorm, self.hnorm = copy.deepcopy(norm), copy.deepcopy(norm)
        for own in (self.enorm, self.hnorm):
            own.weight.copy_(norm.weight[torch.randperm(width, generator=generator)])
        self.eh_proj = _projection(2 * width, width, generator)

    def forward(self, embedded, hidden):
        """Each position has the model's hidden state there, and the embedding of the token after it."""
        joined = torch.cat([self.enorm(embedded), self.hnorm(hidden)], dim=-1)
        return self.states_of(self.body, inputs_embeds=self.eh_proj(joined))

    def states_of(self, model, **inputs):
        return decoder_of(model)(**inputs, use_cache=False).last_hidden_state

    def ending(self, states):
        return states

    def draft_logits(self, model, tokens, drafts):
        """[drafts, vocabulary]. Each draft is fed back, with the head's own last state."""
        ids = torch.tensor([tokens + drafts])
        hidden = self.states_of(model, input_ids=ids[:, : len(tokens) - 1])
        for _ in drafts:
            states = self(model.get_input_embeddings()(ids[:, 1 : hidden.shape[1] + 1]), hidden)
            hidden = torch.cat([hidden, states[:, -1:]], dim=1)
        return model.lm_head(self.ending(hidden[:, -len(drafts) :]))[0]

    def saved_body(self):
        with tempfile.TemporaryDirectory() as folder:
            return safetensors.torch.load((save(self.body, Path(folder)) / "model.safetensors").read_bytes())

    def tensors(self):
        """As the family's makers spell them."""
        if self.family.startswith("qwen"):
            layers, first, norm = "mtp.layers.", 0, "mtp.norm"
            inputs = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc"]
        else:
            nemotron = self.family == "nemotron_h"
            root = "model.language_model" if self.family == "glm5_next_text" else "model"
            layers, first = ("mtp.layers.", 0) if nemotron else (f"{root}.layers.", self.depth)
            norm = "mtp.layers.1.final_layernorm" if nemotron else f"{layers}{first}.shared_head.norm"
            inputs = [f"{layers}{first}.{name}" for name in ("enorm", "hnorm", "eh_proj")]
        modules = zip(inputs, (self.enorm, self.hnorm, self.eh_proj), strict=True)
        tensors = {f"{name}.weight": module.weight.detach() for name, module in modules}
        for name, tensor in self.saved_body().items():
            if ".layers." in name:
                index, rest = name.split(".layers.")[1].split(".", 1)
                tensors[f"{layers}{first + int(index)}.{rest}"] = tensor
            elif name.endswith(("model.norm.weight", ".norm_f.weight")):
                tensors[f"{norm}.weight"] = tensor
        return tensors


class WideHead(Head):
    """Its states are the streams of a wide residual, as the last layer leaves them."""

    def add_inputs(self, width, generator):
        layer = decoder_of(self.body).layers[0]
        is_v4 = self.family == "deepseek_v4"
        norm = type(layer.input_layernorm if is_v4 else layer.self_attn.q_norm)
        self.enorm, self.hnorm = norm(width), norm(width if is_v4 else STREAMS * width)
        for own in (self.enorm, self.hnorm):
            gains = own.weight + 0.2 * torch.randn(own.weight.shape, generator=generator)
            own.requires_grad_(False).weight.copy_(gains.detach().bfloat16())
        self.e_proj, self.h_proj = (_projection(width, width, generator) for _ in range(2))

    def forward(self, embedded, hidden):
        streams = self.hnorm(hidden).reshape(*embedded.shape[:2], STREAMS, -1)
        streams = self.h_proj(streams) + self.e_proj(self.enorm(embedded)).unsqueeze(2)
        start = streams.reshape(hidden.shape)
        with decoder_of(self.body).layers[0].register_forward_pre_hook(lambda _, args: (start, *args[1:])):
            return self.states_of(self.body, inputs_embeds=embedded)

    def states_of(self, model, **inputs):
        seen = []
        with decoder_of(model).layers[-1].register_forward_hook(lambda _, __, streams: seen.append(streams)):
            super().states_of(model, **inputs)
        return seen[0]

    def ending(self, states):
        decoder = decoder_of(self.body)
        if self.family == "deepseek_v4":
            return decoder.norm(decoder.hc_head(states))
        return decoder.hyper_connection_mixer(states)

    def tensors(self):
        if self.family == "deepseek_v4":
            prefix, inputs = "mtp.0.", ["enorm", "hnorm", "e_proj", "h_proj"]
            body = {
                deepseeks_name(name).removeprefix("layers.0."): t for name, t in self.saved_body().items()
            }
        else:
            prefix = "mtp."
            inputs = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc_embedding", "fc_hidden"]
            body = {name.removeprefix("model."): tensor for name, tensor in self.saved_body().items()}
        modules = zip(inputs, (self.enorm, self.hnorm, self.e_proj, self.h_proj), strict=True)
        own = body | {f"{name}.weight": module.weight.detach() for name, module in modules}
        shared = ("embed", "head.", "lm_head.")
        return {prefix + name: tensor for name, tensor in own.items() if not name.startswith(shared)}


def _projection(inputs, outputs, generator):
    linear = torch.nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
    linear.weight.copy_((torch.randn(outputs, inputs, generator=generator) / outputs**0.5).bfloat16())
    return linear


def head_for(model, seed=1, **overrides):
    return (WideHead if model.config.model_type in WIDE else Head)(model, seed, **overrides)


def save_with_head(model, head, folder):
    with edit_tensors(save(model, folder)) as tensors:
        tensors |= head.tensors()
        if head.family == "deepseek_v3":  # whose files repeat these
            for name, source in {"embed_tokens": "model.embed_tokens", "shared_head.head": "lm_head"}.items():
                tensors[f"model.layers.{head.depth}.{name}.weight"] = tensors[f"{source}.weight"].clone()
    if head.family == "qwen3_next":  # whose configs do not announce theirs
        return folder
    announced = {"mtp_num_hidden_layers" if head.family.startswith("qwen") else "num_nextn_predict_layers": 1}
    if text_config := json.loads((folder / "config.json").read_text()).get("text_config"):
        return edit_config(folder, text_config=text_config | announced)
    return edit_config(folder, **announced)
