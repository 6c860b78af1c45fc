"""SGLang's routes, called as slime calls them, and the route for shared buckets."""

import base64
import json
import re

import numpy as np
import pytest
from engine_support import assert_idle, complete, engine, folder, model, sampled, text
from server_support import logprobs_of, rollout, saying, serving, until
from tiny_tokenizers import EOS

import expertly as ex

PROMPT = text(70)
BUCKET = "/update_weights_from_bucket"


@pytest.fixture
def server(device):
    with serving(engine(device), enable_refit=True) as client:
        yield client
    assert_idle(client.llm)


@pytest.fixture(scope="module")
def fresh(device):
    return [engine(device, seed) for seed in range(2)]


def assert_serves(server, llm, label):
    reply, expected = server.post("/generate", **rollout(PROMPT)), complete(llm, PROMPT, sampled())
    assert (reply["output_ids"], logprobs_of(reply)) == (expected.token_ids, expected.logprobs)
    assert (
        reply["meta_info"]["weight_version"] == server.get("/get_weight_version")["weight_version"] == label
    )
    return reply["meta_info"]


def start_and_pause(server, mode, length=300):
    """A request that the pause finds half done."""
    server.post("/pause_generation")
    connection = server.send("/generate", rollout(PROMPT, length))
    server.wait_for_load(1)
    step = server.llm._dispatcher.step

    def step_until_paused():
        if server.llm.stats().generated_tokens < 5:
            step()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(server.llm._dispatcher, "step", step_until_paused)
        server.post("/continue_generation")
        until(lambda: server.llm.stats().generated_tokens >= 5)
        server.post("/pause_generation", mode=mode)
    return connection


def test_a_request_as_slime_sends_it(server, fresh):
    sampling = {
        "temperature": 0.8,
        "top_p": 1.0,
        "top_k": -1,
        "max_new_tokens": 12,
        "stop": None,
        "stop_token_ids": None,
        "skip_special_tokens": False,
        "no_stop_trim": True,
        "spaces_between_special_tokens": False,
        "sampling_seed": 5,
    }
    body = {"input_ids": PROMPT, "sampling_params": sampling, "return_logprob": True}
    expected = complete(fresh[0], PROMPT, sampled(temperature=0.8, return_experts=True))
    for cached in (0, 64):
        meta = server.post("/generate", **body, return_routed_experts=True)["meta_info"]
        scores = zip(expected.logprobs, expected.token_ids, strict=True)
        assert meta["output_token_logprobs"] == [[logprob, token, None] for logprob, token in scores]
        assert meta["finish_reason"] == {"type": "length", "length": 12}
        assert (meta["prompt_tokens"], meta["completion_tokens"], meta["cached_tokens"]) == (70, 12, cached)
        experts = np.frombuffer(base64.b64decode(meta["routed_experts"]), np.int32)
        assert np.array_equal(experts.reshape(70 + 12 - 1, 2, 3), expected.experts)
    with saying([97, EOS]):
        reply = server.post("/generate", **body)
    assert (reply["text"], reply["meta_info"]["finish_reason"]) == (
        "a<|eos|>",
        {"type": "stop", "matched": EOS},
    )


def test_layers_are_numbered_with_the_dense_ones(device):
    llm = engine(device, family="deepseek_v3")
    expected = complete(llm, PROMPT, sampled(return_experts=True)).experts
    with serving(llm) as server:
        body = rollout(PROMPT, return_routed_experts=True, routed_experts_start_len=7)
        packed = server.post("/generate", **body)["meta_info"]["routed_experts"]
        assert set(re.findall(r'layer="(\d+)"', server.get("/metrics/experts"))) == {"1"}
    experts = np.frombuffer(base64.b64decode(packed), np.int32).reshape(70 + 12 - 1 - 7, 2, -1)
    assert not experts[:, 0].any()
    assert np.array_equal(experts[:, 1:], expected[7:])


