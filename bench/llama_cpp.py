"""The CPU engine beside llama.cpp, on a few layers of Qwen3-30B-A3B or Qwen3.5-35B-A3B with random weights.

python bench/llama_cpp.py [--model qwen3.5-35b-a3b] [--bin FOLDER] [--formats bf16 mxfp4]
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

import expertly as ex
from expertly.bench.meters import seconds
from expertly.bench.presets import PRESETS, Config, config_folder

ARCHITECTURES = {"qwen3-30b-a3b": "qwen3moe", "qwen3.5-35b-a3b": "qwen35moe"}
FORMATS = ["bf16", "int4", "mxfp4", "nvfp4"]
PROMPT_TOKENS = 512
OUTPUT_TOKENS = 64

# Qwen3.5's Gated DeltaNet, which its preset leaves to the family's defaults. Every fourth layer attends.
KEY_HEADS, VALUE_HEADS, STATE_WIDTH, TAPS, ATTENTION_INTERVAL = 16, 32, 128, 4, 4

Shapes = dict[str, tuple[int, ...]]


class Rates(NamedTuple):
    prompt: float
    decode: float


def shortened(model: str, layers: int) -> Config:
    """The vocabulary shrinks with the depth, so that the output head keeps its share of a step."""
    config = PRESETS[model]
    vocabulary = config["vocab_size"] * layers // config["num_hidden_layers"] // 64 * 64
    return {**config, "num_hidden_layers": layers, "vocab_size": vocabulary}


def attention_shapes(config: Config, gated: bool) -> Shapes:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    return {
        "attn_q.weight": (2 * queries if gated else queries, hidden),
        "attn_k.weight": (keys, hidden),
        "attn_v.weight": (keys, hidden),
        "attn_q_norm.weight": (head,),
        "attn_k_norm.weight": (head,),
        "attn_output.weight": (hidden, queries),
    }


def delta_net_shapes(hidden: int) -> Shapes:
    values = VALUE_HEADS * STATE_WIDTH
    convolved = 2 * KEY_HEADS * STATE_WIDTH + values
    return {
        "attn_qkv.weight": (convolved, hidden),
        "attn_gate.weight": (values, hidden),
        "ssm_alpha.weight": (VALUE_HEADS, hidden),
        "ssm_beta.weight": (VALUE_HEADS, hidden),
        "ssm_conv1d.weight": (convolved, TAPS),
        "ssm_dt.bias": (VALUE_HEADS,),
        "ssm_a": (VALUE_HEADS,),
        "ssm_norm.weight": (STATE_WIDTH,),
        "ssm_out.weight": (hidden, values),
    }


def moe_shapes(config: Config) -> Shapes:
    hidden, experts, width = config["hidden_size"], config["num_experts"], config["moe_intermediate_size"]
    shapes: Shapes = {
        "ffn_gate_inp.weight": (experts, hidden),
        "ffn_gate_exps.weight": (experts, width, hidden),
        "ffn_up_exps.weight": (experts, width, hidden),
        "ffn_down_exps.weight": (experts, hidden, width),
    }
    if shared := config.get("shared_expert_intermediate_size"):
        shapes |= {
            "ffn_gate_inp_shexp.weight": (hidden,),
            "ffn_gate_shexp.weight": (shared, hidden),
            "ffn_up_shexp.weight": (shared, hidden),
            "ffn_down_shexp.weight": (hidden, shared),
        }
    return shapes


def tensor_shapes(config: Config, hybrid: bool) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden = config["hidden_size"]
    norms: Shapes = dict.fromkeys(
        ["attn_norm.weight", "post_attention_norm.weight" if hybrid else "ffn_norm.weight"], (hidden,)
    )
    yield "token_embd.weight", (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        recurs = hybrid and (index + 1) % ATTENTION_INTERVAL != 0
        layer = (
            norms
            | (delta_net_shapes(hidden) if recurs else attention_shapes(config, hybrid))
            | moe_shapes(config)
        )
        yield from ((f"blk.{index}.{name}", shape) for name, shape in layer.items())
    yield "output_norm.weight", (hidden,)
    yield "output.weight", (config["vocab_size"], hidden)


def describe_hybrid(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])
    writer.add_full_attention_interval(ATTENTION_INTERVAL)
    writer.add_rope_dimension_count(config["head_dim"] // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(TAPS)
    writer.add_ssm_state_size(STATE_WIDTH)
    writer.add_ssm_group_count(KEY_HEADS)
    writer.add_ssm_time_step_rank(VALUE_HEADS)
    writer.add_ssm_inner_size(VALUE_HEADS * STATE_WIDTH)


def write_gguf(architecture: str, config: Config, path: Path) -> None:
    writer, hybrid = gguf.GGUFWriter(path, architecture), architecture == "qwen35moe"
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["moe_intermediate_size"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    writer.add_expert_count(config["num_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(1e-6)
    if hybrid:
        describe_hybrid(writer, config)

    random = np.random.default_rng(0)
    bf16 = gguf.GGMLQuantizationType.BF16

    def matrix(shape: tuple[int, ...], deviation: float) -> np.ndarray:
        return deviation * random.standard_normal(shape, np.float32)

    # Every expert has the same values, in bytes of its own.
    experts = np.tile(
        gguf.quantize(matrix((config["moe_intermediate_size"], config["hidden_size"]), 0.02), bf16),
        (config["num_experts"], 1),
    )
    for name, shape in tensor_shapes(config, hybrid):
        if name.endswith("ssm_a"):  # -exp(A_log)
            writer.add_tensor(name, np.full(shape, -0.1, np.float32))
        elif "gate_inp" in name or "conv1d" in name:
            writer.add_tensor(name, matrix(shape, 0.5 if "conv1d" in name else 0.02))
        elif len(shape) == 1:
            writer.add_tensor(name, np.ones(shape, np.float32))
        elif "_exps" in name:
            writer.add_tensor(name, experts.reshape(*shape[:2], -1), raw_dtype=bf16)
        else:
            # Large embeddings keep tokens apart, and so their experts, as in our own random weights.
            values = matrix(shape, 8 if name == "token_embd.weight" else 0.02)
            writer.add_tensor(name, gguf.quantize(values, bf16), raw_dtype=bf16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def time_llama(program: Path, model: Path, threads: int) -> Rates:
    """The better of its two kinds of attention, for each figure."""
    options = ("-p", PROMPT_TOKENS, "-n", OUTPUT_TOKENS, "-t", threads, "-fa", "0,1", "-ngl", 0, "-r", 1)
    # Mapped weights may leave the page cache, and would then be timed as they come back from the disk.
    rows = json.loads(run(program, "-m", model, *options, "-mmp", 0, "-o", "json"))
    return Rates(*(max(row["avg_ts"] for row in rows if row[kind]) for kind in ("n_prompt", "n_gen")))


def time_expertly(llm: ex.LLM, random: np.random.Generator) -> Rates:
    def taken(prompt_tokens: int, output_tokens: int) -> float:
        prompt = random.integers(llm.info.vocab_size, size=prompt_tokens).tolist()
        params = ex.SamplingParams(output_tokens, temperature=1.0, ignore_eos=True)
        return seconds(lambda: llm.generate([prompt], params))

    taken(PROMPT_TOKENS, 2)  # llama-bench warms up too
    return Rates(PROMPT_TOKENS / taken(PROMPT_TOKENS, 1), OUTPUT_TOKENS / taken(1, OUTPUT_TOKENS))


def report(name: str, ours: list[Rates], theirs: list[Rates]) -> None:
    for figure in Rates._fields:
        own, other = (statistics.median(getattr(rates, figure) for rates in runs) for runs in (ours, theirs))
        print(f"{name:<6}  {figure}  {own:8.1f}  {other:9.1f}  {own / other:5.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="qwen3-30b-a3b", choices=ARCHITECTURES)
    parser.add_argument(
        "--bin", type=Path, default=Path(), help="holds llama-bench and llama-quantize, if PATH does not"
    )
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--layers", type=int, default=4, choices=range(1, 49), metavar="1..48")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each program; the median is shown")
    arguments = parser.parse_args()

    config = shortened(arguments.model, arguments.layers)
    threads = int(os.environ.get("OMP_NUM_THREADS", len(os.sched_getaffinity(0))))
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as files, config_folder(config) as folder:
        wide, narrow = Path(files, "bf16.gguf"), Path(files, "q4_0.gguf")
        write_gguf(ARCHITECTURES[arguments.model], config, wide)
        if arguments.formats != ["bf16"]:
            run(arguments.bin / "llama-quantize", wide, narrow, "Q4_0")
        print(f"{threads} threads; tokens a second\n{'':14}  Expertly  llama.cpp  ratio")
        for name in arguments.formats:
            llm = ex.LLM(folder, "cpu", name, 2 * PROMPT_TOKENS, random_weights=True, progress=False)
            ours, theirs = [], []
            for _ in range(arguments.rounds):
                theirs.append(
                    time_llama(arguments.bin / "llama-bench", wide if name == "bf16" else narrow, threads)
                )
                ours.append(time_expertly(llm, random))
            report(name, ours, theirs)
            del llm


if __name__ == "__main__":
    main()
