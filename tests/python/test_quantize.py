"""The exporter: what it writes, who reads it back, and what it leaves behind when it fails."""

import functools
import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_reference import FORMATS
from published import (
    LAYOUTS,
    SIZES,
    assert_rounds_to,
    publish,
    read_config,
    read_tensors,
    transformers_logits,
    write_tensors,
)
from tiny_models import FAMILIES, relative_error, save, tiny_model
from tiny_tokenizers import write_byte_tokenizer

import expertly as ex
from expertly.quantize import export, quantize_checkpoint, shards

COMPRESSED = FORMATS[3:]
TOKENS = list(range(5, 245, 10))
# transformers infers an FP8 block's size from the shapes, so it needs whole blocks.
WHOLE_BLOCKS = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 3}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    @functools.cache
    def source(family, **sizes):
        return save(tiny_model(family, **sizes).bfloat16(), tmp_path_factory.mktemp(family))

    return source


def checksums(folder, device="cpu", quantize=None):
    return ex.LLM(folder, device, quantize, max_context=16, memory_fraction=0.3).checksums()


def decoded(folder):
    quantize_checkpoint(folder, plain := folder.with_name(folder.name + "-decoded"), "bf16")
    return plain


@pytest.mark.parametrize("format", [format for format in FORMATS if format != "nvfp4"])
@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoe", "gpt_oss"])
def test_an_export_equals_quantising_at_load(sources, family, format, device, tmp_path):
    quantize_checkpoint(sources(family), tmp_path, format)
    expected = checksums(sources(family), device, format)
    if (family, format) == ("gpt_oss", "mxfp4"):  # its published layout has no place for the attention's
        expected |= {name: value for name, value in checksums(sources(family)).items() if "self_attn" in name}
    assert checksums(tmp_path, device) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_its_own_layout(sources, family, tmp_path):
    quantize_checkpoint(sources(family), tmp_path / "int4", "int4")
    assert checksums(tmp_path / "int4") == checksums(sources(family), quantize="int4")
    before, after = read_tensors(sources(family)), read_tensors(decoded(tmp_path / "int4"))
    assert before.keys() == after.keys()
    assert max(relative_error(after[name], before[name]) for name in before) < 0.11


@pytest.mark.parametrize("format", ["fp8", "fp8-channel"])
def test_granite_stays_stacked_where_the_scales_can(sources, format, tmp_path):
    source = sources("granitemoe", intermediate_size=128)
    quantize_checkpoint(source, tmp_path, format)
    assert read_tensors(tmp_path)["model.layers.0.block_sparse_moe.input_linear.weight"].shape == (
        8,
        256,
        256,
    )
    assert checksums(tmp_path) == checksums(source, quantize=format)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3"])
def test_nvfp4_gives_fused_matrices_one_global_scale(sources, family, tmp_path):
    quantize_checkpoint(sources(family), tmp_path, "nvfp4")
    before, after = read_tensors(sources(family)), read_tensors(tmp_path)
    fused = [{"gate_proj", "up_proj"}, {"w1", "w3"}, {"q_proj", "k_proj", "v_proj"}]
    fused.append({"q_a_proj", "kv_a_proj_with_mqa"})
    scales = {name: scale.item() for name, scale in after.items() if name.endswith("global_scale")}
    assert len(scales) > 24
    for name, scale in scales.items():
        parent, part, _ = name.rsplit(".", 2)
        parts = next((group for group in fused if part in group), {part})
        assert {scales[f"{parent}.{other}.weight_global_scale"] for other in parts} == {scale}
        peak = max(before[f"{parent}.{other}.weight"].abs().max().item() for other in parts)
        assert scale == pytest.approx(6 * 448 / peak, rel=1e-6)


