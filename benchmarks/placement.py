"""Rounds on Ray and on GPUs, beside the local engine on the CPU."""

import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from tff_ad.runs.client_datasets import ClientDatasets
from tff_ad.runs.federation import Federation
from tff_ad.runs.participation import participation_in
from tff_ad.runs.process_cache import RunCache, feature_shapes
from tff_ad.task import load_task, resolved, run_settings

from .contenders import train
from .whole_commands import real_data
from .workloads import WORKLOADS


def ray(folder: Path, repeats: int) -> pd.DataFrame:
    """Milliseconds a round on the real MRI set with 10 clients, the engines taking turns round by round."""
    table = {}
    with RunCache() as local, RunCache() as remote:
        for model in ("paper", "default", "small"):
            contenders = {"local": _rounds(local, model, "local"), "ray": _rounds(remote, model, "ray")}
            times = defaultdict(list)
            for _ in range(2 + 4 * repeats):
                for name, rounds in contenders.items():
                    times[name].append(next(rounds))
            (alone, _), (on_ray, own) = (np.median(times[name][2:], 0) for name in contenders)
            added = 100 * (on_ray / alone - 1)
            table[model] = {"local": alone, "ray": on_ray, "added, %": added, "the command's own CPU time": own}
    return pd.DataFrame(table).T


def _rounds(run_cache: RunCache, model: str, engine: str) -> Iterator[np.ndarray]:
    """Each round's milliseconds on the clock, and of this process's CPU time."""
    settings = resolved(run_settings("mri", model, data=str(real_data("mri")), clients=10, engine=engine))
    task = load_task(settings)
    federation = Federation.divide(run_cache.cohort(task, settings), settings)
    process = run_cache.process(
        task, federation.cohort.classes, feature_shapes(federation.cohort), settings, streams=False
    )
    clients = participation_in(federation, settings).participants
    datasets = ClientDatasets(task, federation, settings, False).of_round(clients, process.model.features_spec, 1)
    state = process.initial_state(settings)
    while True:
        start = np.array([time.perf_counter(), time.process_time()])
        state, _ = process.engine.next(state, datasets)
        yield 1000 * ([time.perf_counter(), time.process_time()] - start)


def gpu(folder: Path, repeats: int) -> pd.DataFrame:
    """Examples a second through `tff-ad train`, with the papers' models."""
    table: dict[str, dict[str, float]] = defaultdict(dict)
    for workload in WORKLOADS:
        workload.write(folder)
        for device in ("cpu", "gpu"):
            rounds = train(**workload.settings(folder), device=device, rounds=2 + 2 * repeats)[1][2:]
            table[device][workload.name] = (rounds["examples"] / rounds["train_seconds"]).median()
    return pd.DataFrame(table)
