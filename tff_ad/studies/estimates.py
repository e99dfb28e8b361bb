"""Means over seeds of out-of-fold figures, with subjects resampled alike for every row."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.stats

from tff_ad.metrics.classification import any_disease, per_subject, scores_of
from tff_ad.metrics.fairness import spread
from tff_ad.metrics.groups import groups_by
from tff_ad.metrics.held_out import FEWEST_SUBJECTS_TO_JUDGE
from tff_ad.metrics.intervals import Share, resampled, shared_training_inflation
from tff_ad.privacy.audit import audit_scores
from tff_ad.runs.outcome import Outcome


class Draws(NamedTuple):
    """A metric for one seed.

    Attributes:
      values: On the data as it is, followed by its value in each resample.
      size: How many subjects it rests on.
      test_sets: The subjects of each fold.
    """

    values: np.ndarray
    size: float
    test_sets: Sequence[frozenset[object]]


class _Metric(NamedTuple):
    """`of` takes a column of weights for each of `subjects`."""

    subjects: Any
    of: Callable[[np.ndarray], np.ndarray]
    size: float


class _Mean(NamedTuple):
    """A mean over seeds. `inflation` multiplies the variance from subjects. `size` counts all seeds' subjects."""

    value: float
    subject_variance: float
    inflation: float
    seed_variance: float
    seeds: int
    size: float

    def variance(self) -> float:
        return self.subject_variance * self.inflation + self.seed_variance

    def critical_value(self, variance: float, comparisons: int = 1) -> float:
        """Student's, with Satterthwaite's degrees of freedom, since a few seeds tell their variance poorly."""
        freedom = (self.seeds - 1) * (variance / self.seed_variance) ** 2 if self.seed_variance > 1e-15 else np.inf
        return float(scipy.stats.t.ppf(1 - 0.025 / comparisons, min(freedom, 1e6)))

    def margin(self, metric: str, subjects: int, comparisons: int = 1) -> float:
        """With the doubt of one more subject, so that a figure on which all resamples agree is not called certain."""
        doubt = _scale(metric) * max(1 / subjects, 0.5 / self.size)
        variance = self.variance() * subjects / max(subjects - 2, 1) + doubt**2
        return self.critical_value(variance, comparisons) * variance**0.5


