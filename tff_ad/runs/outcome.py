"""A trained model's answers on held-out examples. A study stores one for each run and pools them over folds."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from tff_ad.cohorts.description import describe_cohort, describe_people
from tff_ad.metrics.classification import cross_entropy, find_constant_prediction, per_subject, scores_of
from tff_ad.metrics.fairness import client_fairness
from tff_ad.metrics.groups import group_figures
from tff_ad.metrics.held_out import held_out_figures
from tff_ad.metrics.intervals import fold_inflation, intervals
from tff_ad.privacy.audit import audit_scores, membership_guesses
from tff_ad.progress import track
from tff_ad.runs.client_datasets import ClientDatasets, Participant
from tff_ad.runs.federation import Federation
from tff_ad.runs.process_cache import RunCache, feature_shapes
from tff_ad.runs.training import TrainedRun
from tff_ad.settings import SplitSettings
from tff_ad.storage.files import read_arrays, write_arrays

_TABLES = ("examples", "guesses")


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The tables have a row for each row of `probabilities`, and for each audited subject.

    Attributes:
      examples: `file`, `subject` and `target`; `test` and `measured`, for whether the example counts in the test
        figures and in its `client`'s accuracy; and `unit`, which names what was dealt to that client whole.
        `model` names the model that gave the answer, if there are several.
      guesses: The membership audit's, or empty.
    """

    examples: pd.DataFrame
    probabilities: np.ndarray
    guesses: pd.DataFrame

    @classmethod
    def of(cls, trained_run: TrainedRun) -> Self:
        federation, guesses = trained_run.federation, pd.DataFrame()
        if trained_run.model.settings.audit or trained_run.model.privacy:
            rows = np.union1d(federation.rows("test"), np.flatnonzero(federation.partition.trained_on))
            audited = federation.cohort.examples.assign(trained_on=federation.partition.trained_on).iloc[rows]
            guesses = membership_guesses(
                audited, cross_entropy(audited["target"].to_numpy(), trained_run.probabilities(rows))
            )
        examples = held_out_examples(federation, trained_run.model.settings)
        return cls(examples, trained_run.probabilities(examples.index.to_numpy()), guesses)

    @classmethod
    def pooled(cls, outcomes: Sequence[Self]) -> Self:
        """Of several folds. The tables gain their `fold`, and a `model` that differs from fold to fold."""

        def marked(table: pd.DataFrame, fold: int) -> pd.DataFrame:
            return table.assign(fold=fold, model=f"{fold}/" + table.get("model", ""))

        if len(outcomes) == 1:
            return outcomes[0]
        examples, guesses = (
            pd.concat([marked(getattr(outcome, name), fold) for fold, outcome in enumerate(outcomes)])
            for name in _TABLES
        )
        return cls(examples, np.concatenate([outcome.probabilities for outcome in outcomes]), guesses)

    def part(self, which: str) -> tuple[pd.DataFrame, np.ndarray]:
        """The "test" or the "measured" examples, and their probabilities."""
        chosen = self.examples[which].to_numpy()
        return self.examples[chosen], self.probabilities[chosen]

    def predicts_one_class(self) -> bool:
        """Returns whether every test subject gets the same class."""
        return find_constant_prediction(scores_of(*per_subject(*self.part("test"))).confusion()) is not None

    def fairness(self) -> dict[str, Any] | None:
        examples, probabilities = self.part("measured")
        if not len(examples):
            return None
        correct = probabilities.argmax(1) == examples["target"].to_numpy()
        return {
            **client_fairness(correct, examples["client"].to_numpy(), examples["unit"].to_numpy()),
            "measured_on": "test" if examples["test"].all() else "within_subject",
        }

    def save(self, path: Path) -> None:
        tables = {name: getattr(self, name) for name in _TABLES}
        columns = {f"{name}.{column}": np.array(list(t[column])) for name, t in tables.items() for column in t}
        write_arrays(path, {"probabilities": self.probabilities, **columns})

    @classmethod
    def load(cls, path: Path) -> Self | None:
        if not (arrays := read_arrays(path)):
            return None
        examples, guesses = (
            pd.DataFrame({key.partition(".")[2]: array for key, array in arrays.items() if key.startswith(name)})
            for name in _TABLES
        )
        return cls(examples, arrays["probabilities"], guesses)


def held_out_examples(federation: Federation, settings: SplitSettings) -> pd.DataFrame:
    """`Outcome.examples`, indexed by position in the cohort."""
    partition, examples = federation.partition, federation.cohort.examples
    examples = examples.assign(
        test=examples.index.isin(federation.rows("test")),
        measured=partition.measured_on,
        client=np.array([*partition.names, ""])[partition.client],
        unit=examples.index if settings.partition == "iid" else examples["subject"],
    )
    return examples[examples["test"] | examples["measured"]]


def finetuned(run_cache: RunCache, trained_run: TrainedRun, shared: Outcome) -> Outcome:
    """Every client's copy on that client's held-out examples. A client with nothing to train on keeps the model."""
    federation, partition = trained_run.federation, trained_run.federation.partition
    examples, probabilities = shared.part("measured")
    plain: dict[str, Any] = {"fair_groups": None, "attack": None, "client_dropout": 0.0, "aggregator": ""}
    plain |= {"dp_epsilon": None, "hyperparameters": {}, "local_epochs": trained_run.model.settings.finetune_epochs}
    settings = dataclasses.replace(trained_run.model.settings, algorithm="centralized", **plain)
    datasets = ClientDatasets(
        trained_run.model.task, federation, settings, run_cache.placement(settings).reads_the_cache
    )
    process = run_cache.process(
        trained_run.model.task, federation.cohort.classes, feature_shapes(federation.cohort), settings, datasets.streams
    )
    start = process.initial_state(settings)._replace(global_model_weights=trained_run.model.weights)
    for number, rows in track(enumerate(partition.training_rows()), "Fine-tuning", len(partition.names)):
        own = examples["client"].eq(partition.names[number]).to_numpy()
        if own.any() and len(rows):
            client = datasets.of_round([Participant(number, rows)], process.model.features_spec, round_number=1)
            state, _ = process.engine.next(start, client)
            probabilities[own] = trained_run.probabilities(examples.index[own].to_numpy(), state.global_model_weights)
    return Outcome(examples.assign(model=examples["client"]), probabilities, shared.guesses)


def describe_outcome(federation: Federation, outcome: Outcome) -> dict[str, Any]:
    cohort, audit = federation.cohort, None
    if len(outcome.guesses) and outcome.guesses["member"].nunique() == 2:
        scores = audit_scores(outcome.guesses)
        audit = {"auc": scores.point()["auc"], "interval": intervals(scores, fold_inflation(outcome.examples))["auc"]}
    subjects = cohort.files["subject"].groupby(federation.file_split == "test").agg(set)
    return {
        "data": describe_cohort(cohort),
        "people": describe_people(cohort.files, federation.file_split, cohort.classes),
        "clients": federation.label_mix(),
        "test": {
            **held_out_figures(cohort.classes, *outcome.part("test")),
            "shared_subjects": len(subjects[True] & subjects[False]),
        },
        "fairness": outcome.fairness(),
        "groups": group_figures(cohort.files, *outcome.part("test")),
        "audit": audit,
    }
