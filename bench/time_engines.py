"""Times Expertly or vLLM on one model with random weights, with the same code around both.

python bench/time_engines.py expertly qwen3-30b-a3b --options '{"quantize": "fp8"}'

Both engines get the same token ids and the same distribution of weights, have no tokenizer, and keep their
defaults but for the context's length. Every call has fresh prompts, so that a prefix cache finds nothing.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

Prompts = list[list[int]]
Figures = Iterator[tuple[str, float]]

CONTEXT = 16384
PROMPT = 1024
SHORT, LONG = 8, 264  # decoding is timed as the difference between these two lengths of output
WARM_UPS = 3  # vLLM compiles some kernels when it first meets a shape
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


class Expertly:
    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        import expertly

        self._params = expertly.SamplingParams
        self._llm = expertly.LLM(folder, max_context=CONTEXT, random_weights=True, progress=False, **options)

    def generate(self, prompts: Prompts, **params: Any) -> list[Any]:
        results = self._llm.generate(prompts, self._params(ignore_eos=True, **params))
        return [result.outputs[0] for result in results]

    def experts(self, tokens: list[int]) -> Any:
        """[tokens, layers, top_k]"""
        return self.generate([tokens], max_tokens=1, return_experts=True)[0].experts


class Vllm:
    """For vLLM 0.26.0."""

    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        os.environ.update(OFFLINE)
        import vllm

        self._params = vllm.SamplingParams
        self._llm = vllm.LLM(
            str(folder),
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=CONTEXT,
            worker_extension_cls="vllm_worker.Worker",
            **options,
        )

    def generate(self, prompts: Prompts, **params: Any) -> list[Any]:
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        sampling = self._params(ignore_eos=True, detokenize=False, **params)
        return [result.outputs[0] for result in self._llm.generate(requests, sampling, use_tqdm=False)]

    def experts(self, tokens: list[int]) -> Any:
        """The prompt must be longer than the largest CUDA graph, and fit in one step."""
        self._llm.reset_prefix_cache()
        self._llm.collective_rpc("record_routing")
        self.generate([tokens], max_tokens=1, temperature=0)
        return np.array(self._llm.collective_rpc("recorded_routing", args=(len(tokens),))[0])


class Cases:
    def __init__(self, engine: Expertly | Vllm, vocabulary: int, batches: list[int], repeats: int) -> None:
        self._engine, self._vocabulary, self._batches, self._repeats = engine, vocabulary, batches, repeats
        self._random = np.random.default_rng(0)

    def decode(self) -> Figures:
        for batch in self._batches:
            for _ in range(WARM_UPS):
                self._seconds(batch, PROMPT, SHORT)
            pairs = [
                [self._seconds(batch, PROMPT, out) for out in (SHORT, LONG)] for _ in range(self._repeats)
            ]
            seconds = statistics.median(longer - shorter for shorter, longer in pairs)
            yield f"batch {batch}, tokens/s", batch * (LONG - SHORT) / seconds

    def prompt(self) -> Figures:
        times = [self._seconds(1, 8192, 1) for _ in range(WARM_UPS + 2 * self._repeats + 1)]
        yield "prompt of 8192, tokens/s", 8192 / statistics.median(times[WARM_UPS:])

    def rollouts(self) -> Figures:
        params = {"temperature": 1, "top_p": 0.95, "logprobs": 0}
        for _ in range(WARM_UPS):
            self._seconds(256, 256, SHORT, **params)
        yield "rollouts, tokens/s", 256 * 1024 / self._seconds(256, 256, 1024, **params)

    def experts(self) -> Figures:
        """Two engines' rates compare only if their steps touch as many experts. This reads outputs again."""
        prompts = self._prompts(max(self._batches), PROMPT)
        outputs = self._engine.generate(prompts, max_tokens=LONG, temperature=0)
        texts = [[*prompt, *output.token_ids[:-1]] for prompt, output in zip(prompts, outputs, strict=True)]
        chosen = np.stack([self._engine.experts(text)[1 - LONG :] for text in texts], axis=2)
        for batch in self._batches:
            ids = np.sort(chosen[:, :, :batch].reshape(*chosen.shape[:2], -1))
            yield f"batch {batch}, experts in a layer", 1 + float((np.diff(ids) != 0).sum(-1).mean())

    def _prompts(self, batch: int, tokens: int) -> Prompts:
        return list(self._random.integers(self._vocabulary, size=(batch, tokens)).tolist())

    def _seconds(self, batch: int, tokens_in: int, tokens_out: int, **params: Any) -> float:
        prompts = self._prompts(batch, tokens_in)
        start = time.perf_counter()
        outputs = self._engine.generate(prompts, max_tokens=tokens_out, **{"temperature": 0} | params)
        seconds = time.perf_counter() - start
        if [len(output.token_ids) for output in outputs] != [tokens_out] * batch:
            sys.exit(f"the engine did not give {tokens_out} tokens for each of {batch} prompts")
        return seconds


def read_config(model: str) -> dict[str, Any]:
    if Path(model).is_file():
        return dict(json.loads(Path(model).read_bytes()))
    from expertly.bench.presets import PRESETS  # only now, as vLLM may be installed without Expertly

    return PRESETS.get(model) or sys.exit(f"{model} is neither a file nor one of {', '.join(PRESETS)}")


def main() -> None:
    cases = ["decode", "prompt", "rollouts", "experts"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["expertly", "vllm"])
    parser.add_argument("model", help="a config.json; or, for Expertly, a preset")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--options", type=json.loads, default={}, help="more arguments for LLM(), as JSON")
    arguments = parser.parse_args()

    config = read_config(arguments.model)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        engine = (Vllm if arguments.engine == "vllm" else Expertly)(Path(folder), arguments.options)
        vocabulary = config.get("text_config", config)["vocab_size"]
        measured = Cases(engine, vocabulary, arguments.batches, arguments.repeats)
        for case in arguments.cases:
            for name, value in getattr(measured, case)():
                print(f"{arguments.engine}\t{name}\t{value:.1f}", flush=True)


if __name__ == "__main__":
    main()
