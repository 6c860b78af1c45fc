"""The hybrids' quantised files as their makers publish them, and as the exporter writes them."""

import json
import re
from functools import partial

import pytest
import torch
import transformers
from published import LAYOUTS, encode_all, read_config, read_tensors, transformers_logits, write_tensors
from refit_support import refit
from test_ranks_shares import assert_matches_one_rank
from tiny_models import RECURRENT, randomized, relative_error, save, tiny_config, tiny_model

import expertly as ex
from expertly import _core
from expertly.quantize import quantize_checkpoint

TOKENS = list(range(5, 245, 3))
# Every expert is chosen, so that rounding cannot change the routing.
ALL_EXPERTS = {"num_experts_per_tok": 8}
VISION = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 160}


def qwen_with_a_tower(folder):
    """Under model.language_model, with its experts one by one."""
    text = tiny_config("qwen3_5_moe_text", **ALL_EXPERTS).to_diff_dict()
    config = transformers.AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=dict(VISION))
    tensors = read_tensors(
        save(randomized(transformers.AutoModelForImageTextToText.from_config(config)), folder)
    )
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        block, _, stack = name.rpartition(".")
        parts = ["down_proj"] if stack == "down_proj" else ["gate_proj", "up_proj"]
        for expert, matrices in enumerate(tensors.pop(name)):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                tensors[f"{block}.{expert}.{part}.weight"] = matrix.clone()
    return write_tensors(folder, {name: tensor.bfloat16() for name, tensor in tensors.items()})


def write_source(family, folder):
    if family == "qwen3_5_moe":
        return qwen_with_a_tower(folder)
    options = {"num_experts_per_token": 8} if family == "kimi_k3" else ALL_EXPERTS
    return save(tiny_model(family, **options).bfloat16(), folder)


def expected_logits(family, folder):
    if family != "kimi_k3":
        return transformers_logits(folder, TOKENS)
    model = tiny_model(family, num_experts_per_token=8)
    tensors = {name.removeprefix("language_model."): each for name, each in read_tensors(folder).items()}
    model.load_state_dict({name: tensors[name][: len(like)] for name, like in model.state_dict().items()})
    return model(torch.tensor([TOKENS])).logits[0]


def modules_of(tensors):
    return [name.removesuffix(".weight") for name, tensor in tensors.items() if tensor.ndim == 2]


def quantised(source, folder, layout, pattern, **more):
    """Encodes the modules that match, and lists the others as left out. Returns the decoded tensors."""
    tensors, layout = read_tensors(source), LAYOUTS[layout]
    stored, decoded = encode_all(tensors, layout.encode, lambda name: not re.search(pattern, name))
    ignored = [module for module in modules_of(tensors) if not re.search(pattern, module)]
    layout.declare(write_tensors(folder, stored), read_config(source), ignored)
    if more:
        config = read_config(folder)
        config["quantization_config"] |= more
        (folder / "config.json").write_text(json.dumps(config))
    return decoded


