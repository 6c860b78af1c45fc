"""What Ray's ranks are given, and what they report when one is lost. Their Ray has made-up GPUs."""

import functools
import gc
import os
import signal

import numpy as np
import pytest
from engine_support import folder

import expertly as ex
from expertly import _core, preflight
from expertly.errors import DeviceError
from expertly.ranks import cluster

ray = pytest.importorskip("ray")
pytest.importorskip("expertly._gloo")


@pytest.fixture(scope="module", autouse=True)
def private_ray():
    ray.shutdown()
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
        patch.setattr(ray, "init", functools.partial(ray.init, num_gpus=2))
        cluster.require_ray()
    yield
    ray.shutdown()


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
