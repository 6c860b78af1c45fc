"""Writes a target's first inputs. Usage: seeds.py TARGET FOLDER"""

import json
import math
import re
import sys
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

from expertly.dtypes import DTYPES

Json = dict[str, Any]

SOURCES = Path(__file__).parents[1] / "src" / "config"
FORMATS = ["bf16", "fp8", "fp8-ue8m0", "fp8-channel", "fp8-tensor", "nvfp4", "mxfp4", "int4"]


def pieces(weight_format: str, *shape: int) -> dict[str, tuple[str, list[int]]]:
    """The dtype and shape of each tensor that holds a matrix, or a stack of them."""
    *stack, rows, cols = shape
    fp8, nibbles = ("float8_e4m3fn", list(shape)), ("uint8", [*stack, rows, cols // 2])
    blocks = ("float32", [*stack, math.ceil(rows / 128), math.ceil(cols / 128)])
    groups = {size: [*stack, rows, cols // size] for size in (8, 16, 32)}
    return {
        "bf16": {"weight": ("bfloat16", list(shape))},
        "fp8": {"weight": fp8, "weight_scale_inv": blocks},
        "fp8-ue8m0": {"weight": fp8, "scale": ("uint8", blocks[1])},
        "fp8-channel": {"weight": fp8, "weight_scale": ("float32", [*stack, rows, 1])},
        "fp8-tensor": {"weight": fp8, "weight_scale": ("float32", [])},
        "nvfp4": {
            "weight": nibbles,
            "weight_scale": ("float8_e4m3fn", groups[16]),
            "weight_scale_2": ("float32", []),
        },
        "mxfp4": {"weight": nibbles, "weight_scale": ("uint8", groups[32])},
        "int4": {"weight_packed": ("int32", groups[8]), "weight_scale": ("bfloat16", groups[32])},
    }[weight_format]


def block(weight_format: str, modules: dict[str, list[int]]) -> dict[str, tuple[str, list[int]]]:
    tensors = {"gate.weight": ("float32", [2, 32]), "gate.e_score_correction_bias": ("float32", [2])}
    for module, shape in modules.items():
        tensors |= {
            f"experts.{module}.{name}": piece for name, piece in pieces(weight_format, *shape).items()
        }
    return tensors


def safetensors() -> Iterator[Json]:
    fused = {"gate_up_proj": [2, 64, 32], "down_proj": [2, 32, 32]}
    apart = {f"{expert}.w{part}": [32, 32] for expert in (0, 1) for part in (1, 2, 3)}
    for weight_format in FORMATS:
        for layer, modules in enumerate([fused, apart]):
            table = {"gate.tid2eid": ("int64", [4, 1])} if layer == 0 else {}
            header, end = {"__metadata__": {"format": "pt"}}, 0
            for name, (dtype, shape) in (block(weight_format, modules) | table).items():
                offsets = [end, end := end + math.prod(shape) * DTYPES[dtype].itemsize]
                header[f"layers.{layer}.ffn.{name}"] = {
                    "dtype": DTYPES[dtype].safetensors_name,
                    "shape": shape,
                    "data_offsets": offsets,
                }
            yield header
    yield {"weight_map": {"a": "1.safetensors"}}
    yield {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}


def refit() -> Iterator[Json]:
    for weight_format in FORMATS:
        for sent in {weight_format, "bf16"}:
            for inner, module, shape in [(32, "1.up_proj", [32, 32]), (128, "gate_up_proj", [2, 256, 32])]:
                tensors = block(sent, {module: shape}) | {f"experts.{module}.bias": ("float32", shape[:-1])}
                entries = {
                    name: {
                        "dtype": dtype,
                        "shape": sizes,
                        "strides": [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))],
                        "fill": 0x38,
                    }
                    for name, (dtype, sizes) in tensors.items()
                }
                options = {"partial": True, "transposed": False, "interleaved": False}
                yield {"format": weight_format, "hidden": 32, "inner": inner, "tensors": entries} | options


def config() -> Iterator[Json]:
    source = "".join(path.read_text() for path in sorted(SOURCES.glob("*.cpp")))
    required = {"num_hidden_layers": 2, "num_experts": 4, "num_experts_per_tok": 2, "num_attention_heads": 2}
    widths = "hidden_size intermediate_size vocab_size max_position_embeddings kv_lora_rank v_head_dim"
    required |= dict.fromkeys([*widths.split(), "qk_nope_head_dim", "qk_rope_head_dim"], 64)
    required |= {"n_group": 2, "topk_group": 1}

    scaling = {"factor": 4, "original_max_position_embeddings": 16, "rope_theta": 1e4}
    yarn = {"mscale": 1, "mscale_all_dim": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}
    ropes = [
        scaling | {"type": "yarn"} | yarn,
        scaling | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4},
        scaling | {"rope_type": "linear", "partial_rotary_factor": 0.5},
    ]
    patterns = ["lm_head", "*.self_attn*", r"re:(?!.*\.0\.).*(gate|up)_proj$", r"re:[a-z.]+\d{1,2}\b.+?x"]
    schemes = [
        {"num_bits": 4, "group_size": 32, "symmetric": True},
        {"num_bits": 4, "type": "float", "group_size": 16},
        {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]},
    ]
    sections = [
        {},
        {
            "quant_method": "fp8",
            "weight_block_size": [128, 128],
            "scale_fmt": "ue8m0",
            "ignored_layers": patterns,
        },
        {"quant_method": "mxfp4", "modules_to_not_convert": patterns},
        {"quant_algo": "NVFP4", "exclude_modules": patterns},
        *(
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"0": {"weights": each, "targets": patterns}},
            }
            for each in schemes
        ),
    ]
    families = re.findall(r'\{"(\w+)", \w+_experts', source)
    for family, rope, section in zip(families, cycle(ropes), cycle(sections)):
        yield required | {"model_type": family, "rope_scaling": rope, "quantization_config": section}

    # Every other key that the families read, in the first of them. Crossing over takes it to the rest.
    plain = required | {"model_type": families[0]}
    for kind, key in sorted(set(re.findall(r'\.(count|number|positive|flag|integers)\(\{?"(\w+)"', source))):
        yield {key: {"flag": True, "integers": [1]}.get(kind, 2)} | plain
    for key, value in sorted(set(re.findall(r'\.text\("(\w+)", "(\w+)"', source))):
        yield {key: value} | plain
    yield plain | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "mlp_layer_types": ["dense", "moe"]}
    yield plain | {"model_type": "mixtral", "layer_types": ["sliding_attention", "full_attention"]}
    yield {"text_config": plain, "do_sample": True, "eos_token_id": [1, 2]}
    yield plain | {
        "quantization_config": {"quant_method": "modelopt"},
        "producer": {},
        "quantization": {"quant_algo": "FP8", "exclude_modules": patterns},
    }


if __name__ == "__main__":
    target, folder = sys.argv[1], Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate({"config": config, "refit": refit, "safetensors": safetensors}[target]()):
        (folder / f"seed-{index}").write_text(json.dumps(seed, separators=(",", ":")))
