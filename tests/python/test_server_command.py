"""`expertly serve` as a process, `bench serve` against it, and `expertly experts`."""

import json
import socket
import subprocess
import sys

import numpy as np
import pytest
from command_line import output, refusal
from engine_support import complete, engine, folder, sampled, text
from server_support import logprobs_of, rollout, serve_command, serving, until
from tiny_models import save, tiny_model

import expertly as ex


def test_only_serve_imports_the_servers_libraries():
    check = (
        "import sys, expertly.cli; assert not {'aiohttp', 'prometheus_client', 'matplotlib'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("ending", ["in time", "too late", "a second signal"])
def test_sigterm_drains(device, ending):
    options = ["--enable-refit", "--batch-invariant", "--drain-timeout", 0 if ending == "too late" else 600]
    with serve_command(folder(), "--device", device, "--cache-tokens", 512, *options) as (server, process):
        server.post("/pause_generation")
        connection = server.send("/generate", rollout(text(9)))
        server.wait_for_load(1)
        process.terminate()
        if ending != "too late":
            until(lambda: server.ask("/health").status == 503)
            assert "shutting down" in server.refusal("/generate", 503, **rollout(text(9)))
            server.post("/continue_generation") if ending == "in time" else process.terminate()
        reply = server.receive(connection).body
        process.wait(60)
    if ending == "in time":
        assert logprobs_of(reply) == complete(engine(device), text(9), sampled()).logprobs
    else:
        assert reply["meta_info"]["finish_reason"]["type"] == "abort"


def test_random_weights_serve_token_ids(device):
    with serve_command(folder(), "--device", device, "--cache-tokens", 512, "--random-weights") as (
        server,
        _,
    ):
        fields = {"max_tokens": 3, "ignore_eos": True, "logprobs": 0}
        (choice,) = server.post("/v1/completions", prompt=[1, 2], return_token_ids=True, **fields)["choices"]
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
        assert (choice["text"], len(choice["token_ids"])) == ("", 3)
        assert "token ids only" in server.refusal("/v1/completions", prompt="a")
        assert "token ids only" in server.refusal("/v1/chat/completions", messages=[])


def test_what_cannot_be_served_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [
            sys.executable,
            "-m",
            "expertly",
            "serve",
            folder(),
            "--device",
            "cpu",
            "--port",
            str(port),
        ]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stderr.count("\n")) == (1, 1)
    assert f"cannot listen on '127.0.0.1', port {port}" in ended.stderr
    assert "API key" in refusal("serve", folder(), "--api-key", "")


@pytest.mark.parametrize(
    "options", [["ids"], ["text", "--logprobs", 2], ["chat"], ["responses"], ["messages"]], ids=str
)
def test_bench_serve_against_the_server(device, options):
    load = ["--streams", 4, "--requests", 8, "--prompt-tokens", 9, "--output-tokens", 20, "--vocab-size", 256]
    with serving(engine(device), api_key="key") as server:
        command = ["bench", "serve", "--url", server.url, "--api-key", "key", "--temperature", 1, "--json"]
        figures = json.loads(output(*command, *load, "--prompts", *options))
        assert server.llm.stats().generated_tokens == 9 * 20  # with the warm-up
    assert (figures["model"], figures["failed"], figures["output_tokens"]) == ("tiny", 0, 8 * 20)
    for wait in (figures["first_token_ms"], figures["between_chunks_ms"]):
        assert 0 <= wait["p50"] <= wait["p99"]


def test_experts_counts_every_token_and_draws(device, tmp_path):
    from matplotlib.image import imread

    window = ("The ferry leaves at seven. " * 6)[:150]
    (tmp_path / "a$.txt").write_text(window * 2)  # The prefix cache would hide most of the second.
    options = ["--text", tmp_path / "a$.txt", "--plot", tmp_path / "a.png", "--window", 150]
    _, *rows = output("experts", folder(), "--device", device, *options).splitlines()
    chosen = complete(ex.LLM(folder(), device), window, sampled(1, return_experts=True)).experts
    assert len(rows) == 2
    for layer, row in enumerate(rows):
        load = 2 * np.bincount(chosen[:, layer].ravel(), minlength=8)
        expected = layer, f"{load.max() / load.mean():.2f}", load.argmax(), load.max(), np.sum(load == 0)
        assert row.split() == list(map(str, expected))
    assert imread(tmp_path / "a.png").std() > 0.1


def test_what_experts_refuses(tmp_path, monkeypatch):
    (file := tmp_path / "a.txt").write_bytes(b"\xff")
    command = ["experts", folder(), "--device", "cpu", "--text", file]
    assert "not UTF-8" in refusal(*command)
    file.write_text("")
    assert "is empty" in refusal(*command)
    file.write_text("a")
    assert "must be a .png" in refusal(*command, "--plot", tmp_path / "no" / "a.png")
    assert "has no experts" in refusal("experts", save(tiny_model("llama"), tmp_path), *command[2:])
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "expertly[plot]" in refusal(*command, "--plot", tmp_path / "a.png")
    assert len(output(*command).splitlines()) == 3
