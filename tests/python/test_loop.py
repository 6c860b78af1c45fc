"""One rank's loop: who runs what, in which order, and how it ends."""

import _thread
import asyncio
import gc
import itertools
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from engine_support import assert_idle, complete, engine, folder, sampled, text
from server_support import until
from test_process import python

import expertly as ex

PROMPT = text(20)


class Watcher:
    """Lets every token through, and tells a function of each."""

    def __init__(self, accept):
        self.accept = accept

    def mask(self):
        return np.full(9, -1, np.int32)


class Gate(Watcher):
    """Holds the loop in the middle of a step, until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()
        super().__init__(lambda token: self.reached.set() or self.opened.wait(60))


@pytest.fixture
def ctrl_c():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield _thread.interrupt_main
    signal.signal(signal.SIGINT, earlier)


def test_one_thread_takes_every_step_whoever_asks():
    llm, threads = engine("cpu"), set()
    params = sampled(3, matcher=lambda: Watcher(lambda token: threads.add(threading.current_thread())))

    async def main():
        async with ex.AsyncLLM(llm) as front:
            await front.generate(PROMPT, params)
            await front.call(llm.generate, PROMPT, params)

    asyncio.run(main())
    list(llm.stream(PROMPT, params))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: llm.generate(PROMPT, params), range(2)))
    assert [thread.name for thread in threads] == ["expertly-engine"]


@pytest.mark.parametrize("draft", [None, "lookup"])
@pytest.mark.parametrize(
    "changes", [{}, {"skip_special_tokens": False}, {"allowed_token_ids": [97, 195, 169]}]
)
def test_tokens_taken_in_runs_equal_those_taken_one_by_one(draft, changes):
    llm = engine("cpu", draft=draft, draft_tokens=draft and 3)
    prompts = [PROMPT, [1], [2], [3]]
    params = [sampled(count, return_experts=True, **changes) for count in (300, 130, 2, 1)]

    async def main():
        async with ex.AsyncLLM(llm) as front:
            return await front.generate(prompts, params)

    for ours, judge in zip(llm.generate(prompts, params), asyncio.run(main()), strict=True):
        (ours,), (judge,) = ours.outputs, judge.outputs
        for name in ("text", "token_ids", "logprobs", "weight_versions", "finish_reason"):
            assert getattr(ours, name) == getattr(judge, name)
        assert np.array_equal(ours.experts, judge.experts)


def test_a_batch_that_is_aborted_keeps_its_tokens():
    llm = engine("cpu")
    expected, gate, counted = complete(llm, PROMPT, sampled(200)), Gate(), []
    late = Watcher(lambda token: counted.append(token) or len(counted) < 5 or gate.accept(token))
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(llm.generate, [PROMPT] * 2, [sampled(200), sampled(200, matcher=late)])
        assert gate.reached.wait(60)
        llm._dispatcher.post(llm.pause)
        gate.opened.set()
        output = batch.result()[0].outputs[0]
    count = len(output.token_ids)
    assert output.finish_reason == "abort" and count >= 5
    assert (output.token_ids, output.logprobs) == (expected.token_ids[:count], expected.logprobs[:count])
    assert output.text == llm.tokenizer.decode(output.token_ids)


def test_closing_a_stream_waits_for_no_step():
    """The garbage collector may close it on a thread that the step is waiting for."""
    llm, gate = engine("cpu"), Gate()
    pieces = llm.stream(PROMPT, sampled(200))
    next(pieces)
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(complete, llm, PROMPT, sampled(2, matcher=gate))
        assert gate.reached.wait(60)
        pieces.close()
        assert not batch.done()
        gate.opened.set()
    assert_idle(llm)


def test_ctrl_c_withdraws_a_call_that_waits_its_turn(ctrl_c):
    llm, gate = engine("cpu"), Gate()
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(complete, llm, PROMPT, sampled(5, matcher=gate))
        assert gate.reached.wait(60)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, ctrl_c).start()
            llm.sleep()
        gate.opened.set()
        assert batch.result() == complete(llm, PROMPT, sampled(5))


@pytest.mark.parametrize("method", ["generate", "stream"])
def test_ctrl_c_withdraws_requests_that_wait_their_turn(ctrl_c, method):
    llm, gate = engine("cpu"), Gate()

    def interrupt():
        until(lambda: llm._dispatcher._queues[os.getpid()].qsize() >= 2)  # the submission, and the wait
        ctrl_c()
        until(llm._dispatcher._abandoned.__len__)
        gate.opened.set()

    with ThreadPoolExecutor(2) as pool:
        pool.submit(complete, llm, PROMPT, sampled(5, matcher=gate))
        assert gate.reached.wait(60)
        with pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt)
            list(getattr(llm, method)(PROMPT))
    llm.flush_cache()
    assert_idle(llm)
    assert llm.stats().generated_tokens == 5


def test_ctrl_c_spares_the_streams_that_share_the_step(ctrl_c):
    llm = engine("cpu")
    bystander = llm.stream(PROMPT, sampled(100))
    pieces = [next(bystander)]
    signals = [ctrl_c]
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPT, sampled(200, matcher=Watcher(lambda token: signals and signals.pop()())))
    assert [piece.token_id for piece in (*pieces, *bystander)] == complete(
        llm, PROMPT, sampled(100)
    ).token_ids
    assert_idle(llm)


def test_ctrl_c_ends_a_refit_from_files_and_waits_for_that(ctrl_c, monkeypatch):
    llm, heard = engine("cpu"), threading.Event()
    llm._progress = lambda done, total: ctrl_c() or heard.wait(60)
    monkeypatch.setattr("expertly.llm.Event", lambda: heard)
    with pytest.raises(KeyboardInterrupt):
        llm.refit_from(folder(1))
    llm.refit().abandon()  # so the other is over
    assert llm.weight_version == 0


def test_commands_wait_for_a_caller_that_has_borrowed_the_idle_engine():
    llm, order = engine("cpu"), []
    until(lambda: llm._dispatcher._idle)

    def work():
        llm._dispatcher.post(lambda: order.append("command"))
        until(llm._dispatcher._pending.__len__)
        order.append((threading.current_thread(), llm.stats().running))

    llm._borrow(work)
    llm.flush_cache()
    assert order == [(threading.current_thread(), 0), "command"]


def test_a_failed_step_is_raised_to_its_caller_alone(monkeypatch):
    llm = engine("cpu")
    bystander, dispatcher = llm.stream(PROMPT, sampled()), llm._dispatcher
    next(bystander)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(dispatcher, "step", lambda: dispatcher._hand_out(lambda: 1 / 0))
        llm.generate(PROMPT)
    assert [piece.finish_reason for piece in bystander] == ["error"]
    assert complete(llm, PROMPT, sampled()).finish_reason == "length"


def test_the_engine_goes_with_its_last_user_and_no_sooner():
    gc.disable()
    try:
        llm = engine("cpu")
        llm.generate(PROMPT)
        with pytest.raises(ex.Error):
            llm.logits([])
        loop, thread = weakref.ref(llm._dispatcher), llm._dispatcher._thread
        pieces = llm.stream(PROMPT, sampled(5))
        del llm
        next(pieces), next(pieces)
        assert thread.is_alive()
        del pieces
        assert loop() is None and not thread.is_alive()
    finally:
        gc.enable()


EXIT = """
import atexit, sys, expertly as ex
atexit.register(lambda: print(len(llm.generate([1], params)[0].outputs[0].token_ids)))
llm, params = ex.LLM(sys.argv[1], "cpu", max_context=64), ex.SamplingParams(8, ignore_eos=True)
left_open = llm.stream([1], params)
next(left_open)
"""


def test_an_exit_handler_may_generate_and_a_stream_may_stay_open():
    ended = python(EXIT, folder())
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "8\n", "")


JOINS = """
import atexit, sys, threading, numpy as np, expertly as ex
started, exiting = threading.Event(), threading.Event()
atexit.register(lambda: (exiting.set(), thread.join(20), print(thread.is_alive())))

