"""The routes that pause the engine, replace its weights and lend its memory. All but one are SGLang's."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from aiohttp import web

from expertly import _core
from expertly.arguments import choice
from expertly.broadcast import TrainerGroup
from expertly.errors import Error
from expertly.offload import offload
from expertly.server import refit_bodies as bodies
from expertly.server.body import refuse, shown
from expertly.server.hold import Hold
from expertly.server.service import Service
from expertly.server.wire import Json, Refusal, error_response, parse_json, read_body
from expertly.shared import Description, open_bucket

Value = TypeVar("Value")

_NOT_OPEN = "is not open: it ended, or its sender was silent too long"


class RefitRoutes:
    """Each command checks what it can before it waits for its turn, or for requests to finish."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._engine, self._llm = service.engine, service.engine.llm
        self.hold = Hold(service)
        self._groups: dict[str, TrainerGroup] = {}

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
            self.begin_weight_update,
            self.end_weight_update,
            self.update_weight_version,
            self.post_process_weights,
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

    async def pause_generation(self, given: Any) -> Json:
        mode = bodies.Pause.parse(given).mode
        choice("pause mode", mode, _core.Pause)
        await self.hold.pause(mode)
        return {"status": "ok", "message": "paused"}

    async def continue_generation(self, given: Any) -> Json:
        bodies.Command.parse(given)
        async with self.hold.turn():
            await self.hold.resume()
        if self._service.outage:
            raise Refusal(self._service.outage, 409)
        return {"status": "ok", "message": "waiting for memory or weights" if self._llm.paused else "running"}

    async def flush_cache(self, given: Any) -> Json:
        bodies.Flush.parse(given)
        await self._engine.flush_cache()
        return {"message": "the prefix cache is empty"}

    async def update_weights_from_disk(self, given: Any) -> Json:
        body, hold = bodies.FromDisk.parse(given), self.hold
        folder = body.model_path
        if not (folder.isprintable() and os.path.isdir(folder)):
            refuse("model_path", f"is {folder!r:.200}, and must be a folder on the server's machine")
        await self._rehearse(self._llm._native.check_refit, Path(folder).absolute())
        async with hold.turn():
            hold.require_none_open()
            async with hold.stopped(body.abort_all_requests):
                await self._engine.refit_from(folder)
                if body.keep_pause:
                    hold.keep_paused()
                return hold.committed(body.weight_version)

    async def update_weights_from_bucket(self, given: Any) -> Json:
        hold = self.hold
        try:
            body = _shared_bucket(given)
        except Refusal as error:
            if not (hold.open and hold.open.begun):
                raise
            async with hold.turn():
                await hold.bucket_refused(error)
                raise
        async with hold.turn():
            hold.require_no_begun_failure()
            if body.refit_id is not None:
                if hold.open is None or hold.open.id != body.refit_id:
                    raise Refusal(f"refit {shown(body.refit_id)} {_NOT_OPEN}", 409)
            elif not (hold.open and hold.open.begun):
                hold.require_none_open()
                await self._rehearse(self._check_shared, body.bucket or {})
            if body.abandon:
                await hold.abandon("its sender abandoned it")
                hold.begun_failure = None  # the sender has ended it, so no more of its buckets follow
                return {"message": "the refit is abandoned"}
            async with hold.stopped(body.abort_all_requests):
                opened = hold.open or await hold.begin(body.partial)
                opened.label = opened.label if body.weight_version is None else body.weight_version
                if body.bucket is not None:
                    async with hold.writing() as refit:
                        await self._engine.call(refit.load_shared, body.bucket)
                if body.commit:
                    return await hold.commit()
                return {"message": "the bucket is loaded", "refit_id": opened.id}

    async def init_weights_update_group(self, given: Any) -> Json:
        try:
            body = bodies.Invitation.parse(given)
        except Refusal:
            with suppress(Error):  # The trainer reads our answer only once its own call has returned.
                (await self._join(bodies.Invitation.parse(_only(bodies.Invitation, given))))._leave()
            raise
        self._groups[body.group_name] = await self._join(body)
        return {"message": "the group is joined"}

    async def update_weights_from_distributed(self, given: Any) -> Json:
        """Between /begin_weight_update and its end, a bucket of that refit; otherwise a partial refit."""
        hold = self.hold
        async with hold.turn():
            try:
                group, body = await self._announced(given)
            except Refusal as error:
                await hold.bucket_refused(error)
                raise

            def receive() -> Awaitable[None]:  # before any other refusal: the trainer is sending
                return _waiting(lambda: group.receive(body.names, body.dtypes, body.shapes))

            if hold.open and hold.open.begun:
                hold.open.label = hold.open.label if body.weight_version is None else body.weight_version
                async with hold.writing() as refit:
                    await receive()
                    await self._engine.call(refit.load_received, group)
                return {"message": "the bucket is loaded"}

            await receive()
            hold.require_none_open()
            await self._rehearse(group._check_for, self._llm._native)
            async with hold.stopped(body.abort_all_requests):
                (await hold.begin(partial=True)).label = body.weight_version
                async with hold.writing() as refit:
                    await self._engine.call(refit.load_received, group)
                return await hold.commit(more_may_follow=True)

    async def destroy_weights_update_group(self, given: Any) -> Json:
        name = bodies.InGroup.parse(given).group_name
        async with self.hold.turn():
            group = self._group(name)
            del self._groups[name]
            await _waiting(group._leave)
        return {"message": "the group is left"}

    async def begin_weight_update(self, given: Any) -> Json:
        bodies.Selection.parse(given)
        async with self.hold.turn():
            self.hold.require_none_open()
            async with self.hold.stopped():
                opened = await self.hold.begin(partial=False, begun=True)
        return {"message": "the refit is open", "refit_id": opened.id}

    async def end_weight_update(self, given: Any) -> Json:
        bodies.Command.parse(given)
        hold = self.hold
        async with hold.turn():
            try:
                if hold.begun_failure is not None:
                    raise Refusal(f"the refit is not open: it was abandoned: {hold.begun_failure}", 409)
                if not (hold.open and hold.open.begun):
                    raise Refusal(f"a refit from /begin_weight_update {_NOT_OPEN}", 409)
                async with hold.stopped():
                    return await hold.commit()
            finally:
                hold.begun_failure = None

    async def update_weight_version(self, given: Any) -> Json:
        body = bodies.NewVersion.parse(given)
        if body.abort_all_requests:
            self._service.abort()
        async with self.hold.turn():
            if self.hold.open:
                self.hold.open.label = body.new_version
            else:
                self._service.model.labels[self._llm.weight_version] = body.new_version
        return {"message": "the version is named", "new_version": body.new_version}

    async def post_process_weights(self, given: Any) -> Json:
        bodies.PostProcess.parse(given)
        return {"message": "nothing to do: each refit takes the checkpoint's layout, and repacks it itself"}

    async def release_memory_occupation(self, given: Any) -> Json:
        if not (kinds := bodies.Memory.parse(given).kinds()):
            return {"message": "the graphs are kept"}
        await self.hold.release(kinds)
        return {"message": "the memory is released"}

    async def resume_memory_occupation(self, given: Any) -> Json:
        await self.hold.restore(bodies.Memory.parse(given).kinds())
        awaited = self.hold.awaits_weights
        return {"message": "the weights must be sent again" if awaited else "the memory is back"}

    def _handler(
        self, command: Callable[[Any], Awaitable[Json]]
    ) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def run(body: bytes) -> web.Response:
            try:
                given = await offload(len(body), parse_json, body or b"{}")
                return web.json_response({"success": True} | await command(given))
            except Error as error:
                return error_response(error, success=False, message=str(error)[:1000])

        async def handle(request: web.Request) -> web.Response:
            # A command runs to its end even if its sender goes away.
            return await asyncio.shield(self.hold.detach(run(await read_body(request))))

        return handle

    async def _join(self, body: bodies.Invitation) -> TrainerGroup:
        def join() -> TrainerGroup:
            if body.backend == "nccl":  # PyTorch has room for one of each name, and the trainer has restarted
                self._groups.pop(body.group_name, None)
            place = (body.master_address, body.master_port, body.rank_offset, body.world_size)
            timeout = self._service.settings.refit_timeout
            return self._llm.join_trainer(*place, name=body.group_name, backend=body.backend, timeout=timeout)

        return await _waiting(join)

    async def _announced(self, given: Any) -> tuple[TrainerGroup, bodies.FromBroadcast]:
        """A broadcast that is refused is first received and dropped, since the trainer is sending it."""
        group = self._group(bodies.InGroup.parse(_only(bodies.InGroup, given)).group_name)
        try:
            self.hold.require_no_begun_failure()
            return group, bodies.FromBroadcast.parse(given)
        except Refusal:
            flattened = given.get("load_format") == "flattened_bucket"
            await _waiting(lambda: group._discard(given.get("dtypes"), given.get("shapes"), flattened))
            raise

    def _group(self, name: str) -> TrainerGroup:
        if name not in self._groups:
            refuse("group_name", f"is {shown(name)}, which /init_weights_update_group has not joined")
        return self._groups[name]

    async def _rehearse(self, check: Callable[[Value], None], source: Value) -> None:
        """A paused engine holds nobody up, so there the refit's own check is soon enough."""
        if not self._llm.paused:
            await self._engine.call(check, source)

    def _check_shared(self, description: Description) -> None:
        with open_bucket(description) as bucket:
            self._llm._native.check_bucket(bucket.tensors)


def _shared_bucket(given: Any) -> bodies.FromBucket:
    body = bodies.FromBucket.parse(given)
    if body.bucket is None and (body.refit_id is None or not (body.commit or body.abandon)):
        refuse("bucket", "is required, except to commit or abandon a refit_id")
    if body.abandon and (body.commit or body.bucket is not None):
        refuse("abandon", "cannot be combined with bucket or commit")
    return body


def _only(kind: type[bodies.Command], given: Any) -> Any:
    """The body without the fields that `kind` does not declare."""
    if not isinstance(given, dict):
        return given
    return {name: given[name] for name in kind.model_fields if name in given}


async def _waiting(work: Callable[[], Value]) -> Value:
    """Waits for the trainer on a daemon thread. A pool's thread would keep the process from ending."""
    future: Future[Value] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name="expertly-trainer", daemon=True).start()
    return await asyncio.wrap_future(future)
