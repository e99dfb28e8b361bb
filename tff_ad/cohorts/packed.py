"""Fetches data that comes packed: a zip archive into the cache, or Parquet files from the hub."""

import collections
import functools
import os
import shutil
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from tff_ad.cohorts.preparation import file_digest
from tff_ad.errors import UserError
from tff_ad.settings import MAX_FILES
from tff_ad.storage.archives import BOUNDED_ZIP_METHODS, open_archive
from tff_ad.storage.cache import cached_folder
from tff_ad.storage.inputs import require_unchanged

MAX_UNPACKED_BYTES = 100_000_000_000
_ZIP_METHOD_NAMES = {9: "Deflate64", 12: "bzip2", 14: "lzma", 93: "Zstandard", 99: "AES encryption"}
_DAMAGED_ARCHIVE = "it is not a whole zip archive without a password."


def unzipped(path: Path) -> Path:
    """Returns the cache directory into which the zip archive at `path` is extracted."""
    try:
        digest = file_digest(path)
        return cached_folder(f"zip-{digest[:32]}", functools.partial(_extract_archive, path, digest))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _extract_archive(path: Path, digest: str, directory: Path) -> None:
    try:
        with (
            require_unchanged(path, digest, lambda: file_digest(path)),
            path.open("rb") as stream,
            open_archive(stream) as archive,
        ):
            members = archive.infolist()
            for member in members:
                member.filename = member.filename.replace("\\", "/")
            _validate_members(members, shutil.disk_usage(directory).free)
            archive.extractall(directory, members)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeDecodeError):
        raise UserError(_DAMAGED_ARCHIVE) from None


def _validate_members(members: Sequence[zipfile.ZipInfo], free_bytes: int) -> None:
    """Raises `UserError` unless `members` can be extracted into `free_bytes`. zipfile enforces their declared sizes."""
    total_bytes = sum(member.file_size for member in members)
    refuse_large("it", len(members), total_bytes)
    if total_bytes > free_bytes:
        raise UserError(
            f"it unpacks to {total_bytes:,} bytes, and the cache has room for {free_bytes:,}. "
            "Set TFF_AD_CACHE to a directory with more."
        )
    for member in members:
        if member.header_offset < 0 or not member.filename:
            raise UserError(_DAMAGED_ARCHIVE)
        if member.filename.startswith("/") or ".." in PurePosixPath(member.filename).parts:
            raise UserError(f"it has a member outside its own folder: {member.filename}.")
        if member.compress_type not in BOUNDED_ZIP_METHODS:
            method = _ZIP_METHOD_NAMES.get(member.compress_type, f"method {member.compress_type}")
            raise UserError(
                f"{member.filename} is compressed with {method}, not deflate. "
                "Extract the archive, and give its directory as --data."
            )
    # As paths, a/b and a/./b are equal.
    files = [PurePosixPath(member.filename) for member in members if not member.is_dir()]
    directories = {PurePosixPath(member.filename) for member in members if member.is_dir()}
    directories.update(parent for file in files for parent in file.parents)
    duplicates = [name for name, count in collections.Counter([*files, *directories]).items() if count > 1]
    if duplicates:
        raise UserError(f"it has two members of one name: {duplicates[0]}.")


def downloaded_parquet(repository: str) -> list[Path]:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(repository, repo_type="dataset", allow_patterns="*.parquet")
    except Exception as error:  # The client raises its own kinds and its HTTP library's.
        raise UserError(f"--data=hf:{repository} could not be downloaded ({type(error).__name__}).") from None
    if not (paths := sorted(Path(folder).rglob("*.parquet"))):
        raise UserError(f"--data=hf:{repository} has no Parquet files.")
    return paths


def refuse_large(path: Path | str, files: int, size: int) -> None:
    if files > MAX_FILES or size > MAX_UNPACKED_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_FILES:,} files or {MAX_UNPACKED_BYTES:,} bytes unpacked.")
