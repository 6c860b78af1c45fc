"""Configs and tensors as other programs write them, and a refit from files that describe another model."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from published import LAYOUTS, SIZES, publish, read_config, read_tensors, write_tensors
from tiny_models import edit_config, edit_tensors, save, tiny_config, tiny_model

import expertly as ex
from expertly import _core

TOKENS = list(range(5, 245, 10))
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save(tiny_model("deepseek_v3", **SIZES, rope_parameters=YARN), tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def engine(folder):
    return ex.LLM(folder, "cpu", max_context=64)


def assert_same(folder, original):
    assert np.array_equal(engine(folder).logits(TOKENS), engine(original).logits(TOKENS))


@pytest.mark.parametrize("infinity", [math.inf, {"__float__": "Infinity"}], ids=["bare", "tagged"])
def test_numbers_that_json_lacks(infinity, folder, original):
    unread = {"time_step_limit": [0.0, infinity], "loss": math.nan, "floor": -math.inf, "note": '\\" NaN \\'}
    assert_same(edit_config(folder, swiglu_limit=infinity, **unread), original)
    with pytest.raises(ex.Error, match="'rms_norm_eps' is Infinity"):
        engine(edit_config(folder, rms_norm_eps=infinity))


def test_an_empty_rope_scaling_leaves_rope_parameters_in_force(folder, original):
    assert_same(edit_config(folder, rope_scaling={}), original)


@pytest.mark.parametrize("family", ["laguna", "gemma4_text"])
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_a_scaling_for_no_type_of_layer_is_refused(family, key, tmp_path):
    tiny_config(family).save_pretrained(tmp_path)
    with pytest.raises(ex.Error, match=f"{key}.*full_attention and sliding_attention"):
        _core.inspect(edit_config(tmp_path, **{key: YARN}), None)


def test_a_text_config_with_no_model_type(folder, original):
    text = read_config(folder)
    del text["model_type"]
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k25", "text_config": text}))
    assert_same(folder, original)
    with pytest.raises(ex.Error, match="unknown model family 'mystery'"):
        engine(edit_config(folder, model_type="mystery"))


def test_every_producers_activation_and_cache_scales_are_skipped(folder, original):
    attention = ["q_scale", "kv_scale", "prob_scale", "prob_output_scale", "attn.k_scale", "k_zero_point"]
    attention += ["k_proj.k_bias", "k_bmm_quantizer._amax", "kv_fake_quantizer.qscale_act"]
    linear = ["output_scale", "act_scale", "input_scale_ub", "input_zero_point", "output_global_scale"]
    linear += ["input_quantizer.scale", "qscale_act"]
    stacks = ["gate_up_proj_activation_scale", "down_proj_output_scale", "w13_input_scale"]
    names = [f"self_attn.{name}" for name in attention] + [f"self_attn.o_proj.{name}" for name in linear]
    with edit_tensors(folder) as tensors:
        for name in names + [f"mlp.experts.{name}" for name in stacks]:
            tensors[f"model.layers.1.{name}"] = torch.ones(1)
    assert_same(folder, original)


@pytest.mark.parametrize(
    "name", ["pre_quant_scale", "input_quantizer._pre_quant_scale", "weight_quantizer._amax", "logit_scale"]
)
def test_a_scale_that_changes_the_weights_is_not_skipped(name, folder):
    with edit_tensors(folder) as tensors:
        tensors[f"model.layers.1.self_attn.o_proj.{name}"] = torch.ones(1)
    with pytest.raises(ex.Error, match="unknown tensor"):
        engine(folder)


@pytest.mark.parametrize(
    "excluded",
    [
        ["language_model.model.layers.0.self_attn", "language_model.model.layers.1.self_attn"],
        ["model.language_model.layers.*.self_attn*"],
        [r"re:language_model\.model\.layers\.\d+\.self_attn"],
    ],
    ids=["names", "wildcard", "expression"],
)
def test_prefixed_exclusions_give_the_sizes_of_the_weights(excluded, original, tmp_path):
    publish(original, tmp_path, LAYOUTS["block-f32"], excluded, lambda name: "self_attn" in name)
    with_weights, without = _core.inspect(tmp_path, None), _core.inspect(tmp_path / "config.json", None)
    assert with_weights.has_weights and not without.has_weights
    assert without.bytes_by_format == with_weights.bytes_by_format


def doubled(folder):
    return write_tensors(folder, {name: 2 * tensor for name, tensor in read_tensors(folder).items()})


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_parameters": YARN | {"rope_theta": 600.0}}, "rope_theta"),
        ({"rope_parameters": YARN | {"factor": 4.0}}, "factor"),
        ({"drop": ["rope_parameters"], "rope_theta": 500.0}, "rope_parameters"),
        ({"rope_interleave": False}, "rope_interleave"),
        ({"num_experts_per_tok": 2}, "num_experts_per_tok is 2, not 4"),
        ({"routed_scaling_factor": 2.5}, "routed_scaling_factor"),
        ({"norm_topk_prob": False}, "norm_topk_prob"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"rms_norm_eps": 1e-3}, "rms_norm_eps"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"swiglu_limit": 7}, "swiglu_limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refit_from_other_maths_is_refused_by_name(changes, named, folder):
    llm = engine(folder)
    before = llm.checksums()
    edit_config(doubled(folder), use_cache=False, **changes)
    with pytest.raises(ex.Error, match=named) as caught:
        llm.refit_from(folder)
    assert "use_cache" not in str(caught.value)
    assert (llm.checksums(), llm.weight_version) == (before, 0)


def test_a_refit_from_the_same_maths_in_other_words(folder, original):
    llm = engine(original)
    scaling = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 64}
    same = {"rope_scaling": scaling, "rope_theta": 500, "model_type": "kimi_k2", "scoring_func": "sigmoid"}
    other = {"eos_token_id": 7, "max_position_embeddings": 256, "num_nextn_predict_layers": 0}
    llm.refit_from(edit_config(doubled(folder), drop=["rope_parameters"], **same, **other))
    assert llm.checksums() == engine(folder).checksums()
    (folder / "config.json").unlink()
    llm.refit_from(folder)
    assert llm.weight_version == 2
