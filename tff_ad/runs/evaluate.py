"""`evaluate`: a finished model on another cohort, without the people it has seen."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tff_ad.cohorts.cohort import Cohort, examples_of, load_cohort
from tff_ad.cohorts.description import describe_cohort
from tff_ad.cohorts.labels import Classes
from tff_ad.errors import UserError, listed, require_sites_extra
from tff_ad.metrics.classification import any_disease
from tff_ad.metrics.groups import group_figures
from tff_ad.metrics.held_out import held_out_figures
from tff_ad.runs.predictions import write_predictions
from tff_ad.runs.seen import lacks_signatures, read_seen, recognise_seen, shares_id_scheme
from tff_ad.runs.seen_migration import recompute_signatures, restore_signatures
from tff_ad.runs.served import ServedModel
from tff_ad.settings import (
    ConsortiumSettings,
    DataSettings,
    EvaluationSettings,
    RunSettings,
    data_path,
    names_of,
    names_path,
)
from tff_ad.storage.files import replacing, require_vacant, write_json
from tff_ad.storage.run_folder import FORMAT_VERSION, RunFolder, read_summary


class Evaluation(NamedTuple):
    """The `examples` of the `cohort` that were tested on, their `probabilities`, and the figures."""

    cohort: Cohort
    examples: pd.DataFrame
    probabilities: np.ndarray
    summary: dict[str, Any]


def evaluate(run: Path | str, data: Path | str = "", out: Path | str | None = None, **changes: Any) -> dict[str, Any]:
    """Tests a finished model on another cohort, without the people it has seen. Returns a summary.

    Args:
      run: The run's folder.
      data: The cohort, in any form that `train` takes. None is given with `engine="sites"`.
      out: A new folder for the summary and predictions.csv.
      **changes: The verb's other flags. The run's way of merging classes holds unless `labels` gives another.
    """
    folder = RunFolder(run)
    folder.require_finished()
    trained, own = read_summary(folder.path), folder.settings()
    target = require_vacant(out) if out else None
    given = set(changes) | ({"data"} if data else set())
    choices = EvaluationSettings(**{name: changes.pop(name) for name in names_of(EvaluationSettings) & changes.keys()})
    _refuse_misfits(choices, given)
    if choices.engine == "sites":
        require_sites_extra()
        from tff_ad.sites.evaluation import evaluate_at_sites

        return evaluate_at_sites(folder, choices, target)

    _validate_disjointness_statement(folder.path, "sites" in trained, choices)
    settings = _data_settings(own, str(data), changes)
    model = ServedModel(folder.path, settings.columns)
    labels = {own.healthy: 0} if own.healthy else {}
    cohort = load_cohort(model.task, settings, Classes(tuple(model.classes), labels | trained["data"]["labels"]))
    if choices.split == "subject":
        cohort.people.require_known()
    seen = read_seen(folder.path)
    if lacks_signatures(seen, cohort):
        seen = restore_signatures(seen, cohort)
    if lacks_signatures(seen, cohort):
        seen = recompute_signatures(seen, model.task, folder.path, Path(trained["data"]["folder"]), settings.workers)
    is_same_family = bool(cohort.family) and cohort.family == trained["data"]["family"]
    is_same_corpus = is_same_family and shares_id_scheme(seen, cohort)
    is_related_corpus = is_same_family and not is_same_corpus
    has_unknown_subjects = trained["data"]["subject_origin"] == "unknown"
    if choices.split == "subject":
        _validate_seen_subjects_are_recognisable(
            folder.path, cohort, lacks_signatures(seen, cohort), has_unknown_subjects, is_related_corpus
        )
    # Within one corpus an ID is one person.
    shared_names = choices.shared_names or ("same" if is_same_corpus else None)
    found = answer_unseen(model, cohort, recognise_seen(seen, model.task, cohort, shared_names), settings)
    summary = found.summary | {
        "same_family_as_training": is_related_corpus,
        "trained_on_unknown_subjects": has_unknown_subjects or lacks_signatures(seen, cohort),
        "disjoint_subjects_stated": choices.disjoint_subjects,
    }
    if target:
        with replacing(target) as partial:
            partial.mkdir()
            write_evaluation(partial, found, summary)
    return summary


def answer_unseen(
    model: ServedModel, cohort: Cohort, recognised: Mapping[str, np.ndarray], settings: DataSettings
) -> Evaluation:
    """Applies the model to each file whose subject is not `recognised`."""
    seen = np.any(list(recognised.values()), axis=0)
    by_way = {way: cohort.files["subject"][found].nunique() for way, found in recognised.items() if found.any()}
    if seen.all():
        reasons = [f"{way}: {count} subjects" for way, count in by_way.items()]
        raise UserError(
            f"The run has seen every subject in {settings.data}, so there is nobody to test on.{listed(reasons)}"
        )

    files = cohort.files[~seen]
    replies = model.predict([cohort.root / path for path in files["path"]], settings.workers)
    refused = [f"{path}: {r}" for path, r in zip(files["path"], replies, strict=True) if isinstance(r, UserError)]
    answers = [reply for reply in replies if not isinstance(reply, UserError)]
    if refused:
        if not (answers and settings.skip_unusable):
            advice = " Leave them out with --skip_unusable." if answers else ""
            raise UserError(
                f"The model cannot judge {len(refused)} of {len(files)} files.{advice}{listed(refused, 200)}"
            )
        causes = [str(reply) if isinstance(reply, UserError) else None for reply in replies]
        lost = files.assign(cause=causes).dropna(subset="cause")
        cohort, files = dataclasses.replace(cohort, lost=pd.concat([cohort.lost, lost])), files.drop(lost.index)
    # The exported preprocessing decides how many examples a file has, also if this release's would differ.
    owners = np.repeat(files.index, [len(answer) for answer in answers])
    examples, probabilities = examples_of(cohort.files, owners), np.concatenate(answers)
    if len(cohort.classes) < len(model.classes):
        probabilities = any_disease(examples, probabilities)[1]
    summary = {
        "format_version": FORMAT_VERSION,
        "trained_on_synthetic": model.synthetic,
        "data": describe_cohort(cohort),
        "left_out_as_seen": {
            "files": int(seen.sum()),
            "subjects": cohort.files["subject"][seen].nunique(),
            "recognised_by": by_way,
        },
        "test": held_out_figures(cohort.classes, examples, probabilities),
        "groups": group_figures(cohort.files, examples, probabilities),
    }
    return Evaluation(cohort, examples, probabilities, summary)


def write_evaluation(folder: Path, found: Evaluation, summary: dict[str, Any]) -> None:
    write_predictions(folder / "predictions.csv", found.cohort, found.examples, found.probabilities)
    write_json(folder / "summary.json", summary)


def _validate_disjointness_statement(run_directory: Path, is_consortium_run: bool, choices: EvaluationSettings) -> None:
    """Raises `UserError` unless `choices.disjoint_subjects` is set for exactly a run whose sites hold its record."""
    if is_consortium_run and not choices.disjoint_subjects:
        raise UserError(
            f"--run={run_directory} was trained across sites, and only each site can recognise the subjects that it "
            "trained on. Test on the sites' data with --engine=sites. If --data has no subject of any of the sites, "
            "state that with --disjoint_subjects."
        )
    if choices.disjoint_subjects and not is_consortium_run:
        raise UserError(f"--disjoint_subjects has no effect here: {run_directory} recognises its subjects itself.")


def _validate_seen_subjects_are_recognisable(
    run_directory: Path,
    cohort: Cohort,
    is_without_signatures: bool,
    has_unknown_subjects: bool,
    is_related_corpus: bool,
) -> None:
    """Raises `UserError` if subjects that the run has seen could be in `cohort` without being recognised.

    Args:
      run_directory: The run.
      cohort: The data to test on.
      is_without_signatures: True if the run's record has no signatures, and they could not be recomputed.
      has_unknown_subjects: True if the subjects of the run's own data were unknown.
      is_related_corpus: True if `cohort` and the run's data are different corpora of one family.
    """
    if is_without_signatures:
        cause = (
            f"The run {run_directory} stored no signatures of its files, and not all those files can be read where it "
            "found them, so an altered copy of one would not be recognised. Put the data back and repeat the run's "
            "train command, which stores the signatures, or train a new run."
        )
    elif has_unknown_subjects:
        cause = (
            f"The subjects of the run {run_directory} are unknown, so their other files would not be recognised. "
            "Train a new run on data with known subjects."
        )
    elif is_related_corpus:
        cause = (
            f"This data and the run's are different corpora drawn from {cohort.family}, which have the same people "
            "under different IDs, so another visit of a training subject would not be recognised. Test on a cohort "
            "from elsewhere, or on a manifest of the subjects that you know to be new."
        )
    else:
        return
    raise UserError(f"{cause} --split=example scores the data anyway, with no claim about unseen people.")


def _refuse_misfits(choices: EvaluationSettings, given: set[str]) -> None:
    if choices.engine == "sites":
        for name in sorted(given - {"engine", "disjoint_subjects", *names_of(ConsortiumSettings)}):
            raise UserError(f"--engine=sites cannot take --{name}: each site says how its files are read.")
    elif misplaced := sorted(given & names_of(ConsortiumSettings)):
        raise UserError(f"--{misplaced[0]} needs --engine=sites.")
    elif "data" not in given:
        raise UserError("--data is required.")


def _data_settings(run: RunSettings, data: str, changes: dict[str, Any]) -> DataSettings:
    """What the run was told about its files' people and columns holds for those files only."""
    kept = ["task", "model", "task_options", "age_bands", "labels"]
    kept += ["visits", "within_months"] if run.visits == "conversion" else []
    if run.data == (str(data_path(data)) if names_path(data) else data):
        kept += ["columns", "subject_pattern", "subject_id_pattern", "one_file_per_subject", "visits"]
    return DataSettings(**{name: getattr(run, name) for name in kept} | changes, data=data)
