"""A stream's reader waits on no asyncio.Future, yet asyncio's tools must treat it as if it did."""

import asyncio
import contextvars
import copy
import functools
import gc
import importlib
import inspect
import sys
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, suppress

import pytest
from engine_support import engine, sampled
from server_support import until

import expertly as ex

PROMPT, PARAMS = [1, 2], sampled(6)
Test = Callable[[ex.AsyncLLM, ex.AsyncStream], Awaitable[None]]
needs_3_11 = pytest.mark.skipif(sys.version_info < (3, 11), reason="it is new in Python 3.11")


@functools.cache
def expected() -> list[ex.Piece]:
    return list(engine("cpu").stream(PROMPT, PARAMS))


@pytest.fixture(params=["asyncio", "debug", "tasks in Python", "eager tasks", "uvloop"])
def loop(
    request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch
) -> Iterator[asyncio.AbstractEventLoop]:
    if request.param == "eager tasks" and sys.version_info < (3, 12):
        pytest.skip("they are new in Python 3.12")
    library, errors = importlib.import_module("uvloop") if request.param == "uvloop" else asyncio, []
    with closing(library.new_event_loop()) as loop:
        loop.set_debug(request.param == "debug")
        loop.set_exception_handler(lambda _, context: errors.append(context))
        if request.param == "tasks in Python":
            loop.set_task_factory(lambda loop, work, **rest: asyncio.tasks._PyTask(work, loop=loop, **rest))
            if sys.version_info >= (3, 14):  # where the current_task in C no longer sees them
                for module in (asyncio, asyncio.tasks):
                    monkeypatch.setattr(module, "current_task", asyncio.tasks._py_current_task)
        elif request.param == "eager tasks":
            loop.set_task_factory(asyncio.eager_task_factory)
        yield loop
    assert not errors


async def paused_front() -> ex.AsyncLLM:
    front = ex.AsyncLLM(engine("cpu"))
    await front.pause()
    return front


def on_a_paused_stream(test: Test) -> Callable[[asyncio.AbstractEventLoop], None]:
    async def main() -> None:
        async with await paused_front() as front:
            await test(front, await front.submit(PROMPT, PARAMS))

    def run(loop: asyncio.AbstractEventLoop) -> None:
        loop.run_until_complete(asyncio.wait_for(main(), 60))

    return run


async def read(stream: ex.AsyncStream) -> list[ex.Piece]:
    return [piece async for piece in stream]


async def waiting(work: Awaitable[object]) -> asyncio.Future:
    task = asyncio.ensure_future(work)
    await asyncio.sleep(0)
    assert not task.done()
    return task


async def assert_nothing_was_lost(front: ex.AsyncLLM, stream: ex.AsyncStream) -> None:
    reader = await waiting(read(stream))
    await front.resume()
    assert await reader == expected()


def test_take_is_a_coroutine_function() -> None:
    assert inspect.iscoroutinefunction(ex.AsyncStream.take)


@on_a_paused_stream
async def test_cancelling_reaches_only_its_own_reader(front: ex.AsyncLLM, stream: ex.AsyncStream) -> None:
    async def why_cancelled() -> tuple[object, ...]:
        with pytest.raises(asyncio.CancelledError) as raised:
            await stream.take()
        return raised.value.args

    other, reader = await waiting(stream.take()), await waiting(why_cancelled())
    assert "pending" in repr(reader) and reader.get_stack()
    assert reader.cancel("enough") and reader.cancel("enough") and not reader.done()
    assert await reader == ("enough",)
    assert not other.done() and other.cancel()
    await asyncio.wait([other])
    assert other.cancelled()
    await assert_nothing_was_lost(front, stream)


@on_a_paused_stream
async def test_a_reader_may_be_cancelled_before_it_waits(front: ex.AsyncLLM, stream: ex.AsyncStream) -> None:
    asyncio.current_task().cancel()
    with pytest.raises(asyncio.CancelledError):
        await stream.take()
    await assert_nothing_was_lost(front, stream)


@on_a_paused_stream
async def test_a_reader_may_cancel_those_that_the_same_step_wakes(
    front: ex.AsyncLLM, stream: ex.AsyncStream
) -> None:
    async def first() -> list[ex.Piece]:
        piece = await anext(stream)
        for task in later:
            task.cancel()
        return [piece, *await read(stream)]

    second = await front.submit(PROMPT, PARAMS)
    reader, later = await waiting(first()), [await waiting(each.take()) for each in (stream, second)]
    await front.resume()
    assert await reader == await read(second) == expected()
    await asyncio.wait(later)  # if all the pieces came at once, they have had no turn yet
    assert all(task.cancelled() for task in later)


