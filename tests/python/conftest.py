import os

import pytest
from hardware import has_hopper
from hypothesis import settings

import expertly as ex
from expertly import _core

# No client may report home, here or in a subprocess. Test modules are imported after this one.
os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    LANGSMITH_TRACING="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    RAY_USAGE_STATS_ENABLED="0",
    WANDB_MODE="disabled",
)
os.environ.pop("RAY_ADDRESS", None)  # or several ranks would join the cluster that it names

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and is skipped without one")
    config.addinivalue_line("markers", "hopper: goes with gpu, and is skipped on a GPU that is not Hopper")
    config.addinivalue_line("markers", "hub: downloads from the Hugging Face Hub, and fails without it")
    config.addinivalue_line("markers", "large: takes many gigabytes of GPU memory")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            _core.resolve_device("cuda")
        except ex.Error as error:
            if os.environ.get("EXPERTLY_REQUIRE_GPU", "") not in ("", "0"):
                pytest.fail(f"EXPERTLY_REQUIRE_GPU is set: {error}", pytrace=False)
            pytest.skip(str(error))
    if item.get_closest_marker("hopper") and not has_hopper():
        pytest.skip(f"needs a Hopper GPU, and this is {_core.hardware('cuda')}")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
