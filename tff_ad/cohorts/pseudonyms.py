"""Keyed hashes of the patient IDs that files state, such as DICOM's PatientID.

Patient IDs are short, so an unkeyed hash is reversed by enumeration. The key belongs to the user and is never written
to a run directory. A pseudonym depends on it, so it may group files, but must not name or order subjects.
"""

import contextlib
import functools
import hashlib
import hmac
import logging
import os
import re
import secrets
import tempfile
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
import platformdirs

from tff_ad.errors import UserError

_KEY_BYTES = 32
_KEY_HINT = "Set TFF_AD_KEY_FILE to a path of your own that can be written."
_PSEUDONYM = re.compile(r"(?P<patient>patient-(?P<key>[0-9a-f]{8})-[0-9a-f]{16})(@(?P<issuer>[0-9a-f]{8}))?")
# What formats 1 and 2 stored.
_UNKEYED_HASH = re.compile(r"patient-[0-9a-f]{16}")


def create_pseudonym(patient_id: str, issuer: str = "") -> str:
    """Returns `patient-KEY-ID` or `patient-KEY-ID@ISSUER`, where each part is a keyed hash.

    Args:
      patient_id: The ID as the file states it.
      issuer: The authority that assigned `patient_id`, or "" if the file states none.
    """
    pseudonym = _apply_key(f"patient-{hashlib.sha256(patient_id.encode()).hexdigest()[:16]}")
    return f"{pseudonym}@{_compute_hmac(f'issuer {issuer}')[:8]}" if issuer else pseudonym


def merge_unknown_issuers(pseudonyms: pd.Series) -> pd.Series:
    """Drops the issuer from those `pseudonyms` whose ID also occurs without one, since they may be one patient."""
    without_issuer = pseudonyms.map(_remove_issuer)
    return without_issuer.where(without_issuer.isin(pseudonyms), pseudonyms)


def match_pseudonyms(names: pd.Series, stored_names: Iterable[str]) -> pd.Series:
    """Marks the `names` that are pseudonyms of a patient among `stored_names`. An unknown issuer matches any."""
    if not any(map(_PSEUDONYM.fullmatch, names)):
        return pd.Series(False, names.index)
    migrated_names = (_apply_key(name) if _UNKEYED_HASH.fullmatch(name) else name for name in stored_names)
    stored = list(filter(None, map(_PSEUDONYM.fullmatch, migrated_names)))
    if any(match["key"] != _get_key_id() for match in stored):
        logging.getLogger(__name__).warning(
            "The run's patient IDs were hashed with another key than %s, so its subjects are recognised by content "
            "and by name only. To compare the IDs too, set TFF_AD_KEY_FILE to the key of the user who trained it.",
            _get_key_path(),
        )
    exact = {match[0] for match in stored}
    patients = {match["patient"] for match in stored}
    return names.isin(exact | patients) | names.map(_remove_issuer).isin(exact)


def _remove_issuer(name: str) -> str:
    match = _PSEUDONYM.fullmatch(name)
    return match["patient"] if match else name


def _apply_key(unkeyed_hash: str) -> str:
    return f"patient-{_get_key_id()}-{_compute_hmac(unkeyed_hash)[:16]}"


def _get_key_id() -> str:
    return _compute_hmac("key id")[:8]


def _compute_hmac(text: str) -> str:
    return hmac.new(_load_key(_get_key_path()), text.encode(), "sha256").hexdigest()


def _get_key_path() -> Path:
    # Not in the cache directory, which may be deleted at any time.
    return Path(os.environ.get("TFF_AD_KEY_FILE") or platformdirs.user_data_path("tff-ad") / "pseudonyms.key")


@functools.cache
def _load_key(path: Path) -> bytes:
    try:
        if not path.exists():
            _create_key(path)
        key = path.read_bytes()
    except OSError as error:
        raise UserError(f"The key for patient IDs, {path}, cannot be used ({error.strerror}). {_KEY_HINT}") from None
    if len(key) < _KEY_BYTES:
        raise UserError(f"The key for patient IDs, {path}, has {len(key)} bytes, and needs {_KEY_BYTES}. {_KEY_HINT}")
    return key


def _create_key(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as stream:
        stream.write(secrets.token_bytes(_KEY_BYTES))
        stream.flush()
        os.fsync(stream.fileno())
        # Unlike a rename, a link never replaces the key that a concurrent process has just created.
        with contextlib.suppress(FileExistsError):
            os.link(stream.name, path)
