"""Starts each contender on a workload, and returns the seconds of its rounds."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import pandas as pd

from tff_ad.execution.ray_connection import offline_environment

from .commands import TFF_AD, Measured, as_flags, measure
from .workloads import Workload

PEERS = Path(__file__).parent / "peers"


@functools.cache
def peers_home(name: str = "requirements") -> Path:
    """Installs the peers, whose dependencies conflict with TFF's, in an environment for each list."""
    home = PEERS / ".venv" / name
    if not (home / "installed").exists():
        venv.create(home, with_pip=True)
        subprocess.run([home / "bin/pip", "install", "--quiet", "-r", PEERS / f"{name}.txt"], check=True)
        (home / "installed").touch()
    return home


def run_peer(script: str, *arguments: object) -> Measured:
    offline = offline_environment() | {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    # The peers get the allocator settings that tff-ad gives itself.
    tuned = {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(512 << 20)}
    return measure([peers_home() / "bin/python", PEERS / script, *arguments], {**os.environ, **offline, **tuned})


def train(**settings: object) -> tuple[Measured, pd.DataFrame]:
    """Runs `tff-ad train`. Returns its rounds.csv too. The peers train on the CPU, so by default this does."""
    with tempfile.TemporaryDirectory() as out:
        return measure([TFF_AD, "train", *as_flags({"out": out, "device": "cpu", **settings})]), pd.read_csv(
            f"{out}/rounds.csv"
        )


def round_seconds(contender: str, workload: Workload, folder: Path, rounds: int) -> list[float]:
    name, _, precision = contender.partition(" in ")
    precision = precision or "float32"
    if name == "tff-ad":
        return list(train(**workload.settings(folder), rounds=rounds, precision=precision)[1]["train_seconds"])
    arguments = (workload.task, workload.arrays(folder), rounds, 1)
    if name in ("stock TFF", "TFF on LocalEngine"):
        done = measure(
            [sys.executable, "-m", "benchmarks.stock_tff", *arguments, "stock" if "stock" in name else "local"]
        )
    else:
        done = run_peer(f"{name.lower()}_job.py", *arguments, precision)
    return json.loads(done.output.splitlines()[-1])
