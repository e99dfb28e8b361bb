"""Features on a small and a large input, through the command and through the Python API."""

import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tff_ad.algorithms import build_process, client_dataset
from tff_ad.execution import LocalEngine
from tff_ad.models.flat import FlatModel
from tff_ad.settings import AlgorithmSettings
from tff_ad.tasks.mri.models import paper_model

from .commands import TFF_AD, as_flags, measure
from .whole_commands import clear_cache, real_data

_SCRIPT = "import json, sys, tff_ad; tff_ad.train(tff_ad.run_settings(**json.loads(sys.argv[1])), sys.argv[2])"


def interfaces(folder: Path, repeats: int) -> pd.DataFrame:
    """Seconds of `train` with three rounds on real data, from an empty cache, and of its last round."""
    # A user's script does not have the settings that the command, and this process, give themselves.
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "TF_"))}
    rows = []
    for name, given in list(_jobs(folder).items()) * repeats:
        job, row = given | {"rounds": 3}, {"job": name}
        for interface in ("command", "API"):
            clear_cache()
            with tempfile.TemporaryDirectory() as out:
                command = [TFF_AD, "train", *as_flags(job), f"--out={out}"]
                done = measure(
                    command if interface == "command" else [sys.executable, "-c", _SCRIPT, json.dumps(job), out], plain
                )
                row[interface], row[f"{interface}: MB"] = done.seconds, max(done.megabytes)
                row[f"{interface}: round"] = pd.read_csv(f"{out}/rounds.csv")["seconds"].iloc[-1]
        print(row, file=sys.stderr)
        rows.append(row)
    return pd.DataFrame(rows).groupby("job", sort=False).median()


def _jobs(folder: Path) -> dict[str, dict[str, Any]]:
    known = pd.read_csv(real_data("mri").parent.parent / "reference/mri-subjects.csv")
    jobs: dict[str, dict[str, Any]] = {}
    for people in (30, 200):
        for path in _some_people(known, people)["path"]:
            (folder / f"{people}/{path}").parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(real_data("mri") / path, folder / f"{people}/{path}")
        jobs[f"inferring {people} subjects"] = {"task": "mri", "data": f"{folder}/{people}", "labels": "binary"}
    for people in (12, 36):
        jobs[f"{people} raw heads"] = {"task": "mri", "data": _part("heads", people, folder), "healthy": "younger"}
    for people in (20, 125):
        data = _part("speech-fluency", people, folder)
        jobs[f"Whisper, {people} speakers"] = {"task": "speech", "model": "whisper", "data": data}
    for clients in (5, 100):
        scaffold = {"algorithm": "scaffold", "model": "paper", "local_epochs": 1, "clients": clients}
        jobs[f"SCAFFOLD, {clients} clients"] = jobs["inferring 200 subjects"] | scaffold
    return jobs


def _some_people(files: pd.DataFrame, people: int) -> pd.DataFrame:
    return files[files["subject"].isin(files["subject"].drop_duplicates().sample(people, random_state=0))]


def _part(name: str, people: int, folder: Path) -> str:
    """A manifest of so many people of a real set."""
    files = _some_people(pd.read_csv(real_data(name) / "manifest.csv"), people)
    manifest = folder / f"{name}-{people}.csv"
    files.assign(path=f"{real_data(name)}/" + files["path"]).to_csv(manifest, index=False)
    return str(manifest)


def pipelines(folder: Path, repeats: int) -> pd.DataFrame:
    """Seconds a round through the Python API, with the paper's CNN and 5,000 examples in each kind of client."""
    images = np.random.default_rng(0).standard_normal((5000, 32, 32, 1), np.float32)
    model, settings = FlatModel(lambda: paper_model(4)), AlgorithmSettings(local_epochs=1)
    seconds = defaultdict(list)
    with (
        LocalEngine(build_process(model, settings, streams=False)) as for_arrays,
        LocalEngine(build_process(model, settings)) as engine,
    ):
        state = engine.initialize()
        for count in (4, 500):
            parts = [({"image": x}, np.arange(len(x)) % 4) for x in np.split(images, count)]
            arrays = [client_dataset(number, *part) for number, part in enumerate(parts)]
            cases = {
                "arrays, streams=False": (for_arrays, arrays),
                "arrays": (engine, arrays),
                "tf.data": (
                    engine,
                    [tf.data.Dataset.from_tensor_slices(part).shuffle(2000).batch(32) for part in parts],
                ),
            }
            for name in list(cases) * (1 + repeats):
                running, datasets = cases[name]
                start = time.perf_counter()
                running.next(state, datasets)
                seconds[f"{count} clients", name].append(time.perf_counter() - start)
    return pd.Series({case: statistics.median(times[1:]) for case, times in seconds.items()}).unstack()
