"""Reads OASIS-3 as its download scripts write it. A scan's label is the Clinical Dementia Rating nearest in time."""

import collections
import re
from collections.abc import Mapping
from pathlib import Path

from tff_ad.cohorts.folders import walk
from tff_ad.cohorts.listing import Listing
from tff_ad.errors import UserError
from tff_ad.storage.tables import HeaderNotFoundError, Records, read_table

from .common import NO_DIAGNOSIS_NOTE, T1W_FILE, Row, find_nearest_label, noted, rank_t1w_files, visit_listing
from .oasis_common import find_sessions, has_archive_names, parse_cdr
from .tables import RowMerger, TableFinder, find_tables

_SESSION_DIRECTORY = re.compile(r"OAS3\d+_MR_d\d+|sub-OAS3\d+")
# The archive spells the session both ses and sess.
_SCAN_NAME = re.compile(r"sub-(OAS3\d+)_sess?-d(\d+)_.*")
# As in OAS30001_UDSb4_d0339 and OAS30001_ClinicalData_d0339.
_VISIT_LABEL = re.compile(r"(OAS3\d+)_\w+_d(\d+)", re.IGNORECASE)
_CDR_TABLE_NAMES = (r"udsb4|cdr", r"clinical.?data")
_ALIASES = {
    "oasisid": "subject",
    "cdrtot": "cdr",
    "oasis_session_label": "visit label",
    "adrc_adrcclinicaldata id": "visit label",
    "m/f": "sex",
    "gender": "sex",
}
_SEX_CODES = {"1": "male", "2": "female"}
_DAYS_PER_YEAR = 365.25


def read_oasis3(root: Path) -> Listing | None:
    """The archive at `root`, or None if it is not OASIS-3."""
    if not (sessions := find_sessions(root, lambda directory: bool(_SESSION_DIRECTORY.fullmatch(directory.name)))):
        return None
    paths = list(walk(root))
    matches = {str(path): _SCAN_NAME.fullmatch(path.name) for path in paths if T1W_FILE.fullmatch(path.name)}
    if not (matches or has_archive_names(sessions)):
        return None
    finder = find_tables(root, paths)
    if not (tables := finder.read_tables(_read_cdr_table, _CDR_TABLE_NAMES)):
        raise UserError(
            f"{root} looks like OASIS-3, but its table of CDRs, such as OASIS3_UDSb4_cdr.csv, is not there."
        )
    ratings, table_notes = _merge_ratings(tables)
    demographics = _read_demographics(finder)

    ranked_paths, notes = rank_t1w_files(matches)
    scans = []
    for path in ranked_paths:
        if not (match := matches[path]):
            raise UserError(f"{root / path} is not named like sub-OAS30001_ses-d0129_T1w.nii.gz.")
        subject = match[1]
        day = int(match[2])
        scans.append(
            {
                "path": path,
                "subject": subject,
                "visit": f"d{day}",
                "label": find_nearest_label(day, ratings[subject]),
                **_describe_subject(demographics.get((subject,), {}), day),
            }
        )
    with_t1 = {part for path in ranked_paths for part in path.split("/")}
    notes += table_notes + noted(NO_DIAGNOSIS_NOTE, [scan["path"] for scan in scans if not scan["label"]])
    notes += noted("Sessions without a T1w scan", {session.name for session in sessions} - with_t1)
    visits = [
        {"subject": subject, "visit": f"d{day}", "label": label}
        for subject, labels in ratings.items()
        for day, label in labels.items()
    ]
    return visit_listing(root, [scan for scan in scans if scan["label"]], visits, notes, "OASIS")


def _read_cdr_table(table: Path) -> Records:
    records = read_table(table, ("cdr",), _ALIASES)
    columns = set(records[0][1]) if records else set()
    if not ("visit label" in columns or {"subject", "days_to_visit"} <= columns):
        raise HeaderNotFoundError(f"{table} needs rows with OASISID and days_to_visit, or with OASIS_session_label.")
    return records


def _merge_ratings(tables: Mapping[Path, Records]) -> tuple[dict[str, dict[int, str]], list[str]]:
    """Each subject's labels by the day since their entry, and notes."""
    merger = RowMerger()
    undated = []
    for table, records in tables.items():
        for line, row in records:
            location = f"{table}, line {line}"
            if not (label := parse_cdr(row["cdr"], location)):
                continue
            if visit := _identify_visit(row):
                merger.add_row(visit, {"CDR": label}, location)
            else:
                undated.append(f"{table.name}, line {line}")
    ratings: dict[str, dict[int, str]] = collections.defaultdict(dict)
    for (subject, day), values in merger.rows.items():
        ratings[subject][int(day.removeprefix("d"))] = values["CDR"]
    source_note = f"CDRs are from {', '.join(table.name for table in tables)}."
    return ratings, [source_note, *noted("CDRs left out because they have no subject or day", undated)]


def _identify_visit(row: Row) -> tuple[str, str] | None:
    days = row.get("days_to_visit", "").removesuffix(".0")
    if row.get("subject") and days.isdecimal():
        return row["subject"].upper(), f"d{int(days)}"
    match = _VISIT_LABEL.fullmatch(row.get("visit label", ""))
    return (match[1].upper(), f"d{int(match[2])}") if match else None


def _read_demographics(finder: TableFinder) -> Mapping[tuple[str, ...], Row]:
    merger = RowMerger()
    tables = finder.read_tables(lambda table: read_table(table, ("subject", "ageatentry"), _ALIASES), ["oasis3_demo"])
    for table, records in tables.items():
        for line, row in records:
            sex = row.get("sex", "")
            values = {"sex": _SEX_CODES.get(sex.removesuffix(".0"), sex), "AgeatEntry": row["ageatentry"]}
            merger.add_row((row["subject"].upper(),), values, f"{table}, line {line}")
    return merger.rows


def _describe_subject(demographics: Row, day: int) -> dict[str, str]:
    age = demographics.get("AgeatEntry", "").replace(",", ".")
    # Anything else is left for the check of all ages, which names it.
    if re.fullmatch(r"\d{1,2}(\.\d+)?", age):
        age = f"{float(age) + day / _DAYS_PER_YEAR:.1f}"
    return {"sex": demographics.get("sex", ""), "age": age}
