"""Tensors that compressed-tensors and ModelOpt write decode to the values that those libraries give."""

from dataclasses import replace

import pytest
import torch
from published import LAYOUTS, SIZES, assert_rounds_to, peaks, publish, read_tensors
from tiny_models import save, tiny_model

from expertly.quantize import quantize_checkpoint


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save(tiny_model("deepseek_v3", **SIZES), tmp_path_factory.mktemp("source"))


def assert_decodes_alike(source, layout, folder):
    theirs = publish(source, folder / "theirs", layout)
    quantize_checkpoint(folder / "theirs", folder / "ours", "bf16")
    ours = read_tensors(folder / "ours")
    for name in filter(lambda name: "_proj" in name, theirs):
        assert_rounds_to(ours[name], theirs[name], name)


@pytest.mark.parametrize(
    ("preset", "group"),
    [
        ("FP8", None),
        ("FP8_DYNAMIC", None),
        ("FP8_BLOCK", None),
        ("NVFP4", 16),
        ("MXFP4A16", 32),
        ("W4A16", 32),
        ("W4A16", 128),
    ],
)
def test_compressed_tensors(source, tmp_path, preset, group):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights.group_size = group
    format = infer_module_format(torch.nn.Linear, scheme).value
    compressor = BaseCompressor.get_value_from_registry(format)

    def encode(weight):
        rows, cols = weight.shape
        cells = {"tensor": (rows, cols), "channel": (1, cols), "block": (128, 128)}
        largest = peaks(weight, *cells.get(scheme.weights.strategy, (1, group)))
        state = {"weight": weight}
        if preset == "NVFP4":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scales, _ = calculate_qparams(-largest, largest, scheme.weights, state.get("weight_global_scale"))
        scales = scales.bfloat16() if preset == "W4A16" else scales
        state["weight_scale"] = scales.reshape(1) if preset == "FP8" else scales
        stored = compressor.compress(state, scheme)
        return stored, compressor.decompress(stored, scheme)["weight"]

    config = QuantizationConfig(config_groups={"group_0": scheme}, format=format).model_dump(mode="json")
    assert_decodes_alike(source, replace(LAYOUTS["ct-nvfp4"], encode=encode, config=config), tmp_path)


@pytest.mark.parametrize("algorithm", ["NVFP4", "FP8", "fp8_pb_wo"])
def test_modelopt(source, tmp_path, algorithm, monkeypatch):
    # ModelOpt 0.49 still decorates a function with this, which PyTorch 2.16 no longer has.
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    from modelopt.torch.quantization import qtensor

    def nvfp4(weight):
        codes, scales, outer = qtensor.NVFP4QTensor.quantize(weight, 16)
        values = codes.dequantize(scale=scales, double_scale=outer, block_sizes={-1: 16})
        return {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": outer}, values

    def fp8(weight):
        blocks = {-1: 128, -2: 128} if algorithm == "fp8_pb_wo" else None
        codes, scales = qtensor.FP8QTensor.quantize(weight, block_sizes=blocks)
        values = codes.dequantize(scale=scales, block_sizes=blocks)
        stored = scales[:, None, :, None] if blocks else scales
        return {"weight": codes._quantized_data, "weight_scale": stored}, values

    encode = nvfp4 if algorithm == "NVFP4" else fp8
    layout = replace(LAYOUTS["modelopt-nvfp4"], encode=encode, config={"quant_algo": algorithm})
    assert_decodes_alike(source, layout, tmp_path)
