"""A third task: finger tapping, with a text file of 20 intervals for each test. The data here is synthetic.

python examples/third_task.py runs/tapping
"""

import sys
from pathlib import Path

import numpy as np

import tff_ad

INTERVALS = 20


class TappingTask(tff_ad.Task):
    suffixes = frozenset({".taps"})

    def load(self, path: Path, detail: str = "") -> np.ndarray:
        try:
            return np.sort(np.loadtxt(path).reshape(INTERVALS))
        except ValueError:
            raise tff_ad.UserError(f"it does not hold {INTERVALS} numbers") from None

    def build_model(self, classes: int) -> object:
        from tensorflow.keras import Input, Sequential, layers

        return Sequential([Input((INTERVALS,)), layers.Dense(16, "relu"), layers.Dense(classes, "softmax")])

    def synthesize(self, cohort: str, folder: Path) -> None:
        """Optional: it lets the task run without --data."""
        generator, rows = np.random.default_rng(0), ["path,label,subject"]
        for person in range(100):
            label, unsteadiness = ("AD", 0.6) if person % 2 else ("control", 0.2)
            np.savetxt(folder / f"{person}.taps", generator.lognormal(0, unsteadiness, INTERVALS))
            rows.append(f"{person}.taps,{label},{person}")
        (folder / "manifest.csv").write_text("\n".join(rows))


if __name__ == "__main__":
    # A package would name its TaskSpec under the entry-point group tff_ad.tasks, and get the command line too.
    tff_ad.register_task("tapping", tff_ad.TaskSpec(TappingTask))
    summary = tff_ad.train(tff_ad.run_settings("tapping", learning_rate=0.1), sys.argv[1])
    print("AUC on synthetic test subjects:", summary["test"]["subject"]["auc"])

    new = Path(sys.argv[1], "unsteady.taps")
    np.savetxt(new, np.geomspace(0.3, 3, INTERVALS))
    model = tff_ad.ServedModel(sys.argv[1])
    print("An unsteady test:", model.classes[model.predict([new])[0].argmax()])
