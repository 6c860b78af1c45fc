"""What slime and miles ask of an external engine, in their order, and what a failing trainer leaves."""

import base64
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
import torch.distributed as dist
from engine_support import complete, engine, folder, model, sampled, text
from ranks_support import trainer
from server_support import ASK, NAME, Client, logprobs_of, rollout, serve_command, serving, until
from tiny_models import edit_tensors, save

import expertly as ex

JOIN, UPDATE = "/init_weights_update_group", "/update_weights_from_distributed"
BEGIN, END = "/begin_weight_update", "/end_weight_update"
BUCKET, DISK = "/update_weights_from_bucket", "/update_weights_from_disk"
PROMPT = text(20)
JSON = {"Content-Type": "application/json"}
NORM = {"model.norm.weight": torch.ones(160)}


@pytest.fixture
def server():
    with serving(engine("cpu"), enable_refit=True) as client:
        yield client


@contextmanager
def attached(server):
    with trainer(1) as sender:
        server.post(JOIN, **sender.invitation)
        yield sender


def halves(seed):
    tensors = list(model(seed).state_dict().items())
    return dict(tensors[::2]), dict(tensors[1::2])


def assert_serves(server, seed):
    assert server.get("/health") == {"status": "ok"}
    reply = server.post("/generate", **rollout(PROMPT))
    assert logprobs_of(reply) == complete(engine("cpu", seed), PROMPT, sampled()).logprobs


def decoded(meta, name):
    return np.frombuffer(base64.b64decode(meta[name]), np.int32)


def test_discovery_answers_what_trainers_compare():
    with serving(engine("cpu"), reported={"base_gpu_id": 4}) as server:
        info = server.get("/server_info")
        assert server.get("/get_server_info") == info
        assert server.get("/model_info") == server.get("/get_model_info")
        assert server.get("/model_info")["weight_version"] == "0"
    expected = {"host": "127.0.0.1", "port": urlsplit(server.url).port, "node_rank": 0, "base_gpu_id": 4}
    expected |= dict.fromkeys(("tp_size", "dp_size", "pp_size", "ep_size", "nnodes", "gpu_id_step"), 1)
    expected |= {"enable_memory_saver": False, "enable_return_routed_experts": True, "model_path": NAME}
    assert info.items() >= expected.items()


def test_the_server_stands_in_for_a_router_of_one_worker(server):
    server.post("/workers", url=server.url, worker_type="regular")
    (worker,) = server.get("/workers")["workers"]
    assert [worker["url"]] == server.get("/list_workers")["urls"] == [server.url]
    assert server.ask("/list_workers", headers={"Host": "[::1]:7"}).body == {"urls": ["http://[::1]:7"]}


def test_another_worker_is_refused_and_never_contacted(server):
    with socket.create_server(("127.0.0.1", 0)) as other:
        for url in (f"http://127.0.0.1:{other.getsockname()[1]}", "http://[", f"{server.url}0000", ""):
            assert f"only worker is itself, {server.url}" in server.refusal("/workers", url=url)
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
    assert "worker_type" in server.refusal("/workers", url=server.url, worker_type="prefill")
    assert [worker["url"] for worker in server.get("/workers")["workers"]] == [server.url]


def test_slime_gets_each_tokens_nucleus_and_values_over_it(server):
    body = rollout(PROMPT)
    body["sampling_params"] |= {"temperature": 0.7, "top_p": 0.8}
    body["sampling_params"]["custom_params"] = {"return_top_p_token_ids": True}
    reply = server.post("/generate", **body)
    tokens, meta = reply["output_ids"], reply["meta_info"]
    kept = np.split(decoded(meta, "top_p_token_ids"), decoded(meta, "top_p_token_offsets"))[1:-1]
    logits = torch.from_numpy(server.llm.logits(PROMPT + tokens[:-1])[len(PROMPT) - 1 :]) / 0.7
    for row, token, ids, logprob in zip(logits, tokens, kept, logprobs_of(reply), strict=True):
        shares = row.softmax(0)[ids.tolist()]
        assert shares.sum() - shares.min() < 0.8 <= shares.sum()
        assert logprob == pytest.approx(float(row[token] - row[ids.tolist()].logsumexp(0)), abs=1e-4)


