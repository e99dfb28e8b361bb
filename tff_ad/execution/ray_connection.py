"""Joins a Ray cluster, or starts a private instance that stays on loopback and contacts nothing."""

import contextlib
import importlib.util
import logging
import os
import secrets
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

from tff_ad.errors import UserError
from tff_ad.execution.devices import choose_devices, is_gpu
from tff_ad.execution.threads import worker_count
from tff_ad.settings import EngineSettings
from tff_ad.storage.cache import cache_folder


class Capacity(NamedTuple):
    """How many workers to use, and what each of them reserves."""

    workers: int
    device: str

    @property
    def reservation(self) -> dict[str, Any]:
        return {"num_gpus": 1, "num_cpus": 0} if self.device == "gpu" else {"num_cpus": 1}


@contextlib.contextmanager
def connected(settings: EngineSettings) -> Iterator[Capacity]:
    """A connection that the program has already made is used, and left open."""
    if not importlib.util.find_spec("ray"):
        raise UserError("--engine=ray needs tff-ad's ray extra. In a checkout, use `uv run --extra ray`.")
    if not (settings.ray_address or "ray" in sys.modules):
        # Otherwise anyone on this machine could run code in the instance. Ray reads these once, when it is imported.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray

    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            if settings.ray_address:
                options, environment = _cluster(settings.ray_address), {}
            else:
                options = stack.enter_context(_private_instance(settings))
                # Without the dashboard, Ray logs an error about the metrics that it cannot export.
                environment = offline_environment() | {"RAY_BACKEND_LOG_LEVEL": "fatal"}
            stack.callback(ray.shutdown)
            _initialize(options, environment)
        resources = ray.cluster_resources()
        device = "gpu" if settings.device == "gpu" or (settings.device == "auto" and "GPU" in resources) else "cpu"
        if not (available := int(resources.get(device.upper(), 0))):
            raise UserError(f"--device={settings.device}, but no node of the Ray cluster offers a {device.upper()}.")
        yield Capacity(min(settings.workers or available, available), device)


def _cluster(address: str) -> dict[str, Any]:
    host, _, port = address.rpartition(":")
    try:
        # Ray itself would retry for minutes.
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError) as error:
        raise UserError(f"--ray_address={address}: no Ray head answers at that HOST:PORT ({error}).") from None
    tuning = {name: value for name, value in os.environ.items() if name.startswith(("MALLOC_", "TF_NUM_"))}
    return {"address": address, "runtime_env": {"env_vars": tuning}}


@contextlib.contextmanager
def _private_instance(settings: EngineSettings) -> Iterator[dict[str, Any]]:
    from ray._private import ray_constants

    gpus = sum(map(is_gpu, choose_devices(settings.device)))
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield {
            "address": "local",
            "num_cpus": worker_count(settings.workers),
            "num_gpus": gpus,
            # Left to look for TPUs, Ray may ask Google's metadata server about them.
            "resources": {"TPU": 0},
            "include_dashboard": False,
            "_temp_dir": scratch,
            "_system_config": {
                # Spilling would write patients' data to disk as pickles.
                "automatic_object_spilling_enabled": False,
                # At Ray's low priority, any other busy program all but stops the workers.
                "worker_niceness": 0,
                "enable_metrics_collection": False,
            },
        }


def offline_environment() -> dict[str, str]:
    """For processes that start Ray. Their home folder is kept, since some may outlive an interrupted start."""
    home = cache_folder() / "ray-home"
    home.mkdir(exist_ok=True)
    # Without this file Ray probes cloud metadata addresses, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "TFF_AD_CACHE": str(cache_folder()),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, this is what binds Ray to loopback on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def _initialize(options: dict[str, Any], environment: dict[str, str]) -> None:
    import ray
    from ray._private import ray_constants

    environment = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0", **environment}  # Ends a warning.
    # Under `uv run`, Ray would upload the working folder, with any data in it, to every node.
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
    ):
        try:
            ray.init(**options, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            raise UserError(f"Ray could not be joined at {options['address']}: {error}") from None
