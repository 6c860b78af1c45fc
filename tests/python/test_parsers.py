"""Inputs at the parsers' limits, and faults of the kinds that fuzz/ looks for."""

import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import expertly as ex
from expertly import _core

CONFIG = {
    "model_type": "mixtral",
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_local_experts": 2,
    "num_experts_per_tok": 1,
    **dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size", "max_position_embeddings"], 64),
}
O_PROJ = "model.layers.0.self_attn.o_proj"


@pytest.fixture(scope="module")
def inspect(tmp_path_factory):
    file = tmp_path_factory.mktemp("config") / "config.json"

    def inspect(**changes):
        file.write_text(json.dumps(CONFIG | changes))
        return _core.inspect(file, None)

    return inspect


@pytest.fixture
def moe():
    return ex.create_moe(2, 32, 32, ex.Routing(1), device="cpu")


def bytes_without(inspect, pattern):
    return inspect(quantization_config={"quant_method": "fp8", "ignored_layers": [pattern]}).bytes_by_format


@pytest.mark.parametrize("prefix", ["(.*)*", "(.*.*)+", "(|){60}.*", "(?:(?:|){300}.)*"])
def test_an_expression_that_would_backtrack_for_ever_is_matched(prefix, inspect):
    assert bytes_without(inspect, f"re:{prefix}o_proj") == bytes_without(inspect, "o_proj")
    assert bytes_without(inspect, "o_proj") != bytes_without(inspect, "nothing")


def test_many_wildcards_are_matched(inspect):
    assert bytes_without(inspect, "*?" * 20 + "o_proj") == bytes_without(inspect, "o_proj")


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("re:" + "(?=.*" * 30 + "x" + ")" * 30, "takes over 100000 steps"),
        (r"re:(.)\1", "unsupported"),
        (f"re:.{{{2**64 + 1}}}", "too large"),
        (f"re:.{{1,{2**32 + 1}}}", "too large"),
        (f"re:(.)\\{2**64 + 1}", "too large"),
        ("*" * 3000, "the limit is 2048"),
    ],
    ids=["lookaheads", "backreference", "huge count", "huge range", "huge backreference", "long"],
)
def test_a_pattern_beyond_the_limits_is_refused(pattern, cause, inspect):
    with pytest.raises(ex.Error, match=cause):
        bytes_without(inspect, pattern)


ATOMS = [
    ".*",
    ".*?",
    ".+",
    r"\w+",
    r"\.",
    r"\d",
    r"\b",
    "model",
    "self_attn",
    "o_",
    "proj",
    "(?!.*q)",
    "(?=.*0)",
]
ATOMS += ["(a|o_|)", "[a-z.]*", "(?!m)", "$"]


@given(st.lists(st.sampled_from(ATOMS), max_size=6).map("".join))
def test_expressions_match_as_pythons_do(inspect, expression):
    expression = f"(?=.*o_proj){expression}"
    expected = bytes_without(inspect, "o_proj" if re.match(expression, O_PROJ) else "nothing")
    assert bytes_without(inspect, f"re:{expression}") == expected


def test_only_brackets_outside_strings_nest(inspect):
    assert inspect(note='\\"' + "[{" * 50 + "\\", deep=json.loads("[" * 31 + "]" * 31)).layers == 1
    with pytest.raises(ex.Error, match="nests deeper than 32"):
        inspect(note="]}" * 50 + "\\", deep=json.loads("[" * 32 + "]" * 32))


YARN = {"rope_type": "yarn", "factor": 1e30}
LATENT = dict.fromkeys(["kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 64)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rms_norm_eps": 1e300}, "rms_norm_eps"),
        ({"model_type": "granitemoe", "residual_multiplier": -1e39}, "residual_multiplier"),
        ({"model_type": "granitemoe", "logits_scaling": 1e-40}, "logits_scaling"),
        ({"rope_scaling": YARN | {"mscale": 3e38, "mscale_all_dim": 1e-9}}, "mscale"),
        (LATENT | {"model_type": "deepseek_v2", "rope_scaling": YARN | {"mscale_all_dim": 1e30}}, "mscale"),
    ],
    ids=str,
)
def test_a_scale_that_would_be_infinite_is_refused(changes, cause, inspect):
    with pytest.raises(ex.Error, match=cause):
        inspect(**changes)


@pytest.mark.parametrize("shape", [[0, 2**31 - 1, 2**31 - 1, 8], [2**31 - 1, 2**31 - 1, 8, 0]], ids=str)
def test_an_empty_axis_hides_no_overflow(shape, moe, tmp_path):
    entry = {"dtype": "U8", "shape": shape, "data_offsets": [0, 0]}
    header = json.dumps({"mtp.skipped": entry}).encode()
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    with pytest.raises(ex.Error, match="a possible shape"):
        _core.inspect(tmp_path, None)

    with ex.SharedBucket(256, "cpu") as bucket:
        description = bucket.pack({"experts.down_proj": np.ones(1, np.uint8)})
        description["tensors"][0]["shape"] = shape
        with pytest.raises(ex.Error, match="impossible shape"):
            moe.refit().load_shared(description)


def test_a_huge_head_is_refused_before_its_rotary_table_is_made(inspect):
    with pytest.raises(ex.Error, match="8388608 elements of a head rotate"):
        inspect(hidden_size=2**24)


def test_inspect_knows_the_widest_norm_that_a_gpu_takes(inspect):
    if "built without CUDA" in inspect().why_not_on_gpu:
        pytest.skip("only a build with CUDA knows the kernels' limits")
    assert not inspect(hidden_size=16384, head_dim=64).why_not_on_gpu
    assert "input_layernorm: a norm has width 16392" in inspect(hidden_size=16392, head_dim=64).why_not_on_gpu
    assert "q_norm" in inspect(model_type="olmoe", num_attention_heads=257, head_dim=64).why_not_on_gpu


@pytest.mark.parametrize(
    "use",
    [
        lambda moe, text: moe.load_weights({text: np.ones(2, np.float32)}),
        lambda moe, text: moe.refit().load({text: np.ones(2, np.float32)}),
        lambda moe, text: ex.SharedBucket(256, text),
        lambda moe, text: ex.create_moe(2, 32, 32, ex.Routing(1), weight_format=text),
        lambda moe, text: ex.create_moe(2, 32, 32, ex.Routing(1), backend=text),
        lambda moe, text: ex.create_moe(2, 32, 32, ex.Routing(1), device=text),
    ],
)
def test_a_lone_surrogate_is_named_in_an_error(use, moe):
    with pytest.raises(ex.Error, match=r"a\\ud800"):
        use(moe, "a\ud800")
