"""`study`: from a plan to tables and a report."""

import logging
import shlex
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tff_ad.cohorts.augmentation import TrainingExamples
from tff_ad.cohorts.cohort import Cohort
from tff_ad.errors import TrainingError, UserError, listed
from tff_ad.progress import track
from tff_ad.reports.pages import write_report
from tff_ad.runs.federation import Federation
from tff_ad.runs.outcome import Outcome, describe_outcome
from tff_ad.runs.process_cache import RunCache
from tff_ad.runs.tuning import ValidationSet
from tff_ad.settings import RunSettings, as_flags
from tff_ad.storage.files import write_csv, write_json
from tff_ad.storage.history import read_history
from tff_ad.storage.run_folder import FORMAT_VERSION, RunFolder, claimed, read_versioned
from tff_ad.studies.baseline import baseline_outcome, baseline_values
from tff_ad.studies.estimates import Estimator
from tff_ad.studies.fingerprints import compute_fingerprints, validate_stored_runs
from tff_ad.studies.jobs import Job, in_stored_folders, jobs_of, refuse_unfit_jobs
from tff_ad.studies.plan import Plan, read_plan
from tff_ad.studies.results import Result, RowResults, result_lines, row_figures
from tff_ad.studies.validation_sets import select_validation_sets, validate_choices
from tff_ad.studies.workers import stored_outcome, study_cohort, train_all
from tff_ad.task import load_task, resolved, run_settings


def run_study(study: str, out: Path | str, **overrides: Any) -> dict[str, Any]:
    """Trains the runs that a study lacks, and returns its summary. Call it under `if __name__ == "__main__"`.

    Args:
      study: A shipped study's name, or a TOML file.
      out: The study's folder.
      **overrides: Settings for every run, and `seeds` to use only so many.
    """
    plan, folder = read_plan(study, **overrides), Path(out).resolve()
    first, run_cache = resolved(run_settings(**plan.rows[0].given | plan.rows[0].candidates[0])), RunCache()
    record = folder / "study.json"
    cohort = study_cohort(run_cache, first, record)
    jobs = in_stored_folders(jobs_of(plan, cohort), folder, cohort)
    baselines = {row.baseline: baseline_values(cohort, row.baseline) for row in plan.rows if not row.trains}
    training_jobs = [job for job in jobs if job.row.trains]
    refuse_unfit_jobs(training_jobs, folder, plan, cohort)
    validation_sets = select_validation_sets(training_jobs, folder, cohort)
    validate_choices(training_jobs, validation_sets, folder, plan.choose_on)
    runs = {job.folder(folder): job.settings for job in training_jobs}
    fingerprints = compute_fingerprints(runs, cohort)
    identity = {"study": plan.name, "fingerprint": cohort.fingerprint()}
    with claimed(folder, record, "study"):
        if record.exists() and not identity.items() <= read_versioned(record).items():
            raise UserError(f"--out={out} holds another study, or this one on other data. Choose another.")
        validate_stored_runs(fingerprints, folder)
        write_json(record, {"format_version": FORMAT_VERSION, **identity})
        outcomes = {path: stored_outcome(path, settings) for path, settings in runs.items()}
        waiting = {path: settings for path, settings in runs.items() if not outcomes[path]}
        logging.getLogger(__name__).info(
            "%s has %d runs, of which %d are still to do.", plan.name, len(runs), len(waiting)
        )
        _prepare_once(run_cache, list(waiting.values()), cohort, record)
        ended_runs = train_all(waiting, fingerprints, first, record)
        failures = dict(track(ended_runs, "Runs", len(runs), len(runs) - len(waiting)))
        outcomes |= {path: stored_outcome(path, settings) for path, settings in waiting.items()}

        results = [
            _result(job, folder, outcomes, failures, validation_sets.get(job.name))
            if job.row.trains
            else _baseline_result(job, cohort, baselines[job.row.baseline])
            for job in jobs
        ]
        estimator = Estimator(cohort.files)
        flags = (f"--{name}={value}" for name, value in as_flags(overrides).items())
        summary = {
            "format_version": FORMAT_VERSION,
            "command": shlex.join(["tff-ad", "study", f"--study={study}", *flags, "--out=NEW"]),
            **_summarize(plan, results, cohort, estimator),
            "devices": sorted({device for path in runs for device in RunFolder(path).devices()}),
        }
        lines = result_lines(plan, results, cohort, estimator)
        write_csv(folder / "results.csv", list(lines[0]), lines)
        write_report(folder, summary)
        write_json(folder / "summary.json", summary)
    return summary


def _prepare_once(run_cache: RunCache, waiting: list[RunSettings], cohort: Cohort, record: Path) -> None:
    """Fills the cache on all cores, so that the workers do not each do so."""
    tasks = {(task.preparation_options(), task.augments): (task, s) for s in waiting if (task := load_task(s))}
    for task, settings in tasks.values():
        prepared = study_cohort(run_cache, settings, record)
        if prepared.fingerprint() != cohort.fingerprint():
            raise UserError("The study's rows read different files, so they cannot be compared.")
        TrainingExamples(task, prepared, np.arange(len(prepared.examples)), settings.workers)


def _result(
    job: Job,
    study: Path,
    outcomes: dict[Path, Outcome | None],
    failures: dict[Path, str],
    validation_set: ValidationSet | None,
) -> Result:
    folder = job.folder(study)
    # `train` may have continued the run after its outcome was stored.
    history = read_history(folder)[: job.settings.rounds]
    return Result(job, outcomes[folder], history, failures.get(folder, ""), validation_set)


def _baseline_result(job: Job, cohort: Cohort, values: pd.DataFrame) -> Result:
    try:
        return Result(job, baseline_outcome(cohort, values, job.settings), [], "")
    except UserError as error:
        return Result(job, None, [], str(error))


def _summarize(plan: Plan, results: list[Result], cohort: Cohort, estimator: Estimator) -> dict[str, Any]:
    by_row: dict[str, list[Result]] = {row.name: [] for row in plan.rows}
    for result in results:
        by_row[result.job.row.name].append(result)
    rows = {name: RowResults.choose(own, plan.choose_on) for name, own in by_row.items()}
    failures = [{"row": r.job.row.name, "run": r.job.name, "cause": r.failure} for r in results if r.failure]
    shown = next((name for name, row in rows.items() if row.pooled), None)
    if shown is None:
        raise TrainingError(f"Every row has a failed run:{listed(sorted({failure['cause'] for failure in failures}))}")
    federation = Federation.divide(cohort, rows[shown].results[0].job.settings)
    return {
        "study": plan.name,
        **{name: getattr(plan, name) for name in ("title", "about", "folds", "choose_on", "plot_x")},
        "metrics": list(plan.metrics),
        "rows": row_figures(plan, rows, cohort, estimator),
        "failures": failures,
        "shown_in_detail": shown,
        **describe_outcome(federation, next(iter(rows[shown].pooled.values()))[0]),
    }