@on_a_paused_stream
async def test_wait_for_times_out_or_returns(front: ex.AsyncLLM, stream: ex.AsyncStream) -> None:
    for seconds in (0, 0.01):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(stream.take(), seconds)
    reader = await waiting(asyncio.wait_for(read(stream), 60))
    await front.resume()
    assert await reader == expected()


@needs_3_11
@on_a_paused_stream
async def test_a_timeout_leaves_its_task_uncancelled(front: ex.AsyncLLM, stream: ex.AsyncStream) -> None:
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(60), asyncio.timeout(0.01):
            await stream.take()
    assert not asyncio.current_task().cancelling()
    await assert_nothing_was_lost(front, stream)


@needs_3_11
@on_a_paused_stream
async def test_a_task_group_that_fails_cancels_its_readers(
    front: ex.AsyncLLM, stream: ex.AsyncStream
) -> None:
    async def fail() -> None:
        await asyncio.sleep(0.01)
        raise KeyError

    with pytest.raises(Exception, match="TaskGroup") as raised:
        async with asyncio.TaskGroup() as group:
            reader, _ = group.create_task(stream.take()), group.create_task(fail())
            await stream.take()
    assert [type(error) for error in raised.value.exceptions] == [KeyError] and reader.cancelled()
    await assert_nothing_was_lost(front, stream)


@on_a_paused_stream
async def test_each_reader_wakes_in_its_own_task_and_context(front: ex.AsyncLLM, _: ex.AsyncStream) -> None:
    async def count(stream: ex.AsyncStream, start: int) -> int:
        task = asyncio.current_task()
        number.set(start)
        with suppress(asyncio.CancelledError):
            await stream.take()
        async for _ in stream:
            assert asyncio.current_task() is task
            number.set(number.get() + 1)
        return number.get()

    number = contextvars.ContextVar("number", default=None)
    readers = [await waiting(count(await front.submit(PROMPT, PARAMS), start)) for start in (0, 100)]
    for reader in readers:
        reader.cancel()
    await asyncio.sleep(0)
    await front.resume()
    assert await asyncio.gather(*readers) == [PARAMS.max_tokens, 100 + PARAMS.max_tokens]
    assert number.get() is None


@on_a_paused_stream
async def test_a_reader_may_be_traced(front: ex.AsyncLLM, stream: ex.AsyncStream) -> None:
    """As in a debugger. The interpreter then takes another way through `await`."""

    def trace(*_: object) -> object:
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        await assert_nothing_was_lost(front, stream)
    finally:
        sys.settrace(before)


@on_a_paused_stream
async def test_pieces_may_come_before_the_task_hears_of_the_wait(
    front: ex.AsyncLLM, stream: ex.AsyncStream
) -> None:
    """As under a library that steps coroutines itself."""
    take, woken = stream.take(), asyncio.Event()
    future = take.send(None)
    assert asyncio.isfuture(future) and not future.done()
    await front.resume()
    await front.generate(PROMPT, PARAMS)
    future.add_done_callback(lambda _: woken.set(), context=contextvars.copy_context())
    await woken.wait()
    with pytest.raises(StopIteration) as returned:
        take.send(None)
    assert returned.value.value == expected()


@on_a_paused_stream
async def test_a_callback_without_a_context_gets_its_callers(
    front: ex.AsyncLLM, stream: ex.AsyncStream
) -> None:
    number, seen = contextvars.ContextVar("number", default=None), asyncio.Queue()
    with closing(stream.take()) as take:
        future = take.send(None)
    for value, options in enumerate([{}, {"context": None}]):
        number.set(value)
        future.add_done_callback(lambda _: seen.put_nowait(number.get()), **options)
    for options in ({"context": 1}, {"other": contextvars.Context()}):
        with pytest.raises(TypeError):
            future.add_done_callback(print, **options)
    await front.resume()
    assert [await seen.get(), await seen.get()] == [0, 1]


@on_a_paused_stream
async def test_another_event_loop_may_not_wait(front: ex.AsyncLLM, stream: ex.AsyncStream) -> None:
    with pytest.raises(RuntimeError, match="different loop"):
        await asyncio.to_thread(asyncio.run, stream.take())
    await assert_nothing_was_lost(front, stream)


