"""Which format each matrix of an export takes, and in which tensors it lands."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expertly import _core
from expertly.dtypes import DTYPES
from expertly.errors import Error
from expertly.quantize.schemes import BLOCK, BLOCK_FORMATS, matrix_entries
from expertly.quantize.shards import Entry

_EXPERT = re.compile(r"(?P<block>.*)\.experts\.(?P<expert>\d+)\.\w+")
_ROOTS = ("language_model.model.", "model.language_model.", "backbone.")  # where others have "model."
_SHARED_EXPERT = re.compile(r"(?P<layer>.*)\.block_sparse_moe\.shared_experts")
_NUMBERED_PARTS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_FIRST_OF_PRODUCT = {
    "up_proj": "gate_proj",
    "w3": "w1",
    **dict.fromkeys(["k_proj", "v_proj"], "q_proj"),
    "kv_a_proj_with_mqa": "q_a_proj",
    "wkv": "wq_a",
    "in_proj_z": "in_proj_qkv",
}


@dataclass(frozen=True)
class _Spelling:
    """How a family publishes its experts, where that is not as one module for each matrix."""

    stacks: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    stacked_formats: tuple[str, ...] = ()  # others read only these stacked
    numbered: str | None = None  # the module whose unstacked matrices are w1, w2 and w3
    shared_mlp: bool = False  # the shared expert lies beside the MoE block, and is stacked like the others
    gpt_oss: bool = False  # these two are Output's
    bare: bool = False


_GRANITE = _Spelling(
    ("input_linear", "output_linear"), ("bf16", "fp8-channel", *BLOCK_FORMATS), "experts", True
)
_SPELLINGS = {
    "deepseek_v4": _Spelling(numbered="shared_experts"),
    "gemma4_text": _Spelling(stacked_formats=("bf16",), bare=True),
    "gpt_oss": _Spelling(stacked_formats=("bf16", "mxfp4"), gpt_oss=True),
    "granitemoe": _GRANITE,
    "granitemoehybrid": _GRANITE,
}


@dataclass
class Output:
    """A module of the export: one matrix, or a stack of every expert's parts."""

    name: str
    format: str
    experts: list[list[_core.StoredMatrix]]
    stacked: bool = False
    gpt_oss: bool = False  # gate and up rows alternate, BF16 is transposed, and suffixes have no dot
    bare: bool = False  # its one tensor has no ".weight"

    def entries(self) -> dict[str, Entry]:
        parts = self.experts[0]
        rows, cols = len(parts) * parts[0].rows, parts[0].cols
        entries = matrix_entries(self.format, rows, cols)
        if self.gpt_oss and self.format == "bf16":
            entries = {"codes": Entry("", "bfloat16", (cols, rows))}
        elif self.gpt_oss:
            entries["codes"] = Entry("_blocks", "uint8", (rows, cols // 32, 16))
            entries["scales"] = replace(entries["scales"], name="_scales")
        elif self.bare:
            entries["codes"] = replace(entries["codes"], name="")
        if parts[0].bias:
            entries["bias"] = Entry("_bias" if self.gpt_oss else ".bias", parts[0].bias, (rows,))
        stack = (len(self.experts),) if self.stacked else ()
        return {role: Entry(self.name + e.name, e.dtype, stack + e.shape) for role, e in entries.items()}

    def contents(self, role: str, parts: list[_core.ConvertedMatrix]) -> NDArray[Any]:
        """One expert's share of a tensor."""
        first = self.experts[0][0]
        if role == "shape":
            return np.array([first.rows, first.cols], np.int64)
        if role == "inverse_global_scale":
            return np.reciprocal(np.array([parts[0].global_scale], np.float32))
        pieces: list[NDArray[np.uint8]] = [getattr(part, role) for part in parts]
        if not self.gpt_oss:
            return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        rows = np.hstack([piece.reshape(first.rows, -1) for piece in pieces])
        if self.format == "bf16" and role == "codes":
            return np.ascontiguousarray(rows.view(np.uint16).reshape(-1, first.cols).T)
        return rows


class Plan:
    def __init__(
        self, exporter: _core.Exporter, config: dict[str, Any], format: str, converts_head: bool
    ) -> None:
        text_config = config.get("text_config") or config
        self.family: str = text_config["model_type"]
        self.has_head = any(matrix.module == "lm_head" for matrix in exporter.matrices)
        self._format, self._converts_head = format, converts_head
        self._spelling = _SPELLINGS.get(self.family, _Spelling())
        self._only_experts = self._spelling.gpt_oss and format == "mxfp4"
        if converts_head and (self._only_experts or not self.has_head):
            cause = (
                "gpt-oss's MXFP4 layout holds only experts"
                if self.has_head
                else "it is tied to the embedding"
            )
            raise Error(
                f"the output head cannot be exported in {format}, as {cause}: convert it as the model loads"
            )
        stored = exporter.stored
        self._root = next((root for root in _ROOTS if any(t.name.startswith(root) for t in stored)), "model.")
        if any(tensor.name.startswith("layers.") for tensor in stored):  # as DeepSeek-V4's are
            self._root = ""
        self._short_head = any(tensor.name.startswith("head.") for tensor in stored)

        formats = {matrix.slot: self._format_of(matrix) for matrix in exporter.matrices}
        converted = [(matrix, to) for matrix in exporter.matrices if (to := formats[matrix.slot])]
        self.outputs = self._arrange(converted)
        layers = text_config.get("num_hidden_layers") or len(text_config["layers_block_type"])
        self.mtp_heads = int(any(tensor.slot >= 0 and _predicts(tensor, layers) for tensor in stored))
        # DeepSeek's head repeats the embedding and the output head, and other engines look for them.
        self.copies = [
            tensor
            for tensor in stored
            if not formats.get(tensor.slot)
            and (tensor.slot >= 0 or not _predicts(tensor, layers + self.mtp_heads))
        ]
        for tensor in self.copies:
            if tensor.dtype not in DTYPES or (tensor.slot < 0 and tensor.dtype.startswith("float8")):
                raise Error(f"tensor {tensor.name} is {tensor.dtype} and lies outside the decoder")

    def ignored(self) -> list[str]:
        """The modules whose matrices are not quantised."""
        names = {output.name for output in self.outputs if output.format == "bf16"}
        names |= {t.name.removesuffix(".weight") for t in self.copies if len(t.shape) >= 2}
        head = self._spelt("lm_head")  # a tied head has no tensor
        if all(output.name != head for output in self.outputs):
            names.add(head)
        return sorted(names)

    def products(self) -> list[list[Output]]:
        """The outputs, with those that other engines multiply at once together."""
        products = defaultdict(list)
        for output in self.outputs:
            parent, _, last = output.name.rpartition(".")
            products[parent, _FIRST_OF_PRODUCT.get(last, last), output.format].append(output)
        return list(products.values())

    def _spelt(self, module: str) -> str:
        """With the source's prefix, which the copied tensors keep."""
        if module.startswith("model."):
            return self._root + module.removeprefix("model.")
        if module == "lm_head" and self._short_head:
            return "head"
        return f"language_model.{module}" if self._root.startswith("language_model.") else module

    def _format_of(self, matrix: _core.StoredMatrix) -> str | None:
        """None for floats that are copied as they are."""
        if self._converts_head and matrix.module == "lm_head":
            return self._format
        if matrix.quantizable and (not self._only_experts or _EXPERT.fullmatch(matrix.module)):
            return self._format
        if matrix.format == "bf16":
            return None
        return self._format if self._format.startswith("fp8") else "bf16"

    def _arrange(self, converted: list[tuple[_core.StoredMatrix, str]]) -> list[Output]:
        stacks_experts = self._stacks_experts([m for m, _ in converted if "experts." in m.module])
        spelling = self._spelling
        outputs: dict[str, Output] = {}
        for matrix, format in converted:
            name = self._spelt(matrix.module)
            block, _, part = name.rpartition(".")
            stack = spelling.stacks[part == "down_proj"]
            if spelling.shared_mlp and (shared := _SHARED_EXPERT.fullmatch(block)):
                name = f"{shared['layer']}.shared_mlp.{stack if stacks_experts else part}"
                outputs.setdefault(name, Output(name, format, [[]])).experts[0].append(matrix)
                continue
            found = _EXPERT.fullmatch(name)
            if not found or not stacks_experts:
                if spelling.numbered in block.split("."):
                    name = f"{block}.{_NUMBERED_PARTS[part]}"
                outputs[name] = Output(name, format, [[matrix]])
                continue
            name = f"{found['block']}.{stack}"
            output = Output(name, format, [], True, spelling.gpt_oss, spelling.bare)
            experts = outputs.setdefault(name, output).experts
            if int(found["expert"]) == len(experts):
                experts.append([])
            experts[-1].append(matrix)
        return list(outputs.values())

    def _stacks_experts(self, experts: list[_core.StoredMatrix]) -> bool:
        ragged = self._format in BLOCK_FORMATS and any(matrix.rows % BLOCK for matrix in experts)
        return self._format in self._spelling.stacked_formats and not ragged


def _predicts(tensor: _core.StoredTensor, layers: int) -> bool:
    """Whether it belongs to a multi-token-prediction head. The engine has slots only for the first."""
    found = re.match(r"(?:model\.|language_model\.)*(?:mtp|layers\.(\d+))\.", tensor.name)
    return found is not None and (found[1] is None or int(found[1]) >= layers)
