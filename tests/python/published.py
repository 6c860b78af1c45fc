"""Quantised checkpoints as their makers publish them, written with PyTorch alone."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file

E4M3 = torch.float8_e4m3fn
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def peaks(weight, height, width):
    rows, cols = weight.shape
    padded = torch.nn.functional.pad(weight.abs(), (0, -cols % width, 0, -rows % height))
    return padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).amax((1, 3)).clamp(min=1e-12)


def spread(scales, height, width, weight):
    steps = scales.float().repeat_interleave(height, 0).repeat_interleave(width, 1)
    return steps[: weight.shape[0], : weight.shape[1]]


def power_of_two(scales):
    """The powers of two at or above `scales`, and their E8M0 bytes."""
    exponents = scales.log2().ceil()
    return exponents.exp2(), (exponents + 127).to(torch.uint8)


def to_e2m1(weight, steps):
    """Bytes of two codes, and the values that they stand for."""
    table = torch.tensor(E2M1, device=weight.device)
    index = torch.bucketize((weight / steps).abs(), (table[1:] + table[:-1]) / 2)
    codes = (index + 8 * (weight < 0)).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, table[index] * weight.sign() * steps


# Each encoder gives a matrix's tensors by suffix, and the float32 values that they decode to.


def fp8(weight, block=(128, 128), dtype=torch.float32, name="weight_scale_inv", shape=None, exponents=False):
    height, width = (size or whole for size, whole in zip(block, weight.shape, strict=True))
    scales = peaks(weight, height, width) / 448
    if exponents:
        scales, stored = power_of_two(scales)
    stored = stored.view(dtype) if dtype.itemsize == 1 else (scales := scales.to(dtype))
    steps = spread(scales, height, width, weight)
    codes = (weight / steps).clamp(-448, 448).to(E4M3)
    return {"weight": codes, name: stored if shape is None else stored.reshape(shape)}, codes.float() * steps


def nvfp4(weight, modelopt):
    outer = weight.abs().max() / (6 * 448)
    scales = (peaks(weight, 1, 16) / (6 * outer)).clamp(2**-9, 448).to(E4M3)
    codes, values = to_e2m1(weight, spread(scales, 1, 16, weight) * outer)
    if modelopt:
        tensors = {"weight": codes, "weight_scale_2": outer, "input_scale": torch.tensor(0.01)}
    else:
        tensors = {"weight_packed": codes, "weight_global_scale": 1 / outer[None]}
        tensors["input_global_scale"] = torch.tensor([100.0])
    return tensors | {"weight_scale": scales}, values


def mxfp4(weight, deepseek=False):
    scales, stored = power_of_two(peaks(weight, 1, 32) / 6)
    codes, values = to_e2m1(weight, spread(scales, 1, 32, weight))
    if deepseek:
        return {"weight": codes.view(torch.int8), "scale": stored.view(torch.float8_e8m0fnu)}, values
    return {"weight_packed": codes, "weight_scale": stored}, values


def int4(weight, group):
    scales = (peaks(weight, 1, group) / 7.5).bfloat16()
    steps = spread(scales, 1, group, weight)
    levels = (weight / steps).round().clamp(-8, 7)
    codes = (levels + 8).to(torch.uint8)
    words = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
    tensors = {"weight_packed": words, "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    return tensors, levels * steps


@dataclass
class Layout:
    format: str
    encode: Callable
    config: dict = field(default_factory=dict)
    ignore_key: str = "modules_to_not_convert"

    def declare(self, folder, config, ignored):
        """Writes the config files."""
        described = self.config | {self.ignore_key: list(ignored)}
        if "quant_algo" in described:
            side_file = {"producer": {"name": "modelopt"}, "quantization": described}
            (folder / "hf_quant_config.json").write_text(json.dumps(side_file))
        else:
            config = config | {"quantization_config": described}
        (folder / "config.json").write_text(json.dumps(config))


def compressed(format, encode, **weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "symmetric": True} | weights}
    config = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    return Layout(format, encode, config, "ignore")


def modelopt(format, encode, algorithm):
    return Layout(format, encode, {"quant_algo": algorithm}, "exclude_modules")


_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
_UE8M0 = _BLOCKS | {"scale_fmt": "ue8m0"}
_plain_fp8 = partial(fp8, name="weight_scale")

LAYOUTS = {
    "block-f32": Layout("fp8", fp8, _BLOCKS),
    "block-bf16": Layout("fp8", partial(fp8, dtype=torch.bfloat16), _BLOCKS),
    "block-ue8m0-as-f32": Layout("fp8-ue8m0", partial(fp8, exponents=True), _UE8M0),
    "block-e8m0": Layout(
        "fp8-ue8m0", partial(fp8, exponents=True, dtype=torch.float8_e8m0fnu, name="scale"), _UE8M0
    ),
    "ct-block": compressed("fp8", _plain_fp8, num_bits=8, strategy="block", block_structure=[128, 128]),
    "ct-channel": compressed(
        "fp8-channel", partial(_plain_fp8, block=(1, 0)), num_bits=8, strategy="channel"
    ),
    "ct-tensor": compressed(
        "fp8-tensor",
        partial(_plain_fp8, block=(0, 0), shape=(1,), dtype=torch.float16),
        num_bits=8,
        strategy="tensor",
    ),
    "modelopt-fp8": modelopt("fp8-tensor", partial(_plain_fp8, block=(0, 0), shape=()), "FP8"),
    "modelopt-nvfp4": modelopt("nvfp4", partial(nvfp4, modelopt=True), "NVFP4"),
    "ct-nvfp4": compressed(
        "nvfp4", partial(nvfp4, modelopt=False), num_bits=4, strategy="tensor_group", group_size=16
    ),
    "ct-mxfp4": compressed("mxfp4", mxfp4, num_bits=4, strategy="group", group_size=32),
    "deepseek-mxfp4": Layout("mxfp4", partial(mxfp4, deepseek=True), _UE8M0),
    **{
        f"ct-int4-{group}": compressed(
            "int4", partial(int4, group=group), num_bits=4, type="int", strategy="group", group_size=group
        )
        for group in (32, 128)
    },
}

# Every width is a multiple of 128, but kv_a_proj_with_mqa's 192 rows end in a short block. Every expert
# is chosen, so that rounding cannot change the routing.
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "q_lora_rank": 128,
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,
}


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def read_tensors(folder):
    return {name: t for file in sorted(folder.glob("*.safetensors")) for name, t in load_file(file).items()}


def write_tensors(folder, tensors, config=None):
    folder.mkdir(exist_ok=True)
    contiguous = {name: tensor.contiguous().cpu() for name, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def encode_all(tensors, encode, keep=lambda name: False):
    """The tensors with every projection encoded, and what they decode to."""
    stored, decoded = {}, dict(tensors)
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and re.search(r"_proj|\.w[123]\.", name) and not keep(name):
            pieces, decoded[name] = encode(tensor.float())
            stored |= {name.removesuffix("weight") + suffix: piece for suffix, piece in pieces.items()}
        else:
            stored[name] = tensor
    return stored, decoded


def publish(source, folder, layout, ignored=("lm_head", "mlp.gate"), keep=lambda name: False):
    """Writes the checkpoint `source` to `folder` in a layout, and returns its decoded tensors."""
    stored, decoded = encode_all(read_tensors(source), layout.encode, keep)
    layout.declare(write_tensors(folder, stored), read_config(source), ignored)
    return decoded


def transformers_logits(folder, tokens, dtype=torch.float32, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager", output_loading_info=True, **options
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def swiglu_experts(x, ids, weights, tensors, prefix=""):
    """The routed experts in float64, from decoded tensors."""
    x, y = x.double(), torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for expert in ids.unique().tolist():
        gate, up, down = (
            tensors[f"{prefix}experts.{expert}.{part}_proj.weight"].to(x) for part in ("gate", "up", "down")
        )
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        y += share * ((torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T)
    return y


def assert_rounds_to(actual, exact, name=""):
    """`actual` is a nearest BF16 value. A product that is itself rounded in float32 may break a tie."""
    assert actual.dtype == torch.bfloat16 and actual.shape == exact.shape, name
    exact = exact.float()
    least = (exact.bfloat16().float() - exact).abs()
    assert ((actual.float() - exact).abs() <= least + exact.abs() * 2**-21).all(), name
