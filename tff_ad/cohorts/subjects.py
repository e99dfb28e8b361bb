"""Decides whose each file is. Every claim about unseen people rests on this one decision."""

import contextlib
import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.sparse.csgraph

from tff_ad.cohorts.labels import label_key
from tff_ad.cohorts.listing import Listing, decode_name
from tff_ad.cohorts.manifest import NAMES_A_PERSON
from tff_ad.cohorts.pseudonyms import merge_unknown_issuers
from tff_ad.cohorts.signatures import SignatureFile
from tff_ad.cohorts.visit_ids import MIN_PERSON_COUNT, find_visit_ids
from tff_ad.errors import UserError, listed
from tff_ad.settings import DataSettings
from tff_ad.storage.cache import ArrayCache
from tff_ad.task import Inference, Task

# If the content joins more of the supposed people than this share, they are not people.
_MOST_JOINED = 0.1
_CONTRADICTED = "The subjects cannot be right:"
_MISSING_ID_REMEDIES = (
    "a manifest with a subject column (--columns=subject:NAME names it)",
    "--subject_pattern=REGEX, to take the subject from each path, as '(OAS1_\\d+)_' does from OAS1_0028_MR1.jpg",
    "--one_file_per_subject, if no two files are of one person",
)
_STATED_ID_REMEDIES = (
    "a subject column with one ID for each person (--columns=subject:NAME names it), and a visit column for the visits",
    "--subject_id_pattern=REGEX, to take the person from each subject ID, as '(.+)_' does from P01_m12",
)


@dataclasses.dataclass(frozen=True)
class People:
    """How well it is known whose each file is.

    Attributes:
      origin: "given" by the data or the user, "inferred" from the content on good evidence, or "unknown".
      doubt: Why it is unknown, and the ways on.
      names: What the data calls each file's person. The index is the file's row, which may come twice or not at all.
      notes: What the user should know about the decision.
      content_joins: A line for each set of given subjects that only their files' matching content joined.
    """

    origin: str
    doubt: str = ""
    names: pd.Series = dataclasses.field(default_factory=lambda: pd.Series([], dtype=object))
    notes: tuple[str, ...] = ()
    content_joins: tuple[str, ...] = ()

    def require_known(self) -> None:
        """Refuses data on which a split could put one person on both sides."""
        if self.origin == "unknown":
            raise UserError(self.doubt)

    def require_independent_grouping(self) -> None:
        """Refuses given subjects that were joined by content, since that comparison depends on the whole cohort."""
        if self.content_joins:
            raise UserError(
                "In a private run, who is one subject must not depend on other subjects' data, and these files of "
                "different subjects have matching content. Give them one subject ID, or remove the copies."
                f"{listed(self.content_joins)}"
            )


class _Doubt(Exception):
    """The cause for which the subjects are unknown, and the `remedies` if they are not the usual ones."""

    def __init__(self, cause: str, remedies: Sequence[str] = ()) -> None:
        super().__init__(cause)
        self.remedies = remedies


class _Names(NamedTuple):
    """The ways in which the data names the person of every file.

    Attributes:
      columns: A name for each file, by each of those ways. The most readable comes first.
      notes: What the user should know about them.
      is_stated: True if a table or a corpus gives subject IDs.
      is_readable: False if the only names are pseudonyms, which depend on the user's key.
    """

    columns: list[pd.Series]
    notes: list[str]
    is_stated: bool
    is_readable: bool


