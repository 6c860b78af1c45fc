"""DeepSeek-V2-Lite in ModelOpt's NVFP4: a V3 class name, no correction bias, and kv_b_proj left in BF16."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from published import LAYOUTS, encode_all, swiglu_experts, transformers_logits, write_tensors
from safetensors.torch import save_file
from tiny_models import relative_error

import expertly as ex

NVFP4 = LAYOUTS["modelopt-nvfp4"]
FULL = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "vocab_size": 102400,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 27,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "norm_topk_prob": False,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 0.707,
        "mscale_all_dim": 0.707,
    },
    "tie_word_embeddings": False,
}
SMALL = FULL | {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 320,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 2,
    "n_routed_experts": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
TOKENS = list(range(3, 250, 7))


def layer_shapes(config, sparse):
    hidden, heads, inner = (
        config[k] for k in ("hidden_size", "num_attention_heads", "moe_intermediate_size")
    )
    shapes = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (heads * 192, hidden),
        "self_attn.kv_a_proj_with_mqa": (576, hidden),
        "self_attn.kv_a_layernorm": (512,),
        "self_attn.kv_b_proj": (heads * 256, 512),
        "self_attn.o_proj": (hidden, heads * 128),
    }
    mlps = {"mlp": config["intermediate_size"]}
    if sparse:
        shapes["mlp.gate"] = (config["n_routed_experts"], hidden)
        mlps = {f"mlp.experts.{e}": inner for e in range(config["n_routed_experts"])}
        mlps["mlp.shared_experts"] = 2 * inner
    for name, width in mlps.items():
        shapes |= {f"{name}.{part}_proj": (width, hidden) for part in ("gate", "up")}
        shapes[f"{name}.down_proj"] = (hidden, width)
    return shapes


def write_checkpoint(folder, config, device):
    """A shard for each layer; the sparse ones repeat one set of weights. Returns the decoded tensors."""
    generator = torch.Generator(device).manual_seed(0)

    def random(shape):
        noise = torch.randn(shape, generator=generator, device=device)
        return (noise * shape[1] ** -0.5 if len(shape) == 2 else 1 + noise / 5).bfloat16()

    def encoded(shapes):
        tensors = {f"{name}.weight": random(shape) for name, shape in shapes.items()}
        stored, values = encode_all(tensors, NVFP4.encode, lambda name: "kv_b_proj" in name)
        return {name: tensor.contiguous().cpu() for name, tensor in stored.items()}, values

    table = (config["vocab_size"], config["hidden_size"])
    shards = {"": encoded({"model.embed_tokens": table, "lm_head": table, "model.norm": table[1:]})}
    dense, sparse = (encoded(layer_shapes(config, sparse)) for sparse in (False, True))
    shards |= {f"model.layers.{i}.": sparse if i else dense for i in range(config["num_hidden_layers"])}

    files, decoded = {}, {}
    for number, (prefix, (stored, values)) in enumerate(shards.items()):
        file = f"model-{number}.safetensors"
        save_file({prefix + name: tensor for name, tensor in stored.items()}, folder / file)
        files |= {prefix + name: file for name in stored}
        decoded |= {prefix + name: tensor for name, tensor in values.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    NVFP4.declare(folder, config, ["lm_head", "model.layers.*.self_attn.kv_b_proj"])
    return decoded


def check(folder, config, decoded, device):
    """Checks what needs no second model, and returns the engine."""
    moe = ex.load_moe(folder, 1, device=device)
    x = (
        torch.randn(50, config["hidden_size"], generator=torch.Generator().manual_seed(1))
        .bfloat16()
        .to(device)
    )
    ids, weights = moe.route(x)
    scores = (x.double() @ decoded["model.layers.1.mlp.gate.weight"].to(device).double().T).softmax(1)
    assert relative_error(weights, scores.topk(6).values) < 1e-4
    expected = swiglu_experts(x, ids, weights, decoded, "model.layers.1.mlp.")
    assert relative_error(moe.experts(x, ids, weights), expected) <= 0.01

    llm = ex.LLM(folder, device=device, max_context=128, memory_fraction=0.4)
    assert llm.info.bytes_by_format.keys() == {"bf16", "nvfp4"} and not llm.info.warnings
    params = ex.SamplingParams(max_tokens=16, ignore_eos=True)
    first, second = (llm.generate([TOKENS], params)[0].outputs[0].token_ids for _ in range(2))
    assert len(first) == 16 and first == second
    assert np.isfinite(llm.logits(TOKENS + first)).all()
    return llm


def test_small(device, tmp_path):
    decoded = write_checkpoint(tmp_path, SMALL, "cpu")
    llm = check(tmp_path, SMALL, decoded, device)
    honest = SMALL | {"model_type": "deepseek_v2", "architectures": ["DeepseekV2ForCausalLM"]}
    expected = transformers_logits(write_tensors(tmp_path / "plain", decoded, honest), TOKENS)
    # The median, because a near tie in the router may go either way for a token.
    assert (
        np.median([relative_error(*rows) for rows in zip(llm.logits(TOKENS), expected, strict=True)]) <= 0.02
    )


@pytest.mark.gpu
@pytest.mark.large
def test_full_size():
    with tempfile.TemporaryDirectory() as folder:  # pytest would keep its 9 GB
        decoded = write_checkpoint(Path(folder), FULL, "cuda")
        assert check(Path(folder), FULL, decoded, "cuda").info.weight_bytes < 10e9
