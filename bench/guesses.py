"""How often a real model's experts can be guessed before its attention has run: python bench/guesses.py [MODEL]

The guess is the layer's own router and norm, applied to the stream that enters the layer, as the GPU's kernels make it.
"""

import sys
from typing import Any

import torch
import transformers
from perplexity import MODEL, PASSAGE


def main(name: str = MODEL) -> None:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(PASSAGE, return_tensors="pt").input_ids
    top_k = model.config.num_experts_per_tok
    streams: dict[torch.nn.Module, torch.Tensor] = {}
    for layer in model.model.layers:
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.register_forward_pre_hook(lambda module, inputs: streams.update({module: inputs[0][0]}))
    misses = []
    with torch.no_grad():
        model(tokens)
        for layer in model.model.layers:
            norm = layer.post_attention_layernorm
            router = next(
                weight for key, weight in layer.named_parameters() if "router" in key or "gate.w" in key
            )
            guessed, chosen = (
                (norm(stream) @ router.T).topk(top_k).indices
                for stream in (streams[layer.input_layernorm], streams[norm])
            )
            misses.append((chosen[:, :, None] != guessed[:, None, :]).all(-1).sum(-1).float())
    missed = torch.cat(misses)
    print(
        f"{1 - missed.mean() / top_k:.0%} of the experts were guessed, and all {top_k} in {(missed == 0).float().mean():.0%} of the layers"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
