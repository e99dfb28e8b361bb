"""Commands from start to exit. `TFF_AD_TEST_DATA` names the folder with mri/ and speech-parkinson/."""

import json
import os
import shutil
import statistics
import sys
from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path

import pandas as pd
import soundfile

from .commands import TFF_AD, as_flags, measure
from .contenders import run_peer, train
from .workloads import Workload


def real_data(name: str) -> Path:
    return Path(os.environ["TFF_AD_TEST_DATA"]).resolve() / {"speech": "speech-parkinson"}.get(name, name)


def clear_cache() -> None:
    shutil.rmtree(os.environ["TFF_AD_CACHE"], ignore_errors=True)


def command(folder: Path, repeats: int) -> pd.DataFrame:
    """The papers' models from raw files: 30 clients, 20 rounds of one epoch."""
    table = {}
    for task in ("mri", "speech"):
        job = {"task": task, "data": real_data(task), "model": "paper", "clients": 30, "local_epochs": 1}
        seconds = defaultdict(list)
        for repeat in range(repeats):
            out = folder / f"{task}-{repeat}"
            clear_cache()
            seconds["tff-ad"].append(measure([TFF_AD, "train", *as_flags(job), f"--out={out}"]).seconds)
            flower = run_peer("flower_command.py", task, job["data"], _plan(out, real_data(task)), 20, folder)
            seconds["Flower"].append(flower.seconds)
        row = {name: statistics.median(times) for name, times in seconds.items()}
        counts = {"tff-ad": pd.read_csv(out / "rounds.csv")["examples"][0], "Flower": int(flower.output.split()[-1])}
        table[task] = (
            row | {"x Flower": row["Flower"] / row["tff-ad"]} | {f"examples, {k}": n for k, n in counts.items()}
        )
    return pd.DataFrame(table)


def _plan(run: Path, data: Path) -> Path:
    """The run's split.csv with each file's class number."""
    plan, classes = (
        pd.read_csv(run / "split.csv"),
        list(json.loads((run / "summary.json").read_text())["data"]["classes"]),
    )
    listed = pd.read_csv(data / "manifest.csv", index_col="path")["label"] if (data / "manifest.csv").exists() else {}
    plan["target"] = [classes.index(listed.get(path, path.partition("/")[0])) for path in plan["path"]]
    plan.to_csv(run / "plan.csv")
    return run / "plan.csv"


def verbs(folder: Path, repeats: int) -> pd.DataFrame:
    """Seconds with an empty cache, on synthetic files: 5,000 and 50,000 slices, 30 and 300 minutes of speech."""
    table = {}
    for task, usual, many in (("mri", 5000, 1000), ("speech", 1400, 100)):
        run, trained_on = folder / f"{task}-run", Workload(task, 5, 200)
        files = sorted(trained_on.write_files(folder).glob("[0-9]*"))
        measure([TFF_AD, "train", *as_flags(trained_on.settings(folder) | {"rounds": 1, "out": run})])
        commands, seconds = {}, defaultdict(list)
        for size, times in (("usual", 1), ("tenfold", 10)):
            data = Workload(task, times, usual).write_files(folder)
            commands[f"inspect, {size}"] = ["inspect", f"--task={task}", "--model=paper", f"--data={data}"]
            # The model finds a few of the made-up slices unfamiliar.
            scored = ["--shared_names=different", "--skip_unusable"]
            commands[f"evaluate, {size}"] = ["evaluate", f"--run={run}", f"--data={data}", *scored]
        for size, count in (("one", 1), ("many", many)):
            commands[f"predict, {size}"] = ["predict", f"--model={run}", *islice(cycle(files), count)]
        for name in list(commands) * (repeats if task == "mri" else 1):
            clear_cache()
            seconds[name].append(measure([TFF_AD, *commands[name]]).seconds)
        table[task] = pd.DataFrame(seconds).median()
    return pd.DataFrame(table)


def audio(folder: Path, repeats: int) -> pd.DataFrame:
    """Preparing the hour of real speech, and ten copies of it at different levels, start-up aside."""
    recordings = sorted(real_data("speech").glob("audio/*"))
    for copy in range(10):
        for number, path in enumerate(recordings):
            target = folder / "ten" / ("control", "AD")[number % 2] / f"{copy}-{path.name}"
            target.parent.mkdir(parents=True, exist_ok=True)
            waveform, rate = soundfile.read(path, dtype="float32")
            soundfile.write(target, waveform * (1 - copy / 20), rate)
    table = {}
    for name, data in (("1 hour", real_data("speech")), ("10 hours", folder / "ten")):
        clear_cache()
        done = measure([Path(TFF_AD).with_name("python"), "-m", "benchmarks.audio_job", data])
        table[name] = json.loads(done.output) | {"peak MB": max(done.megabytes)}
    table["1 hour, librosa loop"] = {
        mode: float(run_peer("raw_files.py", mode, *recordings).output) for mode in ("plain", "augment")
    }
    return pd.DataFrame(table).T


def start_up(folder: Path, repeats: int) -> pd.DataFrame:
    """Seconds of the default `train` on the real slices, with a warm cache, beside importing TensorFlow."""
    job, rows = {"task": "mri", "data": real_data("mri")}, []
    measure([TFF_AD, "inspect", *as_flags(job)])
    for _ in range(repeats):
        done, rounds = train(**job)
        imports = {
            f"import {name}": measure([sys.executable, "-c", f"import os, tff_ad, {name}; os._exit(0)"]).seconds
            for name in ("tensorflow", "tensorflow_federated")
        }
        rows.append({"whole": done.seconds, "outside the rounds": done.seconds - rounds["seconds"].sum(), **imports})
    return pd.DataFrame(rows).median().to_frame("seconds")


def centralized(folder: Path, repeats: int) -> pd.DataFrame:
    """Seconds a round of one client with the papers' models, on one worker and on two."""
    table = {}
    for workload in (Workload("mri", 1, 1280), Workload("speech", 1, 1600)):
        workload.write(folder)
        seconds, losses = defaultdict(list), set()
        for workers in (1, 2) * repeats:
            rounds = train(**workload.settings(folder), algorithm="centralized", rounds=4, workers=workers)[1]
            seconds[workers] += list(rounds["train_seconds"][1:])
            losses.add(rounds["train_loss"].iloc[-1])
        one, two = map(statistics.median, seconds.values())
        table[workload.task] = {"one": one, "two": two, "ratio": one / two, "distinct results": len(losses)}
    return pd.DataFrame(table).T


def study(folder: Path, repeats: int) -> pd.DataFrame:
    """Seconds of `mri-robustness` with a warm cache. `TFF_AD_EARLIER` may name an earlier release's command."""
    commands = {"tff-ad": TFF_AD} | ({"earlier": earlier} if (earlier := os.environ.get("TFF_AD_EARLIER")) else {})
    data, seconds = f"--data={real_data('mri')}", defaultdict(list)
    for program in commands.values():
        measure([program, "inspect", "--task=mri", "--model=small", data])
    for name in list(commands) * repeats:
        seconds[name].append(
            measure([commands[name], "study", "--study=mri-robustness", data, f"--out={folder}/out"]).seconds
        )
        shutil.rmtree(folder / "out")
    return pd.DataFrame(seconds).agg(["median", "min", "max"])