def identify_subjects(
    task: Task, listing: Listing, files: pd.DataFrame, signatures: SignatureFile | None, settings: DataSettings
) -> tuple[pd.Series, People]:
    """Each file's subject. Where that is unknown, each distinct file stands for one."""
    names = _Names([], [], is_stated=False, is_readable=False)
    try:
        names = _names(task, listing, files, settings)
        if names.columns or settings.one_file_per_subject:
            subjects, people = _verify_given_subjects(task, listing, files, signatures, settings, names)
        else:
            subjects, people = _infer_subjects(task, listing, files, signatures, names.notes)
    except _Doubt as doubt:
        subjects = _numbered(files, files["digest"])
        people = People("unknown", _with_ways_on(doubt))
    if names.columns:
        people = dataclasses.replace(people, names=pd.concat(names.columns))
    _refuse_mixed_labels(files, subjects, people.origin)
    if copies := files["digest"].duplicated().sum():
        note = f"Files identical to another file: {copies}. Copies are kept on one side of the split."
        people = dataclasses.replace(people, notes=(note, *people.notes))
    return subjects, people


def components(*groupings: np.ndarray | pd.Series) -> np.ndarray:
    """A number for each item, the same for items that any chain of these groupings joins."""
    count = len(groupings[0])
    # Each item gets an edge to the first item of its group.
    firsts = []
    for grouping in groupings:
        _, first, group = np.unique(np.asarray(grouping), return_index=True, return_inverse=True)
        firsts.append(first[group])
    edges = (np.tile(np.arange(count), len(groupings)), np.concatenate(firsts))
    graph = scipy.sparse.coo_matrix((np.ones(len(edges[0])), edges), shape=(count, count))
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def _infer_subjects(
    task: Task, listing: Listing, files: pd.DataFrame, signatures: SignatureFile | None, notes: Sequence[str]
) -> tuple[pd.Series, People]:
    if listing.doubt:
        raise _Doubt(listing.doubt)
    inference = Inference()
    if signatures is not None:
        # The data's own labels, so that merging classes changes nobody.
        own = files["path"].map(listing.files.set_index("path")["label"]).map(functools.cache(label_key))
        classes = own.factorize(sort=True)[0]
        inference = _cached(
            task, classes.tobytes(), signatures, lambda: task.infer_subjects(np.asarray(signatures), classes)
        )
    if inference.groups is None:
        raise _Doubt(" ".join([f"The data does not say whose each file is, and {inference.failure}.", *notes]))
    return _numbered(files, inference.groups), People("inferred", notes=(*notes, *inference.notes))


def _verify_given_subjects(
    task: Task,
    listing: Listing,
    files: pd.DataFrame,
    signatures: SignatureFile | None,
    settings: DataSettings,
    names: _Names,
) -> tuple[pd.Series, People]:
    """Checks the subjects that `names` or `--one_file_per_subject` give against their IDs and their files' content."""
    # S01 and s01 are far likelier a slip than two people, and joining two people leaks nothing.
    named_groups = components(files["digest"], *(column.str.casefold() for column in names.columns))
    if settings.one_file_per_subject:
        if listing.repeats_people:
            raise _Doubt(f"--one_file_per_subject does not fit. {listing.doubt}")
        cause = "--one_file_per_subject does not fit: the data's own ids join"
        _doubt_joins(files, files["digest"], named_groups, 0, cause)
    if names.is_stated and not settings.subject_id_pattern:
        _validate_ids_name_people(listing, files, named_groups)

    groups = named_groups
    if signatures is not None:
        links = _cached(task, b"link", signatures, lambda: Inference(task.link(np.asarray(signatures)))).groups
        groups = groups if links is None else components(groups, links)
    remedies = _STATED_ID_REMEDIES if names.is_stated else ()
    _doubt_joins(files, named_groups, groups, _MOST_JOINED, f"{_CONTRADICTED} matching content joins", remedies)
    content_joins = _describe_content_joins(files, named_groups, groups, remedies)

    subjects = names.columns[0].groupby(groups).transform("min") if names.is_readable else _numbered(files, groups)
    notes = list(names.notes)
    if not names.columns:
        notes = ["Each file is another person's, as the user states."]
    elif joined_count := names.columns[0].nunique() - subjects.nunique():
        notes.append(
            f"Subjects joined to another by letter case, by an id, or by their files' content: {joined_count}."
        )
    if content_joins:
        notes.append(f"Files whose subjects are one by matching content:{listed(content_joins, 5)}")
    return subjects, People("given", notes=tuple(notes), content_joins=content_joins)