class Held:
    mask = lambda self: np.full(9, -1, np.int32)
    accept = lambda self, token: started.set() or exiting.wait()

llm, params = ex.LLM(sys.argv[1], "cpu", max_context=64), ex.SamplingParams(8, ignore_eos=True, matcher=Held)
thread = threading.Thread(target=llm.generate, args=([1], params), daemon=True)
thread.start()
started.wait()
"""


def test_an_exit_handler_may_join_a_thread_that_generates():
    ended = python(JOINS, folder())
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "False\n", "")


FORKS = """
import os, sys, expertly as ex
llm = ex.LLM(sys.argv[1], "cpu", max_context=64)
for _ in range(4):
    for piece in llm.stream([1], ex.SamplingParams(50, ignore_eos=True)):
        break
    if not (child := os.fork()):
        os._exit(len(llm.logits([1, 2, 3])))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), end="")
"""


def test_a_fork_inherits_no_stream_that_was_closed():
    assert python(FORKS, folder()).stdout == "3333"


@pytest.mark.parametrize("method", ["pause", "generate"])
def test_a_matcher_that_calls_the_engine_keeps_the_order_of_other_tokens(method):
    llm, counter = engine("cpu"), itertools.count()
    expected = complete(llm, text(9), sampled(10)).token_ids

    def accept(token):
        if next(counter) == 2:
            llm.pause("in_place") if method == "pause" else llm.generate([1, 2], sampled(3))
            llm.resume()

    params = [sampled(10, matcher=Watcher(accept)), sampled(10, logprobs=1)]
    watched, other = (result.outputs[0] for result in llm.generate([PROMPT, text(9)], params))
    assert (watched.finish_reason, other.token_ids) == ("length", expected)


def test_a_matcher_that_pauses_leaves_nobody_waiting():
    llm = engine("cpu")
    with pytest.raises(ex.Error, match="paused the engine"):
        llm.generate(PROMPT, sampled(5, matcher=Watcher(lambda token: llm.pause("in_place"))))
    llm.resume()
    assert complete(llm, PROMPT, sampled(5)).finish_reason == "length"
