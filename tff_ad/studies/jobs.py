"""Spells a plan out as runs, and refuses it, before anything is trained, if a row would not be what it says."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tff_ad.algorithms.registry import declaring, find_algorithm
from tff_ad.cohorts.cohort import Cohort
from tff_ad.errors import UserError
from tff_ad.runs.federation import Federation
from tff_ad.runs.fitness import checked_federation, idle_settings
from tff_ad.runs.training import fingerprint_of
from tff_ad.runs.tuning import is_legacy_run
from tff_ad.settings import RunSettings, as_flags, names_of
from tff_ad.storage.run_folder import RunFolder, read_versioned
from tff_ad.studies.plan import Plan, Row, validate_run_count
from tff_ad.task import load_task, resolved, run_settings, with_defaults
from tff_ad.user_code import code_bytes, without_path

# What a hospital that trains by itself, or pools everything, would not have.
_NOT_FEDERATED = {
    "algorithm": "centralized",
    "attack": None,
    "attackers": 0,
    "client_dropout": 0.0,
    "dp_epsilon": None,
    "aggregator": "",
    "finetune_epochs": 0,
}


@dataclasses.dataclass(frozen=True)
class Job:
    """A run in its place in the table. Rows that need the same run share its folder."""

    row: Row
    fold: str
    candidate: dict[str, Any]
    settings: RunSettings
    name: str

    def folder(self, study: Path) -> Path:
        return study / "runs" / self.name


def jobs_of(plan: Plan, cohort: Cohort) -> list[Job]:
    folds = _folds(plan, cohort)
    first_fold = next(iter(folds.values()))
    validate_run_count(sum(_count_runs_per_fold(row, first_fold, plan, cohort) for row in plan.rows) * len(folds))
    return [
        Job(row, label, candidate, settings, _name(settings))
        for row in plan.rows
        for seed in row.seeds
        for label, fold in folds.items()
        for candidate in (row.candidates if row.trains else [{}])
        for settings in _runs(row, row.given | candidate | fold | {"seed": seed}, plan, cohort)
    ]


def _count_runs_per_fold(row: Row, fold: dict[str, Any], plan: Plan, cohort: Cohort) -> int:
    """The first seed and candidate stand for the others in the number of clients that train alone."""
    run_count = len(row.seeds) * (len(row.candidates) if row.trains else 1)
    if row.baseline != "alone":
        return run_count
    arguments = row.given | row.candidates[0] | fold | {"seed": row.seeds[0]}
    return run_count * sum(1 for _ in _runs(row, arguments, plan, cohort))


def in_stored_folders(jobs: list[Job], study: Path, cohort: Cohort) -> list[Job]:
    """The same jobs, each under the name that the study gave its run if an earlier release named it otherwise."""
    names, stored_names = {job.name for job in jobs}, {}
    for folder in map(RunFolder, sorted(study.glob("runs/*"))):
        # A run of this format has another name only if `train` continued it, and its outcome is then of fewer rounds.
        if folder.path.name not in names and is_legacy_run(folder):
            # A run that the study no longer asks for may name code that is gone.
            with contextlib.suppress(UserError):
                settings = with_defaults(folder.settings())
                fingerprint = fingerprint_of(cohort, settings, is_legacy=True)
                if read_versioned(folder.record)["fingerprint"] == fingerprint:
                    stored_names[_name(settings)] = folder.path.name
    return [dataclasses.replace(job, name=stored_names.get(job.name, job.name)) for job in jobs]


def _folds(plan: Plan, cohort: Cohort) -> dict[str, dict[str, Any]]:
    if plan.folds == "site":
        sites = cohort.files["site"].groupby(cohort.files["subject"])
        if cohort.files["site"].eq("").any() or sites.nunique().max() > 1 or sites.first().nunique() < 2:
            raise UserError('folds = "site" needs two or more sites, and exactly one for every subject.')
        return {site: {"test_site": site} for site in sorted(cohort.files["site"].unique())}
    return {str(fold): {"folds": plan.folds, "fold": fold} for fold in range(1, int(plan.folds) + 1)} or {"": {}}


def _runs(row: Row, given: dict[str, Any], plan: Plan, cohort: Cohort) -> Iterator[RunSettings]:
    if row.baseline:
        # A hyperparameter that only the row's own file declares would be unknown to the baseline.
        own = names_of(find_algorithm(given.get("algorithm", RunSettings.algorithm)).hyperparameters)
        given = {name: value for name, value in given.items() if name not in own or declaring(name)} | _NOT_FEDERATED
    if "audit.auc" in plan.metrics:
        given |= {"audit": True}
    settings = resolved(run_settings(**given))
    if row.chooses and settings.dp_epsilon:
        raise UserError("A study cannot choose among private runs: the choice would escape their budget.")
    if row.baseline != "alone":
        yield settings
        return
    partition = Federation.divide(cohort, settings).partition
    for name, rows in zip(partition.names, partition.training_rows(), strict=True):
        if len(rows):
            yield dataclasses.replace(settings, alone=name)


def _name(settings: RunSettings) -> str:
    anywhere: dict[str, Any] = {"data": "", "workers": None, "ray_address": "", "device": "auto"}
    engine = "local" if settings.engine == "ray" else settings.engine
    defining = as_flags(dataclasses.asdict(dataclasses.replace(settings, engine=engine, **anywhere)))
    # Without the defaults, so that a setting added by a later release renames no run.
    chosen = sorted((name, value) for name, value in defining.items() if value != getattr(RunSettings, name, None))
    digest = hashlib.sha256(ascii(chosen).encode() + code_bytes(settings)).hexdigest()
    return f"{without_path(settings.algorithm)}-{digest[:12]}"


def refuse_unfit_jobs(jobs: Sequence[Job], study: Path, plan: Plan, cohort: Cohort) -> None:
    """A setting of the whole study must have an effect in some row, and a row's own in that row."""
    if all(RunFolder(job.folder(study)).record.is_file() for job in jobs):
        return
    # One fold and one seed stand for a row's others.
    firsts = {(job.row.name, repr(job.candidate)): job for job in reversed(jobs)}
    everywhere = []
    for job in firsts.values():
        task = load_task(job.settings)
        try:
            federation = checked_federation(task, cohort, job.settings)
        except UserError as error:
            raise UserError(f"{job.row.name}: {error}") from None
        if job.row.baseline:
            continue
        idle = idle_settings(task, federation, job.settings)
        if job.settings.audit and "audit.auc" not in plan.metrics:
            idle["audit"] = "audit has no effect on a study without the metric audit.auc."
        if job.settings.finetune_epochs and not federation.partition.measured_on[federation.rows("test")].all():
            raise UserError(f"{job.row.name}: finetune_epochs needs every test subject to be at a client.")
        if idle_names := idle.keys() & job.row.own:
            raise UserError(f"{job.row.name}: {idle[min(idle_names)]}")
        everywhere.append(idle)
    if idle_names := set.intersection(*map(set, everywhere)):
        raise UserError(everywhere[0][min(idle_names)])
