"""Where a study's runs go: to processes on this machine, or to Ray tasks."""

import concurrent.futures
import contextlib
import dataclasses
import gc
import multiprocessing
import multiprocessing.queues
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tff_ad.errors import TrainingError
from tff_ad.execution.devices import choose_devices, gpu_number, is_gpu
from tff_ad.execution.ray_connection import connected
from tff_ad.execution.threads import worker_count
from tff_ad.helpers import follow_parent
from tff_ad.settings import EngineSettings, RunSettings
from tff_ad.studies.fork_server import start_fork_server

_KILLED = "A worker process was killed, perhaps for memory. Repeat the command, with fewer --workers."


class Pool(NamedTuple):
    """`adapted` gives the settings that a run has inside one of the pool's workers."""

    size: int
    submit: Callable[..., concurrent.futures.Future]
    adapted: Callable[[RunSettings], RunSettings]


@contextlib.contextmanager
def process_pool(settings: EngineSettings, runs: int) -> Iterator[Pool]:
    gpus = [gpu_number(device) for device in choose_devices(settings.device) if is_gpu(device)]
    size = min(worker_count(settings.workers or len(gpus)), runs)
    # A spare thread each keeps the cores busy while the last runs finish.
    threads = min(worker_count(settings.workers), max(2, worker_count(settings.workers) // size))
    context, others = start_fork_server(), set(multiprocessing.active_children())
    seats = context.SimpleQueue()
    for number in range(size):
        seats.put(gpus[number % len(gpus)] if gpus else "")
    pool = concurrent.futures.ProcessPoolExecutor(size, context, _start_process, (seats, dict(os.environ)))

    def adapted(run: RunSettings) -> RunSettings:
        return dataclasses.replace(run, workers=threads, device="gpu" if gpus and run.engine == "local" else "cpu")

    try:
        yield Pool(size, pool.submit, adapted)
    except concurrent.futures.BrokenExecutor:
        raise TrainingError(_KILLED) from None
    finally:
        for process in set(multiprocessing.active_children()) - others:
            process.kill()
        pool.shutdown(cancel_futures=True)


def _start_process(seats: multiprocessing.queues.SimpleQueue, environment: dict[str, str]) -> None:
    follow_parent()
    # TensorFlow's million objects would otherwise be scanned again and again.
    gc.freeze()
    # The server may have been started for an earlier study, with another cache.
    os.environ.clear()
    os.environ.update(environment, CUDA_VISIBLE_DEVICES=seats.get())


@contextlib.contextmanager
def ray_pool(settings: EngineSettings, runs: int) -> Iterator[Pool]:
    """Ray repeats a task whose worker dies, and the run then resumes from its checkpoint."""
    with connected(settings) as capacity:
        import ray

        inside: dict[str, Any] = {"engine": "local", "ray_address": "", "workers": 1, "device": capacity.device}
        call = ray.remote(**capacity.reservation)(_call)
        try:
            yield Pool(
                min(capacity.workers, runs),
                lambda *task: call.remote(*task).future(),
                lambda run: dataclasses.replace(run, **inside),
            )
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError:
            raise TrainingError(_KILLED) from None


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
