"""The asyncio front: streams, cancellation and control between steps."""

import asyncio
import copy
import functools
import gc
import random
import weakref

import pytest
from engine_support import assert_idle, complete, engine, folder, sampled, text
from server_support import until

import expertly as ex

PROMPT = text(70)


def in_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 300))

    return run


@in_a_loop
async def test_pieces_add_up_to_what_generate_gives(device):
    llm, params = engine(device), sampled(20, n=2, logprobs=2, prompt_logprobs=0)
    expected = llm.generate(["Hello", PROMPT], params)
    async with ex.AsyncLLM(llm) as front:
        stream = await front.submit(["Hello", PROMPT], params)
        pieces = [piece async for piece in stream]
        assert stream.results == expected == await front.generate(["Hello", PROMPT], params)
        assert await stream.take() == []
        assert front.stats.generated_tokens == 3 * 80
    own = [piece for piece in pieces if (piece.index, piece.choice) == (1, 1)]
    output = expected[1].outputs[1]
    assert "".join(piece.text for piece in own) == output.text
    assert [piece.top_logprobs for piece in own] == output.top_logprobs
    with pytest.raises(ex.Error, match="closed"):
        await front.generate(PROMPT)


@in_a_loop
async def test_only_pieces_that_a_reader_has_let_go_are_used_again():
    llm, kept = engine("cpu"), []
    async with ex.AsyncLLM(llm) as front:
        for seed in range(4):
            params = sampled(100, n=12, seed=seed)
            expected = [copy.copy(piece) for piece in llm.stream([1], params)]
            stream = await front.submit([1], params)
            await front.generate([1], sampled(101))  # meanwhile, more pieces come than the engine keeps
            pieces = await stream.take()
            assert pieces == expected
            kept += zip(pieces[seed::7], expected[seed::7], strict=True)
            pieces[69].error = "the reader's own"
    assert all(piece == copied for piece, copied in kept)


@in_a_loop
async def test_readers_may_share_a_stream_and_give_up_waiting():
    llm = engine("cpu")
    expected = list(llm.stream(PROMPT, sampled()))
    async with ex.AsyncLLM(llm) as front:
        await front.pause()
        stream, pieces = await front.submit(PROMPT, sampled()), []

        async def read():
            async for piece in stream:
                pieces.append(piece)

        readers = [asyncio.create_task(read()) for _ in range(3)]
        await asyncio.sleep(0)
        readers.pop(1).cancel()
        await front.resume()
        await asyncio.gather(*readers)
    assert pieces == expected


@in_a_loop
async def test_an_event_loop_keeps_no_front_that_has_closed():
    async with ex.AsyncLLM(engine("cpu")) as front:
        await front.generate(PROMPT, sampled())
        descriptor = front._bell.fileno()
    assert not asyncio.get_running_loop().remove_reader(descriptor)


def test_a_reader_that_is_left_in_a_closed_event_loop_does_not_keep_the_front():
    async def leave_a_reader():
        front = ex.AsyncLLM(llm)
        await front.pause()
        stream = await front.submit(PROMPT, sampled())
        await asyncio.wait([asyncio.create_task(stream.take())], timeout=0)
        return weakref.ref(front)

    llm, loop = engine("cpu"), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)  # it would log that the task was pending
    front = loop.run_until_complete(leave_a_reader())
    loop.close()
    llm.flush_cache()  # after which the engine's thread finds the loop closed
    until(lambda: gc.collect() >= 0 and front() is None)


@in_a_loop
async def test_submissions_wait_while_paused_and_can_be_withdrawn(device):
    llm = engine(device)
    async with ex.AsyncLLM(llm) as front:
        await front.pause()
        await front.sleep(weights=True)
        kept, cancelled = [await front.submit(PROMPT, sampled()) for _ in range(2)]
        with pytest.raises(ex.Error, match="token id 999"):
            await front.submit([PROMPT, [999]])
        assert front.stats.waiting == 2
        cancelled.cancel()
        assert [piece.finish_reason async for piece in cancelled] == ["abort"]
        with pytest.raises(ex.Error, match="dropped the weights"):
            await front.resume()
        await front.wake()
        await front.refit_from(folder(1))
        await front.resume()
        assert {piece.weight_version async for piece in kept} == {1}
        assert kept.results[0].outputs[0] == complete(engine(device, seed=1), PROMPT, sampled())

        await front.pause()
        left = await front.submit(PROMPT)
    assert [piece.finish_reason async for piece in left] == ["abort"]
    assert_idle(llm)


@in_a_loop
async def test_clients_that_come_and_go_across_refits_get_a_fresh_engines_answers(device):
    llm, dice = engine(device, cache_tokens=384, step_tokens=40), random.Random(0)
    answers = []

    async def client(number):
        for turn in range(6):
            prompt, params = PROMPT[: dice.randint(1, 70)], sampled(dice.randint(1, 25), seed=number)
            task = asyncio.create_task(front.generate(prompt, params))
            if dice.random() < 0.25:
                await asyncio.sleep(dice.random() / 100)
                task.cancel()
            else:
                answers.append((prompt, params, (await task)[0].outputs[0]))
            if number == 0 and turn % 2:
                await front.pause(dice.choice(["abort", "retract"]))
                await front.refit_from(folder((llm.weight_version + 1) % 2))
                await front.resume()

    async with ex.AsyncLLM(llm) as front:
        await asyncio.gather(*map(client, range(10)))
        await front.call(assert_idle, llm)

    fresh = [engine(device, seed) for seed in range(2)]
    assert len({version for *_, output in answers for version in output.weight_versions}) > 1
    for prompt, params, output in answers:
        assert output.finish_reason == "abort" or len(output.token_ids) == params.max_tokens
        for version in set(output.weight_versions):
            start, count = output.weight_versions.index(version), output.weight_versions.count(version)
            again = complete(
                fresh[version % 2], prompt + output.token_ids[:start], sampled(count, seed=params.seed)
            )
            assert again.token_ids == output.token_ids[start : start + count]
            assert again.logprobs == output.logprobs[start : start + count]
