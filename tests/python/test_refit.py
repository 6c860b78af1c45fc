"""A refit equals a fresh load, bit for bit."""

import gc
import random
import runpy
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_reference import FORMATS
from refit_support import (
    EXPERTS,
    HIDDEN,
    behaviour,
    by_module,
    checkpoint,
    engine,
    flat,
    fresh_behaviour,
    fresh_engine,
    layer,
    layer_weights,
    refit,
    without,
    write_checkpoint,
)
from tiny_models import FAMILIES, save, tiny_model

import expertly as ex

ROUNDS = st.lists(
    st.fixed_dictionaries(
        {
            "seed": st.integers(1, 2),
            "quantized": st.booleans(),
            "share": st.sampled_from([1.0, 0.5, 0.1]),
            "largest_bucket": st.sampled_from([1, 4, 1000]),
            "order": st.integers(0, 2**16),
        }
    ),
    min_size=1,
    max_size=3,
)


def send(owner, weights_of, weight_format, device, seed, quantized, share, largest_bucket, order):
    """One refit, in shuffled buckets that are spoilt as soon as each is loaded. Returns what it sent."""
    chance = random.Random(order)
    modules = by_module(weights_of(seed), weight_format if quantized else "bf16", order)
    modules = {name: pieces for name, pieces in modules.items() if chance.random() < share}
    waiting = list(flat(modules).items())
    chance.shuffle(waiting)
    with owner.refit(partial=share < 1) as opened:
        while waiting:
            size = chance.randint(1, largest_bucket)
            bucket = {
                name: value.to(chance.choice(["cpu", device]), copy=True) for name, value in waiting[:size]
            }
            opened.load(bucket)
            for value in bucket.values():
                value.view(torch.uint8).fill_(0xFF)
            del waiting[:size]
    return modules


@pytest.mark.parametrize("weight_format", FORMATS)
def test_any_refits_of_an_engine_equal_a_fresh_load(device, weight_format):
    llm = fresh_engine(checkpoint(0), device, weight_format)
    behaviour(llm)
    held = by_module(checkpoint(0), "bf16", 0)

    @settings(max_examples=6)
    @given(ROUNDS)
    def check(rounds):
        version = llm.weight_version
        for each in rounds:
            held.update(send(llm, checkpoint, weight_format, device, **each))
        assert llm.weight_version == version + len(rounds)
        assert behaviour(llm) == behaviour(fresh_engine(flat(held), device, weight_format))

    check()


def captured(moe, x):
    """A function that gives moe(x): on a GPU, by replaying a graph."""
    if not x.is_cuda:
        return lambda: moe(x)
    out = moe(x)
    gc.collect()  # freeing a layer waits for the device, which a capture forbids
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        moe(x, out=out)
    return lambda: graph.replay() or out.clone()


def tokens(device):
    return torch.randn(9, HIDDEN, generator=torch.Generator().manual_seed(0)).bfloat16().to(device)


@pytest.mark.parametrize("weight_format", FORMATS)
def test_any_refits_of_a_layer_equal_a_fresh_load(device, weight_format):
    moe, x = layer(layer_weights(0), device, weight_format), tokens(device)
    replay = captured(moe, x)
    held = by_module(layer_weights(0), "bf16", 0)

    @settings(max_examples=15)
    @given(ROUNDS)
    def check(rounds):
        for each in rounds:
            held.update(send(moe, layer_weights, weight_format, device, **each))
        fresh = layer(flat(held), device, weight_format)
        assert moe.checksums() == fresh.checksums()
        assert torch.equal(replay(), fresh(x))

    check()


@pytest.mark.parametrize("weight_format", FORMATS)
def test_doubling_down_doubles_a_captured_output(device, weight_format):
    weights = layer_weights(0)
    moe, x = layer(weights, device, weight_format), tokens(device)
    replay = captured(moe, x)
    before = replay()
    refit(moe, {name: 2 * value for name, value in weights.items() if "down" in name}, partial=True)
    torch.full((8 << 20,), torch.nan, device=device)  # over whatever was freed
    assert before.abs().max() > 0
    assert torch.equal(replay(), 2 * before)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_live_transformers_model_refits_by_its_own_names(device, family, tmp_path):
    trained = tiny_model(family, seed=1)
    llm = engine(save(tiny_model(family), tmp_path / "old"), device, "fp8")
    old = behaviour(llm)
    expected = behaviour(engine(save(trained, tmp_path / "new"), device, "fp8"))
    assert old["logits"] != expected["logits"]
    refit(llm, trained.to(device, torch.bfloat16).state_dict())
    assert behaviour(llm) == expected


