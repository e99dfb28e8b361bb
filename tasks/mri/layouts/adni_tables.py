"""Reads ADNI's tables: the collection's list of images, and the diagnoses of every phase of the study."""

import collections
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import pandas as pd

from tff_ad.cohorts.missing_values import is_missing_value
from tff_ad.cohorts.visits import dates_of
from tff_ad.errors import UserError, listed
from tff_ad.storage.tables import HeaderNotFoundError, Records, read_table

from .common import Row, noted
from .tables import RowMerger, TableFinder

_COLLECTION_ALIASES = {"image id": "image data id", "research group": "group", "subject id": "subject"}
_COLLECTION_COLUMNS = ("subject", "group", "sex", "age", "visit", "modality", "description")
_TABLE_NAMES = (r"dx_?sum|diagnostic.?summary", r"adni_?merge")
_CURRENT_CODES = {"1": "CN", "2": "MCI", "3": "AD"}
# ADNI 1 filled DXCURREN. ADNI GO and 2 filled DXCHANGE, whose 4 to 6 are conversions and 7 to 9 reversions.
# ADNI 3 and 4 fill DIAGNOSIS, whose 10 is a visit without an assessment. DX is ADNIMERGE's, in words.
_CODES_BY_COLUMN: dict[str, dict[str, str]] = {
    "diagnosis": _CURRENT_CODES | {"10": "", "team_nodx": ""},
    "dxcurren": _CURRENT_CODES,
    "dxchange": _CURRENT_CODES | {"4": "MCI", "5": "AD", "6": "AD", "7": "CN", "8": "MCI", "9": "CN"},
    "dx": {},
}
_LABELS = {label.lower(): label for label in ("CN", "SMC", "EMCI", "MCI", "LMCI", "AD")} | {
    "nl": "CN",
    "normal": "CN",
    "dementia": "AD",
}
# As in "Stable: NL", "MCI to Dementia" and "Reversion: MCI to NL".
_CHANGE = re.compile(r"((stable|conversion|reversion): *)?(\w+ to )?(?P<current>\w+)")
# Screening, baseline and month 3. ADNI 2 calls these v01 to v04, and "init" is a returning subject's first visit.
_ENROLMENT_VISIT = re.compile(r"|(4_)?(sc|scmri|bl|f)|m0*[03]|v0[1-4]|.*(screening|baseline).*", re.IGNORECASE)
_FOLLOW_UP_VISIT = re.compile(r"(4_)?(init|[mvy]\d+|nv|uns\d*|tau)|.*(month|year|initial|unscheduled).*", re.IGNORECASE)
_TABLE_HINT = "Put ADNI's DXSUM table in the directory, or give --data a manifest."


def read_collection(root: Path, finder: TableFinder, image_ids: Collection[str]) -> dict[str, Row]:
    """The rows of those `image_ids` that a table of the archive at `root` lists, by ID without its I."""
    merger = RowMerger()
    problems = []
    has_table = False
    for tables in finder:
        for table in tables:
            try:
                records = read_table(table, ("image data id", "group"), _COLLECTION_ALIASES)
            except UserError as error:
                # This loses nothing: an image that no readable table lists is an error.
                problems.append(str(error))
                continue
            has_table = True
            for line, row in records:
                if (image_id := row["image data id"].upper().removeprefix("I")) in image_ids:
                    values = {name: row.get(name, "") for name in _COLLECTION_COLUMNS}
                    merger.add_row((f"I{image_id}",), values, f"{table}, line {line}")
        if has_table:
            return {key.removeprefix("I"): row for (key,), row in merger.rows.items()}
    raise UserError(f"{root} looks like ADNI, but has no CSV of the collection.{listed(problems)}")


def is_enrolment_visit(scan: Row) -> bool:
    """True unless the visit code of the `scan` shows that it was taken long after its Group was assigned."""
    code = scan["visit code"]
    if _ENROLMENT_VISIT.fullmatch(code) or _FOLLOW_UP_VISIT.fullmatch(code):
        return bool(_ENROLMENT_VISIT.fullmatch(code))
    raise UserError(
        f"The collection gives {scan['path']} the Visit {code}, so its Group may be an earlier diagnosis. {_TABLE_HINT}"
    )


