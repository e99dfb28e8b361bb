"""Reads OASIS-1 and OASIS-2 as their archives unpack. The label is each visit's Clinical Dementia Rating."""

import re
from collections.abc import Mapping
from pathlib import Path

from tff_ad.cohorts.folders import walk
from tff_ad.cohorts.listing import Listing
from tff_ad.errors import UserError, listed
from tff_ad.storage.tables import Records, read_table

from .common import Row, noted, visit_listing
from .oasis_common import find_sessions, has_archive_names, parse_cdr
from .tables import RowMerger, find_tables

_SESSION = re.compile(r"(OAS[12]_\d{4})_MR\d+")
# A visit's T1 in each form, the best first: the averages of its scans, and then a single scan.
_FORMS = (r".*_t88_gfc", r".*_sbj_111", r".*mpr-\d(_anon|\.nifti)?", r".*_t88_masked_gfc")
_ALIASES = {"mri id": "id", "m/f": "sex", "gender": "sex", "mr delay": "delay"}


def read_oasis(root: Path) -> Listing | None:
    """The archive at `root`, or None if it is neither OASIS-1 nor OASIS-2."""
    if not (sessions := find_sessions(root, lambda directory: bool(_SESSION.fullmatch(directory.name)))):
        return None
    is_named_as_archive = has_archive_names(sessions)
    has_scan_directories = any(
        (root / session / name).is_dir() for session in sessions for name in ("RAW", "PROCESSED")
    )
    if not (is_named_as_archive or has_scan_directories):
        return None
    paths = list(walk(root))
    tables = find_tables(root, paths).read_tables(lambda table: read_table(table, ("id", "cdr"), _ALIASES), ["oasis"])
    if not tables:
        raise UserError(f"{root} looks like OASIS, but its table, such as oasis_cross-sectional.csv, is not there.")
    visits = _merge_visits(tables)
    found = sorted(
        (rank, str(path), part)
        for path in paths
        for rank, form in enumerate(_FORMS)
        if re.fullmatch(form + r"\.(img|nii)(\.gz)?", path.name)
        for part in path.parts[:-1]
        if _SESSION.fullmatch(part)
    )
    scanned = {session for _, _, session in found}
    if unknown := sorted(scanned - visits.keys()):
        raise UserError(f"No row of {' or '.join(map(str, tables))} is for these scans:{listed(unknown)}")
    rated = {name: visit for name, visit in visits.items() if visit["label"]}
    scans = [{"path": path, **rated[session]} for _, path, session in found if session in rated]
    notes = [
        # OASIS-1 did not rate its young people. As controls, they would make age stand for disease.
        *noted("Visits left out because they have no CDR", scanned - rated.keys()),
        *noted("Sessions without a T1 under a name of the archive's", {session.name for session in sessions} - scanned),
        *noted("Visits in the table without a scan", rated.keys() - scanned),
    ]
    return visit_listing(root, scans, list(rated.values()), notes, "OASIS")


def _merge_visits(tables: Mapping[Path, Records]) -> dict[str, Row]:
    merger = RowMerger()
    for table, records in tables.items():
        for line, row in records:
            location = f"{table}, line {line}"
            if not _SESSION.fullmatch(row["id"].upper()):
                raise UserError(f"{location}: {row['id']} is not an id like OAS1_0001_MR1.")
            values = {name: row[name] for name in ("sex", "age", "delay") if name in row}
            merger.add_row((row["id"].upper(),), values | {"CDR": parse_cdr(row["cdr"], location)}, location)
    return {
        session: {
            "subject": session.rpartition("_")[0],
            "visit": _name_visit(session, row),
            "label": row["CDR"],
            **{name: row.get(name, "") for name in ("sex", "age")},
        }
        for (session,), row in merger.rows.items()
    }


def _name_visit(session: str, row: Row) -> str:
    """By its delay in days if the table has such a column, and otherwise by its number."""
    number = session.rpartition("_")[2]
    if "delay" not in row:
        return number
    if row["CDR"] and not row["delay"] and number != "MR1":
        raise UserError(f"The table has no delay for {session}, which would make it the first visit. Fill in the days.")
    return f"d{row['delay'] or 0}"
