"""`bench serve`, against a mock server on loopback."""

import asyncio
import json
import threading

import pytest
from aiohttp import web
from command_line import facts, output, refusal, run

from expertly.bench.serve import summarize
from expertly.bench.serve_client import Trace


class Mock:
    """Sends three tokens in a chunk, in writes that end in mid-line. `faults` is by request number."""

    def __init__(self):
        self.bodies, self.faults, self.key = [], {}, None
        self.barrier, self.waiting, self.full = 0, 0, asyncio.Event()

    async def models(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": {"message": "wrong key"}}, status=401)
        return web.json_response({"data": [{"id": "mock"}, {"id": "other"}]})

    async def complete(self, request):
        self.bodies.append(body := await request.json())
        fault = self.faults.get(len(self.bodies))
        if fault == "busy":
            return web.json_response({"error": {"message": "too\nbusy"}}, status=429)
        if self.barrier and len(self.bodies) > 1:
            self.waiting += 1
            if self.waiting == self.barrier:
                self.full.set()
            await self.full.wait()
        if fault == "silent":
            await asyncio.Event().wait()

        chat = request.path.endswith("chat/completions")
        choices = [{"delta": {"role": "assistant", "content": ""}}] if chat else []
        choices += [{"delta": {"content": "é"}} if chat else {"text": "é"}] * (body["max_tokens"] // 3)
        choices += [] if fault == "unfinished" else [{"finish_reason": "length"}]
        events = [json.dumps({"choices": [choice]}, ensure_ascii=False) for choice in choices]
        usage = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": body["max_tokens"]}}
        endings = {"uncounted": "{}", "garbled": "{", "odd": "[]", "error": '{"error": {"message": "oh"}}'}
        events += [endings.get(fault, json.dumps(usage)), "[DONE]"]
        data = "".join(f": a comment\r\ndata: {event}\r\n\r\n" for event in events).encode()

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for start in range(0, len(data), 43):
            await response.write(data[start : start + 43])
            await asyncio.sleep(0)
        if fault == "dropped":
            request.transport.close()
        return response


@pytest.fixture
def mock():
    mock, app, loop = Mock(), web.Application(), asyncio.new_event_loop()
    app.router.add_get("/v1/models", mock.models)
    app.router.add_post("/v1/{route:(chat/)?completions}", mock.complete)
    runner = web.AppRunner(app, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=512).start())
    mock.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    mock.command = ("bench", "serve", "--url", mock.url, "--output-tokens", 12, "--prompt-tokens", 5)
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield mock
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.mark.parametrize("prompts", ["ids", "text", "chat"])
def test_tokens_are_counted_from_usage(mock, prompts):
    figures = json.loads(output(*mock.command, "--streams", 2, "--prompts", prompts, "--json"))
    counts = [
        figures[key] for key in ("model", "requests", "failed", "prompt_tokens", "output_tokens", "chunks")
    ]
    assert counts == ["mock", 8, 0, 56, 96, 32]
    assert figures["output_tokens_per_s"] == pytest.approx(96 / figures["seconds"])

    sent = [body["messages"][0]["content"] if prompts == "chat" else body["prompt"] for body in mock.bodies]
    sent = sent if prompts == "ids" else [text.split() for text in sent]
    assert {len(prompt) for prompt in sent} == {5}
    assert len({prompt[0] for prompt in sent}) == 9


def test_what_is_sent(mock):
    options = "--model m --requests 1 --vocab-size 3 --temperature 0.5 --top-p 0.9 --top-k 4 --logprobs 0"
    assert "12 out in 4 chunks" in facts(*mock.command, *options.split(), "--extra", '{"seed": 1}')["tokens"]
    assert set(mock.bodies[-1].pop("prompt")) <= {0, 1, 2}
    common = {"max_tokens": 12, "stream": True, "stream_options": {"include_usage": True}}
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 4, "logprobs": 0, "ignore_eos": True, "seed": 1}
    assert mock.bodies[-1] == common | sampling | {"model": "m"}

    output(*mock.command, "--requests", 1, "--prompts", "chat", "--no-ignore-eos", "--logprobs", 2)
    del mock.bodies[-1]["messages"]
    assert mock.bodies[-1] == common | {
        "model": "mock",
        "temperature": 0,
        "logprobs": True,
        "top_logprobs": 2,
    }


