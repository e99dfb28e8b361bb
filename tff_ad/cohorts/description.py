"""What a cohort holds and what it has lost, for `inspect` and for summaries."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import scipy.stats

from tff_ad.cohorts.cohort import Cohort, load_cohort
from tff_ad.cohorts.sources import list_files
from tff_ad.cohorts.visits import with_chosen_visits
from tff_ad.errors import UserError, listed
from tff_ad.metrics.confounds import check_confounds
from tff_ad.metrics.groups import groups_by
from tff_ad.settings import DataSettings
from tff_ad.storage.files import replacing, require_vacant, write_json
from tff_ad.task import load_task


def inspect_data(settings: DataSettings, out: Path | str | None = None) -> dict[str, Any]:
    """Reads and prepares the data of these `settings` as `train` would, and describes it.

    `out` is a new folder for the description and for the task's quality control, which is written even if files are
    refused.
    """
    task = load_task(settings)
    if not out:
        return describe_cohort(load_cohort(task, settings))
    output_directory = require_vacant(out)
    listing = with_chosen_visits(list_files(task, settings.data), settings)
    with replacing(output_directory) as partial:
        partial.mkdir(mode=0o700)
        files = {path: listing.root / path for path in listing.files["path"]}
        task.write_quality_control(partial, files, settings.workers)
        try:
            description = describe_cohort(load_cohort(task, settings))
        except UserError as error:
            # Raised after the block, so that the quality control is published.
            cohort_error = error
        else:
            write_json(partial / "data.json", description)
            return description
    raise cohort_error


def describe_people(files: pd.DataFrame, split: pd.Series, classes: Sequence[str]) -> list[dict[str, Any]]:
    """A paper's first table: a row for each site and split, and for all together. A person's age is their first."""
    files = files.assign(split=split, age=pd.to_numeric(files["age"]), sex=groups_by(files, "sex"))

    # Which of two codes means female cannot be told.
    in_words = files["sex"].isin(["female", "male"]).any()

    def row(site: str, name: str, own: pd.DataFrame) -> dict[str, Any]:
        people = own.groupby("subject").agg({"age": "min", "sex": "first"})
        ages, sexes = people["age"].dropna(), people["sex"][people["sex"].isin(["female", "male", "other"])]
        return {
            "site": site,
            "split": name,
            "subjects": len(people),
            "age": {"known": len(ages), "mean": ages.mean(), "sd": ages.std()} if len(ages) > 1 else None,
            "sex": {"known": len(sexes), "female": int(sexes.eq("female").sum())} if in_words else None,
            "classes": {label: own["subject"][own["label"] == label].nunique() for label in classes},
        }

    sites = (
        [(str(site or "not given"), own) for site, own in files.groupby("site")] if files["site"].nunique() > 1 else []
    )
    return [
        row(site, name, own[own["split"] == name])
        for site, own in [*sites, ("all", files)]
        for name in ("train", "validation", "test")
        if own["split"].eq(name).any()
    ] + [row("all", "all", files)]


def describe_cohort(cohort: Cohort) -> dict[str, Any]:
    files, skipped = cohort.files, [f"{row.path}: {row.cause}" for row in cohort.lost.itertuples()]
    return {
        "folder": str(cohort.root),
        "synthetic": cohort.synthetic,
        "fingerprint": cohort.fingerprint(),
        "subject_origin": cohort.people.origin,
        "subject_doubt": cohort.people.doubt,
        "labels": cohort.labels.numbers,
        "classes": {
            name: {
                "subjects": files["subject"][files["target"] == target].nunique(),
                "files": int(files["target"].eq(target).sum()),
                "examples": int(cohort.examples["target"].eq(target).sum()),
            }
            for target, name in enumerate(cohort.classes)
        },
        "columns": [name for name in ("site", "split", "sex", "age") if files[name].ne("").any()],
        "family": cohort.family,
        "confounds": check_confounds(files, cohort.traits, cohort.symptoms),
        "skipped": skipped,
        "losses": describe_losses(files, cohort.lost),
        "notes": [*cohort.notes, *cohort.people.notes, *([f"Files left out:{listed(skipped)}"] if skipped else [])],
    }


_MOST_P = 0.025


def describe_losses(kept: pd.DataFrame, lost: pd.DataFrame) -> dict[str, Any]:
    """By class and by site: the files lost and listed in each, and whether they differ by more than chance.

    A loss that falls on one class or site can bias every figure.
    """
    if lost.empty:
        return {}
    files = pd.concat([kept.assign(lost=0), lost.assign(lost=1)], ignore_index=True).drop_duplicates(
        "path", keep="last"
    )
    # One person's files tend to fail together, so where all are named a person counts once.
    named = lost["subject"].ne("").all() and kept["subject"].ne("").all()
    units = files["subject" if named else "path"]
    losses = {}
    for name, column in (("class", "label"), ("site", "site")):
        known = files[files[column] != ""]
        if len(known):
            counts = known.groupby(column)["lost"].agg(["sum", "size"])
            shares = [group["lost"].groupby(units).mean() for _, group in known.groupby(column)]
            comparable = len(shares) > 1 and pd.concat(shares).nunique() > 1
            p_value = float(scipy.stats.kruskal(*shares).pvalue) if comparable else None
            losses[name] = {
                "files": {
                    group: {"lost": int(row["sum"]), "listed": int(row["size"])} for group, row in counts.iterrows()
                },
                "uneven": p_value is not None and p_value < _MOST_P,
                "p_value": p_value,
                "significance_level": _MOST_P,
            }
    return losses
