"""What each rule adds to a round, and how a round grows with its clients."""

import contextlib
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tff_ad.algorithms import build_process, client_dataset
from tff_ad.execution import LocalEngine
from tff_ad.models.flat import FlatModel
from tff_ad.settings import AlgorithmSettings
from tff_ad.tasks.mri.models import paper_model

from .contenders import train
from .workloads import WORKLOADS, Workload

_RULES = ("fedavg", "fedyogi", "fedmedian", "fedtrimmedavg", "qfedavg")


def rules(folder: Path, repeats: int) -> pd.DataFrame:
    """Through the Python API, the rules taking turns round by round; with the CNN and 90 clients of 57."""
    images = np.random.default_rng(0).standard_normal((5130, 32, 32, 1), np.float32)

    def clients(sizes: list[int]) -> list[Any]:
        parts = np.split(images, np.cumsum(sizes))[:-1]
        return [client_dataset(number, {"image": x}, np.arange(len(x)) % 4) for number, x in enumerate(parts)]

    cases = {rule: (rule, clients([57] * 90)) for rule in _RULES}
    cases["fedavg, one client of 2,015"] = ("fedavg", clients([35] * 89 + [2015]))
    seconds = defaultdict(list)
    with contextlib.ExitStack() as stack:
        processes = {
            rule: build_process(
                FlatModel(lambda: paper_model(4)), AlgorithmSettings(algorithm=rule, local_epochs=1), streams=False
            )
            for rule in _RULES
        }
        engines = {rule: stack.enter_context(LocalEngine(process)) for rule, process in processes.items()}
        for _ in range(1 + 2 * repeats):
            for name, (rule, datasets) in cases.items():
                state, start = engines[rule].initialize(), time.perf_counter()
                engines[rule].next(state, datasets)
                seconds[name].append(time.perf_counter() - start)
    medians = pd.Series({name: statistics.median(times[1:]) for name, times in seconds.items()})
    return pd.DataFrame({"seconds a round": medians, "x fedavg": medians / medians["fedavg"]})


def bookkeeping(folder: Path, repeats: int) -> pd.DataFrame:
    """Validation, history and checkpoint together, as a share of training, at 90 clients."""
    shares = {}
    for workload in WORKLOADS[1::2]:
        workload.write(folder)
        rounds = train(**workload.settings(folder), validation_fraction=0.125, rounds=2 + 2 * repeats)[1][2:]
        shares[workload.name] = (rounds["seconds"] / rounds["train_seconds"] - 1).median()
    return pd.DataFrame({"added to a round": shares})


def scale(folder: Path, repeats: int) -> pd.DataFrame:
    """`tff-ad train` with the CNN and five examples a client."""
    workload, table = Workload("mri", 1000, 5), {}
    workload.write(folder)
    for rule in ("fedavg", "fedmedian"):
        for count in (100, 1000):
            done, rounds = train(**workload.settings(folder), algorithm=rule, clients_per_round=count, rounds=3)
            table[rule, count] = {"seconds": rounds["train_seconds"][1:].median(), "peak MB": max(done.megabytes)}
    return pd.DataFrame(table).T


def memory(folder: Path, repeats: int) -> pd.DataFrame:
    """Resident memory through 200 rounds, each of another 5 out of 20 unequal clients."""
    done, _ = train(task="mri", model="paper", clients=20, partition="dirichlet", clients_per_round=5, rounds=200)
    return pd.DataFrame({"MB": {f"{p}% in": done.megabytes[len(done.megabytes) * p // 100] for p in (30, 50, 70, 85)}})
