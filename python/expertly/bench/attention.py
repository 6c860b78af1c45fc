"""Attention alone, on shuffled pages, against the fastest backend of scaled_dot_product_attention."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from expertly import Error, _core
from expertly.arrays import view
from expertly.bench.cards import READ_BYTES_PER_S, card
from expertly.bench.workload import calls_us, relative_error


class Heads(NamedTuple):
    queries: int
    kv: int
    key_width: int
    value_width: int
    latent: bool = False  # MLA: a value is the start of its key


class Work(NamedTuple):
    sequences: int
    length: int
    decodes: bool  # the last token of each, rather than all
    fp8: bool = False  # the cache


class Row(NamedTuple):
    us: float
    rate: str
    peer: str
    peer_us: float
    error: float


SHAPES = {
    "qwen3-30b-a3b": Heads(32, 4, 128, 128),
    "gpt-oss-20b": Heads(64, 8, 64, 64),
    "deepseek-v2-lite": Heads(16, 1, 576, 512, latent=True),
}
ERROR_LIMIT = 0.01
_EXPANDED_WIDTH = 128  # of MLA's values, and of its keys without their rotary part
_GPU_PEERS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
_CPU_PEERS = (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH)


class _Problem:
    """Random operands, as we take them and as PyTorch does. The axes are sequence, token, head and column."""

    def __init__(self, heads: Heads, work: Work, device: str) -> None:
        self.work, self.device = work, device
        self._generator = torch.Generator(device).manual_seed(0)
        pages = -(-work.length // _core.PAGE_TOKENS)
        width = heads.key_width + (0 if heads.latent else heads.value_width)
        expands = heads.latent and not work.decodes
        shape = (work.sequences * pages, heads.kv, _core.PAGE_TOKENS, width)
        if work.fp8 and not expands:  # the expanded form reads a BF16 copy
            self._cache, decoded = self._random_fp8(shape, heads.value_width)
        else:
            self._cache = decoded = self._random(*shape)
        order = torch.randperm(len(self._cache), generator=self._generator, device=device)
        entries = decoded[order].transpose(1, 2).reshape(work.sequences, -1, heads.kv, width)
        self.keys = entries[..., : heads.key_width]
        self.values = entries[..., : heads.value_width] if heads.latent else entries[..., heads.key_width :]
        tokens = 1 if work.decodes else work.length
        self.queries = self._random(work.sequences, tokens, heads.queries, heads.key_width)
        self.y = self._random(work.sequences, tokens, heads.queries, heads.value_width)
        self.scale = (heads.key_width - (heads.value_width - _EXPANDED_WIDTH) * expands) ** -0.5
        operands = view("queries", self.queries), view("cache", self._cache), view("y", self.y)
        self._call = _core.AttentionCall(*operands, order.tolist(), work.length, self.scale)
        if expands:
            self._expand(heads)

    def run(self) -> None:
        self._call.run(torch.cuda.current_stream().cuda_stream if self.y.is_cuda else 0)

    def peer(self) -> Callable[[], torch.Tensor]:
        keys, values = (
            x[:, : self.work.length].transpose(1, 2).contiguous() for x in (self.keys, self.values)
        )
        decodes = self.work.decodes
        # In decoding, a KV head's queries pass for its tokens, so that its keys are read once.
        queries = (
            self.queries[:, 0].unflatten(1, (keys.shape[1], -1)) if decodes else self.queries.transpose(1, 2)
        )
        grouped = queries.shape[1] != keys.shape[1]

        def attend() -> torch.Tensor:
            y = scaled_dot_product_attention(
                queries, keys, values, is_causal=not decodes, scale=self.scale, enable_gqa=grouped
            )
            return y if decodes else y.transpose(1, 2)

        return attend

    def rate(self, us: float) -> str:
        sequences, length, decodes, _ = self.work
        if not decodes:
            flops = sequences * length**2 * self.y.shape[2] * (self.queries.shape[3] + self.y.shape[3])
            return f"{flops / us / 1e6:.3g} TFLOP/s"
        per_s = sequences * length * self._cache[0, :, 0].nbytes / us * 1e6
        ceiling = READ_BYTES_PER_S.get(card(self.device))
        return f"{per_s / 1e12:.3g} TB/s" + (f", {per_s / ceiling:.0%}" if ceiling else "")

    def _expand(self, heads: Heads) -> None:
        self._absorbed = self.queries  # the call still has a view of them
        self._entries = self._random(*self.keys.shape[:2], heads.queries, 2 * _EXPANDED_WIDTH)
        own_keys, self.values = self._entries.chunk(2, dim=-1)
        rotary_keys = self.keys[..., heads.value_width :].expand(-1, -1, heads.queries, -1)
        self.keys = torch.cat([own_keys, rotary_keys], dim=-1)
        self.queries = self.queries[..., heads.value_width - _EXPANDED_WIDTH :].contiguous()
        self.y = self._random(*self.y.shape[:3], _EXPANDED_WIDTH)
        self._call.expand(view("queries", self.queries), view("entries", self._entries), view("y", self.y))

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=torch.bfloat16)

    def _random_fp8(self, shape: tuple[int, ...], split: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Pages of E2M5 codes and their scales, and the values that they stand for."""
        codes = torch.randint(256, shape, generator=self._generator, device=self.device, dtype=torch.uint8)
        scales = self._random(*shape[:3], 2).abs() / 8 + 1 / 8
        exponents, fractions = codes >> 5 & 3, (codes & 31).bfloat16() / 32
        values = torch.where(exponents == 0, fractions, (1 + fractions) * (1 << exponents) / 2)
        values = torch.where(codes < 128, values, -values)
        values[..., :split] *= scales[..., :1]
        values[..., split:] *= scales[..., 1:]
        pages = torch.cat([codes.flatten(2), scales.view(torch.uint8).flatten(2)], dim=2)
        return pages.unflatten(2, (_core.PAGE_TOKENS, -1)), values


