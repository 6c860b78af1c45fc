"""Each rank takes the right share of every family and format. The ranks are threads, joined by Gloo."""

import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from layer_reference import FORMATS, Reference, probe_input, probe_tensors
from published import LAYOUTS, SIZES, compressed, int4, publish
from tiny_models import FAMILIES, relative_error, save, tiny_model

import expertly as ex

pytest.importorskip("expertly._gloo")

TOKENS = list(range(5, 245, 10))


def on_ranks(size, work):
    """What work(collective) gives, which must be the same on every rank."""
    store = torch.distributed.HashStore()
    with ThreadPoolExecutor(size) as threads:
        first, *others = threads.map(
            lambda rank: work(ex.connect_ranks(rank, size, store, "cpu")), range(size)
        )
    for other in others:
        np.testing.assert_array_equal(other, first)
    return first


def logits(folder, ranks, **options):
    return ex.LLM(folder, "cpu", max_context=64, max_sequences=1, ranks=ranks, **options).logits(TOKENS)


def assert_matches_one_rank(folder, size, **options):
    spread = on_ranks(size, lambda ranks: logits(folder, ranks, **options))
    assert relative_error(spread, logits(folder, 1, **options)) <= 0.02


def every_expert(family):
    """So that rounding cannot change the routing."""
    return {"num_experts_per_token" if family == "kimi_k3" else "num_experts_per_tok": 8}


@pytest.mark.parametrize("family", FAMILIES)
def test_families(family, tmp_path):
    options = every_expert(family) | ({"attention_bias": True, "mlp_bias": True} if family == "llama" else {})
    folder = save(tiny_model(family, **options), tmp_path)
    for size in (3, 4):
        assert_matches_one_rank(folder, size)


@pytest.mark.parametrize("family", FAMILIES)
def test_families_in_attention_groups(family, tmp_path):
    """Two groups of two. One reads a long prompt in parts while the other decodes, and then is idle."""
    folder = save(tiny_model(family, **every_expert(family)), tmp_path)
    params = [ex.SamplingParams(count, ignore_eos=True, prompt_logprobs=0) for count in (4, 3)]
    prompts, options = [TOKENS, TOKENS[3:6]], {"max_context": 64, "max_sequences": 2, "step_tokens": 16}

    def scores(ranks, **changes):
        results = ex.LLM(folder, "cpu", ranks=ranks, **options, **changes).generate(prompts, params)
        return np.array([score for result in results for score in result.prompt_logprobs[1:]])

    assert relative_error(on_ranks(4, lambda ranks: scores(ranks, attention_ranks=2)), scores(1)) <= 0.01


