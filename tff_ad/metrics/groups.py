"""How well the model serves each sex, age band and site: per subject, any disease against none."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tff_ad.metrics.classification import any_disease, per_subject, scores_of
from tff_ad.metrics.held_out import FEWEST_SUBJECTS_TO_JUDGE
from tff_ad.metrics.intervals import Share, critical_value, fold_inflation, shares

GROUPINGS = ("sex", "age", "site")
_METRICS = {"sensitivity": "recall", "specificity": "specificity", "auc": "auc"}


def group_figures(files: pd.DataFrame, examples: pd.DataFrame, probabilities: np.ndarray) -> dict[str, Any]:
    """For each grouping that the data has: its groups' figures, and the gap between the best and the worst."""
    people, binary = any_disease(*per_subject(examples, probabilities))
    result = {}
    for column in GROUPINGS:
        membership, groups = groups_by(files, column)[people["file"]].to_numpy(), {}
        for name in sorted(set(membership) - {""}):
            members = people[membership == name]
            found = shares(scores_of(members, binary[membership == name]), fold_inflation(members))
            patients = int(members["target"].sum())
            groups[name] = (len(members) - patients, patients, found)
        if groups:
            result[column] = grouping_figures(groups)
    return result


def grouping_figures(groups: Mapping[str, tuple[int, int, Mapping[str, Share | None]]]) -> dict[str, Any]:
    """From each group's numbers of controls and patients, and its `shares`."""
    figures = {}
    judged: dict[str, dict[str, Share]] = {metric: {} for metric in _METRICS}
    for name, (controls, patients, found) in groups.items():
        own = {metric: found[key] for metric, key in _METRICS.items()}
        too_small = min(controls, patients) < FEWEST_SUBJECTS_TO_JUDGE
        figures[name] = {
            "patients": patients,
            "controls": controls,
            "too_small_to_judge": too_small,
            **{metric: share.value if share else None for metric, share in own.items()},
            "intervals": {metric: share.interval() if share else None for metric, share in own.items()},
        }
        for metric, share in own.items():
            if share and not too_small:
                judged[metric][name] = share
    return {"groups": figures, "gaps": {metric: _gap(judged[metric]) for metric in _METRICS}}


def _gap(groups: Mapping[str, Share]) -> dict[str, Any] | None:
    """The best and the worst were picked from all pairs, so the lower end holds for all pairs at once.

    Two groups' intervals are joined by Newcombe's method.
    """
    if len(groups) < 2:
        return None
    values = {name: share.value for name, share in groups.items()}

    def widest(z: float, upper: bool) -> float:
        ends = {name: share.interval(z) for name, share in groups.items()}
        return max(
            values[a]
            - values[b]
            + (1 if upper else -1) * math.hypot(ends[a][upper] - values[a], ends[b][not upper] - values[b])
            for a, b in itertools.permutations(groups, 2)
        )

    low, high = widest(critical_value(math.comb(len(groups), 2)), False), widest(critical_value(), True)
    worst, *_, best = sorted(groups, key=values.__getitem__)
    return {"gap": values[best] - values[worst], "interval": [max(low, 0.0), high], "best": best, "worst": worst}


def groups_by(files: pd.DataFrame, column: str) -> pd.Series:
    """Each file's sex, site or age band, or "" if unknown. A subject's first known value holds for all their files."""
    values = files["age_band" if column == "age" else column]
    values = values.mask(values == "").groupby(files["subject"]).transform("first")
    return values.where(values.notna(), "")


def age_bands(ages: pd.Series, firsts: Sequence[int]) -> pd.Series:
    """The name of each age's band, or "" if it is unknown. A band starts at each of the `firsts`."""
    bands = pd.cut(pd.to_numeric(ages), [0, *firsts, np.inf], right=False, labels=band_names(firsts)).astype(object)
    return bands.where(bands.notna(), "")


def band_names(firsts: Sequence[int]) -> list[str]:
    middle = (f"{first} to {following - 1}" for first, following in itertools.pairwise(firsts))
    return [f"under {firsts[0]}", *middle, f"{firsts[-1]} and over"]
