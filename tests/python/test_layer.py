"""create_moe against float64: every activation, format and kind of block, and the ways to call it."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_reference import FORMATS, Reference, probe_input, probe_tensors
from tiny_models import relative_error

import expertly as ex
from expertly import _core, arrays

SILU_OF_ONE = 0.7310586
ACTIVATIONS = [
    ex.SwiGLU(),
    ex.SwiGLU(limit=1.5),
    ex.SwiGLU.gpt_oss(limit=1.5),
    ex.GeGLU(),
    ex.GeGLU(approximate=True),
    ex.ReLU2(),
    ex.SiTU(beta=2),
    ex.SiTU(beta=2, linear_beta=1.5),
]
BLOCKS = {
    "shared": {"shared_size": 224},
    "shared in BF16": {"shared_size": 224, "shared_bf16": True},
    "gated shared": {"shared_size": 224, "shared_gate": True},
    "shared with no gate matrix": {"shared_size": 64, "activation": ex.ReLU2()},
    "weight on input": {"routing": ex.Routing(2, "sigmoid", weight_on_input=True), "shared_size": 96},
    "latent": {"latent_size": 64},
    "latent, normed and gated": {
        "latent_size": 64,
        "latent_norm_eps": 1e-5,
        "shared_size": 96,
        "shared_gate": True,
    },
}


def check(reference, device, tokens=37):
    x = reference.inputs(tokens, device)
    y = reference.layer(device)(x)
    if device == "cpu" or not reference.options["weight_format"].startswith("fp8"):
        assert relative_error(y, reference(x)) <= 0.01
        return
    assert relative_error(y, reference(x)) <= 0.06
    reference.fp8_activations = True
    assert relative_error(y, reference(x)) <= 0.015


def probe(device, experts=4, top_k=2, **options):
    moe = ex.create_moe(experts, 128, 128, ex.Routing(top_k), device=device, **options)
    moe.load_weights(probe_tensors(experts))
    return moe


@pytest.fixture(scope="module")
def moe(device):
    return Reference(shared_size=64, shared_gate=True).layer(device)


@pytest.fixture
def x(device):
    return Reference().inputs(12, device)


@pytest.mark.parametrize("weight_format", FORMATS)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_activation_in_format(activation, weight_format, device):
    biased = activation == ex.SwiGLU.gpt_oss(1.5)
    check(Reference(activation=activation, weight_format=weight_format, expert_bias=biased), device)


@pytest.mark.parametrize("weight_format", ["bf16", "fp8", "mxfp4"])
@pytest.mark.parametrize("block", BLOCKS)
def test_block(block, weight_format, device):
    check(Reference(weight_format=weight_format, **BLOCKS[block]), device)


@pytest.mark.parametrize("block", BLOCKS)
def test_block_with_the_callers_routing(block, device):
    reference = Reference(**BLOCKS[block])
    x = reference.inputs(9, device)
    ids, weights = reference.route(-x)
    y = reference.layer(device)(x, ids=ids.to(device), weights=weights.to(device))
    assert relative_error(y, reference(x, (ids, weights))) <= 0.01


def test_gpt_oss_width(device):
    sizes = {"num_experts": 2, "hidden_size": 2880, "intermediate_size": 96}
    check(
        Reference(**sizes, weight_format="mxfp4", activation=ex.SwiGLU.gpt_oss(), expert_bias=True), device, 5
    )


@settings(max_examples=20)
@given(st.integers(2, 9), st.integers(4, 40), st.integers(4, 40), st.integers(8, 70))
def test_any_sizes(device, experts, hidden, inner, tokens):
    multiple = 3 if device == "cpu" else 8
    sizes = {"hidden_size": hidden * multiple, "intermediate_size": inner * multiple}
    check(Reference(num_experts=experts, shared_size=inner * multiple, **sizes), device, tokens)


@pytest.mark.parametrize("weight_format", FORMATS)
def test_the_limit_reaches_every_format(weight_format, device):
    moe = ex.create_moe(
        4, 128, 128, ex.Routing(1, normalize=True), ex.SwiGLU(10), weight_format, device=device
    )
    tensors = probe_tensors(4)
    tensors["experts.gate_up_proj"][:, 0, 0], tensors["experts.gate_up_proj"][:, 128, 0] = 20, -20
    moe.load_weights(tensors)
    rounding = 0.07 if weight_format == "int4" else 0.01  # INT4 holds a lone 1 as 7 / 7.5
    assert moe(probe_input(1, device))[0, 0].item() == pytest.approx(-99.995, rel=rounding)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_output_has_the_inputs_dtype_and_shape(moe, x, dtype):
    x = x.half().bfloat16()
    y = moe(x.to(dtype).reshape(3, 4, -1))
    assert y.dtype == dtype
    assert torch.equal(y, moe(x).to(dtype).reshape(3, 4, -1))
    assert torch.equal(moe(x[5].to(dtype)), y[1, 1])


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_numpy_in_numpy_out(moe, x, dtype):
    array = x.float().cpu().numpy().astype(dtype)
    array.flags.writeable = False
    twin = torch.tensor(array, device=x.device)
    y = moe(array)
    assert isinstance(y, np.ndarray)
    assert y.dtype == dtype
    np.testing.assert_array_equal(y, moe(twin).cpu().numpy())
    np.testing.assert_array_equal(moe(array[::-2]), y[::-2])
    np.testing.assert_array_equal(moe(np.asfortranarray(array)), y)
    expected = moe.experts(twin, *moe.route(twin)).cpu().numpy()
    np.testing.assert_array_equal(moe.experts(array, *moe.route(array)), expected)
    assert moe(array[:0]).shape == (0, 160)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_out(moe, x, dtype):
    x = x.to(dtype)
    expected, out = moe(x), torch.empty_like(x)
    assert moe(x, out=out) is out
    assert torch.equal(out, expected)
    assert torch.equal(moe(x, out=x), expected)
    both = x.new_zeros(13, 160)
    both[:12] = out
    assert torch.equal(moe(both[:12], out=both[1:]), moe(out))


def test_strided_and_unaligned_input(moe, x):
    expected = moe(x)
    unaligned = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    for same in (x.T.contiguous().T, x.repeat(1, 2)[:, 160:], x.repeat_interleave(2, 1)[:, ::2], unaligned):
        assert torch.equal(moe(same), expected)
    assert torch.equal(moe(x[:1].expand(7, -1)), expected[:1].expand(7, -1))
    assert torch.equal(moe(x, out=unaligned), expected)


def test_no_tokens(moe, x):
    ids, weights = moe.route(x[:0])
    assert ids.shape == weights.shape == (0, 2)
    assert moe(x[:0]).shape == moe.experts(x[:0], ids, weights).shape == (0, 160)


@pytest.mark.parametrize("weight_format", ["bf16", "fp8", "nvfp4"])
def test_a_token_has_the_same_bits_in_any_batch(weight_format, device):
    reference = Reference(weight_format=weight_format, shared_size=64)
    moe, x = reference.layer(device), reference.inputs(700, device)
    whole = moe(x)
    for tokens in (1, 3, 129):
        assert torch.equal(moe(x[-tokens:]), whole[-tokens:])
    for padding in (0, torch.nan, torch.inf, 1e30):
        x[5:8] = padding
        assert torch.equal(moe(x[:8])[:5], whole[:5])


@pytest.mark.parametrize("weight_format", ["bf16", "fp8", "mxfp4"])
@pytest.mark.parametrize("tokens", [1, 3, 129])
def test_scratch_may_hold_anything_and_is_not_overrun(tokens, weight_format, device, monkeypatch):
    reference = Reference(weight_format=weight_format, **BLOCKS["latent, normed and gated"])
    moe, x = reference.layer(device), reference.inputs(tokens, device).float()
    expected, size = moe(x), moe.scratch_bytes(tokens)
    assert expected.isfinite().all()
    for byte in (0x00, 0xFF):
        block = torch.full((size + 4096,), byte, dtype=torch.uint8, device=device)
        start = -block.data_ptr() % 256
        given = _core.Workspace(block.data_ptr() + start, size, 0), block
        monkeypatch.setattr(arrays, "workspace", lambda *_, given=given: given)
        assert torch.equal(moe(x), expected)
        assert (block[start + size :] == byte).all()


def test_scratch_for_more_tokens_is_never_smaller(moe):
    sizes = [moe.scratch_bytes(tokens) for tokens in range(600)]
    assert sizes == sorted(sizes)


def test_scratch_grows_at_most_linearly(moe):
    for tokens in (1, 100, 10_000):
        assert moe.scratch_bytes(10 * tokens) <= 10 * moe.scratch_bytes(tokens)


@pytest.mark.parametrize(
    ("ids", "multiple"),
    [([1, -1], 1), ([-1, -1], 0), ([4, 1], 1), ([2**31 - 1, 3], 2), ([2**32 + 1, -(2**32)], 0), ([2, 2], 3)],
)
def test_ids_out_of_range_or_repeated(ids, multiple, device):
    ids = torch.tensor([ids], device=device, dtype=torch.int32 if max(ids) < 2**31 else torch.int64)
    y = probe(device).experts(probe_input(1, device), ids, torch.full((1, 2), 0.5, device=device))
    assert y[0, 0].item() == pytest.approx(multiple * SILU_OF_ONE, rel=0.01)
    assert not y[0, 1:].any()


def test_all_tokens_on_one_expert(device):
    ids, weights = torch.full((129, 1), 7, device=device), torch.ones(129, 1, device=device)
    y = probe(device, experts=8, top_k=1).experts(probe_input(129, device), ids, weights)
    assert y[:, 0].tolist() == pytest.approx([8 * SILU_OF_ONE] * 129, rel=0.01)


def test_sums_have_one_order(device):
    ids = torch.tensor([[0, 1, 3]], device=device).expand(256, -1)
    weights = torch.tensor([[2**25, 0.5, -(2**23)]], device=device).expand(256, -1)
    moe, x = probe(device, top_k=3), probe_input(256, device)
    results = torch.stack([moe.experts(x, ids, weights)[:, 0] for _ in range(20 if device == "cpu" else 200)])
    assert len(results.unique()) == 1


def test_the_routed_scale_applies_once_and_spares_the_shared_expert(device):
    moe = ex.create_moe(1, 128, 128, ex.Routing(1, scale=2.5), shared_size=128, device=device)
    one = torch.zeros(128, 128)
    one[0, 0] = 1
    moe.load_weights(
        probe_tensors(1) | {f"shared_experts.{part}_proj.weight": one for part in ("gate", "up", "down")}
    )
    assert moe(probe_input(1, device))[0, 0].item() == pytest.approx(3.5 * SILU_OF_ONE, rel=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda moe, x: moe(x[:, :64]), r"x has shape \[12, 64\].*160"),
        (lambda moe, x: moe(x[0, 0]), r"x has shape \[\]"),
        (lambda moe, x: moe(x.double()), "x has dtype float64"),
        (lambda moe, x: moe(np.zeros((2, 160), np.int16)), "x has dtype int16"),
        (lambda moe, x: moe(x.tolist()), "x is a list"),
        (lambda moe, x: moe(x.to("meta")), "meta"),
        (lambda moe, x: moe(x.to_sparse()), "sparse"),
        (lambda moe, x: moe(torch.complex(x.float(), x.float()).conj().imag), "negated"),
        (lambda moe, x: moe(x.requires_grad_()), "x requires gradients"),
        (lambda moe, x: moe(x, out=x[:3]), r"out has shape \[3, 160\]"),
        (lambda moe, x: moe(x, out=x.float()), "out has dtype float32"),
        (lambda moe, x: moe(x, out=x.T.contiguous().T), "out must be contiguous"),
        (lambda moe, x: moe.experts(x, *moe.route(x[:5])), r"ids has shape \[5, 2\]"),
        (lambda moe, x: moe.experts(x, *moe.route(x)[::-1]), "ids has dtype float32"),
        (lambda moe, x: moe.experts(x, moe.route(x)[0], x[:, :3]), r"weights has shape \[12, 3\]"),
        (lambda moe, x: moe.experts(x, moe.route(x)[0], x[:, :2].requires_grad_()), "weights requires grad"),
        (lambda moe, x: moe(x, weights=moe.route(x)[1]), "ids is a NoneType"),
        (lambda moe, x: moe(x, ids=moe.route(x)[0][:1]), "ids has shape"),
        (lambda moe, x: moe.refit(partial="no"), "partial is 'no'"),
        (lambda moe, x: moe.load_weights({}, "no"), "allow_partial_loading is 'no'"),
        (lambda moe, x: ex.create_moe(8, 32, 32, ex.Routing(2), batch_invariant="no"), "batch_invariant is"),
        (lambda moe, x: ex.load_moe(".", 1, batch_invariant=None), "batch_invariant is None"),
        (lambda moe, x: ex.load_moe(None, 1), "model is None"),
        (lambda moe, x: ex.create_moe(8, 32, 32, ex.Routing(2, jitter=0.1)), "sparse_mixer only"),
        (lambda moe, x: ex.create_moe(8, 32, 32, ex.Routing(2, "sparse_mixer", True)), "normalize"),
        (lambda moe, x: moe.reserve(-1), "tokens is -1"),
        (lambda moe, x: moe.reserve(1.5), "max_tokens is 1.5"),
    ],
)
def test_a_wrong_call_is_named(moe, x, call, message):
    with pytest.raises(ex.Error, match=message):
        call(moe, x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_experts": 1025}, "1025"),
        ({"num_experts": 64, "routing": ex.Routing(33)}, "top_k is 33"),
        ({"routing": ex.Routing(9)}, "top_k is 9"),
        ({"routing": ex.Routing(2, groups=3)}, "3 groups"),
        ({"routing": ex.Routing(2, "sparsemixer")}, "sparsemixer"),
        ({"routing": 2}, "routing is 2"),
        ({"hidden_size": 0}, "hidden_size is 0"),
        ({"hidden_size": 2**40}, "hidden_size"),
        ({"hidden_size": 2**20, "intermediate_size": 2**20, "num_experts": 1024}, "memory"),
        ({"activation": "silu"}, "activation is 'silu'"),
        ({"activation": ex.SwiGLU(limit=0)}, "limit is 0"),
        ({"activation": ex.SiTU(beta=-1)}, "beta is -1"),
        ({"activation": ex.GeGLU(approximate="none")}, "approximate is 'none'"),
        ({"weight_format": "fp6"}, "fp6"),
        ({"weight_format": "mxfp4", "hidden_size": 72}, "72 columns.*mxfp4"),
        ({"shared_gate": True}, "shared_size is 0"),
        ({"shared_gate": True, "shared_size": 32, "has_router": False}, "has_router"),
        ({"latent_norm_eps": 1e-5}, "latent_size"),
        ({"backend": "triton"}, "triton"),
        ({"backend": "hopper"}, "hopper backend cannot run on device cpu"),
        ({"device": "tpu"}, "tpu"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    usual = {
        "num_experts": 8,
        "hidden_size": 64,
        "intermediate_size": 64,
        "routing": ex.Routing(2),
        "device": "cpu",
    }
    with pytest.raises(ex.Error, match=message):
        ex.create_moe(**usual | options)
