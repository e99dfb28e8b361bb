"""95% intervals. Their width comes from resampling subjects, since one person's examples are not independent.

`python -m benchmarks error_rates` measures how often they hold.
"""

import statistics
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from tff_ad.metrics.classification import Scores

DRAWS = 1000
_DRAWS_AT_ONCE = 100


def critical_value(comparisons: int = 1) -> float:
    """Of the normal distribution, for intervals that hold at 95% all at once (Bonferroni)."""
    return statistics.NormalDist().inv_cdf(1 - 0.025 / comparisons)


class Share(NamedTuple):
    """A figure between 0 and 1, with the number of independent trials that would be as uncertain."""

    value: float
    trials: float

    @classmethod
    def of(cls, value: float, variance: float, subjects: float, inflation: float = 1.0) -> "Share":
        """Adds the doubt of one more subject: nine right out of nine resample to a certainty that nine cannot give."""
        unbiased = variance * subjects / max(subjects - 1, 0.5)
        return cls(value, (value * (1 - value) + 1 / subjects) / (unbiased + 1 / subjects**2) / inflation)

    def interval(self, z: float = critical_value()) -> list[float]:
        """Wilson's."""
        centre = self.value + z**2 / (2 * self.trials)
        margin = z * np.sqrt(max(self.value * (1 - self.value), 0) / self.trials + z**2 / (4 * self.trials**2))
        low, high = np.array([centre - margin, centre + margin]) / (1 + z**2 / self.trials)
        return [float(np.clip(low, 0, self.value)), float(np.clip(high, self.value, 1))]


def shares(scores: Scores, inflation: float = 1.0) -> dict[str, Share | None]:
    """Each metric, from resamples of subjects within their class. `inflation` multiplies its variance."""
    batches, sizes = [scores.weighted(weights) for weights in resampled(scores.subject_targets)], scores.sizes()
    return {
        name: None
        if point is None
        else Share.of(point, np.nanvar(np.concatenate([batch[name] for batch in batches])), sizes[name], inflation)
        for name, point in scores.point().items()
    }


def intervals(scores: Scores, inflation: float = 1.0) -> dict[str, list[float] | None]:
    return {name: share.interval() if share else None for name, share in shares(scores, inflation).items()}


def resampled(targets: np.ndarray) -> Iterator[np.ndarray]:
    """`DRAWS` rows in batches, each saying how often each subject is drawn. The same subjects give the same rows."""
    generator = np.random.default_rng(0)
    for _ in range(DRAWS // _DRAWS_AT_ONCE):
        weights = np.empty((_DRAWS_AT_ONCE, len(targets)))
        for target, count in zip(*np.unique(targets, return_counts=True), strict=True):
            weights[:, targets == target] = generator.multinomial(count, np.full(count, 1 / count), _DRAWS_AT_ONCE)
        yield weights


def shared_training_inflation(test_sets: Collection[Collection[object]], subjects: int) -> float:
    """How much more a mean over test sets varies than resampling shows, when each set also trains the others' models.

    Nadeau and Bengio (2003) replace the variance 1 / J of a mean over J test sets by 1 / J + tested / trained. For k
    folds that is a factor of 1 + k / (k - 1). Resampling subjects already allows for sets that overlap.
    """
    distinct = set(map(frozenset, test_sets))
    if len(distinct) < 2:
        return 1.0
    times = pd.Series([subject for tested in distinct for subject in tested]).value_counts().to_numpy()
    tested, overlap = times.sum() / len(distinct), (times**2).sum() / times.sum()
    # Where the split is by file, nearly every subject is in every set.
    return 1 + min(tested / max(subjects - tested, 1), 1) * len(distinct) / overlap


def fold_inflation(rows: pd.DataFrame) -> float:
    """The same for predictions pooled over the folds that their column `fold` names, if they have one."""
    if "fold" not in rows:
        return 1.0
    return shared_training_inflation(list(rows.groupby("fold")["subject"].agg(set)), rows["subject"].nunique())
