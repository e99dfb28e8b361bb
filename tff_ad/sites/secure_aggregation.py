"""Secure aggregation by pairwise masks (Bonawitz et al., 2017), without recovery from drop-outs.

Each pair of sites agrees on a secret. One adds a stream derived from it and the other subtracts it, so only the sum
over all sites can be read. A sealed sum is also encrypted and authenticated under a key that the coordinator lacks:
the coordinator adds the replies and relays the total, and only the sites can read it.

This is our own composition of `cryptography`'s primitives, with no outside review.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from tff_ad.sites.refusals import Reason, Refusal

# Numbers are added as whole multiples of these units. A float64 gets two words, one for each unit.
_UNITS = {"float32": (2.0**-32,), "float64": (2.0**-12, 2.0**-66), "int32": (1.0,), "int64": (1.0,)}
# Below this, a float64 sum has fewer digits than a float32.
SMALLEST_SUM = 2.0**-42
# The tag of a sealed sum is a secret linear function of its words modulo this prime, which exceeds any word.
_TAG_MODULUS = 2**89 - 1
_TAG_LIMB_COUNT = 3
_TAG_LIMB_BITS = 30


class PairwiseMasks:
    """One site's masks for one session. `pair_secrets` maps each peer to the secret shared with `site`."""

    def __init__(self, site: str, pair_secrets: Mapping[str, bytes]) -> None:
        self._site = site
        self._pair_secrets = pair_secrets
        self._used_contexts: set[bytes] = set()

    def apply(self, words: np.ndarray, context: bytes) -> np.ndarray:
        """Returns `words` and their checksum under the masks, which cancel only if all sites use the same `context`."""
        if context in self._used_contexts:
            raise Refusal(Reason.REQUEST)
        self._used_contexts.add(context)
        masked = np.append(words, words.sum())
        for peer, secret in self._pair_secrets.items():
            operation = np.add if self._site < peer else np.subtract
            operation(masked, _derive_words(secret, b"mask" + context, len(masked)), out=masked)
        return masked


class SealedSum:
    """One sum that only the sites can read, and that the coordinator cannot alter.

    Args:
      term: This site's term.
      consortium_key: The key that the sites share.
      context: Unique to this sum, and the same at all sites.
    """

    def __init__(self, term: np.ndarray, consortium_key: bytes, context: bytes) -> None:
        self._term = term
        self._layout = [(term.dtype.name, term.shape)]
        word_count = count_words(self._layout)
        self._pad = _derive_words(consortium_key, b"pad" + context, word_count + _TAG_LIMB_COUNT)
        self._tag_coefficients = _derive_words(consortium_key, b"tag" + context, word_count).astype(object)

    def seal(self, site_count: int, adds_pad: bool) -> np.ndarray:
        """Returns the words to mask. Exactly one of the `site_count` sites must set `adds_pad`."""
        words = encode_arrays([self._term], site_count)
        tag = self._compute_tag(words)
        limbs = [(tag >> (_TAG_LIMB_BITS * index)) % 2**_TAG_LIMB_BITS for index in range(_TAG_LIMB_COUNT)]
        tagged = np.append(words, np.array(limbs, np.uint64))
        return tagged + self._pad if adds_pad else tagged

    def unseal(self, total: np.ndarray) -> np.ndarray:
        """Returns the sum of all sites' terms. Raises `Refusal` if `total` is not the sum of their sealed words."""
        if total.dtype != np.uint64 or total.shape != self._pad.shape:
            raise Refusal(Reason.ALTERED_TOTAL)
        words, limbs = np.split(total - self._pad, [-_TAG_LIMB_COUNT])
        tag = sum(int(limb) << (_TAG_LIMB_BITS * index) for index, limb in enumerate(limbs))
        if tag % _TAG_MODULUS != self._compute_tag(words):
            raise Refusal(Reason.ALTERED_TOTAL)
        return decode_arrays(words, self._layout)[0]

    def _compute_tag(self, words: np.ndarray) -> int:
        nonzero = np.flatnonzero(words)
        return int(self._tag_coefficients[nonzero] @ words[nonzero].view(np.int64).astype(object)) % _TAG_MODULUS


def add_masked(replies: Sequence[np.ndarray]) -> np.ndarray | None:
    """Returns the sum of the words in the masked `replies`, or None if the masks do not cancel."""
    words = replies[0].copy()
    for reply in replies[1:]:
        words += reply
    return words[:-1] if words[:-1].sum() == words[-1] else None


def count_words(layout: Sequence[Any]) -> int:
    """Returns how many words `encode_arrays` makes of arrays with the dtypes and shapes in `layout`."""
    return sum(len(_UNITS[dtype]) * math.prod(shape) for dtype, shape in layout)


def encode_arrays(arrays: Sequence[np.ndarray], site_count: int) -> np.ndarray:
    """Returns `arrays` as fixed-point words. Raises `Refusal` if a sum over `site_count` sites could overflow."""
    parts = []
    for array in arrays:
        remainder = array.astype(np.float64).ravel()
        for unit in _UNITS[array.dtype.name]:
            multiples = np.rint(remainder / unit)
            if not np.abs(multiples).max(initial=0) < 2**63 / site_count:
                raise Refusal(Reason.NOT_FINITE)
            parts.append(multiples.astype(np.int64))
            remainder -= multiples * unit
    return np.concatenate(parts).view(np.uint64)


def decode_arrays(words: np.ndarray, layout: Sequence[Any]) -> list[np.ndarray]:
    """Returns the arrays with the dtypes and shapes in `layout` that the fixed-point `words` hold."""
    arrays = []
    start = 0
    for dtype, shape in layout:
        values = np.zeros(math.prod(shape))
        for unit in _UNITS[dtype]:
            values += words[start : start + values.size].view(np.int64) * unit
            start += values.size
        arrays.append(values.astype(dtype).reshape(shape))
    return arrays


def derive_key(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(hashes.SHA256(), 32, None, purpose).derive(secret)


def _derive_words(secret: bytes, purpose: bytes, word_count: int) -> np.ndarray:
    cipher = Cipher(algorithms.AES(derive_key(secret, purpose)), modes.CTR(bytes(16)))
    return np.frombuffer(cipher.encryptor().update(bytes(8 * word_count)), np.uint64)
