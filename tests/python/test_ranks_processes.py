"""Ranks as child processes, judged by one rank."""

import asyncio
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from engine_support import assert_idle, sampled
from layer_reference import Reference, probe_input, probe_tensors
from published import LAYOUTS, SIZES, publish, read_tensors
from ranks_support import is_alive, trainer
from refit_support import refit
from server_support import Client, Script, logprobs_of, rollout, until
from tiny_heads import Head, save_with_head
from tiny_models import relative_error, save, tiny_config, tiny_model

import expertly as ex
from expertly.ranks import worker
from expertly.ranks.wire import COLLECTIVE, RemoteCall
from expertly.request import Request

pytest.importorskip("expertly._gloo")

TOKENS = list(range(5, 245, 10))
LAST_EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Two FP8 checkpoints. An even split of their MLPs (384) or heads (96) would cut a scale block.

    The correction bias settles the routing on experts 0 and 1, so the last rank never gets a token.
    """
    folders = []
    for seed in (0, 1):
        sizes = SIZES | {"intermediate_size": 384, "n_shared_experts": 3, "num_experts_per_tok": 2}
        model = tiny_model("deepseek_v3", seed, **sizes, num_attention_heads=8, num_key_value_heads=8)
        model.model.layers[1].mlp.gate.e_score_correction_bias[:2] += 10
        folders.append(tmp_path_factory.mktemp("fp8"))
        publish(save(model, tmp_path_factory.mktemp("source")), folders[-1], LAYOUTS["block-f32"])
    return folders


def engine(folder, ranks=1, **options):
    return ex.LLM(
        folder, "cpu", max_context=256, max_sequences=4, batch_invariant=True, ranks=ranks, **options
    )


@pytest.fixture(scope="module", params=[(2, None), (3, None), (3, 1)], ids=["2", "3", "3-groups"])
def spread(request, folders):
    return engine(folders[0], request.param[0], attention_ranks=request.param[1])


@pytest.fixture
def llm(spread, folders):
    yield spread
    if not spread.failure:
        assert_idle(spread)
        spread.refit_from(folders[0])


def assert_scores_match(alone, prompt, output, logprobs):
    scores = torch.from_numpy(alone.logits(prompt + output)).log_softmax(-1)
    np.testing.assert_allclose(logprobs, scores[len(prompt) - 1 + torch.arange(6), output], atol=0.05)


def assert_matches_one_rank(llm, folder):
    alone = engine(folder)
    assert relative_error(llm.logits(TOKENS), alone.logits(TOKENS)) <= 0.02
    for result in llm.generate([TOKENS, TOKENS[:3]], [sampled(6), sampled(6, temperature=0.0)]):
        output = result.outputs[0]
        assert_scores_match(alone, result.prompt_token_ids, output.token_ids, output.logprobs)


def test_generation_matches_one_rank(llm, folders):
    assert len({rank.pid for rank in llm.ranks} - {os.getpid()}) == len(llm.ranks) > 1
    assert_matches_one_rank(llm, folders[0])
    assert llm.expert_load()[0, :2].all() and not llm.expert_load()[0, 2:].any()
    assert llm.checksums()[LAST_EXPERT] == engine(folders[0]).checksums()[LAST_EXPERT]


def test_requests_come_and_go(llm):
    alone = llm.generate([TOKENS], sampled(5))[0].outputs[0]
    abandoned = llm.stream([TOKENS[:4]], sampled(100))
    next(abandoned)
    llm.pause("retract")
    llm.sleep()
    llm.wake()
    llm.resume()
    assert llm.generate([TOKENS], sampled(5))[0].outputs[0].logprobs == alone.logprobs
    abandoned.close()
    forced = ex.SamplingParams(3, matcher=lambda: Script([7, 8, 9]))
    assert llm.generate([TOKENS], forced)[0].outputs[0].token_ids == [7, 8, 9]
    with pytest.raises(ex.Error, match="token id 999"):
        llm.generate([[1], [999]])


def test_the_ranks_step_with_no_word_from_the_driver(llm):
    team, generated = llm._native.team, llm.stats().generated_tokens
    llm.flush_cache()
    before = team.commands
    pieces = llm.stream([[token % 200] for token in range(1024)], sampled(1))
    next(pieces)
    until(lambda: llm.stats().generated_tokens == generated + 1024)
    assert len(list(pieces)) == 1023
    assert team.commands == before + 1


def test_a_batchs_tokens_come_in_runs_and_a_pause_loses_none(llm, monkeypatch):
    pieces, added, add = list(llm.stream([TOKENS[:2]], sampled(140))), [], Request.add
    monkeypatch.setattr(Request, "add", lambda *args: added.append(None) or add(*args))
    output = llm.generate([TOKENS[:2]], sampled(140))[0].outputs[0]
    assert len(added) == 3
    assert output.token_ids == [piece.token_id for piece in pieces]
    assert output.logprobs == [piece.logprob for piece in pieces]

    before = llm.stats().generated_tokens
    with ThreadPoolExecutor(1) as thread:
        batch = thread.submit(llm.generate, [TOKENS[:2]] * 40, sampled(140))
        until(lambda: len(added) > 3)
        llm.pause()
        outputs = [result.outputs[0] for result in batch.result()]
    llm.resume()
    assert outputs[-1].finish_reason == "abort"
    assert sum(len(each.token_ids) for each in outputs) == llm.stats().generated_tokens - before
    assert all(each.token_ids == output.token_ids[: len(each.token_ids)] for each in outputs)


def test_threads_and_an_event_loop_share_the_ranks(llm):
    prompts = [TOKENS[:length] for length in (3, 20, 9, 1)]
    expected = llm.generate(prompts, sampled(5))

    async def main():
        async with ex.AsyncLLM(llm) as front:
            await front.pause()
            aborted = await front.submit(TOKENS, sampled(200))
            assert front.stats.waiting == 1
            await front.pause("abort")
            assert [piece.finish_reason async for piece in aborted] == ["abort"]
            await front.resume()
            return await asyncio.gather(*(front.generate([prompt], sampled(5)) for prompt in prompts))

    assert [result for (result,) in asyncio.run(main())] == expected
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda prompt: llm.generate([prompt], sampled(5))[0], prompts)) == expected
    outputs = llm.generate([[1]], sampled(8, n=6, seed=None))[0].outputs
    assert len({tuple(output.token_ids) for output in outputs}) == 6


def test_a_dropped_or_interrupted_refit_is_seen_by_the_next_request(llm, folders):
    opened = llm.refit()
    with pytest.raises(ex.Error, match="a refit is open"):
        llm.generate([TOKENS])
    del opened
    assert_matches_one_rank(llm, folders[0])

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        llm._native.refit_from(folders[1], False, interrupt)  # which the ranks finish
    assert_matches_one_rank(llm, folders[1])


def test_a_refit_matches_one_rank(llm, folders):
    tensors, version = list(read_tensors(folders[1]).items()), llm.weight_version
    with llm.refit() as opened, ex.SharedBucket(4 << 20, "cpu") as bucket:
        opened.load({name: tensor.t().contiguous().t() for name, tensor in tensors[::2]})
        opened.load_shared(bucket.pack(tensors[1::2]))
    assert llm.weight_version == version + 1
    assert_matches_one_rank(llm, folders[1])


def test_all_ranks_commit_or_none_serves(llm, folders):
    before, version = llm.logits(TOKENS), llm.weight_version
    with pytest.raises(ex.Error, match="unknown tensor"):
        refit(llm, {"model.layers.1.mlp.experts.4.up_proj.weight": torch.zeros(128, 256)}, partial=True)
    assert np.array_equal(llm.logits(TOKENS), before)

    with pytest.raises(ex.Error, match=rf"on rank {len(llm.ranks) - 1}: tensor {LAST_EXPERT} holds a NaN"):
        refit(llm, {LAST_EXPERT: torch.full((128, 256), torch.nan)}, partial=True)
    with pytest.raises(ex.Error, match=f"a refit must still write {LAST_EXPERT}"):
        llm.generate([TOKENS])
    assert llm.weight_version == version

    repair = {name: tensor for name, tensor in read_tensors(folders[0]).items() if LAST_EXPERT in name}
    refit(llm, repair, partial=True)
    assert np.array_equal(llm.logits(TOKENS), before)


def test_a_killed_rank_is_an_error_and_takes_the_others_with_it(llm):
    pieces = llm.stream([TOKENS], sampled(200, matcher=lambda: Script([7] * 200)))  # it waits for us
    next(pieces)
    os.kill(llm.ranks[-1].pid, signal.SIGKILL)
    start = time.monotonic()
    with pytest.raises(ex.DeviceError, match=f"rank {len(llm.ranks) - 1} died"):
        list(pieces)
    until(lambda: not any(is_alive(rank.pid) for rank in llm.ranks))
    assert time.monotonic() - start < 30
    with pytest.raises(ex.Error, match="must be loaded again"):
        llm.logits(TOKENS)


def test_a_stream_raises_for_a_rank_that_died_while_nobody_was_reading(folders):
    llm, counter, reading = engine(folders[0], 2), itertools.count(), threading.Event()

    class Killer(Script):
        def accept(self, token):
            super().accept(token)
            if next(counter) == 2:
                assert reading.wait(60)
                os.kill(llm.ranks[1].pid, signal.SIGKILL)

    pieces = llm.stream([TOKENS], sampled(200, matcher=lambda: Killer([7] * 200)))
    next(pieces)
    reading.set()
    until(lambda: llm.failure and not llm._dispatcher._running)
    with pytest.raises(ex.DeviceError, match="rank 1 died"):
        list(pieces)


@pytest.mark.parametrize(("family", "draft"), [("qwen3_5_moe_text", "lookup"), ("nemotron_h", "mtp")])
def test_groups_under_random_traffic_give_the_answers_of_a_quiet_engine(family, draft, tmp_path):
    """Hybrids with drafts, masks and a small cache, while clients come, go and pause."""
    model, dice, answers = tiny_model(family), random.Random(0), []
    save_with_head(model, Head(model, 1), tmp_path)
    options = {"draft": draft, "cache_tokens": 256, "step_tokens": 40, "attention_ranks": 1}
    llm = engine(tmp_path, 2, **options | ({"draft_tokens": 3} if draft == "mtp" else {}))

    async def client(front, number):
        for _ in range(3):
            prompt = (TOKENS * 4)[: dice.randint(1, 90)]
            limit = {"matcher": lambda: Script(TOKENS)} if number == 1 else {"allowed_token_ids": [5, 15, 25]}
            params = sampled(dice.randint(1, 20), temperature=2.0, seed=number, **limit)
            with await front.submit(prompt, params) as stream:
                leaves = dice.random() < 0.25
                while await stream.take() and not leaves:
                    if number == 0:
                        await front.pause(dice.choice(["retract", "in_place"]))
                        await front.resume()
                if not leaves:
                    answers.append((prompt, params, stream.results))

    async def main():
        async with ex.AsyncLLM(llm) as front:
            await asyncio.gather(*(client(front, number) for number in range(6)))

    asyncio.run(asyncio.wait_for(main(), 300))
    assert_idle(llm)
    assert answers and llm.stats().drafted_tokens > 0
    llm.flush_cache()
    for prompt, params, results in answers:
        assert llm.generate([prompt], params) == results


@pytest.mark.gpu
def test_a_child_process_runs_on_a_gpu_in_a_group_of_one(folders, monkeypatch):
    """NCCL gives each rank a GPU of its own, so this is as much as one GPU can show."""
    options = {"max_context": 256, "max_sequences": 4}
    alone = ex.LLM(folders[1], "cuda", **options)
    monkeypatch.setattr("expertly.llm.ranks_to_start", lambda *_: 1)
    llm = ex.LLM(folders[0], "cuda", **options)
    assert llm.ranks[0].pid != os.getpid()
    refit(llm, {name: tensor.cuda() for name, tensor in read_tensors(folders[1]).items()})
    llm.sleep("host")
    llm.wake()
    assert llm.generate([TOKENS, [1]], sampled(20)) == alone.generate([TOKENS, [1]], sampled(20))
    assert min(llm._native.team.call(RemoteCall(worker.time_collective, (COLLECTIVE, 1 << 20, 3)))) > 0


def descendants(pid):
    children = [
        int(child)
        for task in Path(f"/proc/{pid}/task").iterdir()
        for child in (task / "children").read_text().split()
    ]
    return children + [grandchild for child in children for grandchild in descendants(child)]


def test_the_server_takes_broadcasts_reports_a_lost_rank_and_leaves_no_process(folders):
    options = ["--port", "0", "--device", "cpu", "--max-context", "64", "--enable-refit"]
    options += ["--ranks", "2", "--attention-ranks", "1"]
    command = [sys.executable, "-m", "expertly", "serve", folders[0], *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = Client(next(line for line in process.stderr if line.startswith("Serving")).split()[-1])
            with trainer(2) as sender:
                server.post("/init_weights_update_group", **sender.invitation)
                server.post("/update_weights_from_distributed", **sender.send(read_tensors(folders[1])))
            reply = server.post("/generate", **rollout(TOKENS, 6))
            assert_scores_match(engine(folders[1]), TOKENS, reply["output_ids"], logprobs_of(reply))

            ranks = descendants(process.pid)
            assert len(ranks) == 2
            os.kill(ranks[0], signal.SIGKILL)
            assert "died" in server.refusal("/generate", 503, **rollout(TOKENS))
            assert server.ask("/health").status == 503
            process.terminate()
            process.communicate(timeout=60)
            assert process.returncode == 0
            until(lambda: not any(map(is_alive, ranks)))
        finally:
            process.kill()


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) << 10


def test_each_rank_holds_only_its_share(tmp_path):
    sizes = {"hidden_size": 512, "moe_intermediate_size": 1024, "num_experts": 32, "vocab_size": 4096}
    (tmp_path / "config.json").write_text(json.dumps(tiny_config("qwen3_moe", **sizes).to_dict()))
    llm = ex.LLM(tmp_path, "cpu", max_context=64, max_sequences=1, random_weights=True, ranks=3)
    expert, replicated = (
        2 * 3 * 512 * 1024 * 2,
        2 * 4096 * 512 * 2,
    )  # in two layers; the embedding and the head

    llm.sleep()
    before = [resident_bytes(rank.pid) for rank in llm.ranks]
    llm.sleep(weights=True)
    for rank, held, experts in zip(llm.ranks, before, (10, 11, 11), strict=True):
        share = pytest.approx(experts * expert + replicated, rel=0.1)
        assert (rank.weight_bytes, held - resident_bytes(rank.pid)) == (share, share)

    pids = [rank.pid for rank in llm.ranks]
    del llm
    until(lambda: not any(map(is_alive, pids)))


def test_a_shared_expert_and_the_routed_scale_count_once():
    moe = ex.create_moe(
        2, 128, 128, ex.Routing(1, normalize=True, scale=2.5), shared_size=128, device="cpu", ranks=2
    )
    tensors = probe_tensors(2, logits=[1, 0])
    parts = (*tensors["experts.gate_up_proj"][0].chunk(2), tensors["experts.down_proj"][0])
    names = (f"shared_experts.{part}_proj.weight" for part in ("gate", "up", "down"))
    moe.load_weights(tensors | dict(zip(names, parts, strict=True)))
    assert moe(probe_input(1, "cpu"))[0, 0] / torch.nn.functional.silu(torch.tensor(1.0)) == pytest.approx(
        3.5, rel=0.01
    )
    assert moe(np.zeros((0, 128), np.float32)).shape == (0, 128)


def test_the_latent_norm_follows_the_whole_sum():
    block = Reference(
        routing=ex.Routing(4, "sigmoid", normalize=True),
        activation=ex.SiTU(4.0, 25.0),
        latent_size=64,
        latent_norm_eps=1e-5,
        shared_size=64,
    )
    moe = ex.create_moe(**block.options, device="cpu", ranks=3)
    moe.load_weights(block.tensors)
    x = block.inputs(21)
    assert torch.equal(moe.route(x)[0].long(), block.route(x)[0])
    assert relative_error(moe(x), block(x)) <= 0.01
    assert relative_error(moe(x.float().t().contiguous().t()), block(x)) <= 0.01


ORPHANS = """
import os, sys, expertly as ex
reports = []
llm = ex.LLM(sys.argv[1], "cpu", max_context=64, ranks=2, progress=lambda *pair: reports.append(pair))
assert reports == sorted(reports) and reports[0][0] < reports[-1][0] == reports[-1][1]
assert "ray" not in sys.modules
print(*(rank.pid for rank in llm.ranks), flush=True)
os.kill(os.getpid(), 9)
"""


def test_loading_reports_progress_without_ray_and_ranks_end_with_a_killed_driver(folders):
    ended = subprocess.run([sys.executable, "-c", ORPHANS, folders[0]], capture_output=True, timeout=120)
    assert ended.returncode == -signal.SIGKILL, ended.stderr
    until(lambda: not any(map(is_alive, ended.stdout.decode().split())))