def mixed_precision(source, folder, eight_bit, four_bit):
    """ModelOpt names each module's format, and a layer's experts all at once."""
    stored, decoded, named = read_tensors(source), read_tensors(source), {}
    for module in modules_of(stored):
        if re.search(f"{eight_bit}|{four_bit}", module):
            narrow = re.search(four_bit, module)
            encode = LAYOUTS["modelopt-nvfp4" if narrow else "modelopt-fp8"].encode
            pieces, decoded[f"{module}.weight"] = encode(stored[f"{module}.weight"].float())
            stored |= {f"{module}.{suffix}": piece for suffix, piece in pieces.items()}
            named[re.sub(r"(\.experts)\..*", r"\1", module)] = {
                "quant_algo": "W4A16_NVFP4" if narrow else "FP8"
            }
    write_tensors(folder, stored, read_config(source))
    described = {"quant_algo": "MIXED_PRECISION", "quantized_layers": named, "exclude_modules": ["mtp*"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": described}))
    return decoded


def rotation(*locations):
    uses = [{"location": location, "targets": ["re:.*down_proj$"]} for location in locations]
    return {"config_groups": {"R1": {"type": "hadamard", "apply": uses}}}


QWEN_MIXERS = r"language_model.*(in_proj_(qkv|z)|out_proj|\.[qkvo]_proj)"
RELEASES = {
    "Qwen3.5 FP8": (
        "qwen3_5_moe",
        partial(quantised, layout="block-bf16", pattern=f"{QWEN_MIXERS}|expert.*_proj"),
    ),
    "Qwen3.6 mixed": (
        "qwen3_5_moe",
        partial(mixed_precision, eight_bit=QWEN_MIXERS, four_bit="expert.*_proj|lm_head"),
    ),
    "Qwen3-Next FP8": ("qwen3_next", partial(quantised, layout="block-f32", pattern="_proj(?!_ba)")),
    "Kimi-Linear NVFP4": (
        "kimi_linear",
        partial(quantised, layout="ct-nvfp4", pattern=r"\.[qkvo]_proj|shared"),
    ),
    "Kimi K3 MXFP4": ("kimi_k3", partial(quantised, layout="ct-mxfp4", pattern=r"\.experts\.")),
    "Qwen4 FP8": ("qwen4_exp_text", partial(quantised, layout="block-bf16", pattern=r"\.experts\.")),
    "Qwen4 NVFP4": ("qwen4_exp_text", partial(quantised, layout="modelopt-nvfp4", pattern=r"\.experts\.")),
    "Laguna FP8": (
        "laguna",
        partial(
            quantised,
            layout="ct-block",
            pattern=r"mlp\..*_proj",
            transform_config=rotation("weight_input", "weight_output"),
        ),
    ),
    "Nemotron NVFP4": (
        "nemotron_h",
        partial(quantised, layout="modelopt-nvfp4", pattern=r"layers\.[134]\..*_proj"),
    ),
    "Nemotron mixed": (
        "nemotron_h",
        partial(mixed_precision, eight_bit="in_proj|out_proj|shared", four_bit=r"\.experts\."),
    ),
}


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """Its family, its folder, and a folder of its decoded weights."""
    (family, write), root = RELEASES[request.param], tmp_path_factory.mktemp("release")
    source = write_source(family, root / "source")
    decoded = write(source, root / "published")
    return family, root / "published", write_tensors(source, decoded)


def engine(folder, device="cpu", quantize=None, **options):
    return ex.LLM(folder, device, quantize, max_context=128, max_sequences=1, **options)


def test_logits(release, device):
    family, folder, decoded = release
    llm = engine(folder, device)
    assert llm.info.bytes_by_format.keys() > {"bf16"}
    rounds_activations = device == "cuda" and any("fp8" in name for name in llm.info.bytes_by_format)
    assert relative_error(llm.logits(TOKENS), expected_logits(family, decoded)) <= (
        0.12 if rounds_activations else 0.02
    )


def test_the_config_alone_gives_the_sizes(release):
    with_weights, without = (_core.inspect(release[1] / name, None) for name in ("", "config.json"))
    assert with_weights.has_weights and not without.has_weights
    assert without.bytes_by_format == with_weights.bytes_by_format


def test_a_refit_by_the_published_names_equals_the_load(release, device):
    llm = engine(release[1], device, random_weights=True)
    refit(llm, read_tensors(release[1]))
    assert llm.checksums() == engine(release[1], device).checksums()


def test_two_ranks_match_one(release):
    assert_matches_one_rank(release[1], 2)


def test_an_export_decodes_it_under_the_same_names(release, tmp_path):
    quantize_checkpoint(release[1], tmp_path, "bf16")
    ours, expected = read_tensors(tmp_path), read_tensors(release[2])
    assert ours.keys() == expected.keys()
    assert max(relative_error(ours[name], expected[name]) for name in ours) < 2**-8


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
@pytest.mark.parametrize("family", [*RECURRENT, "laguna", "qwen3_5_moe"])
def test_an_export_equals_quantising_at_load(family, format, device, tmp_path):
    source = write_source(family, tmp_path / "source")
    quantize_checkpoint(source, tmp_path / "export", format)
    assert engine(tmp_path / "export", device).checksums() == engine(source, device, format).checksums()
    assert _core.inspect(tmp_path / "export" / "config.json", None).bytes_by_format == (
        _core.inspect(source, _core.parse_format(format)).bytes_by_format
    )


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        (LAYOUTS["ct-block"].config | {"transform_config": rotation("weight_input", "input")}, "activations"),
        (LAYOUTS["ct-block"].config | {"transform_config": {"R1": "hadamard"}}, "transform_config"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "INT8"}}},
            "lm_head",
        ),
    ],
)
def test_a_scheme_that_cannot_run_is_named(quantization, cause, tmp_path):
    config = tiny_config("laguna").to_diff_dict() | {"quantization_config": quantization}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ex.Error, match=cause):
        _core.inspect(tmp_path, None)