def test_all_streams_run_at_once(mock):
    mock.barrier = 150  # more than aiohttp's default pool
    assert (
        "0 failed" in facts(*mock.command, "--streams", 150, "--requests", 150, "--timeout", 60)["requests"]
    )


def test_failures_are_counted_apart(mock):
    faults = ["busy", "busy", "unfinished", "uncounted", "garbled", "odd", "error", "dropped"]
    mock.faults = dict(enumerate(faults, 2))
    outcome = run(*mock.command, "--streams", 1, "--requests", 10, "--json")
    figures = json.loads(outcome.out)
    assert (outcome.status, outcome.err) == (1, "error: 8 of 10 requests failed\n")
    assert (figures["output_tokens"], len(figures["errors"])) == (24, 7)
    assert (
        figures["errors"].items() >= {"HTTP 429: too busy": 2, "oh": 1, "the stream had no usage": 1}.items()
    )


def test_a_silent_server(mock):
    mock.faults = {1: "silent"}
    assert "Timeout" in refusal(*mock.command, "--model", "m", "--timeout", 0.05)


def test_the_key(mock):
    mock.key = "secret"
    assert "HTTP 401: wrong key" in refusal(*mock.command)
    assert (
        facts(*mock.command, "--url", f"{mock.url}/v1/", "--api-key", "secret", "--streams", 1)["model"]
        == "mock"
    )


@pytest.mark.parametrize(
    ("option", "value"),
    [("--url", "no-scheme"), ("--prompts", "words"), ("--extra", "[]"), ("--extra", '{"n": 2}')],
)
def test_bad_options(mock, option, value):
    assert value.strip('{"n: }') in refusal(*mock.command, option, value)
    assert not mock.bodies


def timed(sizes, told):
    """A token every 10 ms from 1 s on, sent in chunks of these sizes."""
    trace, total = Trace(sent=0), 0
    for size in sizes:
        total += size
        usage = {"prompt_tokens": 1, "completion_tokens": total}
        choice = {"text": "", "logprobs": {"tokens": ["a"] * size} if told == "logprobs" else None}
        trace.add({"choices": [choice], "usage": usage if told == "usage" else None}, 1 + total / 100)
    trace.add({"choices": [{"text": "", "finish_reason": "length"}]}, 9)
    trace.add({"choices": [], "usage": usage}, 9)
    return trace


@pytest.mark.parametrize(
    ("sizes", "told"),
    [([4] * 4, None), ([4, 1, 9, 2], "usage"), ([4, 1, 9, 2], "logprobs"), ([4, 12], "usage")],
)
def test_chunks_of_several_tokens(sizes, told):
    figures = summarize([timed(sizes, told)], seconds=2)
    assert figures["output_tokens_per_s"] == 8
    assert figures["first_token_ms"] == pytest.approx({"p50": 1040, "p99": 1040})
    assert figures["between_tokens_ms"] == pytest.approx({"p50": 10, "p99": 10})


def test_chunks_that_arrive_together_share_their_wait():
    figures = summarize([Trace(0, [1] + [1.03] * 3 + [1.06] * 3, [None] * 7, output_tokens=7)], seconds=2)
    assert figures["between_tokens_ms"] == pytest.approx({"p50": 10, "p99": 10})
    assert figures["between_chunks_ms"] == pytest.approx({"p50": 0, "p99": 30})


def test_percentiles():
    traces = [Trace(0, [ms / 1000], [None], output_tokens=1) for ms in range(200, 0, -1)]
    figures = summarize(traces, seconds=1)
    assert figures["first_token_ms"] == pytest.approx({"p50": 100, "p99": 198})
    assert figures["between_tokens_ms"] is None
