"""Coverage, failed refits and sleep: the engine serves one whole set of weights, or says why it cannot."""

import gc
import os
import re

import pytest
import torch
from layer_reference import FORMATS
from refit_support import (
    HIDDEN,
    PROMPT,
    behaviour,
    by_module,
    checkpoint,
    flat,
    fresh_behaviour,
    fresh_engine,
    layer,
    layer_weights,
    refit,
    without,
    write_checkpoint,
)

import expertly as ex

UP = "model.layers.1.mlp.experts.3.up_proj.weight"
DOWN = "model.layers.1.mlp.experts.3.down_proj.weight"
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


@pytest.fixture
def llm(device):
    llm = fresh_engine(checkpoint(0), device)
    behaviour(llm)
    return llm


def raises(text):
    return pytest.raises(ex.Error, match=re.escape(text))


def assert_refuses(llm, reason):
    for call in (lambda: llm.generate([PROMPT]), lambda: llm.logits(PROMPT), llm.checksums):
        with raises(reason):
            call()


def assert_heals(llm, device):
    refit(llm, checkpoint(2))
    assert behaviour(llm) == fresh_behaviour(2, device)


def spoilt(tensor, value=torch.nan):
    tensor = tensor.clone()
    tensor.view(-1)[-1] = value
    return tensor


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (UP.replace("up_proj", "upp_proj"), torch.zeros(96, 160)),
        (UP.replace(".3.", ".8."), torch.zeros(96, 160)),
        (UP.replace(".1.", ".70."), torch.zeros(96, 160)),
        (UP, torch.zeros(160, 96)),
        (UP, torch.zeros(96 * 160)),
        (UP, torch.zeros(96, 160, dtype=torch.int32)),
        (UP, torch.zeros(96, 160, dtype=torch.float64)),
        (UP, torch.zeros(96, 160, device="meta")),
        (UP, [[0.0]]),
        (f"{UP}_scale_inv", torch.ones(1, 2)),
    ],
)
def test_a_bad_bucket_is_named_and_writes_nothing(llm, device, name, value):
    with raises(name):
        refit(llm, without(checkpoint(1), name) | {name: value})
    assert llm.weight_version == 0
    assert behaviour(llm) == fresh_behaviour(0, device)


def test_a_rejected_bucket_leaves_the_refit_open(llm, device):
    with llm.refit() as opened:
        opened.load(without(checkpoint(1), UP))
        with raises(UP):
            opened.load({UP: torch.zeros(1)})
        opened.load({UP: checkpoint(1)[UP]})
    assert behaviour(llm) == fresh_behaviour(1, device)


def test_a_missing_tensor_fails_the_commit(llm, device):
    with raises(f"missing tensors: {UP}"):
        refit(llm, without(checkpoint(1), UP))
    assert llm.weight_version == 0
    assert_refuses(llm, UP)
    assert_heals(llm, device)


def test_an_empty_refit_fails_and_leaves_the_model_serving(llm, device):
    with raises("missing tensors"):
        refit(llm)
    assert behaviour(llm) == fresh_behaviour(0, device)


def test_an_incomplete_folder_is_refused_before_anything_is_written(llm, device, tmp_path):
    with raises(UP):
        llm.refit_from(write_checkpoint(without(checkpoint(1), UP), tmp_path))
    assert behaviour(llm) == fresh_behaviour(0, device)
    llm.refit_from(tmp_path, partial=True)
    assert behaviour(llm) == behaviour(fresh_engine(checkpoint(1) | {UP: checkpoint(0)[UP]}, device))


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("weight_format", FORMATS[1:])
def test_codes_and_scales_must_come_together(device, weight_format, partial):
    modules = by_module(layer_weights(1), weight_format, 0)
    moe, expected = (
        layer(layer_weights(0), device, weight_format),
        layer(flat(modules), device, weight_format),
    )
    for withheld in modules["experts.2.up_proj.weight"]:
        with raises(f"missing: {withheld.removesuffix('_packed')}"):
            refit(moe, without(flat(modules), withheld), partial=partial)
        with raises("stopped half-way"):
            moe(torch.ones(1, HIDDEN, device=device))
        # Half a pair cannot complete the half that the failed refit left.
        with raises("must come together"):
            refit(moe, {withheld: flat(modules)[withheld]}, partial=True)
        refit(moe, flat(modules))
        assert moe.checksums() == expected.checksums()


def test_a_scale_cannot_follow_float_weights(device):
    moe, name = layer(layer_weights(0), device, "fp8"), "experts.0.up_proj.weight"
    with raises(f"missing: {name}"):
        refit(moe, layer_weights(1), {f"{name}_scale_inv": torch.ones(1, 2)})


@pytest.mark.parametrize("weight_format", FORMATS)
def test_a_value_that_is_not_finite_is_named(device, weight_format):
    weights = layer_weights(1)
    quantized = flat(by_module(weights, weight_format, 0))
    cases = [
        (weights, name, value)
        for name in ("gate.weight", "gate.e_score_correction_bias", "experts.1.up_proj.weight")
        for value in (torch.nan, torch.inf, -torch.inf)
    ]
    for name, value in quantized.items():
        if name.startswith("experts.1.down") and value.is_floating_point():
            cases.append((quantized, name, torch.nan))
    if weight_format == "mxfp4":
        cases.append((quantized, "experts.1.down_proj.weight_scale", 255))

    moe = layer(layer_weights(0), device, weight_format)
    for tensors, name, value in cases:
        with raises(f"tensor {name} holds a NaN"):
            refit(moe, tensors | {name: spoilt(tensors[name], value)})
        with raises(name):
            moe(torch.ones(1, HIDDEN, device=device))
        refit(moe, weights)
    assert moe.checksums() == layer(weights, device, weight_format).checksums()