@on_a_paused_stream
async def test_a_stream_keeps_a_reader_only_while_it_waits(_: ex.AsyncLLM, stream: ex.AsyncStream) -> None:
    reader = weakref.ref(await waiting(stream.take()))
    gc.collect()
    reader().cancel()
    await asyncio.sleep(0)
    gc.collect()
    assert reader() is None


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt])
def test_a_reader_that_exits_strands_nobody(
    loop: asyncio.AbstractEventLoop, kind: type[BaseException]
) -> None:
    async def leave(stream: ex.AsyncStream) -> None:
        await stream.take()
        raise kind

    async def begin() -> tuple[ex.AsyncLLM, list[asyncio.Future]]:
        front = await paused_front()
        first, second = [await front.submit(PROMPT, PARAMS) for _ in range(2)]
        return front, [await waiting(work) for work in (leave(first), read(first), read(second))]

    front, (leaver, sharer, other) = loop.run_until_complete(begin())
    abort = loop.create_task(front.abort_all())
    with pytest.raises(kind):
        loop.run_until_complete(abort)
    loop.run_until_complete(asyncio.wait([abort, sharer, other], timeout=60))
    assert isinstance(leaver.exception(), kind) and abort.done()
    assert sharer.result() == [] and [piece.finish_reason for piece in other.result()] == ["abort"]
    loop.run_until_complete(front.close())


def test_an_event_loop_that_holds_a_stream_can_be_collected() -> None:
    async def keep_a_stream() -> None:
        async with ex.AsyncLLM(engine("cpu")) as front:
            asyncio.get_running_loop().stream = await front.submit(PROMPT, PARAMS)

    with closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(keep_a_stream())
    loop = weakref.ref(loop)
    until(lambda: gc.collect() >= 0 and loop() is None)


def test_a_finaliser_may_read_a_stream_that_is_being_read() -> None:
    class Reads:
        def __del__(self) -> None:
            try:
                if armed and armed.pop():  # once, or its own pieces' finalisers would read first
                    streams[1].take().send(None)
            except StopIteration as returned:
                inner.extend(returned.value)

    async def main() -> list[ex.Piece]:
        async with ex.AsyncLLM(llm) as front:
            streams.extend([await front.submit(PROMPT, params) for _ in range(2)])
            await front.generate(PROMPT, sampled(params.max_tokens + 1))
        for piece in await streams[0].take():
            piece.error = Reads()
        armed.append(True)
        return await streams[1].take()  # which uses those pieces again

    llm, params, streams, armed, inner = engine("cpu"), sampled(40), [], [], []
    whole = [copy.copy(piece) for piece in llm.stream(PROMPT, params)]
    assert asyncio.run(main()) + inner == whole and inner


class NestedLoop(asyncio.SelectorEventLoop):
    """A task may run it, as with nest_asyncio in a notebook."""

    def __init__(self) -> None:
        super().__init__()
        self._ready = self.Ready()

    class Ready(deque):
        def popleft(self) -> asyncio.Handle:  # an inner turn may have run the handles of the outer one
            return super().popleft() if self else asyncio.Handle(int, (), asyncio.get_running_loop())

    def block_on(self, work: Awaitable[object]) -> object:
        outer, inner = asyncio.current_task(), asyncio.ensure_future(asyncio.wait_for(work, 20))
        asyncio._leave_task(self, outer)
        while not inner.done():
            self._run_once()
        asyncio._enter_task(self, outer)
        return inner.result()


@pytest.mark.parametrize("woken_by", ["resume", "abort_all"])
def test_a_reader_may_run_its_event_loop(woken_by: str) -> None:
    async def block(stream: ex.AsyncStream, others: Awaitable[object]) -> object:
        await anext(stream)
        return loop.block_on(others)

    async def main() -> list[ex.Piece]:
        async with await paused_front() as front:
            first, second = [await front.submit(PROMPT, PARAMS) for _ in range(2)]
            reader = await waiting(read(second))
            blocker = await waiting(block(first, asyncio.gather(reader, getattr(front, woken_by)())))
            return (await blocker)[0]

    with closing(NestedLoop()) as loop:
        errors = []
        loop.set_exception_handler(lambda _, context: errors.append(context))
        pieces = loop.run_until_complete(main())
    assert not errors
    assert pieces == expected() if woken_by == "resume" else pieces[0].finish_reason == "abort"