def test_tied_embeddings_refit_from_parameters_or_a_state_dict(device, tmp_path):
    models = [tiny_model("granitemoe", seed, tie_word_embeddings=True).requires_grad_() for seed in (0, 1)]
    engines = [engine(save(model, tmp_path / str(i)), device) for i, model in enumerate(models)]
    expected = [behaviour(llm) for llm in engines]
    refit(engines[0], models[1].named_parameters())
    refit(engines[1], models[0].state_dict())
    assert [behaviour(llm) for llm in engines] == expected[::-1]


def test_refit_from_a_folder(device, tmp_path):
    llm = fresh_engine(checkpoint(0), device, "nvfp4")
    assert llm.weight_version == 0
    behaviour(llm)
    llm.refit_from(write_checkpoint(checkpoint(1), tmp_path))
    assert llm.weight_version == 1
    assert behaviour(llm) == fresh_behaviour(1, device, "nvfp4")


@pytest.mark.parametrize("weight_format", ["bf16", "fp8", "fp8-tensor", "nvfp4"])
def test_files_of_many_chunks_equal_their_tensors(device, weight_format, tmp_path):
    model = tiny_model(
        "qwen3_moe", hidden_size=1024, moe_intermediate_size=640, num_experts=4, vocab_size=5000
    )
    save(model, tmp_path)
    reports = []
    llm = ex.LLM(tmp_path, device, weight_format, 128, progress=lambda *report: reports.append(report))
    assert reports == sorted(reports)
    assert (reports[0][0], reports[-1][0]) == (0, reports[0][1])
    loaded = llm.checksums()
    refit(llm, {name: value.to(device) for name, value in model.named_parameters()})
    assert llm.checksums() == loaded


def inside_larger(value, step, skip):
    larger = value.new_zeros(*value.shape[:-1], skip + step * value.shape[-1] + 3)
    view = larger[..., skip : skip + step * value.shape[-1] : step]
    view.copy_(value)
    return view


LAYOUTS = {
    "contiguous": lambda value: value,
    "transposed": lambda value: value.t().contiguous().t(),
    "padded and unaligned": lambda value: inside_larger(value, 1, 1),
    "every other column": lambda value: inside_larger(value, 2, 0),
}


@pytest.mark.parametrize("weight_format", ["bf16", "fp8-ue8m0", "nvfp4", "int4"])
@pytest.mark.parametrize(
    "place", ["host", *(pytest.param(p, marks=pytest.mark.gpu) for p in ("pinned", "cuda"))]
)
def test_the_place_layout_and_dtype_of_a_source_change_nothing(device, place, weight_format):
    def placed(value):
        """With its strides kept."""
        storage = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage())
        storage = {"host": storage.clone, "pinned": storage.pin_memory, "cuda": storage.cuda}[place]()
        return storage.as_strided(value.shape, value.stride(), value.storage_offset())

    weights = layer_weights(1)
    sources = [
        {name: value.to(dtype) for name, value in weights.items()} for dtype in (torch.bfloat16, torch.half)
    ]
    quantized = flat(by_module(weights, weight_format, 0))
    for source, plain in [*((each, weights) for each in [weights, *sources]), (quantized, quantized)]:
        expected = layer(plain, "cpu", weight_format).checksums()
        for layout, arrange in LAYOUTS.items():
            moe = layer(layer_weights(0), device, weight_format)
            refit(moe, {name: placed(arrange(value)) for name, value in source.items()})
            assert moe.checksums() == expected, layout


@pytest.mark.parametrize(("weight_format", "suffix"), [("fp8-tensor", "_scale"), ("nvfp4", "_scale_2")])
def test_a_fused_tensor_of_matrix_scales_equals_separate_ones(device, weight_format, suffix):
    tensors = flat(by_module(layer_weights(1), weight_format, 0))
    expected = layer(tensors, "cpu", weight_format).checksums()
    names = [f"experts.{i}.{part}_proj.weight{suffix}" for i in range(EXPERTS) for part in ("gate", "up")]
    fused = torch.cat([tensors.pop(name) for name in names]).view(EXPERTS, 2)
    for place in ("cpu", device):
        moe = layer(
            tensors | {f"experts.gate_up_proj_weight{suffix}": fused.to(place)}, device, weight_format
        )
        assert moe.checksums() == expected


def test_numpy_sources(device):
    moe = layer(layer_weights(0), device, "mxfp4")
    refit(moe, {name: value.numpy() for name, value in layer_weights(1).items()})
    assert moe.checksums() == layer(layer_weights(1), device, "mxfp4").checksums()