def test_a_request_aborted_in_the_queue_has_no_empty_arrays(server):
    body = rollout(PROMPT, return_routed_experts=True)
    body["sampling_params"] |= {"top_p": 0.8, "custom_params": {"return_top_p_token_ids": True}}
    server.post("/pause_generation")
    waiting = server.send("/generate", body)
    server.wait_for_load(1)
    server.post("/abort_request", abort_all=True)
    meta = server.receive(waiting).body["meta_info"]
    assert meta["finish_reason"]["type"] == "abort"
    assert not meta.keys() & {"routed_experts", "top_p_token_ids", "top_p_token_offsets"}
    server.post("/continue_generation")
    past_the_end = rollout(PROMPT, 1, return_routed_experts=True, routed_experts_start_len=len(PROMPT))
    assert "routed_experts" not in server.post("/generate", **past_the_end)["meta_info"]


def test_begin_and_end_are_one_refit(server):
    with attached(server) as sender:
        server.post("/pause_generation", mode="retract")
        server.post("/post_process_weights", restore_weights_before_load=True)
        server.post(BEGIN, selector="all")
        assert "another refit is open" in server.refusal(BEGIN, 409)
        for bucket in halves(1):
            server.post(UPDATE, **sender.send(bucket), selector="all", flush_cache=False, weight_version="x")
        server.post("/update_weight_version", new_version="7", abort_all_requests=False)
        assert server.get("/model_info")["weight_version"] == "0"
        assert server.post(END)["weight_version"] == "7"
        server.post("/continue_generation")
    assert server.llm.weight_version == 1
    assert "is not open" in server.refusal(END, 409)
    server.post("/update_weight_version", new_version="8")
    assert server.get("/model_info")["weight_version"] == "8"
    assert_serves(server, 1)


@pytest.mark.parametrize("then", [BEGIN, END])
@pytest.mark.parametrize("fault", ["tensor", "field", "group", "shared tensor", "shared field"])
def test_no_bucket_is_written_after_one_of_a_begun_refit_is_refused(server, fault, then):
    unknown = {"nothing": torch.ones(1)}
    with attached(server) as sender, ex.SharedBucket(1 << 10, "cpu") as bucket:
        server.post(BEGIN)
        refuse = {
            "tensor": lambda: server.refusal(UPDATE, **sender.send(unknown)),
            "field": lambda: server.refusal(UPDATE, **sender.send(NORM), colour="red"),
            "group": lambda: server.refusal(UPDATE, group_name="another"),
            "shared tensor": lambda: server.refusal(BUCKET, bucket=bucket.pack(unknown)),
            "shared field": lambda: server.refusal(BUCKET, bucket=bucket.pack(NORM), colour="red"),
        }
        cause = refuse[fault]()
        for half in halves(1):
            assert cause in server.refusal(UPDATE, 409, **sender.send(half))
        assert cause in server.refusal(BUCKET, 409, bucket=bucket.pack(NORM), partial=True, commit=True)
        assert server.llm.weight_version == 0
        assert_serves(server, 0)

        if then == BEGIN:
            server.post(BEGIN)
        else:
            assert cause in server.refusal(END, 409)
        server.post(UPDATE, **sender.send(model(1).state_dict()))  # the group is still in step
        if then == BEGIN:
            server.post(END)
    assert_serves(server, 1)


def test_a_bucket_that_comes_after_its_refit_timed_out_is_not_written():
    with serving(engine("cpu"), enable_refit=True, refit_timeout=0.05) as server:
        server.post(BEGIN)
        until(lambda: server.ask("/health").body == {"status": "ok"})
        with ex.SharedBucket(1 << 10, "cpu") as bucket:
            late = {"bucket": bucket.pack(NORM), "partial": True, "commit": True}
            assert "was silent" in server.refusal(BUCKET, 409, **late)
        assert_serves(server, 0)


