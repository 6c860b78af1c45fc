"""Checkpoints as they are published, saved again, and damaged."""

import contextlib
import json
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import edit_config, edit_tensors, save, tiny_model
from tiny_tokenizers import write_byte_tokenizer

import expertly as ex

PROMPT = list(range(3, 43))
YARN = {"factor": 8.0, "original_max_position_embeddings": 64}
EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"
WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3_moe", rope_parameters=YARN | {"rope_type": "yarn", "rope_theta": 500.0})


@pytest.fixture(scope="module")
def original(model, tmp_path_factory):
    return write_byte_tokenizer(save(model, tmp_path_factory.mktemp("original")))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def sharded(model, tmp_path):
    return save(model, tmp_path / "sharded", max_shard_size="1MB")


def logits(folder, device="cpu"):
    return ex.LLM(folder, device).logits(PROMPT)


def assert_same(folder, original, device="cpu"):
    assert np.array_equal(logits(folder, device), logits(original, device))


def assert_refused(folder, *causes, **options):
    with pytest.raises(ex.Error) as caught:
        ex.LLM(folder, **{"device": "cpu"} | options)
    assert all(cause in str(caught.value) for cause in causes), caught.value


def edit_header(file, change):
    data = file.read_bytes()
    end = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:end])
    change(header)
    text = json.dumps(header).encode()
    file.write_bytes(struct.pack("<Q", len(text)) + text + data[end:])


@pytest.mark.parametrize("type_key", ["type", "rope_type"])
def test_the_spellings_of_transformers_4(type_key, folder, original):
    new = ["rope_parameters", "dtype", "num_local_experts"]
    old = {"rope_scaling": YARN | {type_key: "yarn"}, "rope_theta": 500, "torch_dtype": "float32"}
    assert_same(edit_config(folder, drop=new, num_experts=8, **old), original)


def test_a_config_under_text_config_with_prefixed_tensors(folder, original):
    text_config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "vision", "text_config": text_config}))
    with edit_tensors(folder) as tensors:
        for name in list(tensors):
            tensors["language_model." + name] = tensors.pop(name)
        tensors["vision_tower.patch_embed.weight"] = torch.ones(3)
    assert_same(folder, original)


def test_shards(sharded, original, device):
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert_same(sharded, original, device)


def test_one_file_saved_over_shards_wins_over_their_index(model, sharded, original):
    assert_same(save(model, sharded), original)


@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoe", "minimax_m2", "mixtral", "qwen2_moe"])
def test_published_and_fused_experts_give_the_same_bits(family, device, tmp_path):
    model = tiny_model(family, hidden_size=192)  # so that gate_up_proj is square
    published, fused = save(model, tmp_path / "published"), save(model, tmp_path / "fused")
    with edit_tensors(fused) as tensors:
        assert not any(name.endswith("experts.gate_up_proj") for name in tensors)
        tensors.clear()
        tensors |= model.state_dict()
        assert any(name.endswith("experts.gate_up_proj") for name in tensors)
    assert_same(fused, published, device)


def test_bf16_files_give_the_bits_of_float32_files(folder, original, device):
    with edit_tensors(folder) as tensors:
        tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items()}
    assert_same(folder, original, device)


def test_float16_files_give_the_bits_of_their_values_in_float32(folder, tmp_path, device):
    widened = shutil.copytree(folder, tmp_path / "widened")
    with edit_tensors(folder) as halves, edit_tensors(widened) as floats:
        halves |= {name: tensor.half() for name, tensor in halves.items()}
        floats |= {name: tensor.float() for name, tensor in halves.items()}
    assert_same(folder, widened, device)


@pytest.mark.parametrize("key", ["num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules"])
def test_stated_rules_skip_tensors(key, folder, original):
    with edit_tensors(folder) as tensors:
        for name in [
            "model.layers.2.eh_proj.weight",
            "mtp.fc.weight",
            "model.layers.0.self_attn.rotary_emb.inv_freq",
            "model.layers.0.self_attn.k_proj.k_scale",
            "model.layers.0.self_attn.o_proj.input_scale",
        ]:
            tensors[name] = torch.ones(4)
    assert_refused(folder, "unknown tensor model.layers.2.eh_proj.weight")
    assert_same(edit_config(folder, **{key: 1}), original)