@pytest.mark.gpu
@pytest.mark.parametrize("weight_format", FORMATS)
def test_a_matrix_larger_than_the_staging_buffer(weight_format):
    moe = ex.create_moe(
        1, 2048, 2304, ex.Routing(1), weight_format=weight_format, device="cuda", has_router=False
    )
    generator = torch.Generator().manual_seed(0)
    weights = {
        "experts.gate_up_proj": torch.randn(1, 4608, 2048, generator=generator),
        "experts.down_proj": torch.randn(1, 2304, 2048, generator=generator).mT,
    }
    refit(moe, weights)
    from_host = moe.checksums()
    refit(moe, {name: value.cuda() for name, value in weights.items()})
    assert moe.checksums() == from_host


@pytest.mark.gpu
def test_a_source_that_a_side_stream_is_still_writing():
    moe = layer(layer_weights(0), "cuda")
    weights = {name: value.cuda() for name, value in layer_weights(1).items()}
    bucket = {name: torch.zeros_like(value) for name, value in weights.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        for name, value in weights.items():
            bucket[name].copy_(value)
    refit(moe, bucket)
    assert moe.checksums() == layer(weights, "cuda").checksums()


def resmoothed(codes, scales):
    blocks = codes.float().view(len(scales), 128, -1, 128) * scales[:, None, :, None]
    peaks = blocks.abs().amax(dim=(1, 3), keepdim=True).clamp(min=1e-4)
    powers = (peaks.double() / 448).log2().ceil().exp2().float()
    return (blocks / powers).view(codes.shape).to(codes.dtype), powers.view(scales.shape)


def test_resmoothing_follows_its_definition(device):
    sent = flat(by_module(layer_weights(1), "fp8", 0))
    expected = dict(sent)
    for name in (name for name in sent if name.endswith("proj.weight")):
        expected[name], expected[f"{name}_scale_inv"] = resmoothed(sent[name], sent[f"{name}_scale_inv"])
    moe = layer(layer_weights(0), device, "fp8-ue8m0")
    refit(moe, *({name: value} for name, value in sent.items()))
    assert moe.checksums() == layer(expected, device, "fp8").checksums()


def test_each_pair_is_resmoothed_once(device):
    def corner(value):
        matrix = torch.zeros(128, 128)
        matrix[0, 0] = value
        return matrix

    gate, up, down = (f"experts.0.{part}_proj.weight" for part in ("gate", "up", "down"))
    codes, scale = {down: corner(256).to(torch.float8_e4m3fn)}, {f"{down}_scale_inv": torch.tensor([[0.75]])}
    moe = ex.create_moe(1, 128, 128, ex.Routing(1), weight_format="fp8-ue8m0", device=device)
    moe.load_weights({"gate.weight": torch.zeros(1, 128), gate: corner(1), up: corner(1), down: corner(192)})
    x = corner(1)[:1].to(device)
    expected = moe(x)[0, 0].item()
    assert expected == pytest.approx(192 * 0.7311, rel=2**-4)  # a GPU rounds the activation to FP8

    for buckets in [(codes, scale), (), (), (scale, codes), ({up: corner(1)},), (codes, scale, codes)]:
        refit(moe, *buckets, partial=True)
        assert moe(x)[0, 0].item() == expected


def test_absorbed_mla_matrices_follow_a_resmoothed_kv_b_proj(device):
    def quantized(seed):
        return by_module(checkpoint(0), "fp8", seed, lambda name: "kv_b_proj" in name)

    def load(seed):
        declared = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
        return fresh_engine(flat(quantized(seed)), device, quantization_config=declared)

    llm = load(0)
    old = behaviour(llm)
    refit(
        llm, {name: value for name, value in flat(quantized(1)).items() if "kv_b_proj" in name}, partial=True
    )
    assert behaviour(llm) == behaviour(load(1))
    assert behaviour(llm)["logits"] != old["logits"]


def test_an_omitted_correction_bias_keeps_its_value(device):
    llm = fresh_engine(checkpoint(0), device)
    sent = without(checkpoint(1), "correction_bias")
    refit(llm, sent)
    assert behaviour(llm) == behaviour(fresh_engine(checkpoint(0) | sent, device))
    assert behaviour(llm)["logits"] != fresh_behaviour(1, device)["logits"]


def test_checksums_name_what_changed_and_agree_between_devices(device):
    name = "model.layers.1.mlp.experts.5.up_proj.weight"
    llm = fresh_engine(checkpoint(0), device, "fp8")
    before = llm.checksums()
    assert before == fresh_behaviour(0, "cpu", "fp8")["checksums"]
    assert before.keys() == checkpoint(0).keys()
    refit(llm, {name: 2 * checkpoint(0)[name]}, partial=True)  # the same codes, with other scales
    assert [key for key, value in llm.checksums().items() if value != before[key]] == [name]


def test_the_policy_gradient_example_learns():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "policy_gradient.py"))
    curve = example["train"](steps=20, device="cpu", quantize=None)
    assert curve[0] < 0.1
    assert curve[-1] > 2 * curve[0]
