"""How published checkpoints spell each format: its tensors, and its entry in config.json."""

from __future__ import annotations

from typing import Any

from expertly.quantize.shards import Entry

BLOCK = 128
BLOCK_FORMATS = ("fp8", "fp8-ue8m0")

# compressed-tensors' name for each of the other formats, and its description of the weights.
_COMPRESSED: dict[str, tuple[str, dict[str, Any]]] = {
    "fp8-channel": ("float-quantized", {"num_bits": 8, "strategy": "channel"}),
    "fp8-tensor": ("float-quantized", {"num_bits": 8, "strategy": "tensor"}),
    "nvfp4": (
        "nvfp4-pack-quantized",
        {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
    ),
    "mxfp4": ("mxfp4-pack-quantized", {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}),
    "int4": ("pack-quantized", {"type": "int", "strategy": "group", "group_size": 32}),
}
_DYNAMIC_ACTIVATIONS = {"fp8-channel": "token", "fp8-tensor": "tensor"}


def matrix_entries(format: str, rows: int, cols: int) -> dict[str, Entry]:
    """One matrix's tensors by what they hold. Their names are suffixes."""
    if format == "bf16":
        return {"codes": Entry(".weight", "bfloat16", (rows, cols))}
    if format.startswith("fp8"):
        if format in BLOCK_FORMATS:
            scales = Entry(".weight_scale_inv", "float32", (-(-rows // BLOCK), -(-cols // BLOCK)))
        else:
            scales = Entry(".weight_scale", "float32", (rows, 1) if format == "fp8-channel" else (1,))
        return {"codes": Entry(".weight", "float8_e4m3fn", (rows, cols)), "scales": scales}
    if format == "int4":
        return {
            "codes": Entry(".weight_packed", "int32", (rows, cols // 8)),
            "scales": Entry(".weight_scale", "bfloat16", (rows, cols // 32)),
            "shape": Entry(".weight_shape", "int64", (2,)),
        }
    codes = Entry(".weight_packed", "uint8", (rows, cols // 2))
    if format == "mxfp4":
        return {"codes": codes, "scales": Entry(".weight_scale", "uint8", (rows, cols // 32))}
    return {
        "codes": codes,
        "scales": Entry(".weight_scale", "float8_e4m3fn", (rows, cols // 16)),
        "inverse_global_scale": Entry(".weight_global_scale", "float32", (1,)),
    }


def quantization_config(family: str, format: str, ignored: list[str]) -> dict[str, Any]:
    if (family, format) == ("gpt_oss", "mxfp4"):
        return {"quant_method": "mxfp4", "modules_to_not_convert": ignored}
    if format in BLOCK_FORMATS:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            **({"scale_fmt": "ue8m0"} if format == "fp8-ue8m0" else {}),
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "modules_to_not_convert": ignored,
        }
    name, described = _COMPRESSED[format]
    weights = {"num_bits": 4, "type": "float", "symmetric": True, "dynamic": False} | described
    strategy = _DYNAMIC_ACTIVATIONS.get(format)
    activations = weights | {"dynamic": True, "strategy": strategy} if strategy else None
    group = {"targets": ["Linear"], "format": name, "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": name,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignored,
    }
