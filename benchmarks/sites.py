"""Runs across sites, on real data. It needs root, for namespaces, and `TFF_AD_TEST_DATA`.

usage: python -m benchmarks.sites equality|secrecy|kills|speed
"""

import collections
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats

from tff_ad.algorithms.registry import installed_algorithms
from tff_ad.sites.messages import Message

from .commands import TFF_AD, as_flags, measure
from .contenders import PEERS
from .hospitals import ADDRESS, COORDINATOR, MARKER, MARKER_AGE, Hospitals, shell

_CLASSES = {"mri": "Non_Demented,disease", "speech": "control,halting"}
_FLARE_HOME = PEERS / ".venv/flare"
_READING = {"mri": {"labels": "binary"}, "speech": {}}
# The command, with every message that it receives appended to a file.
_RECORDING = """
import sys, tff_ad.sites.transport as transport, tff_ad.launchers.main as main
record = open(sys.argv.pop(1), "ab", 0)
receive = transport.CoordinatorTransport.receive
def receive_and_record(self, timeout_seconds):
    if received := receive(self, timeout_seconds):
        record.write(len(received.payload).to_bytes(8) + received.payload)
    return received
transport.CoordinatorTransport.receive = receive_and_record
main.main()
"""


def real_files(task: str) -> pd.DataFrame:
    data = Path(os.environ["TFF_AD_TEST_DATA"]).resolve()
    if task == "speech":
        files = pd.read_csv(data / "speech-fluency/manifest.csv")
        return files.assign(path=f"{data}/speech-fluency/" + files["path"])
    files = pd.read_csv(data.parent / "reference/mri-subjects.csv")
    return files.assign(path=f"{data}/mri/" + files["path"], label=files["path"].str.partition("/")[0])[
        ["path", "label", "subject"]
    ]


def serving(folder: Path, task: str, sites: int = 3, delay: float = 0, every: int = 1, **flags: Any) -> Hospitals:
    """With only `every` so many files."""
    hospitals = Hospitals(folder, real_files(task)[::every], sites, {"task": task, **_READING[task], **flags}, delay)
    hospitals.allow("unmasked_updates")
    return hospitals


def summary_of(run: Path) -> dict[str, Any]:
    return json.loads((run / "summary.json").read_text())


def figures_of(run: Path) -> np.ndarray:
    """A withheld metric is NaN."""
    test = summary_of(run)["test"]
    metrics = [test[level][metric] for level in ("subject", "example") for metric in test[level]["intervals"]]
    return np.array(metrics, float)


def weights_of(run: Path, number: int) -> np.ndarray:
    arrays = np.load(run / f"checkpoints/round-{number:06d}.npz")
    return np.concatenate([arrays[f"global_model_weights.{part}"] for part in ("trainable", "statistics")])


def equality(folder: Path) -> None:
    """Two rounds at three sites beside the simulation: unmasked for every algorithm and model, and masked for some."""
    everything = [name for name, algorithm in installed_algorithms().items() if not algorithm.pooled]
    plans: dict[str, list[dict[str, Any]]] = {
        "mri": [*({"algorithm": name} for name in everything), {"model": "paper"}],
        "speech": [
            {"algorithm": "fedavg"},
            {"algorithm": "qfedavg"},
            {"fair_groups": "sex"},
            {"model": "paper"},
            {"model": "whisper"},
        ],
    }
    for task, rows in plans.items():
        with serving(folder / task, task, **({"model": "whisper"} if task == "speech" else {})) as hospitals:
            for name in hospitals.names:
                hospitals.start_site(name)
            for number, row in enumerate(rows):
                common = {"task": task, "rounds": 2, "local_epochs": 1, **row}
                common |= {"augment": False} if task == "speech" else {}
                common |= {"trim_fraction": 0.34} if row.get("algorithm") in ("fedtrimmedavg", "multikrum") else {}
                common |= {"local_epochs": 2} if row.get("algorithm") == "qfedsgd" else {}
                simulated = folder / f"{task}{number}"
                own = {"data": folder / task / "all.csv", "partition": "site", "out": simulated, **_READING[task]}
                measure([TFF_AD, "train", *as_flags(common | own)])
                common["classes"] = _CLASSES[task]
                plain = hospitals.train(f"plain{number}", common | {"unmasked": True})
                found = {"same bits": np.array_equal(weights_of(plain, 2), weights_of(simulated, 2))}
                found["figures"] = np.nanmax(np.abs(figures_of(plain) - figures_of(simulated)))
                found["withheld"] = int(np.isnan(figures_of(plain)).sum())
                if row.get("algorithm") in ("fedavg", "qfedavg", "scaffold") or row == {"model": "paper"}:
                    masked = hospitals.train(f"masked{number}", common)
                    found["masked round"] = np.abs(weights_of(masked, 1) - weights_of(simulated, 1)).max()
                    found["masked figures"] = np.nanmax(np.abs(figures_of(masked) - figures_of(simulated)))
                print(task, row, found, flush=True)


