"""Each generating route's throughput, as a share of `LLM.generate`'s on the same engine.

python bench/serve_routes.py [--model qwen3-30b-a3b] [--quantize fp8] [--streams 256]
"""

import argparse
import json
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import synthetic

import expertly as ex
from expertly.bench.meters import seconds
from expertly.bench.presets import PRESETS
from expertly.server import app
from expertly.server.settings import Settings

ROUTES = ("ids", "chat", "responses", "messages")


def offline_rate(llm: ex.LLM, options: argparse.Namespace) -> float:
    params = ex.SamplingParams(options.output_tokens, temperature=1.0, ignore_eos=True)
    shape = options.streams, options.prompt_tokens
    prompts = np.random.default_rng().integers(llm.info.vocab_size, size=shape).tolist()
    return float(options.streams * options.output_tokens) / seconds(lambda: llm.generate(prompts, params))


def report_routes(url: str, offline: float, vocab_size: int, options: argparse.Namespace) -> None:
    """The client is a process of its own, so that it does not share the server's GIL."""
    command = [sys.executable, "-m", "expertly", "bench", "serve", "--url", url, "--temperature=1", "--json"]
    command += [f"--{name}={options.streams}" for name in ("streams", "requests")]
    command += [f"--prompt-tokens={options.prompt_tokens}", f"--output-tokens={options.output_tokens}"]
    command += [f"--vocab-size={vocab_size}"]
    try:
        for route in ROUTES:
            figures = json.loads(subprocess.check_output([*command, "--prompts", route]))
            rate, prompt = figures["output_tokens_per_s"], figures["prompt_tokens"] / figures["requests"]
            print(
                f"{route:<10} {rate:8.0f} tokens/s, {rate / offline:.0%} of offline; prompts of {prompt:.0f} "
                f"tokens; the client took {figures['client_cpu_share']:.0%} of a core"
            )
    finally:
        signal.raise_signal(signal.SIGTERM)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="qwen3-30b-a3b", help="a preset, or a config.json")
    parser.add_argument("--quantize")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--output-tokens", type=int, default=512)
    options = parser.parse_args()

    config = PRESETS.get(options.model) or json.loads(Path(options.model).read_bytes())
    llm = synthetic.engine(config, options.device, quantize=options.quantize)
    offline_rate(llm, options)  # to warm up
    offline = offline_rate(llm, options)
    print(f"{'offline':<10} {offline:8.0f} tokens/s")

    def start(url: str) -> None:
        threading.Thread(target=report_routes, args=(url, offline, llm.info.vocab_size, options)).start()

    app.serve(llm, Settings(options.model, port=0), start)


if __name__ == "__main__":
    main()
