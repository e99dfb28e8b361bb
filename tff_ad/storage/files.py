"""Writes that a kill or a full disk cannot leave half done: JSON, CSV, and .npz, which needs no pickle."""

import contextlib
import csv
import io
import json
import os
import stat
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from tff_ad.errors import UserError, listed
from tff_ad.storage.archives import BOUNDED_ZIP_METHODS, open_archive
from tff_ad.storage.staging import is_being_staged, is_staging_directory, stage_output

_GROUP_AND_OTHER_PERMISSIONS = 0o077
# What zipfile and NumPy raise for bytes that are no valid .npz. RuntimeError reports a set encryption flag.
_DAMAGED_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError)


def require_vacant(out: Path | str) -> Path:
    """Returns the absolute path of `out`, which must be a new or empty directory that no other command is writing."""
    target = Path(out).resolve()
    if is_being_staged(target):
        raise UserError(f"--out={out} is in use by another command.")
    if target.exists() and (not target.is_dir() or list_content(target)):
        raise UserError(f"--out={out} exists and is not empty. Choose another.")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def list_content(directory: Path) -> list[Path]:
    """Returns the entries of `directory`, without staging directories and a new file system's lost+found."""
    return [entry for entry in directory.iterdir() if entry.name != "lost+found" and not is_staging_directory(entry)]


def find_files(directory: Path, patterns: Iterable[str]) -> list[Path]:
    """Returns the files under `directory` that match the glob `patterns`, in the order of the patterns."""
    return [path for pattern in patterns for path in sorted(directory.glob(pattern)) if path.is_file()]


@contextlib.contextmanager
def replacing(target: Path, private: bool = False, owned_patterns: Collection[str] = ()) -> Iterator[Path]:
    """Yields a path at which to write a file or a directory, which is moved to `target` once it is on disk.

    A file replaces `target`. A directory's files are added to `target`, and only what matches
    `owned_patterns` is deleted there. If any other name is taken, `UserError` is raised and `target` is unchanged.

    Args:
      target: The final path.
      private: True creates a file that only its owner can read.
      owned_patterns: Glob patterns, relative to the directory `target`, of the files that an earlier call wrote.
    """
    try:
        with stage_output(target) as partial:
            if private:
                partial.touch(mode=0o600)
            yield partial
            for written in (*partial.rglob("*"), partial):
                _sync(written)
            if partial.is_dir() and os.path.lexists(target):
                _merge_directory(partial, target, owned_patterns)
            else:
                # This fails, and replaces nothing, if a directory with content has appeared at `target` by now.
                partial.replace(target)
            _sync(target.parent)
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(target)
        raise


def _merge_directory(source: Path, target: Path, owned_patterns: Collection[str]) -> None:
    """Moves the content of `source` into `target`, whose own permissions stay as they are."""
    moves = {path: target / path.relative_to(source) for path in sorted(source.rglob("*"))}
    owned_paths = find_files(target, owned_patterns)
    conflicts = [
        destination
        for path, destination in ({source: target} | moves).items()
        if os.path.lexists(destination)
        and destination not in owned_paths
        and not (path.is_dir() and destination.is_dir())
    ]
    if conflicts:
        raise UserError(
            f"Nothing was written to {target}, because another program has created these paths. Move them, or choose "
            f"another --out.{listed(conflicts)}"
        )
    # All are removed first, so that a kill cannot leave files of two versions side by side.
    for path in owned_paths:
        path.unlink(missing_ok=True)
    # The permissions of `source` protected its content, and those of `target` may not.
    denied_permissions = _GROUP_AND_OTHER_PERMISSIONS & ~source.stat().st_mode
    with contextlib.ExitStack() as rollback:
        for path, destination in moves.items():
            mode = stat.S_IMODE(path.stat().st_mode) & ~denied_permissions
            if path.is_file():
                # Exclusive creation fails if the name has been taken since the check.
                destination.touch(mode=0o600, exist_ok=False)
                rollback.callback(destination.unlink)
                path.chmod(mode)
                path.replace(destination)
            elif not destination.is_dir():
                destination.mkdir(mode=mode)
                rollback.callback(destination.rmdir)
        rollback.pop_all()
    for directory in {destination.parent for destination in moves.values()}:
        _sync(directory)


def write_json(target: Path, content: Any, private: bool = True) -> None:
    with replacing(target, private) as partial:
        partial.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n")


def write_csv(target: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    with (
        replacing(target, private=True) as partial,
        partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as stream,
    ):
        print_csv(stream, columns, rows)


def print_csv(stream: IO[str], columns: Sequence[str], rows: Iterable[Mapping[str, Any]], header: bool = True) -> None:
    writer = csv.writer(stream, lineterminator="\n")
    if header:
        writer.writerow(columns)
    writer.writerows([_inert(row.get(column)) for column in columns] for row in rows)


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula; after an apostrophe it stays text."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_arrays(target: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Only the owner can read the file."""
    # In memory first: on a full disk, NumPy leaves its archive open, which later prints a traceback.
    content = io.BytesIO()
    np.savez(content, **arrays)
    with replacing(target, private=True) as partial:
        partial.write_bytes(content.getbuffer())


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Returns the arrays of the .npz file at `path`, or an empty dict if it is missing or damaged."""
    try:
        # In memory, so that a damaged offset raises ValueError, and OSError is left to real I/O errors.
        with open_archive(io.BytesIO(path.read_bytes())) as archive:
            members = archive.infolist()
            return {member.filename.removesuffix(".npy"): _read_member(archive, member) for member in members}
    except (FileNotFoundError, *_DAMAGED_ARCHIVE_ERRORS):
        return {}


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    if member.compress_type not in BOUNDED_ZIP_METHODS:
        raise zipfile.BadZipFile(f"{member.filename} has the compression method {member.compress_type}.")
    # Reading it whole verifies the checksum. np.load stops where the array's header says, even if that is damaged.
    return np.lib.format.read_array(io.BytesIO(archive.read(member)), allow_pickle=False)
