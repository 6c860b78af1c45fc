"""Every published layout loads, in experts and dense layers, to the values that it stands for."""

import re

import pytest
import torch
from published import (
    LAYOUTS,
    SIZES,
    assert_rounds_to,
    encode_all,
    mxfp4,
    publish,
    read_config,
    read_tensors,
    swiglu_experts,
    transformers_logits,
    write_tensors,
)
from tiny_models import relative_error, save, tiny_model
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import expertly as ex
from expertly.quantize import quantize_checkpoint

TOKENS = list(range(5, 245, 10))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save(tiny_model("deepseek_v3", **SIZES), tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module", params=LAYOUTS)
def checkpoint(request, source, tmp_path_factory):
    folder, layout = tmp_path_factory.mktemp(request.param), LAYOUTS[request.param]
    return folder, layout.format, publish(source, folder, layout)


def engine(folder, device="cpu", **options):
    return ex.LLM(folder, device=device, max_context=64, memory_fraction=0.3, **options)


def quantises_activations(format, device):
    return device == "cuda" and format.startswith("fp8")


def test_weights_decode_exactly(checkpoint, tmp_path):
    folder, _, decoded = checkpoint
    quantize_checkpoint(folder, tmp_path, "bf16")
    ours = read_tensors(tmp_path)
    assert ours.keys() == decoded.keys()
    for name in filter(lambda name: "_proj" in name, decoded):
        assert_rounds_to(ours[name], decoded[name], name)


def test_experts_match_float64(checkpoint, device):
    folder, format, decoded = checkpoint
    moe = ex.load_moe(folder, 1, device=device)
    x = torch.randn(37, 256, generator=torch.Generator().manual_seed(0)).bfloat16().to(device)
    ids, weights = moe.route(x)
    expected = swiglu_experts(x, ids, weights, decoded, "model.layers.1.mlp.")
    error = relative_error(moe.experts(x, ids, weights), expected)
    assert error <= (0.06 if quantises_activations(format, device) else 0.01)


def test_logits_match_transformers(checkpoint, source, device, tmp_path):
    folder, format, decoded = checkpoint
    llm = engine(folder, device)
    assert llm.info.bytes_by_format.keys() == {"bf16", format}
    expected = transformers_logits(write_tensors(tmp_path, decoded, read_config(source)), TOKENS)
    # Two layers, each with one layer's allowance.
    assert relative_error(llm.logits(TOKENS), expected) <= (
        0.12 if quantises_activations(format, device) else 0.02
    )


@pytest.mark.gpu
def test_both_devices_hold_the_same_bits(checkpoint):
    folder, format, _ = checkpoint
    options = {"quantize": "fp8-ue8m0"} if format == "fp8" else {}
    assert engine(folder, "cuda", **options).checksums() == engine(folder, **options).checksums()


def test_gpt_oss_blocks_at_width_2880(device, tmp_path):
    sizes = {"hidden_size": 2880, "intermediate_size": 96, "num_local_experts": 2, "num_experts_per_tok": 2}
    source = save(tiny_model("gpt_oss", num_hidden_layers=1, **sizes), tmp_path / "source")
    stored = read_tensors(source)
    decoded = dict(stored)
    for name in [name for name in stored if name.endswith("_proj")]:
        experts = [mxfp4(matrix.T.contiguous())[0] for matrix in stored.pop(name)]
        blocks = torch.stack([expert["weight_packed"] for expert in experts]).unflatten(2, (-1, 16))
        scales = torch.stack([expert["weight_scale"] for expert in experts])
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        decoded[name] = convert_moe_packed_tensors(blocks, scales).cpu().float()
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    declared = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": kept}}
    folder = write_tensors(tmp_path / "mxfp4", stored, read_config(source) | declared)

    expected = transformers_logits(write_tensors(source, decoded), TOKENS)
    assert relative_error(engine(folder, device).logits(TOKENS), expected) <= 0.01
    quantize_checkpoint(folder, tmp_path / "bf16", "bf16")
    ours = read_tensors(tmp_path / "bf16")
    assert all(torch.equal(ours[name].float(), decoded[name].float()) for name in decoded)


EXPERTS_OF_LAYER_1 = [
    f"model.layers.1.mlp.experts.{e}.{p}_proj" for e in (0, 1) for p in ("gate", "up", "down")
]


@pytest.fixture(scope="module")
def eleven_layers(tmp_path_factory):
    sizes = {"num_hidden_layers": 11, "n_routed_experts": 2, "num_experts_per_tok": 2}
    return save(tiny_model("deepseek_v3", **sizes), tmp_path_factory.mktemp("eleven"))


@pytest.mark.parametrize(
    "excluded",
    [
        EXPERTS_OF_LAYER_1,
        ["model.layers.1.mlp.experts*"],
        [r"re:.*layers\.1\.mlp\.experts\.\d+\..*"],
        [r"re:(?:\w+\.){2}1(?!\d).*?\.experts"],
    ],
    ids=["names", "wildcard", "expression", "lookahead"],
)
def test_exclusions_match_whole_components(eleven_layers, excluded, tmp_path):
    def is_excluded(name):
        return name.startswith("model.layers.1.mlp.experts.")

    publish(eleven_layers, tmp_path, LAYOUTS["block-f32"], ["lm_head", "mlp.gate", *excluded], is_excluded)
    plain = engine(eleven_layers).checksums()
    for quantize in (None, "fp8-ue8m0"):
        sums = engine(tmp_path, quantize=quantize).checksums()
        changed = {name for name in plain if sums[name] != plain[name]}
        assert changed == {name for name in plain if "_proj" in name and not is_excluded(name)}

    # With no tensors to look at, the list alone decides.
    declared = engine(tmp_path / "config.json", random_weights=True).info.bytes_by_format
    publish(
        eleven_layers, tmp_path, LAYOUTS["block-f32"], [], lambda name: is_excluded(name) or "kv_b" in name
    )
    assert declared == engine(tmp_path).info.bytes_by_format


@pytest.mark.parametrize(
    "pattern", ["(", "(" * 100_000, "((a?){999}){999}"], ids=["malformed", "deep", "large"]
)
def test_an_impossible_expression_is_refused(source, pattern, tmp_path):
    publish(source, tmp_path, LAYOUTS["block-f32"], [f"re:{pattern}"])
    with pytest.raises(ex.Error, match="expression"):
        engine(tmp_path / "config.json", random_weights=True)


@pytest.mark.parametrize("width", [128, 256])
def test_block_scales_as_many_as_the_rows_are_still_block_scales(width, device, tmp_path):
    """DeepSeek-V3's o_proj has 16,384 columns, and so 128 blocks for each 128 rows."""
    generator = torch.Generator().manual_seed(0)
    block = "model.layers.0.mlp."
    shapes = {"gate_proj": (width, 16384), "up_proj": (width, 16384), "down_proj": (16384, width)}
    tensors = {
        f"{block}experts.0.{part}.weight": torch.randn(shape, generator=generator)
        * torch.linspace(0.001, 0.02, shape[1])
        for part, shape in shapes.items()
    }
    stored, decoded = encode_all(tensors, LAYOUTS["block-f32"].encode)
    stored[f"{block}gate.weight"] = torch.zeros(1, 16384)
    config = {"model_type": "olmoe", "hidden_size": 16384, "intermediate_size": width}
    config |= {"num_hidden_layers": 1, "num_experts": 1, "num_experts_per_tok": 1}
    LAYOUTS["block-f32"].declare(write_tensors(tmp_path, stored), config, [])
    moe = ex.load_moe(tmp_path, 0, device=device)
    x = torch.randn(3, 16384, generator=generator).bfloat16().to(device)
    expected = swiglu_experts(x, *moe.route(x), decoded, block)
    assert relative_error(moe(x), expected) <= (0.06 if quantises_activations("fp8", device) else 0.01)


def test_modules_of_one_checkpoint_keep_different_formats(source, tmp_path):
    stored, decoded = encode_all(read_tensors(source), LAYOUTS["ct-int4-32"].encode, lambda n: "mlp" not in n)
    for layout, part in (("ct-channel", "o_proj"), ("ct-block", "self_attn.q_")):
        chosen = {name: stored.pop(name) for name in list(stored) if part in name}
        encoded, values = encode_all(chosen, LAYOUTS[layout].encode)
        stored, decoded = stored | encoded, decoded | values
    LAYOUTS["ct-block"].declare(write_tensors(tmp_path / "mixed", stored), read_config(source), [])
    llm = engine(tmp_path / "mixed")
    assert llm.info.bytes_by_format.keys() == {"bf16", "int4", "fp8", "fp8-channel"}
    expected = transformers_logits(write_tensors(tmp_path / "plain", decoded, read_config(source)), TOKENS)
    assert relative_error(llm.logits(TOKENS), expected) <= 0.02


UP = "model.layers.1.mlp.experts.3.up_proj."


@pytest.mark.parametrize(
    ("layout", "suffix", "change"),
    [
        ("block-f32", "weight_scale_inv", None),
        ("block-f32", "weight_scale_inv", lambda scales: scales.repeat(2, 1)),
        ("block-f32", "weight_scale_inv", lambda scales: scales * torch.nan),
        ("modelopt-nvfp4", "weight_scale_2", None),
        ("modelopt-nvfp4", "weight", lambda codes: codes[:, :-8]),
        ("ct-nvfp4", "weight_global_scale", torch.zeros_like),
        ("ct-mxfp4", "weight_scale", lambda scales: torch.full_like(scales, 255)),
        ("ct-int4-32", "weight_scale", lambda scales: scales[:, :3]),
    ],
)
def test_a_missing_or_damaged_piece_is_named(source, tmp_path, layout, suffix, change):
    publish(source, tmp_path, LAYOUTS[layout])
    tensors = {name: tensor.clone() for name, tensor in read_tensors(tmp_path).items()}
    piece = tensors.pop(UP + suffix)
    write_tensors(tmp_path, tensors | ({UP + suffix: change(piece)} if change else {}))
    with pytest.raises(ex.Error, match=re.escape(UP + suffix)):
        engine(tmp_path)


@pytest.mark.parametrize(
    "weights",
    [{"symmetric": False}, {"num_bits": 8}, {"group_size": 16}, {"group_size": 96}],
    ids=str,
)
def test_an_unsupported_scheme_is_refused(source, tmp_path, weights):
    publish(source, tmp_path, LAYOUTS["ct-int4-32"])
    config = read_config(tmp_path)
    config["quantization_config"]["config_groups"]["group_0"]["weights"] |= weights
    with pytest.raises(ex.Error, match=next(iter(weights))):
        engine(write_tensors(tmp_path / "changed", read_tensors(tmp_path), config))
