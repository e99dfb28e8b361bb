"""Reads a cohort as formats 1 and 2 did, which guessed at unrecognised labels. Only for repeating a stored run."""

import dataclasses
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import pandas as pd

from tff_ad.cohorts.cohort import Cohort, prepare_cohort
from tff_ad.cohorts.demographics import normalize_sites, parse_years
from tff_ad.cohorts.diagnoses import UNKNOWN_STAGE, sort_by_severity
from tff_ad.cohorts.label_rules import LabelRules
from tff_ad.cohorts.labels import Classes, create_classes, find_healthy_class, label_key, merge_diseases, rename_labels
from tff_ad.cohorts.listing import Listing
from tff_ad.cohorts.sources import read_listing
from tff_ad.cohorts.visits import PROGRESSIVE, STABLE, add_visit_times, get_all_visits
from tff_ad.errors import UserError
from tff_ad.settings import DataSettings
from tff_ad.task import Task

_STAGES = (
    r"smc|scd|sci|subjective.*",
    r"e(arly)?mci",
    r"verymild.*|questionable.*|mci|mildcognitiveimpairment",
    r"l(ate)?mci",
    r"mild.*",
    r"moderate.*",
    r"severe.*",
    r"(probable|possible)?ad|cd|dementia|demented|alzheimer'?s?(disease)?|disease",
)
_SEXES = {**dict.fromkeys(("f", "female", "woman"), "female"), **dict.fromkeys(("m", "male", "man"), "male")}


def load_format_2_cohort(task: Task, settings: DataSettings) -> Cohort:
    """Reads the data of `settings` for the `task`. The caller must confirm the result by the run's fingerprint."""
    listing = read_listing(task, settings.data, _read_parquet)
    files = listing.files
    ages = {text: "" if (years := parse_years(text)) is None else f"{years:g}" for text in files["age"].unique()}
    sexes = files["sex"].str.casefold().replace(_SEXES)
    files = files.assign(site=normalize_sites(files["site"]), sex=sexes, age=files["age"].map(ages))
    listing = dataclasses.replace(listing, files=files, unsupported_files=files.iloc[:0])
    if settings.visits != "all":
        listing = _choose_visits(listing, settings)
    return prepare_cohort(task, settings, listing, _assign_classes(set(listing.files["label"]), settings))


def _read_parquet(task: Task, paths: Sequence[Path]) -> Listing:
    from tff_ad.cohorts.parquet import read_parquet

    splits = ["test" if path.name.startswith("test") else "train" for path in paths]
    return read_parquet(paths, splits, task.columns, task.numbered_classes)


def _get_stage(key: str) -> int:
    return next((rank for rank, pattern in enumerate(_STAGES) if re.fullmatch(pattern, key)), UNKNOWN_STAGE)


def _choose_visits(listing: Listing, settings: DataSettings) -> Listing:
    history = add_visit_times(get_all_visits(listing), in_months=settings.visits == "conversion")
    files = listing.files[history.loc["file", "time"] == 0]
    if settings.visits == "conversion":
        outcomes = _get_outcomes(history[history["time"] >= 0], settings.within_months)
        files = files.assign(label=files["subject"].str.casefold().map(outcomes)).dropna(subset="label")
    return dataclasses.replace(listing, files=files.reset_index(drop=True))


def _get_outcomes(history: pd.DataFrame, window: int) -> dict[str, str]:
    keys = history["label"].map(label_key)
    stages = keys.map(_get_stage)
    has_mci = stages.between(1, 3) | keys.eq("cdr0.5")
    has_dementia = stages.between(4, 7) | keys.isin(["cdr1", "cdr2", "cdr3"])
    outcomes = dict.fromkeys(history["person"][~has_dementia & history["time"].ge(window)], STABLE)
    outcomes |= dict.fromkeys(history["person"][has_dementia & history["time"].le(window)], PROGRESSIVE)
    began_with_mci = set(history["person"][has_mci & history["time"].eq(0)])
    return {person: outcome for person, outcome in outcomes.items() if person in began_with_mci}


def _assign_classes(labels: Collection[str], settings: DataSettings) -> Classes:
    rules = LabelRules.parse(settings.labels)
    declared_names = [name.strip() for name in settings.class_order.split(",") if name.strip()]
    healthy = settings.healthy or (STABLE if settings.visits == "conversion" else next(iter(declared_names), ""))
    renamed = rename_labels(labels, rules)
    healthy_key = find_healthy_class(renamed, healthy)
    if rules.is_binary:
        renamed = merge_diseases(renamed, healthy_key)
    names = {label_key(name): name for name in renamed.values()}
    if len(names) < 2 or (declared_names and names.keys() - set(map(label_key, declared_names))):
        raise UserError("The data does not have the classes of the stored run.")
    if declared_names:
        return create_classes(declared_names, labels, renamed)
    keys, ordered = sort_by_severity(healthy_key, names.keys() - {healthy_key}, _get_stage)
    return create_classes([names[key] for key in keys], labels, renamed, ordered)
