"""load_weights: strict and partial loading, spellings, layouts and scales."""

import pytest
import torch
from layer_reference import E2M1, FORMATS, Reference, probe_input, probe_tensors
from tiny_models import relative_error

import expertly as ex

BIAS = "gate.e_score_correction_bias"


def fused(tensors, experts=8):
    def stack(*parts):
        return torch.stack(
            [
                torch.cat([tensors[f"experts.{e}.{part}_proj.weight"] for part in parts])
                for e in range(experts)
            ]
        )

    rest = {name: tensor for name, tensor in tensors.items() if not name.startswith("experts.")}
    return rest | {"experts.gate_up_proj": stack("gate", "up"), "experts.down_proj": stack("down")}


def loaded(reference, tensors, device, **options):
    moe = ex.create_moe(**reference.options | options, device=device)
    moe.load_weights(tensors)
    return moe


def without(tensors, name):
    return {key: tensor for key, tensor in tensors.items() if key != name}


@pytest.mark.parametrize("weight_format", FORMATS)
def test_floats_convert_alike_in_every_spelling(weight_format, device):
    reference = Reference()
    tensors, x = reference.tensors, reference.inputs(9, device)
    y = loaded(reference, tensors, device, weight_format=weight_format)(x)
    # Each matrix rounds by about 2.7% in FP8 and 11% in four bits, and there are three.
    assert relative_error(y, reference(x)) < (0.09 if "fp8" in weight_format else 0.25)
    mixtral = {
        name.replace("gate_proj", "w1").replace("up_proj", "w3").replace("down_proj", "w2"): tensor
        for name, tensor in tensors.items()
    }
    as_numpy = [(name, tensor.float().numpy()) for name, tensor in tensors.items()]
    on_device = {name: tensor.to(device) for name, tensor in fused(tensors).items()}
    for same in (on_device, mixtral, as_numpy):
        assert torch.equal(loaded(reference, same, device, weight_format=weight_format)(x), y)


@pytest.mark.parametrize("interleaved", [False, True])
def test_orientation_comes_from_a_flag(interleaved, device):
    reference = Reference(hidden_size=128, intermediate_size=64)
    tensors, x = fused(reference.tensors), reference.inputs(9, device)
    if interleaved:
        halves = tensors["experts.gate_up_proj"].chunk(2, 1)
        tensors["experts.gate_up_proj"] = torch.stack(halves, 2).flatten(1, 2)
    turned = {name: each.mT.contiguous() if each.ndim == 3 else each for name, each in tensors.items()}
    moe = loaded(reference, turned, device, fused_transposed=True, fused_interleaved=interleaved)
    assert torch.equal(moe(x), reference.layer(device)(x))
    with pytest.raises(ex.Error, match=r"experts.down_proj has shape \[8, 64, 128\]"):
        loaded(reference, turned, device)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: without(t, "experts.3.up_proj.weight_scale"), r"experts\.3\.up_proj\.weight_scale"),
        (lambda t: without(t, "gate.weight"), r"missing.*gate\.weight"),
        (lambda t: t | {"experts.3.upp_proj.weight": t["gate.weight"]}, "upp_proj"),
        (lambda t: t | {"experts.8.up_proj.weight": t["experts.7.up_proj.weight"]}, r"experts\.8"),
        (lambda t: t | {"experts.0.up_proj.bias": torch.zeros(96)}, r"experts\.0\.up_proj\.bias"),
        (lambda t: t | {"experts.0.w3.weight": t["experts.0.up_proj.weight"]}, "same weights"),
        (lambda t: t | {"gate.weight": t["gate.weight"].T}, r"gate\.weight has shape \[160, 8\]"),
        (lambda t: t | {"gate.weight": t["gate.weight"].int()}, r"gate\.weight is int32"),
        (lambda t: t | {"gate.weight": None}, r"gate\.weight is a NoneType"),
    ],
)
def test_a_strict_load_names_the_fault_and_writes_nothing(change, message, device):
    reference = Reference(weight_format="fp8")
    moe, x = reference.layer(device), reference.inputs(5, device)
    before = moe(x)
    with pytest.raises(ex.Error, match=message):
        moe.load_weights(change(reference.tensors | {"experts.0.down_proj.weight_scale": torch.ones(2, 1)}))
    assert torch.equal(moe(x), before)


