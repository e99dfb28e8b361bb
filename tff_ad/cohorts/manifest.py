"""Reads a manifest: a table with a row a file."""

import dataclasses
import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from tff_ad.cohorts.listing import SPLITS, Listing, make_listing
from tff_ad.errors import UserError, listed
from tff_ad.settings import MANIFEST_COLUMNS
from tff_ad.storage.tables import Records, read_table

ALIASES = {"gender": "sex"}
NAMES_A_PERSON = re.compile(
    r"(.*[ _.-])?(subj(ect)?|pat(ient)?|participant|speaker|spk|person|individual|donor|volunteer)s?"
    r"[ _.-]?(id|ids|no|nr|num|number|name|code|key)?"
    r"|(record|study|case|sub|pt|oasis|p|r|s|u)?[ _.-]?ids?|sub|mrn|eid|guid|name|pseudonym"
)
_FEWEST_PEOPLE = 6


def read_manifest(path: Path, columns: Mapping[str, str] | None = None) -> Listing:
    """`columns` is the value of `--columns`, by the name that a column takes."""
    records = read_table(path, ("path", "label"), ALIASES, columns, "--columns=path:NAME,label:NAME names your own.")
    for _, row in records:
        row["path"] = row["path"] and posixpath.normpath(row["path"].replace("\\", "/"))
    # git-annex keeps the table itself far from the files, so a link's own folder comes first.
    places = (path.parent, path.resolve().parent)
    root = next((place for _, row in records[:100] for place in places if (place / row["path"]).exists()), places[0])
    return listing_of(path, root, records, columns or {})


def listing_of(table: Path, root: Path, records: Records, columns: Mapping[str, str], unit: str = "line") -> Listing:
    """Checks the rows of a table of files. `unit` is what a message calls a row."""
    if not records:
        raise UserError(f"{table} lists no files.")
    # A gap in one of these would put a file in a split or with a person by guesswork.
    complete = ["path", "label", *(c for c in ("subject", "split") if any(row.get(c) for _, row in records))]
    problems = []
    first_line: dict[str, int] = {}
    for line, row in records:
        problems += [f"{unit} {line}: no {column}" for column in complete if not row.get(column)]
        if first_line.setdefault(row["path"], line) != line:
            problems.append(f"{unit} {line}: {row['path']} is also on {unit} {first_line[row['path']]}")
        if split := row.get("split"):
            row["split"] = SPLITS.get(split.lower(), "")
            if not row["split"]:
                problems.append(f"{unit} {line}: split is {split}, not train, validation or test")
    if problems:
        raise UserError(f"{table} has faulty rows:{listed(problems)}")
    unused = [name for name in records[0][1] if name and name not in MANIFEST_COLUMNS]
    notes = (
        [f"These columns of {table.name} are not used, unless --partition names them: {', '.join(unused)}."]
        if unused
        else []
    )
    rows = ({column: row.get(column, "") for column in MANIFEST_COLUMNS} for _, row in records)
    others = pd.DataFrame([row for _, row in records], [row["path"] for _, row in records], unused)
    listing = dataclasses.replace(make_listing(root, rows, notes), from_table=True, other_columns=others)
    if "subject" in complete or "subject" in columns:
        return listing
    return _with_likely_subjects(listing, table, pd.DataFrame([row for _, row in records]), unused)


def _with_likely_subjects(listing: Listing, table: Path, rows: pd.DataFrame, unused: Sequence[str]) -> Listing:
    """Ignoring a column of people would let one person's files into both training and test."""
    filled = {name: rows[rows[name] != ""] for name in unused if rows[name].ne("").any()}
    named = [name for name in filled if NAMES_A_PERSON.fullmatch(name)]
    in_step = [name for name in filled if _repeats_with_label(filled[name][name], filled[name]["label"])]
    repeating = [name for name in named if filled[name][name].duplicated().any()]
    if not (likely := list(dict.fromkeys([*repeating, *in_step, *named]))):
        return listing
    doubt = (
        f"{table} has no column named subject, but {' or '.join(likely[:3])} looks like one. If it is, add "
        f"--columns=subject:{likely[0]}, and if no column is, --columns=subject:none."
    )
    return dataclasses.replace(listing, doubt=doubt, repeats_people=bool(repeating or in_step))


def _repeats_with_label(values: pd.Series, labels: pd.Series) -> bool:
    """True if many values come several times, and nearly each with one label. A few diagnoses may change."""
    repeated = values.duplicated(keep=False)
    labels_by_value = labels[repeated].groupby(values[repeated]).nunique()
    enough = max(_FEWEST_PEOPLE, labels.nunique() + 1)
    return len(labels_by_value) >= enough and repeated.mean() >= 0.25 and labels_by_value.eq(1).mean() >= 0.85
