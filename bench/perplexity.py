"""A model's perplexity in each weight format, beside transformers' from the same decoded weights.

python bench/perplexity.py [--device cuda] [--formats fp8 nvfp4]
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import expertly as ex
from expertly.quantize import quantize_checkpoint

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
FORMATS = ["bf16", "fp8", "fp8-ue8m0", "fp8-channel", "fp8-tensor", "nvfp4", "mxfp4", "int4"]
QUESTION = "Why is the sky blue? Answer in one sentence."
PASSAGE = """\
A river does not keep to one course for long. Where the land is flat, the current runs faster on the outside \
of each bend and slower on the inside, so it cuts into one bank and drops sand on the other. Year after year \
the bends grow wider, until a flood breaks through the narrow neck between two of them and the old loop is \
left behind as a lake. Farmers have always known this, because the best soil lies where the water has been, \
and because a field that belonged to one village in the spring may lie on the far side of the river by the \
autumn.

Engineers in the nineteenth century tried to put an end to such wandering. They dug straight channels, lined \
them with stone, and raised walls of earth along both sides. Boats could then reach the towns upstream in \
half the time, and marshes that had bred disease were drained and planted with wheat. But the water now \
moved more quickly, and it had nowhere to spread when the snow melted. Floods that had once been shallow and \
slow arrived downstream all at once, and each town answered by building its walls a little higher than those \
of its neighbours.

Today many countries are giving some of that land back. They move the walls away from the banks, reopen the \
old bends, and pay farmers to let their lowest meadows flood in wet years. The work is expensive, but it \
costs less than rebuilding a city, and the fish and the birds return within a few seasons."""


def perplexity(logits: torch.Tensor, tokens: list[int]) -> float:
    return float(torch.nn.functional.cross_entropy(logits[:-1].float().cpu(), torch.tensor(tokens[1:])).exp())


def judge(folder: Path, tokens: list[int], device: str) -> float:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    with torch.no_grad():
        return perplexity(model.to(device)(torch.tensor([tokens], device=device)).logits[0], tokens)


def measure(model: str, format: str, device: str, scratch: Path) -> str:
    export = decoded = scratch / "export"
    reports = quantize_checkpoint(model, export, format)
    llm = ex.LLM(export, device=device, max_context=512, memory_fraction=0.5)
    assert llm.tokenizer is not None
    tokens = llm.tokenizer.encode(PASSAGE)
    ours = perplexity(torch.from_numpy(llm.logits(tokens)), tokens)
    reply = llm.chat([{"role": "user", "content": QUESTION}], ex.SamplingParams(max_tokens=40))
    gigabytes = llm.info.weight_bytes / 1e9
    del llm

    if format != "bf16":
        quantize_checkpoint(export, decoded := scratch / "decoded", "bf16")
    theirs = judge(decoded, tokens, device)
    worst = max(report.relative_error for report in reports)
    return (
        f"| `{format}` | {gigabytes:.2f} | {worst:.1%} | {len(tokens)} | {ours:.3f} | {theirs:.3f} "
        f"| {ours / theirs - 1:+.2%} | {reply[0].outputs[0].text!r} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    arguments = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    print("| Format | Weights, GB | Worst layer | Tokens | Expertly | transformers | Difference | Sample |")
    print("|---" * 8 + "|")
    for format in arguments.formats:
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(arguments.model, format, arguments.device, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
