"""The key and the limits on the routes for apps, other origins, and that nothing holds up the server."""

import json
import shutil
import signal
import subprocess
import sys
import threading
import urllib.request
from contextlib import closing

import pytest
from engine_support import engine, folder
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from server_chats import serving_chat
from server_support import ASK, Client, serve_command, serving, until
from test_server_guards import values
from tiny_tokenizers import write_byte_tokenizer

from expertly.server import completions, service, wire

TOOL = {"name": "f", "input_schema": {"type": "object"}}
VALID = {
    "/v1/responses": {"input": "a", "max_output_tokens": 2},
    "/v1/messages": {"messages": ASK, "max_tokens": 2},
    "/v1/messages/count_tokens": {"messages": ASK},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [1]},
    "/inference/v1/generate": {"token_ids": [1], "sampling_params": {"max_tokens": 2}},
}
EXTENSIONS = {
    "structured_outputs": {"regex": "a"},
    "truncate_prompt_tokens": 9,
    "thinking_token_budget": 1,
    "chat_template_kwargs": {"opening": "<think>"},
    "request_id": "a",
}
RICH = {
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": {"type": "object"}}],
        "tool_choice": {"type": "function", "name": "f"},
        "reasoning": {"effort": "low"},
        "max_output_tokens": 2,
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            *ASK,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "a"}]},
        ],
        "tools": [TOOL],
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}},
        "stop_sequences": ["a"],
        "max_tokens": 2,
    },
    "/v1/chat/completions": {"messages": ASK, "max_tokens": 2, "reasoning": {"enabled": True}, **EXTENSIONS},
    "/v1/completions": {"prompt": "a", "max_tokens": 2, "guided_choice": ["a"], "truncate_prompt_tokens": -1},
    "/tokenize": {"messages": ASK, "return_token_strs": True, "continue_final_message": False},
    "/detokenize": {"tokens": [1, 2]},
    "/inference/v1/generate": {
        "token_ids": [1, 2],
        "sampling_params": {"max_tokens": 2, "top_k": 3, "logprobs": 1},
        "stream": True,
    },
}


def test_the_key_and_the_limits_guard_the_routes_for_apps(device):
    with serving(engine(device), api_key="key", enable_refit=True, max_queue=1, max_body_bytes=999) as server:
        key = {"x-api-key": "key"}

        def statuses(headers, **more):
            return {server.ask(path, body | more, headers).status for path, body in VALID.items()}

        assert statuses({}) | statuses({"x-api-key": "keys"}) | statuses({"x-api-key": "ké"}) == {401}
        assert {server.ask(path).status for path in ("/tokenizer_info", "/version")} == {401}
        assert {server.ask(path).status for path in ("/", "/ping")} == statuses(key) == {200}
        assert statuses(key, model="a" * 999) == {413}
        assert statuses(key, model="other") == {404}
        server.ask("/pause_generation", {}, key)
        with closing(server.send("/v1/completions", {"prompt": "a"}, key)):
            until(lambda: server.llm.stats().waiting)
            assert statuses(key) == {429}


def places(value, way=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, item in items for place in [(*way, key), *places(item, (*way, key))]]


def test_no_change_anywhere_in_a_body_causes_a_500(device):
    spots = [(path, place) for path, body in RICH.items() for place in places(body)]

    @settings(max_examples=600, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(spots), values)
    def check(spot, value):
        path, (*way, last) = spot
        body = holder = json.loads(json.dumps(RICH[path]))
        for step in way:
            holder = holder[step]
        holder[last] = value
        if str(last).startswith("max_"):
            holder["stop_token_ids"] = list(range(256))  # or it would run to the end of the context
        assert server.ask(path, body).status in (200, 400, 422)

    with serving_chat(device) as server:
        assert {server.ask(path, body).status for path, body in RICH.items()} == {200}
        check()


@pytest.mark.parametrize(("allowed", "welcome"), [((), 0), (["http://app.test/"], 1), (["*"], 2)])
def test_only_allowed_origins_are_answered(device, allowed, welcome):
    with serving(engine(device), api_key="key", allowed_origins=allowed) as server:
        for i, origin in enumerate(["http://app.test", "http://other.test"]):
            fields = {"prompt": "a", "max_tokens": 1, "stream": True}
            for key in ("key", "wrong"):
                with closing(
                    server.send("/v1/completions", fields, {"Origin": origin, "x-api-key": key})
                ) as sent:
                    assert sent.getresponse().headers["Access-Control-Allow-Origin"] == (
                        origin if i < welcome else None
                    )
            headers = {"Origin": origin, "Access-Control-Request-Headers": "authorization"}
            preflight = urllib.request.Request(
                f"{server.url}/v1/completions", None, headers, method="OPTIONS"
            )
            if i < welcome:
                with urllib.request.urlopen(preflight) as reply:
                    assert reply.headers["Access-Control-Allow-Headers"] == "authorization"
            else:
                with pytest.raises(urllib.request.HTTPError, match="401"):
                    urllib.request.urlopen(preflight)


