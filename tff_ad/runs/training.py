"""Trains the rounds that a run folder lacks, and settles on the weights to keep."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tff_ad.cohorts.cohort import Cohort
from tff_ad.errors import TrainingError, UserError
from tff_ad.execution.stock import refuse_large_cohort
from tff_ad.models.flat import Weights
from tff_ad.models.inference import tempered
from tff_ad.runs.client_datasets import ClientDatasets
from tff_ad.runs.federation import Federation
from tff_ad.runs.fitness import checked_federation, idle_settings
from tff_ad.runs.participation import participation_in
from tff_ad.runs.process_cache import RunCache, RunningProcess, feature_shapes
from tff_ad.runs.recorded import load_recorded_cohort
from tff_ad.runs.rounds import resumable, train_rounds
from tff_ad.runs.served import TrainedModel
from tff_ad.runs.simulated_clients import SimulatedClients
from tff_ad.runs.tuning import ValidationSet, is_legacy_run
from tff_ad.settings import RunSettings, partition_columns
from tff_ad.storage.checkpoints import Checkpoints
from tff_ad.storage.history import History, Row, read_history
from tff_ad.storage.ledger import Ledger
from tff_ad.storage.run_folder import RunFolder, read_versioned
from tff_ad.task import Task, load_task, resolved, run_settings
from tff_ad.user_code import code_bytes


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    """A model beside the data that it can be tested on. Its weights are those of the `kept_round`.

    `validation_set` is None at a site, whose coordinator tunes on the sums over all sites.
    """

    model: TrainedModel
    folder: RunFolder
    federation: Federation
    process: RunningProcess
    history: list[Row]
    kept_round: int
    validation_set: ValidationSet | None = None

    def probabilities(self, rows: np.ndarray, weights: Weights | None = None) -> np.ndarray:
        """For these examples of the cohort, as the exported model would give them."""
        raw = self.process.predictor(weights or self.model.weights, self.federation.cohort.features, rows)
        if not np.isfinite(raw).all():
            raise TrainingError("The model diverged: its probabilities are not finite. Nothing was exported.")
        return np.asarray(tempered(raw, self.model.temperature))


@contextlib.contextmanager
def training(
    cache: RunCache,
    settings: RunSettings,
    out: Path | str,
    cohort: Cohort | None = None,
    expected_fingerprint: str | None = None,
) -> Iterator[TrainedRun]:
    """Trains the run of `settings` in the directory `out` with the help of `cache`, and locks it until the block ends.

    A study gives the `cohort`, which it has checked, and the `expected_fingerprint` of the input that it began with.
    """
    folder = RunFolder(out)
    is_legacy = is_legacy_run(folder)
    settings = folder.with_inherited(resolved(settings), resolved(run_settings(settings.task, settings.model)))
    task = load_task(settings)
    folder.refuse_other_settings(settings)
    # First, so that a missing GPU or cluster is named at once, and Ray's actors start while the data is read.
    placement = cache.placement(settings)
    federation = _federation(cache, folder, task, settings, cohort)
    participation = participation_in(federation, settings)
    if settings.engine == "tff":
        refuse_large_cohort(settings.clients_per_round or len(participation.participants))
    datasets = ClientDatasets(task, federation, settings, placement.reads_the_cache)
    cohort = federation.cohort
    process = cache.process(task, cohort.classes, feature_shapes(cohort), settings, datasets.streams)
    validation_set = ValidationSet.select(federation, settings, is_legacy)
    tuning = validation_set.tuning
    clients = SimulatedClients(process, participation, datasets, federation, validation_set.rows)
    fingerprint = fingerprint_of(cohort, settings, is_legacy)
    if expected_fingerprint not in (None, fingerprint):
        raise UserError("The data, the pretrained weights or a code file changed while the study was running.")

    with folder.claim(settings, fingerprint):
        checkpoints = Checkpoints(folder.path, process.initial_state(settings, len(participation.participants)))
        rows, state = resumable(read_history(folder.path), checkpoints, tuning.early_stopping)
        remaining = participation.begin(folder, len(rows))
        folder.write_settings(settings, fingerprint)
        federation.write_split(folder.path / "split.csv")
        with contextlib.closing(History(folder, rows)) as history:
            kept = train_rounds(clients, state, remaining, history, checkpoints, tuning.early_stopping)
        weights = checkpoints.load_weights(kept)
        model = TrainedModel(
            settings=settings,
            task=task,
            classes=cohort.classes,
            network=process.model,
            weights=weights,
            temperature=clients.temperature(weights) if tuning.calibrate else 1.0,
            synthetic=cohort.synthetic,
            privacy=participation.privacy,
            summed=functools.partial(federation.summed, task.screening_features),
        )
        yield TrainedRun(model, folder, federation, process, history.rows, kept, validation_set)


def fingerprint_of(cohort: Cohort, settings: RunSettings, is_legacy: bool = False) -> str:
    """Changes with the `cohort`, and with the partition's columns, pretrained weights and code that `settings` name.

    `is_legacy` leaves out the column `visit` and the modules that the code imports, as formats 1 and 2 did.
    """
    pretrained = load_task(settings).pretrained()
    dealt_by = cohort.other_columns.filter(partition_columns(settings)).to_numpy().ravel()
    data = cohort.fingerprint() + (pretrained.sha256 if pretrained else "") + "".join(map(ascii, dealt_by))
    if "visit" in partition_columns(settings) and not is_legacy:
        data += ascii(cohort.files["visit"].tolist())
    return hashlib.sha256(data.encode() + code_bytes(settings, includes_imports=not is_legacy)).hexdigest()


def _federation(
    cache: RunCache, folder: RunFolder, task: Task, settings: RunSettings, checked_cohort: Cohort | None
) -> Federation:
    """That of the run in the folder, or of a new one if its settings and data are fit."""

    def load_cohort() -> Cohort:
        return checked_cohort or cache.cohort(task, settings)

    if folder.record.is_file():
        stored = read_versioned(folder.record)["fingerprint"]
        is_legacy = is_legacy_run(folder)
        split = folder.path / "split.csv"
        cohort = load_recorded_cohort(
            load_cohort, task, settings, split, lambda other: fingerprint_of(other, settings, is_legacy) == stored
        )
        by_lot = bool(settings.dp_epsilon) and not Ledger(folder).began_in_format_1
        return Federation.divide(cohort, settings, by_lot)
    if checked_cohort:
        return Federation.divide(checked_cohort, settings)
    federation = checked_federation(task, load_cohort(), settings)
    if messages := idle_settings(task, federation, settings):
        raise UserError(" ".join(messages.values()))
    return federation
