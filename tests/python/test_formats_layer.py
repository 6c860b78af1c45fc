"""Quantised tensors given straight to a layer: scales that are easy to mix up, and resmoothing."""

import pytest
import torch
from published import E2M1, E4M3, LAYOUTS, encode_all, peaks, power_of_two, spread, swiglu_experts
from tiny_models import relative_error

import expertly as ex

GATE, UP, DOWN = (f"experts.0.{part}_proj." for part in ("gate", "up", "down"))


def layer(format, device, hidden=128, inner=128, experts=1):
    routing = ex.Routing(top_k=1)
    return ex.create_moe(
        experts, hidden, inner, routing, weight_format=format, device=device, has_router=False
    )


def corner(value, shape=(128, 128), dtype=torch.float32):
    matrix = torch.zeros(shape)
    matrix[0, 0] = value
    return matrix.to(dtype)


def probe(moe):
    """The first expert's output for the input (1, 0, ..., 0)."""
    x = corner(1, (1, moe.hidden_size)).to(moe.device)
    ids = torch.zeros(1, 1, dtype=torch.int32, device=moe.device)
    return moe.experts(x, ids, torch.ones(1, 1, device=moe.device))[0].cpu()


def random_experts(experts, hidden, inner):
    """Each 128x128 block has a size of its own."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for expert in range(experts):
        for part, shape in (("gate", (inner, hidden)), ("up", (inner, hidden)), ("down", (hidden, inner))):
            weight = torch.randn(shape, generator=generator) * shape[1] ** -0.5
            sizes = 0.25 + 1.5 * torch.rand(peaks(weight, 128, 128).shape, generator=generator)
            tensors[f"experts.{expert}.{part}_proj.weight"] = weight * spread(sizes, 128, 128, weight)
    return tensors


@pytest.mark.parametrize("maker", ["modelopt", "compressed-tensors", "fp8"])
def test_gate_and_up_keep_their_own_global_scales(maker, device):
    tensors = {}
    for name, scale in ((GATE, 1.0), (UP, 4.0), (DOWN, 1.0)):
        codes, ones = corner(2, (128, 64), torch.uint8), torch.ones(128, 8).to(E4M3)
        if maker == "modelopt":
            pieces = {"weight": codes, "weight_scale": ones, "weight_scale_2": torch.tensor(scale)}
        elif maker == "compressed-tensors":
            pieces = {"weight_packed": codes, "weight_scale": ones}
            pieces["weight_global_scale"] = torch.tensor([1 / scale])
        else:
            pieces = {"weight": corner(1, dtype=E4M3), "weight_scale": torch.tensor(scale)}
        tensors |= {name + suffix: piece for suffix, piece in pieces.items()}
    moe = layer("fp8-tensor" if maker == "fp8" else "nvfp4", device)
    moe.load_weights(tensors)
    assert probe(moe)[0].item() == pytest.approx(2.924, rel=0.01)


def test_every_nvfp4_code_meets_every_scale_byte(device):
    # Row r of down holds code r % 16 under scale byte r // 16, and the probe reads its first column.
    rows = torch.arange(16 * 128).clamp(max=16 * 0x7F - 1)
    codes, scales = (rows % 16).to(torch.uint8), (rows // 16).to(torch.uint8)
    moe = layer("nvfp4", device, hidden=len(rows))
    moe.load_weights(
        {
            GATE + "weight": corner(32, (128, len(rows))),
            UP + "weight": corner(1 / 32, (128, len(rows))),
            DOWN + "weight": codes[:, None].repeat(1, 64),
            DOWN + "weight_scale": scales[:, None].repeat(1, 8).view(E4M3),
            DOWN + "weight_scale_2": torch.tensor(1.0),
        }
    )
    values = torch.tensor(E2M1 + [-value for value in E2M1])[codes.long()] * scales.view(E4M3).float()
    assert values[16 + 7] == 0.01171875
    assert torch.equal(probe(moe), values)


@pytest.mark.parametrize(
    ("layout", "hidden", "inner"),
    [("block-f32", 256, 320), ("block-f32", 320, 384), ("ct-mxfp4", 2880, 2880), ("block-f32", 2880, 192)],
)
def test_widths_that_end_inside_a_block(layout, hidden, inner, device):
    stored, decoded = encode_all(random_experts(1, hidden, inner), LAYOUTS[layout].encode)
    moe = layer(LAYOUTS[layout].format, device, hidden, inner)
    moe.load_weights(stored)
    x = torch.randn(9, hidden, generator=torch.Generator().manual_seed(1)).bfloat16().to(device)
    ids, weights = torch.zeros(9, 1, dtype=torch.int32, device=device), torch.ones(9, 1, device=device)
    error = relative_error(moe.experts(x, ids, weights), swiglu_experts(x, ids, weights, decoded))
    assert error <= (0.06 if device == "cuda" and layout == "block-f32" else 0.01)


def test_int4_groups_that_overhang_the_row_are_refused():
    stored, _ = encode_all(random_experts(1, 192, 128), LAYOUTS["ct-int4-128"].encode)
    with pytest.raises(ex.Error, match=r"gate_proj\.weight_scale has shape"):
        layer("int4", "cpu", hidden=192).load_weights(stored)


def test_resmoothing_runs_once_for_each_arrival(device):
    others = {GATE + "weight": corner(32), UP + "weight": corner(1 / 32)}
    block = {DOWN + "weight": corner(256, dtype=E4M3), DOWN + "weight_scale_inv": torch.tensor([[0.75]])}
    moe = layer("fp8-ue8m0", device)
    for tensors in (others | block, {}, {}, block, others, dict(reversed(block.items()))):
        with moe.refit(partial=True) as refit:
            for name, tensor in tensors.items():
                refit.load({name: tensor})
        assert probe(moe)[0].item() == pytest.approx(192, rel=1e-4)


def test_resmoothing_follows_its_definition(device):
    stored, decoded = encode_all(random_experts(2, 256, 320), LAYOUTS["block-f32"].encode)
    smoothed = {}
    for name, values in decoded.items():
        scales, _ = power_of_two(peaks(values, 128, 128).clamp(min=1e-4) / 448)
        smoothed |= {name: (values / spread(scales, 128, 128, values)).to(E4M3), name + "_scale_inv": scales}
    ours, expected = (layer(format, device, 256, 320, 2) for format in ("fp8-ue8m0", "fp8"))
    ours.load_weights(stored)
    expected.load_weights(smoothed)
    assert ours.checksums() == expected.checksums()
    assert ours.weight_bytes == expected.weight_bytes


@pytest.mark.parametrize(("format", "bits"), [("nvfp4", 4.5), ("mxfp4", 4.25), ("int4", 4.5), ("fp8", 8)])
def test_weights_stay_narrow_in_memory(format, bits):
    held = 8 * layer(format, "cpu", 2048, 2048, experts=16).weight_bytes / (16 * 3 * 2048**2)
    assert bits <= held <= bits + 0.1  # allocations are rounded up to 2 MiB