@pytest.mark.parametrize("format", COMPRESSED)
@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoe"])
def test_compressed_tensors_reads_ours(sources, family, format, tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer

    quantize_checkpoint(sources(family), folder := tmp_path / "export", format)
    reader = CompressedTensorsDequantizer(folder)
    (scheme,) = reader.quant_config.config_groups.values()
    assert (scheme.input_activations is None) == (not format.startswith("fp8"))
    theirs, ours = reader.validate(read_tensors(folder)), read_tensors(decoded(folder))
    for name, tensor in ours.items():
        if name not in theirs:  # a stack, which the export holds expert by expert
            block, stack, _ = name.rsplit(".", 2)
            parts = ["w1", "w3"] if stack == "input_linear" else ["w2"]
            matrices = [theirs[f"{block}.experts.{e}.{part}.weight"] for e in range(8) for part in parts]
            theirs[name] = torch.cat(matrices).reshape(tensor.shape)
        # Multiplying by a global scale and dividing by its inverse may round differently.
        torch.testing.assert_close(tensor, theirs[name], atol=0, rtol=2**-7 if format == "nvfp4" else 0)


@pytest.mark.parametrize(
    ("family", "format"),
    [
        *(("qwen3_moe", format) for format in FORMATS if format != "nvfp4"),
        ("llama", "nvfp4"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_transformers_reads_ours(sources, family, format, tmp_path):
    source = sources(family, **WHOLE_BLOCKS) if family == "qwen3_moe" else sources(family)
    quantize_checkpoint(source, folder := tmp_path / "export", format)
    options = {}
    if family == "gpt_oss":
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    elif format in COMPRESSED:
        pytest.importorskip("compressed_tensors")
        options["quantization_config"] = transformers.CompressedTensorsConfig(dequantize=True)
    elif format != "bf16":
        options["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
    if options:
        pytest.importorskip("accelerate")

    def weights(folder, **options):
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(folder, dtype=torch.bfloat16, **options).state_dict()

    theirs = weights(folder, **options)
    for name, tensor in weights(decoded(folder)).items():
        # It rounds compressed-tensors' float32 FP8 scales to the model's dtype.
        inexact = format in ("fp8-channel", "fp8-tensor", "nvfp4")
        torch.testing.assert_close(theirs[name].cpu(), tensor, atol=0, rtol=2**-6 if inexact else 0)


@pytest.mark.parametrize("format", FORMATS)
def test_each_layers_error_is_reported(sources, format, tmp_path):
    errors = quantize_checkpoint(sources("mixtral"), tmp_path / "export", format)
    before, after = read_tensors(sources("mixtral")), read_tensors(decoded(tmp_path / "export"))
    assert [error.layer for error in errors] == ["model.layers.0", "model.layers.1"]
    for error in errors:
        names = [name for name in before if re.match(rf"{error.layer}\..*(_proj|w\d)", name)]
        new, old = (torch.cat([tensors[name].flatten() for name in names]) for tensors in (after, before))
        assert error.relative_error == pytest.approx(relative_error(new, old), rel=0.01)
        assert error.relative_error <= (0 if format == "bf16" else 0.03 if "fp8" in format else 0.12)


@settings(max_examples=25)
@given(layout=st.sampled_from(list(LAYOUTS)), format=st.sampled_from(FORMATS[1:]))
def test_quantised_sources_convert(sources, tmp_path_factory, layout, format):
    source, folder = sources("deepseek_v3", **SIZES), tmp_path_factory.mktemp("convert")
    before = publish(source, folder / "source", LAYOUTS[layout], ["o_proj"], lambda name: "o_proj" in name)
    errors = quantize_checkpoint(folder / "source", folder / "export", format)
    assert not (folder / "export" / "hf_quant_config.json").exists()
    after = read_tensors(decoded(folder / "export"))
    exact = LAYOUTS[layout].format == format != "nvfp4"
    assert not exact or all(error.relative_error == 0 for error in errors)
    for name in filter(lambda name: "_proj" in name, before):
        if "o_proj" in name or (exact and "kv_b_proj" not in name):
            assert_rounds_to(after[name], before[name], name)
        else:
            assert relative_error(after[name], before[name]) < (0.05 if "fp8" in format else 0.15), name


def test_resmoothing_equals_that_at_load(sources, device, tmp_path):
    publish(sources("deepseek_v3"), tmp_path / "fp8", LAYOUTS["block-f32"], keep=lambda name: "kv_b" in name)
    quantize_checkpoint(tmp_path / "fp8", tmp_path / "ue8m0", "fp8-ue8m0")
    assert checksums(tmp_path / "ue8m0", device) == checksums(tmp_path / "fp8", device, "fp8-ue8m0")
    scales = [tensor for name, tensor in read_tensors(tmp_path / "ue8m0").items() if name.endswith("_inv")]
    assert scales and all((torch.frexp(tensor).mantissa == 0.5).all() for tensor in scales)


@pytest.mark.parametrize("format", ["fp8", "fp8-tensor", "int4"])
def test_a_float32_matrix_of_several_bands(format, tmp_path):
    model = tiny_model("llama", num_hidden_layers=1, hidden_size=256, intermediate_size=16448)
    for weight in model.model.layers[0].mlp.parameters():
        weight *= 1.001  # off BF16's grid
    quantize_checkpoint(save(model, tmp_path / "source"), tmp_path / "export", format)
    assert checksums(tmp_path / "export") == checksums(tmp_path / "source", quantize=format)


def test_shards_and_side_files(sources, tmp_path, monkeypatch):
    source = sources("qwen3_moe", tie_word_embeddings=True)
    write_byte_tokenizer(source)
    monkeypatch.setattr(shards, "SHARD_BYTES", 300_000)
    quantize_checkpoint(source, folder := tmp_path / "new" / "export", "fp8")
    assert len(list(folder.glob("*.safetensors"))) > 2 and os.listdir(folder.parent) == ["export"]
    assert checksums(folder) == checksums(source, quantize="fp8")
    for name in {path.name for path in source.iterdir()} - {"config.json", "model.safetensors"}:
        assert (folder / name).read_bytes() == (source / name).read_bytes()
    assert ex.LLM(folder, "cpu", max_context=16).generate("Hi", ex.SamplingParams(max_tokens=2))
    routers = [f"model.layers.{i}.mlp.gate" for i in (0, 1)]
    ignored = read_config(folder)["quantization_config"]["modules_to_not_convert"]
    assert ignored == ["lm_head", "model.embed_tokens", *routers]
    assert transformers_logits(decoded(folder), TOKENS).isfinite().all()


def test_a_vision_tower_is_copied_and_prediction_layers_are_dropped(sources, tmp_path):
    source = sources("deepseek_v3")
    tensors = read_tensors(source) | {"model.layers.2.eh_proj.weight": torch.ones(8, 8)}
    tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    tensors["vision_tower.fc.weight"] = torch.arange(15.0).reshape(3, 5)
    config = {"model_type": "kimi_k25", "text_config": read_config(source) | {"num_nextn_predict_layers": 1}}
    quantize_checkpoint(
        write_tensors(tmp_path / "source", tensors, config), folder := tmp_path / "out", "int4"
    )
    after, config = read_tensors(folder), read_config(folder)
    assert torch.equal(after.pop("vision_tower.fc.weight"), tensors["vision_tower.fc.weight"])
    assert all(name.startswith("language_model.") and "layers.2" not in name for name in after)
    assert "vision_tower.fc" in config["quantization_config"]["ignore"]
    assert config["text_config"]["num_nextn_predict_layers"] == 0
    assert checksums(folder) == checksums(source, quantize="int4")


def test_memory_does_not_grow_with_the_checkpoint(sources, tmp_path):
    tensors, inner = read_tensors(sources("granitemoe")), 12288
    for name in tensors:
        if "put_linear" in name:
            shape = (8, 2 * inner, 256) if "input" in name else (8, 256, inner)
            tensors[name] = torch.ones(shape, dtype=torch.bfloat16)
    write_tensors(
        tmp_path / "source", tensors, read_config(sources("granitemoe")) | {"intermediate_size": inner}
    )
    script = """
import re, sys
from expertly.quantize import quantize_checkpoint
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = peak()
quantize_checkpoint(*sys.argv[1:], "fp8")
assert "torch" not in sys.modules
print(peak() - before)
"""
    command = [sys.executable, "-c", script, tmp_path / "source", tmp_path / "export"]
    growth = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert growth < max(tensor.nbytes for tensor in tensors.values()) / 2


def test_nothing_is_overwritten(sources, tmp_path):
    source = sources("llama")
    before = {path: path.read_bytes() for path in source.iterdir()}
    (tmp_path / "link").symlink_to(source)
    for out in (source, source / ".." / source.name, tmp_path / "link"):
        with pytest.raises(ex.Error, match="is the source"):
            quantize_checkpoint(source, out, "fp8")
    for out in (tmp_path, source / "config.json"):
        with pytest.raises(ex.Error, match="already exists"):
            quantize_checkpoint(source, out, "fp8")
    with pytest.raises(ex.Error, match="out is None"):
        quantize_checkpoint(source, None, "fp8")
    with pytest.raises(ex.Error, match="cannot export"):
        quantize_checkpoint(source, source / "config.json" / "out", "fp8")
    assert before == {path: path.read_bytes() for path in source.iterdir()}


def test_a_refusal_leaves_nothing(sources, tmp_path):
    tensors = {name: tensor.clone() for name, tensor in read_tensors(sources("llama")).items()}
    tensors["model.layers.1.mlp.down_proj.weight"][3, 5] = torch.nan
    damaged = write_tensors(tmp_path / "damaged", tensors, read_config(sources("llama")))
    for source, format, message in [
        (damaged, "fp8", r"layers\.1\.mlp\.down_proj\.weight holds a NaN"),
        (sources("llama", intermediate_size=40), "int4", "down_proj has 40 columns"),
        (sources("llama"), "fp6", "unknown weight format 'fp6'"),
    ]:
        with pytest.raises(ex.Error, match=message):
            quantize_checkpoint(source, tmp_path / "out", format)
        assert os.listdir(tmp_path) == ["damaged"]


@pytest.mark.parametrize("stop", [None, KeyboardInterrupt, OSError])
def test_the_folder_appears_only_when_it_is_whole(sources, tmp_path, monkeypatch, stop):
    shares = []

    def update(done, total):
        assert not (tmp_path / "out").exists()
        shares.append(done / total)
        if stop and done > total / 2:
            raise stop

    monkeypatch.setattr(export, "byte_progress", contextmanager(lambda *_: (yield update)))
    if stop:
        with pytest.raises(ex.Error if stop is OSError else stop):
            quantize_checkpoint(sources("gpt_oss"), tmp_path / "out", "mxfp4")
        assert not os.listdir(tmp_path)
    else:
        quantize_checkpoint(sources("gpt_oss"), tmp_path / "out", "mxfp4")
        assert shares == sorted(shares) and shares[-1] == 1
