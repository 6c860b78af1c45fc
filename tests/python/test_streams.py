"""The way of most tokens to their reader, which is C++, judged by Python's way and by the tokenizer."""

import asyncio
import copy
import dataclasses
import pickle
import random

import numpy as np
import pytest
from engine_support import engine, sampled, text
from tiny_tokenizers import EOS

import expertly as ex
from expertly.request import Request

PROMPTS = [text(20), [1], "é"]
# Letters, the bytes of "é", "€" and "😀" in any order, a special token, and an id with no spelling.
ALPHABET = [*b"abc \n", *"é€😀".encode(), EOS, 270]
HOW_IT_RAN = {"queue_seconds": None, "cached_tokens": None}


def random_params(dice):
    stops = ["ab", "c\n", "é", " €", "cc c", "\ufffda\ufffd"]
    return sampled(
        dice.choice([1, 2, 40, 90]),
        seed=dice.randrange(1000),
        n=dice.choice([1, 2]),
        logprobs=dice.choice([None, 0]),
        logit_bias=dict.fromkeys(ALPHABET, 50),
        stop=dice.sample(stops, dice.choice([0, 0, 1, 2])),
        include_stop=dice.random() < 0.5,
        skip_special_tokens=dice.random() < 0.5,
        return_experts=dice.random() < 0.5,
    )


def by_completion(pieces):
    return sorted(pieces, key=lambda piece: (piece.index, piece.choice))


async def submitted(llm, params):
    async with ex.AsyncLLM(llm) as front:
        stream = await front.submit(PROMPTS, params)
        return [await anext(stream), *await stream.take(), *[piece async for piece in stream]], stream.results


@pytest.mark.parametrize("options", [{}, {"draft": "lookup", "draft_tokens": 3}, {"ranks": 2}], ids=str)
def test_every_reader_gets_what_the_long_way_gives(options, monkeypatch):
    if "ranks" in options:
        pytest.importorskip("expertly._gloo")
    llm, dice = engine("cpu", **options), random.Random(0)
    for _ in range(2 if "ranks" in options else 8):
        params = [random_params(dice) for _ in PROMPTS]
        with monkeypatch.context() as patch:
            patch.setattr(Request, "shortcut", lambda self: None)
            expected_pieces, expected = asyncio.run(submitted(llm, params))
        pieces, results = asyncio.run(submitted(llm, params))
        assert by_completion(pieces) == by_completion(expected_pieces)
        assert by_completion(llm.stream(PROMPTS, params)) == by_completion(expected_pieces)
        for ours in (results, llm.generate(PROMPTS, params)):
            for result, judge, own in zip(ours, expected, params, strict=True):
                for output, right in zip(result.outputs, judge.outputs, strict=True):
                    np.testing.assert_equal(vars(output) | HOW_IT_RAN, vars(right) | HOW_IT_RAN)
                    if not own.stop:
                        assert output.text == llm.tokenizer.decode(output.token_ids, own.skip_special_tokens)


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_only_a_streams_first_and_last_tokens_take_the_long_way(has_tokenizer, monkeypatch):
    llm, added, add = engine("cpu"), [], Request.add
    llm.tokenizer = llm.tokenizer if has_tokenizer else None
    params = sampled(60, logit_bias=dict.fromkeys([*b"a", *"€".encode()], 50), return_experts=True)
    first = list(llm.stream([1], params))  # which spells each token
    monkeypatch.setattr(Request, "add", lambda *args: added.append(None) or add(*args))
    assert list(llm.stream([1], params)) == first
    assert len(added) == 2
    assert any(piece.text for piece in first) == has_tokenizer


def test_a_piece_from_the_short_way_is_an_ordinary_one():
    llm, params = engine("cpu"), sampled(4, logit_bias={97: 100})
    piece = list(llm.stream([1], params))[2]
    logprob = llm.generate([1], params)[0].outputs[0].logprobs[2]
    made = ex.Piece(0, 97, "a", None, logprob=logprob, weight_version=0)
    assert type(piece) is ex.Piece and repr(piece) == repr(made)
    assert dataclasses.asdict(piece) == dataclasses.asdict(made)
    assert piece == made == pickle.loads(pickle.dumps(piece)) == copy.deepcopy(piece)
    piece.text = "b"
    assert piece == dataclasses.replace(made, text="b")


def test_a_piece_that_was_let_go_leaves_no_trace_and_one_that_is_kept_never_changes():
    llm, kept = engine("cpu"), {}
    expected = list(llm.stream([1], sampled(40)))
    for place, piece in enumerate(llm.stream([1], sampled(40))):
        assert piece == expected[place]
        if place % 7 == 0:
            kept[place] = piece
        else:
            piece.error = "scribbled"
            del piece.text
    assert kept == {place: expected[place] for place in range(0, 40, 7)}


def test_the_start_of_a_character_is_in_the_text_however_a_completion_ends() -> None:
    async def cut_short() -> tuple[list[ex.Piece], ex.Completion]:
        async with ex.AsyncLLM(llm) as front:
            stream = await front.submit([1], sampled(llm.max_context - 1, logit_bias=bias))
            pieces = [await anext(stream) for _ in range(3)]
            stream.cancel()
            return pieces + [piece async for piece in stream], stream.results[0].outputs[0]

    llm, bias = engine("cpu"), {"€".encode()[0]: 100}
    assert [piece.text for piece in llm.stream([1], sampled(3, logit_bias=bias))] == [
        "",
        "\ufffd",
        "\ufffd" * 2,
    ]
    pieces, output = asyncio.run(cut_short())
    assert "".join(piece.text for piece in pieces) == output.text == "\ufffd" * len(output.token_ids)
