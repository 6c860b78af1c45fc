"""Streams of an engine with ranks, whose readers take most tokens from the socket themselves."""

import asyncio
import gc
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import pytest
from engine_support import assert_idle, complete, sampled
from server_support import until
from test_process import python
from tiny_models import save, tiny_model
from tiny_tokenizers import write_byte_tokenizer

import expertly as ex

pytest.importorskip("expertly._gloo")

LONG = 100_000  # tokens, which take far longer than any test


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny_model("qwen3_moe", max_position_embeddings=2 * LONG)
    return write_byte_tokenizer(save(model, tmp_path_factory.mktemp("long")))


def engine(folder):
    return ex.LLM(folder, "cpu", ranks=2, batch_invariant=True, max_context=2 * LONG, cache_tokens=2 * LONG)


@pytest.fixture(scope="module")
def llm(folder):
    return engine(folder)


def ids(pieces):
    return [piece.token_id for piece in pieces]


def test_readers_of_every_kind_share_the_steps(llm):
    def streamed(prompt, params):
        return ids(llm.stream([prompt], params))

    def with_calls(prompt, params):
        return [piece.token_id for piece in llm.stream([prompt], params) if llm.stats()]

    def on_the_loops_thread(prompt, params):
        return llm._call(streamed, prompt, params)

    def awaited(prompt, params):
        async def main():
            async with ex.AsyncLLM(llm) as front:
                pieces, before = [], front.stats.generated_tokens
                async for piece in await front.submit([prompt], params):
                    pieces.append(piece)
                    assert front.stats.generated_tokens >= before + len(pieces)
                return ids(pieces)

        return asyncio.run(asyncio.wait_for(main(), 120))

    readers = [streamed, streamed, awaited, streamed, with_calls, awaited, on_the_loops_thread, streamed]
    cases = [([number], sampled(20 + 9 * number, seed=number)) for number in range(len(readers))]
    expected = [complete(llm, *case).token_ids for case in cases]
    with ThreadPoolExecutor(4) as threads:
        runs = [threads.submit(read, *case) for read, case in zip(readers, cases, strict=True)]
        assert [run.result(120) for run in runs] == expected
    assert_idle(llm)


def test_a_stream_that_its_own_thread_pauses_says_so_and_loses_nothing(llm):
    expected, pieces = complete(llm, [1], sampled(60)).token_ids, []
    stream = llm.stream([1], sampled(LONG))
    pieces += islice(stream, 10)
    llm.pause("retract")
    llm.resume()
    pieces += islice(stream, len(expected) - 10)
    assert ids(pieces) == expected
    llm.pause("in_place")
    with pytest.raises(ex.Error, match="this thread paused"):
        list(stream)
    llm.resume()
    assert_idle(llm)


def test_a_command_that_came_while_another_took_steps_is_not_forgotten(llm):
    carried_out = threading.Event()

    def take_steps():
        llm._dispatcher.post(carried_out.set)
        complete(llm, [1], sampled(40))

    with closing(llm.stream([1], sampled(LONG, logit_bias={97: 100}))) as stream:
        assert ids(islice(stream, 3)) == [97] * 3  # so none of its later tokens needs the loop
        llm._call(take_steps)
        assert carried_out.wait(60)


def test_the_streams_of_an_event_loop_that_has_closed_are_aborted(llm):
    async def main():
        front = ex.AsyncLLM(llm)
        stream = await front.submit([1], sampled(LONG, logit_bias={97: 100}))  # which never needs the loop
        await anext(stream), await anext(stream)
        return weakref.ref(front), stream.results[0].outputs[0]

    front, output = asyncio.run(main())
    until(lambda: output.finish_reason)  # with no command, which would wake the loop
    assert output.finish_reason == "abort"
    until(lambda: gc.collect() >= 0 and front() is None)
    assert_idle(llm)


def test_a_reader_that_waits_hears_of_a_dead_rank(folder):
    llm = engine(folder)
    stream = llm.stream([1], sampled(LONG))
    assert len(list(islice(stream, 10))) == 10
    os.kill(llm.ranks[0].pid, signal.SIGKILL)
    with pytest.raises(ex.DeviceError, match="rank 0 died"):
        list(stream)


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_those_who_wait_behind_a_pause_hear_of_a_dead_rank(folder, mode):
    llm = engine(folder)
    stream = llm.stream([1], sampled(LONG))
    next(stream)
    with ThreadPoolExecutor() as threads:
        waits = [threads.submit(list, stream), threads.submit(llm.generate, [2], sampled(LONG))]
        until(lambda: llm.stats().running == 2)
        llm.pause(mode)
        waits.append(threads.submit(llm.generate, [3], sampled(LONG)))
        until(lambda: len(llm._dispatcher._running) == 3)
        os.kill(llm.ranks[1].pid, signal.SIGKILL)
        for wait in waits:
            assert "rank 1 died" in str(wait.exception(30))
        assert "rank 1 died" in str(threads.submit(llm.generate, [4]).exception(30))


START = f"""
import os, signal, sys, threading, expertly as ex
from itertools import islice
room = dict(max_context={2 * LONG}, cache_tokens={2 * LONG})
llm = ex.LLM(sys.argv[1], "cpu", ranks=2, batch_invariant=True, **room)
def params(tokens={LONG}):
    return ex.SamplingParams(tokens, ignore_eos=True, temperature=1.0, seed=1)
expected = llm.generate([1], params(60))[0].outputs[0].token_ids
def read(stream, count):
    return [piece.token_id for piece in islice(stream, count)]
"""
CTRL_C = """
signal.signal(signal.SIGINT, signal.default_int_handler)
bystander, stream = llm.stream([1], params()), llm.stream([1], params())
head = read(bystander, 5)
try:
    read(stream, 5)
    threading.Timer(0.02, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    list(stream)
except KeyboardInterrupt:
    print(head + read(bystander, 55) == expected and llm.stats().running == 1)
"""
FORK = """
stream = llm.stream([1], params())
head = read(stream, 5)
if not (child := os.fork()):
    try:
        list(stream)
    except ex.Error as error:
        os._exit("fork" not in str(error))
    os._exit(1)
print(os.waitpid(child, 0)[1] == 0 and head + read(stream, 55) == expected)
"""
EXIT = """
import time
class Slow:  # it keeps the interpreter exiting for longer than a reader sleeps
    def __del__(self, sleep=time.sleep):
        sleep(0.5)
def reader():
    stream = llm.stream([1], params())
    read(stream, 5)
    begun.wait()
    for _ in stream:
        pass
sys.slow, begun, threading.excepthook = Slow(), threading.Barrier(3), lambda _: None
for _ in range(2):
    threading.Thread(target=reader, daemon=True).start()
begun.wait()
print(True)
"""


@pytest.mark.parametrize("script", [CTRL_C, FORK, EXIT], ids=["ctrl-c", "fork", "exit"])
def test_a_process_may_be_interrupted_fork_or_exit_while_it_streams(script, folder):
    ended = python(START + script, folder, PYTHONWARNINGS="ignore")
    assert (ended.returncode, ended.stdout) == (0, "True\n"), ended.stderr
