"""A Ray for the tests, which talks to nothing but this machine. Every test that needs one starts it here."""

import logging
import os
from contextlib import contextmanager
from unittest import mock

import ray
from ray._private import node, ray_constants

_LOCAL_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, what keeps Ray on loopback on Linux too
}


@contextmanager
def local_ray(**resources):
    ray.shutdown()
    with (
        mock.patch.dict(os.environ, _LOCAL_ONLY),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage statistics off, that process asks the clouds' metadata services
        # where it is. Ray has no switch for it.
        mock.patch.object(node.Node, "start_api_server"),
    ):
        ray.init("local", num_cpus=1, include_dashboard=False, logging_level=logging.ERROR, **resources)
    try:
        yield
    finally:
        ray.shutdown()
