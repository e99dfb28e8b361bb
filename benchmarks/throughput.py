"""Training examples a second, for every contender on every workload."""

import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

import pandas as pd

from tff_ad.execution.threads import map_in_threads, worker_count
from tff_ad.models.flat import has_bfloat16

from .contenders import round_seconds
from .workloads import FLOPS, WORKLOADS

_PEERS = ("Flower", "pfl")


def peak_flops() -> float:
    """Of float32 matrix products, one on each core at once."""
    import tensorflow as tf

    matrix, products = tf.random.normal([1024, 1024]), 30

    def multiply(_: int) -> None:
        for _ in range(products):
            tf.matmul(matrix, matrix)

    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        list(map_in_threads(multiply, range(worker_count(None)), None))
        seconds.append(time.perf_counter() - start)
    return worker_count(None) * products * 2 * 1024**3 / min(seconds)


def run(folder: Path, repeats: int) -> pd.DataFrame:
    """Medians over all rounds but each command's first, with the contenders taking turns."""
    table = {}
    for workload in WORKLOADS:
        workload.write(folder)
        contenders = ["tff-ad", *_PEERS]
        if workload == WORKLOADS[0] and has_bfloat16():
            contenders += ["tff-ad in bfloat16", "Flower in bfloat16"]
        seconds, peaks = defaultdict(list), []
        for _ in range(repeats):
            peaks.append(peak_flops())
            for contender in contenders:
                seconds[contender] += round_seconds(contender, workload, folder, 4)[1:]
        rates = {name: workload.clients * workload.examples / statistics.median(s) for name, s in seconds.items()}
        table[workload.name] = {
            **{name: round(rate) for name, rate in rates.items()},
            **{f"x {peer}": rates["tff-ad"] / rates[peer] for peer in _PEERS},
            "peak GFLOP/s": round(statistics.median(peaks) / 1e9),
            "share of peak": rates["tff-ad"] * FLOPS[workload.task] / statistics.median(peaks),
        }
        print(workload.name, table[workload.name], file=sys.stderr)
    return pd.DataFrame(table)


def engines(folder: Path, repeats: int) -> pd.DataFrame:
    """Examples a second of TFF's own FedAvg, on its executor and on `LocalEngine`, without each first round."""
    table = {}
    for workload in WORKLOADS:
        workload.write(folder)
        seconds = defaultdict(list)
        for _ in range(repeats):
            for contender in ("stock TFF", "TFF on LocalEngine"):
                seconds[contender] += round_seconds(contender, workload, folder, 3)[1:]
        rates = {name: workload.clients * workload.examples / statistics.median(s) for name, s in seconds.items()}
        table[workload.name] = rates | {"ratio": rates["TFF on LocalEngine"] / rates["stock TFF"]}
    return pd.DataFrame(table).T
