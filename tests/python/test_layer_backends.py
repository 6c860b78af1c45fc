"""The GPU backends, and FP8 activations with MXFP4 weights."""

import pytest
import torch
from layer_reference import Reference
from tiny_models import relative_error
from torch.profiler import ProfilerActivity, profile

import expertly as ex
from expertly import _core, arrays

DEEPSEEK = {
    "num_experts": 32,
    "routing": ex.Routing(4, "sigmoid", normalize=True, scale=2.5, groups=4, top_groups=2),
    "shared_size": 192,
}


def layers(*backends, **options):
    references = [Reference(backend=backend, **options) for backend in backends]
    return references[0], *(reference.layer("cuda") for reference in references)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("weight_format", ["bf16", "fp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize(
    "activation", [ex.SwiGLU(limit=1.0), ex.SiTU(4, 25), ex.GeGLU(), ex.ReLU2()], ids=repr
)
def test_mega_is_right_and_has_hoppers_bits(weight_format, activation):
    options = DEEPSEEK | {"weight_format": weight_format, "activation": activation}
    reference, mega, hopper, auto = layers("mega", "hopper", "auto", **options)
    assert (mega.backend, hopper.backend) == ("mega", "hopper")
    x = reference.inputs(3000, "cuda")
    y = mega(x)
    assert relative_error(y[:300], reference(x[:300])) <= (0.06 if weight_format == "fp8" else 0.01)
    for rows in (slice(7, 8), slice(2, 9), slice(100, 300), slice(None)):
        assert all(torch.equal(moe(x[rows]), y[rows]) for moe in (mega, hopper, auto))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("weight_format", ["bf16", "fp8", "nvfp4"])
@pytest.mark.parametrize(
    "options",
    [
        {"shared_size": 128, "shared_gate": True},
        {"shared_size": 128, "latent_size": 128},
        DEEPSEEK | {"shared_size": 256},
    ],
    ids=["gated", "latent", "groups"],
)
def test_a_lone_token_has_its_bits_in_a_batch(weight_format, options, monkeypatch):
    reference, moe = layers(
        "auto", hidden_size=256, intermediate_size=128, weight_format=weight_format, **options
    )
    x = reference.inputs(5, "cuda")
    x[1], x[2, 7], x[3] = 0, torch.nan, torch.inf
    together = moe(x)

    size = moe.scratch_bytes(1)
    block = torch.full((size + 4096,), 0xFF, dtype=torch.uint8, device="cuda")
    monkeypatch.setattr(arrays, "workspace", lambda *_: (_core.Workspace(block.data_ptr(), size, 0), block))
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        for row in x.split(1):
            moe(row, out=row)
        torch.cuda.synchronize()
    assert any("gemv_kernel" in event.name for event in recorded.events())
    torch.testing.assert_close(x, together, rtol=0, atol=0, equal_nan=True)
    assert (block[size:] == 0xFF).all()


@pytest.mark.gpu
@pytest.mark.parametrize("weight_format", ["bf16", "fp8", "mxfp4", "nvfp4"])
def test_the_portable_backend_is_right_and_batch_invariant(weight_format):
    reference, moe = layers("cuda", **DEEPSEEK, weight_format=weight_format)
    assert moe.backend == "cuda"
    x = reference.inputs(3000, "cuda")
    y = moe(x)
    assert relative_error(y[:300], reference(x[:300])) <= (0.06 if weight_format == "fp8" else 0.01)
    for rows in (slice(7, 8), slice(2, 9), slice(100, 300)):
        assert torch.equal(moe(x[rows]), y[rows])


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("tokens", [1, 700])
def test_mega_is_one_kernel(tokens):
    reference, moe = layers("mega", **DEEPSEEK, weight_format="fp8", shared_bf16=True)
    x = reference.inputs(tokens, "cuda")
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        moe(x)
        torch.cuda.synchronize()
    names = [event.name for event in recorded.events() if event.device_type.name == "CUDA"]
    (kernel,) = (name for name in names if not name.startswith("Memset"))
    assert "layer_kernel" in kernel


@pytest.mark.gpu
@pytest.mark.hopper
def test_mega_finishes_while_other_graphs_hold_the_sms():
    reference, moe = layers("mega", **DEEPSEEK, weight_format="fp8", hidden_size=1024)
    inputs = [reference.inputs(tokens, "cuda") for tokens in (1, 9, 64, 4000)]
    expected, outputs = [moe(x) for x in inputs], [torch.empty_like(x) for x in inputs]
    graphs = [torch.cuda.CUDAGraph() for _ in inputs]
    for graph, x, y in zip(graphs, inputs, outputs, strict=True):
        with torch.cuda.graph(graph):
            for _ in range(5):
                moe(x, out=y)
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(30):
        for y in outputs:
            y.zero_()
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert all(map(torch.equal, outputs, expected))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("backend", ["hopper", "mega"])
def test_fp8_activations_with_mxfp4(backend):
    options = {"weight_format": "mxfp4", "fp8_activations": True, "hidden_size": 416, "expert_bias": True}
    reference, moe = layers(backend, **options, activation=ex.SwiGLU.gpt_oss())
    x = reference.inputs(2000, "cuda")
    y = moe(x)
    assert relative_error(y, reference(x)) <= 0.015
    reference.fp8_activations = False
    assert 0.015 < relative_error(y, reference(x)) <= 0.06
    assert torch.equal(moe(x[5:6]), y[5:6])


def test_fp8_activations_are_never_dropped(device):
    with pytest.raises(
        ex.Error, match=r"fp8_activations is for MXFP4 experts, and experts\.0\.gate_proj is nvfp4"
    ):
        Reference(weight_format="nvfp4", fp8_activations=True).layer(device)
    with pytest.raises(ex.Error, match="cpu backend cannot run fp8_activations"):
        Reference(weight_format="mxfp4", fp8_activations=True).layer("cpu")


def test_mega_never_falls_back_to_the_cpu():
    with pytest.raises(ex.Error, match="mega backend cannot run on device cpu"):
        Reference(backend="mega").layer("cpu")
