"""Graphs, streams, devices and full sizes."""

import gc

import pytest
import torch
from hardware import has_hopper
from layer_reference import Reference
from tiny_models import relative_error

import expertly as ex

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def free_memory():
    """Freeing an earlier test's layer waits for the device, which would end a capture."""
    gc.collect()
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("weight_format", ["bf16", "fp8", "nvfp4"])
def test_a_graph_outlives_a_larger_call_and_a_reload(weight_format):
    reference = Reference(weight_format=weight_format, shared_size=64)
    moe, many = reference.layer("cuda"), reference.inputs(4096, "cuda")
    expected, x = moe(many[:8]), torch.zeros_like(many[:8])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = moe(x)

    moe.reserve(4096)
    assert torch.equal(moe(many)[:8], expected)
    torch.cuda.empty_cache()
    x.copy_(many[:8])
    for padding in (0, torch.nan, 1e30):
        x[5:] = padding
        graph.replay()
        assert torch.equal(y[:5], expected[:5])

    moe.load_weights({"gate.weight": -reference.tensors["gate.weight"]}, allow_partial_loading=True)
    x.copy_(many[:8])
    graph.replay()
    assert torch.equal(y, moe(x))
    assert not torch.equal(y, expected)


def test_two_streams_at_once():
    reference = Reference(hidden_size=512, intermediate_size=256, shared_size=256)
    moe = reference.layer("cuda")
    inputs = [reference.inputs(tokens, "cuda") for tokens in (4096, 300)]
    expected = [moe(x) for x in inputs]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    results = []
    for _ in range(20):
        for stream, x in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                late = torch.zeros_like(x)
                torch.cuda._sleep(200_000)  # a kernel on any other stream would read the zeros
                results.append(moe(late.copy_(x)))
    torch.cuda.synchronize()
    assert all(torch.equal(y, expected[i % 2]) for i, y in enumerate(results))


def test_a_wrong_device_or_size_is_named():
    reference = Reference()
    moe, x = reference.layer("cuda"), reference.inputs(3, "cuda")
    assert (moe.device, moe.backend) == ("cuda:0", "hopper+mega" if has_hopper() else "cuda")
    with pytest.raises(ex.Error, match="x is on device cpu"):
        moe(x.cpu())
    with pytest.raises(ex.Error, match="out is on device cpu"):
        moe(x, out=x.cpu())
    with pytest.raises(ex.Error, match="x is on device cuda:0"):
        reference.layer("cpu")(x)
    with pytest.raises(ex.Error, match="100 columns"):
        ex.create_moe(8, 100, 64, ex.Routing(2), device="cuda")


@pytest.mark.large
@pytest.mark.parametrize("weight_format", ["bf16", "fp8"])
def test_40000_tokens_at_hidden_size_7168(weight_format):
    sizes = {"hidden_size": 7168, "intermediate_size": 256}
    reference = Reference("cuda", **sizes, routing=ex.Routing(8), weight_format=weight_format)
    reference.fp8_activations = weight_format == "fp8"
    x = reference.inputs(8, "cuda")
    y = reference.layer("cuda")(x.repeat(5000, 1)).view(5000, 8, -1)
    assert relative_error(y[0], reference(x)) <= (0.015 if reference.fp8_activations else 0.01)
    assert (y == y[0]).all()


@pytest.mark.large
def test_kimi_k3_at_full_size():
    reference = Reference(
        "cuda",
        num_experts=896,
        hidden_size=7168,
        intermediate_size=3072,
        routing=ex.Routing(16, "sigmoid", normalize=True),
        activation=ex.SiTU(beta=4, linear_beta=25),
        weight_format="mxfp4",
        shared_size=6144,
        shared_bf16=True,
        latent_size=3584,
        latent_norm_eps=1e-5,
    )
    reference.tensors["gate.e_score_correction_bias"] = reference.random(896, spread=0.02).float()
    moe, x = reference.layer("cuda"), reference.inputs(2048, "cuda", spread=2)
    assert moe.weight_bytes < 15.5 * 2**30
    expected = reference(x[:16])
    errors = [relative_error(moe(x[:tokens])[:16], expected) for tokens in (16, 2048)]
    print(f"Kimi K3, relative error at 16 and 2,048 tokens: {errors}")
    assert max(errors) <= 0.01
