"""The figures and per-file predictions for a set of held-out examples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from tff_ad.metrics.classification import Scores, any_disease, per_subject, scores_of
from tff_ad.metrics.intervals import DRAWS, fold_inflation, intervals

FEWEST_SUBJECTS_TO_JUDGE = 5
_BINS = 5


def held_out_figures(classes: Sequence[str], examples: pd.DataFrame, probabilities: np.ndarray) -> dict[str, Any]:
    """`examples` has a `subject` and a `target` for each row of `probabilities`, and perhaps a `fold` and `model`."""
    people, means = per_subject(examples, probabilities)
    inflation, by_disease = fold_inflation(examples), {}
    for target, name in enumerate(classes[1:], 1) if len(classes) > 2 else ():
        rows, pair = against_health(people, means, target)
        if rows["target"].nunique() == 2:
            scores = scores_of(rows, pair)
            by_disease[name] = {"auc": scores.point()["auc"], "interval": intervals(scores, inflation)["auc"]}
    by_example, by_subject = scores_of(examples, probabilities), scores_of(people, means)
    curves = {
        "calibration": calibration_curve(calibration_sums(people, means)),
        "roc": roc_curve(by_subject),
        "auc_by_disease": by_disease,
    }
    return {
        "example": level_figures(by_example, intervals(by_example, inflation)),
        "subject": level_figures(by_subject, intervals(by_subject, inflation)) | curves,
        **described_figures(classes, np.bincount(people["target"], minlength=len(classes))),
        "subjects_who_changed": people["subject"][people["subject"].duplicated()].nunique(),
        "intervals": f"95%, from {DRAWS} resamples of subjects",
    }


def described_figures(classes: Sequence[str], sizes: np.ndarray) -> dict[str, Any]:
    """Whom the figures are of, given the subjects in each class, and what they mean."""
    subjects, binary = dict(zip(classes, sizes.tolist(), strict=True)), len(classes) == 2
    return {
        "subjects_by_class": subjects,
        "too_few_to_judge": [name for name, count in subjects.items() if count < FEWEST_SUBJECTS_TO_JUDGE],
        "threshold": "probability above 0.5" if binary else "the likeliest class",
        "averaging": f"for the class {classes[1]}" if binary else "unweighted means over classes",
    }


def level_figures(scores: Scores, ranges: dict[str, list[float] | None]) -> dict[str, Any]:
    """Per example or per subject, with these intervals."""
    confusion = scores.confusion()
    return {
        **scores.point(),
        "intervals": ranges,
        "count": int(confusion.sum()),
        "majority_baseline": float(confusion.sum(1).max() / confusion.sum()),
        "confusion": confusion.tolist(),
    }


def against_health(people: pd.DataFrame, means: np.ndarray, target: int) -> tuple[pd.DataFrame, np.ndarray]:
    """One disease's patients and the controls, ranked by the odds of that disease against health."""
    chosen = people["target"].isin([0, target]).to_numpy()
    pair = means[chosen][:, [0, target]] + 1e-300
    return any_disease(people[chosen], pair / pair.sum(1, keepdims=True))


def calibration_sums(people: pd.DataFrame, means: np.ndarray) -> np.ndarray:
    """A row for each bin of the probability of any disease: its subjects, their summed probability, its patients."""
    predicted = means[:, 1:].sum(1)
    bins = np.minimum(predicted * _BINS, _BINS - 1).astype(int)
    columns = (np.ones(len(bins)), predicted, people["target"].to_numpy() > 0)
    return np.stack([np.bincount(bins, column, _BINS) for column in columns], 1).astype(float)


def calibration_curve(sums: np.ndarray) -> dict[str, list[Any]]:
    subjects, predicted, observed = sums[sums[:, 0] > 0].T
    return {
        "predicted": (predicted / subjects).tolist(),
        "observed": (observed / subjects).tolist(),
        "subjects": subjects.astype(int).tolist(),
    }


def roc_curve(scores: Scores) -> dict[str, list[float]] | None:
    """Of any disease against none."""
    if scores.point()["auc"] is None:
        return None
    false, true = scores.roc()
    return {"false_positive_rate": false.tolist(), "true_positive_rate": true.tolist()}
