"""The MoE layer as a library."""

from __future__ import annotations

import math
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from expertly import _core, arrays, hub, preflight
from expertly.arguments import filled, flag, whole
from expertly.arguments import weight_format as parse_format
from expertly.arrays import Array, NamedArrays
from expertly.errors import DeviceError, Error
from expertly.options import Activation, Routing, SwiGLU
from expertly.ranks.cluster import Seating
from expertly.ranks.remote import RemoteMoe, ranks_to_start
from expertly.ranks.worker import describe
from expertly.refit import Refit


class MoE:
    """One layer, from create_moe or load_moe. Inputs are [..., hidden_size]; NumPy or PyTorch."""

    def __init__(self, native: _core.Moe) -> None:
        self._native = native
        self._lock = threading.RLock()
        self._table: NDArray[np.int32] | None = None
        self._table_version: int | None = None
        self.device: str = native.device
        self.backend: str = native.backend
        self.num_experts: int = native.spec.num_experts
        self.hidden_size: int = native.spec.hidden_size
        self.intermediate_size: int = native.spec.intermediate_size
        self.top_k: int = native.spec.routing.top_k
        self.weight_bytes: int = native.weight_bytes
        self.ranks = native.ranks if isinstance(native, RemoteMoe) else [describe(native)]

    @property
    def experts_by_token(self) -> NDArray[np.int32] | None:
        """A hash layer's experts for each token id, as [vocabulary, top_k]. None for other layers."""
        with self._lock:
            if self._table_version != self.weight_version:
                table = self._native.experts_by_token
                self._table = np.array(table, np.int32).reshape(-1, self.top_k) if table else None
                self._table_version = self.weight_version
            return self._table

    def load_weights(self, tensors: NamedArrays, allow_partial_loading: bool = False) -> None:
        """Copies tensors in, converting floats to the layer's format. Nothing is written if one is wrong."""
        views, _alive = arrays.named_views(tensors)
        with self._lock:
            self._native.load_weights(views, flag("allow_partial_loading", allow_partial_loading))

    def refit(self, partial: bool = False) -> Refit:
        def locked(function: Callable[..., object], *args: object) -> object:
            with self._lock:
                return function(*args)

        with self._lock:
            return Refit(self._native.refit(flag("partial", partial)), locked)

    @property
    def weight_version(self) -> int:
        return self._native.weight_version

    @property
    def failure(self) -> str | None:
        """Why the layer cannot run any more: a rank was lost, or mega has waited for one in vain."""
        stopped = self._native.team.failure if isinstance(self._native, RemoteMoe) else None
        return stopped or self._native.failure or None

    def checksums(self) -> dict[str, int]:
        with self._lock:
            return self._native.checksums()

    def scratch_bytes(self, max_tokens: int) -> int:
        return self._native.scratch_bytes(whole("max_tokens", max_tokens))

    def reserve(self, max_tokens: int) -> None:
        """Takes scratch now, for the current stream, so that later calls find it waiting. Layers share it."""
        if isinstance(self._native, RemoteMoe):
            return
        torch = sys.modules.get("torch") if self.device != "cpu" else None
        arrays.workspace(
            torch and torch.empty(0, device=self.device), self.device, self.scratch_bytes(max_tokens)
        )

    def __call__(
        self, x: Array, out: Array | None = None, *, ids: Array | None = None, weights: Array | None = None
    ) -> Array:
        """The whole block. `ids` take the place of the router's choice, and `weights` of its weights."""
        rows = self._input(x)
        if ids is not None and weights is None:
            ids, weights = self.route(x, ids)
        routing = {} if ids is None and weights is None else self._routing(ids, weights)
        out = self._output(x, out)
        self._run("forward", {"x": rows} | routing, {"out": out.reshape(rows.shape)})
        return out

    def route(self, x: Array, ids: Array | None = None) -> tuple[Array, Array]:
        """Each token's experts (int32), best first unless `ids` gives them, and their weights (float32)."""
        rows = self._input(x)
        weights = arrays.empty(x, (len(rows), self.top_k), "float32")
        if ids is None:
            ids = arrays.empty(x, weights.shape, "int32")
            self._run("route", {"x": rows}, {"ids": ids, "weights": weights})
        else:
            ids = self._routing(ids, weights)["ids"]
            self._run("weigh", {"x": rows, "ids": ids}, {"weights": weights})
        shape = (*x.shape[:-1], self.top_k)
        return ids.reshape(shape), weights.reshape(shape)

    def experts(self, x: Array, ids: Array, weights: Array, out: Array | None = None) -> Array:
        """The routed experts alone. An id outside [0, num_experts) contributes nothing."""
        rows = self._input(x)
        inputs = {"x": rows} | self._routing(ids, weights)
        out = self._output(x, out)
        self._run("experts", inputs, {"out": out.reshape(rows.shape)})
        return out

    def _routing(self, ids: Array, weights: Array) -> dict[str, Array]:
        ids, weights = self._rows("ids", ids, self.top_k), self._rows("weights", weights, self.top_k)
        ids, weights = arrays.routing_arrays(ids, weights, self.num_experts)
        return {"ids": ids, "weights": weights}

    def _input(self, x: Array) -> Array:
        rows = self._rows("x", x, self.hidden_size)
        if (dtype := arrays.dtype_name(x)) not in ("float32", "float16", "bfloat16"):
            raise Error(f"x has dtype {dtype}, and must be float32, float16 or bfloat16")
        return rows

    @staticmethod
    def _rows(name: str, array: Array, width: int) -> Array:
        arrays.require_array(name, array)
        if array.ndim == 0 or array.shape[-1] != width:
            raise Error(f"{name} has shape {list(array.shape)}, and must be [tokens, {width}]")
        if arrays.is_torch(array) and array.requires_grad and sys.modules["torch"].is_grad_enabled():
            raise Error(f"{name} requires gradients, and the layer computes none: use torch.no_grad()")
        return array.reshape(math.prod(array.shape[:-1]), width)

    @staticmethod
    def _output(x: Array, out: Array | None) -> Array:
        if out is None:
            return arrays.empty(x, x.shape)
        arrays.require_array("out", out)
        if tuple(out.shape) != tuple(x.shape):
            raise Error(f"out has shape {list(out.shape)}, and must be {list(x.shape)}")
        if arrays.dtype_name(out) != arrays.dtype_name(x):
            raise Error(f"out has dtype {arrays.dtype_name(out)}, and must be {arrays.dtype_name(x)}")
        if not (
            out.is_contiguous() if arrays.is_torch(out) else out.flags.c_contiguous and out.flags.writeable
        ):
            raise Error("out must be contiguous and writable")
        return out

    def _run(self, call: str, inputs: dict[str, Array], outputs: dict[str, Array]) -> None:
        if isinstance(self._native, RemoteMoe):
            (sent, _alive), (wanted, _) = arrays.named_views(inputs), arrays.named_views(outputs)
            return self._native.run(call, sent, wanted)
        x, method = inputs["x"], getattr(self._native, call)
        named = inputs | outputs
        workspace, _alive = arrays.workspace(x, self.device, self._native.scratch_bytes(len(x)))
        with self._lock:
            if self.device == "cpu" or not all(isinstance(array, np.ndarray) for array in named.values()):
                method(*(arrays.view(name, array) for name, array in named.items()), workspace)
                return
            # NumPy arrays make the trip to the GPU and back.
            blocks = {name: _core.Memory(self.device, array.nbytes) for name, array in named.items()}
            twins = {
                name: _core.Tensor.at(
                    blocks[name].address, arrays.dtype_name(array), array.shape, self.device
                )
                for name, array in named.items()
            }
            for name, array in inputs.items():
                whole_array = np.ascontiguousarray(array)
                _core.copy(twins[name], arrays.view(name, whole_array))
            method(*twins.values(), workspace)
            for name, array in outputs.items():
                _core.copy(arrays.view(name, array), twins[name])
            if self.failure:
                raise DeviceError(self.failure)


