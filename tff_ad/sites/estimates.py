"""Classification metrics with intervals, from sealed sums over the sites.

The sites count their predictions by true class, predicted class and a fine bin of the score, and every metric follows
from that table, which the coordinator never sees. For the intervals, each site finds how far each metric moves without
one of its subjects, and adds up those moves and their squares: a jackknife within classes.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.special

from tff_ad.metrics.classification import Scores, metric_sizes
from tff_ad.metrics.intervals import Share
from tff_ad.sites.collective import sum_over_sites

_SCORE_BIN_COUNT = 2048
_SUBJECTS_PER_BATCH = 100


class MetricEstimates(NamedTuple):
    """`subject_counts` has the number of subjects in each true class."""

    scores: Scores
    shares: dict[str, Share | None]
    subject_counts: np.ndarray

    def compute_intervals(self) -> dict[str, list[float] | None]:
        return {name: share.interval() if share else None for name, share in self.shares.items()}


def estimate_metrics(rows: pd.DataFrame, probabilities: np.ndarray) -> MetricEstimates:
    """Returns the metrics over all sites, from this site's `probabilities` for `rows` of `subject` and `target`."""
    class_count = probabilities.shape[1]
    targets = rows["target"].to_numpy(int)
    predicted = probabilities.argmax(1)
    actual_counts, predicted_counts = sum_over_sites(
        [[rows["subject"][labels == k].nunique() for k in range(class_count)] for labels in (targets, predicted)]
    )
    log_odds = scipy.special.logit(probabilities[:, 1:].sum(1, dtype=np.float64).clip(1e-30, 1 - 1e-9))
    subject_count, row_count, total, squares = sum_over_sites(
        [rows["subject"].nunique(), len(log_odds), log_odds.sum(), (log_odds**2).sum()]
    )
    mean = total / row_count
    deviation = np.sqrt(max(squares / row_count - mean**2, 0)) + 1e-9
    bins = (scipy.special.expit((log_odds - mean) / deviation) * (_SCORE_BIN_COUNT - 1)).astype(int)

    shape = (class_count, class_count, _SCORE_BIN_COUNT)
    cells = np.ravel_multi_index((targets, predicted, bins), shape)
    table = sum_over_sites(np.bincount(cells, minlength=np.prod(shape)))
    occupied = np.flatnonzero(table)
    all_cells = occupied.repeat(table[occupied])
    all_targets, all_predicted, all_bins = np.unravel_index(all_cells, shape)
    # Each cell stands in for a subject, so that weights can remove one subject's predictions from it.
    scores = Scores(all_targets, np.eye(class_count)[all_predicted], all_cells, ranks=all_bins)

    variances = _estimate_variances(scores, rows, np.searchsorted(occupied, cells), table[occupied], class_count)
    sizes = metric_sizes(actual_counts, predicted_counts, int(subject_count))
    shares = {
        name: None if point is None else Share.of(point, variance, sizes[name])
        for (name, point), variance in zip(scores.point().items(), variances, strict=True)
    }
    return MetricEstimates(scores, shares, actual_counts)


def _estimate_variances(
    scores: Scores, rows: pd.DataFrame, cell_indices: np.ndarray, cell_sizes: np.ndarray, class_count: int
) -> np.ndarray:
    """Returns each metric's jackknife variance. `cell_indices` has the index in `cell_sizes` of each of the `rows`."""
    points = scores.point()
    subject_indices, subjects = rows["subject"].factorize()
    counts = scipy.sparse.csr_matrix(
        (np.ones(len(rows)), (subject_indices, cell_indices)), (len(subjects), len(cell_sizes))
    )
    worst_targets = rows["target"].groupby(subject_indices).max().to_numpy(int)
    moments = np.zeros((class_count, 3, len(points)))
    for start in range(0, len(subjects), _SUBJECTS_PER_BATCH):
        batch = slice(start, start + _SUBJECTS_PER_BATCH)
        without = scores.weighted(1 - counts[batch].toarray() / cell_sizes)
        moves = np.nan_to_num(np.stack([without[name] - (point or 0) for name, point in points.items()], 1))
        np.add.at(moments, worst_targets[batch], np.stack([np.ones_like(moves), moves, moves**2], 1))
    size, total, squares = sum_over_sites(moments).swapaxes(0, 1)
    size = np.maximum(size, 1)
    # Scaled to the variance that resampling within classes gives, which is what `Share.of` takes.
    return (((size - 1) / size) ** 2 * np.maximum(squares - total**2 / size, 0)).sum(0)
