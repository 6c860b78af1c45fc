"""What keeps the engine from serving while a trainer works on it, and what happens if the trainer dies."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from expertly.errors import Error
from expertly.refit import Refit
from expertly.server.service import Service
from expertly.server.wire import Json, Refusal

Value = TypeVar("Value")


@dataclass
class OpenRefit:
    refit: Refit
    partial: bool
    begun: bool = False  # by /begin_weight_update, so that buckets join it without its id
    label: str | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(8))


class Hold:
    """The engine is paused for as long as a client wants, a refit is open, or anything is released."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._engine, self._llm = service.engine, service.engine.llm
        self.open: OpenRefit | None = None
        # Why a refit from /begin_weight_update was abandoned. Until a begin or an end, buckets are its rest.
        self.begun_failure: str | None = None
        self.released: set[str] = set()
        self.awaits_weights = False  # since they were released
        self._paused = False  # by a client
        self._mixed = False  # broadcasts have replaced some of the weights during this pause
        self._turn = asyncio.Lock()
        self._deadline: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    def detach(self, work: Coroutine[Any, Any, Value]) -> asyncio.Task[Value]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Commands that change the weights or the memory run one at a time."""
        async with self._turn:
            try:
                yield
            except Error:
                if not self._llm.paused:  # otherwise the clock runs on: a refusal is no progress
                    self._watch()
                raise
            self._watch()

    async def pause(self, mode: str) -> None:
        """Takes no turn: a command that waits for requests to finish may be waiting for just this."""
        self._paused = True
        await self._engine.pause(mode)
        if mode == "abort":
            self._service.abort()  # also those that have yet to reach the engine

    async def resume(self) -> None:
        self._paused = self._mixed = False
        await self.settle()

    def keep_paused(self) -> None:
        self._paused = True

    @asynccontextmanager
    async def stopped(self, abort: bool = False) -> AsyncIterator[None]:
        """Unless the engine is paused already, its requests finish first, while new ones wait."""

        def pause_if_idle() -> bool:
            stats = self._llm.stats()
            if not self._llm.paused and stats.running + stats.waiting == 0:
                self._llm.pause("retract")
            return self._llm.paused

        self._service.gate.clear()
        failed = True
        try:
            if abort:
                self._service.abort()
            while not await self._engine.call(pause_if_idle):  # once a step
                pass
            yield
            failed = False
        finally:
            await self.settle(failed)
            self._service.gate.set()

    async def settle(self, failed: bool = False) -> None:
        """Resumes if nothing holds the engine. If its weights are in doubt, requests fail and do not hang."""
        if self.open or self.released or self.awaits_weights:
            return
        if self._paused and not (failed or self._service.outage):
            return  # gaps are to be expected between the buckets that refill released weights
        try:
            await self._engine.call(self._llm._native.check_resume if self._paused else self._llm.resume)
            self._service.outage = None
        except Error as error:
            self._service.fail(str(error))

    async def release(self, kinds: set[str], park: bool = False) -> None:
        """Of "weights" and "kv_cache". Weights that are parked on the host need not be sent again."""
        async with self.turn():
            self.require_none_open()
            async with self.stopped():
                await self._engine.sleep("host" if park else "weights" in kinds)
                self.released |= kinds
                self.awaits_weights |= "weights" in kinds and not park

    async def restore(self, kinds: set[str]) -> None:
        async with self.turn():
            if kinds := kinds & self.released:
                # The engine takes its weights' memory first, and its cache, which any release gives up, last.
                await self._engine.wake(kv_cache="kv_cache" in kinds or "kv_cache" not in self.released)
                self.released -= kinds
                await self.settle()

    def require_none_open(self) -> None:
        if self.open:
            raise Refusal("another refit is open: commit or abandon it, or wait until it times out", 409)

    def require_no_begun_failure(self) -> None:
        """Taken as refits of their own, the rest of its buckets would mix old weights with new."""
        if self.begun_failure is not None:
            raise Refusal(
                "the refit from /begin_weight_update was abandoned, and no bucket is taken until the next "
                f"begin or end: {self.begun_failure}",
                409,
            )

    async def begin(self, partial: bool, begun: bool = False) -> OpenRefit:
        self.open = OpenRefit(await self._engine.call(self._llm.refit, partial), partial, begun)
        self.begun_failure = None
        return self.open

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[Refit]:
        """The open refit, which any failure abandons."""
        assert self.open is not None
        try:
            yield self.open.refit
        except Exception as error:
            await self.abandon(_reason(error))
            raise

    async def bucket_refused(self, error: Error) -> None:
        """A begun refit cannot do without it: the coverage check lets optional tensors be absent."""
        if self.open and self.open.begun:
            await self.abandon(_reason(error))

    async def commit(self, more_may_follow: bool = False) -> Json:
        async with self.writing() as refit:
            await self._engine.call(refit.commit)
        assert self.open is not None
        opened, self.open = self.open, None
        reply = self.committed(opened.label, opened.partial)
        self._mixed = more_may_follow and self._paused
        return reply

    def committed(self, label: str | None, partial: bool = False) -> Json:
        model, stats = self._service.model, self._engine.stats
        if label is not None:
            model.labels[self._llm.weight_version] = label
        self.awaits_weights = self._mixed = False
        if not partial:
            self._service.outage = None
        return {
            "message": "the weights are replaced",
            "weight_version": model.label(),
            "num_paused_requests": stats.running + stats.waiting,
        }

    async def abandon(self, reason: str) -> None:
        assert self.open is not None
        opened, self.open = self.open, None
        if opened.begun:
            self.begun_failure = reason
        await self._engine.call(opened.refit.abandon, reason)
        await self.settle(failed=True)

    def _watch(self) -> None:
        """In the middle of an update, the trainer's next command is due within the timeout."""
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None
        if self.open or self._mixed or (self.awaits_weights and "weights" not in self.released):
            loop, timeout = asyncio.get_running_loop(), self._service.settings.refit_timeout
            self._deadline = loop.call_later(timeout, lambda: self.detach(self._give_up(self._deadline)))

    async def _give_up(self, deadline: asyncio.TimerHandle | None) -> None:
        async with self._turn:
            if deadline is not self._deadline:
                return  # a command was under way
            reason = f"its sender was silent for {self._service.settings.refit_timeout:g} seconds"
            with suppress(Error):  # the engine has closed
                if self.open:
                    await self.abandon(reason)
                if self._llm.paused and not self._service.outage:
                    self._service.fail(f"the engine is held for a refit, and {reason}")


def _reason(error: Exception) -> str:
    return ascii(str(error))[1:-1]
