"""Reads a BIDS folder: a T1-weighted scan of each session, labelled by the dataset's own tables."""

import collections
import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from tff_ad.cohorts.folders import walk
from tff_ad.cohorts.listing import SPLITS, Listing, missing
from tff_ad.cohorts.visits import visit_times
from tff_ad.errors import UserError, listed
from tff_ad.storage.tables import read_table

from .common import T1W_FILE, Row, noted, rank_t1w_files, visit_listing
from .tables import RowMerger

_PARTICIPANTS = "participants.tsv"
_LABEL_ALIASES = ("diagnosis", "dx", "group")
_ALIASES = {**dict.fromkeys(_LABEL_ALIASES, "label"), "gender": "sex"}
_KEPT = ("label", "site", "sex", "age", "visit")
_LASTING = frozenset({"subject", "split", "site", "sex", "age"})
# Clinica's names for what held at the first visit.
_FIRST_LABELS, _FIRST_AGE = ("diagnosis_bl", "diagnosis_sc"), "age_bl"
_DATES = ("acq_time", "examination_date")
# Public datasets blur an age into a range, which stands for its midpoint.
_AGE_RANGE = re.compile(r"(\d{1,3}) *[-\N{EN DASH}] *(\d{1,3})")
# What is known, by the lower-case names of a participant's folder and a session's. The session "" stands for all.
_Known = dict[str, dict[str, dict[str, str]]]


def has_participants_table(root: Path) -> bool:
    """True also for a link whose content is not there, which `read_bids` then names."""
    return os.path.lexists(root / _PARTICIPANTS)


def read_bids(root: Path, columns: Mapping[str, str]) -> Listing | None:
    """The dataset at `root`, or None if it is not BIDS. `columns` is the value of `--columns`."""
    is_marked = (root / "dataset_description.json").exists() or (root / "phenotype").is_dir()
    if not (has_participants_table(root) or (is_marked and any(root.glob("sub-*/")))):
        return None
    known = _read_tables(root, columns)
    paths = [
        str(folder.relative_to(root) / path)
        for folder in sorted(root.glob("sub-*/"))
        for path in walk(folder)
        if path.parent.name == "anat" and T1W_FILE.fullmatch(path.name)
    ]
    if not paths:
        raise UserError(f"{root} looks like BIDS, but has no sub-*/anat/*_T1w.nii or .nii.gz.")
    ranked_paths, image_notes = rank_t1w_files(paths)
    by_participant = collections.defaultdict(list)
    for path in ranked_paths:
        by_participant[path.partition("/")[0]].append(path)

    scans: list[Row] = []
    visits: list[Row] = []
    for participant, own in by_participant.items():
        sessions = _sessions(participant, known.get(participant.lower(), {}), list(map(_session_of, own)))
        scans += [{"path": path, **sessions[_session_of(path)]} for path in own]
        visits += [session for session in sessions.values() if session.get("label")]
    if unlabelled := sorted({scan["subject"] for scan in scans} - {visit["subject"] for visit in visits}):
        raise UserError(
            f"The tables of {root} give no diagnosis for these. Add one, and drop it with --labels if need be:"
            + listed(unlabelled)
        )
    notes = [
        *noted("Participants without a T1w scan", known.keys() - set(map(str.lower, by_participant))),
        *image_notes,
        *noted("Scans left out because their session has no diagnosis", [s["path"] for s in scans if not s["label"]]),
    ]
    listing = visit_listing(root, [scan for scan in scans if scan["label"]], visits, notes, "")
    return dataclasses.replace(listing, from_table=True)


def _session_of(path: str) -> str:
    return next((part.lower() for part in path.split("/") if part.startswith("ses-")), "")


def _sessions(participant: str, known: Mapping[str, Row], scanned: Sequence[str]) -> dict[str, dict[str, str]]:
    """A row for each session that was scanned or is in a table."""
    person, listed_sessions = known.get("", {}), {name: row for name, row in known.items() if name}
    # With a single session, BIDS lets the folders leave it out.
    if set(scanned) == {""} and len(listed_sessions) == 1:
        listed_sessions = {"": next(iter(listed_sessions.values()))}
    lasting = {"subject": participant, "label": ""} | {name: person[name] for name in person.keys() & _LASTING}
    if not any(row.get("label") for row in listed_sessions.values()):
        lasting["label"] = person.get("label", "")
    sessions = {
        name: lasting | {"visit": person.get("visit") or name or "baseline"} | dict(listed_sessions.get(name, {}))
        for name in sorted({*scanned, *listed_sessions})
    }
    at_first = {name: person[f"first {name}"] for name in ("label", "age") if f"first {name}" in person}
    if at_first:
        names = list(sessions)
        order = (
            visit_times(pd.Series([sessions[name]["visit"] for name in names])) if len(names) > 1 else pd.Series([0])
        )
        first = sessions[names[order.argmin()]]
        first |= {name: value for name, value in at_first.items() if not first.get(name)}
    return sessions


