"""The Ray actor that holds a replica's engine. Its methods are those that verl calls on vLLM's."""

import asyncio
import warnings
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any

import ray
from verl.workers.config import RolloutConfig
from verl.workers.rollout.replica import RolloutMode, TokenOutput

from expertly.errors import Error
from expertly.llm import LLM
from expertly.outputs import Result
from expertly.ranks.cluster import Seat
from expertly.sampling import SamplingParams
from expertly.server.app import listening
from expertly.server.exchange import prompt_scores
from expertly.server.refit import RefitRoutes
from expertly.server.settings import Settings
from expertly.server.wire import Json
from expertly.verl.seeds import Seeds

_MEMORY = ("weights", "kv_cache")
_REFIT_TIMEOUT = 1800.0  # between buckets: a trainer may first have to fetch its weights from the host


def server_name(replica_rank: int, role: str = "") -> str:
    return f"expertly_server_{role}{replica_rank}"


class Server:
    def __init__(self, config: RolloutConfig, mode: RolloutMode) -> None:
        self._config, self._mode = config, mode
        self._cleanup = AsyncExitStack()
        self._global_steps: int | None = None
        self._rejecting = False
        self._seeds = Seeds(config.seed)

    async def launch(self, folder: str, name: str, seats: list[Seat]) -> str:
        """Returns the address of the HTTP routes, which reward models and Prometheus use."""
        llm = await asyncio.to_thread(LLM, folder, ranks=seats, **self._engine_options())
        settings = Settings(
            name,
            host=ray.util.get_node_ip_address().strip("[]"),
            port=0,
            refit_timeout=_REFIT_TIMEOUT,
            logprobs_mode=self._config.logprobs_mode or "raw",
            max_logprobs=-1,
        )
        http = await self._cleanup.enter_async_context(listening(llm, settings))
        self._service = http._service
        self._commands = RefitRoutes(self._service)  # for this actor alone: they are not served
        self._hold = self._commands.hold
        return http.url.removeprefix("http://")

    async def generate(
        self, prompt_ids: Sequence[int], sampling_params: Json, request_id: str, **media: Any
    ) -> TokenOutput:
        if given := [name for name, value in media.items() if value]:
            raise Error(f"the request has {', '.join(given)}, and Expertly takes token ids only")
        service, params = self._service, self._params(prompt_ids, request_id, dict(sampling_params))
        await service.gate.wait()
        service.require_available()
        with await service.engine.submit([prompt_ids], params) as stream:
            if self._rejecting:
                stream.cancel()
            while await stream.take():
                pass
        return self._output(stream.results[0], params)

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Until resume_generation, new requests wait, or with `reject_request` end at once."""
        self._rejecting = reject_request
        await self._hold.pause("abort")

    async def resume_generation(self) -> None:
        self._rejecting = False
        await self._commands.continue_generation({})

    async def sleep(self) -> None:
        """A trainer sends its weights again. A reward model's wait on the host. A GPU of its own is kept."""
        if self._config.free_cache_engine and self._mode is not RolloutMode.STANDALONE:
            await self._hold.release(set(_MEMORY), park=self._mode is RolloutMode.COLOCATED)

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        if tags is None and self._hold.awaits_weights:
            raise Error("sleep dropped the weights, so the replica wakes through update_weights")
        await self._hold.restore(set(tags or _MEMORY))

    async def release_kv_cache(self) -> None:
        if self._config.free_cache_engine:
            await self._hold.release({"kv_cache"})

    async def resume_kv_cache(self) -> None:
        await self._hold.restore({"kv_cache"})

    async def clear_kv_cache(self) -> None:
        await self._service.engine.flush_cache()

    async def update_weights(self, **fields: Any) -> Json:
        """Takes the fields of /update_weights_from_bucket."""
        return await self._commands.update_weights_from_bucket(fields)

    async def set_global_steps(self, global_steps: int) -> None:
        self._global_steps = global_steps

    async def start_profile(self, **_: Any) -> None:
        warnings.warn("Expertly has no profiler of its own: the trace will lack the rollouts", stacklevel=1)

    async def stop_profile(self) -> None:
        """verl calls it after start_profile."""

    def _engine_options(self) -> Json:
        config = self._config
        if config.dtype != "bfloat16":
            raise Error(f"rollout.dtype is {config.dtype!r}, and must be 'bfloat16'")
        alone = self._mode is RolloutMode.STANDALONE and config.standalone_gpu_memory_utilization
        options = {
            "quantize": config.quantization,
            "max_context": config.max_model_len,
            "memory_fraction": alone or config.gpu_memory_utilization,
            "batch_invariant": config.full_determinism,
            "max_sequences": config.max_num_seqs,
            "step_tokens": config.max_num_batched_tokens,
            "progress": False,
        }
        if config.mtp and config.mtp.enable and config.mtp.enable_rollout:
            options["draft"] = "mtp"
        return options | dict(config.engine_kwargs.get("expertly") or {})

    def _params(self, prompt_ids: Sequence[int], request_id: str, given: Json) -> SamplingParams:
        config = self._config
        room = min(config.response_length, config.prompt_length + config.response_length - len(prompt_ids))
        defaults = {
            "max_tokens": given.pop("max_new_tokens", max(room, 1)),
            "repetition_penalty": config.repetition_penalty,
            "ignore_eos": config.ignore_eos,
            "return_experts": config.enable_rollout_routing_replay,
            "logprobs": 0 if given.pop("logprobs", False) else None,
        }
        if config.full_determinism and given.get("seed") is None:
            given["seed"] = self._seeds.draw(self._global_steps, request_id, prompt_ids)
        if unknown := sorted(given.keys() - SamplingParams.__dataclass_fields__.keys()):
            raise Error(f"sampling_params has {', '.join(unknown)}, which Expertly does not support")
        return self._service.model.sampling(**defaults | given)

    def _output(self, result: Result, params: SamplingParams) -> TokenOutput:
        completion = result.outputs[0]
        if completion.error:
            raise Error(completion.error)
        extra: Json = {"global_steps": self._global_steps, "num_cached_tokens": completion.cached_tokens}
        if result.prompt_logprobs:
            extra |= _teacher_scores(result, params.prompt_logprobs or 1)
        experts = completion.experts
        if experts is not None:
            experts = self._service.model.with_dense_layers(experts) if experts.size else None
        return TokenOutput(
            token_ids=completion.token_ids,
            log_probs=completion.logprobs,
            routed_experts=experts,
            stop_reason="aborted" if completion.finish_reason == "abort" else "completed",
            extra_fields=extra,
        )


def _teacher_scores(result: Result, width: int) -> Json:
    """For distillation: row i scores token i + 1, or its likeliest rivals, and the last row is padding."""
    rows = [score.top or {score.token: score.logprob or 0.0} for score in prompt_scores(result)[1:]]
    return {
        "prompt_ids": [*(list(row) for row in rows), [0] * width],
        "prompt_logprobs": [*(list(row.values()) for row in rows), [0.0] * width],
    }
