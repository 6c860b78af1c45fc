"""Weights for the refit tests, and what those tests compare."""

import functools
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tiny_models import save, tiny_config, tiny_model

import expertly as ex

FAMILY = "deepseek_v3"  # has MLA, a correction bias, a shared expert and a dense layer
PROMPT = list(range(3, 67))
EXPERTS, HIDDEN, WIDTH = 4, 256, 128  # of the single layer


@functools.cache
def _checkpoint(seed):
    with tempfile.TemporaryDirectory() as folder:
        save(tiny_model(FAMILY, seed), folder)
        return {name: value.clone() for name, value in load_file(f"{folder}/model.safetensors").items()}


def checkpoint(seed):
    """By the names of the published files. The tensors are shared between tests."""
    return dict(_checkpoint(seed))


def write_checkpoint(tensors, folder, **config):
    tiny_config(FAMILY, **config).save_pretrained(folder)
    save_file(tensors, Path(folder) / "model.safetensors")
    return folder


def engine(folder, device, quantize=None):
    return ex.LLM(folder, device=device, quantize=quantize, max_context=128, progress=False)


def fresh_engine(tensors, device, quantize=None, **config):
    with tempfile.TemporaryDirectory() as folder:
        return engine(write_checkpoint(tensors, folder, **config), device, quantize)


def behaviour(llm):
    """Compare with ==. Decoding replays a graph on a GPU, which the first call captures."""
    params = ex.SamplingParams(max_tokens=3, temperature=1.0, seed=1, logprobs=0)
    outputs = [result.outputs[0] for result in llm.generate([PROMPT, PROMPT[:3]], params)]
    return {
        "generated": [(output.token_ids, output.logprobs) for output in outputs],
        "logits": hash(llm.logits(PROMPT[:8]).tobytes()),
        "checksums": llm.checksums(),
    }


@functools.cache
def fresh_behaviour(seed, device, quantize=None):
    return behaviour(fresh_engine(checkpoint(seed), device, quantize))


def refit(owner, *buckets, partial=False):
    with owner.refit(partial=partial) as opened:
        for bucket in buckets:
            opened.load(bucket)


def without(tensors, *endings):
    return {name: value for name, value in tensors.items() if not name.endswith(endings)}


def layer_weights(seed):
    """Values that BF16 and float16 both hold exactly."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {"gate.weight": (EXPERTS, HIDDEN), "gate.e_score_correction_bias": (EXPERTS,)}
    for expert in range(EXPERTS):
        shapes[f"experts.{expert}.gate_proj.weight"] = (WIDTH, HIDDEN)
        shapes[f"experts.{expert}.up_proj.weight"] = (WIDTH, HIDDEN)
        shapes[f"experts.{expert}.down_proj.weight"] = (HIDDEN, WIDTH)
    return {
        name: torch.randint(-99, 100, shape, generator=generator) / 1024 for name, shape in shapes.items()
    }


def layer(tensors, device, weight_format="bf16"):
    routing = ex.Routing(top_k=2, scoring="sigmoid")
    moe = ex.create_moe(EXPERTS, HIDDEN, WIDTH, routing, weight_format=weight_format, device=device)
    moe.load_weights(tensors)
    return moe


def random_codes(name, shape, weight_format, generator):
    """A weight that is quantised already, with its scales. Those of block FP8 are not powers of two."""
    rows, cols = shape

    def scales(*size):
        return 0.01 + 0.02 * torch.rand(size, generator=generator)

    def integers(low, high, *size):
        return torch.randint(low, high, size, generator=generator, dtype=torch.uint8)

    if weight_format.startswith("fp8"):
        codes = (4 * torch.randn(shape, generator=generator)).to(torch.float8_e4m3fn)
        if weight_format in ("fp8", "fp8-ue8m0"):
            return {name: codes, f"{name}_scale_inv": scales(-(-rows // 128), -(-cols // 128))}
        return {
            name: codes,
            f"{name}_scale": scales(rows, 1) if weight_format == "fp8-channel" else scales(1),
        }
    codes = integers(0, 256, rows, cols // 2)
    if weight_format == "int4":
        return {
            f"{name}_packed": codes.view(torch.int32),
            f"{name}_scale": scales(rows, cols // 32).bfloat16(),
        }
    if weight_format == "mxfp4":
        return {name: codes, f"{name}_scale": integers(120, 124, rows, cols // 32)}
    group_scales = (50 * scales(rows, cols // 16)).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale": group_scales, f"{name}_scale_2": scales(1)}


def by_module(tensors, weight_format, seed, chosen=lambda name: "experts." in name):
    """For each weight, the tensors that must travel together. The chosen ones become random codes."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: random_codes(name, value.shape, weight_format, generator)
        if weight_format != "bf16" and chosen(name)
        else {name: value}
        for name, value in tensors.items()
    }


def flat(modules):
    return {name: value for pieces in modules.values() for name, value in pieces.items()}
