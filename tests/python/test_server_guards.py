"""What the server refuses, and that it goes on serving."""

import gzip
import json
import socket
from urllib.parse import urlsplit

import pytest
from engine_support import assert_idle, complete, engine, sampled, text
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from server_support import ASK, logprobs_of, rollout, serving, until
from tiny_chats import tool

COMPLETE, CHAT, GENERATE = "/v1/completions", "/v1/chat/completions", "/generate"
VALID = {
    COMPLETE: {"prompt": "a", "max_tokens": 2},
    CHAT: {"messages": ASK, "max_tokens": 2},
    GENERATE: {"text": "a", "sampling_params": {"max_new_tokens": 2}},
}
REFIT_ROUTES = [
    "/pause_generation",
    "/continue_generation",
    "/flush_cache",
    "/update_weights_from_disk",
    "/update_weights_from_bucket",
    "/release_memory_occupation",
    "/resume_memory_occupation",
]


@pytest.fixture(scope="module")
def server(device):
    with serving(engine(device), max_body_bytes=300_000) as client:
        yield client
    assert_idle(client.llm)


def samples(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@pytest.mark.parametrize(
    "sent",
    [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",  # how sglang-router looks for gRPC
        b"GET /health HTTP/1.1\r\nHost: a\r\nno colon\r\n\r\n",
        b"GET /" + b"a" * 10_000 + b" HTTP/1.1\r\n\r\n",
    ],
    ids=["HTTP/2", "a bad header", "a long line"],
)
def test_what_is_not_http_1_is_refused_and_not_logged_as_a_failure(server, sent, caplog):
    address = urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port), timeout=30) as connection:
        connection.sendall(sent)
        assert connection.makefile("rb").readline().split()[1] == b"400"
    assert not caplog.records
    assert server.ask(COMPLETE, VALID[COMPLETE])[0] == 200


def test_the_key_guards_every_route_but_health(device):
    posts = [*VALID, *REFIT_ROUTES, "/abort_request", "/nothing"]
    gets = ["/v1/models", "/v1/models/tiny", "/v1/loads", "/metrics", "/metrics/experts", "/health_generate"]
    gets += ["/flush_cache", "/get_weight_version"]
    with serving(engine(device), api_key="key", enable_refit=True) as server:
        for header in ("", "key", "Bearer ", "Bearer keys", "Basic key", "Bearer ké"):
            for path in posts + gets:
                status, body = server.ask(path, {} if path in posts else None, {"Authorization": header})
                assert (status, body["error"]["code"]) == (401, "invalid_api_key")
        assert server.get("/health") == {"status": "ok"}
        assert {server.ask(path, None, {"Authorization": "Bearer key"}).status for path in gets} == {200}
        assert server.openai.chat.completions.create(model="tiny", **VALID[CHAT]).choices


def test_refit_routes_exist_only_if_enabled(server):
    for path in REFIT_ROUTES:
        assert "Not Found" in server.refusal(path, 404)
    assert server.ask("/get_weight_version").status == server.ask("/flush_cache").status == 404
    assert server.ask(COMPLETE).status == 405


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (COMPLETE, {"suffix": "b"}, "suffix is 'b', which this server does not support"),
        (COMPLETE, {"best_of": 2}, "best_of is 2"),
        (COMPLETE, {"use_beam_search": True}, "use_beam_search"),
        (COMPLETE, {"temprature": 0}, "temprature is 0"),
        (COMPLETE, {"temperature": "0"}, "temperature is '0', and must be a number"),
        (COMPLETE, {"temperature": -1}, "temperature is -1"),
        (COMPLETE, {"max_tokens": True}, "max_tokens is True"),
        (COMPLETE, {"n": 129}, "n is 129, and may be at most 128"),
        (COMPLETE, {"n": 128, "prompt": ["a"] * 9}, "1152 completions"),
        (COMPLETE, {"prompt": None}, "prompt is required"),
        (COMPLETE, {"prompt": []}, "the prompt is empty"),
        (COMPLETE, {"prompt": [1, 2.5]}, "where a text or a list of token ids belongs"),
        (COMPLETE, {"prompt": [[1], [288]], "stream": True}, "token id 288 is out of range"),
        (COMPLETE, {"prompt": "A" * 200_000}, "the prompt has 200000 tokens"),
        (COMPLETE, {"prompt": "\ud800"}, "lone surrogate"),
        (COMPLETE, {"stop": ["a"] * 65}, "up to 64 strings"),
        (COMPLETE, {"logprobs": 21}, "logprobs is 21"),
        (COMPLETE, {"logit_bias": {"a": 1}}, "must map token ids"),
        (COMPLETE, {"stream_options": {"more": 1}}, "stream_options.more"),
        (CHAT, {"messages": []}, "at least one message"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"reasoning_effort": "low"}, "not read by this model's chat template"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"tools": [tool("f")]}, "no known form of tool call"),
        (CHAT, {"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        (GENERATE, {"input_ids": [1]}, "not both"),
        (GENERATE, {"lora_path": "a"}, "lora_path"),
        (GENERATE, {"sampling_params": {"regex": "a"}}, "sampling_params.regex"),
        (GENERATE, {"sampling_params": {"json_schema": "{"}}, "json_schema is not JSON"),
        (GENERATE, {"rid": ["a", "b"]}, "2 entries for 1 prompts"),
    ],
    ids=lambda value: f"{value!s:.30}",
)
def test_a_bad_field_is_named(server, path, fields, message):
    assert message in server.refusal(path, **VALID[path] | fields)


