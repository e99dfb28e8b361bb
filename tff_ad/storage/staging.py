"""Hidden directories in which output is written until it is complete.

A staging directory is recognised by its lock file, so one that a killed command left is reused, and anything else
that has its name is left as it is.
"""

import contextlib
import fcntl
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

PARTIAL_SUFFIX = ".partial"
_LOCK_NAME = "tff-ad.lock"
_CONTENT_NAME = "content"
_active_directories: set[Path] = set()


@contextlib.contextmanager
def stage_output(target: Path) -> Iterator[Path]:
    """Yields a path that does not exist, on the file system of `target`. Whatever is left there is removed."""
    directory, lock_descriptor = _acquire_directory(target)
    try:
        _active_directories.add(directory)
        _remove_content(directory)
        (directory / _CONTENT_NAME).mkdir()
        yield directory / _CONTENT_NAME / target.name
    finally:
        try:
            _remove_directory(directory)
        finally:
            _active_directories.discard(directory)
            os.close(lock_descriptor)


def is_staging_directory(path: Path) -> bool:
    """True if `path` was created by `stage_output`, in this process or another."""
    if not (path.name.startswith(".") and path.name.endswith(PARTIAL_SUFFIX)):
        return False
    return not path.is_symlink() and os.path.isfile(path / _LOCK_NAME)


def is_being_staged(target: Path) -> bool:
    """True if a running command is writing `target`."""
    for parent in (target.parent, target):
        directory = parent / f".{target.name}{PARTIAL_SUFFIX}"
        if is_staging_directory(directory):
            lock_descriptor = _lock_directory(directory)
            if lock_descriptor is None:
                return True
            os.close(lock_descriptor)
    return False


def discard_staged_output() -> None:
    """Removes this process's staging directories, before it exits without unwinding."""
    for directory in list(_active_directories):
        with contextlib.suppress(OSError):
            _remove_directory(directory)


def _acquire_directory(target: Path) -> tuple[Path, int]:
    """Returns an unused staging directory for `target`, and the descriptor that holds its lock."""
    # An existing directory may be a mount point, into which nothing can be renamed from its parent.
    parent = target if target.is_dir() else target.parent
    attempts = itertools.count()
    while True:
        attempt = next(attempts)
        directory = parent / f".{target.name}{f'.{attempt}' if attempt else ''}{PARTIAL_SUFFIX}"
        try:
            directory.mkdir(mode=0o700)
        except FileExistsError:
            if not is_staging_directory(directory):
                continue
        except OSError as error:
            error.filename = str(target)
            raise
        lock_descriptor = _lock_directory(directory)
        if lock_descriptor is not None:
            return directory, lock_descriptor


def _lock_directory(directory: Path) -> int | None:
    """Returns the descriptor that holds the lock, or None if another writer has `directory` or has removed it."""
    try:
        descriptor = os.open(directory / _LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o600)
    except FileNotFoundError:
        return None
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(descriptor).st_nlink:
            return descriptor
    os.close(descriptor)
    return None


def _remove_content(directory: Path) -> None:
    if (directory / _CONTENT_NAME).exists():
        shutil.rmtree(directory / _CONTENT_NAME)


def _remove_directory(directory: Path) -> None:
    _remove_content(directory)
    (directory / _LOCK_NAME).unlink(missing_ok=True)
    # It stays if another program has put a file in it.
    with contextlib.suppress(OSError):
        directory.rmdir()
