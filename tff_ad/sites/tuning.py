"""The procedures that training needs: a private run's count, validation, calibration and the export's statistics."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tff_ad.metrics.validation import (
    TEMPERATURES,
    best_temperature,
    sums_by_temperature,
    validation_figures,
    validation_sums,
)
from tff_ad.models.inference import tempered
from tff_ad.sites.collective import sum_over_sites
from tff_ad.sites.procedures import ARRAYS, Predictions, ProcedureContext, procedure
from tff_ad.sites.refusals import Reason, Refusal


@procedure
def count_with_noise(context: ProcedureContext) -> dict[str, Any]:
    """Returns the noisy `count` of a private run's training subjects."""
    if not context.data.get_noisy_count:
        raise Refusal(Reason.REQUEST)
    return {"count": float(sum_over_sites(context.data.get_noisy_count()))}


@procedure
def validate_model(context: ProcedureContext) -> dict[str, Any]:
    """Returns a round's validation metrics, without the worst site's loss, which would describe one site."""
    rows, probabilities = _predict_validation_set(context)
    sums = validation_sums(np.zeros(len(rows)), rows, probabilities) if len(rows) else np.zeros((2, 1, 3))
    return validation_figures(*sum_over_sites(sums)) | {"validation_worst_client_loss": None}


@procedure
def fit_temperature(context: ProcedureContext) -> dict[str, Any]:
    """Returns the `temperature` that calibrates the model on the validation subjects."""
    rows, probabilities = _predict_validation_set(context)
    sums: Any = np.zeros((len(TEMPERATURES), 1, 3))
    if len(rows):
        sums = sums_by_temperature(np.zeros(len(rows)), rows, functools.partial(tempered, probabilities))
    return {"temperature": best_temperature(sum_over_sites(sums))}


@procedure
def compute_screening(context: ProcedureContext) -> dict[str, Any]:
    """Returns the statistics of the training examples with which the export detects out-of-distribution input."""
    data = context.data
    if not data.federation:
        raise Refusal(Reason.REQUEST, "It asks about training subjects, outside the privacy budget.")
    task = context.session.task
    training_rows = np.flatnonzero(data.federation.partition.trained_on)
    examples = data.cohort.examples.iloc[training_rows]
    results = []

    def sum_term(term: Callable[[Any], Any], finalize: Callable[[np.ndarray], Any] | None = None) -> np.ndarray:
        total: Any = 0
        contributor_counts: Any = 0
        contributors = []
        for subject, indices in examples.groupby("subject").indices.items():
            features = {name: data.cohort.features[name][training_rows[indices]] for name in task.screening_features}
            value = np.asarray(term(features))
            total = total + value
            contributor_counts = contributor_counts + (value != 0)
            if value.any():
                contributors.append(subject)
        if finalize:
            results.append(np.asarray(finalize(sum_over_sites(total))))
            return results[-1]
        support = data.subjects.isin(contributors)
        if not context.disclosure.try_release([support, data.to_set(examples) & ~support]):
            raise Refusal(Reason.SCREENING)
        # An element to which few subjects contribute, such as a corner pixel, is released as 0.
        is_sufficient, _ = context.disclosure.find_sufficient(np.asarray(contributor_counts))
        results.append(sum_over_sites(total * is_sufficient))
        return results[-1]

    task.serving_function(lambda features: None, sum_term)
    return {ARRAYS: results}


def _predict_validation_set(context: ProcedureContext) -> Predictions:
    if "validation" not in context.get_plan().described_splits:
        raise Refusal(Reason.REQUEST, "It asks about validation subjects who are too few.")
    return context.data.predict("validation")
