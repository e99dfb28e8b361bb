"""A site's record of its cohort, and of each set of its subjects on which a total has been released."""

import hashlib
import hmac
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tff_ad.cohorts.cohort import Cohort
from tff_ad.sites.blocks import get_subject_ids
from tff_ad.storage.files import write_json
from tff_ad.storage.run_folder import FORMAT_VERSION, read_versioned

REGISTRY = "cohort.json"
_COLUMNS_OF_A_SUBJECT = ["digest", "label", "split", "sex", "age"]


class CohortChange(NamedTuple):
    """A changed subject counts as one removed and one added. `digest` identifies this change among all of a site's."""

    added_count: int
    removed_count: int
    digest: str


class ReleasedSets(NamedTuple):
    """Boolean matrices with a row for each released set and a column for each current subject.

    Attributes:
      members: Whether the subject was in the set.
      comparable: False for a subject who was added or changed later, which the site's operator has approved.
    """

    members: np.ndarray
    comparable: np.ndarray


def compute_subject_tokens(cohort: Cohort) -> pd.Series:
    """Returns for each subject, sorted, a hash of their ID and of all that the `cohort` holds about them."""
    subject_ids = get_subject_ids(cohort)
    values = cohort.files[_COLUMNS_OF_A_SUBJECT].to_numpy()
    tokens = {
        subject: hashlib.sha256(ascii([subject_ids[subject], sorted(values[rows].tolist())]).encode()).hexdigest()[:32]
        for subject, rows in cohort.files.groupby("subject").indices.items()
    }
    return pd.Series(tokens, dtype=object).sort_index()


class SubjectRegistry:
    """Opens the record in `site_directory`, for a cohort with these `subject_tokens`.

    A set of subjects is a boolean vector in the order of `subject_tokens`.
    """

    def __init__(self, site_directory: Path, subject_tokens: Sequence[str]) -> None:
        self._path = site_directory / REGISTRY
        self._tokens = list(subject_tokens)
        self.exists = self._path.exists()
        # `tokens` only grows, so that a stored set's bits keep their meaning.
        initial = {"salt": secrets.token_hex(32), "revision": 0, "tokens": [], "current": [], "released": {}}
        self._content: dict[str, Any] = read_versioned(self._path) if self.exists else initial

    def find_change(self) -> CohortChange | None:
        """Returns how the cohort differs from the one that was last registered, or None."""
        previous = set(self._content["current"])
        current = set(self._tokens)
        if current == previous:
            return None
        digest = hashlib.sha256(ascii([self._content["revision"], sorted(current)]).encode()).hexdigest()
        return CohortChange(len(current - previous), len(previous - current), digest)

    def register_cohort(self) -> None:
        if self.find_change():
            added = sorted(set(self._tokens) - set(self._content["tokens"]))
            self._content["tokens"] += added
            self._content["current"] = sorted(self._tokens)
            self._content["revision"] += 1
            self._write()

    def list_released_ids(self) -> list[str]:
        return sorted(self._content["released"])

    def load_released(self, set_ids: Sequence[str]) -> ReleasedSets:
        indices = self._get_indices()
        members = np.zeros((len(set_ids), len(indices)), bool)
        comparable = np.zeros_like(members)
        for row, set_id in enumerate(set_ids):
            stored = self._content["released"][set_id]
            packed = np.frombuffer(bytes.fromhex(stored["bits"]), np.uint8)
            members[row] = np.unpackbits(packed, count=len(self._content["tokens"]))[indices]
            comparable[row] = indices < stored["token_count"]
        return ReleasedSets(members, comparable)

    def hash_set(self, subject_set: np.ndarray) -> int:
        """Returns a keyed hash of `subject_set`. Its sum over the sites is the ID of the whole set."""
        digest = hmac.digest(bytes.fromhex(self._content["salt"]), ascii(self._pack(subject_set)).encode(), "sha256")
        return int.from_bytes(digest[:5])

    def record_released(self, subject_sets: Mapping[str, np.ndarray]) -> None:
        """Stores the `subject_sets` by their IDs. They are on disk when this returns."""
        self._content["released"] |= {set_id: self._pack(members) for set_id, members in subject_sets.items()}
        self._write()

    def _get_indices(self) -> np.ndarray:
        return pd.Index(self._content["tokens"]).get_indexer(self._tokens)

    def _pack(self, subject_set: np.ndarray) -> dict[str, Any]:
        bits = np.zeros(len(self._content["tokens"]), bool)
        bits[self._get_indices()] = subject_set
        return {"token_count": len(bits), "bits": np.packbits(bits).tobytes().hex()}

    def _write(self) -> None:
        write_json(self._path, self._content | {"format_version": FORMAT_VERSION})