def test_sglangs_defaults(device):
    spelt_out = {"background": False, "return_bytes": False, "log_metrics": True, "data_parallel_rank": 0}
    with serving(engine(device, max_context=256)) as server:
        for limit, length in (({}, 128), ({"max_new_tokens": None}, 256 - 70)):
            sampling = {"ignore_eos": True, **limit}
            reply = server.post("/generate", input_ids=PROMPT, sampling_params=sampling, **spelt_out)
            assert len(reply["output_ids"]) == length


@pytest.mark.parametrize("start", [0, 69])
def test_scoring_gives_the_bits_that_sampling_gave(server, start):
    first = server.post("/generate", **rollout(PROMPT))
    tokens = PROMPT + first["output_ids"]
    reply = server.post("/generate", **rollout(tokens, 0, logprob_start_len=start, top_logprobs_num=2))
    logprobs, ids, _ = zip(*reply["meta_info"]["input_token_logprobs"], strict=True)
    assert (list(ids), logprobs[0], list(logprobs[-12:])) == (tokens[start:], None, logprobs_of(first))
    assert [top and len(top) for top in reply["meta_info"]["input_top_logprobs"]] == [None] + [2] * (
        81 - start
    )
    assert (reply["output_ids"], reply["meta_info"]["finish_reason"]["length"]) == ([], 0)


def test_a_streamed_batch_grows_into_the_whole_reply(server):
    body = rollout([PROMPT, text(3)], rid=["a", "b"], return_routed_experts=True, logprob_start_len=0)
    body["sampling_params"] = [{"n": 2, "max_new_tokens": count, "sampling_seed": 1} for count in (9, 20)]
    replies, chunks = server.post("/generate", **body), server.post("/generate", **body, stream=True)
    assert [reply["meta_info"]["id"] for reply in replies] == list("aabb")
    for index, reply in enumerate(replies):
        *early, last = (chunk for chunk in chunks if chunk["index"] == index)
        assert all(reply["text"].startswith(c["text"]) and not c["meta_info"]["finish_reason"] for c in early)
        for each in (reply, last):
            del each["meta_info"]["e2e_latency"], each["meta_info"]["cached_tokens"]
        assert last == reply | {"index": index}


def test_an_abort_ends_only_what_it_names(server):
    server.post("/pause_generation")
    batch = server.send("/generate", rollout([PROMPT, PROMPT], rid="r"))
    other = server.send("/generate", rollout(PROMPT, rid="r_10"))
    server.wait_for_load(3)
    server.post("/abort_request", rid="r_1")
    assert server.get("/v1/loads")["loads"] == [{"num_running_reqs": 0, "num_waiting_reqs": 2}]
    server.post("/continue_generation")
    replies = [*server.receive(batch).body, server.receive(other).body]
    assert [reply["meta_info"]["finish_reason"]["type"] for reply in replies] == ["length", "abort", "length"]

    server.post("/pause_generation")
    connection = server.send("/v1/completions", {"prompt": "a"})
    server.wait_for_load(1)
    server.post("/abort_request", abort_all=True)
    assert server.receive(connection).body["choices"][0]["finish_reason"] == "abort"


@pytest.mark.parametrize("mode", ["abort", "retract", "in_place"])
def test_a_refit_under_a_request(server, fresh, mode):
    connection = start_and_pause(server, mode, length=40)
    server.get("/flush_cache")
    done = server.post("/update_weights_from_disk", model_path=str(folder(1)), weight_version="step-7")
    assert (done["success"], done["num_paused_requests"]) == (True, int(mode != "abort"))
    assert server.get("/health") == {"status": "paused"}
    server.post("/continue_generation")
    reply = server.receive(connection).body
    ids, logprobs, spans = reply["output_ids"], logprobs_of(reply), reply["meta_info"]["weight_versions"]
    cut = spans[0]["end"]
    assert cut >= 5
    assert logprobs[:cut] == complete(fresh[0], PROMPT, sampled(cut)).logprobs
    if mode == "abort":
        assert (len(ids), reply["meta_info"]["finish_reason"]["type"]) == (cut, "abort")
    else:
        assert spans == [
            {"version": "0", "start": 0, "end": cut},
            {"version": "step-7", "start": cut, "end": 40},
        ]
        recomputed = complete(fresh[1], PROMPT + ids[:cut], sampled(40 - cut))
        assert (logprobs[cut:] == recomputed.logprobs) == (mode == "retract")
    assert assert_serves(server, fresh[1], "step-7")["cached_tokens"] == (64 if mode == "retract" else 0)


