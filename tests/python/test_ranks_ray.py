"""Ranks that a real Ray places, judged by one rank. Their Ray has made-up GPUs."""

import gc
import os
import signal
import time

import numpy as np
import pytest
from engine_support import assert_idle, folder, sampled, text
from published import read_tensors
from ranks_support import is_alive
from server_support import Script, until
from tiny_heads import Head, save_with_head
from tiny_models import tiny_model

import expertly as ex
from expertly import _core, preflight
from expertly.errors import DeviceError
from expertly.ranks import cluster

ray = pytest.importorskip("ray")
pytest.importorskip("expertly._gloo")

EVERY_EXPERT = {"num_experts_per_tok": 8, "n_group": 1, "topk_group": 1}


@pytest.fixture(scope="module", autouse=True)
def private_ray():
    from local_ray import local_ray

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
        with local_ray(num_gpus=2):
            yield


@pytest.mark.parametrize(
    ("hidden", "expected"), [(True, ["cuda:0", "cuda:0"]), (False, ["cuda:0", "cuda:1"])]
)
def test_each_rank_takes_the_gpu_that_ray_gave_it(hidden, expected):
    class Rank:
        def device(self):
            return cluster.own_gpu()

    variables = {} if hidden else {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
    actor = ray.remote(num_cpus=0, num_gpus=1, runtime_env={"env_vars": variables})(Rank)
    ranks = [actor.remote() for _ in expected]
    assert sorted(ray.get([rank.device.remote() for rank in ranks], timeout=120)) == expected
    for rank in ranks:
        ray.kill(rank)


def test_too_few_gpus_are_found_from_the_config():
    options = _core.LlmOptions()
    options.device = "cuda"
    with pytest.raises(ex.Error, match="Ray has 2"):
        preflight.check_llm(folder() / "config.json", options, 4)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_seated_layer_refuses_a_fork_and_says_why_it_has_stopped():
    group = ray.util.placement_group([{"CPU": 0.5}])
    ray.get(group.ready(), timeout=120)
    moe = ex.load_moe(folder(), 0, device="cpu", ranks=[cluster.Seat(group, None)] * 2)
    x = np.ones((1, moe.hidden_size), np.float32)
    expected = moe(x)

    gc.disable()  # or the child might collect one of Ray's objects, whose threads it lacks
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            moe(x)
        except ex.Error as error:
            os._exit(0 if "fork" in str(error) else 1)
        finally:
            os._exit(1)
    gc.enable()
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(moe(x), expected) and moe.failure is None

    os.kill(moe.ranks[1].pid, signal.SIGKILL)
    with pytest.raises(DeviceError, match="rank 1 died"):
        moe(x)
    assert "rank 1 died" in moe.failure
    assert ray.util.placement_group_table(group)["state"] == "CREATED"


def test_a_cluster_that_cannot_be_joined_is_an_error(monkeypatch):
    def refuse(*_, **__):
        raise ConnectionError("no running Ray instance")

    monkeypatch.setenv("RAY_ADDRESS", "auto")
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", refuse)
    with pytest.raises(ex.Error, match="cannot join the Ray at auto: no running"):
        ex.create_moe(2, 32, 32, ex.Routing(1), device="cpu", ranks=2)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Two checkpoints with MTP heads. Every expert is chosen, so that rounding cannot change the routing."""
    models = [tiny_model("deepseek_v3", seed, **EVERY_EXPERT) for seed in (0, 1)]
    return [
        save_with_head(model, Head(model, 2, **EVERY_EXPERT), tmp_path_factory.mktemp("mtp"))
        for model in models
    ]


def engine(folder, **options):
    limits = {"cache_tokens": 256, "step_tokens": 48, "max_sequences": 4}
    return ex.LLM(folder, "cpu", batch_invariant=True, **limits, **options)


@pytest.fixture(scope="module", params=[2, 4])
def groups(request):
    return request.param


@pytest.fixture(scope="module")
def llm(groups, folders):
    return engine(folders[0], ranks=4, attention_ranks=4 // groups, draft="mtp", draft_tokens=2)


def assert_matches_one_rank(llm, folder):
    """The groups get unlike prompts and end at different times, and then all but one are idle."""
    alone, prompts = engine(folder), [text(length, length) for length in (130, 2, 31, 7, 60, 1)]
    # So hot that noise decides most tokens, and a random head that shares it is often right.
    params = [sampled(count, temperature=2.0) for count in (4, 12, 6, 9, 5, 8)]
    results = llm.generate(prompts, params)
    for result in results:
        output = result.outputs[0]
        logits = alone.logits(result.prompt_token_ids + output.token_ids[:-1])[-len(output.token_ids) :]
        expected = logits[range(len(logits)), output.token_ids] - np.logaddexp.reduce(logits, -1)
        np.testing.assert_allclose(output.logprobs, expected, atol=0.05)
    llm.flush_cache()
    for index in (1, 2):
        assert llm.generate([prompts[index]], params[index]) == [results[index]]
    assert_idle(llm)


def test_attention_groups_match_one_rank_with_drafts_and_across_a_refit(llm, folders):
    assert_matches_one_rank(llm, folders[0])
    assert llm.stats().drafted_tokens > llm.stats().accepted_tokens > 0
    with llm.refit() as refit:
        refit.load(read_tensors(folders[1]))
    assert_matches_one_rank(llm, folders[1])


def test_each_group_holds_its_own_tokens_and_gets_the_requests_that_share_them(llm, groups, folders):
    llm.flush_cache()
    llm.expert_load(reset=True)
    prompts = [text(200, seed) for seed in range(groups)]  # one rank has room for only one of these
    llm.generate(prompts, sampled(1))
    assert llm.expert_load()[0].sum() == groups * 200 * llm.info.moe.routing.top_k
    assert llm.stats().pages == groups * engine(folders[0], draft="mtp", draft_tokens=2).stats().pages
    again = llm.generate(prompts[::-1], sampled(1))
    assert [result.outputs[0].cached_tokens for result in again] == [192] * groups


def test_a_killed_rank_is_an_error_within_30_seconds(llm):
    pieces = llm.stream([text(9)], sampled(200, matcher=lambda: Script([7] * 200)))  # it waits for us
    next(pieces)
    os.kill(llm.ranks[2].pid, signal.SIGKILL)
    start = time.monotonic()
    with pytest.raises(DeviceError, match="rank 2 died"):
        list(pieces)
    until(lambda: not any(is_alive(rank.pid) for rank in llm.ranks))
    assert time.monotonic() - start < 30
