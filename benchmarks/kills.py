"""Interrupts commands at random moments, reruns them, and compares what they wrote with undisturbed commands' files.

usage: python -m benchmarks.kills KILLS
"""

import collections
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from .commands import TFF_AD

_STUDY = 'folds = 3\n[settings]\ntask = "mri"\nmodel = "small"\nrounds = 100\n'
_SIGNALS = [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]
_COMPARED = ("summary.json", "predictions.csv", "split.csv", "results.csv", "table.md", "1/**/*")


def written(out: Path) -> dict[str, object]:
    files = [path for pattern in _COMPARED for path in out.glob(pattern) if path.is_file()]
    contents = {str(path.relative_to(out)): path.read_bytes().replace(bytes(out), b"OUT") for path in files}
    assert contents, f"{out} is empty"
    rounds = {str(path.relative_to(out)): list(pd.read_csv(path)["round"]) for path in out.rglob("rounds.csv")}
    return contents | rounds


def start(arguments: list[str], out: Path) -> subprocess.Popen[bytes]:
    # A cache for each folder, so that kills also fall on preparation.
    environment = {**os.environ, "TFF_AD_CACHE": f"{out}-cache"}
    command = [TFF_AD, *arguments, f"--out={out}"]
    return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def disturb(arguments: list[str], out: Path, seconds: float, chance: random.Random) -> int:
    """Starts the command until it ends by itself, or has been interrupted five times. Returns how often it was."""
    for kills in range(5):
        process = start(arguments, out)
        try:
            assert process.wait(chance.uniform(0.2, 0.95) * seconds) == 0
            return kills
        except subprocess.TimeoutExpired:
            process.send_signal(chance.choice(_SIGNALS))
            process.wait()
    assert start(arguments, out).wait() == 0
    return 5


def main(wanted: int, folder: Path) -> None:
    (folder / "plan.toml").write_text(_STUDY)
    commands = {
        "train": ["train", "--task=mri", "--algorithm=fedyogi", "--clients_per_round=3"],
        "export": ["export", f"--run={folder / 'train'}", "--version=1"],
        "study": ["study", f"--study={folder / 'plan.toml'}"],
    }
    seconds, kills, chance = {}, collections.Counter[str](), random.Random(0)
    for verb, arguments in commands.items():
        began = time.monotonic()
        assert start(arguments, folder / verb).wait() == 0
        seconds[verb] = time.monotonic() - began
    for number, verb in enumerate(itertools.cycle(["train", "export", "train", "study"])):
        if kills.total() >= wanted:
            break
        out = folder / f"{verb}{number}"
        kills[verb] += disturb(commands[verb], out, seconds[verb], chance)
        ours, expected = written(out), written(folder / verb)
        assert ours == expected, (
            f"{out.name} differs in {[n for n in ours | expected if ours.get(n) != expected.get(n)]}"
        )
    print(f"{kills.total()} kills {dict(kills)}: every command ended with the undisturbed one's results.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(int(sys.argv[1]), Path(name))