def parse_group(scan: Row) -> str:
    """The label for the collection's Group of a `scan`, or "" if it is missing."""
    if is_missing_value(scan["group"]):
        return ""
    if scan["group"].lower() not in _LABELS:
        raise UserError(
            f"The collection gives {scan['path']} the Group {scan['group']}, which is no diagnosis. {_TABLE_HINT}"
        )
    return _LABELS[scan["group"].lower()]


def read_diagnoses(
    finder: TableFinder, subjects: Collection[str]
) -> tuple[dict[str, dict[str, str]] | None, list[str]]:
    """For each of the `subjects` their labels by ISO date, or None if there is no table of diagnoses; and notes."""
    tables = finder.read_tables(_read_diagnosis_table, _TABLE_NAMES)
    if not tables:
        return None, []
    merger = RowMerger()
    undated = []
    for table, records in tables.items():
        days = _parse_dates(table, records)
        for line, subject, row in _select_subjects(records, subjects):
            location = f"{table}, line {line}"
            label = _parse_diagnosis(row, location)
            if label and row["examdate"] in days:
                merger.add_row((subject, days[row["examdate"]]), {"diagnosis": label}, location)
            elif label:
                undated.append(f"{table.name}, line {line}")
    diagnoses: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for (subject, day), values in merger.rows.items():
        diagnoses[subject][day] = values["diagnosis"]
    source_note = f"Diagnoses are from {', '.join(table.name for table in tables)}."
    return diagnoses, [source_note, *noted("Diagnoses left out because they have no EXAMDATE", undated)]


def _read_diagnosis_table(table: Path) -> Records:
    records = read_table(table, ("examdate",))
    columns = records[0][1].keys() if records else set()
    if not (columns & {"ptid", "rid"} and columns & _CODES_BY_COLUMN.keys()):
        names = ", ".join(_CODES_BY_COLUMN).upper()
        raise HeaderNotFoundError(f"{table} needs rows with PTID or RID, with EXAMDATE, and with one of {names}.")
    return records


def _select_subjects(records: Records, subjects: Collection[str]) -> list[tuple[int, str, Row]]:
    """Older tables have only the RID, which is the last part of the PTID."""
    by_roster_id = {subject.rpartition("_")[2].lstrip("0"): subject for subject in subjects}
    selected: list[tuple[int, str, Row]] = []
    for line, row in records:
        subject = row.get("ptid", "").upper() or by_roster_id.get(row.get("rid", "").removesuffix(".0").lstrip("0"), "")
        if subject in subjects:
            selected.append((line, subject, row))
    return selected


def _parse_dates(table: Path, records: Records) -> dict[str, str]:
    """Each EXAMDATE as an ISO date. All rows count, since any may show whether the day or the month is first."""
    texts = sorted({row["examdate"] for _, row in records if not is_missing_value(row["examdate"])})
    if not texts or (dates := dates_of(pd.Series(texts))) is None:
        raise UserError(f"{table}: EXAMDATE must hold dates, all spelled one way.")
    return dict(zip(texts, dates.dt.strftime("%Y-%m-%d"), strict=True))


def _parse_diagnosis(row: Mapping[str, str], location: str) -> str:
    labels = {column: _parse_code(column, row[column], location) for column in _CODES_BY_COLUMN if column in row}
    stated = {column: label for column, label in labels.items() if label}
    if len(set(stated.values())) > 1:
        readings = " and ".join(f"{column.upper()} means {label}" for column, label in stated.items())
        raise UserError(f"{location}: {readings}. Correct or empty one of them.")
    return next(iter(stated.values()), "")


def _parse_code(column: str, value: str, location: str) -> str:
    code = value.lower().removesuffix(".0")
    if code in _CODES_BY_COLUMN[column]:
        return _CODES_BY_COLUMN[column][code]
    if is_missing_value(value):
        return ""
    if (match := _CHANGE.fullmatch(code)) and match["current"] in _LABELS:
        return _LABELS[match["current"]]
    raise UserError(
        f"{location}: {column.upper()} is {value}, which is none of ADNI's codes. "
        "Correct or empty the cell, or give --data a manifest."
    )