def test_fields_that_change_nothing_pass(server):
    harmless = {
        "user": "a",
        "metadata": {"a": "b"},
        "store": True,
        "best_of": 1,
        "audio": None,
        "top_k": None,
    }
    for path in (COMPLETE, CHAT):
        plain, noisy = (server.post(path, **VALID[path], seed=1, **more) for more in ({}, harmless))
        assert plain["choices"] == noisy["choices"]


def test_bodies_past_the_limits(server):
    def nested(depth):
        return b'{"prompt": "a", "metadata": %s}' % (b"[" * (depth - 1) + b"]" * (depth - 1))

    assert server.ask(COMPLETE, nested(64)).status == 200
    for depth in (65, 100_000):
        assert "nested more than 64 deep" in server.ask(COMPLETE, nested(depth)).body["error"]["message"]
    for body in (b"", b"{", b"[]", b"\xff", b'{"prompt": "a", "top_p": NaN}', b'{"n": %s}' % (b"1" * 5000)):
        assert server.ask(COMPLETE, body).status == 400
    assert server.ask(COMPLETE, gzip.compress(b"{}"), {"Content-Encoding": "gzip"}).status == 400
    assert server.ask(COMPLETE, iter([b" " * 300_001])).status == 413  # sent in chunks, with no length
    assert server.ask(COMPLETE, b"", {"Content-Length": "300001"}).status == 413  # before the body has come


def test_a_full_queue_refuses_and_a_disconnect_makes_room(device):
    with serving(engine(device), enable_refit=True, max_queue=4) as server:
        server.post("/pause_generation")
        held = [server.send(COMPLETE, {"prompt": "a", "n": 2, "stream": stream}) for stream in (False, True)]
        server.wait_for_load(4)
        assert "4 of 4" in server.refusal(COMPLETE, 429, prompt="a")
        held.pop().close()
        server.wait_for_load(2)
        assert "the queue is full" in server.refusal(COMPLETE, 429, prompt="a", n=3)
        held.pop().close()
        server.wait_for_load(0)
        server.post("/continue_generation")
        assert "may ask for 4" in server.refusal(COMPLETE, prompt="a", n=5)
        assert len(server.post(COMPLETE, prompt="a", n=4)["choices"]) == 4


def test_metrics(device):
    with serving(engine(device)) as server:
        server.post(GENERATE, **rollout(text(70)))
        server.refusal(GENERATE)
        server.refusal("/a", 404)
        shown, experts = samples(server.get("/metrics")), samples(server.get("/metrics/experts"))
    assert (shown["expertly_prompt_tokens_total",], shown["expertly_generated_tokens_total",]) == (70, 12)
    for route, status in ((GENERATE, "200"), (GENERATE, "400"), ("unknown", "404")):
        assert shown["expertly_requests_total", route, status] == 1
    assert shown["expertly_first_token_seconds_count",] == 1
    for layer in "01":
        assert sum(experts["expertly_expert_tokens_total", e, layer] for e in "01234567") == 3 * (70 + 11)


