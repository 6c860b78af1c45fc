"""What happens to a request before the engine sees it: checks, limits and threads."""

import asyncio
import dataclasses
import inspect
import os
import threading

import numpy as np
import pytest
from engine_support import engine, folder, sampled

import expertly as ex
from expertly.offload import MEDIUM, SMALL, offload
from expertly.text import ContextOverflow

ARRAYS = [np.array([1, 2]), np.array([]), np.array(["a", "b"]), np.ones((2, 2), bool)]
LISTS = {"stop_token_ids", "keep_token_ids", "allowed_token_ids"}


@pytest.fixture(scope="module")
def llm():
    return engine("cpu")


@pytest.mark.parametrize("name", sorted({f.name for f in dataclasses.fields(ex.SamplingParams)} - LISTS))
def test_an_array_for_a_scalar_sampling_option_is_named(name):
    for array in ARRAYS:
        with pytest.raises(ex.Error, match=name):
            ex.SamplingParams(**{name: array})


@pytest.mark.parametrize("name", inspect.signature(ex.LLM).parameters)
def test_an_array_for_an_engine_option_is_refused(name):
    for array in ARRAYS:
        with pytest.raises(ex.Error):
            ex.LLM(**{"model": folder(), "device": "cpu"} | {name: array})


@pytest.mark.parametrize("method", ["pause", "sleep", "wake", "refit", "expert_load"])
def test_an_array_for_a_methods_option_is_refused(method, llm):
    for array in ARRAYS:
        with pytest.raises(ex.Error):
            getattr(llm, method)(array)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logprobs_mode", "raw_logits"),
        ("max_logprobs", 1025),
        ("max_logprobs", -2),
        ("return_ranks", "no"),
        ("allowed_token_ids", []),
        ("allowed_token_ids", [1.5]),
        ("allowed_token_ids", [2**40]),
        ("bad_words", "word"),
        ("bad_words", [""]),
        ("bad_words", ["a" * 20_000]),
        ("regex", 3),
        ("choice", "ab"),
        ("choice", []),
        ("reasoning", True),
        ("thinking_token_budget", -2),
        ("cache_salt", 3),
        ("cache_salt", "a" * 1025),
    ],
    ids=lambda value: f"{value!s:.20}",
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(ex.Error, match=name):
        ex.SamplingParams(**{name: value})


def test_every_way_to_overflow_the_context_has_one_type(llm):
    most = llm.max_context
    for prompt in ("a" * most, "a" * (most + 1), "a" * 2_000_000, [1] * most, np.ones(most + 1, int)):
        with pytest.raises(ContextOverflow, match=str(most)):
            llm.generate(prompt)
    with pytest.raises(ContextOverflow):
        llm.chat([{"role": "user", "content": "a" * 2_000_000}])
    assert llm.generate([1] * most, sampled(0))[0].outputs[0].finish_reason == "length"


def test_a_chat_template_replaces_the_models():
    template = "{{ messages[0].content }}!"
    assert engine("cpu", chat_template=template).chat_prompt([{"role": "user", "content": "a"}]) == list(
        b"a!"
    )
    with pytest.raises(ex.Error, match="chat_template"):
        engine("cpu", chat_template=template, random_weights=True)


def test_a_tokenizer_can_be_given_later(llm):
    bare = engine("cpu", random_weights=True)
    bare.tokenizer = llm.tokenizer
    assert bare.generate("Hi", sampled(1))[0].prompt_token_ids == list(b"Hi")


def test_large_submissions_never_hold_up_a_small_one(llm, monkeypatch):
    release, encode = threading.Event(), llm.tokenizer.encode

    def slow_if_long(text, *args, **options):
        return encode(text, *args, **options) if len(text) < SMALL or release.wait(60) else []

    async def main():
        async with ex.AsyncLLM(llm) as front:
            sizes = [SMALL, MEDIUM] * 20
            large = [asyncio.ensure_future(front.submit("a" * size)) for size in sizes]
            try:
                await asyncio.sleep(0)
                (result,) = await asyncio.wait_for(front.generate("Hi", sampled(1)), 30)
                assert len(result.outputs[0].token_ids) == 1
                assert await offload(10, len, "ab") == 2
                assert not any(task.done() for task in large)
            finally:
                release.set()
            errors = await asyncio.gather(*large, return_exceptions=True)
            assert all(isinstance(error, ContextOverflow) for error in errors)

    monkeypatch.setattr(llm.tokenizer, "encode", slow_if_long)
    asyncio.run(main())


def test_a_stream_refuses_to_cancel_a_prompt_that_it_lacks(llm):
    async def main():
        async with ex.AsyncLLM(llm) as front:
            with await front.submit("Hi") as stream:
                for index in (1, -1, ARRAYS[0]):
                    with pytest.raises(ex.Error, match="index"):
                        stream.cancel(index)

    asyncio.run(main())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_async_engine_says_that_its_thread_did_not_survive_a_fork(llm):
    async def main():
        async with ex.AsyncLLM(llm) as front:
            if child := os.fork():
                return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            try:
                front.submit("Hi").send(None)
            except ex.Error as error:
                os._exit(0 if "fork" in str(error) else 1)
            finally:
                os._exit(2)

    assert asyncio.run(main()) == 0
