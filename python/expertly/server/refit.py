"""The routes that pause the engine, replace its weights and lend its memory. All but one are SGLang's."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from aiohttp import web

from expertly.broadcast import TrainerGroup
from expertly.errors import Error
from expertly.refit import Refit
from expertly.server.fields import Fields
from expertly.server.service import Service
from expertly.server.wire import Json, Refusal, error_response, parse_json, read_body

Value = TypeVar("Value")

_GROUP = "weight_update_group"
_MEMORY = ("weights", "kv_cache")
# Every refit empties the prefix cache and keeps the graphs valid, and there is no PyTorch here.
_HARMLESS = ("flush_cache", "torch_empty_cache", "recapture_cuda_graph", "token_step", "is_async", "rid")


@dataclass
class _OpenRefit:
    id: str
    refit: Refit
    label: str | None = None
    buckets: int = 0


class RefitRoutes:
    """The engine is paused for as long as a client wants, a refit is open, or anything is released."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._engine, self._llm = service.engine, service.engine.llm
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._paused = False  # by a client
        self._open: _OpenRefit | None = None
        self._groups: dict[str, TrainerGroup] = {}
        self._released: set[str] = set()
        self._awaits_weights = False  # since they were released

    def routes(self) -> list[web.RouteDef]:
        commands = (
            self.pause_generation,
            self.continue_generation,
            self.flush_cache,
            self.update_weights_from_disk,
            self.update_weights_from_bucket,
            self.init_weights_update_group,
            self.update_weights_from_distributed,
            self.destroy_weights_update_group,
            self.release_memory_occupation,
            self.resume_memory_occupation,
        )
        return [
            *(web.post(f"/{command.__name__}", self._handler(command)) for command in commands),
            web.get("/flush_cache", self._handler(self.flush_cache)),
            web.get("/get_weight_version", self.get_weight_version),
        ]

    async def get_weight_version(self, _: web.Request) -> web.Response:
        return web.json_response({"weight_version": self._service.model.label()})

    async def pause_generation(self, fields: Fields) -> Json:
        mode = fields.take("mode", str, "abort")
        fields.finish(_HARMLESS)
        await self._engine.pause(mode)
        if mode == "abort":
            self._service.abort()  # also those that have yet to reach the engine
        self._paused = True
        return {"status": "ok", "message": "paused"}

    async def continue_generation(self, fields: Fields) -> Json:
        fields.finish(_HARMLESS)
        self._paused = False
        await self._settle()
        if self._service.outage:
            raise Refusal(self._service.outage, 409)
        return {"status": "ok", "message": "waiting for memory or weights" if self._llm.paused else "running"}

    async def flush_cache(self, fields: Fields) -> Json:
        fields.finish([*_HARMLESS, "timeout_s"])  # It never has to wait for requests to end.
        await self._engine.flush_cache()
        return {"message": "the prefix cache is empty"}

    async def update_weights_from_disk(self, fields: Fields) -> Json:
        folder, label = fields.take("model_path", str, ""), fields.take("weight_version", str)
        abort, keep_pause = (fields.take(name, bool, False) for name in ("abort_all_requests", "keep_pause"))
        if fields.take("load_format", str) not in (None, "auto", "safetensors"):
            fields.refuse("load_format", "must be 'auto' or 'safetensors'")
        if not (folder.isprintable() and os.path.isdir(folder)):
            fields.refuse("model_path", f"is {folder!r:.200}, and must be a folder on the server's machine")
        fields.finish(_HARMLESS)
        self._require_none_open()
        async with self._stopped(abort):
            await self._engine.refit_from(folder)
            self._paused |= keep_pause
            return self._committed(label)

    async def update_weights_from_bucket(self, fields: Fields) -> Json:
        refit_id, bucket = fields.take("refit_id", str), fields.take("bucket", dict)
        label = fields.take("weight_version", str)
        commit, abandon = (fields.take(name, bool, False) for name in ("commit", "abandon"))
        partial, abort = (fields.take(name, bool, False) for name in ("partial", "abort_all_requests"))
        fields.finish(_HARMLESS)
        if bucket is None and (refit_id is None or not (commit or abandon)):
            fields.refuse("bucket", "is required, except to commit or abandon a refit_id")
        if abandon and (commit or bucket is not None):
            fields.refuse("abandon", "cannot be combined with bucket or commit")
        if refit_id is None:
            self._require_none_open()
        elif self._open is None or self._open.id != refit_id:
            raise Refusal(
                f"refit {refit_id!r:.80} is not open: it ended, or its sender was silent too long", 409
            )

        async with self._stopped(abort):
            self._open = opened = self._open or _OpenRefit(
                secrets.token_hex(8), await self._engine.call(self._llm.refit, partial)
            )
            opened.label = opened.label if label is None else label
            if abandon:
                await self._abandon("its sender abandoned it")
                return {"message": "the refit is abandoned"}
            try:
                if bucket is not None:
                    await self._engine.call(opened.refit.load_shared, bucket)
                if commit:
                    await self._engine.call(opened.refit.commit)
            except Exception as error:
                await self._abandon(ascii(str(error))[1:-1])
                raise
            if commit:
                self._open = None
                return self._committed(opened.label)
            opened.buckets += 1
            self._detach(self._watch(opened, opened.buckets))
            return {"message": "the bucket is loaded", "refit_id": opened.id}

    async def init_weights_update_group(self, fields: Fields) -> Json:
        host, port = fields.take("master_address", str, ""), fields.take("master_port", int, 0)
        offset, size = fields.take("rank_offset", int, 0), fields.take("world_size", int, 0)
        name, backend = fields.take("group_name", str, _GROUP), fields.take("backend", str, "nccl")
        fields.finish(_HARMLESS)
        timeout = self._service.settings.refit_timeout
        self._groups[name] = await asyncio.to_thread(
            self._llm.join_trainer, host, port, offset, size, name=name, backend=backend, timeout=timeout
        )
        return {"message": "the group is joined"}

    async def update_weights_from_distributed(self, fields: Fields) -> Json:
        """SGLang's protocol has no commit, so each bucket is a partial refit of its own."""
        group = self._groups[self._take_group_name(fields)]
        announced: list[Any] = [fields.take(name, list, []) for name in ("names", "dtypes", "shapes")]
        label, abort = fields.take("weight_version", str), fields.take("abort_all_requests", bool, False)
        fields.finish(_HARMLESS)

        def load() -> None:
            with self._llm.refit(partial=True) as refit:
                refit.load_received(group)

        await asyncio.to_thread(group.receive, *announced)  # before any other refusal: the trainer is sending
        self._require_none_open()
        async with self._stopped(abort):
            await self._engine.call(load)
            return self._committed(label)

    async def destroy_weights_update_group(self, fields: Fields) -> Json:
        name = self._take_group_name(fields)
        fields.finish(_HARMLESS)
        del self._groups[name]
        return {"message": "the group is left"}

    async def release_memory_occupation(self, fields: Fields) -> Json:
        if not (tags := _take_tags(fields)):
            return {"message": "the graphs are kept"}
        self._require_none_open()
        async with self._stopped():
            await self._engine.sleep(weights="weights" in tags)
            self._released |= tags
            self._awaits_weights |= "weights" in tags
        return {"message": "the memory is released"}

    async def resume_memory_occupation(self, fields: Fields) -> Json:
        if tags := _take_tags(fields) & self._released:
            # The engine takes its weights' memory first, and its cache, which any release gives up, last.
            await self._engine.wake(kv_cache="kv_cache" in tags or "kv_cache" not in self._released)
            self._released -= tags
            await self._settle()
        return {"message": "the weights must be sent again" if self._awaits_weights else "the memory is back"}

    def _handler(
        self, command: Callable[[Fields], Awaitable[Json]]
    ) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def in_turn(body: bytes) -> web.Response:
            try:
                fields = Fields(parse_json(body or b"{}"))
                async with self._turn:
                    return web.json_response({"success": True} | await command(fields))
            except Error as error:
                return error_response(error, success=False, message=str(error)[:1000])

        async def handle(request: web.Request) -> web.Response:
            # A command runs to its end even if its sender goes away.
            return await asyncio.shield(self._detach(in_turn(await read_body(request))))

        return handle

    def _detach(self, work: Coroutine[Any, Any, Value]) -> asyncio.Task[Value]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    @asynccontextmanager
    async def _stopped(self, abort: bool = False) -> AsyncIterator[None]:
        """Unless the engine is paused already, its requests finish first, while new ones wait."""

        def pause_if_idle() -> bool:
            stats = self._llm.stats()
            if not self._llm.paused and stats.running + stats.waiting == 0:
                self._llm.pause("retract")
            return self._llm.paused

        self._service.gate.clear()
        try:
            if abort:
                self._service.abort()
            while not await self._engine.call(pause_if_idle):  # once a step
                pass
            yield
        finally:
            await self._settle()
            self._service.gate.set()

    async def _settle(self) -> None:
        """Resumes if nothing holds the engine. If its weights are in doubt, requests fail and do not hang."""
        if self._paused or self._open or self._released or self._awaits_weights:
            return
        try:
            await self._engine.resume()
            self._service.outage = None
        except Error as error:
            self._service.outage = str(error)
            self._service.abort()

    def _committed(self, label: str | None) -> Json:
        model, stats = self._service.model, self._engine.stats
        if label is not None:
            model.labels[self._llm.weight_version] = label
        self._awaits_weights, self._service.outage = False, None
        return {
            "message": "the weights are replaced",
            "weight_version": model.label(),
            "num_paused_requests": stats.running + stats.waiting,
        }

    def _take_group_name(self, fields: Fields) -> str:
        if (name := fields.take("group_name", str, _GROUP)) not in self._groups:
            fields.refuse("group_name", f"is {name!r:.80}, which /init_weights_update_group has not joined")
        return name

    def _require_none_open(self) -> None:
        if self._open:
            raise Refusal("another refit is open: commit or abandon it, or wait until it times out", 409)

    async def _abandon(self, reason: str) -> None:
        assert self._open is not None
        refit, self._open = self._open.refit, None
        await self._engine.call(refit.abandon, reason)

    async def _watch(self, opened: _OpenRefit, buckets: int) -> None:
        """Abandons a refit that has had no further bucket in time, since its sender may be dead."""
        timeout = self._service.settings.refit_timeout
        await asyncio.sleep(timeout)
        async with self._turn:
            if self._open is opened and opened.buckets == buckets:
                with suppress(Error):  # the engine has closed
                    await self._abandon(f"its sender was silent for {timeout:g} seconds")
                    await self._settle()


def _take_tags(fields: Fields) -> set[str]:
    tags = fields.take("tags", list, []) or _MEMORY
    if not all(tag in (*_MEMORY, "cuda_graph") for tag in tags):
        fields.refuse("tags", f"is {tags!r:.80}, and may hold 'weights', 'kv_cache' and 'cuda_graph'")
    fields.finish(_HARMLESS)
    return set(tags).intersection(_MEMORY)
