"""Options that several commands share."""

from typing import Annotated

from typer import Argument, BadParameter, Option

from expertly.bench.presets import PRESETS

FORMATS = "bf16, fp8, fp8-ue8m0, fp8-channel, fp8-tensor, nvfp4, mxfp4 or int4"


def _kv_format(name: str) -> str:
    """vLLM and SGLang name several layouts of FP8, and the engine has one."""
    if name in ("auto", "bf16", "bfloat16"):
        return "bf16"
    if name in ("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla"):
        return "fp8"
    raise BadParameter(f"the KV cache is bf16 or fp8, not {name}")


Model = Annotated[str, Argument(help="A checkpoint's folder, or a Hugging Face Hub id.", show_default=False)]
ModelOrPreset = Annotated[
    str, Argument(help=f"A checkpoint, or a preset with random weights: {', '.join(PRESETS)}.")
]
RandomWeights = Annotated[bool, Option("--random-weights", help="Read only the config.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Quantize = Annotated[str | None, Option(help=f"Convert the weights as they load: {FORMATS}.")]
QuantizeHead = Annotated[str | None, Option(help="A format for the output head, which is otherwise kept.")]
KvFormat = Annotated[
    str, Option("--kv-cache-dtype", callback=_kv_format, help="fp8 holds nearly twice the tokens of bf16.")
]
MaxContext = Annotated[int | None, Option(help="The most tokens in one sequence.")]
MemoryFraction = Annotated[float, Option(help="The share of free memory that the engine may take.")]
Draft = Annotated[
    str | None,
    Option(
        help="Verify guesses in each step: mtp, lookup, or an EAGLE-3 or DFlash draft's folder or Hub id."
    ),
]
DraftTokens = Annotated[int | None, Option(help="The guesses in a step; by default, as many as pay.")]

MaxTokens = Annotated[int, Option(help="The most tokens to generate for each prompt.")]
Temperature = Annotated[float, Option(help="0 takes the likeliest token.")]
TopP = Annotated[float, Option(help="Sample from the likeliest tokens that hold this much probability.")]
TopK = Annotated[int, Option(help="Sample from this many tokens; 0 for all.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeat.")]
System = Annotated[str | None, Option(help="A system message for the chat template.")]
