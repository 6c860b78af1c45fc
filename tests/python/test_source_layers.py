"""The C++ folders are layers, and includes run one way through them."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = sorted(path for path in (ROOT / "src").rglob("*") if path.suffix in (".h", ".cpp", ".cuh", ".cu"))

# A layer may include only itself, those before it, and the public headers.
LAYERS = [
    "backends/ptx",
    "core",
    "formats",
    "ops",
    "ranks",
    "backends/cpu",
    "backends/cuda",
    "backends/hopper",
    "backends/mega",
    "backends/gpu",
    "backends",
    "checkpoint",
    "config",
    "weights",
    "moe",
    "model",
    "engine",
]


def layer_of(path):
    layers = [layer for layer in LAYERS if Path(path).is_relative_to(layer)]
    assert layers, f"{path} is in no layer: add its folder to LAYERS"
    return max(layers, key=len)


def includes_of(file):
    return re.findall(r'^\s*#\s*include "(.+?)"', file.read_text(), re.MULTILINE)


def may_include(layer, other):
    if layer == "backends/ptx":
        return other == layer
    if other.startswith("backends") and LAYERS.index(layer) > LAYERS.index("backends"):
        return False  # the upper layers know a backend only through ops/backend.h
    return LAYERS.index(other) <= LAYERS.index(layer)


def test_includes_run_one_way():
    wrong = [
        f"{file.relative_to(ROOT)} includes {header}"
        for file in SOURCES
        for header in includes_of(file)
        if not header.startswith("expertly/")
        and not may_include(layer_of(file.relative_to(ROOT / "src")), layer_of(header))
    ]
    assert SOURCES and not wrong


@pytest.mark.parametrize(
    "header", sorted((ROOT / "include/expertly").glob("*.h")), ids=lambda path: path.name
)
def test_a_public_header_includes_no_private_one(header):
    assert all(name.startswith("expertly/") for name in includes_of(header))


def test_inline_ptx_is_in_one_folder():
    device_code = [file for file in SOURCES if re.search("__device__|__global__|EX_HD", file.read_text())]
    with_asm = [file for file in device_code if re.search(r"\basm\s*(volatile\s*)?\(", file.read_text())]
    assert {file.parent for file in with_asm} == {ROOT / "src/backends/ptx"}
