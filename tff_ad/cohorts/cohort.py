"""A cohort: its files, whose they are, and the examples made from them."""

import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from tff_ad.cohorts.label_rules import LabelRules
from tff_ad.cohorts.labels import DROPPED, Classes, assign_classes, label_key, match_classes
from tff_ad.cohorts.listing import Listing
from tff_ad.cohorts.preparation import file_digest, prepare_files
from tff_ad.cohorts.signatures import SignatureFile
from tff_ad.cohorts.sources import SYNTHETIC_MARKER, list_files
from tff_ad.cohorts.subjects import People, identify_subjects
from tff_ad.cohorts.visits import STABLE, get_remaining_rules, with_chosen_visits
from tff_ad.errors import UserError, listed
from tff_ad.metrics.groups import age_bands
from tff_ad.settings import DataSettings, first_ages
from tff_ad.storage.cache import RowFile, append_rows
from tff_ad.task import Task


@dataclasses.dataclass(frozen=True)
class Cohort:
    """Files and examples, with classes ordered from healthy to most severe.

    Attributes:
      labels: The classes, and which of the data's own labels went into each.
      files: The listing's columns, with `digest`, `detail`, `age_band` and `target` (the class number).
      other_columns: The rest of a manifest, with a row for each of the `files`.
      examples: `file` (a row of `files`), `subject` and `target` for each row of `features`, in file order.
      features: The models' inputs by name, which stay on disk.
      traits: Arrays with a row a file.
      signatures: What tells whose each file is, if the task has that.
      symptoms: The traits that the disease itself may change.
      people: How well it is known that `subject` is a person.
      lost: The listing's columns and the `cause`, for each unusable file that was left out.
    """

    root: Path
    labels: Classes
    files: pd.DataFrame
    other_columns: pd.DataFrame
    examples: pd.DataFrame
    features: dict[str, RowFile]
    traits: dict[str, np.ndarray]
    signatures: SignatureFile | None
    symptoms: tuple[str, ...]
    people: People
    synthetic: bool
    corpus: str
    family: str
    split_by_file: bool
    notes: tuple[str, ...]
    lost: pd.DataFrame

    @property
    def classes(self) -> tuple[str, ...]:
        return self.labels.names

    def fingerprint(self) -> str:
        """Changes when a file, or anything known about one, does."""
        # A visit's name changes nothing but which files are chosen, and the bands are a setting.
        rows = self.files[sorted(self.files.columns.drop(["visit", "age_band"]))].to_numpy().tolist()
        return hashlib.sha256(ascii(rows).encode()).hexdigest()


def load_cohort(task: Task, settings: DataSettings, model: Classes | None = None) -> Cohort:
    """Reads and prepares the data. Its labels must fit the classes of `model`, if that is given."""
    complete_listing = list_files(task, settings.data)
    listing = with_chosen_visits(complete_listing, settings)
    labels = listing.files["label"].unique()
    # A class directory may hold only unsupported files, which --labels can drop like any others.
    unsupported_keys = set(map(label_key, listing.unsupported_files["label"])) - set(map(label_key, labels))
    rules = get_remaining_rules(complete_listing, listing, settings).remove_rules(unsupported_keys)
    if model:
        classes = match_classes(labels, model, str(rules), settings.healthy)
    else:
        healthy = settings.healthy or (STABLE if settings.visits == "conversion" else "")
        classes = assign_classes(labels, str(rules), healthy, settings.class_order)
    return prepare_cohort(task, settings, listing, classes)


