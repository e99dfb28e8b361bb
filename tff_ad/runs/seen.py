"""Remembers whom a run has seen, so that `evaluate` can keep them out of its figures."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from tff_ad.cohorts.cohort import Cohort
from tff_ad.cohorts.pseudonyms import match_pseudonyms
from tff_ad.cohorts.signatures import decode_signatures, encode_signatures
from tff_ad.cohorts.visit_ids import get_person_stems
from tff_ad.errors import UserError, listed
from tff_ad.storage.files import read_arrays, write_arrays
from tff_ad.task import Task

SEEN = "seen.npz"
# Without them, OAS1_0028 is oas1_ and 002_S_0295 is _s_.
_ID_NUMBERS = re.compile(r"^\d+|\d+$")


def record_seen(run: Path, cohort: Cohort, seen: np.ndarray) -> None:
    """`seen` marks the training and validation files."""
    names = cohort.people.names[seen[cohort.people.names.index]].str.casefold().unique()
    arrays = {
        "digests": cohort.files["digest"][seen].to_numpy("S64"),
        "subjects": np.array(names, str),
        "corpus": np.array(cohort.corpus),
    }
    if cohort.signatures:
        arrays |= encode_signatures(cohort.signatures[seen])
    write_arrays(run / SEEN, arrays)


def record_nobody(run: Path) -> None:
    """For a coordinator, who is not told whom the sites have."""
    write_arrays(run / SEEN, {"digests": np.array([], "S64"), "subjects": np.array([], str)})


def read_seen(run: Path) -> dict[str, np.ndarray]:
    if not (seen := read_arrays(run / SEEN)):
        raise UserError(f"{run / SEEN} is missing or damaged. Repeat the run's train command.")
    return seen


def lacks_signatures(seen: dict[str, np.ndarray], cohort: Cohort) -> bool:
    """True if the files of `cohort` have signatures, and the files in the record `seen` were stored without theirs."""
    return bool(cohort.signatures) and len(seen["digests"]) > 0 and "signatures" not in seen


def shares_id_scheme(seen: dict[str, np.ndarray], cohort: Cohort) -> bool:
    """True if `cohort`, of the same family of corpora as the record `seen`, gives a person the same ID.

    That holds within one corpus, and between downloads whose IDs differ only in their numbers, as ADNI's do.
    """
    if cohort.corpus and cohort.corpus == str(seen.get("corpus", "")):
        return True
    seen_prefixes = {_ID_NUMBERS.sub("", name) for name in seen["subjects"]}
    return any(_ID_NUMBERS.sub("", name.casefold()) in seen_prefixes for name in cohort.people.names.unique())


def recognise_seen(
    seen: dict[str, np.ndarray], task: Task, cohort: Cohort, shared_names: str | None
) -> dict[str, np.ndarray]:
    """For each way of recognising a person, the files of `cohort` whose subject it recognises.

    `shared_names` says what a subject is who has the name of a seen one and nothing else in common with them.
    """
    files, names = cohort.files, cohort.people.names
    matches = {"identical file": np.isin(files["digest"].to_numpy("S64"), seen["digests"])}
    if "signatures" in seen and not matches["identical file"].all():
        matches["matching content"] = task.recognise(decode_signatures(seen), np.asarray(cohort.signatures))
    subjects = files["subject"].factorize()[0]
    found = {way: np.isin(subjects, subjects[matched]) for way, matched in matches.items()}

    namesakes = names.index[_match_names(names, pd.Series(seen["subjects"], dtype=object))]
    by_name_alone = np.isin(subjects, subjects[namesakes]) & ~np.any(list(found.values()), axis=0)
    if by_name_alone.any() and not shared_names:
        doubtful = list(files["subject"][by_name_alone].unique())
        raise UserError(
            f"{len(doubtful)} subjects have the name of someone whom the run has seen, apart from any visit in it, and "
            "nothing else shows that they are the same people. If they are, add --shared_names=same to leave them out. "
            f"If the names are only alike, as at two hospitals, add --shared_names=different.{listed(doubtful, 5)}"
        )
    return found | ({"same subject name": by_name_alone} if shared_names == "same" else {})


def _match_names(names: pd.Series, seen_names: pd.Series) -> np.ndarray:
    """Marks the `names` that may be a person among the `seen_names`, also at another visit, as P01_m12 and P01_bl."""
    bare_names = normalize_subject_names(names).reset_index(drop=True)
    bare_seen_names = normalize_subject_names(seen_names)
    has_same_stem = get_person_stems(bare_names).isin(get_person_stems(bare_seen_names))
    return (bare_names.isin(bare_seen_names) | has_same_stem).to_numpy() | match_pseudonyms(
        names, seen_names
    ).to_numpy()


def normalize_subject_names(names: pd.Series) -> pd.Series:
    """Returns `names` in lower case, without a class directory, which may have changed, and without BIDS's prefix."""
    return names.map(lambda name: name.casefold().rpartition("/")[2].removeprefix("sub-"))