def test_a_byte_order_mark_and_crlf(folder, original):
    for file in folder.glob("*.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert_same(folder, original)


def test_the_hub_caches_symbolic_links(sharded, original, tmp_path):
    snapshot = tmp_path / "snapshots" / "révision 1"
    snapshot.mkdir(parents=True)
    for i, file in enumerate(sorted(write_byte_tokenizer(sharded).iterdir())):
        file.rename(sharded / f"blob{i}")
        (snapshot / file.name).symlink_to(f"../../sharded/blob{i}")
    assert_same(snapshot, original)
    shard = min(snapshot.glob("*.safetensors"))
    shard.resolve().unlink()
    assert_refused(snapshot, shard.name)


def test_overwriting_a_loaded_checkpoint_changes_nothing(folder, original, device):
    llm = ex.LLM(folder, device)
    for file in folder.iterdir():
        file.write_bytes(b"\xff" * (file.stat().st_size // 2))
    assert np.array_equal(llm.logits(PROMPT), logits(original, device))
    assert llm.tokenizer.encode("a") == [97]


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_loading_holds_no_second_copy_of_the_weights(quantize, tmp_path):
    save(tiny_model("mixtral"), tmp_path)
    wide = 16384
    with edit_tensors(edit_config(tmp_path, intermediate_size=wide)) as tensors:
        for name in tensors:
            if ".experts." in name:
                tensors[name] = torch.ones((160, wide) if "w2" in name else (wide, 160), dtype=torch.bfloat16)
    script = f"""
import re, expertly
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
before = peak()
llm = expertly.LLM({str(tmp_path)!r}, "cpu", {quantize!r})
print(peak() - before, llm.info.weight_bytes)
"""
    if "VmHWM" not in Path("/proc/self/status").read_text():
        pytest.skip("this kernel does not report peak memory")
    growth, weights = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    (tmp_path / WEIGHTS).unlink()
    assert weights > 120e6
    assert growth < weights + 48 * 2**20


def test_a_missing_shard(sharded):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.unlink()
    assert_refused(sharded, shard.name)


def test_a_tensor_missing_from_its_shard(sharded):
    shard = json.loads((sharded / "model.safetensors.index.json").read_text())["weight_map"][EXPERT]
    with edit_tensors(sharded, shard) as tensors:
        del tensors[EXPERT]
    assert_refused(sharded, EXPERT, shard)


@pytest.mark.parametrize(
    "name", [EXPERT, "model.layers.0.mlp.gate.weight", "model.norm.weight", "lm_head.weight"]
)
def test_a_missing_tensor(name, folder):
    with edit_tensors(folder) as tensors:
        del tensors[name]
    assert_refused(folder, "missing", name)


def test_a_missing_fp8_scale(folder):
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            tensors[name + "_scale_inv"] = torch.ones([-(-size // 128) for size in tensors[name].shape])
        del tensors[EXPERT + "_scale_inv"]
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert_refused(folder, EXPERT + "_scale_inv")


@pytest.mark.parametrize(
    ("name", "tensor", "causes"),
    [
        (EXPERT, torch.ones(160, 96), ["[160, 96]", "[96, 160]"]),
        (EXPERT, torch.ones(96 * 160), ["[15360]"]),
        (EXPERT, torch.ones(96, 160, dtype=torch.int64), ["int64"]),
        (EXPERT, torch.full((96, 160), torch.nan), ["NaN"]),
        (EXPERT.replace("up_proj", "upp_proj"), torch.ones(96, 160), ["unknown"]),
        (EXPERT.replace(".3.", ".8."), torch.ones(96, 160), ["unknown"]),
        (EXPERT.replace("weight", "bias"), torch.ones(96), ["no place"]),
        ("model.layers.1.mlp.experts.gate_up_proj", torch.ones(8, 192, 160), ["the same weights"]),
    ],
    ids=["transposed", "flat", "integers", "nan", "misspelt", "ninth_expert", "bias", "twice"],
)
def test_a_wrong_tensor(name, tensor, causes, folder, device):
    with edit_tensors(folder) as tensors:
        tensors[name] = tensor
    assert_refused(folder, name, *causes, device=device)


@pytest.mark.parametrize("keep", [0, 5, 100, 1_000_000, -1])
def test_a_truncated_file(keep, folder):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:keep])
    assert_refused(folder, WEIGHTS, "truncated")


@pytest.mark.parametrize(
    "change",
    [
        {"data_offsets": [2**40, 2**40 + 61440]},
        {"data_offsets": [2**63, 2**64 - 1]},
        {"data_offsets": [-61440, 0]},
        {"data_offsets": [61440, 0]},
        {"data_offsets": [0, 61440]},
        {"data_offsets": None},
        {"shape": [2**40, 2**40]},
        {"shape": [-96, -160]},
        {"dtype": "F4"},
    ],
    ids=str,
)
def test_a_damaged_header(change, folder):
    edit_header(folder / WEIGHTS, lambda header: header[EXPERT].update(change))
    assert_refused(folder, EXPERT)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        (WEIGHTS, b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (WEIGHTS, b"<!DOCTYPE html><title>Sign in</title>", "not a safetensors file"),
        (WEIGHTS, None, "only safetensors"),
        ("config.json", None, "cannot open"),
        ("config.json", b"", "not valid JSON"),
        ("config.json", b'{"model_type": "\xe9"}', "not valid JSON"),
        ("config.json", b"[]", "object"),
        ("config.json", "{}".encode("utf-16"), "UTF-16"),
        ("config.json", b'{"a":' * 50_000 + b"1" + b"}" * 50_000, "nests"),
        ("generation_config.json", b'{"eos_token_id": "</s>"}', "eos_token_id"),
        ("tokenizer.json", b'{"version": "1.0", "mod', ""),
        ("tokenizer_config.json", b"\xff", ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file(file, content, cause, folder):
    (folder / file).unlink()
    if content is not None:
        (folder / file).write_bytes(content)
    assert_refused(folder, file, cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"model_type": "phimoe"}, "load_moe"),
        ({"model_type": "gpt_oss", "rope_parameters": None}, "rope_scaling"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]}}, "[64,64]"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "MLX"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 1e-300}}, "not finite"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"hidden_act": "mish"}, "mish"),
        ({"hidden_size": "160"}, "hidden_size"),
        ({"hidden_size": 192}, "192"),
        ({"vocab_size": None}, "vocab_size"),
        ({"num_experts_per_tok": 9}, "9"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_hidden_layers": 3}, "model.layers.2."),
        ({"num_hidden_layers": 1}, "model.layers.1."),
    ],
    ids=str,
)
def test_a_wrong_config(changes, cause, folder):
    assert_refused(edit_config(folder, **changes), cause)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("device", "tpu"),
        ("quantize", "fp7"),
        ("max_context", 513),
        ("max_context", 0),
        ("max_context", "long"),
        ("memory_fraction", 1.5),
        ("ranks", 0),
    ],
)
def test_a_wrong_option(option, value, original):
    assert_refused(original, str(value), **{option: value})