def secrecy(folder: Path) -> None:
    """What reaches the coordinator, what each party can read, and every address that any of them uses."""
    for task in _CLASSES:
        with serving(folder / task, task) as hospitals:
            hospitals.prefix = ["strace", "-fqq", "--seccomp-bpf", "-e", "trace=connect,bind,sendto", "-o", "{log}"]
            own, readable = folder / task / COORDINATOR, 0
            for name in (COORDINATOR, *hospitals.names):
                for other in hospitals.names:
                    reads = hospitals.start(name, ["cat", folder / task / other / "data/manifest.csv"]).wait() == 0
                    readable += reads != (name == other)
                (folder / task / name / "terminal.txt").unlink()
            for name in hospitals.names:
                hospitals.start_site(name)
            settings = {"task": task, "classes": _CLASSES[task], "rounds": 3}
            hospitals.train("run", settings, [sys.executable, "-c", _RECORDING, own / "received"])
        stored = b"".join(path.read_bytes() for path in own.rglob("*") if path.is_file())
        markers = [MARKER.encode(), str(MARKER_AGE).encode(), np.float64(MARKER_AGE).tobytes()]
        markers += [
            digest[:16] for seen in (folder / task).glob("*/out/*/*/seen.npz") for digest in np.load(seen)["digests"]
        ]
        found = sum(marker in stored for marker in markers)
        print(f"{task}: {found} of {len(markers)} markers in {len(stored):,} bytes; {readable} wrong permissions")
        received, updates = memoryview((own / "received").read_bytes()), []
        while received:
            size = 8 + int.from_bytes(received[:8])
            message, received = Message.decode(bytes(received[8:size])), received[size:]
            updates += list(message.parts["masked"]) if message and len(message.header.get("layout", ())) > 1 else []
        bytes_of = (np.bincount(words.view(np.uint8), minlength=256) for words in updates)
        print("  p of each masked update's bytes:", [round(scipy.stats.chisquare(c).pvalue, 2) for c in bytes_of])
        for name in (COORDINATOR, *hospitals.names):
            calls = re.findall(
                r'(\w+)\(.*AF_INET6?,.*?htons\((\d+)\).*?"(.*?)"', (folder / task / name / "network.txt").read_text()
            )
            print(f"  {name}: {sorted(set(calls))}, with the coordinator at {ADDRESS}")


