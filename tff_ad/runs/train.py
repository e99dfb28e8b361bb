"""`train`: from files to a finished run folder and its summary."""

import concurrent.futures
import importlib.metadata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from tff_ad.errors import require_sites_extra
from tff_ad.execution.devices import HOST
from tff_ad.metrics.held_out import held_out_figures
from tff_ad.reports.pages import write_report
from tff_ad.runs.outcome import Outcome, describe_outcome, finetuned
from tff_ad.runs.predictions import write_predictions
from tff_ad.runs.process_cache import RunCache
from tff_ad.runs.seen import record_seen
from tff_ad.runs.served import TrainedModel, save_model, write_screening
from tff_ad.runs.training import TrainedRun, training
from tff_ad.runs.tuning import ValidationSet
from tff_ad.settings import RunSettings
from tff_ad.storage.checkpoints import weights_digest
from tff_ad.storage.files import write_json
from tff_ad.storage.history import Row
from tff_ad.storage.run_folder import FORMAT_VERSION, RunFolder
from tff_ad.task import shortest_flags
from tff_ad.user_code import without_path

_REPEATED = ("task", "model", "split", "attack", "attackers")


def train(settings: RunSettings, out: Path | str) -> dict[str, Any]:
    """Trains, evaluates and exports the run of these `settings` into `out`, or resumes it. Returns the summary."""
    if settings.engine == "sites":
        require_sites_extra()
        from tff_ad.sites.coordinator import train_at_sites

        return train_at_sites(settings, out)
    with RunCache() as run_cache, training(run_cache, settings, out) as run:
        return finish(run_cache, run, "train", shortest_flags(run.model.settings))


def finish(run_cache: RunCache, run: TrainedRun, verb: str, flags: Mapping[str, Any], **more: Any) -> dict[str, Any]:
    """Tests a run on the data at hand, and publishes it with `more` in its summary."""
    folder, federation, outcome = run.folder, run.federation, Outcome.of(run)
    validation_set = run.validation_set or ValidationSet.select(federation, run.model.settings)
    validation_subjects = sum(validation_set.counts_by_class)
    summary = {
        **describe_run(run.model, folder, run.history, run.kept_round, validation_subjects),
        **describe_outcome(federation, outcome),
        "attention": _attention(run),
        **more,
    }
    if run.validation_set:
        summary["tuning"] = validation_set.tuning.describe() | {"counts_by_class": validation_set.counts_by_class}
    if run.model.settings.finetune_epochs:
        tuned = finetuned(run_cache, run, outcome)
        test = held_out_figures(federation.cohort.classes, tuned.examples, tuned.probabilities)
        summary["finetuned"] = {"test": test, "fairness": tuned.fairness()}
    folder.summary.unlink(missing_ok=True)
    write_predictions(folder.path / "predictions.csv", federation.cohort, *outcome.part("test"))
    record_seen(folder.path, federation.cohort, federation.file_split.ne("test").to_numpy())
    publish(run.model, folder, summary, verb, flags)
    return summary


def publish(
    model: TrainedModel, folder: RunFolder, summary: dict[str, Any], verb: str, flags: Mapping[str, Any]
) -> None:
    """Writes the SavedModel, the command that made it, and the report."""
    # The summary marks a finished run, so it goes first and comes back last.
    folder.summary.unlink(missing_ok=True)
    folder.write_command(verb, flags)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        report = thread.submit(write_report, folder.path, summary)
        write_screening(folder.path, save_model(model, folder.saved_model, summary["rounds"]))
    report.result()
    write_json(folder.summary, summary)


def describe_run(
    model: TrainedModel, folder: RunFolder, history: list[Row], kept_round: int, validation_subjects: int
) -> dict[str, Any]:
    """The part of a summary that is not about the data or the test."""
    pretrained = model.task.pretrained()
    return {
        "format_version": FORMAT_VERSION,
        **{name: getattr(model.settings, name) for name in _REPEATED},
        "algorithm": without_path(model.settings.algorithm),
        "rounds": len(history),
        "kept_round": kept_round,
        "validation_subjects": validation_subjects,
        "temperature": model.temperature,
        "weights_sha256": weights_digest(model.weights),
        "pretrained": pretrained._asdict() if pretrained else None,
        "finetuned": None,
        "privacy": model.privacy,
        "clients_left_out": {
            kind: int(sum(row[f"{kind}_clients"] for row in history)) for kind in ("empty", "non_finite", "dropped")
        },
        "devices": folder.devices(),
        "versions": {
            name: importlib.metadata.version(name) for name in ("tff-ad", "tensorflow", "tensorflow-federated")
        },
    }


def _attention(run: TrainedRun) -> dict[str, Any]:
    cohort, rows, network = run.federation.cohort, run.federation.rows("test"), run.model.network
    subjects = [rows[own] for own in cohort.examples.iloc[rows].groupby("subject").indices.values()]
    network.assign(run.model.weights)
    with tf.device(HOST):
        return run.model.task.attention_maps(network.classify, cohort.features, subjects)
