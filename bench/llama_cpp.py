"""The CPU engine beside llama.cpp, on a few layers of Qwen3-30B-A3B with random weights.

python bench/llama_cpp.py [--bin FOLDER] [--formats bf16 mxfp4]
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

FORMATS = ["bf16", "int4", "mxfp4", "nvfp4"]
PROMPT_TOKENS = 512
OUTPUT_TOKENS = 64


class Rates(NamedTuple):
    prompt: float
    decode: float


def shortened(layers: int) -> Config:
    """The vocabulary shrinks with the depth, so that the output head keeps its share of a step."""
    config = PRESETS["qwen3-30b-a3b"]
    vocabulary = config["vocab_size"] * layers // config["num_hidden_layers"] // 64 * 64
    return {**config, "num_hidden_layers": layers, "vocab_size": vocabulary}


def tensor_shapes(config: Config) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    experts, width = config["num_experts"], config["moe_intermediate_size"]
    layer = {
        "attn_norm": (hidden,),
        "attn_q": (queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_q_norm": (head,),
        "attn_k_norm": (head,),
        "attn_output": (hidden, queries),
        "ffn_norm": (hidden,),
        "ffn_gate_inp": (experts, hidden),
        "ffn_gate_exps": (experts, width, hidden),
        "ffn_up_exps": (experts, width, hidden),
        "ffn_down_exps": (experts, hidden, width),
    }
    yield "token_embd", (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        yield from ((f"blk.{index}.{name}", shape) for name, shape in layer.items())
    yield "output_norm", (hidden,)
    yield "output", (config["vocab_size"], hidden)


def write_gguf(config: Config, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "qwen3moe")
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

    random = np.random.default_rng(0)
    bf16 = gguf.GGMLQuantizationType.BF16

    def matrix(shape: tuple[int, ...], deviation: float) -> np.ndarray:
        return deviation * random.standard_normal(shape, np.float32)

    # Every expert has the same values, in bytes of its own.
    experts = np.tile(
        gguf.quantize(matrix((config["moe_intermediate_size"], config["hidden_size"]), 0.02), bf16),
        (config["num_experts"], 1),
    )
    for name, shape in tensor_shapes(config):
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        elif name.endswith("gate_inp"):
            writer.add_tensor(f"{name}.weight", matrix(shape, 0.02))
        elif name.endswith("exps"):
            writer.add_tensor(f"{name}.weight", experts.reshape(*shape[:2], -1), raw_dtype=bf16)
        else:
            # Large embeddings keep tokens apart, and so their experts, as in our own random weights.
            values = matrix(shape, 8 if name == "token_embd" else 0.02)
            writer.add_tensor(f"{name}.weight", gguf.quantize(values, bf16), raw_dtype=bf16)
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
    rows = json.loads(run(program, "-m", model, *options, "-o", "json"))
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
    parser.add_argument(
        "--bin", type=Path, default=Path(), help="holds llama-bench and llama-quantize, if PATH does not"
    )
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--layers", type=int, default=4, choices=range(1, 49), metavar="1..48")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each program; the median is shown")
    arguments = parser.parse_args()

    config = shortened(arguments.layers)
    threads = int(os.environ.get("OMP_NUM_THREADS", len(os.sched_getaffinity(0))))
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as files, config_folder(config) as folder:
        wide, narrow = Path(files, "bf16.gguf"), Path(files, "q4_0.gguf")
        write_gguf(config, wide)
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