def test_partial_loads_add_up(device):
    reference = Reference()
    moe, x = ex.create_moe(**reference.options, device=device), reference.inputs(5, device)
    for name, tensor in reference.tensors.items():
        with pytest.raises(ex.Error, match="not all been loaded"):
            moe(x)
        source = tensor.clone()
        moe.load_weights({name: source}, allow_partial_loading=True)
        source.zero_()
    before = moe(x)
    assert torch.equal(before, reference.layer(device)(x))
    moe.load_weights({"experts.down_proj": 2 * fused(reference.tensors)["experts.down_proj"]}, True)
    assert torch.equal(moe(x), 2 * before)
    with pytest.raises(ex.Error, match="unknown tensor gates"):
        moe.load_weights({"gates.weight": x}, allow_partial_loading=True)


@pytest.mark.parametrize("partial", [False, True])
def test_the_correction_bias_is_optional(partial, device):
    moe, x = ex.create_moe(4, 128, 128, ex.Routing(1, "sigmoid"), device=device), probe_input(1, device)
    moe.load_weights(probe_tensors(4), partial)
    assert moe.route(x)[0].item() == 0
    moe.load_weights(probe_tensors(4) | {BIAS: torch.arange(4.0)}, partial)
    assert moe.route(x)[0].item() == 3
    moe.load_weights(probe_tensors(4), partial)
    assert moe.route(x)[0].item() == 3


@pytest.mark.parametrize("weight_format", ["bf16", "fp8", "nvfp4"])
def test_nan_weights_stop_the_layer_until_they_are_replaced(weight_format, device):
    moe = ex.create_moe(4, 128, 128, ex.Routing(1), weight_format=weight_format, device=device)
    tensors = probe_tensors(4)
    tensors["experts.down_proj"][2, 5, 5] = torch.nan
    with pytest.raises(ex.Error, match=r"experts\.down_proj holds a NaN"):
        moe.load_weights(tensors)
    with pytest.raises(ex.Error, match="cannot run"):
        moe(probe_input(1, device))
    moe.load_weights(probe_tensors(4))
    assert moe(probe_input(1, device))[0, 0].item() == pytest.approx(0.7311 / 4, rel=0.01)


def nvfp4_probe(device, gate_scale, up_scale, down_codes, down_scales):
    """One expert. The arguments for down fill its first column."""
    rows = len(down_codes)
    tensors = {"gate.weight": torch.zeros(1, rows)}
    for part, scale in (("gate", gate_scale), ("up", up_scale), ("down", 1.0)):
        shape = (rows, 32) if part == "down" else (32, rows)
        codes = torch.zeros(shape[0], shape[1] // 2, dtype=torch.uint8)
        scales = torch.full((shape[0], shape[1] // 16), 0x38, dtype=torch.uint8)  # 1.0
        codes[0, 0] = E2M1.index(1)
        if part == "down":
            codes[:, 0], scales[:, 0] = down_codes, down_scales
        tensors[f"experts.0.{part}_proj.weight"] = codes
        tensors[f"experts.0.{part}_proj.weight_scale"] = scales.view(torch.float8_e4m3fn)
        tensors[f"experts.0.{part}_proj.weight_scale_2"] = torch.tensor(scale)
    moe = ex.create_moe(1, rows, 32, ex.Routing(1), weight_format="nvfp4", device=device)
    moe.load_weights(tensors)
    return moe(probe_input(1, device, rows))[0].cpu()


def test_gate_and_up_keep_their_own_global_scales(device):
    y = nvfp4_probe(device, 1.0, 4.0, torch.full((32,), E2M1.index(1)), 0x38)
    assert y[0].item() == pytest.approx(2.924, rel=0.01)


def test_every_nvfp4_code_with_every_scale(device):
    codes, scales = torch.arange(2048) % 16, (torch.arange(2048) // 16).clamp(max=0x7E).to(torch.uint8)
    y = nvfp4_probe(device, 32.0, 1 / 32, codes, scales)  # silu(32) / 32 rounds to 1
    assert torch.equal(y, torch.tensor(E2M1)[codes] * scales.view(torch.float8_e4m3fn).float())


def test_fp8_blocks_that_the_width_cuts_short(device):
    reference = Reference(num_experts=2, hidden_size=128, intermediate_size=320, weight_format="fp8")
    assert len(reference.tensors["experts.0.up_proj.weight_scale"].unique()) == 3
    reference.fp8_activations = device != "cpu"
    x = reference.inputs(9, device)
    assert relative_error(reference.layer(device)(x), reference(x)) <= (0.01 if device == "cpu" else 0.015)
