"""What steady noise does to the speech that is found, and to the models' answers, on real recordings."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tff_ad.errors import UserError
from tff_ad.execution.threads import map_in_threads
from tff_ad.runs.served import SIGNATURE, ServedModel
from tff_ad.runs.train import train
from tff_ad.task import Task, run_settings
from tff_ad.tasks.speech.audio import RATE, read_recording
from tff_ad.tasks.speech.segmentation import segment
from tff_ad.tasks.speech.sound import HOP

from .contenders import run_peer

CONDITIONS = [("clean", np.inf), *((kind, ratio) for kind in ("pink", "white", "hum") for ratio in (15, 10))]
# The models refuse most recordings with white noise at 15 dB, so a level that they answer is added.
_MODEL_CONDITIONS = [*CONDITIONS, ("white", 20)]


def with_noise(waveform: np.ndarray, kind: str, ratio: float, seed: int) -> np.ndarray:
    """`ratio` is the whole recording's power to the noise's, in dB. Hum is 50 Hz and its first harmonics."""
    generator, size = np.random.default_rng(seed), len(waveform)
    noise = generator.standard_normal(size)
    if kind == "pink":
        spectrum = np.fft.rfft(noise)
        noise = np.fft.irfft(spectrum / np.sqrt(np.arange(1, len(spectrum) + 1)), size)
    elif kind == "hum":
        angles = 2 * np.pi * 50 * np.arange(size) / RATE
        noise = sum(np.sin(k * angles + generator.uniform(0, 2 * np.pi)) / k for k in range(1, 7))
    return (waveform + noise * waveform.std() / noise.std() * 10 ** (-ratio / 20)).astype(np.float32)


def detection(folder: Path, repeats: int) -> pd.DataFrame:
    """The share of frames with speech, and the share on which Silero's detector agrees, on the same noisy sound."""
    find = tf.function(lambda waveform: segment(waveform, 1), input_signature=[tf.TensorSpec([None])])
    rows = {}
    for data in ("speech-fluency", "speech-parkinson"):
        root = Path(os.environ["TFF_AD_TEST_DATA"], data)
        paths = sorted(path for path in root.rglob("*") if path.suffix in (".ogg", ".flac", ".wav", ".mp3"))
        clean = [np.trim_zeros(read_recording(path).waveform) for path in paths[:: len(paths) // 250 + 1]]
        for kind, ratio in CONDITIONS:
            noisy = [with_noise(waveform, kind, ratio, seed) for seed, waveform in enumerate(clean)]
            np.savez(folder / "sound.npz", *noisy)
            run_peer("silero_job.py", folder / "sound.npz", folder / "marks.npz")
            theirs, marks = np.concatenate(list(np.load(folder / "marks.npz").values())), []
            for waveform in noisy:
                found = find(waveform)
                marks.append(np.zeros(len(waveform) // HOP, bool))
                for start, length in zip(found.starts.numpy(), found.lengths.numpy(), strict=True):
                    marks[-1][start : start + length] = True
            ours = np.concatenate(marks)
            shares = {"speech": ours.mean(), "Silero's": theirs.mean(), "agreement": (ours == theirs).mean()}
            rows[data, kind, ratio] = shares
    return 100 * pd.DataFrame(rows).T


def noise(folder: Path, repeats: int) -> pd.DataFrame:
    """Refusals and false positives among unseen controls, for models trained on clean sound, over five folds."""
    root, calls = Path(os.environ["TFF_AD_TEST_DATA"], "speech-fluency"), []
    for model in ("default", "whisper"):
        for fold in range(1, 6):
            run = folder / f"{model}-{fold}"
            train(run_settings("speech", model, data=str(root), clients=10, folds=5, fold=fold), run)
            served = ServedModel(run)
            signature = tf.saved_model.load(str(run / "saved_model")).signatures[SIGNATURE]
            answer = functools.partial(_answers, served.task, signature, root)
            controls = pd.read_csv(run / "predictions.csv").query("label == 'control'")
            for rows in map_in_threads(answer, controls.itertuples(), None):
                calls += [row | {"model": model} for row in rows]
    return summarize_answers(pd.DataFrame(calls))


def summarize_answers(answers: pd.DataFrame) -> pd.DataFrame:
    """Percentages for each model and condition. Controls are flagged on the same recordings with and without noise.

    `answers` has a row for each recording and condition, whose `segments` is 0 if it was refused.
    """
    clean = answers[(answers["kind"] == "clean") & (answers["segments"] > 0)].set_index(["model", "path"], drop=False)
    rows = {}
    for condition, recordings in answers.groupby(["model", "kind", "ratio"]):
        indexed = recordings.set_index(["model", "path"])
        answered = indexed[(indexed["segments"] > 0) & indexed.index.isin(clean.index)]
        rows[condition] = {
            "refused": 100 * (recordings["segments"] == 0).mean(),
            "controls answered": answered["subject"].nunique(),
            "flagged without noise": _get_flagged_percentage(clean.loc[answered.index]),
            "flagged": _get_flagged_percentage(answered),
        }
    return pd.DataFrame(rows).T


def _get_flagged_percentage(recordings: pd.DataFrame) -> float:
    totals = recordings.groupby("subject")[["probability_sum", "segments"]].sum()
    return 100 * (totals["probability_sum"] / totals["segments"] > 0.5).mean()


def _answers(task: Task, signature: Any, root: Path, file: Any) -> list[dict[str, Any]]:
    """A row for one recording under each condition."""
    recording, rows = read_recording(root / file.path), []
    for kind, ratio in _MODEL_CONDITIONS:
        noisy = recording._replace(waveform=with_noise(recording.waveform, kind, ratio, file.Index))
        try:
            probabilities = task.serve(signature, noisy)[:, 1]
        except UserError:
            probabilities = np.zeros(0)
        known = {"path": file.path, "subject": file.subject, "kind": kind, "ratio": ratio}
        rows.append(known | {"segments": len(probabilities), "probability_sum": probabilities.sum()})
    return rows