def measure(heads: Heads, work: Work, device: str) -> Row:
    problem = _Problem(heads, work, device)
    us = calls_us([problem.run] * 4, device)
    attend = problem.peer()
    peers = []
    for backend in _CPU_PEERS if device == "cpu" else _GPU_PEERS:
        # A backend that cannot take the shape warns, and then raises.
        with sdpa_kernel(backend), warnings.catch_warnings(), suppress(RuntimeError):
            warnings.simplefilter("ignore")
            error = relative_error(problem.y.flatten(), attend().flatten())
            peers.append((calls_us([attend] * 4, device), backend.name.split("_")[0].lower(), error))
    if not peers:
        raise Error(f"none of PyTorch's backends can run {work} with {heads}")
    peer_us, peer, error = min(peers)
    return Row(us, problem.rate(us), peer, peer_us, error)


def table(names: Sequence[str], works: Sequence[Work], device: str) -> Iterator[str]:
    """Its lines, as they are measured. Raises after one whose output is wrong."""
    if unknown := [name for name in names if name not in SHAPES]:
        raise Error(f"unknown shape {unknown[0]!r}: use {', '.join(SHAPES)}")
    line = "{:<16} {:<6} {:>9} {:>6} {:>11} {:>9} {:>9} {:>8} {:>6}  {}".format
    yield line(
        "shape",
        "step",
        "sequences",
        "length",
        "expertly_us",
        "torch_us",
        "backend",
        "vs_torch",
        "error",
        "rate",
    )
    for name in names:
        for work in works:
            try:
                row = measure(SHAPES[name], work, device)
            except torch.OutOfMemoryError:
                raise Error(
                    f"{work.sequences} sequences of {work.length} tokens do not fit in memory"
                ) from None
            step = "decode" if work.decodes else "prompt"
            times = f"{row.us:.1f}", f"{row.peer_us:.1f}", row.peer, f"{row.peer_us / row.us:.2f}"
            yield line(name, step, work.sequences, work.length, *times, f"{row.error:.4f}", row.rate)
            if not row.error <= ERROR_LIMIT:
                raise Error(f"{name} differs from PyTorch by {row.error:.4f}, and the limit is {ERROR_LIMIT}")
