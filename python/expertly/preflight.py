"""What a config alone shows to be hopeless, found before the weights are downloaded.

The engine checks all of this again, and exactly, when it has the tensors.
"""

from pathlib import Path

from expertly import _core
from expertly.errors import Error
from expertly.ranks import worker
from expertly.ranks.cluster import Seating
from expertly.ranks.remote import kind_of_device
from expertly.ranks.team import RankGroup
from expertly.ranks.wire import COLLECTIVE, RemoteCall
from expertly.report import human_bytes


def check_family(config: Path) -> None:
    _core.inspect(config, None)


def check_llm(config: Path, options: _core.LlmOptions, spread: Seating) -> None:
    """`spread` is the ranks to start, or 0 for a model in this process."""
    info = _core.inspect(config, options.quantize, options.quantize_head)
    _core.check_options(config, options)
    fraction = options.memory_fraction
    device, free = _free_memory(options, spread)
    if device != "cpu" and info.why_not_on_gpu:
        raise Error(f'{info.why_not_on_gpu}; device="cpu" can run it')
    if info.weight_bytes > fraction * free:
        raise Error(
            f"not enough memory on {device}: the weights alone need {human_bytes(info.weight_bytes)}, and "
            f"memory_fraction {fraction} of the free {human_bytes(free)} is {human_bytes(fraction * free)}"
        )


def check_moe(config: Path, layer: int, options: _core.MoeOptions, spread: Seating) -> None:
    layers = _core.layers_with_experts(config)
    if not 0 <= layer < len(layers):
        raise Error(f"there is no layer {layer}: the model has {len(layers)}")
    if not layers[layer]:
        raise Error(f"layer {layer} is dense: it has no MoE block")
    _free_memory(options, spread)


def _free_memory(options: _core.LlmOptions | _core.MoeOptions, spread: Seating) -> tuple[str, int]:
    """Of all the ranks. Only starting them shows that their GPUs and NCCL or Gloo are there."""
    if not spread:
        device = _core.choose_device(options.device, options.backend)
        return device, _core.free_memory(device) * (options.collective.size if options.collective else 1)
    device = kind_of_device(spread, options)
    team = RankGroup(spread, device)
    try:
        free = team.call_each(RemoteCall(worker.free_memory, [COLLECTIVE]))
    finally:
        team.stop("they were only tried")
    return (device, free[0]) if device == "cpu" else (f"{len(free)} GPUs", sum(free))
