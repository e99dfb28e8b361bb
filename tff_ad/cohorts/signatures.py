"""Stores the `signature` trait of each file. Its length may differ between files, as a recording's does."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from tff_ad.storage.cache import RowFile


class SignatureFile:
    """One signature per file, kept on disk. Only the length of the first axis may differ between them.

    Indexing with file indices or a mask, and `np.asarray`, return what `split_signatures` does.
    """

    def __init__(self) -> None:
        self._rows: RowFile | None = None
        self._lengths: list[int] = []
        self._is_scalar = False
        self._hash = hashlib.sha256()

    def append(self, signature: np.ndarray) -> None:
        """Adds the `signature` of the next file."""
        self._is_scalar = signature.ndim == 0
        rows = np.atleast_1d(signature)
        if self._rows is None:
            self._rows = RowFile(rows)
        self._rows.append(rows)
        self._lengths.append(len(rows))
        self._hash.update(repr(rows.shape).encode() + rows.tobytes())

    def get_digest(self) -> str:
        """Returns a hash of all the signatures, in order."""
        return self._hash.hexdigest()

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, file_indices: np.ndarray) -> np.ndarray:
        assert self._rows is not None
        all_lengths = np.array(self._lengths)
        starts = (all_lengths.cumsum() - all_lengths)[file_indices]
        lengths = all_lengths[file_indices]
        row_indices = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
        row_indices += np.arange(len(row_indices))
        rows = self._rows[row_indices]
        return rows if self._is_scalar else split_signatures(rows, lengths)

    def __array__(self) -> np.ndarray:
        return self[np.arange(len(self))]


def split_signatures(rows: np.ndarray, lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Splits concatenated `rows` into signatures of the given `lengths`.

    Returns one stacked array if the lengths are equal, and otherwise a one-dimensional array of arrays.
    """
    if len(set(lengths)) == 1:
        return rows.reshape(len(lengths), lengths[0], *rows.shape[1:])
    return np.fromiter(np.split(rows, np.cumsum(lengths, dtype=int))[:-1], object, len(lengths))


def encode_signatures(signatures: np.ndarray) -> dict[str, np.ndarray]:
    """Converts `signatures` to named numeric arrays, which can be stored without pickle."""
    if signatures.dtype != object:
        return {"signatures": signatures}
    lengths = np.array([len(signature) for signature in signatures])
    return {"signatures": np.concatenate(list(signatures)), "signature_lengths": lengths}


def decode_signatures(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Returns the signatures that `encode_signatures` converted to `arrays`."""
    if "signature_lengths" in arrays:
        return split_signatures(arrays["signatures"], arrays["signature_lengths"])
    return arrays["signatures"]