@dataclasses.dataclass
class Estimator:
    files: pd.DataFrame

    def __post_init__(self) -> None:
        self._targets = self.files.groupby("subject")["target"].max()
        targets = self._targets.to_numpy()
        self._batches = [
            np.ones((1, len(targets)), np.uint8),
            *(batch.astype(np.uint8) for batch in resampled(targets)),
        ]

    def draws(self, metric: str, outcomes: Sequence[Outcome]) -> Draws:
        """The mean over one seed's outcomes, which are several if each site trained alone."""
        metrics = [self._metric(metric, outcome) for outcome in outcomes]
        tested = outcomes[0].part("test")[0]
        folds = tested.groupby("fold")["subject"].unique() if "fold" in tested else [tested["subject"]]
        values = np.mean([self._values(own) for own in metrics], 0)
        return Draws(values, float(np.mean([own.size for own in metrics])), list(map(frozenset, folds)))

    def point(self, metric: str, outcome: Outcome) -> float | None:
        value = self._values(self._metric(metric, outcome), batches=1)[0]
        return None if np.isnan(value) else float(value)

    def estimate(self, metric: str, by_seed: Mapping[int, Draws]) -> dict[str, Any] | None:
        """The `mean` over seeds and its `interval`, or None if the data cannot give the metric."""
        draws = list(by_seed.values())
        if not (mean := self._mean([own.values for own in draws], draws)):
            return None
        if _scale(metric) > 1:
            margin = mean.margin(metric, _people(draws))
            return {"mean": mean.value, "interval": [max(mean.value - margin, 0.0), mean.value + margin]}
        share = Share.of(mean.value, mean.variance() / mean.inflation, mean.size, mean.inflation)
        return {"mean": mean.value, "interval": share.interval(mean.critical_value(mean.variance()))}

    def difference(
        self, metric: str, ours: Mapping[int, Draws], theirs: Mapping[int, Draws], comparisons: int
    ) -> dict[str, Any] | None:
        """Paired, over the seeds that both have. The interval holds at 95% for all `comparisons` at once."""
        seeds = sorted(ours.keys() & theirs.keys())
        by_row = [[row[seed] for seed in seeds] for row in (ours, theirs)]
        means = [self._mean([a.values - b.values for a, b in zip(*by_row, strict=True)], row) for row in by_row]
        if not (means[0] and means[1]):
            return None
        mean = means[0] if means[0].inflation >= means[1].inflation else means[1]
        point, margin = mean.value, mean.margin(metric, min(map(_people, by_row)), comparisons)
        verdict = "inconclusive" if abs(point) <= margin else "higher" if point > 0 else "lower"
        return {"mean": point, "interval": [point - margin, point + margin], "verdict": verdict}

    def _mean(self, values: Sequence[np.ndarray], draws: Sequence[Draws]) -> _Mean | None:
        points = np.array([own[0] for own in values])
        if not len(points) or np.isnan(points).any():
            return None
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            subject_variance = np.nan_to_num(np.nanvar(np.nanmean(values, 0)[1:]))
        inflation = shared_training_inflation([fold for own in draws for fold in own.test_sets], len(self._targets))
        size = np.mean([own.size / _people([own]) for own in draws]) * _people(draws)
        seed_variance = points.var(ddof=1) / len(points) if len(points) > 1 else 0.0
        return _Mean(float(points.mean()), subject_variance, inflation, seed_variance, len(points), float(size))

    def _values(self, metric: _Metric, batches: int | None = None) -> np.ndarray:
        columns = self._targets.index.get_indexer(metric.subjects)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return np.concatenate([metric.of(batch[:, columns].astype(float)) for batch in self._batches[:batches]])

    def _metric(self, metric: str, outcome: Outcome) -> _Metric:
        kind, _, name = metric.partition(".")
        rows, probabilities = outcome.part("measured" if kind == "fairness" else "test")
        if not len(outcome.guesses if kind == "audit" else rows):
            return _Metric([], lambda weights: np.full(len(weights), np.nan), 1)
        if kind == "fairness":
            clients = _accuracies(rows, rows["client"].to_numpy(), probabilities)
            share = {"mean": 1, "std_points": 0.3}.get(name, max(0.1, 1 / rows["client"].nunique()))
            size = share * len(clients.subjects)
            return _Metric(clients.subjects, lambda weights: spread(clients.of(weights))[name], size)
        if kind in ("subject", "disease", "worst_group"):
            rows, probabilities = per_subject(rows, probabilities)
        if kind == "worst_group":
            names = groups_by(self.files, name)[rows["file"]]
            judged = (names.ne("") & (names.groupby(names).transform("size") >= FEWEST_SUBJECTS_TO_JUDGE)).to_numpy()
            groups = _accuracies(rows[judged], names.to_numpy()[judged], probabilities[judged])
            return groups._replace(of=lambda weights: np.fmin.reduce(groups.of(weights), 1, initial=np.nan))
        if kind == "disease":
            (rows, probabilities), name = any_disease(rows, probabilities), name.replace("sensitivity", "recall")
        scores = audit_scores(outcome.guesses) if kind == "audit" else scores_of(rows, probabilities)
        size = len(scores.subjects) if kind == "audit" and "fold" in outcome.guesses else scores.sizes()[name]
        return _Metric(scores.subjects, lambda weights: scores.weighted(weights)[name], size)


def _people(draws: Sequence[Draws]) -> int:
    return len(frozenset().union(*(fold for own in draws for fold in own.test_sets)))


def _scale(metric: str) -> int:
    return 100 if metric.endswith("points") else 1


def _accuracies(rows: pd.DataFrame, owners: np.ndarray, probabilities: np.ndarray) -> _Metric:
    """Each owner's accuracy, as a column. The size is an owner's mean number of subjects."""
    (people, person), (names, owner) = (np.unique(labels, return_inverse=True) for labels in (rows["subject"], owners))
    hits, sizes = np.zeros((2, len(people), len(names)))
    np.add.at(hits, (person, owner), probabilities.argmax(1) == rows["target"].to_numpy())
    np.add.at(sizes, (person, owner), 1)
    return _Metric(people, lambda weights: (weights @ hits) / (weights @ sizes), len(people) / max(len(names), 1))