def _validate_ids_name_people(listing: Listing, files: pd.DataFrame, groups: np.ndarray) -> None:
    """Raises `_Doubt` if the `subject` IDs of `files`, or another column, show that several `groups` are one person."""
    assertion = "--subject_id_pattern='.+', if each subject ID is another person"
    if example_ids := find_visit_ids(files, groups):
        cause = f"The subject IDs {' and '.join(example_ids)} may be visits or recordings of one person."
        raise _Doubt(cause, (*_STATED_ID_REMEDIES, assertion))
    for name in filter(NAMES_A_PERSON.fullmatch, map(str, listing.other_columns)):
        values = files["path"].map(listing.other_columns[name])
        pairs = files.assign(value=values, group=groups)[values.fillna("") != ""].drop_duplicates(["value", "group"])
        is_shared = pairs["value"].duplicated(keep=False)
        # A row number within a subject, or a column with a few values such as PAR and INV, names no people.
        if is_shared.any() and pairs["group"].is_unique and pairs["value"].nunique() >= MIN_PERSON_COUNT:
            value = pairs["value"][is_shared].iloc[0]
            first_id, second_id = pairs["subject"][pairs["value"] == value].iloc[:2]
            cause = f"The subject IDs {first_id} and {second_id} have the same value in the column {name}: {value}."
            raise _Doubt(cause, (f"--columns=subject:{name}, if that column names the people", assertion))


def _describe_content_joins(
    files: pd.DataFrame, named_groups: np.ndarray, groups: np.ndarray, remedies: Sequence[str]
) -> tuple[str, ...]:
    """Returns a line for each of the `groups` that joins several `named_groups`, with a path from each of those.

    Raises `_Doubt` with the `remedies` if a join gives a subject two labels at one visit.
    """
    rows = files.assign(named_group=named_groups, group=groups)
    rows = rows[rows.groupby("group")["named_group"].transform("nunique") > 1]
    for _, visit in rows.groupby(["group", rows["visit"].str.casefold()]):
        if visit["label"].nunique() > 1:
            labels = ", and ".join(f"{row.path} is {row.label}" for row in visit.drop_duplicates("label").itertuples())
            raise _Doubt(f"{_CONTRADICTED} matching content joins two of them, but {labels}.", remedies)
    return tuple(rows.drop_duplicates("named_group").groupby("group")["path"].agg(", ".join))


def _names(task: Task, listing: Listing, files: pd.DataFrame, settings: DataSettings) -> _Names:
    """Every way in which the data names all the files' people."""
    is_stated = files["subject"].ne("").all() and not listing.subjects_are_folders
    names = [files["subject"]] if is_stated else []
    notes = []
    if settings.subject_id_pattern:
        if not is_stated:
            raise UserError("--subject_id_pattern needs a subject column. --subject_pattern searches each file's path.")
        names.insert(0, _captured(files["subject"], "subject_id_pattern", settings.subject_id_pattern))
    if settings.subject_pattern:
        names.insert(0, _captured(files["path"], "subject_pattern", settings.subject_pattern))
    elif listing.subjects_are_folders and not settings.one_file_per_subject:
        if listing.doubt:
            raise _Doubt(listing.doubt)
        names.append(files["subject"])
        notes.append("Each folder inside a class folder is taken to be one subject.")
    is_readable = bool(names)
    if not is_stated:
        ids = pd.Series([task.stated_identity(listing.root / path) for path in files["path"]], files.index)
        ids = merge_unknown_issuers(ids)
        # Anonymisers often give everyone the same id.
        usable = ids.ne("") & ids.map(ids.value_counts()).le(max(len(ids) / 2, 1))
        if usable.all():
            names.append(ids)
        elif usable.any() and (names or settings.one_file_per_subject):
            names.append(ids.where(usable, "file " + files["digest"].str[:16]))
        elif ids.ne("").any():
            notes.append(f"The id inside {files['path'][~usable].iloc[0]} is missing, or is that of most files.")
    return _Names(names, notes, is_stated, is_readable)


