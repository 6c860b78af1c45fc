"""verl's own managers, workers and clients drive the plug-in, under Ray."""

import asyncio
import json
import os
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import pytest
import ray
from engine_support import complete, engine, folder, sampled, text
from local_ray import local_ray
from server_support import Client

import expertly as ex

# It pins an older transformers, so no extra can name it. CI installs it without its dependencies.
pytest.importorskip("verl", reason="verl is not installed")

from omegaconf import OmegaConf
from verl.checkpoint_engine import CheckpointEngineManager
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.workers.rollout.llm_server import LLMServerManager
from verl_support import Trainer

from expertly.verl.seeds import Seeds

FAMILY = "deepseek_v3"  # its dense layer has a row of experts too
PROMPT = text(20)
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": -1, "repetition_penalty": 1.0, "logprobs": True}


def configuration(ranks):
    rollout = {
        "_target_": "verl.workers.config.RolloutConfig",
        "name": "expertly",
        "tensor_model_parallel_size": ranks,
        "data_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
        "n_gpus_per_node": ranks,
        "response_length": 12,
        "max_model_len": 256,
        "ignore_eos": True,
        "full_determinism": True,
        "seed": 5,
        "enable_rollout_routing_replay": True,
        "disable_log_stats": True,
        "engine_kwargs": {"expertly": {"device": "cpu", "cache_tokens": 1024}},
        "disaggregation": {"enabled": False},
        "prometheus": {"_target_": "verl.workers.config.PrometheusConfig", "enable": False},
        "checkpoint_engine": {
            "_target_": "verl.workers.config.CheckpointEngineConfig",
            "backend": "naive",
            "update_weights_bucket_megabytes": 1,
        },
    }
    model = {"_target_": "verl.workers.config.HFModelConfig", "path": str(folder(0, FAMILY))}
    return OmegaConf.create({"actor_rollout_ref": {"rollout": rollout, "model": model}})


@pytest.fixture
def cluster(monkeypatch):
    """verl's workers book processors and GPUs by number. These need not exist."""
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps({"CPU": 4, "GPU": 2}))
    monkeypatch.setenv("RAY_enable_worker_prestart", "0")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    with local_ray():
        yield


def references(ranks):
    """What the weights of each seed say, in an engine that verl has no part in."""
    llm = engine("cpu", 0, FAMILY, ranks=ranks, cache_tokens=1024)
    params = sampled(temperature=0.7, top_p=0.9, logprobs_mode="processed", return_experts=True)
    first = complete(llm, PROMPT, params)
    llm.refit_from(folder(1, FAMILY))
    return first, complete(llm, PROMPT, params)


def test_verl_finds_the_plug_in_through_its_entry_point():
    assert entry_points(group="verl.plugins")["expertly"].value == "expertly.verl"


def test_a_seed_depends_on_its_own_request_and_on_no_other():
    requests = [(1, "det-0", [1, 2]), (2, "det-0", [1, 2]), (1, "det-1", [1, 2]), (1, "det-0", [1, 3])]
    forwards, backwards, other_run = Seeds(5), Seeds(5), Seeds(6)
    drawn = [forwards.draw(*request) for request in requests]
    assert drawn == [backwards.draw(*request) for request in requests[::-1]][::-1]
    assert len({*drawn, forwards.draw(*requests[0]), other_run.draw(*requests[0])}) == len(requests) + 2


async def train(ranks):
    config, expected = configuration(ranks), references(ranks)
    others = set(ray.util.placement_group_table())
    own = config.actor_rollout_ref
    pool = RayResourcePool([ranks], max_colocate_count=1)
    workers = RayWorkerGroup(pool, RayClassWithInitArgs(ray.remote(Trainer), own.rollout, own.model))
    servers = await LLMServerManager.create(config, workers)
    (replica,), client = servers.get_replicas(), servers.get_client()
    weights = CheckpointEngineManager(replica.config.checkpoint_engine, workers, [replica])

    def generate(**changes):
        return asyncio.ensure_future(
            client.generate("r", prompt_ids=PROMPT, sampling_params=SAMPLING | {"seed": 5} | changes)
        )

    def assert_made_by(output, seed, step):
        wanted = expected[seed]
        assert (output.token_ids, output.stop_reason) == (wanted.token_ids, "completed")
        assert output.log_probs == wanted.logprobs
        assert np.array_equal(output.routed_experts[:, 1:], wanted.experts)
        assert output.extra_fields["global_steps"] == step

    async def queued(request):
        while not (await asyncio.to_thread(http.get, "/v1/loads"))["loads"][0]["num_waiting_reqs"]:
            assert not request.done(), request.result()
        return request

    http = Client(f"http://{servers.get_addresses()[0]}")
    place = await replica.server_handle.__ray_call__.remote(lambda _: ray.util.get_current_placement_group())
    assert set(ray.util.placement_group_table()) - others == {place.id.hex()} == {pool.pgs[0].id.hex()}
    assert_made_by(await generate(), 0, None)

    await weights.sleep_replicas()
    with pytest.raises(ex.Error, match="wakes through update_weights"):
        await weights.wake_up_replicas()
    waiting = await queued(generate())
    workers.train(str(folder(1, FAMILY)))
    await weights.update_weights(global_steps=1)
    assert_made_by(await waiting, 1, 1)

    await weights.abort_replicas()
    waiting = await queued(generate())
    await weights.abort_replicas(reject_request=True)
    for output in (await waiting, await generate()):
        assert (output.stop_reason, output.token_ids, output.routed_experts) == ("aborted", [], None)
    await weights.release_kv_cache_replicas()
    workers.train(str(folder(0, FAMILY)))
    await weights.update_weights(global_steps=2)
    await weights.resume_kv_cache_replicas()
    await weights.resume_generation_replicas()
    await replica.clear_kv_cache()
    assert_made_by(await generate(), 0, 2)

    # verl's older trainer numbers a prompt's samples, and its default one calls them all det-0.
    names, seeds = ["det-0", "det-0", "det-0", "det-1", "det-2"], Seeds(own.rollout.seed)
    group = [client.generate(name, prompt_ids=PROMPT, sampling_params=SAMPLING) for name in names]
    samples = sorted(tuple(output.token_ids) for output in await asyncio.gather(*group))
    assert len(set(samples)) == len(names)
    again = [generate(seed=seeds.draw(2, name, PROMPT)) for name in reversed(names)]
    assert sorted(tuple(output.token_ids) for output in await asyncio.gather(*again)) == samples

    scores = (await generate(prompt_logprobs=0, max_tokens=1)).extra_fields
    assert scores["prompt_ids"] == [[token] for token in [*PROMPT[1:], 0]]
    scores = (await generate(prompt_logprobs=3, max_tokens=1)).extra_fields
    assert np.shape(scores["prompt_ids"]) == np.shape(scores["prompt_logprobs"]) == (len(PROMPT), 3)
    with pytest.raises(ex.Error, match="sampling_params has best_of"):
        await generate(best_of=2)
    with pytest.raises(ex.Error, match=r"lora\.merge=True"):
        ray.get(workers.update_weights(global_steps=3, peft_config={"r": 8}))
    http.openai.close()


def test_verl_sleeps_aborts_and_refits_a_replica(cluster):
    asyncio.run(train(ranks=2))
