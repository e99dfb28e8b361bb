"""The Whisper encoder beside the transformers library's, and what long recordings need and give."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

from tff_ad.studies.study import run_study
from tff_ad.tasks.speech.audio import RATE, read_recording
from tff_ad.tasks.speech.encoder import Encoder
from tff_ad.tasks.speech.pretrained import find_checkpoint

from .commands import TFF_AD, measure
from .contenders import run_peer

_JOINED = """
seeds = [0, 1, 2]
folds = 5
baselines = ["duration"]
settings = { task = "speech", data = "manifest.csv", clients = 10 }
arms = [{ name = "Whisper", model = "whisper" }, { name = "default model" }]
"""


def whisper(folder: Path, repeats: int) -> pd.DataFrame:
    """Real speech, joined into recordings. Ours is all of `inspect` on an empty cache; theirs the encoding alone."""
    sentences = sorted(Path(os.environ["TFF_AD_TEST_DATA"], "speech-fluency").rglob("*.ogg"))
    speech, checkpoint = np.concatenate([read_recording(path).waveform for path in sentences]), find_checkpoint("tiny")
    rows = []
    for name, files, minutes in (("1 hour", 20, 3), ("10 hours", 200, 3), ("2 hours in one file", 1, 119.9)):
        paths = _write_cohort(folder / name, speech, files, minutes)
        for repeat in range(repeats if name == "1 hour" else 1):
            cache = os.environ | {"TFF_AD_CACHE": f"{folder}/cache of {name} {repeat}"}
            ours = measure([TFF_AD, "inspect", "--task=speech", "--model=whisper", f"--data={folder / name}"], cache)
            rows.append({"audio": name, "seconds": ours.seconds, "MB": max(ours.megabytes)})
            if name == "1 hour":
                theirs = run_peer("whisper_job.py", checkpoint.files[0].parent, folder / "states.npy", *paths)
                states = Encoder(checkpoint, checkpoint.layers)(read_recording(paths[0]).waveform[: 30 * RATE])
                rows[-1]["transformers: seconds"] = float(theirs.output.splitlines()[-1])
                rows[-1]["with start-up"] = theirs.seconds
                differences = 1e3 * np.abs(states - np.load(folder / "states.npy"))
                rows[-1]["difference in 1e-3: 99.99% under"] = np.quantile(differences, 0.9999)
                rows[-1]["largest"] = differences.max()
    return pd.DataFrame(rows).groupby("audio").median()


def joined(folder: Path, repeats: int) -> pd.DataFrame:
    """Subject AUC in percent when each real speaker's sentences are one recording: five folds, ten clients."""
    root = Path(os.environ["TFF_AD_TEST_DATA"], "speech-fluency")
    files = pd.read_csv(root / "manifest.csv")
    for subject, own in files.groupby("subject"):
        waveforms = [read_recording(root / path).waveform for path in own["path"]]
        soundfile.write(folder / f"{subject}.flac", np.concatenate(waveforms).clip(-1, 1), RATE)
    people = files.drop_duplicates("subject")
    people.assign(path=people["subject"] + ".flac").to_csv(folder / "manifest.csv", index=False)
    (folder / "joined.toml").write_text(_JOINED)
    summary = run_study(str(folder / "joined.toml"), folder / "study", seeds=repeats)
    aucs = {row["name"]: row["metrics"]["subject.auc"] for row in summary["rows"]}
    return (
        100
        * pd.DataFrame({name: [auc["mean"], *auc["interval"]] for name, auc in aucs.items()}, ["AUC", "from", "to"]).T
    )


def _write_cohort(folder: Path, speech: np.ndarray, files: int, minutes: float) -> list[Path]:
    """One short control, and so many long recordings."""
    paths = [*(folder / "ill" / f"{number}.wav" for number in range(files)), folder / "control" / "short.wav"]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        seconds = 60 * minutes if number < files else 4
        soundfile.write(path, np.resize(np.roll(speech, number * 2_880_001), round(seconds * RATE)), RATE)
    return paths
