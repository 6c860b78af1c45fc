"""An engine with random weights and a made-up tokenizer, for the server's benchmarks."""

import json
from itertools import chain, count, islice
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import expertly as ex
from expertly.bench.presets import config_folder
from expertly.bench.serve import WORDS
from expertly.text import load_tokenizer

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def engine(config: dict[str, Any], device: str, **options: Any) -> ex.LLM:
    """Every id spells something, and each word of `bench serve`'s prompts is one token."""
    made_up = (f"w{number}" for number in count())
    words = islice(chain(WORDS.split(), made_up), config["vocab_size"] - 256)
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"Ġ{word}" for word in words)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    with config_folder(config) as folder:
        llm = ex.LLM(folder, device, random_weights=True, progress=False, **options)
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
        llm.tokenizer = load_tokenizer(folder)
    return llm