def test_catching_a_nan_does_not_let_the_refit_commit(llm, device):
    with raises("this refit is over"), llm.refit(partial=True) as opened, raises(UP):
        opened.load({UP: spoilt(checkpoint(1)[UP])})
    assert_refuses(llm, "holds a NaN")
    assert_heals(llm, device)


def test_only_what_is_in_doubt_must_be_rewritten(llm, device):
    old = checkpoint(0)
    with raises(DOWN):
        refit(llm, {UP: checkpoint(1)[UP]}, {DOWN: spoilt(old[DOWN])}, partial=True)
    refit(llm, {DOWN: old[DOWN]}, partial=True)
    assert_refuses(llm, f"must still write {UP}")
    refit(llm, {UP: old[UP]}, partial=True)
    assert behaviour(llm) == fresh_behaviour(0, device)


def test_a_correction_bias_in_doubt_must_be_sent_again(llm, device):
    with raises(BIAS):
        refit(llm, {BIAS: spoilt(checkpoint(1)[BIAS])})
    with raises(f"missing tensors: {BIAS}"):
        refit(llm, without(checkpoint(1), BIAS))
    assert_heals(llm, device)


def test_nothing_runs_while_a_refit_is_open(llm, device):
    with llm.refit() as opened:
        with raises("refit is open"):
            llm.generate([PROMPT])
        opened.load(checkpoint(1))
        assert_refuses(llm, "refit is open")
        with raises("already open"):
            llm.refit()
        with raises("refit is open"):
            llm.sleep(weights=True)
    assert behaviour(llm) == fresh_behaviour(1, device)


def test_no_refit_starts_under_an_unfinished_request(llm):
    stream = llm.stream([PROMPT])
    next(stream)
    with raises("unfinished"):
        llm.refit()
    stream.close()
    refit(llm, checkpoint(1))
    assert llm.weight_version == 1


def test_ctrl_c_between_buckets(llm, device):
    with pytest.raises(KeyboardInterrupt), llm.refit(partial=True) as opened:
        opened.load({UP: checkpoint(1)[UP]})
        raise KeyboardInterrupt
    assert_refuses(llm, "KeyboardInterrupt")
    assert_heals(llm, device)


def test_ctrl_c_while_a_folder_is_read(llm, device, tmp_path):
    def interrupt(done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        llm._native.refit_from(write_checkpoint(checkpoint(1), tmp_path), False, interrupt)
    assert_refuses(llm, "KeyboardInterrupt")
    assert_heals(llm, device)


def test_a_file_that_shrinks_while_it_is_read(llm, device, tmp_path):
    folder = write_checkpoint(checkpoint(1), tmp_path)

    def cut(done, total):
        os.truncate(folder / "model.safetensors", total // 2)

    with raises("model.safetensors is truncated"):
        llm._native.refit_from(folder, False, cut)
    assert_refuses(llm, "truncated")
    assert_heals(llm, device)


def test_a_forgotten_refit_is_abandoned(llm, device):
    llm.refit().load(checkpoint(1))
    assert_refuses(llm, "never committed")
    assert_heals(llm, device)


def test_a_finished_refit_cannot_touch_the_next(llm, device):
    finished = llm.refit(partial=True)
    finished.commit()
    with llm.refit() as opened:
        opened.load(checkpoint(1))
        for call in (finished.commit, lambda: finished.load(checkpoint(2))):
            with raises("this refit is over"):
                call()
        finished.abandon()
    assert behaviour(llm) == fresh_behaviour(1, device)


def test_a_refit_may_outlive_its_engine(device):
    opened = fresh_engine(checkpoint(0), device).refit()
    gc.collect()
    opened.load(checkpoint(1))
    opened.commit()
    with raises("this refit is over"):
        opened.commit()


def test_sleep_keeps_the_weights(llm, device):
    llm.sleep()
    llm.sleep()
    with raises("asleep"):
        llm.generate([PROMPT])
    llm.wake()
    llm.wake()
    assert behaviour(llm) == fresh_behaviour(0, device)

    llm.sleep()
    refit(llm, checkpoint(1))
    llm.wake()
    assert behaviour(llm) == fresh_behaviour(1, device)


@pytest.mark.parametrize("weight_format", ["bf16", "fp8-ue8m0", "nvfp4"])
def test_dropped_weights_need_a_whole_refit_and_the_bias_survives(device, weight_format):
    assert checkpoint(0)[BIAS].abs().min() > 0
    llm = fresh_engine(checkpoint(0), device, weight_format)
    behaviour(llm)
    for seed in (1, 2):
        sent = without(checkpoint(seed), BIAS)
        llm.sleep(weights=True)
        with raises("wake()"):
            llm.refit()
        llm.wake(kv_cache=False)
        assert_refuses(llm, "sleep() dropped the weights")
        refit(llm, without(sent, UP), partial=True)
        assert_refuses(llm, UP)
        refit(llm, sent)
        with raises("asleep"):
            llm.generate([PROMPT])
        llm.wake()
        assert behaviour(llm) == behaviour(fresh_engine(checkpoint(0) | sent, device, weight_format))