@pytest.mark.parametrize("fault", ["gap", "unknown", "abandoned", "nan"])
def test_a_refit_that_fails_in_a_pause_is_not_hidden(server, fault, tmp_path):
    server.post("/pause_generation")
    waiting = server.send("/generate", rollout(PROMPT))
    server.wait_for_load(1)
    with attached(server) as sender:
        if fault == "nan":
            with edit_tensors(save(model(0), tmp_path)) as tensors:
                tensors["model.norm.weight"][0] = float("nan")
            assert "model.norm.weight" in server.refusal(DISK, model_path=str(tmp_path))
        else:
            refit_id = server.post(BEGIN)["refit_id"]
            server.post(UPDATE, **sender.send(halves(1)[0]))
        if fault == "gap":
            assert "missing tensors" in server.refusal(END)
        elif fault == "unknown":
            assert "unknown tensor" in server.refusal(UPDATE, **sender.send({"nothing": torch.ones(1)}))
            server.refusal(END, 409)
        elif fault == "abandoned":
            server.post(BUCKET, refit_id=refit_id, abandon=True)
        assert (server.ask("/health").status, server.receive(waiting).status) == (503, 503)
        for bucket in halves(1)[::-1]:
            assert server.ask("/health").status == 503
            server.post(UPDATE, **sender.send(bucket))
    assert server.get("/health") == {"status": "paused"}
    server.post("/continue_generation")
    assert_serves(server, 1)


@pytest.mark.parametrize("last", ["bucket", "bucket without cache", "begin", "memory"])
def test_a_trainer_that_falls_silent_is_not_hidden(last):
    with serving(engine("cpu"), enable_refit=True, refit_timeout=0.05) as server:
        server.post("/pause_generation")
        waiting = server.send("/generate", rollout(PROMPT))
        server.wait_for_load(1)
        if last in ("bucket without cache", "memory"):
            server.post("/release_memory_occupation")
            server.post("/resume_memory_occupation", tags=["weights"])
        if last == "begin":
            server.post(BEGIN)
        elif last != "memory":
            with ex.SharedBucket(1 << 10, "cpu") as bucket:
                server.post(BUCKET, bucket=bucket.pack(NORM))
        assert server.receive(waiting).status == 503
        assert server.ask("/health").status == 503
        assert "was silent" in server.refusal("/generate", 503, **rollout(PROMPT))
        until(lambda: server.ask(DISK, {"model_path": str(folder(1))}).status != 409)  # if it is still open
        server.post("/resume_memory_occupation")
        server.post("/continue_generation")
        assert_serves(server, 1)


def test_broadcasts_that_stop_half_way_through_a_pause_are_not_hidden():
    with serving(engine("cpu"), enable_refit=True, refit_timeout=2) as server, attached(server) as sender:
        first, second = halves(1)
        server.post("/pause_generation")
        server.post(UPDATE, **sender.send(first))
        until(lambda: server.ask("/health").status == 503)
        server.post(UPDATE, **sender.send(second))
        server.post("/continue_generation")
        assert_serves(server, 1)


def test_what_is_wrong_is_refused_while_a_request_runs(server, tmp_path, monkeypatch):
    monkeypatch.setattr(server.llm._dispatcher, "step", lambda: None)  # so the request never ends
    running = server.send("/generate", rollout(PROMPT))
    server.wait_for_load(1)
    for path in (tmp_path, folder(0, "mixtral")):
        server.refusal(DISK, model_path=str(path))
    with ex.SharedBucket(1 << 10, "cpu") as bucket:
        assert "unknown tensor" in server.refusal(BUCKET, bucket=bucket.pack({"nothing": torch.ones(1)}))
    assert "description" in server.refusal(BUCKET, bucket={})
    with attached(server) as sender:
        assert "shape" in server.refusal(UPDATE, **sender.send({"model.norm.weight": torch.ones(1)}))

    refit = server.send(DISK, {"model_path": str(folder(1))})  # this one waits, and a pause need not
    server.get("/flush_cache")
    server.post("/pause_generation")
    assert (server.receive(refit).status, server.receive(running).status) == (200, 200)
    monkeypatch.undo()
    server.post("/continue_generation")
    assert_serves(server, 1)


