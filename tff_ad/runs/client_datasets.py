"""Each client's `tf.data` pipeline for a round, which reads the cache, shuffles and batches."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tff_ad.algorithms.client_data import build_streaming, client_dataset
from tff_ad.algorithms.group_weights import MAX_GROUPS
from tff_ad.algorithms.randomness import ClientSeed
from tff_ad.cohorts.augmentation import TrainingExamples
from tff_ad.errors import UserError
from tff_ad.runs.federation import Federation
from tff_ad.settings import RunSettings
from tff_ad.task import Task

# Up to here, a run's training examples take the shortcut and stay in memory.
MAX_HELD_BYTES = 256 << 20


class Participant(NamedTuple):
    """A client's number, and the positions of its training examples."""

    number: int
    rows: np.ndarray


class Weighting(NamedTuple):
    """What each client must know of all clients' training examples. What the settings do not ask for is empty.

    Attributes:
      examples_a_subject: Their mean number, which each subject's weights add up to.
      by_class: The weights that make each class count equally.
      groups: The names of the `fair_groups`.
    """

    examples_a_subject: float = 0.0
    by_class: Sequence[float] = ()
    groups: Sequence[str] = ()


def weighting_of(
    total: Callable[[Callable[[Federation], Any]], Any], settings: RunSettings, group_names: Callable[[], list[str]]
) -> Weighting:
    """`total` adds up a function of a federation over all who hold data."""

    def sizes(federation: Federation) -> list[int]:
        subjects = federation.cohort.examples["subject"][federation.partition.trained_on]
        return [len(subjects), subjects.nunique()]

    def class_sizes(federation: Federation) -> np.ndarray:
        trained_on, cohort = federation.partition.trained_on, federation.cohort
        return np.bincount(
            cohort.examples["target"][trained_on], _shares(federation, mean)[trained_on], len(cohort.classes)
        )

    examples, subjects = total(sizes) if settings.subject_weights or settings.class_weights else (0, 1)
    mean, by_class = float(examples / subjects) if settings.subject_weights else 0.0, []
    if settings.class_weights:
        counts = total(class_sizes)
        by_class = (examples / np.count_nonzero(counts) / np.where(counts > 0, counts, 1)).tolist()
    groups = group_names() if settings.fair_groups else []
    if settings.fair_groups and not 2 <= len(groups) <= MAX_GROUPS:
        raise UserError(
            f"--fair_groups={settings.fair_groups} needs 2 to {MAX_GROUPS} groups, and the data has {len(groups)}."
        )
    return Weighting(mean, by_class, groups)


class ClientDatasets:
    """Makes the datasets of a run's clients. They give the same batches whether or not it `streams`.

    A site is given the `weighting`, since its federation is only a part of the whole.
    """

    def __init__(
        self,
        task: Task,
        federation: Federation,
        settings: RunSettings,
        may_stream: bool,
        weighting: Weighting | None = None,
    ) -> None:
        cohort, trained_on = federation.cohort, np.flatnonzero(federation.partition.trained_on)
        names = functools.partial(federation.group_names, str(settings.fair_groups))
        weighting = weighting or weighting_of(lambda term: term(federation), settings, names)
        self._settings, self._examples = settings, TrainingExamples(task, cohort, trained_on, settings.workers)
        self.streams = may_stream and self._examples.bytes > MAX_HELD_BYTES
        self._labels = cohort.examples["target"].to_numpy(np.int32)
        self._shares = _shares(federation, weighting.examples_a_subject)
        by_class = np.array(weighting.by_class)[self._labels] if weighting.by_class else 1
        self._weights = (self._shares * by_class).astype(np.float32)
        self._groups = federation.groups(settings.fair_groups, weighting.groups)
        self._held: dict[int, tf.data.Dataset] = {}
        self._pipeline: Callable[..., tf.data.Dataset] | None = None

    def of_round(
        self, participants: Sequence[Participant], inputs: Mapping[str, tf.TensorSpec], round_number: int
    ) -> list[tf.data.Dataset]:
        """`inputs` are those of the model, which must be the same in each call."""
        if not self.streams:
            return [self._held_dataset(participant, inputs) for participant in participants]
        self._pipeline = self._pipeline or build_streaming(functools.partial(self._examples.read, list(inputs)), inputs)
        seed, epochs, size = self._settings.seed, self._settings.local_epochs, self._settings.batch_size
        # An engine knows only a pipeline's batches. In this order it adds the updates up as it does for held clients.
        ordered = sorted(participants, key=lambda client: -self.size(client))
        return [
            self._pipeline(ClientSeed(seed, round_number, client.number), epochs, size, *self._columns(client))
            for client in ordered
        ]

    def size(self, participant: Participant) -> int:
        """Its examples, with their augmented copies."""
        return len(self._examples.with_copies(participant.rows)[0])

    def _held_dataset(self, participant: Participant, inputs: Mapping[str, tf.TensorSpec]) -> tf.data.Dataset:
        # By its first row, since two subjects of a private run may draw the same number.
        key = int(participant.rows[0])
        if key not in self._held:
            share, rows, labels, weights, groups = self._columns(participant)
            features = self._examples.read(inputs, rows)
            self._held[key] = client_dataset(participant.number, features, labels, weights, groups, share)
        return self._held[key]

    def _columns(self, participant: Participant) -> tuple[Any, ...]:
        rows, origins = self._examples.with_copies(participant.rows)
        share = np.float32(self._shares[origins].mean())
        return share, rows, self._labels[origins], self._weights[origins], self._groups[origins]


def _shares(federation: Federation, examples_a_subject: float) -> np.ndarray:
    """Weights that add up to this for each subject who is trained on, or all 1 if it is 0."""
    subjects = federation.cohort.examples["subject"]
    if not examples_a_subject:
        return np.ones(len(subjects))
    return (examples_a_subject / subjects.map(subjects[federation.partition.trained_on].value_counts())).to_numpy()
