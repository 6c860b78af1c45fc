"""The layer workload: shapes, inputs, timer and floor. bench/peers.tsv holds only while these stay the same.

BF16 tokens and their routing go in, and the weighted sum of the chosen experts' SwiGLU outputs comes out.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch

from expertly.bench.cards import READ_BYTES_PER_S
from expertly.bench.meters import seconds
from expertly.errors import Error


class Shape(NamedTuple):
    hidden: int
    intermediate: int
    experts: int
    top_k: int

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.intermediate


class Batch(NamedTuple):
    x: torch.Tensor  # bf16 [tokens, hidden]
    ids: torch.Tensor  # int32 [tokens, top_k]
    weights: torch.Tensor  # float32 [tokens, top_k]


class Cost(NamedTuple):
    bytes_per_weight: float
    flops: float  # Hopper's best dense rate for the products that the format runs as
    error_limit: float  # against the peer: 1.5 to 2 times what its rounding gives on normal weights


SHAPES = {
    "deepseek-v2-lite": Shape(2048, 1408, 64, 6),
    "qwen3-30b-a3b": Shape(2048, 768, 128, 8),
    "deepseek-v3": Shape(7168, 2048, 256, 8),
    "mixtral-8x7b": Shape(4096, 14336, 8, 2),
    "kimi-k3": Shape(3584, 3072, 896, 16),
}
CPU_SHAPES = tuple(SHAPES)[:2]
GPU_SHAPES = tuple(SHAPES)[:4]

MXFP4_FP8 = "mxfp4-fp8"  # with fp8_activations

_COSTS = {
    "bf16": Cost(2, 790e12, 0.015),
    "fp8": Cost(1 + 4 / 128**2, 1430e12, 0.1),
    "nvfp4": Cost(0.5 + 1 / 16, 790e12, 0.26),
    "mxfp4": Cost(0.5 + 1 / 32, 790e12, 0.32),
    MXFP4_FP8: Cost(0.5 + 1 / 32, 1430e12, 0.32),
    "int4": Cost(0.5 + 2 / 32, 790e12, 0.26),
}


def cost(weight_format: str) -> Cost:
    return _COSTS.get(weight_format) or _COSTS[weight_format.partition("-")[0]]


def parse_shape(name: str) -> Shape:
    if name in SHAPES:
        return SHAPES[name]
    sizes = [int(size) if size.isdecimal() else 0 for size in name.split("x")]
    if len(sizes) != 4 or min(sizes) < 1 or sizes[3] > sizes[2]:
        raise Error(f"unknown shape {name!r}: use {', '.join(SHAPES)}, or HIDDENxWIDTHxEXPERTSxTOPK")
    return Shape(*sizes)


def expert_weights(shape: Shape, device: str) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each expert's gate_up and down in turn, the same every time. Their buffers are reused."""
    generator = torch.Generator(device).manual_seed(1)
    gate_up = torch.empty(2 * shape.intermediate, shape.hidden, dtype=torch.bfloat16, device=device)
    down = gate_up.new_empty(shape.hidden, shape.intermediate)
    for _ in range(shape.experts):
        for matrix in (gate_up, down):
            matrix.normal_(std=matrix.shape[1] ** -0.5, generator=generator)
        yield gate_up, down


def batches(shape: Shape, tokens: int, skew: float, device: str) -> list[Batch]:
    """Several batches, each routed anew, so that one call's experts are not the next call's cache hits."""
    generator = torch.Generator(device).manual_seed(0)
    made = []
    for _ in range(16 if tokens <= (8 if device == "cpu" else 64) else 2):
        x = torch.randn(tokens, shape.hidden, device=device, generator=generator).bfloat16()
        logits = torch.randn(tokens, shape.experts, device=device, generator=generator)
        if skew:
            # The largest of log(popularity) plus Gumbel noise are a sample without replacement.
            ranks = torch.arange(1, shape.experts + 1, device=device)
            logits = -logits.exponential_(generator=generator).clamp(min=1e-20).log() - skew * ranks.log()
        top, ids = logits.topk(shape.top_k, dim=-1)
        made.append(Batch(x, ids.int(), top.softmax(-1)))
    return made


def floor_us(shape: Shape, weight_format: str, work: Sequence[Batch], card: str) -> float | None:
    """The larger of: the touched weights read once, and the products at the dense matrix rate."""
    if card not in READ_BYTES_PER_S:
        return None
    tokens = len(work[0].x)
    touched = statistics.mean(len(set(batch.ids.flatten().tolist())) for batch in work)
    moved = touched * shape.expert_weights * cost(weight_format).bytes_per_weight + 4 * tokens * shape.hidden
    flops = 2 * tokens * shape.top_k * shape.expert_weights
    return 1e6 * max(moved / READ_BYTES_PER_S[card], flops / cost(weight_format).flops)


def relative_error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return float(torch.dist(ours.float(), theirs.float()) / torch.linalg.vector_norm(theirs.float()))


def time_us(layer: Callable[[Batch], object], work: Sequence[Batch]) -> float:
    return calls_us([partial(layer, batch) for batch in work], work[0].x.device.type)


def calls_us(calls: Sequence[Callable[[], object]], device: str) -> float:
    """Median microseconds a call. On a GPU, over replays of one CUDA graph that holds all the calls."""

    def run() -> None:
        for call in calls:
            call()

    run()
    if device == "cpu":
        return 1e6 * statistics.median(seconds(run) for _ in range(3)) / len(calls)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    graph.replay()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * float(statistics.median(a.elapsed_time(b) for a, b in pairwise(events))) / len(calls)
