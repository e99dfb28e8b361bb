"""The procedure that scores a model on the sites' test subjects, and withholds what would describe too few."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from tff_ad.metrics import held_out
from tff_ad.metrics.classification import any_disease, find_constant_prediction, per_subject
from tff_ad.metrics.groups import GROUPINGS, grouping_figures, groups_by
from tff_ad.models.inference import tempered
from tff_ad.settings import class_names
from tff_ad.sites.collective import sum_over_sites
from tff_ad.sites.estimates import MetricEstimates, estimate_metrics
from tff_ad.sites.procedures import Predictions, ProcedureContext, procedure

_BINS_PER_SIDE = 5
# Nobody outside knows which sites a set of predictions comes from, so it only must not be a single site's.
_MIN_SITES_OF_A_PREDICTION = 2


@procedure
def describe_test(context: ProcedureContext, temperature: float) -> dict[str, Any]:
    """Returns a summary's `test` and `groups`. If a disease has too few test subjects, all count as one class."""
    data = context.data
    classes = class_names(context.session.settings)
    rows, raw_probabilities = data.predict("test")
    examples = (rows, np.asarray(tempered(raw_probabilities, float(temperature))))
    subjects = per_subject(*examples)
    class_sets = [data.to_set(rows[rows["target"] == target]) for target in range(len(classes))]
    is_merged = not context.disclosure.try_release(class_sets)
    if is_merged:
        examples = any_disease(*examples)
        subjects = any_disease(*subjects)

    by_subject = estimate_metrics(*subjects)
    subject_metrics = _describe_level(context, subjects, by_subject)
    auc_by_disease = {}
    if len(by_subject.subject_counts) > 2:
        for target in np.flatnonzero(by_subject.subject_counts).tolist()[1:]:
            pair = estimate_metrics(*held_out.against_health(*subjects, target))
            interval = pair.compute_intervals()["auc"]
            auc_by_disease[classes[target]] = {"auc": pair.scores.point()["auc"], "interval": interval}
    test = {
        "example": _describe_level(context, examples, estimate_metrics(*examples)),
        "subject": subject_metrics | _compute_curves(context, subjects) | {"auc_by_disease": auc_by_disease},
        **held_out.described_figures([classes[0], "disease"] if is_merged else classes, by_subject.subject_counts),
        "intervals": "95%, from a jackknife of subjects at their sites",
        "diseases_merged": is_merged,
        "shared_subjects": 0,
    }
    groups = {column: _describe_groups(context, subjects, column) for column in GROUPINGS}
    return {"test": test, "groups": {column: metrics for column, metrics in groups.items() if metrics}}


def _describe_level(context: ProcedureContext, predictions: Predictions, estimates: MetricEstimates) -> dict[str, Any]:
    """Returns the metrics per subject or per example.

    Those at the threshold give the diagnoses of the subjects on each side of it, and are withheld if a side is small.
    """
    rows, probabilities = predictions
    predicted = probabilities.argmax(1)
    metrics = held_out.level_figures(estimates.scores, estimates.compute_intervals())
    metrics["constant_prediction"] = find_constant_prediction(metrics["confusion"])
    if not _are_sufficient_predictions(context, [rows[predicted == 0], rows[predicted > 0]]):
        withheld = dict.fromkeys(name for name in estimates.shares if name != "auc")
        return metrics | withheld | {"intervals": metrics["intervals"] | withheld, "confusion": None}
    cells = itertools.product(range(probabilities.shape[1]), repeat=2)
    rows_by_cell = [rows[(rows["target"] == actual) & (predicted == label)] for actual, label in cells]
    return metrics if _are_sufficient_predictions(context, rows_by_cell) else metrics | {"confusion": None}


def _are_sufficient_predictions(context: ProcedureContext, row_sets: Sequence[pd.DataFrame]) -> bool:
    subject_sets = [context.data.to_set(rows) for rows in row_sets]
    return context.disclosure.are_sufficient_or_empty(subject_sets, _MIN_SITES_OF_A_PREDICTION)


