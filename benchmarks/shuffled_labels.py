"""Test AUC with the labels shuffled between subjects. Anything but chance would mean a leak.

usage: python -m benchmarks.shuffled_labels TASK MANIFEST
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from tff_ad.metrics.held_out import held_out_figures
from tff_ad.runs.outcome import Outcome
from tff_ad.runs.process_cache import RunCache
from tff_ad.runs.training import training
from tff_ad.task import run_settings

_SEEDS = 12


def main(task: str, manifest: Path) -> None:
    files = pd.read_csv(manifest).assign(path=lambda table: f"{manifest.resolve().parent}/" + table["path"])
    labels, aucs = files.groupby("subject")["label"].first(), []
    with tempfile.TemporaryDirectory() as folder, RunCache() as run_cache:
        for seed in range(_SEEDS):
            shuffled = pd.Series(np.random.default_rng(seed).permutation(labels), labels.index)
            files.assign(label=files["subject"].map(shuffled)).to_csv(data := f"{folder}/{seed}.csv", index=False)
            with training(run_cache, run_settings(task, data=data, seed=seed), f"{folder}/{seed}") as run:
                figures = held_out_figures(run.federation.cohort.classes, *Outcome.of(run).part("test"))
            aucs.append(figures["subject"]["auc"])
    print(f"AUC {np.mean(aucs):.3f}, standard error {np.std(aucs, ddof=1) / _SEEDS**0.5:.3f}, from {aucs}")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