def _read_tables(root: Path, columns: Mapping[str, str]) -> _Known:
    if "path" in columns:
        raise UserError("--columns: a BIDS folder has no column of paths.")
    merger = RowMerger()
    unseen = set(filter(None, columns.values()))
    phenotype_demographics = []
    for table, key in _list_tables(root, columns):
        header = {name for _, row in read_table(table, [key])[:1] for name in row}
        is_phenotype = table.parent == root / "phenotype"
        if is_phenotype and not header & _list_phenotype_columns(columns):
            continue
        unseen -= header
        chosen = {name: own if own in header else "" for name, own in columns.items()}
        for line, row in read_table(table, ["subject" if key == chosen.get("subject") else key], _ALIASES, chosen):
            location = f"{table}, line {line}"
            row_key = _identify_row(table, row, location)
            facts = _facts(row, chosen, location)
            if is_phenotype:
                # An assessment has its own age and site, which yield to those of the participant and the session.
                demographics = {name: facts.pop(name) for name in ("age", "sex", "site") if name in facts}
                phenotype_demographics.append((row_key, demographics))
            merger.add_row(row_key, facts, location)
    if unseen:
        raise UserError(f"--columns: no table of participants, sessions or phenotype has a column named {min(unseen)}.")
    for row_key, demographics in phenotype_demographics:
        merger.rows[row_key] = demographics | merger.rows[row_key]
    known: _Known = collections.defaultdict(dict)
    for (participant, session), facts in merger.rows.items():
        known[participant][session] = facts
    rows = [row for own in known.values() for name, row in own.items() if name]
    if not any(row.keys() & {"label", "first label"} for row in merger.rows.values()):
        raise UserError(
            f"{root / _PARTICIPANTS}, a table of sessions or one in phenotype/ needs a column named diagnosis, dx, "
            "group or label, or --columns=label:NAME."
        )
    # Dates tell more than the sessions' names, but the two cannot be mixed.
    if "visit" not in columns and all("date" in row for row in rows):
        for row in rows:
            row["visit"] = row["date"]
    return known


def _list_tables(root: Path, columns: Mapping[str, str]) -> list[tuple[Path, str]]:
    """Each table, with the column that it must have."""
    tables = [(root / _PARTICIPANTS, columns.get("subject") or "participant_id"), (root / "sessions.tsv", "session_id")]
    tables = [(table, key) for table, key in tables if os.path.lexists(table)]
    tables += [(table, "session_id") for table in sorted(root.glob("sub-*/sub-*_sessions.tsv"))]
    tables += [(table, "participant_id") for table in sorted(root.glob("phenotype/[!.]*.tsv"))]
    if absent := [table for table, _ in tables if not table.is_file()]:
        raise UserError(f"{absent[0]}: {missing(absent[0])}.")
    return tables


def _list_phenotype_columns(columns: Mapping[str, str]) -> set[str]:
    """The columns that make a table in phenotype/ worth reading. Most tables there are questionnaires."""
    return set(filter(None, columns.values())) | (set() if "label" in columns else {"label", *_LABEL_ALIASES})


def _identify_row(table: Path, row: Row, location: str) -> tuple[str, str]:
    """The lower-case names of the participant's directory and of the session's, which is "" if there is none."""
    participant = row.get("participant_id") or row.get("subject")
    if not (participant or table.name.startswith("sub-")):
        raise UserError(f"{location}: no participant_id.")
    session = row.get("session_id", "").lower().removeprefix("ses-")
    return "sub-" + (participant or table.parent.name).lower().removeprefix("sub-"), session and f"ses-{session}"


def _facts(row: Row, chosen: Mapping[str, str], place: str) -> dict[str, str]:
    """What a row knows, under our names."""

    def first_of(names: Sequence[str]) -> str:
        return next(filter(None, map(row.get, names)), "")

    facts = {name: row.get(name, "") for name in _KEPT}
    facts |= {"date": first_of(_DATES), "first age": row.get(_FIRST_AGE, "")}
    for name in ("age", "first age"):
        if age_range := _AGE_RANGE.fullmatch(facts[name]):
            facts[name] = f"{(int(age_range[1]) + int(age_range[2])) / 2:g}"
    if "label" not in chosen:
        facts["first label"] = first_of(_FIRST_LABELS)
    # A column of the user's may join several participants into one person.
    if chosen.get("subject") and "participant_id" in row:
        facts["subject"] = row["subject"]
    if chosen.get("split"):
        facts["split"] = SPLITS.get(row["split"].lower(), "")
    if "" in (facts.get("subject"), facts.get("split")):
        raise UserError(f"{place}: no subject, or a split that is not train, validation or test.")
    return {name: value for name, value in facts.items() if value}
