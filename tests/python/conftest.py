import pytest
from hardware import has_hopper
from hypothesis import settings

import expertly as ex
from expertly import _core

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and is skipped without one")
    config.addinivalue_line("markers", "hopper: goes with gpu, and is skipped on a GPU that is not Hopper")
    config.addinivalue_line("markers", "hub: downloads from the Hugging Face Hub")
    config.addinivalue_line("markers", "large: takes many gigabytes of GPU memory")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            _core.resolve_device("cuda")
        except ex.Error as error:
            pytest.skip(str(error))
    if item.get_closest_marker("hopper") and not has_hopper():
        pytest.skip(f"needs a Hopper GPU, and this is {_core.hardware('cuda')}")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