@given(
    st.recursive(st.integers() | st.text(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))
)
def test_json_in_parts_is_the_same_json(value):
    for shape in (value, [value] * 130, {"a": [value] * 128, "b": {}}):
        assert "".join(wire.encode(shape)) == wire.dumps(shape)
    assert "".join(wire.encode({"a": iter([value, value]), "b": iter([])})) == wire.dumps(
        {"a": [value] * 2, "b": []}
    )


@pytest.mark.parametrize(
    ("step", "fields"),
    [
        ("__init__", {"prompt": "a", "user": "a" * (2 << 20)}),
        ("choice", {"prompt": "a" * 400, "echo": True, "logprobs": 20, "n": 4}),
        ("choice", {"prompt": "a" * 400, "echo": True, "logprobs": 20, "stream": True}),
    ],
    ids=["a large body", "a large reply", "a large event"],
)
def test_large_work_that_is_stuck_holds_up_nothing_small(device, monkeypatch, step, fields):
    stuck, released, work = threading.Event(), threading.Event(), getattr(completions.Completions, step)

    def held(*arguments):
        stuck.set()
        released.wait(120)
        return work(*arguments)

    monkeypatch.setattr(completions.Completions, step, held)
    with serving(engine(device)) as server:
        heavy = [server.send("/v1/completions", fields | {"max_tokens": 1}) for _ in range(8)]
        try:
            assert stuck.wait(120)
            server.get("/health")
            server.post("/v1/chat/completions", messages=ASK, max_tokens=1)
        finally:
            released.set()
        assert {server.receive(each).status for each in heavy} == {200}


def test_the_first_of_a_burst_is_answered_while_the_others_are_still_read(monkeypatch):
    gates, begun, parse = {"first": threading.Event(), "later": threading.Event()}, [], service.parse_json

    def held(body):
        begun.append(fields := parse(body))
        gates[fields["prompt"]].wait(120)
        return fields

    monkeypatch.setattr(service, "parse_json", held)
    with serving(engine("cpu")) as server:
        try:
            first = server.send("/v1/completions", {"prompt": "first", "max_tokens": 1, "stream": True})
            until(lambda: begun)
            later = [server.send("/v1/completions", {"prompt": "later", "max_tokens": 1}) for _ in range(8)]
            server.get("/health")
            gates["first"].set()
            until(lambda: server.llm.stats().generated_tokens == 1)
        finally:
            for gate in gates.values():
                gate.set()
        assert {server.receive(each).status for each in (first, *later)} == {200}


def test_a_huge_prompt_is_refused_unparsed(device, monkeypatch):
    long = '\N{WAVING HAND SIGN} "a"\n' * 100_000
    bodies = [
        ("/v1/completions", {"prompt": [long]}),
        ("/v1/completions", {"prompt": [1] * 500_000}),
        ("/v1/chat/completions", {"messages": [*ASK, {"role": "user", "content": long}]}),
        ("/v1/chat/completions", {"messages": ASK * 50_000}),
        ("/v1/responses", {"input": long}),
        ("/generate", {"text": long}),
    ]
    with serving(engine(device)) as server:
        server.post("/v1/completions", prompt="a", user=long, max_tokens=1)
        server.post("/v1/completions", prompt=long, truncate_prompt_tokens=9, max_tokens=1)
        monkeypatch.delattr(service, "parse_json")
        for path, body in bodies:
            assert "context_length_exceeded" in server.refusal(path, **body)


STUCK_SERVER = """
import sys, threading, expertly as ex
from expertly.server import app, tokens
from expertly.server.settings import Settings

tokens.tokenize = lambda *_: print("stuck", flush=True) or threading.Event().wait()
app.serve(ex.LLM(sys.argv[1], "cpu"), Settings("tiny", port=0), lambda url: print(url, flush=True))
"""


def test_a_second_signal_ends_a_wait_that_cannot_be_interrupted():
    with subprocess.Popen([sys.executable, "-c", STUCK_SERVER, folder()], stdout=subprocess.PIPE) as process:
        try:
            server = Client(process.stdout.readline().decode().strip())
            with closing(server.send("/tokenize", {})):
                assert process.stdout.readline() == b"stuck\n"
                process.terminate()
                until(lambda: server.ask("/health").status == 503)
                process.send_signal(signal.SIGINT)
                assert process.wait(60) == 0
        finally:
            process.kill()


def test_an_unknown_form_of_tool_call_is_told_at_the_start(tmp_path):
    shutil.copytree(folder(), tmp_path, dirs_exist_ok=True)
    write_byte_tokenizer(tmp_path, "{{ tools }}{{ messages }}")
    with serve_command(tmp_path, "--device", "cpu") as (_, process):
        assert "unknown form" in process.stderr.readline()
