"""`experts`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from numpy.typing import NDArray
from typer import Option

from expertly import LLM, Error, SamplingParams
from expertly.cli import options

Load = NDArray[np.int64]  # [MoE layers, experts]


def experts(
    model: options.Model,
    text: Annotated[Path, Option(help="A UTF-8 file for the model to read.", show_default=False)],
    plot: Annotated[Path | None, Option(help="Draw a heat map in this file, such as load.png.")] = None,
    window: Annotated[int, Option(min=1, help="The text is read in pieces of this many tokens.")] = 2048,
    device: options.Device = "auto",
    quantize: options.Quantize = None,
    memory_fraction: options.MemoryFraction = 0.9,
) -> None:
    """Show how a text's tokens are shared among each layer's experts."""
    if plot:
        _require_plottable(plot)
    try:
        content = text.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        raise Error(f"{text} is not UTF-8: {error}") from None
    if not content:
        raise Error(f"{text} is empty")
    llm = LLM(model, device, quantize, memory_fraction=memory_fraction)
    if not llm.info.moe_layers:
        raise Error(f"{model} has no experts")
    if llm.tokenizer is None:
        raise Error(f"{model} has no tokenizer, so it cannot read {text}")
    tokens = llm.tokenizer.encode(content)
    load = _measure(llm, tokens, min(window, llm.max_context))
    _print_table(load, llm.info.moe_layer_ids)
    if plot:
        _draw(
            load, llm.info.moe_layer_ids, f"{Path(model).name} on {text.name}, {len(tokens):,} tokens", plot
        )
        typer.echo(f"Wrote {plot}", err=True)


def _measure(llm: LLM, tokens: list[int], window: int) -> Load:
    for start in range(0, len(tokens), window):
        llm.flush_cache()  # A token that the prefix cache gave would not be counted.
        (result,) = llm.generate([tokens[start : start + window]], SamplingParams(max_tokens=0))
        if error := result.outputs[0].error:
            raise Error(error)
    return llm.expert_load()


def _over_even_share(load: Load) -> NDArray[np.float64]:
    return np.asarray(load / load.mean(axis=1, keepdims=True))


def _print_table(load: Load, layers: list[int]) -> None:
    print("layer  imbalance  busiest  its tokens  idle experts")
    for layer, row, imbalance in zip(layers, load, _over_even_share(load).max(axis=1), strict=True):
        print(f"{layer:5}  {imbalance:9.2f}  {row.argmax():7}  {row.max():10}  {np.sum(row == 0):12}")


def _require_plottable(path: Path) -> None:
    if find_spec("matplotlib") is None:
        raise Error("--plot needs matplotlib: pip install 'expertly[plot]'")
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise Error(f"--plot is {str(path)!r}, and must be a .png, .svg or .pdf in a folder that exists")


def _draw(load: Load, layers: list[int], title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    shares = _over_even_share(load)
    figure = Figure(figsize=(11, 2.5 + 0.16 * len(load)), dpi=130, layout="constrained")
    figure.suptitle(title, parse_math=False)
    heat, bars = figure.subplots(1, 2, sharey=True, width_ratios=(5, 1))
    image = heat.imshow(shares, aspect="auto", cmap="magma", interpolation="nearest", vmin=0)
    heat.set(xlabel="expert", ylabel="layer")
    heat.set_yticks(range(len(layers)), list(map(str, layers)), size=7)
    heat.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.colorbar(image, ax=heat, label="tokens, over an even share", pad=0.01)
    bars.bar_label(
        bars.barh(range(len(load)), shares.max(axis=1), color="0.6"), fmt="%.2f", size=7, padding=2
    )
    bars.axvline(1, color="black", linewidth=0.8)
    bars.set(xlabel="imbalance\n(max / mean)", xlim=(0, 1.3 * shares.max()))
    figure.savefig(path)