def prepare_cohort(task: Task, settings: DataSettings, listing: Listing, classes: Classes) -> Cohort:
    """Prepares the files of the `listing` that have one of the `classes`, for the `task` and its `settings`."""
    targets = listing.files["label"].map(classes.numbers)
    wanted = listing.files.assign(target=targets)[targets != DROPPED]
    if wanted.empty:
        raise UserError("--labels drops every class.")
    wanted = wanted.assign(label=[classes.names[target] for target in wanted["target"]])
    notes = list(listing.notes)
    if dropped := len(listing.files) - len(wanted):
        notes.append(f"Files dropped by --labels: {dropped}.")
    if listing.split_by_file and wanted["split"].nunique() > 1:
        notes.append("The data's train and test may share people, so they are split again, unless --split=example.")

    unsupported = _select_unsupported_files(listing, classes, settings)
    if len(unsupported) and not settings.skip_unusable:
        raise _create_unusable_error(listing.root, dict(zip(unsupported["path"], unsupported["cause"], strict=True)))
    files, read = _read(task, listing.root, wanted, settings)
    lost = wanted.assign(cause=wanted["path"].map(read.causes)).dropna(subset="cause")
    if len(unsupported):
        lost = pd.concat([lost, unsupported.reindex(columns=lost.columns, fill_value="")], ignore_index=True)
    signatures = read.signatures or None
    traits = {name: np.asarray(rows) for name, rows in read.traits.items()}
    files["subject"], people = identify_subjects(task, listing, files, signatures, settings)
    files["age_band"] = age_bands(files["age"], first_ages(settings.age_bands))
    return Cohort(
        root=listing.root,
        labels=classes,
        files=files,
        other_columns=listing.other_columns.reindex(files["path"]).fillna("").set_axis(files.index),
        examples=examples_of(files, np.repeat(files.index, read.examples)),
        features=read.features,
        traits={name: np.nan_to_num(rows) for name, rows in traits.items() if not np.isnan(rows).all()},
        signatures=signatures,
        symptoms=tuple(task.possible_symptoms),
        people=people,
        synthetic=any((folder / SYNTHETIC_MARKER).exists() for folder in (listing.root, listing.root.parent)),
        corpus=listing.corpus,
        family=listing.family,
        split_by_file=listing.split_by_file,
        notes=(*notes, *task.describe_details(list(files["detail"]))),
        lost=lost,
    )


def examples_of(files: pd.DataFrame, owners: np.ndarray) -> pd.DataFrame:
    return files.loc[owners, ["subject", "target"]].reset_index(names="file")


def _select_unsupported_files(listing: Listing, classes: Classes, settings: DataSettings) -> pd.DataFrame:
    """Returns the `unsupported_files` of the `listing` that `--labels` keeps, labelled by class if they have one."""
    rules = LabelRules.parse(settings.labels)
    names = {label_key(label): classes.names[index] for label, index in classes.numbers.items() if index != DROPPED}
    files = listing.unsupported_files
    files = files[files["label"].map(rules.map_label).notna()]
    return files.assign(label=[names.get(label_key(label), label) for label in files["label"]])


def _create_unusable_error(root: Path, causes: Mapping[str, str], has_usable_files: bool = True) -> UserError:
    advice = " Mend them, or leave them out with --skip_unusable." if has_usable_files else ""
    unusable = [f"{path}: {cause}" for path, cause in sorted(causes.items())]
    return UserError(f"Files in {root} cannot be used ({len(unusable)}).{advice}{listed(unusable, 200)}")


class _Read(NamedTuple):
    """What was made of the usable files, with their numbers of `examples`, and what is wrong with each other one."""

    features: dict[str, RowFile]
    traits: dict[str, RowFile]
    examples: list[int]
    causes: dict[str, str]
    signatures: SignatureFile


def _read(task: Task, root: Path, files: pd.DataFrame, settings: DataSettings) -> tuple[pd.DataFrame, _Read]:
    """Also returns the usable files, with their digests."""
    read = _Read({}, {}, [], {}, SignatureFile())
    identities = {}
    for path in files["path"]:
        try:
            identities[path] = (file_digest(root / path), task.detail(root / path))
        except UserError as error:
            read.causes[path] = str(error)
    identified = pd.DataFrame(list(identities.values()), list(identities), ["digest", "detail"])
    files = files.join(identified, on="path", how="inner")
    for path, prepared in zip(files["path"], prepare_files(task, root, files, settings.workers), strict=True):
        if isinstance(prepared, UserError):
            read.causes[path] = str(prepared)
            continue
        try:
            append_rows(read.features, prepared.features)
            if "signature" in prepared.traits:
                read.signatures.append(prepared.traits.pop("signature"))
            append_rows(read.traits, {name: trait[None] for name, trait in prepared.traits.items()})
        except UserError as error:
            raise UserError(f"{path}: {error}.") from None
        read.examples.append(len(next(iter(prepared.features.values()))))
    if not read.examples or (read.causes and not settings.skip_unusable):
        raise _create_unusable_error(root, read.causes, bool(read.examples))
    return files[~files["path"].isin(read.causes)].reset_index(drop=True), read