@pytest.mark.parametrize(
    "change",
    [{"colour": "red"}, {"selector": "draft"}, {"weight_version": 3}, {"names": ["a"]}, {"names": None}],
)
def test_a_refused_broadcast_is_received_all_the_same(server, change):
    with attached(server) as sender:
        server.refusal(UPDATE, **sender.send(halves(0)[0]) | change)
        flat = sender.send({"all": torch.zeros(20, dtype=torch.uint8)})
        flat |= {"names": ["a", "b"], "dtypes": ["float32", "bfloat16"], "shapes": [[4], [2]]}
        assert "load_format" in server.refusal(UPDATE, **flat, load_format="flattened_bucket")
        server.post(UPDATE, **sender.send(model(1).state_dict()))  # the group is still in step
    assert_serves(server, 1)


def test_a_broadcast_of_unknown_size_ends_with_an_error(server):
    with attached(server) as sender, ThreadPoolExecutor(1) as thread:
        sending = thread.submit(dist.broadcast, torch.ones(1 << 20), 0, sender._joined.result())
        server.refusal(UPDATE, names=["a"], dtypes=["real"], shapes=[[1 << 20]])
        assert isinstance(sending.exception(timeout=60), RuntimeError)
    assert_serves(server, 0)


def test_a_refused_invitation_ends_the_trainers_wait(server):
    """The server joins and leaves at once, which the trainer may notice while it is still joining."""
    with trainer(1, must_join=False) as sender:
        assert "colour" in server.refusal(JOIN, **sender.invitation, colour="red")
        failure = sender._joined.exception(timeout=60)
    assert failure is None or "by peer" in str(failure)
    assert "has not joined" in server.refusal(UPDATE)


def test_signals_end_a_wait_for_an_absent_trainer():
    options = ("--device", "cpu", "--enable-refit", "--refit-timeout", 600)
    with socket.create_server(("127.0.0.1", 0)) as mute, serve_command(folder(), *options) as served:
        (client, process), place = served, {"rank_offset": 1, "world_size": 2, "backend": "gloo"}
        invitation = {"master_address": "127.0.0.1", "master_port": mute.getsockname()[1], **place}
        mute.settimeout(60)
        joining = client.send(JOIN, invitation)
        with mute.accept()[0]:
            client.post("/pause_generation")
            client.post("/continue_generation")
            for number in (signal.SIGTERM, signal.SIGINT):
                process.send_signal(number)
            process.wait(timeout=60)
        joining.close()


@contextmanager
def routing(worker, place):
    """The real sglang-router, in front of one worker."""
    (place / NAME).symlink_to(folder())  # or it would ask the Hub for a tokenizer of that name
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        port, metrics = (str(each.getsockname()[1]) for each in (first, second))
    command = [sys.executable, "-m", "sglang_router.launch_router", "--log-level", "error"]
    command += ["--host", "127.0.0.1", "--port", port]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics]

    def is_listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(port))) == 0

    with subprocess.Popen(command, cwd=place, env=os.environ | {"HF_ENDPOINT": worker.url}) as process:
        try:
            until(is_listening)
            router = Client(f"http://127.0.0.1:{port}")
            assert router.ask("/workers", {"url": worker.url, "worker_type": "regular"}, JSON).status == 202
            until(lambda: [each["is_healthy"] for each in router.get("/workers")["workers"]] == [True])
            with router.openai:
                yield router
        finally:
            process.kill()


def test_requests_pass_through_sglang_router(server, tmp_path):
    with routing(server, tmp_path) as router:
        assert router.get("/workers")["workers"][0]["model_id"] == NAME
        routed, direct = (each.ask("/generate", rollout(PROMPT), JSON) for each in (router, server))
        assert routed.status == 200, routed
        assert logprobs_of(routed.body) == logprobs_of(direct.body)
        options = {"model": NAME, "max_tokens": 6, "temperature": 0}
        for ask in (
            lambda client: client.completions.create(prompt="Hi", **options).choices[0].text,
            lambda client: client.chat.completions.create(messages=ASK, **options).choices[0].message.content,
        ):
            assert ask(router.openai) == ask(server.openai)