def test_a_failed_step_shows_in_health_until_one_succeeds(server, monkeypatch):
    dispatcher = server.llm._dispatcher
    with monkeypatch.context() as patch:
        patch.setattr(dispatcher, "step", lambda: dispatcher._hand_out(lambda: 1 / 0))
        assert "ZeroDivisionError" in server.refusal(COMPLETE, 503, prompt="a")
    assert server.ask("/health").status == 503
    server.get("/health_generate")
    server.get("/health")


SAMPLING = """n temperature top_p top_k min_p presence_penalty frequency_penalty repetition_penalty stop
stop_token_ids logit_bias ignore_eos skip_special_tokens"""
OPENAI = f"""{SAMPLING} model stream stream_options seed max_tokens min_tokens logprobs prompt_logprobs
best_of response_format return_token_ids return_tokens_as_token_ids return_routed_experts request_id
include_stop_str_in_output"""
FIELDS = {
    COMPLETE: f"{OPENAI} prompt echo add_special_tokens",
    CHAT: f"{OPENAI} messages tools tool_choice top_logprobs chat_template_kwargs add_generation_prompt",
    GENERATE: """text input_ids sampling_params rid stream return_logprob logprob_start_len top_logprobs_num
    return_text_in_logprobs return_routed_experts routed_experts_start_len""",
    "sampling_params": f"{SAMPLING} max_new_tokens min_new_tokens sampling_seed no_stop_trim json_schema",
}
WORDS = """role content user text type function name json_schema json_object schema properties enum const $ref
# pattern ( include_usage self tools bos_token 1 288 \ud800 \0 é ² weights kv_cache"""
EDGES = [
    None,
    True,
    False,
    0,
    1,
    2,
    -1,
    20,
    287,
    288,
    2**31 - 1,
    2**31,
    2**64,
    10**400,
    0.5,
    1e-45,
    3e38,
    1e300,
]
words = st.sampled_from(["", *WORDS.split()])
values = st.recursive(
    st.sampled_from(EDGES) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)
objects = st.dictionaries(words, values, max_size=3)
numbers = st.sampled_from(EDGES)
SHAPED = {
    "messages": st.lists(st.fixed_dictionaries({"role": words, "content": values}), max_size=2),
    "response_format": objects.map(lambda schema: {"type": "json_schema", "json_schema": {"schema": schema}}),
    "json_schema": objects.map(json.dumps),
    "logit_bias": st.dictionaries(st.sampled_from(["1", "2", "288"]), numbers),
    "chat_template_kwargs": objects,
}


def changes(names):
    def value(name):
        return st.tuples(st.just(name), SHAPED.get(name, numbers) | st.sampled_from([True, 0, 1, 2]) | values)

    return st.lists(st.sampled_from(names.split()).flatmap(value), min_size=1, max_size=3).map(dict)


@pytest.mark.parametrize("target", FIELDS)
def test_no_body_causes_a_500_or_disturbs_another(server, device, target):
    path = GENERATE if target == "sampling_params" else target
    expected, statuses = complete(engine(device), text(9), sampled(3)).logprobs, set()

    @settings(max_examples=300, suppress_health_check=list(HealthCheck))
    @given(changes(FIELDS[target]))
    def check(fields):
        fields = fields if path == target else {target: VALID[path][target] | fields}
        bystander = server.send(GENERATE, rollout(text(9), 3))
        status, body = server.ask(path, VALID[path] | fields)
        assert logprobs_of(server.receive(bystander).body) == expected
        assert status == 200 or (status in (400, 404, 422) and body["error"]["message"])
        statuses.add(status)

    check()
    assert {200, 400} <= statuses
    until(lambda: not server.llm.stats().running)


def test_no_body_breaks_the_control_routes(device):
    names = (
        "mode tags model_path load_format weight_version bucket refit_id commit abandon partial rid abort_all"
    )

    @settings(max_examples=300, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from([*REFIT_ROUTES, "/abort_request"]), changes(names))
    def check(path, fields):
        assert server.ask(path, fields).status in (200, 400, 409)

    with serving(engine(device), enable_refit=True) as server:
        check()
