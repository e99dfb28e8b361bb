"""Finds the reader for what `--data` names."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

from tff_ad.cohorts.demographics import normalize_demographics
from tff_ad.cohorts.folders import read_class_folders
from tff_ad.cohorts.labels import is_usual_class
from tff_ad.cohorts.listing import Listing, decode_name, is_junk, missing
from tff_ad.cohorts.manifest import read_manifest
from tff_ad.cohorts.missing_values import is_missing_id
from tff_ad.cohorts.packed import downloaded_parquet, unzipped
from tff_ad.errors import UserError, listed
from tff_ad.settings import data_path, names_path
from tff_ad.storage.cache import cached_folder
from tff_ad.task import Task

# Marks the folder, so that its files are called synthetic also when they are given by path.
SYNTHETIC_MARKER = "SYNTHETIC.txt"
_MANIFESTS = frozenset({"manifest.csv", "manifest.tsv", "manifest.xlsx"})

ParquetReader = Callable[[Task, Sequence[Path]], Listing]


def list_files(task: Task, data: str) -> Listing:
    """Lists the files of the `task` that `data`, the value of `--data`, names."""
    listing = _decode_names(read_listing(task, data, _read_parquet))
    if task.columns and not listing.from_table:
        raise UserError(f"--columns: {data} has no table with those columns.")
    if not listing.subjects_are_folders:
        _validate_subject_ids(listing.files)
    return normalize_demographics(listing)


def read_listing(task: Task, data: str, read_parquet: ParquetReader) -> Listing:
    """As `list_files`, but with the values as the data spells them. `read_parquet` reads any Parquet files."""
    scheme, _, name = data.partition(":")
    if names_path(data):
        path = data_path(data)
    elif scheme == "hf":
        return read_parquet(task, downloaded_parquet(name))
    else:
        path = _synthetic_folder(task, name or task.synthetic_cohorts[0])
    if not data or not path.exists():
        raise UserError(f"--data={data}: {missing(path)}.")
    if path.is_dir():
        return _read_folder(task, path, read_parquet)
    match path.suffix.lower():
        case ".zip":
            return _read_folder(task, unzipped(path), read_parquet)
        case ".parquet":
            return read_parquet(task, [path])
    return read_manifest(path, task.columns)


def _decode_names(listing: Listing) -> Listing:
    """Applies `decode_name` to all text of the `listing` but its paths, which must stay as the file system has them."""

    def decode_columns(files: pd.DataFrame) -> pd.DataFrame:
        return files.assign(**{name: files[name].map(decode_name) for name in files.columns.drop("path")})

    return dataclasses.replace(
        listing, files=decode_columns(listing.files), unsupported_files=decode_columns(listing.unsupported_files)
    )


def _validate_subject_ids(files: pd.DataFrame) -> None:
    """A file of an unknown subject may be of any other one, so no split could keep that subject on one side."""
    placeholders = [subject for subject in files["subject"].unique() if subject and is_missing_id(subject)]
    if placeholders:
        rows = files[files["subject"].isin(placeholders)]
        raise UserError(
            "The subject of these files is a missing-value code. Give their IDs or remove their rows, or ignore the "
            f"column with --columns=subject:none.{listed(list(rows['path'] + ': ' + rows['subject']), 5)}"
        )


def _read_parquet(task: Task, paths: Sequence[Path]) -> Listing:
    # Importing pyarrow's reader takes time that other data can spare.
    from tff_ad.cohorts.parquet import get_file_splits, read_parquet

    splits = get_file_splits(paths)
    return read_parquet(paths, splits, task.columns, task.numbered_classes, task.numbered_classes_digests)


def _read_folder(task: Task, folder: Path, read_parquet: ParquetReader) -> Listing:
    entries = sorted(entry for entry in folder.iterdir() if not is_junk(entry.name))
    manifests = [entry for entry in entries if entry.name.lower() in _MANIFESTS]
    if len(manifests) > 1:
        raise UserError(f"{folder} has {' and '.join(entry.name for entry in manifests)}. Name one with --data.")
    if manifests:
        return read_listing(task, str(manifests[0]), read_parquet)
    if corpus := task.read_corpus(folder):
        return corpus
    inner = [entry for entry in entries if entry.is_dir()]
    if not inner and (tables := [entry for entry in entries if _is_parquet(entry)]):
        return read_parquet(task, tables)
    has_data = any(entry.name.lower().endswith(tuple(task.suffixes)) for entry in entries)
    if len(inner) == 1 and not has_data and not is_usual_class(inner[0].name) and _is_wrapper(inner[0]):
        return _read_folder(task, inner[0], read_parquet)
    return read_class_folders(folder, task.suffixes, task.is_part)


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def _is_wrapper(folder: Path) -> bool:
    return any(e.is_dir() or _is_parquet(e) or e.name.lower() in _MANIFESTS for e in folder.iterdir())


def _synthetic_folder(task: Task, cohort: str) -> Path:
    if cohort not in task.synthetic_cohorts:
        raise UserError(f"--data=synthetic:{cohort}: the synthetic cohorts are {', '.join(task.synthetic_cohorts)}.")

    def write(folder: Path) -> None:
        task.synthesize(cohort, folder)
        (folder / SYNTHETIC_MARKER).write_text("These files are synthetic. They show no real person.\n")

    return cached_folder(f"synthetic-{task.name}-{cohort}-{task.source_digest[:8]}", write)
