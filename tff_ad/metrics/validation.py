"""Validation and calibration, from sums that each client could make on its own machine.

Each function's sums have a row a client. A subject's figures count at the client that has their first example.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tff_ad.metrics.classification import case_numbers, cross_entropy, mean_by

TEMPERATURES = 2 ** np.linspace(-2, 2, 33)
# The standard deviation of a normal prior on the logarithm of the temperature, which shrinks it towards 1.
_PRIOR_DEVIATION = 0.5
# Validation controls, and as many patients. At these counts tuning harms under 5% of the simulated models of
# `python -m benchmarks.validation_size`: for early stopping and calibration, and for a study's choice of settings.
MIN_SUBJECTS_TO_TUNE = 5
MIN_SUBJECTS_TO_CHOOSE = 10


def has_enough_validation_subjects(counts_by_class: Sequence[int], minimum: int = MIN_SUBJECTS_TO_TUNE) -> bool:
    """Returns whether there are at least `minimum` controls and `minimum` patients to tune on.

    Args:
      counts_by_class: The number of validation subjects of each class. Class 0 is the healthy one.
      minimum: The default is that of early stopping and calibration.
    """
    return bool(min(counts_by_class[0], sum(counts_by_class[1:])) >= minimum)


def example_sums(clients: np.ndarray, targets: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Each client's count, summed loss and number of right answers."""
    columns = [np.ones(len(targets)), cross_entropy(targets, probabilities), probabilities.argmax(1) == targets]
    client = np.unique(clients, return_inverse=True)[1]
    return np.stack([np.bincount(client, column) for column in columns], 1)


def subject_sums(
    clients: np.ndarray, targets: np.ndarray, probabilities: np.ndarray, subjects: np.ndarray
) -> np.ndarray:
    """The same, of the subjects' mean probabilities."""
    first, means = mean_by(subjects, probabilities)
    return example_sums(clients[first], targets[first], means)


def validation_sums(clients: np.ndarray, examples: pd.DataFrame, probabilities: np.ndarray) -> list[np.ndarray]:
    """Both kinds, for `examples` with a `subject` and a `target`."""
    targets, cases = examples["target"].to_numpy(), pd.factorize(case_numbers(examples))[0]
    return [example_sums(clients, targets, probabilities), subject_sums(clients, targets, probabilities, cases)]


def sums_by_temperature(
    clients: np.ndarray, examples: pd.DataFrame, tempered: Callable[[float], Any]
) -> list[np.ndarray]:
    """`subject_sums` at each of `TEMPERATURES`, of the probabilities that `tempered` gives for it."""
    targets, cases = examples["target"].to_numpy(), pd.factorize(case_numbers(examples))[0]
    return [subject_sums(clients, targets, np.asarray(tempered(value)), cases) for value in TEMPERATURES.tolist()]


def validation_figures(examples: np.ndarray, subjects: np.ndarray) -> dict[str, float | None]:
    """From `example_sums` and `subject_sums`."""
    (count, loss, right), (people, subject_loss, subjects_right) = examples.sum(0).tolist(), subjects.sum(0).tolist()
    return {
        "validation_loss": loss / count,
        "validation_subject_loss": subject_loss / people,
        "validation_worst_client_loss": float((examples[:, 1] / examples[:, 0]).max()),
        "validation_accuracy": right / count,
        "validation_subject_accuracy": subjects_right / people,
    }


def best_temperature(sums: Iterable[np.ndarray]) -> float:
    """The one under which the subjects are likeliest, from their `subject_sums` at each of `TEMPERATURES`."""
    losses = np.array([at_one[:, 1].sum() for at_one in sums])
    return float(TEMPERATURES[np.argmin(losses + (np.log(TEMPERATURES) / _PRIOR_DEVIATION) ** 2 / 2)])
