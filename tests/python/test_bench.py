"""The benchmarks' work and arithmetic. No test judges a time."""

import csv
import mmap
import re
from pathlib import Path

import pytest
import torch
from command_line import facts, output, refusal
from tiny_models import relative_error, tiny_config

import expertly as ex
from expertly import _core
from expertly.bench import layer, layer_table, sweep, workload
from expertly.bench.meters import MemoryMeter
from expertly.bench.presets import PRESETS, config_folder

PEERS = Path(__file__).parents[2] / "bench" / "peers.tsv"
SHAPE = "256x128x8x2"
GIGABYTES = {
    "deepseek-v2-lite": 31.4,
    "qwen3-30b-a3b": 61.1,
    "gpt-oss-20b": 13.8,
    "qwen3.5-35b-a3b": 69.3,  # without its vision tower and its draft head
    "kimi-linear-48b-a3b": 98.2,
    "kimi-k3-4-layers": 57.6,
    "gemma-4-26b-a4b": 50.5,
    "qwen3.8-flash-next": 251.5,  # without its n-gram table either
    "laguna-xs": 66.9,
    "nemotron-3-nano": 63.2,
}


@pytest.fixture
def config(tmp_path):
    tiny_config("qwen3_moe", hidden_size=256, moe_intermediate_size=128).save_pretrained(tmp_path)
    return tmp_path


def read_table(path):
    return list(csv.DictReader(path.read_text().splitlines(), delimiter="\t"))


def test_layer_agrees_with_its_peer_in_every_format(device, tmp_path):
    formats = ["bf16", "fp8", "fp8-ue8m0", "nvfp4", "mxfp4", "int4"]
    options = ("--tokens", "1,70", "--skew", 1, "--device", device, "--output", tmp_path / "out.tsv")
    printed = output("bench", "layer", "--shapes", SHAPE, "--formats", ",".join(formats), *options)
    rows = read_table(tmp_path / "out.tsv")
    assert [(row["format"], row["tokens"]) for row in rows] == [(f, t) for f in formats for t in ("1", "70")]
    assert all(0 < float(row["error"]) < workload.cost(row["format"]).error_limit for row in rows)
    assert printed.count("geometric mean") == len(formats)


def test_layer_fails_if_the_output_is_wrong(monkeypatch):
    monkeypatch.setattr(ex.MoE, "experts", lambda self, x, ids, weights: x * float("nan"))
    assert "differs from the peer" in refusal("bench", "layer", "--shapes", SHAPE, "--device", "cpu")


def test_layer_says_what_it_skips(device):
    printed = output(
        "bench", "layer", "--shapes", "65536x65536x4096x2", "--formats", "fp8", "--device", device
    )
    assert "skipped 65536x65536x4096x2 fp8: it needs 48" in printed


def test_the_gpu_peer_is_the_same_function_as_transformers():
    shape = workload.parse_shape(SHAPE)
    experts = [(gate_up.clone(), down.clone()) for gate_up, down in workload.expert_weights(shape, "cpu")]
    gate_up, down = map(torch.stack, zip(*experts, strict=True))
    batch = workload.batches(shape, 20, 0, "cpu")[0]
    assert relative_error(layer.grouped_mm(gate_up, down, batch), layer._peer(shape, "cpu")(batch)) < 0.01


def test_skew_follows_zipf():
    batch = workload.batches(workload.Shape(8, 8, 4, 1), 20000, 1.0, "cpu")[0]
    shares = batch.ids.flatten().bincount() / 20000
    assert shares.tolist() == pytest.approx([12 / 25, 6 / 25, 4 / 25, 3 / 25], abs=0.015)


def test_floors_match_the_recorded_ones():
    rows = [row for row in read_table(PEERS) if row["tokens"] in ("1", "512")]
    assert rows
    for row in rows:
        shape = workload.SHAPES[row["shape"]]
        work = workload.batches(shape, int(row["tokens"]), 0, "cpu")
        floor = workload.floor_us(shape, row["format"], work, row["card"])
        assert floor == pytest.approx(float(row["floor_us"]), rel=0.01), row


def test_speed_ups_over_the_recorded_peers(capsys):
    peers = layer_table.read_peers(PEERS, "H100")
    rows = [
        layer.Row(*key, peers[key].best_us / speed_up, peers[key].torch_us * drift, None, 0.0)
        for key, speed_up, drift in [
            (("deepseek-v3", "bf16", 1), 2, 1),
            (("deepseek-v3", "bf16", 8), 8, 1.21),
        ]
    ]
    layer_table.report([*rows, layer.Row("unrecorded", "bf16", 1, 1.0, None, None, None)], peers, None)
    printed = capsys.readouterr().out
    assert "vs_best 4.000" in printed
    assert "took 1.100 times its recorded time; 1 of 2 rows" in printed
    with pytest.raises(ex.Error, match="A100"):
        layer_table.read_peers(PEERS, "A100")
    with pytest.raises(ex.Error, match="cannot read peers"):
        layer_table.read_peers(Path(__file__), "H100")


@pytest.mark.parametrize("name", PRESETS)
def test_presets_are_as_large_as_the_published_checkpoints(name):
    with config_folder(PRESETS[name]) as folder:
        assert _core.inspect(folder, None).weight_bytes / 1e9 == pytest.approx(GIGABYTES[name], rel=0.01)