# 384 is three scale blocks, 320 ends in a short one, and a head is 96, 64 or half a block wide.
@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = SIZES | {"intermediate_size": 384, "n_shared_experts": 3, "num_attention_heads": 12}
    return save(tiny_model("deepseek_v3", **sizes, num_key_value_heads=12), tmp_path_factory.mktemp("wide"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_published_layouts(layout, wide, tmp_path):
    publish(wide, tmp_path, LAYOUTS[layout])
    assert_matches_one_rank(tmp_path, 2)


@pytest.mark.parametrize("size", [2, 3, 5])
def test_fp8_blocks_are_never_cut(size, tmp_path):
    sizes = {"num_attention_heads": 10, "num_key_value_heads": 5, "shared_expert_intermediate_size": 320}
    source = save(tiny_model("qwen2_moe", num_experts_per_tok=8, **sizes), tmp_path / "source")
    publish(source, tmp_path / "fp8", LAYOUTS["block-f32"])
    assert_matches_one_rank(tmp_path / "fp8", size)
    assert_matches_one_rank(source, size, quantize="fp8")


def test_a_group_wider_than_a_share_is_refused(tmp_path):
    source = save(tiny_model("llama", hidden_size=256, intermediate_size=768), tmp_path / "source")
    encode = lambda weight: int4(weight, 256)  # noqa: E731
    publish(source, tmp_path / "int4", compressed("int4", encode, num_bits=4, type="int", group_size=256))

    def load(ranks):
        with pytest.raises(ex.Error, match=r"down_proj\.weight_scale has a scale for each 256 columns"):
            logits(tmp_path / "int4", ranks)

    on_ranks(2, load)


def layer_on_ranks(block, size, call):
    def work(ranks):
        moe = ex.create_moe(**block.options, device="cpu", ranks=ranks)
        moe.load_weights(block.tensors)
        return call(moe).float().numpy()

    return on_ranks(size, work)


@pytest.mark.parametrize("weight_format", FORMATS)
def test_a_layer_matches_float64(weight_format):
    block = Reference(
        num_experts=7, weight_format=weight_format, shared_size=256, shared_gate=True, expert_bias=True
    )
    x = block.inputs(19)
    assert relative_error(layer_on_ranks(block, 3, lambda moe: moe(x)), block(x)) <= 0.01


def test_a_callers_routing_is_left_as_it_is():
    block = Reference(num_experts=4, routing=ex.Routing(top_k=2), shared_size=64)
    x, weights = block.inputs(3), torch.full((3, 2), 0.5)
    ids = torch.tensor([[3, -1], [2**31 - 1, 0], [2, 1]], dtype=torch.int32)
    before = ids.clone()
    y = layer_on_ranks(block, 2, lambda moe: moe(x, ids=ids, weights=weights))
    assert relative_error(y, block(x, (ids, weights))) <= 0.01
    assert torch.equal(ids, before)


def test_more_ranks_than_experts():
    def create(ranks):
        with pytest.raises(ex.Error, match="ranks is 3, and there are only 2 experts"):
            ex.create_moe(2, 64, 64, ex.Routing(top_k=1), ranks=ranks)

    on_ranks(3, create)


def test_a_rank_that_leaves_is_an_error_for_the_others():
    store = torch.distributed.HashStore()

    def create(rank):
        moe = ex.create_moe(4, 128, 128, ex.Routing(top_k=1), ranks=ex.connect_ranks(rank, 2, store, "cpu"))
        moe.load_weights(probe_tensors(4))
        return moe

    with ThreadPoolExecutor(2) as threads:
        layers = list(threads.map(create, range(2)))
    layers.pop()
    with pytest.raises(ex.Error, match="another rank is lost"):
        layers[0](probe_input(1, "cpu"))


def test_what_is_missing_is_named(monkeypatch):
    monkeypatch.delattr(ex, "_gloo", raising=False)
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    with mock.patch.dict(sys.modules, {"ray": None, "expertly._gloo": None}):
        with pytest.raises(ex.Error, match=r"need Ray: pip install 'expertly\[ray\]'"):
            ex.create_moe(4, 64, 64, ex.Routing(top_k=1), device="cpu", ranks=2)
        with pytest.raises(ex.Error, match="need Gloo"):
            ex.connect_ranks(0, 2, torch.distributed.HashStore(), "cpu")
    with pytest.raises(ex.Error, match="there is no rank 2 among 2"):
        ex.connect_ranks(2, 2, torch.distributed.HashStore(), "cpu")
    with pytest.raises(ex.Error, match="each take their own GPU"):
        ex.create_moe(4, 64, 64, ex.Routing(top_k=1), device="cuda:1", ranks=2)


def test_own_tokens_are_refused_where_no_kernel_can_exchange_them():
    def create(ranks, own_tokens=8):
        return ex.create_moe(
            4, 128, 128, ex.Routing(top_k=1), device="cpu", ranks=ranks, own_tokens=own_tokens
        )

    def refuse(ranks):
        with pytest.raises(ex.Error, match="the cpu backend cannot run with own_tokens"):
            create(ranks)

    on_ranks(2, refuse)
    with pytest.raises(ex.Error, match="your own processes"):
        create(2)
    with pytest.raises(ex.Error, match="own_tokens is -1"):
        create(1, -1)
    assert create(1).failure is None


def test_a_layer_that_one_rank_cannot_read_fails_on_all(tmp_path):
    folder = save(tiny_model("qwen3_moe"), tmp_path / "sound")
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged" / "config.json").write_text("{")

    def load(ranks):
        with pytest.raises(ex.Error, match=r"damaged.config\.json"):
            ex.load_moe(tmp_path / "damaged" if ranks.rank == 1 else folder, layer=1, ranks=ranks)

    on_ranks(2, load)
