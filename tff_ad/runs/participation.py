"""Who takes part in a round: a seeded sample of the clients or, in a private run, each subject by a secret coin."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_ad.aggregators.private_mean import with_fresh_noise
from tff_ad.algorithms.registry import find_algorithm
from tff_ad.cohorts.partitions import sample_clients
from tff_ad.cohorts.splits import personal_keys
from tff_ad.errors import UserError
from tff_ad.privacy.budget import Budget
from tff_ad.runs.client_datasets import Participant
from tff_ad.runs.federation import Federation
from tff_ad.runs.process_cache import RunningProcess
from tff_ad.settings import RunSettings
from tff_ad.storage.ledger import Ledger
from tff_ad.storage.run_folder import RunFolder


class Participation:
    """Each client that has training examples, or everyone as one client if the algorithm pools them.

    Attributes:
      participants: All who may be sampled.
      privacy: The budget as a summary has it, or None.
    """

    privacy: dict[str, Any] | None = None

    def __init__(self, federation: Federation, settings: RunSettings) -> None:
        self._settings, self.pooled = settings, find_algorithm(settings.algorithm).pooled
        self.participants = self._participants(federation)

    def begin(self, folder: RunFolder, done: int) -> int:
        """How many rounds are left after those `done`. Call it before the folder's settings are first written."""
        return rounds_left(folder, self._settings, done)

    def sample(self, round_number: int) -> np.ndarray:
        """Positions in `participants`."""
        per_round = None if self.pooled else self._settings.clients_per_round
        return sample_clients(len(self.participants), per_round, self._settings.seed, round_number)

    def train(self, process: RunningProcess, state: Any, datasets: Sequence[tf.data.Dataset]) -> tuple[Any, Any]:
        """The state after a round, and its metrics."""
        return process.engine.next(state, datasets)

    def has_failed(self, counts: dict[str, Any], sampled: int) -> bool:
        return counts["non_finite_clients"] == sampled

    def account(self) -> None:
        """Call this before anything about a round is written or shown."""

    def _participants(self, federation: Federation) -> list[Participant]:
        if self.pooled:
            return [Participant(0, np.flatnonzero(federation.partition.trained_on))]
        return [Participant(n, rows) for n, rows in enumerate(federation.partition.training_rows()) if len(rows)]


class PrivateParticipation(Participation):
    """Each subject is a client, and every round is paid for in the ledger."""

    def begin(self, folder: RunFolder, done: int) -> int:
        self._ledger = ledger = Ledger(folder)
        plan = (self._settings, self._settings.rounds or 0, len(self.participants))
        if ledger.is_new:
            ledger.write(dataclasses.asdict(Budget.plan(*plan)), ledger.spent)
        self._budget = Budget(**ledger.budget) if ledger.budget else Budget.of_format_1(*plan)
        self.privacy = dataclasses.asdict(self._budget)
        # A round that was spent and then lost to a kill is not repeated.
        remaining, finished = self._budget.steps - ledger.spent, folder.finished_rounds()
        if done + remaining < max(finished, done, 1):
            kept = " Its finished model is untouched, and can be exported." if finished else ""
            raise UserError(
                f"{folder.path} has lost rounds.csv or checkpoints/, and the budget to train those rounds again is "
                f"spent.{kept}"
            )
        return remaining

    def sample(self, round_number: int) -> np.ndarray:
        return self._budget.sample(len(self.participants))

    def train(self, process: RunningProcess, state: Any, datasets: Sequence[tf.data.Dataset]) -> tuple[Any, Any]:
        # Noise is in the state only during a round, so that no checkpoint can hold it.
        budget = self._budget
        noisy = with_fresh_noise(process.noise_slots, budget.noise_multiplier * budget.clip, budget.expected_subjects)
        state, metrics = process.engine.next(state._replace(aggregator=noisy), datasets)
        return state._replace(aggregator=()), metrics

    def has_failed(self, counts: dict[str, Any], sampled: int) -> bool:
        # Whatever its subjects did, a round must look like any other.
        return False

    def account(self) -> None:
        self._ledger.write(dataclasses.asdict(self._budget), self._ledger.spent + 1)

    def _participants(self, federation: Federation) -> list[Participant]:
        trained_on, cohort = np.flatnonzero(federation.partition.trained_on), federation.cohort
        subjects, keys = cohort.examples["subject"].iloc[trained_on], personal_keys(cohort.files)
        # The number seeds a subject's shuffling and dropout, so it must not depend on who else there is.
        by_subject = subjects.groupby(subjects).indices
        return [Participant(int(keys[name][:7], 16), trained_on[rows]) for name, rows in by_subject.items()]


def rounds_left(folder: RunFolder, settings: RunSettings, done: int) -> int:
    rounds, finished = settings.rounds or 0, max(folder.finished_rounds(), done)
    if rounds < finished:
        raise UserError(f"--rounds={rounds}, but {folder.path} already has {finished}. Choose another --out.")
    return rounds - done


def participation_in(federation: Federation, settings: RunSettings) -> Participation:
    return (PrivateParticipation if settings.dp_epsilon else Participation)(federation, settings)