def test_the_meter_sees_memory_come_and_go():
    with MemoryMeter("cpu") as memory:
        # Not from malloc, which may reuse pages that are already resident.
        block = mmap.mmap(-1, 64 << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    block.close()
    assert memory.peak > 56 << 20
    assert memory.taken() < 8 << 20


def test_model_reports_each_batch(config, device):
    options = ("--batch", "1,3", "--prompt-tokens", 9, "--output-tokens", 3, "--device", device)
    shown = facts("bench", "model", config, "--random-weights", "--quantize", "fp8", *options)
    assert "fp8" in shown["model"]
    for batch in ("batch 1", "batch 3"):
        assert re.fullmatch(r"prompt \S+ tokens/s, decode \S+ tokens/s, overall \S+ tokens/s", shown[batch])
    assert "of each layer's" in shown["experts"]


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next"])
def test_a_sweep_counts_the_experts_of_each_batch_size(family, device, tmp_path):
    (config := tiny_config(family)).save_pretrained(tmp_path)
    options = ("--batch", "1-3,20", "--context", 128, "--seconds", 0, "--device", device)
    printed = output("bench", "sweep", tmp_path, "--random-weights", *options)
    experts = {int(row[0]): float(row[3]) for row in map(str.split, printed.splitlines()[2:])}
    assert list(experts) == [1, 2, 3, 20]
    assert config.num_experts_per_tok == experts[1] < experts[2] < experts[20] <= config.num_experts


def test_the_limit_counts_touched_experts_and_what_windows_keep():
    with config_folder(PRESETS["gpt-oss-20b"]) as folder:
        info = _core.inspect(folder, None)
    expert = 3 * 2880 * 2880 * 4.25 / 8
    assert sweep.weight_bytes(info, 4) == info.active_bytes
    assert sweep.weight_bytes(info, 9) - info.active_bytes == pytest.approx(24 * 5 * expert, rel=0.01)
    assert sweep.cache_bytes(info, 1000) == 12 * (1000 + 128) * 8 * 2 * 64 * 2


def test_cliffs_are_steps_over_the_line_or_fewer_tokens():
    seconds = {1: 10, 2: 21, 3: 22, 4: 26, 5: 34, 6: 35, 8: 38}
    found = {batch: list(sweep.cliffs(seconds, batch)) for batch in seconds}
    assert {batch: lines for batch, lines in found.items() if lines} == {
        2: ["1.37 times the line from 1 to 4", "4.8% fewer tokens than 1"],
        5: ["1.17 times the line from 4 to 8", "4.4% fewer tokens than 4"],
    }


@pytest.mark.parametrize("family", ["deepseek_v2", "gpt_oss"])
def test_start_writes_a_checkpoint_times_it_and_removes_it(family, device, tmp_path):
    tiny_config(family).save_pretrained(tmp_path)
    printed = output("bench", "start", tmp_path / "config.json", "--directory", tmp_path, "--device", device)
    times = {name: float(time) for name, time in re.findall(r"^ *(\w[\w ]*?)  +([\d.]+) s", printed, re.M)}
    total = times.pop("start 1")
    assert list(times) == ["python", "imports", "device", "planning", "weights", "KV cache", "first token"]
    assert sum(times.values()) == pytest.approx(total, abs=0.05)
    assert [file.name for file in tmp_path.iterdir()] == ["config.json"]


def test_refit_sends_every_tensor(config, device):
    shown = facts("bench", "refit", config, "--formats", "nvfp4", "--soak", 3, "--device", device)
    assert shown["a refit"].startswith(f"{3 + 2 * (9 + 8 * 3)} tensors")
    assert "over 3 refits" in shown["resmoothing to fp8-ue8m0"]
    assert ("pinned to nvfp4" in shown) == ("sleep in nvfp4" in shown) == (device == "cuda")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("layer --shapes 8x8x2x4", "8x8x2x4"),
        ("layer --tokens 1,0", "--tokens"),
        ("layer --formats fp7", "fp7"),
        ("layer --peers peers.tsv", "GPU"),
        ("layer --output {config}/absent/out.tsv", "out.tsv"),
        ("model {config} --random-weights --prompt-tokens 500", "628 tokens"),
        ("sweep {config} --random-weights --batch 3-1", "--batch"),
        ("sweep {config} --random-weights", "1089 tokens"),
        ("sweep {config} --random-weights --batch 257 --context 1", "257 sequences"),
        ("start {config}", "model.safetensors"),
        ("start {config}/config.json --directory {config}/absent", "absent"),
        ("refit gpt-oss-20b", "gpt_oss"),
    ],
)
def test_a_bad_option_is_one_line(config, arguments, named):
    assert named in refusal("bench", *arguments.format(config=config).split(), "--device", "cpu")


@pytest.mark.parametrize("kv_format", ["bf16", "fp8"])
def test_attention_agrees_with_pytorch(kv_format, device):
    sizes = ("--prompt-tokens", 70, "--step-tokens", 140, "--batch", 3, "--context", 130)
    sizes += ("--kv-cache-dtype", kv_format)
    rows = [
        line.split() for line in output("bench", "attention", *sizes, "--device", device).splitlines()[2:]
    ]
    assert [row[1:4] for row in rows] == [["prompt", "2", "70"], ["decode", "3", "130"]] * 3
    assert all(float(row[8]) < 0.01 for row in rows)
    assert "unknown shape 'llama'" in refusal("bench", "attention", "--shapes", "llama")
