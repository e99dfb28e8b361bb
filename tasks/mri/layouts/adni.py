"""Reads ADNI as it is downloaded: SUBJECT/DESCRIPTION/DATE/IMAGE/ folders, with the collection's table."""

import datetime
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from tff_ad.cohorts.folders import walk
from tff_ad.cohorts.listing import Listing
from tff_ad.errors import UserError, listed

from ..series import SeriesType, parse_description
from .adni_tables import is_enrolment_visit, parse_group, read_collection, read_diagnoses
from .common import (
    MAX_DAYS_TO_DIAGNOSIS,
    NO_DIAGNOSIS_NOTE,
    Row,
    find_nearest_label,
    noted,
    rank_description,
    visit_listing,
)
from .tables import TABLE_SUFFIXES, find_tables

_SUBJECT = "[0-9][0-9][0-9]_S_[0-9]*"
_PATH = re.compile(
    r"(?:.*/)?(?P<subject>\d{3}_S_\d+)/(?P<description>[^/]+)/(?P<date>\d{4}-\d\d-\d\d)[^/]*/"
    r"(?:I(?P<directory_id>\d+)/[^/]+|[^/]+/[^/]*_I(?P<file_id>\d+)\.[^/]+)"
)


def read_adni(root: Path, t1_series: str) -> Listing | None:
    """The archive at `root`, or None if it is not ADNI's. `t1_series` is the value of `--t1_series`."""
    if not any(any(root.glob(f"{parents}{_SUBJECT}/")) for parents in ("", "ADNI*/", "*/ADNI/")):
        return None
    paths = list(walk(root))
    images, unread = _list_images(paths)
    finder = find_tables(root, paths)
    collection = read_collection(root, finder, {image["id"] for image in images})
    scans = _assign_visits([_join_collection(image, collection) for image in images])
    scans, notes = _select_t1_scans(scans, t1_series)
    notes += noted("Files that are not read", unread)

    diagnoses, table_notes = read_diagnoses(finder, {scan["subject"] for scan in scans})
    if diagnoses is None:
        labelled = _label_first_visits(scans)
        why = "Group is the diagnosis at enrolment. Later scans left out for want of DXSUM or ADNIMERGE in the folder"
        notes += noted("Scans left out because their Group is missing", [s["path"] for s in labelled if not s["label"]])
        notes += noted(why, {scan["path"] for scan in scans} - {scan["path"] for scan in labelled})
    else:
        labelled = [{**scan, "label": _find_diagnosis(scan["visit"], diagnoses[scan["subject"]])} for scan in scans]
        notes += table_notes + noted(NO_DIAGNOSIS_NOTE, [scan["path"] for scan in labelled if not scan["label"]])
    visits = [
        {"subject": subject, "visit": day, "label": label}
        for subject, labels in (diagnoses or {}).items()
        for day, label in labels.items()
    ]
    return visit_listing(root, [scan for scan in labelled if scan["label"]], visits, notes, "ADNI")


def _list_images(paths: Sequence[PurePosixPath]) -> tuple[list[Row], list[str]]:
    """What its path says about each image, and the files that belong to none."""
    images: dict[str, Row] = {}
    unread = []
    for path in paths:
        if (match := _PATH.fullmatch(str(path))) and path.name.lower().endswith((".dcm", ".nii", ".nii.gz")):
            image_path = str(path.parent if path.suffix.lower() == ".dcm" else path)
            images[image_path] = {
                "path": image_path,
                "id": match["directory_id"] or match["file_id"],
                **{name: match[name] for name in ("subject", "description", "date")},
            }
        elif path.suffix.lower() not in (*TABLE_SUFFIXES, ".xml"):
            unread.append(str(path))
    return list(images.values()), unread


def _join_collection(image: Row, collection: Mapping[str, Row]) -> Row:
    if image["id"] not in collection:
        raise UserError(f"No table of the collection lists image I{image['id']}, which is {image['path']}.")
    row = collection[image["id"]]
    if row["subject"] and row["subject"].upper() != image["subject"]:
        raise UserError(f"The collection gives image I{image['id']} to {row['subject']}, but it is {image['path']}.")
    description = row["description"] or image["description"]
    return {**row, **image, "description": description, "visit code": row["visit"], "site": image["subject"][:3]}


def _assign_visits(scans: Sequence[Row]) -> list[Row]:
    """A visit may take several days. Its code alone does not identify it, since the phases of ADNI reuse codes."""
    first_days: dict[tuple[str, str], str] = {}
    assigned: list[Row] = []
    for scan in sorted(scans, key=lambda scan: scan["date"]):
        key = scan["subject"], scan["visit code"] or scan["date"]
        if _count_days(scan["date"]) - _count_days(first_days.setdefault(key, scan["date"])) > MAX_DAYS_TO_DIAGNOSIS:
            first_days[key] = scan["date"]
        assigned.append({**scan, "visit": first_days[key]})
    return assigned


def _select_t1_scans(scans: Sequence[Row], t1_series: str) -> tuple[list[Row], list[str]]:
    """The T1 scans from best to worst, each with the first day of its visit's T1 scans, and notes on the others."""
    names = {scan["path"]: parse_description(scan["description"], t1_series) for scan in scans}
    by_type: dict[SeriesType, list[Row]] = {series_type: [] for series_type in SeriesType}
    for scan in scans:
        is_structural = scan["modality"].upper() in ("MRI", "MR", "")
        by_type[names[scan["path"]].series_type if is_structural else SeriesType.OTHER].append(scan)

    t1_days = {(scan["subject"], scan["visit"]): scan["date"] for scan in reversed(by_type[SeriesType.T1])}
    undecided = [scan for scan in by_type[SeriesType.UNKNOWN] if (scan["subject"], scan["visit"]) not in t1_days]
    if undecided and not t1_series:
        raise UserError(
            "Some visits have no series that is known to be a T1. Name each T1 description with --t1_series, "
            "as in --t1_series=MPRAGE, and those that remain unknown are left out:"
            + listed(sorted({scan["description"] for scan in undecided}))
        )

    def rank_scan(scan: Row) -> tuple[object, ...]:
        name = names[scan["path"]]
        is_repeat = "repeat" in scan["path"].lower()
        return *rank_description(name), not name.names_3d_sequence, is_repeat, bool(name.unknown_words), scan["date"]

    ranked = sorted(by_type[SeriesType.T1], key=rank_scan)
    others = [scan["path"] for scan in by_type[SeriesType.OTHER] + by_type[SeriesType.UNKNOWN]]
    notes = noted("Images left out because they are no T1", others)
    return [{**scan, "visit": t1_days[scan["subject"], scan["visit"]]} for scan in ranked], notes


def _label_first_visits(scans: Sequence[Row]) -> list[Row]:
    latest_first = sorted(scans, key=lambda scan: scan["visit"], reverse=True)
    first_visits = {scan["subject"]: scan["visit"] for scan in latest_first}
    firsts = [scan for scan in scans if scan["visit"] == first_visits[scan["subject"]]]
    return [{**scan, "label": parse_group(scan)} for scan in firsts if is_enrolment_visit(scan)]


def _find_diagnosis(day: str, labels_by_day: Mapping[str, str]) -> str:
    return find_nearest_label(_count_days(day), {_count_days(other): label for other, label in labels_by_day.items()})


def _count_days(day: str) -> int:
    try:
        return datetime.date.fromisoformat(day).toordinal()
    except ValueError:
        raise UserError(f"A directory of the ADNI archive is named after {day}, which is no date.") from None