def _compute_curves(context: ProcedureContext, subjects: Predictions) -> dict[str, Any]:
    """Returns the calibration and the ROC curve on the same bins, so that neither subdivides the other's.

    A bin is a fifth of the probability on one side of the threshold, merged with its neighbours until sufficient.
    """
    rows, probabilities = subjects
    scores = probabilities[:, 1:].sum(1)
    bins = np.minimum(scores * _BINS_PER_SIDE, _BINS_PER_SIDE - 1).astype(int)
    bins += _BINS_PER_SIDE * (probabilities.argmax(1) > 0)
    ranges = list(itertools.combinations(range(2 * _BINS_PER_SIDE + 1), 2))
    counts = [rows["subject"][(start <= bins) & (bins < end)].nunique() for start, end in ranges]
    is_sufficient, _ = context.disclosure.find_sufficient(np.array(counts))
    sufficient_ranges = set(itertools.compress(ranges, is_sufficient))
    sides = [(0, _BINS_PER_SIDE), (_BINS_PER_SIDE, 2 * _BINS_PER_SIDE)]
    if not sufficient_ranges.issuperset(sides):
        # Any bin that crossed the threshold could be subtracted from the metrics at the threshold.
        return {"calibration": None, "roc": None}

    starts = []
    for start, end in sides:
        starts.append(start)
        for edge in range(start + 1, end):
            if {(starts[-1], edge), (edge, end)} <= sufficient_ranges:
                starts.append(edge)
    merged_bins = np.searchsorted(starts, bins, side="right") - 1
    columns = (np.ones(len(rows)), scores, rows["target"].to_numpy() > 0)
    sums = sum_over_sites(np.stack([np.bincount(merged_bins, column, len(starts)) for column in columns], 1) * 1.0)
    patients = np.r_[0, sums[::-1, 2].cumsum()]
    controls = np.r_[0, sums[::-1, 0].cumsum()] - patients
    roc = {
        "false_positive_rate": (controls / controls[-1]).tolist(),
        "true_positive_rate": (patients / patients[-1]).tolist(),
    }
    return {"calibration": held_out.calibration_curve(sums), "roc": roc}


def _describe_groups(context: ProcedureContext, subjects: Predictions, column: str) -> dict[str, Any] | None:
    """Returns the metrics of the groups by `column` that have enough controls and patients, as does their remainder."""
    data = context.data
    rows, probabilities = any_disease(*subjects)
    membership = groups_by(data.cohort.files, column)[rows["file"]].to_numpy()
    # Groups by site exist only if every site has consented to them.
    min_sites = 1 if column == "site" else None
    candidates = {}
    for name in context.session.list_group_names(column):
        subject_sets = data.to_control_and_patient_sets(rows[membership == name])
        if context.disclosure.are_sufficient(subject_sets, min_sites):
            candidates[name] = subject_sets
    names = context.disclosure.release_groups(candidates, data.to_control_and_patient_sets(rows), min_sites)
    if not names:
        return None

    is_positive = probabilities.argmax(1) > 0
    memberships = [membership == name for name in names] + [~np.isin(membership, names)]
    row_sets = [rows[is_member & side] for is_member in memberships for side in (is_positive, ~is_positive)]
    # With several diseases, the test's own threshold is another one.
    row_sets.append(rows[is_positive != (subjects[1].argmax(1) > 0)])
    shows_threshold = context.disclosure.are_sufficient_or_empty(
        [data.to_set(row_set) for row_set in row_sets], min_sites or _MIN_SITES_OF_A_PREDICTION
    )
    groups = {}
    for name in names:
        estimates = estimate_metrics(rows[membership == name], probabilities[membership == name])
        shares = {
            metric: share if shows_threshold or metric == "auc" else None for metric, share in estimates.shares.items()
        }
        control_count, patient_count = estimates.subject_counts.tolist()
        groups[name] = (control_count, patient_count, shares)
    return grouping_figures(groups)