def _captured(texts: pd.Series, flag: str, pattern: str) -> pd.Series:
    """In each of the `texts`, the group of `pattern` named `subject`, or else all groups, or else the whole match."""

    def name(match: re.Match[str] | None) -> str:
        if not match:
            return ""
        parts = [match["subject"]] if "subject" in match.re.groupindex else match.groups() or [match[0]]
        return "/".join(filter(None, parts))

    texts = texts.map(decode_name)
    names = texts.map(re.compile(pattern).search).map(name)
    if len(unmatched := texts[names == ""].unique()):
        raise UserError(f"--{flag}={pattern} finds no subject in these:{listed(list(unmatched), 5)}")
    return names


def _doubt_joins(
    files: pd.DataFrame,
    before: np.ndarray | pd.Series,
    after: np.ndarray,
    most: float,
    cause: str,
    remedies: Sequence[str] = (),
) -> None:
    apart = files.assign(before=before, after=after).drop_duplicates("before")
    if (joined := apart["after"].duplicated()).mean() > most:
        first, second = apart["path"][apart["after"] == apart["after"][joined].iloc[0]].iloc[:2]
        raise _Doubt(f"{cause} {joined.sum()} of {len(apart)} to another, as {first} to {second}.", remedies)


def _numbered(files: pd.DataFrame, groups: np.ndarray | pd.Series) -> pd.Series:
    """Numbered by content, so that file names and order do not matter."""
    smallest = files["digest"].groupby(components(files["digest"], groups)).transform("min")
    return pd.Series([f"subject-{rank + 1:04d}" for rank in np.unique(smallest, return_inverse=True)[1]], files.index)


def _with_ways_on(doubt: _Doubt) -> str:
    ways = [*(doubt.remedies or _MISSING_ID_REMEDIES), "--split=example, whose figures say nothing about unseen people"]
    return f"{doubt} One person could then be both trained and tested on. The ways on are:{listed(ways)}"


def _cached(task: Task, question: bytes, signatures: SignatureFile, compute: Callable[[], Inference]) -> Inference:
    recipe = repr((task.source_digest, task.preparation_options()))
    key = ("subjects", recipe, hashlib.sha256(question).hexdigest(), signatures.get_digest())
    with contextlib.closing(ArrayCache()) as cache:
        if cached := cache.get(*key):
            failure, *notes = cached["words"].tobytes().decode().split("\n")
            return Inference(cached.get("groups"), failure, tuple(notes))
        found = compute()
        words = np.frombuffer("\n".join([found.failure, *found.notes]).encode(), np.uint8)
        cache.put({"words": words, **({} if found.groups is None else {"groups": found.groups})}, *key)
        return found


def _refuse_mixed_labels(files: pd.DataFrame, subjects: pd.Series, origin: str) -> None:
    """A diagnosis may change from visit to visit, but not within one, nor between copies of a file."""
    labels = files["label"]
    in_a_visit = labels.groupby([subjects, files["visit"].str.casefold()]).transform("nunique")
    mixed = files[(in_a_visit > 1) | (labels.groupby(files["digest"]).transform("nunique") > 1)]
    problems = [
        f"{subject}: " + ", ".join(f"{row.path} is {row.label}" for row in group.drop_duplicates("label").itertuples())
        for subject, group in mixed.groupby(subjects)
    ]
    if problems:
        advice = (
            "If their diagnosis changed, tell the visits apart in a column named visit. Or merge classes with --labels."
            if origin == "given"
            else "Their files look like one person's. Correct them, or name the subjects in a manifest."
        )
        raise UserError(f"Some subjects have more than one label at one visit. {advice}{listed(problems)}")
