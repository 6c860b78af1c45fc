"""The routed experts against a BF16 peer. The two take turns in memory, and draw the same weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from expertly import Routing, SiTU, SwiGLU, _core, create_moe
from expertly.bench import workload
from expertly.bench.cards import card
from expertly.bench.workload import Batch, Shape
from expertly.report import human_bytes

Layer = Callable[[Batch], torch.Tensor]
Work = Mapping[int, Sequence[Batch]]  # by token count


class Row(NamedTuple):
    shape: str
    format: str
    tokens: int
    expertly_us: float
    torch_us: float | None  # the peer runs in BF16, whatever the row's format
    floor_us: float | None
    error: float | None  # relative L2, against the peer's output


class Run(NamedTuple):
    us: float
    output: torch.Tensor


class Setup(NamedTuple):
    device: str
    backend: str = "auto"
    skew: float = 0.0
    situ: bool = False  # the peer has SwiGLU only, so it stays out


def measure(
    shapes: Mapping[str, Shape], formats: Sequence[str], tokens: Sequence[int], setup: Setup
) -> Iterator[Row | str]:
    """Rows, and a note for whatever is skipped."""
    device, skew = setup.device, setup.skew
    for name, shape in shapes.items():
        peer: dict[int, Run] = {}
        work: Work = {}
        for weight_format in formats if setup.situ else (None, *formats):  # None is the peer
            if shortage := _shortage(shape, weight_format or "bf16", max(tokens), device):
                yield f"skipped {name} {weight_format or 'peer'}: {shortage}"
                continue
            work = work or {count: workload.batches(shape, count, skew, device) for count in tokens}
            if weight_format is None:
                peer = dict(_runs(_peer(shape, device), work))
                continue
            for count, run in _runs(_expertly(shape, weight_format, setup), work):
                floor = workload.floor_us(shape, weight_format, work[count], card(device))
                torch_us = peer[count].us if peer else None
                error = workload.relative_error(run.output, peer[count].output) if peer else None
                yield Row(name, weight_format, count, run.us, torch_us, floor, error)


def _shortage(shape: Shape, weight_format: str, tokens: int, device: str) -> str | None:
    torch.cuda.empty_cache()
    weights = shape.experts * shape.expert_weights * workload.cost(weight_format).bytes_per_weight
    activations = 2 * tokens * shape.top_k * (4 * shape.hidden + 5 * shape.intermediate)
    need, free = weights + activations, _core.free_memory(device)
    return f"it needs {human_bytes(need)}, and {human_bytes(free)} is free" if need > free else None


def _runs(layer: Layer, work: Work) -> Iterator[tuple[int, Run]]:
    for tokens, batches in work.items():
        yield tokens, Run(workload.time_us(layer, batches), layer(batches[0]))


def _expertly(shape: Shape, weight_format: str, setup: Setup) -> Layer:
    moe = create_moe(
        shape.experts,
        shape.hidden,
        shape.intermediate,
        Routing(shape.top_k),
        SiTU(beta=4, linear_beta=25) if setup.situ else SwiGLU(),
        weight_format.removesuffix("-fp8"),
        setup.backend,
        setup.device,
        fp8_activations=weight_format == workload.MXFP4_FP8,
        has_router=False,
    )
    with moe.refit() as refit:
        for expert, (gate_up, down) in enumerate(workload.expert_weights(shape, setup.device)):
            matrices = zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True)
            refit.load({f"experts.{expert}.{name}_proj.weight": matrix for name, matrix in matrices})
    return lambda batch: moe.experts(*batch)


def _peer(shape: Shape, device: str) -> Layer:
    gate_up = torch.empty(
        shape.experts, 2 * shape.intermediate, shape.hidden, dtype=torch.bfloat16, device=device
    )
    down = gate_up.new_empty(shape.experts, shape.hidden, shape.intermediate)
    for expert, matrices in enumerate(workload.expert_weights(shape, device)):
        gate_up[expert], down[expert] = matrices
    return _transformers(shape, gate_up, down) if device == "cpu" else partial(grouped_mm, gate_up, down)


def grouped_mm(gate_up: torch.Tensor, down: torch.Tensor, batch: Batch) -> torch.Tensor:
    """PyTorch's grouped product, with its sort, activation and sum as eager operations."""
    tokens, top_k = batch.ids.shape
    sorted_ids, order = batch.ids.flatten().sort()
    experts = torch.arange(len(gate_up), device=gate_up.device, dtype=torch.int32)
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(batch.x[order // top_k], gate_up.mT, offs=ends).chunk(2, dim=-1)
    rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, offs=ends)
    by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, top_k, -1)
    return torch.bmm(batch.weights.bfloat16().unsqueeze(1), by_token).squeeze(1)


def _transformers(shape: Shape, gate_up: torch.Tensor, down: torch.Tensor) -> Layer:
    from transformers.models.qwen3_moe.configuration_qwen3_moe import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = Qwen3MoeConfig(
        hidden_size=shape.hidden, moe_intermediate_size=shape.intermediate, num_experts=shape.experts
    )
    config._experts_implementation = "grouped_mm"  # what from_pretrained chooses
    with torch.device("meta"):
        experts = Qwen3MoeExperts(config)
    experts.load_state_dict({"gate_up_proj": gate_up, "down_proj": down}, assign=True)
    experts.requires_grad_(False)
    return lambda batch: experts(batch.x, batch.ids.long(), batch.weights.bfloat16())
