"""`inspect` and `quantize`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from expertly import _core, hub
from expertly.arguments import weight_format
from expertly.cli import options
from expertly.report import human_bytes, kv_bytes, print_facts


def inspect(
    model: Annotated[str, typer.Argument(help="A folder, a config.json or a Hugging Face Hub id.")],
    quantize: options.Quantize = None,
    quantize_head: options.QuantizeHead = None,
) -> None:
    """Show a model's family, router, formats and memory need, or why it cannot run."""
    folder = hub.resolve(model, weights=False)
    print_facts(_facts(_core.inspect(folder, weight_format(quantize), weight_format(quantize_head))))


def quantize(
    model: options.Model,
    out: Annotated[Path, typer.Argument(help="The folder to write.", show_default=False)],
    format: Annotated[str, typer.Option(help="The format to write, such as fp8, nvfp4, mxfp4 or int4.")],
    quantize_head: options.QuantizeHead = None,
) -> None:
    """Write a quantised copy of a checkpoint, and show each layer's relative error."""
    from expertly.quantize import quantize_checkpoint

    reports = quantize_checkpoint(model, out, format, quantize_head=quantize_head)
    print_facts((report.layer, f"{report.relative_error:.2%}") for report in reports)
    typer.echo(f"Wrote {out}", err=True)


def _facts(info: _core.ModelInfo) -> Iterator[tuple[str, str]]:
    yield "family", info.family
    yield "layers", f"{info.layers}, {info.moe_layers} with experts; hidden size {info.hidden_size}"
    yield "vocabulary", f"{info.vocab_size} tokens"
    yield "context", f"{info.max_positions} tokens"
    yield "attention", info.attention
    if moe := info.moe:
        shared = f", and a shared one of width {moe.shared_size}" if moe.shared_size else ""
        yield "experts", f"{moe.num_experts} of width {moe.intermediate_size}{shared}"
        yield "activation", moe.activation.kind.name
        yield "router", ", ".join(_routing(moe.routing))
    yield "formats", ", ".join(f"{name} {human_bytes(size)}" for name, size in info.bytes_by_format.items())
    yield "weights", human_bytes(info.weight_bytes)
    full_context = human_bytes(kv_bytes(info, info.max_positions))
    yield "KV cache", f"{human_bytes(info.kv_bytes_per_token)} a token, {full_context} for a full context"
    if info.host_bytes:
        yield "host tables", human_bytes(info.host_bytes)
    if info.state_bytes:
        yield "state", f"{human_bytes(info.state_bytes)} for each sequence"
    if info.has_mtp_head:
        yield "draft", "a multi-token-prediction head, which --draft mtp loads"
    yield (
        "tensors",
        "names and shapes checked" if info.has_weights else "none here: read from the config alone",
    )
    yield (
        "runs on",
        f"the CPU only: {info.why_not_on_gpu}" if info.why_not_on_gpu else "the CPU and GPUs",
    )
    for warning in info.warnings:
        yield "warning", warning


def _routing(routing: _core.Routing) -> Iterator[str]:
    yield f"top {routing.top_k} by {routing.scoring.name}"
    if routing.groups > 1:
        yield f"from {routing.top_groups} of {routing.groups} groups by {routing.group_score.name}"
    if routing.normalize:
        yield "normalised"
    if routing.scale != 1:
        yield f"scaled by {routing.scale:g}"
    if routing.logit_bias:
        yield "biased logits"
