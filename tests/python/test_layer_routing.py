"""Each routing rule against float64, and the corner cases of choosing."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_reference import Reference, probe_input, probe_tensors
from tiny_models import relative_error
from transformers.models.phimoe.modeling_phimoe import sparsemixer

import expertly as ex

BIAS = "gate.e_score_correction_bias"
RULES = {  # the rule, and whether it has a correction bias
    "softmax first": (ex.Routing(4), False),
    "softmax last": (ex.Routing(4, normalize=True), False),
    "deepseek_v2": (ex.Routing(6, scale=16, groups=8, top_groups=3), False),
    "deepseek_v3": (ex.Routing(8, "sigmoid", normalize=True, scale=2.5, groups=8, top_groups=4), True),
    "deepseek_v4": (ex.Routing(6, "sqrt_softplus", normalize=True, scale=1.5), True),
    "minimax_m2": (ex.Routing(8, "sigmoid", normalize=True), True),
    "laguna": (ex.Routing(8, "sigmoid", normalize=True, soft_cap=1.5), True),
    "llama4": (ex.Routing(1, "sigmoid", weight_on_input=True), False),
    "gpt_oss": (ex.Routing(4, normalize=True, logit_bias=True), False),
}


def check(rule, biased, experts, device):
    reference = Reference(num_experts=experts, hidden_size=64, intermediate_size=16, routing=rule)
    if biased:
        reference.tensors[BIAS] = reference.random(experts, spread=0.2).float()
    moe, x = reference.layer(device), reference.inputs(19, device)
    ids, weights = moe.route(x)
    expected_ids, expected_weights = reference.route(x)
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    assert ids.tolist() == expected_ids.tolist()
    assert relative_error(weights, expected_weights) < 1e-4
    assert relative_error(moe(x), reference(x)) <= 0.01
    assert torch.equal(moe.experts(x, ids, weights), moe(x))


def route(device, logits, rule, bias=None, tokens=1):
    """The choice for these logits, which every token must share."""
    moe = ex.create_moe(len(logits), 32, 32, rule, device=device)
    moe.load_weights(probe_tensors(len(logits), 32, logits) | ({BIAS: torch.tensor(bias)} if bias else {}))
    ids, weights = moe.route(probe_input(tokens, device, 32))
    assert (ids == ids[0]).all()
    return ids[0].tolist(), weights[0].tolist()


@pytest.mark.parametrize("name", RULES)
def test_family_rule(name, device):
    check(*RULES[name], 64, device)


@pytest.mark.parametrize("jitter", [0, 0.01, 0.3])
@pytest.mark.parametrize("shift", [0, -5])
def test_sparse_mixer_matches_transformers(jitter, shift, device):
    logits = torch.randn(70, generator=torch.Generator().manual_seed(0)).bfloat16().float() + shift
    logits[69] = logits.max() - 2**-6
    expected_weights, expected_ids = sparsemixer(logits[None], jitter, training=False)
    ids, weights = route(device, logits.tolist(), ex.Routing(2, "sparse_mixer", jitter=jitter), tokens=5)
    assert ids == expected_ids[0].tolist()
    assert weights == pytest.approx(expected_weights[0].tolist(), rel=1e-4)


@pytest.mark.parametrize("name", RULES)
def test_the_router_weighs_given_ids_as_it_does_its_own(name, device):
    reference = Reference(num_experts=64, hidden_size=64, intermediate_size=16, routing=RULES[name][0])
    moe, x = reference.layer(device), reference.inputs(19, device)
    ids, weights = moe.route(x)
    assert torch.equal(moe(x, ids=ids), moe(x))
    assert relative_error(moe.route(x, ids.flip(1).long())[1], weights.flip(1)) < 1e-6
    for stray in (-1, 64, 2**31 - 1):
        assert not moe.route(x, torch.full_like(ids, stray))[1].any()


@st.composite
def rules(draw):
    groups, size = draw(st.integers(1, 5)), draw(st.integers(2, 7))
    top_groups = draw(st.integers(1, groups))
    rule = ex.Routing(
        top_k=draw(st.integers(1, min(32, top_groups * size))),
        scoring=draw(st.sampled_from(["softmax", "sigmoid", "sqrt_softplus"])),
        normalize=draw(st.booleans()),
        scale=draw(st.sampled_from([1, 2.5])),
        groups=groups,
        top_groups=top_groups,
        group_score=draw(st.sampled_from([None, "max", "top2_sum"])),
        logit_bias=draw(st.booleans()),
        soft_cap=draw(st.sampled_from([None, 2])),
        weight_on_input=draw(st.booleans()),
    )
    return rule, draw(st.booleans()), groups * size


@settings(max_examples=40)
@given(rules())
def test_any_rule(device, case):
    check(*case, device)


@pytest.mark.parametrize(
    ("rule", "weights"),
    [
        (ex.Routing(2), [0.557275, 0.205010]),
        (ex.Routing(2, normalize=True), [0.731059, 0.268941]),
        (ex.Routing(2, "sigmoid"), [0.880797, 0.731059]),
        (ex.Routing(2, "sigmoid", normalize=True), [0.546449, 0.453551]),
        (ex.Routing(2, "sqrtsoftplus", normalize=True, scale=1.5), [0.839971, 0.660029]),
    ],
)
def test_known_weights(rule, weights, device):
    assert route(device, [2, 1, 0.5, 0, -1, -2], rule) == ([0, 1], pytest.approx(weights, abs=1e-5))


@pytest.mark.parametrize("tokens", [1, 4096])
def test_ties_go_to_the_lower_index(tokens, device):
    assert route(device, [1, 3, 3, 3], ex.Routing(2), tokens=tokens)[0] == [1, 2]
    assert route(device, [0] * 384, ex.Routing(8, "sigmoid"), tokens=tokens)[0] == list(range(8))
    assert route(device, [0, 0, 1, 1, 1, 1], ex.Routing(2, groups=3), tokens=tokens)[0] == [2, 3]


def test_dropped_groups_lose_to_negative_scores(device):
    rule = ex.Routing(2, "sigmoid", groups=2, top_groups=1)
    assert route(device, [0] * 4, rule, [-1, -1.1, -2, -2.1]) == ([0, 1], [0.5, 0.5])


def test_bias_and_router_keep_more_than_bf16(device):
    assert route(device, [0] * 4, ex.Routing(2, "sigmoid"), [7.0, 7.004, 7.008, 7.012])[0] == [3, 2]
    assert route(device, [1, 1 + 2**-9], ex.Routing(1, "sigmoid"))[0] == [1]


@pytest.mark.parametrize("top_k", [10, 22, 32])
@pytest.mark.parametrize("experts", [512, 513, 896, 1024])
def test_many_experts(experts, top_k, device):
    ids, _ = route(device, [e / 100 for e in range(experts)], ex.Routing(top_k))
    assert ids == list(range(experts))[: -top_k - 1 : -1]


@pytest.mark.parametrize("name", RULES)
def test_degenerate_rows_harm_no_other(name, device):
    rule = RULES[name][0]
    reference = Reference(num_experts=64, hidden_size=64, intermediate_size=16, routing=rule)
    moe, x = reference.layer(device), reference.inputs(12, device)
    expected = moe(x)
    x[::2] = torch.tensor([[torch.nan], [torch.inf], [-torch.inf], [3e38], [-1e30], [0]], device=device)
    for ids in moe.route(x)[0].tolist():
        assert len(set(ids) & set(range(64))) == rule.top_k
    assert torch.equal(moe(x)[1::2], expected[1::2])


def test_a_layer_with_no_router(device):
    reference = Reference(has_router=False)
    x = reference.inputs(9, device)
    ids, weights = reference.route(x)
    expected = reference.experts(x, ids, weights)
    del reference.tensors["gate.weight"]
    moe = reference.layer(device)
    assert relative_error(moe.experts(x, ids.to(device), weights.to(device)), expected) <= 0.01
    with pytest.raises(ex.Error, match="no router"):
        moe(x)