def kills(folder: Path, wanted: int = 20) -> None:
    """SCAFFOLD, whose sites keep state, with early stopping and calibration."""
    settings = {"task": "mri", "model": "small", "classes": _CLASSES["mri"], "algorithm": "scaffold", "rounds": 300}
    settings |= {"early_stopping": True, "calibrate": True}
    chance, done = random.Random(0), collections.Counter[str]()
    with serving(folder, "mri", model="small") as hospitals:
        for name in hospitals.names:
            hospitals.start_site(name)
        calm, rough = hospitals.train("calm", settings), folder / COORDINATOR / "rough0"
        coordinator, runs = hospitals.start_training(rough.name, settings), [rough]

        def progress() -> int:
            return (runs[-1] / "rounds.csv").stat().st_size if (runs[-1] / "rounds.csv").exists() else 0

        while done.total() < wanted:
            before = progress()
            # Most fall among the rounds, and the others wherever the parties are in starting again.
            while done.total() % 4 != 3 and progress() <= before and coordinator.poll() is None:
                time.sleep(0.05)
            time.sleep(chance.uniform(0, 1 if done.total() % 4 != 3 else 15))
            if coordinator.poll() is not None:
                assert coordinator.returncode == 0
                runs.append(rough.with_name(f"rough{len(runs)}"))
                coordinator = hospitals.start_training(runs[-1].name, settings)
                continue
            name, is_cut = chance.choice([COORDINATOR, COORDINATOR, *hospitals.names]), chance.random() < 0.35
            done[f"{'cut' if is_cut else 'kill'} of {name}"] += 1
            if is_cut:
                hospitals.set_link(name, "down")
                time.sleep(chance.choice([1, 4, 25]))
                hospitals.set_link(name, "up")
                continue
            hospitals.kill(name)
            time.sleep(0.5)
            if name == COORDINATOR:
                coordinator = hospitals.start_training(runs[-1].name, settings)
            else:
                hospitals.start_site(name)
        assert coordinator.wait() == 0
    same = [
        summary_of(run) == summary_of(calm) and np.array_equal(weights_of(run, 300), weights_of(calm, 300))
        for run in runs
    ]
    print(dict(done), f"in {len(runs)} runs. The undisturbed run's summary and last weights: {same}")


def speed(folder: Path, rounds: int = 8) -> None:
    """Medians without the first round, with the paper's CNN and one epoch."""
    settings = {"task": "mri", "model": "paper", "classes": _CLASSES["mri"], "rounds": rounds, "local_epochs": 1}
    for number, (sites, delay, every) in enumerate([(3, 0, 4), (3, 0, 1), (3, 0.025, 1), (10, 0, 1)]):
        with serving(folder / str(number), "mri", sites, delay, every, model="paper") as hospitals:
            for name in hospitals.names:
                hospitals.start_site(name)
            history = pd.read_csv(hospitals.train("run", settings) / "rounds.csv")[1:]
            logs = (hospitals.sent(name) for name in hospitals.names)
            slowest = np.max([[e["training_seconds"] for e in log if "training_seconds" in e][1:] for log in logs], 0)
        found = {"round": history["train_seconds"], "added": history["train_seconds"] - slowest}
        found |= {"with validation and checkpoint": history["seconds"], "MB": history["bytes"] / 1e6}
        print(
            f"{sites} sites, 1/{every} of the slices, {2000 * delay:.0f} ms a round trip:",
            pd.DataFrame(found).median().round(3).to_dict(),
            flush=True,
        )
        if sites == 3 and not delay:
            shell("ip link set dev lo up")
            done = measure([_FLARE_HOME / "bin/python", "-m", "benchmarks.flare_fed_avg", folder / str(number), rounds])
            print(f"FLARE's FedAvg on the same sites' work: {done.output.splitlines()[-1]} s a round", flush=True)


def install_flare() -> None:
    """Installs NVIDIA FLARE beside tff-ad, whose training it runs, in an environment of its own."""
    if (_FLARE_HOME / "bin/nvflare").exists():
        return
    root = Path(__file__).parents[1]
    uv = shutil.which("uv") or root / ".uv/bin/uv"
    subprocess.run([uv, "venv", "--quiet", "--clear", "--python", sys.executable, _FLARE_HOME], check=True)
    overrides = ["--override", root / "overrides.txt", "--override", PEERS / "flare-overrides.txt"]
    packages = ["--editable", root, "--requirement", PEERS / "flare.txt", "--compile-bytecode"]
    subprocess.run([uv, "pip", "install", "--quiet", "--python", _FLARE_HOME, *overrides, *packages], check=True)


if __name__ == "__main__":
    if "TFF_AD_IN_NAMESPACE" not in os.environ:
        if sys.argv[1] == "speed":
            install_flare()
        os.environ["TFF_AD_IN_NAMESPACE"] = "1"
        os.execvp("unshare", ["unshare", "-n", sys.executable, "-m", "benchmarks.sites", *sys.argv[1:]])
    with tempfile.TemporaryDirectory() as scratch:
        {job.__name__: job for job in (equality, secrecy, kills, speed)}[sys.argv[1]](Path(scratch))
