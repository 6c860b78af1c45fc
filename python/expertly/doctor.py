"""Proves a machine with small random models: its card against the CPU, and several ranks against one."""

from __future__ import annotations

import ctypes
import json
import os
import platform
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

import expertly
from expertly import _core
from expertly.errors import Error
from expertly.llm import LLM
from expertly.quantize.shards import Entry, Shards
from expertly.ranks import worker
from expertly.ranks.connect import nccl_version
from expertly.ranks.remote import RemoteOwner
from expertly.ranks.wire import COLLECTIVE, RemoteCall
from expertly.report import human_bytes
from expertly.sampling import SamplingParams

PATIENCE = 120  # seconds for one check: ranks that cannot reach each other tend to hang rather than fail

# Of log-probabilities, whose deviation is about 1. A GPU rounds activations to FP8, and the CPU does not.
_TOLERANCES = {"bf16": 0.05, "fp8": 0.25}
_OUTPUT_TOKENS = 12

_SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "max_position_embeddings": 256,
    "num_hidden_layers": 2,
    "intermediate_size": 512,
    "moe_intermediate_size": 128,
    "num_attention_heads": 8,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
}
_FAMILIES: dict[str, dict[str, Any]] = {
    "GQA": {"model_type": "qwen3_moe", "num_key_value_heads": 2, "head_dim": 128},
    "MLA": {
        "model_type": "deepseek_v3",
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "n_shared_experts": 1,
        "routed_scaling_factor": 1.0,
        "q_lora_rank": 128,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
}


@dataclass(frozen=True)
class Finding:
    name: str
    text: str
    passed: bool | None = None  # None for a plain fact


Check = tuple[str, Callable[[], str]]  # which raises if it fails


def examine(device: str = "auto", ranks: int = 1) -> Iterator[Finding]:
    """Each finding as soon as it is known. It ends at a check that hangs."""
    start, device = time.monotonic(), _core.resolve_device(device)
    python = f"Python {platform.python_version()}, {platform.platform()}"
    yield Finding("expertly", f"{expertly.__version__}, {python}")
    yield Finding("host", _core.hardware("cpu"))
    driver = _Driver() if device != "cpu" else None
    yield from driver.findings(ranks) if driver else [Finding("GPU", _why_no_gpu())]

    with tempfile.TemporaryDirectory() as folder:
        bench = _Bench(Path(folder), device, ranks)
        for name, check in bench.checks(bool(driver and driver.capability(int(device[5:] or 0)) == (9, 0))):
            outcome = _started(check)
            if not wait([outcome], PATIENCE).done:
                yield Finding(name, f"no answer in {PATIENCE} seconds; NCCL_DEBUG=INFO may say why", False)
                return
            error = outcome.exception()
            yield Finding(name, str(error) if error else outcome.result(), error is None)
    yield Finding("time", f"{time.monotonic() - start:.0f} s")


def _started(check: Callable[[], str]) -> Future[str]:
    """On a daemon thread, so that one that hangs does not keep the process."""
    outcome: Future[str] = Future()

    def run() -> None:
        try:
            outcome.set_result(check())
        except Exception as error:
            outcome.set_exception(Error(str(error) if isinstance(error, Error) else repr(error)))

    threading.Thread(target=run, daemon=True).start()
    return outcome


def _why_no_gpu() -> str:
    try:
        return f"not examined: {_core.hardware(_core.resolve_device('cuda'))}"
    except Error as error:
        return f"none: {error}"


class _Driver:
    _MAJOR, _MINOR = 75, 76  # the attributes of a card's compute capability

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")

    def capability(self, gpu: int) -> tuple[int, int]:
        major, minor = (self._ask("cuDeviceGetAttribute", each, gpu) for each in (self._MAJOR, self._MINOR))
        return major, minor

    def findings(self, ranks: int) -> Iterator[Finding]:
        version, gpus = self._ask("cuDriverGetVersion"), self._ask("cuDeviceGetCount")
        yield Finding("driver", f"CUDA {version // 1000}.{version % 1000 // 10}")
        for gpu in range(gpus):
            major, minor = self.capability(gpu)
            peers = sum(self._ask("cuDeviceCanAccessPeer", gpu, peer) for peer in range(gpus) if peer != gpu)
            reach = f", reaches the memory of {peers} of the {gpus - 1} others" if gpus > 1 else ""
            name = ctypes.create_string_buffer(256)
            self._library.cuDeviceGetName(name, len(name), gpu)
            yield Finding(f"GPU {gpu}", f"{name.value.decode()}, sm_{major}{minor}{reach}")
        if ranks > 1:
            settings = [f"{name}={value}" for name, value in os.environ.items() if name.startswith("NCCL_")]
            yield Finding("NCCL", " ".join([nccl_version() or "not found", *sorted(settings)]))

    def _ask(self, function: str, *args: int) -> int:
        answer = ctypes.c_int()
        getattr(self._library, function)(ctypes.byref(answer), *args)
        return answer.value


class _Bench:
    """The checks of one layout share its engine, since starting ranks is what takes time."""

    def __init__(self, folder: Path, device: str, ranks: int) -> None:
        self._folder, self._device, self._ranks = folder, device, ranks
        self._llm: LLM | None = None

    def checks(self, has_mega: bool) -> Iterator[Check]:
        if self._device != "cpu":
            for family in _FAMILIES:
                for quantize in _TOLERANCES:
                    yield f"{family} in {quantize}, against the CPU", partial(self._card, family, quantize)
        layouts: dict[str, dict[str, Any]] = {"1 rank": {"device": self._device}}
        if self._ranks > 1:
            spread = {"device": self._device.partition(":")[0], "ranks": self._ranks}
            layouts[f"{self._ranks} ranks"] = spread
            layouts[f"{self._ranks} groups"] = spread | {"attention_ranks": 1}
            if has_mega:
                layouts[f"{self._ranks} groups, mega"] = spread | {"attention_ranks": 1, "backend": "mega"}
        for name, options in layouts.items():
            yield f"{name}: generation", partial(self._start, options)
            for label, check in (("refit", self._refit), ("sleep and wake", self._sleep)):
                if self._llm and not self._llm.failure:
                    yield f"{name}: {label}", check
            if self._llm and not self._llm.failure and name.endswith("ranks"):
                for size, repeats in ((16 << 10, 100), (4 << 20, 5)):
                    yield f"{name}: {human_bytes(size)} to each", partial(self._time, size, repeats)
            self._llm = None

    def _card(self, family: str, quantize: str) -> str:
        on_gpu, on_cpu = (
            self._load(family, device=each, quantize=quantize) for each in (self._device, "cpu")
        )
        return self._compare(on_gpu, on_cpu, _TOLERANCES[quantize])

    def _start(self, options: dict[str, Any]) -> str:
        self._llm = self._load("MLA", **options)
        return self._compare(self._llm, self._load("MLA", device=self._device), _TOLERANCES["bf16"])

    def _refit(self) -> str:
        assert self._llm
        with self._llm.refit() as refit:
            refit.load(_weights(self._checkpoint("MLA", 1), 1))
        return self._compare(self._llm, self._load("MLA", 1, device=self._device), _TOLERANCES["bf16"])

    def _sleep(self) -> str:
        assert self._llm
        before = self._generate(self._llm)
        for weights in (False, "host"):
            self._llm.sleep(weights)
            self._llm.wake()
            if self._generate(self._llm) != before:
                raise Error(f"the results changed across sleep(weights={weights!r})")
        return "the same bits"

    def _time(self, size: int, repeats: int) -> str:
        assert self._llm
        owner = cast(RemoteOwner, self._llm._native)
        times = owner.team.call_each(RemoteCall(worker.time_collective, (COLLECTIVE, size, repeats)))
        sent = size * (self._ranks - 1)
        return "; ".join(
            f"{name} {seconds * 1e6:,.0f} us, {sent / seconds / 1e9:.3g} GB/s a rank"
            for name, seconds in zip(("all-gather", "all-to-all"), np.max(times, 0), strict=True)
        )

    def _generate(self, llm: LLM) -> list[expertly.Result]:
        """Prompts of many lengths, and then one alone, which leaves every other attention group idle."""
        dice = np.random.default_rng(0)
        lengths = [150, *dice.integers(1, 40, 2 * len(llm.ranks) + 1)]
        prompts = [dice.integers(_SIZES["vocab_size"], size=length).tolist() for length in lengths]
        params = SamplingParams(_OUTPUT_TOKENS, temperature=1.0, seed=0, logprobs=0, ignore_eos=True)
        llm.flush_cache()
        return llm.generate(prompts[:-1], params) + llm.generate(prompts[-1:], params)

    def _compare(self, llm: LLM, judge: LLM, tolerance: float) -> str:
        """Each request's median, since rounding may change the experts of a few tokens."""
        errors = []
        for result in self._generate(llm):
            output = result.outputs[0]
            if output.error:
                raise Error(output.error)
            logits = judge.logits(result.prompt_token_ids + output.token_ids[:-1])[-_OUTPUT_TOKENS:]
            expected = logits[range(_OUTPUT_TOKENS), output.token_ids] - np.logaddexp.reduce(logits, -1)
            errors.append(np.median(np.abs(expected - np.array(output.logprobs))))
        text = f"log-probabilities differ by {np.max(errors):.3f}"
        if not np.max(errors) <= tolerance:
            raise Error(f"{text}, and may by {tolerance}")
        return text

    def _load(self, family: str, seed: int = 0, **options: Any) -> LLM:
        limits: dict[str, Any] = {"max_sequences": 32, "step_tokens": 128, "progress": False}
        return LLM(self._checkpoint(family, seed), **limits, **options)

    def _checkpoint(self, family: str, seed: int) -> Path:
        folder = self._folder / f"{family}-{seed}"
        if not folder.exists():
            folder.mkdir()
            experts = {"num_experts" if family == "GQA" else "n_routed_experts": max(16, self._ranks)}
            (folder / "config.json").write_text(json.dumps(_SIZES | _FAMILIES[family] | experts))
            weights = _weights(folder, seed)
            shards = Shards(folder, [[Entry(name, "float32", each.shape) for name, each in weights.items()]])
            for name, values in weights.items():
                shards.write(name, 0, values)
        return folder


def _weights(folder: Path, seed: int) -> dict[str, NDArray[np.float32]]:
    """Matrices keep the size of their input, and gains are near 1."""
    dice = np.random.default_rng(seed)
    weights: dict[str, NDArray[np.float32]] = {}
    for name, shape in _core.needed_tensors(folder):
        noise = dice.standard_normal(shape, np.float32)
        values = noise * shape[-1] ** -0.5 if len(shape) > 1 else noise / 16 + ("norm" in name)
        weights[name] = values.astype(np.float32, copy=False)
    return weights