def test_a_refit_with_no_pause_lets_requests_finish_first(server, fresh):
    connection = start_and_pause(server, "in_place")
    server.post("/continue_generation")
    server.post("/update_weights_from_disk", model_path=str(folder(1)))
    spans = server.receive(connection).body["meta_info"]["weight_versions"]
    assert spans == [{"version": "0", "start": 0, "end": 300}]
    assert_serves(server, fresh[1], "1")
    server.post("/update_weights_from_disk", model_path=str(folder(0)), keep_pause=True)
    assert server.llm.paused


def test_a_refit_that_is_refused_changes_nothing(server, fresh):
    for path, why in (("no/such-folder", "must be a folder"), (folder(0, "mixtral"), "tensor")):
        status, body = server.ask(
            "/update_weights_from_disk", {"model_path": str(path), "weight_version": "x"}
        )
        assert (status, body["success"]) == (400, False)
        assert why in body["message"]
    assert "unknown pause mode" in server.refusal("/pause_generation", mode="soon")
    assert_serves(server, fresh[0], "0")


def send_buckets(server, device, seed, count=None):
    refit_id = None
    with ex.SharedBucket(1 << 20, device) as bucket:
        for sent, description in enumerate(bucket.pack_in_turns(model(seed).state_dict()), 1):
            refit_id = server.post(BUCKET, bucket=description, refit_id=refit_id)["refit_id"]
            if sent == count:
                break
    return refit_id


def test_a_colocated_cycle_in_slimes_order(server, fresh, device):
    server.post("/release_memory_occupation")
    waiting = server.send("/generate", rollout(PROMPT))
    server.wait_for_load(1)
    server.post("/resume_memory_occupation", tags=["weights"])
    server.post("/pause_generation", mode="retract")
    server.post("/flush_cache")
    server.post(BUCKET, refit_id=send_buckets(server, device, 1), commit=True, weight_version="2")
    server.post("/continue_generation")
    assert server.llm.paused
    server.post("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
    assert logprobs_of(server.receive(waiting).body) == complete(fresh[1], PROMPT, sampled()).logprobs
    server.post("/release_memory_occupation", tags=["kv_cache"])
    server.post("/resume_memory_occupation", tags=None)
    assert_serves(server, fresh[1], "2")


def test_one_refit_at_a_time_and_its_coverage_is_checked(server, fresh, device):
    refit_id = send_buckets(server, device, 1, count=1)
    assert "another refit is open" in server.refusal(BUCKET, 409, bucket={})
    assert "is not open" in server.refusal(BUCKET, 409, refit_id="other", commit=True)
    assert "missing tensors" in server.refusal(BUCKET, refit_id=refit_id, commit=True)
    assert "stopped half-way" in server.refusal("/continue_generation", 409)
    server.post(BUCKET, refit_id=send_buckets(server, device, 1, count=1), abandon=True)
    server.post(BUCKET, refit_id=send_buckets(server, device, 1), commit=True)
    assert_serves(server, fresh[1], "1")


def test_a_refit_whose_sender_died_is_abandoned(fresh, device):
    with serving(engine(device), enable_refit=True, refit_timeout=0.01) as server:
        refit_id = send_buckets(server, device, 1, count=1)
        until(lambda: server.ask("/health").status == 503)
        assert "its sender was silent" in server.refusal("/generate", 503, **rollout(PROMPT))
        assert "is not open" in server.refusal(BUCKET, 409, refit_id=refit_id, commit=True)
        server.post("/update_weights_from_disk", model_path=str(folder(1)))
        assert_serves(server, fresh[1], "1")
        server.get("/health_generate")


def test_a_bucket_is_json_and_nothing_else(server, fresh):
    assert "must be an object" in server.refusal(BUCKET, bucket=json.dumps({}))
    assert "description" in server.refusal(BUCKET, bucket={"memory": 1})
    assert server.ask("/update_weights_from_tensor", {}).status == 404
    assert_serves(server, fresh[0], "0")
