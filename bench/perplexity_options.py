"""What an FP8 cache and a quantised output head cost a model in perplexity, on five texts.

python bench/perplexity_options.py [--device cuda]
"""

import argparse
import inspect
import textwrap
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from perplexity import MODEL, PASSAGE, perplexity

import expertly as ex

TOKENS = 1024
TEXTS = {
    "Passage": PASSAGE,
    "Execution model": topics["execmodel"],
    "Format strings": topics["formatstrings"],
    "textwrap.py": inspect.getsource(textwrap),
    "Licence": (Path(__file__).parents[1] / "LICENSE").read_text(),
}
OPTIONS = [("kv_format", "fp8"), *(("quantize_head", name) for name in ("fp8", "nvfp4", "int4"))]


def perplexities(model: str, device: str, **options: Any) -> list[float]:
    llm = ex.LLM(model, device, max_context=TOKENS, memory_fraction=0.5, **options)
    assert llm.tokenizer is not None
    texts = [llm.tokenizer.encode(text)[:TOKENS] for text in TEXTS.values()]
    return [perplexity(torch.from_numpy(llm.logits(tokens)), tokens) for tokens in texts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    exact = perplexities(arguments.model, arguments.device)
    print("| Option |", " | ".join(TEXTS), "|\n|---" + "|---:" * len(TEXTS) + "|")
    print("| none: the perplexity |", " | ".join(f"{each:.4g}" for each in exact), "|", flush=True)
    for option, value in OPTIONS:
        rounded = perplexities(arguments.model, arguments.device, **{option: value})
        rises = (f"{after / before - 1:+.2%}" for before, after in zip(exact, rounded, strict=True))
        print(f'| `{option}="{value}"` |', " | ".join(rises), "|", flush=True)


if __name__ == "__main__":
    main()
