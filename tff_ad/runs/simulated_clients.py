"""The clients of a simulation, whose data is all in this process."""

import functools
from typing import Any

import numpy as np

from tff_ad.cohorts.partitions import NO_CLIENT
from tff_ad.metrics.classification import per_subject, scores_of
from tff_ad.metrics.validation import best_temperature, sums_by_temperature, validation_figures, validation_sums
from tff_ad.models.flat import Weights
from tff_ad.models.inference import tempered
from tff_ad.runs.client_datasets import ClientDatasets
from tff_ad.runs.federation import Federation
from tff_ad.runs.participation import Participation
from tff_ad.runs.process_cache import RunningProcess
from tff_ad.runs.rounds import RoundResult, has_diverged

_EXAMPLES_CHECKED_FOR_DIVERGENCE = 8


class SimulatedClients:
    """The `Clients` of `train_rounds`. They validate on the examples at `validation_rows` of the cohort."""

    def __init__(
        self,
        process: RunningProcess,
        participation: Participation,
        datasets: ClientDatasets,
        federation: Federation,
        validation_rows: np.ndarray,
    ) -> None:
        self._process, self._participation, self._datasets = process, participation, datasets
        self._features = federation.cohort.features
        self._rows = validation_rows
        self._examples = federation.cohort.examples.iloc[self._rows]
        self._clients = federation.partition.client[self._rows]
        # Finite weights can still overflow in a forward pass, so there always is one.
        training_rows = np.flatnonzero(federation.partition.trained_on)
        self._watched = self._rows if len(self._rows) else training_rows[:_EXAMPLES_CHECKED_FOR_DIVERGENCE]

    def train(self, state: Any, number: int) -> RoundResult:
        participation = self._participation
        sampled = [participation.participants[position] for position in participation.sample(number)]
        datasets = self._datasets.of_round(sampled, self._process.model.features_spec, number)
        state, metrics = participation.train(self._process, state, datasets)
        bytes_a_client = 0 if participation.pooled else 2 * sum(vector.nbytes for vector in state.global_model_weights)
        has_failed = participation.has_failed(metrics["client_work"], len(sampled))
        return RoundResult(state, metrics, bytes_a_client * len(sampled), has_failed)

    def validate(self, weights: Weights) -> dict[str, Any] | None:
        probabilities = self._process.predictor(weights, self._features, self._watched)
        if has_diverged(probabilities):
            return None
        if not len(self._rows):
            return {}
        figures = validation_figures(*validation_sums(self._clients, self._examples, probabilities))
        if NO_CLIENT in self._clients:
            figures["validation_worst_client_loss"] = None
        # The AUC ranks subjects across clients, so it alone is no sum.
        return figures | {
            "validation_subject_auc": scores_of(*per_subject(self._examples, probabilities)).point()["auc"]
        }

    def temperature(self, weights: Weights) -> float:
        """The one that calibrates these `weights` on the validation subjects."""
        raw = self._process.predictor(weights, self._features, self._rows)
        return best_temperature(sums_by_temperature(self._clients, self._examples, functools.partial(tempered, raw)))

    def account(self) -> None:
        self._participation.account()

    def devices(self) -> set[str]:
        return self._process.engine.devices()
