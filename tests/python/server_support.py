"""A server on a thread of this process, and the plainest client for it."""

import asyncio
import http.client
import json
import re
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from typing import NamedTuple
from unittest import mock
from urllib.parse import urlsplit

import numpy as np
import openai
from tiny_models import VOCABULARY

import expertly as ex
from expertly.server.app import listening
from expertly.server.settings import Settings

NAME = "tiny"
ASK = [{"role": "user", "content": "Hi"}]


class Answer(NamedTuple):
    status: int
    body: object  # for a stream, the list of its events


def parse_events(text):
    if text.startswith("event: "):
        return _parse_named_events(text)
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [strict_json(event.removeprefix("data: ")) for event in events]


def _parse_named_events(text):
    *frames, rest = text.split("\n\n")
    names, data = zip(*(frame.split("\ndata: ") for frame in frames), strict=True)
    events = list(map(strict_json, data))
    assert (rest, list(names)) == ("", [f"event: {event['type']}" for event in events])
    return events


def strict_json(text):
    def refuse(name):
        raise AssertionError(f"{name} is not JSON")

    return json.loads(text, parse_constant=refuse)


def answer_of(response):
    text, kind = response.read().decode(), response.headers.get_content_type()
    parse = {"text/event-stream": parse_events, "application/json": strict_json}.get(kind, str)
    return Answer(response.status, parse(text))


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Client:
    def __init__(self, url, llm=None):
        self.url, self.llm = url, llm
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0, timeout=120)

    def send(self, path, body=None, headers=()):
        """The connection, whose reply is yet to be read. With no body, it is a GET."""
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, dict(headers))
        return connection

    def receive(self, connection):
        with closing(connection):
            return answer_of(connection.getresponse())

    def ask(self, path, body=None, headers=()):
        return self.receive(self.send(path, body, headers))

    def get(self, path):
        return self._body(self.ask(path))

    def post(self, path, **fields):
        return self._body(self.ask(path, fields))

    def refusal(self, path, status=400, **fields):
        answer = self.ask(path, fields)
        assert answer.status == status, answer
        assert answer.body["error"].keys() == {"message", "type", "param", "code"}
        return answer.body["error"]["message"]

    def wait_for_load(self, sequences):
        until(lambda: sum(self.get("/v1/loads")["loads"][0].values()) == sequences)

    def _body(self, answer):
        assert answer.status == 200, answer
        return answer.body


@contextmanager
def serving(llm, **settings):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    context = listening(llm, Settings(NAME, port=0, **settings))
    try:
        server = asyncio.run_coroutine_threadsafe(context.__aenter__(), loop).result()
        client = Client(server.url, llm)
        try:
            yield client
        finally:
            client.openai.close()
            asyncio.run_coroutine_threadsafe(context.__aexit__(None, None, None), loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(_cancel_the_rest(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def serve_command(*arguments):
    """`expertly serve` in a process of its own. It must end cleanly, having logged nothing."""
    command = [sys.executable, "-m", "expertly", "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            announced = re.fullmatch(r"Serving .+ at (http://127\.0\.0\.1:\d+)\n", line)
            assert announced, line
            client = Client(announced[1])
            with client.openai:
                yield client, process
            process.terminate()
            assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)
        finally:
            process.kill()


async def _cancel_the_rest():
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()


class Script:
    """A matcher that makes a model say these tokens."""

    def __init__(self, tokens):
        self._tokens = list(tokens)

    def mask(self):
        mask = np.zeros(VOCABULARY // 32, np.uint32)
        mask[self._tokens[0] // 32] = 1 << self._tokens[0] % 32
        return mask

    def accept(self, token):
        del self._tokens[0]


@contextmanager
def saying(tokens):
    def add_script(params):
        params.matcher = lambda: Script(tokens)

    with mock.patch.object(ex.SamplingParams, "__post_init__", add_script):
        yield


def rollout(prompt, max_new_tokens=12, seed=5, **fields):
    """The body for /generate that matches `engine_support.sampled`."""
    sampling = {"max_new_tokens": max_new_tokens, "sampling_seed": seed, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, **fields}


def logprobs_of(reply):
    return [logprob for logprob, _, _ in reply["meta_info"]["output_token_logprobs"]]
