"""The engine for asyncio: the calls here are its loop's commands, and no thread waits for them."""

from __future__ import annotations

import asyncio
import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ParamSpec, TypeVar

from expertly import _core
from expertly.admission import Params, Prompt, work_of
from expertly.arguments import whole
from expertly.errors import Error
from expertly.llm import LLM
from expertly.offload import offload_admission
from expertly.outputs import Piece, Result
from expertly.request import Request

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")
Message = tuple[Callable[[Any], object], Any]  # for the event loop to call, and with what


class AsyncStream:
    """The pieces of one submission. Leaving its `with` block cancels what is unfinished.

    `results` fills on the engine's thread, so it may be ahead of the pieces. A prompt's log-probabilities are
    there by the first piece of choice 0, and a completion is whole by its last piece.
    """

    # Each stream is read once a step, and is out of the cache by then. Slots save it a miss.
    __slots__ = "__dict__", "__weakref__", "_abort", "_inbox", "_requests"

    def __init__(
        self, requests: list[Request], abort: Callable[[list[Request]], None], loop: asyncio.AbstractEventLoop
    ) -> None:
        self.results: list[Result] = [request.result for request in requests if request.choice == 0]
        self._requests = requests
        self._abort = abort
        self._inbox = _core.AsyncInbox(len(requests), loop)

    def cancel(self, index: int | None = None) -> None:
        """Each unfinished completion, or each of one prompt, soon gets a last piece that says "abort"."""
        if index is not None and not 0 <= whole("index", index) < len(self.results):
            raise Error(f"index is {index}, and the stream has {len(self.results)} prompts")
        if self._inbox.unfinished:
            self._abort([request for request in self._requests if index in (None, request.index)])

    async def take(self) -> list[Piece]:
        """Waits for a piece, and returns all that have come. It is empty once the stream is over."""
        await self._inbox
        return self._inbox.take_all()  # type: ignore[no-any-return]  # a local would slow every token

    def __aiter__(self) -> AsyncStream:
        return self

    async def __anext__(self) -> Piece:
        await self._inbox
        if not (taken := self._inbox.take_one()):
            raise StopAsyncIteration
        piece: Piece = taken[0]
        return piece

    def __enter__(self) -> AsyncStream:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class AsyncLLM:
    """Drives an LLM for the running event loop. Until it closes, pause and resume only through this."""

    def __init__(self, llm: LLM) -> None:
        if not isinstance(llm, LLM):
            raise Error(f"llm is {llm!r:.80}, and must be an expertly.LLM")
        try:
            self._loop = asyncio.get_running_loop()
        except RuntimeError:
            raise Error("an AsyncLLM needs a running event loop: make it inside a coroutine") from None
        self.llm = llm
        self._stats = llm.stats()
        self._dispatcher = llm._dispatcher
        self._outbox: deque[Message] = deque()
        self._streams: dict[_core.AsyncInbox, AsyncStream] = {}  # until their last pieces are published
        self._bell = _core.Bell()
        self._finished = self._loop.create_future()  # with which the bell wakes every reader
        self._finished.set_result(None)
        self._closed = False
        self._process = os.getpid()
        self._loop.add_reader(self._bell.fileno(), self._bell.answer, self._finished)
        self._post(partial(self._dispatcher.subscribe, self._send, self._bell))

    @property
    def stats(self) -> _core.EngineStats:
        """As of the last step or command. Reading it never waits."""
        return self._dispatcher.reported_stats or self._stats

    async def submit(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> AsyncStream:
        """Returns once the engine has queued them all, or raises and queues none."""
        self._require_open()
        # Tokenising and compiling a schema can be slow, so they hold up neither the loop nor the engine.
        admit = partial(self.llm._admission.requests, prompts, params)
        requests = await offload_admission(work_of(prompts, params), admit)
        stream = AsyncStream(requests, self._abort, self._loop)
        try:
            await self.call(self._submit, stream)
        except asyncio.CancelledError:
            stream.cancel()
            raise
        return stream

    async def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Result]:
        with await self.submit(prompts, params) as stream:
            while await stream.take():
                pass
            return stream.results

    async def call(
        self, function: Callable[Arguments, Value], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Value:
        """Runs a function between steps, in the order of calling, even if the caller is then cancelled."""
        self._require_open()
        future: asyncio.Future[Value] = self._loop.create_future()

        def command() -> None:
            reply: Message
            try:
                reply = future.set_result, function(*args, **kwargs)
            except BaseException as error:
                reply = future.set_exception, error
            self._outbox.append((lambda outcome: future.done() or reply[0](outcome), reply[1]))

        self._post(command)
        return await future

    async def pause(self, mode: str = "abort") -> None:
        """When this returns, the streams have every piece from before the pause."""
        await self.call(self.llm.pause, mode)

    async def resume(self) -> None:
        await self.call(self.llm.resume)

    async def flush_cache(self) -> None:
        await self.call(self.llm.flush_cache)

    async def refit_from(
        self, model: str | os.PathLike[str], partial: bool = False, *, revision: str | None = None
    ) -> None:
        await self.call(self.llm.refit_from, model, partial, revision=revision)

    async def sleep(self, weights: bool | str = False) -> None:
        await self.call(self.llm.sleep, weights)

    async def wake(self, kv_cache: bool = True) -> None:
        await self.call(self.llm.wake, kv_cache)

    async def abort_all(self) -> None:
        await self.call(self._abort_all)

    async def close(self) -> None:
        """Aborts what is unfinished. The LLM stays usable."""
        self._close_soon()
        await asyncio.to_thread(self.llm._call, lambda: None)  # commands run in order
        await asyncio.sleep(0)  # for their replies, since Python 3.14 may not have yielded to the loop above

    async def __aenter__(self) -> AsyncLLM:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def _step_failed(self) -> bool:
        return self._dispatcher.fault is not None

    def _require_open(self) -> None:
        if self._closed or self._dispatcher.ended:
            raise Error("the engine is closed")
        if self._process != os.getpid():
            raise Error("this AsyncLLM was made before a fork, and its thread is not in this process")

    def _post(self, command: Callable[[], object]) -> None:
        if self._process == os.getpid():
            self._dispatcher.post(command, self._dispatcher.between_batches)

    def _abort(self, requests: list[Request]) -> None:
        if not self._closed:  # closing aborts them all
            self._post(partial(self._dispatcher.abort, requests))

    def _close_soon(self) -> None:
        if not self._closed:
            self._closed = True
            self._post(self._stop)

    def _receive(self, messages: list[Message]) -> None:
        for function, argument in messages:
            function(argument)
        self._bell.answer(self._finished)  # at once, so readers run before the caller of a pause does

    # The rest runs on the engine's thread.

    def _send(self) -> None:
        self._stats = self.llm.stats()
        for inbox in self._bell.ring():
            del self._streams[inbox]
        if messages := [self._outbox.popleft() for _ in range(len(self._outbox))]:
            with suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(self._receive, messages)
        if self._loop.is_closed():
            self._close_soon()

    def _submit(self, stream: AsyncStream) -> None:
        if stream._requests:
            self._dispatcher.submit(stream._requests, stream._inbox)
            self._streams[stream._inbox] = stream
            self._bell.watch(stream._inbox)

    def _abort_all(self) -> None:
        for stream in self._streams.values():
            self._dispatcher.abort(stream._requests)

    def _stop(self) -> None:
        self._abort_all()
        self._outbox.append((self._loop.remove_reader, self._bell.fileno()))
        self._send()
        self._dispatcher.unsubscribe(self._send, self._bell)
        if self._loop.is_closed():
            self._bell.drop_waiters()
