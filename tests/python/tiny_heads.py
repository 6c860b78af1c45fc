"""Multi-token-prediction heads for the tiny models, made of transformers' own layers."""

import copy
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from tiny_models import edit_config, edit_tensors, save, tiny_model

_DEEPSEEK = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
_QWEN = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
# What makes a model of the family into its head's layers and last norm.
_BODIES = {
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "glm4_moe": _DEEPSEEK,
    "glm4_moe_lite": {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"]},
    "glm_moe_dsa": _DEEPSEEK | {"indexer_types": ["full"]},
    "nemotron_h": {"num_hidden_layers": 2, "layers_block_type": ["full_attention", "moe"]},
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN,
    "qwen3_next": _QWEN,
}
FAMILIES = list(_BODIES)


class Head(torch.nn.Module):
    def __init__(self, model, seed=1, **overrides):
        super().__init__()
        self.family, self.depth = model.config.model_type, model.config.num_hidden_layers
        self.body = tiny_model(self.family, seed, **(overrides | _BODIES[self.family]))
        decoder, width = self.body.base_model, model.config.hidden_size
        norm = decoder.norm_f if self.family == "nemotron_h" else decoder.norm
        self.enorm, self.hnorm = copy.deepcopy(norm), copy.deepcopy(norm)
        self.eh_proj = torch.nn.Linear(2 * width, width, bias=False).requires_grad_(False)
        generator = torch.Generator().manual_seed(seed)
        for own in (self.enorm, self.hnorm):
            own.weight.copy_(norm.weight[torch.randperm(width, generator=generator)])
        self.eh_proj.weight.copy_(
            (torch.randn(width, 2 * width, generator=generator) / width**0.5).bfloat16()
        )

    def forward(self, embedded, hidden):
        """Each position has the model's hidden state there, and the embedding of the token after it."""
        joined = torch.cat([self.enorm(embedded), self.hnorm(hidden)], dim=-1)
        return self.body.base_model(inputs_embeds=self.eh_proj(joined), use_cache=False).last_hidden_state

    def draft_logits(self, model, tokens, drafts):
        """[drafts, vocabulary]. Each draft is fed back, with the head's own last state."""
        ids = torch.tensor([tokens + drafts])
        hidden = model.base_model(ids[:, : len(tokens) - 1], use_cache=False).last_hidden_state
        for _ in drafts:
            states = self(model.get_input_embeddings()(ids[:, 1 : hidden.shape[1] + 1]), hidden)
            hidden = torch.cat([hidden, states[:, -1:]], dim=1)
        return model.lm_head(hidden[0, -len(drafts) :])

    def tensors(self):
        """As the family's makers spell them."""
        if self.family.startswith("qwen"):
            layers, norm = "mtp.layers.", "mtp.norm"
            inputs = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc"]
        else:
            nemotron = self.family == "nemotron_h"
            layers, first = ("mtp.layers.", 0) if nemotron else ("model.layers.", self.depth)
            norm = "mtp.layers.1.final_layernorm" if nemotron else f"{layers}{first}.shared_head.norm"
            inputs = [f"{layers}{first}.{name}" for name in ("enorm", "hnorm", "eh_proj")]
        modules = zip(inputs, (self.enorm, self.hnorm, self.eh_proj), strict=True)
        tensors = {f"{name}.weight": module.weight.detach() for name, module in modules}
        with tempfile.TemporaryDirectory() as folder:
            saved = safetensors.torch.load((save(self.body, Path(folder)) / "model.safetensors").read_bytes())
        for name, tensor in saved.items():
            if ".layers." in name:
                index, rest = name.split(".layers.")[1].split(".", 1)
                tensors[f"{layers}{int(index) + self.depth * (layers == 'model.layers.')}.{rest}"] = tensor
            elif name.endswith((".norm.weight", ".norm_f.weight")):
                tensors[f"{norm}.weight"] = tensor
        return tensors


def save_with_head(model, head, folder):
    with edit_tensors(save(model, folder)) as tensors:
        tensors |= head.tensors()
        if head.family == "deepseek_v3":  # whose files repeat these
            for name, source in {"embed_tokens": "model.embed_tokens", "shared_head.head": "lm_head"}.items():
                tensors[f"model.layers.{head.depth}.{name}.weight"] = tensors[f"{source}.weight"].clone()
    if head.family == "qwen3_next":  # whose configs do not announce theirs
        return folder
    key = "mtp_num_hidden_layers" if head.family.startswith("qwen") else "num_nextn_predict_layers"
    return edit_config(folder, **{key: 1})
