"""Tables of a model's answers: predictions.csv, and what `predict` prints."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from tff_ad.cohorts.cohort import Cohort
from tff_ad.errors import UserError, listed
from tff_ad.metrics.classification import mean_by
from tff_ad.runs.served import ServedModel
from tff_ad.storage.files import print_csv, write_csv


def print_predictions(stream: IO[str], model: Path | str, paths: Sequence[str], workers: int | None = None) -> None:
    """Prints a row for every file. One that cannot be judged has empty cells, and is named in a `UserError`."""
    served = ServedModel(model)
    if served.synthetic:
        logging.getLogger(__name__).warning("This model was trained on SYNTHETIC data.")
    if served.private and served.task.screening_features:
        logging.getLogger(__name__).warning(
            "A private model applies only the input checks that need no statistic of its training data."
        )
    rows, problems = [], []
    for path, answer in zip(paths, served.predict(paths, workers=workers), strict=True):
        rows.append({"path": path})
        if isinstance(answer, UserError):
            problems.append(f"{path}: {answer}")
        else:
            rows[-1] |= prediction_cells(served.classes, answer.mean(0, dtype=float))
    print_csv(stream, ["path", *prediction_columns(served.classes)], rows)
    if problems:
        raise UserError(f"No prediction for {len(problems)} of {len(paths)} files:{listed(problems, 200)}")


def prediction_columns(classes: Sequence[str]) -> list[str]:
    return ["predicted", *(f"p_{name}" for name in classes)]


def prediction_cells(classes: Sequence[str], probabilities: np.ndarray) -> dict[str, Any]:
    cells = [classes[int(probabilities.argmax())], *probabilities.astype(np.float32)]
    return dict(zip(prediction_columns(classes), cells, strict=True))


def write_predictions(target: Path, cohort: Cohort, examples: pd.DataFrame, probabilities: np.ndarray) -> None:
    """A row a file, whose probability is the mean over its examples."""
    owners = examples["file"].to_numpy()
    first, means = mean_by(owners, probabilities)
    columns = ["path", "subject", "label"]
    files = cohort.files.loc[owners[first], columns].to_dict("records")
    lines = (file | prediction_cells(cohort.classes, mean) for file, mean in zip(files, means, strict=True))
    write_csv(target, [*columns, *prediction_columns(cohort.classes)], lines)
