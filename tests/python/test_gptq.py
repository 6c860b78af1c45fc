"""GPTQ checkpoints, and the quantisations that are refused."""

from functools import partial

import numpy as np
import pytest
import torch
from published import (
    SIZES,
    Layout,
    compressed,
    int4,
    peaks,
    publish,
    read_config,
    read_tensors,
    spread,
    transformers_logits,
    write_tensors,
)
from refit_support import refit
from tiny_models import edit_config, edit_tensors, relative_error, save, tiny_model

import expertly as ex
from expertly.quantize import quantize_checkpoint

TOKENS = list(range(5, 245, 10))
UP = "model.layers.1.mlp.experts.2.up_proj."
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}


def gptq(weight, group=128, zeros=0x77777777, dtype=torch.float16, bias=False):
    """Word [k // 8, n] holds the code of input k and output n at bit 4 * (k % 8)."""
    rows, cols = weight.shape
    width = cols if group == -1 else group
    scales = (peaks(weight, 1, width) / 7.5).to(dtype)
    steps = spread(scales, 1, width, weight)
    levels = (weight / steps).round().clamp(-8, 7)
    codes = (levels + 8).long().T.unflatten(0, (-1, 8))
    tensors = {
        "qweight": (codes << 4 * torch.arange(8)[:, None]).sum(1).int(),
        "scales": scales.T,
        "qzeros": torch.full((cols // width, rows // 8), zeros).int(),
        "g_idx": (torch.arange(cols) // width).int(),
    }
    return tensors | ({"bias": torch.zeros(rows, dtype=dtype)} if bias else {}), levels * steps


def write_gptq(source, folder, **options):
    config = GPTQ | {"group_size": options.get("group", 128)}
    return publish(source, folder, Layout("int4", partial(gptq, **options), config))


def engine(folder, device="cpu", **options):
    return ex.LLM(folder, device, max_context=64, **options)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save(tiny_model("deepseek_v3", **SIZES), tmp_path_factory.mktemp("source"))


@pytest.mark.parametrize(
    "options", [{}, {"group": 32, "zeros": 0x88888888}, {"group": -1}, {"group": 64, "bias": True}], ids=str
)
def test_logits_are_those_of_the_decoded_weights(options, source, device, tmp_path):
    decoded = write_gptq(source, tmp_path / "gptq", **options)
    llm = engine(tmp_path / "gptq", device)
    expected = transformers_logits(write_tensors(tmp_path / "decoded", decoded, read_config(source)), TOKENS)
    assert llm.info.bytes_by_format["int4"] > llm.info.bytes_by_format["bf16"]
    assert relative_error(llm.logits(TOKENS), expected) <= 0.02


def test_files_refits_and_exports_give_the_bits_of_compressed_tensors(source, device, tmp_path):
    layout = compressed("int4", partial(int4, group=128), num_bits=4, type="int", group_size=128)
    publish(source, tmp_path / "twin", layout)
    expected = engine(tmp_path / "twin", device).checksums()
    write_gptq(source, tmp_path / "gptq", dtype=torch.bfloat16)
    assert engine(tmp_path / "gptq", device).checksums() == expected

    llm = engine(tmp_path / "gptq", device)
    llm.sleep(weights=True)
    llm.wake()
    refit(llm, {name: tensor.to(device) for name, tensor in read_tensors(tmp_path / "gptq").items()})
    assert llm.checksums() == expected

    for name in ("gptq", "twin"):
        quantize_checkpoint(tmp_path / name, tmp_path / f"{name}-int4", "int4")
    assert np.array_equal(*(engine(tmp_path / name).logits(TOKENS) for name in ("gptq-int4", "twin-int4")))


@pytest.mark.parametrize(
    ("suffix", "change", "cause"),
    [
        ("qzeros", lambda zeros: zeros + 1, "asymmetric"),
        ("g_idx", lambda groups: groups.flip(0), "activation order"),
        ("qweight", lambda words: words.T.contiguous(), "shape"),
        ("bias", lambda bias: bias + 1, "no place"),
    ],
)
def test_tensors_that_belie_the_config_are_refused(suffix, change, cause, source, tmp_path):
    write_gptq(source, tmp_path, bias=True)
    with edit_tensors(tmp_path) as tensors:
        tensors[UP + suffix] = change(tensors[UP + suffix])
    with pytest.raises(ex.Error, match=f"{UP}{suffix}.*{cause}"):
        engine(tmp_path)


def scheme(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4, "group_size": 128} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("config", "key", "instead"),
    [
        (GPTQ | {"sym": False}, "sym", "int4"),
        (GPTQ | {"desc_act": True}, "desc_act", "int4"),
        (GPTQ | {"bits": 8}, "bits", "fp8"),
        (GPTQ | {"group_size": 16}, "group_size", "int4"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin", "int4"),
        (GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}, "awq", "int4"),
        ({"quant_method": "awq"}, "awq", "int4"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes", "fp8"),
        ({"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ", "fp8"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2", "fp8"),
        (scheme(num_bits=8), "num_bits", "fp8"),
        (scheme(symmetric=False), "symmetric", "int4"),
        (scheme(actorder="group"), "actorder", "int4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_says_what_to_do_instead(config, key, instead, source, tmp_path):
    (tmp_path / "config.json").write_bytes((source / "config.json").read_bytes())
    with pytest.raises(ex.Error, match=f'{key}.*Load .*quantize="{instead}"'):
        engine(edit_config(tmp_path, quantization_config=config))