def test_a_model_too_large_for_memory(folder, device):
    assert_refused(folder, "not enough memory", "memory_fraction", device=device, memory_fraction=1e-6)
    edit_config(folder, hidden_size=2**14, moe_intermediate_size=2**22)
    assert_refused(folder, "not enough memory", "weights", device=device, random_weights=True)


def test_sizes_whose_sum_would_wrap_are_refused(folder):
    sizes = {"hidden_size": 2**24, "moe_intermediate_size": 2**24, "num_local_experts": 1024}
    edit_config(folder, drop=["num_experts"], num_hidden_layers=32, **sizes)
    assert_refused(folder, "already need", random_weights=True)


ODD_VALUES = [None, True, -1, 0, 1, 2, 7, 0.5, 2**24, 2**31, 1e300, "", "sparse", [], [0], ["dense"], {}]


@pytest.mark.filterwarnings("ignore:the config's router")
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "qwen2_moe", "llama"])
def test_any_value_of_any_key_runs_or_is_refused(family, tmp_path):
    config = json.loads((save(tiny_model(family), tmp_path) / "config.json").read_text())
    keys = st.sampled_from(sorted({*config, "mlp_layer_types", "layer_types", "rotary_dim", "swiglu_limit"}))

    @settings(max_examples=80)
    @given(st.dictionaries(keys, st.sampled_from(ODD_VALUES), min_size=1, max_size=2))
    def check(changes):
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        with contextlib.suppress(ex.Error):
            (result,) = ex.LLM(tmp_path, "cpu").generate([1, 2], ex.SamplingParams(2, logprobs=0))
            assert np.isfinite(result.outputs[0].logprobs).all()

    check()


def test_any_damaged_header_byte_is_refused_or_harmless(folder, original):
    expected = logits(original)
    intact = (folder / WEIGHTS).read_bytes()
    header = intact[: 8 + struct.unpack_from("<Q", intact)[0]]

    @given(st.integers(0, len(header) - 1), st.binary(min_size=1, max_size=1))
    def check(at, byte):
        with (folder / WEIGHTS).open("r+b") as file:
            file.write(header[:at] + byte + header[at + 1 :])
        with contextlib.suppress(ex.Error):
            assert np.array_equal(logits(folder), expected)

    check()
