"""What oversized prompts cost a server, and how long heavy requests hold up light ones, in processor time.

python bench/serve_stalls.py [WORDS OF THE CASES TO RUN]
"""

import json
import multiprocessing
import re
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import synthetic

from expertly.server import app
from expertly.server.settings import Settings

# The model is tiny, so that what is timed is the server and not the steps.
CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 512,
    "eos_token_id": 0,
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "max_position_embeddings": 131072,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}
COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
ONE_TOKEN = {"prompt": "the", "max_tokens": 1}
HUGE = " the" * 2_000_000  # 8 MB
ASK = [{"role": "user", "content": "the"}]
SCORED = {"prompt": " the" * 500, "echo": True, "logprobs": 20, "max_tokens": 1}
SCHEMA = {"type": "object", "properties": {f"field{i}": {"type": "string"} for i in range(400)}}
Case = tuple[str, dict[str, Any]]

OVERSIZED: dict[str, Case] = {
    "text": (COMPLETE, {"prompt": HUGE}),
    "decomposed text": (COMPLETE, {"prompt": (" the" * 49 + " e\u0301") * 40_000}),
    "chat with emoji": (CHAT, {"messages": [{"role": "user", "content": "\N{WAVING HAND SIGN}" + HUGE}]}),
    "token ids": (COMPLETE, {"prompt": [300] * 2_000_000}),
    "chat": (CHAT, {"messages": [{"role": "user", "content": HUGE}]}),
    "many turns": (CHAT, {"messages": ASK * 240_000}),
    "responses": ("/v1/responses", {"input": HUGE}),
    "messages": ("/v1/messages", {"messages": [{"role": "user", "content": HUGE}], "max_tokens": 1}),
    "generate": ("/generate", {"text": HUGE}),
}
HEAVY: dict[str, Case] = {
    "128 echoes": (COMPLETE, SCORED | {"n": 128}),
    "streamed echo": (COMPLETE, SCORED | {"prompt": " the" * 1000, "stream": True}),
    "256 prompts": (COMPLETE, {"prompt": [[i] * 500 for i in range(256)], "max_tokens": 1}),
    "chat scores": (
        CHAT,
        {"messages": ASK, "n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 64},
    ),
    "large schema": (CHAT, {"messages": ASK, "n": 128, "guided_json": SCHEMA, "max_tokens": 2}),
    "tokenize 8 MB": ("/tokenize", {"prompt": HUGE}),
    "detokenize 8 MB": ("/detokenize", {"tokens": [300] * 2_000_000}),
}


class Server:
    """Seen from outside, through Linux's /proc."""

    def __init__(self, url: str, pid: int) -> None:
        self._url, self._pid = url, pid

    def ask(self, path: str, data: bytes | None = None) -> int:
        try:
            with urllib.request.urlopen(self._url + path, data) as reply:
                while reply.read(1 << 20):
                    pass
                return int(reply.status)
        except urllib.request.HTTPError as error:
            return error.code

    def processor_seconds(self, work: Callable[[], object]) -> float:
        """That all its threads use meanwhile."""
        clock = ~self._pid << 3 | 2  # as clock_getcpuclockid makes it
        start = time.clock_gettime(clock)
        work()
        return time.clock_gettime(clock) - start

    def peak_mib(self, reset: bool = False) -> float:
        if reset:
            Path(f"/proc/{self._pid}/clear_refs").write_text("5")
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self._pid}/status").read_text())[0]) / 1024


def serve(pipe: Connection) -> None:
    app.serve(synthetic.engine(CONFIG, "cpu"), Settings("tiny", port=0), pipe.send)


@contextmanager
def fresh_server() -> Iterator[Server]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(theirs,))
    process.start()
    theirs.close()
    try:
        assert process.pid is not None
        yield Server(ours.recv(), process.pid)
    finally:
        process.kill()
        process.join()


def measure(case: Case, copies: int, status: int) -> str:
    path, data, light = case[0], encoded(case[1]), encoded(ONE_TOKEN)
    with fresh_server() as server, ThreadPoolExecutor(copies) as pool:
        server.ask(COMPLETE, light)
        health, one_token, before = [0.0], [0.0], server.peak_mib(reset=True)

        def probe_until_done() -> None:
            sent = [pool.submit(server.ask, path, data) for _ in range(copies)]
            while not all(each.done() for each in sent):
                health.append(server.processor_seconds(lambda: server.ask("/health")))
                one_token.append(server.processor_seconds(lambda: server.ask(COMPLETE, light)))
                time.sleep(0.02)
            assert [each.result() for each in sent] == [status] * copies

        total = server.processor_seconds(probe_until_done)
        memory = server.peak_mib() - before
    return f"{total:8.2f} s {memory:6.0f} MiB {max(health):8.3f} s {max(one_token):8.3f} s"


def encoded(body: dict[str, Any]) -> bytes:
    return json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()


def main() -> None:
    tables = ("Six at once, refused", OVERSIZED, 6, 400), ("One, served", HEAVY, 1, 200)
    for title, cases, copies, status in tables:
        print(f"{title:<22}{'in all':>6} {'memory':>10} {'/health':>10} {'one token':>10}")
        for name, case in cases.items():
            if any(word in name for word in sys.argv[1:] or [""]):
                print(f"  {name:<16}{measure(case, copies, status)}", flush=True)


if __name__ == "__main__":
    main()
