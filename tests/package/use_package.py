"""Checks the installed package, writes a model to ./model, and prints the tokens that follow 1 2 3."""

import argparse
import importlib.util
import json
import re
import subprocess
from pathlib import Path

import numpy as np

import expertly as ex

# What the manylinux standard promises, of the libraries that these modules might name.
BARE_LINUX = r"ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so.*"
CONFIG = {
    "model_type": "mixtral",
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    **dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size", "max_position_embeddings"], 128),
}


def write_model(folder):
    layer = "model.layers.0."
    shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (128, 128))
    shapes |= {f"{layer}self_attn.{part}_proj": (128, 128) for part in "qkvo"}
    shapes |= {f"{layer}mlp.experts.{expert}.w{part}": (128, 128) for expert in range(4) for part in "123"}
    shapes |= {f"{layer}mlp.gate": (4, 128), "model.norm": (128,)}
    shapes |= {f"{layer}{place}_layernorm": (128,) for place in ("input", "post_attention")}
    header, data, random = {}, b"", np.random.default_rng(0)
    for name, shape in shapes.items():
        start = len(data)
        data += random.normal(0, 0.2, shape).astype(np.float32).tobytes()
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "config.json").write_text(json.dumps(CONFIG))


def check_stands_alone(wheel, modules):
    assert wheel.stat().st_size < 100e6
    for module in modules:
        for name, path in re.findall(r"(\S+) => (\S+)", subprocess.check_output(["ldd", module], text=True)):
            assert re.fullmatch(BARE_LINUX, name) or "expertly.libs" in path, f"{module.name} needs {name}"


def main(wheel):
    package = Path(ex.__file__).resolve().parent
    assert package.is_relative_to(Path.cwd()), package
    modules = list(package.glob("*.so"))
    assert modules
    for data in ("py.typed", "server/page.html", "text/kimi_k3.jinja"):
        assert (package / data).exists(), data
    for name in (module.name.partition(".")[0] for module in modules):
        importlib.import_module(f"expertly.{name}")
        assert (package / f"{name}.pyi").exists(), name
    if wheel:
        check_stands_alone(wheel, modules)

    write_model(Path("model"))
    (result,) = ex.LLM("model").generate([[1, 2, 3]], ex.SamplingParams(max_tokens=16))
    tokens = result.outputs[0].token_ids
    assert len(tokens) == 16 and len(set(tokens)) > 1, tokens
    assert importlib.util.find_spec("torch") is None
    print(*tokens, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheel", type=Path, help="the wheel that it came from")
    main(parser.parse_args().wheel)
