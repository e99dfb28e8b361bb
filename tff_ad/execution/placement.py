"""Turns `--engine`, `--device` and `--workers` into a way to start engines."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import tensorflow_federated as tff

from tff_ad.execution.devices import choose_devices, is_gpu
from tff_ad.execution.engine import Engine
from tff_ad.execution.local import LocalEngine
from tff_ad.execution.ray_connection import connected
from tff_ad.execution.stock import StockEngine
from tff_ad.settings import EngineSettings


class Placement(NamedTuple):
    start_engine: Callable[[tff.learning.templates.LearningProcess], Engine]
    on_gpu: bool
    # Pipelines that read the cache run Python code, which only this process's own cores can do.
    reads_the_cache: bool = False


@contextlib.contextmanager
def placed(settings: EngineSettings) -> Iterator[Placement]:
    if settings.engine == "tff":
        yield Placement(functools.partial(StockEngine, workers=settings.workers), False)
    elif settings.engine in ("local", "sites"):
        devices = choose_devices(settings.device)
        start = functools.partial(LocalEngine, workers=settings.workers, devices=devices)
        yield Placement(start, is_gpu(devices[0]), reads_the_cache=not is_gpu(devices[0]))
    else:
        with connected(settings) as capacity:
            # These import Ray, which is optional, and must find its environment set.
            from tff_ad.execution.ray_actors import ActorPool
            from tff_ad.execution.ray_engine import RayEngine

            with contextlib.closing(ActorPool(capacity)) as actors:
                yield Placement(functools.partial(RayEngine, actors=actors), capacity.device == "gpu")