def _options(
    weight_format: str | None,
    backend: str,
    device: object,
    batch_invariant: bool,
    fp8_activations: bool,
    own_tokens: int,
) -> _core.MoeOptions:
    flag("batch_invariant", batch_invariant)  # every backend is, whether that is asked for or not
    return filled(
        _core.MoeOptions(),
        weight_format=parse_format(weight_format),
        backend=backend,
        device=str(device),
        fp8_activations=flag("fp8_activations", fp8_activations),
        own_tokens=whole("own_tokens", own_tokens),
    )


def _place(ranks: int | _core.Collective, options: _core.MoeOptions) -> Seating:
    """Settles the device, and returns the ranks to start, if any."""
    spread = ranks_to_start(ranks, options)
    if spread and options.own_tokens:
        raise Error("own_tokens is for ranks that are your own processes: see connect_ranks")
    if not spread and options.backend == "auto":
        options.device = _core.resolve_device(options.device)
    return spread


def _make(maker: str, spread: Seating, *args: Any) -> MoE:
    if spread:
        return MoE(cast(_core.Moe, RemoteMoe(spread, maker, *args)))
    return MoE(getattr(_core, maker)(*args))


def create_moe(
    num_experts: int,
    hidden_size: int,
    intermediate_size: int,
    routing: Routing,
    activation: Activation = SwiGLU(),  # noqa: B008, RUF100
    weight_format: str = "bf16",
    backend: str = "auto",
    device: str = "auto",
    batch_invariant: bool = False,
    *,
    ranks: int | _core.Collective = 1,
    own_tokens: int = 0,
    fp8_activations: bool = False,
    expert_bias: bool = False,
    has_router: bool = True,
    shared_size: int = 0,
    shared_gate: bool = False,
    shared_bf16: bool = False,
    latent_size: int = 0,
    latent_norm_eps: float = 0.0,
    fused_transposed: bool = False,
    fused_interleaved: bool = False,
) -> MoE:
    """A layer with no weights yet."""
    if not isinstance(routing, Routing):
        raise Error(f"routing is {routing!r}, and must be an expertly.Routing")
    if not isinstance(activation, Activation):
        raise Error(f"activation is {activation!r}, and must be expertly's SwiGLU, GeGLU, ReLU2 or SiTU")
    spec = filled(
        _core.MoeSpec(),
        num_experts=num_experts,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        routing=routing._native(),
        activation=activation._native(),
        expert_bias=expert_bias,
        has_router=has_router,
        shared_size=shared_size,
        shared_gate=shared_gate,
        shared_bf16=shared_bf16,
        latent_size=latent_size,
        latent_norm_eps=latent_norm_eps,
        fused_transposed=fused_transposed,
        fused_interleaved=fused_interleaved,
    )
    options = _options(weight_format, backend, device, batch_invariant, fp8_activations, own_tokens)
    return _make("create_moe", _place(ranks, options), spec, options)


def load_moe(
    model: str | os.PathLike[str],
    layer: int,
    weight_format: str | None = None,
    backend: str = "auto",
    device: str = "auto",
    batch_invariant: bool = False,
    *,
    ranks: int | _core.Collective = 1,
    own_tokens: int = 0,
    fp8_activations: bool = False,
) -> MoE:
    """One layer's MoE block from a checkpoint, in its stored formats unless `weight_format` is given."""
    layer = whole("layer", layer)
    options = _options(weight_format, backend, device, batch_invariant, fp8_activations, own_tokens)
    spread = _place(ranks, options)
    folder = hub.resolve(
        model,
        needed=lambda tensor: f".layers.{layer}." in f".{tensor}",
        check=lambda config: preflight.check_moe(config, layer, options, spread),
    )
    moe = _make("load_moe", spread, folder.absolute(), layer, options)
    for warning in moe._native.warnings:
        warnings.warn(warning, stacklevel=2)
    return moe
