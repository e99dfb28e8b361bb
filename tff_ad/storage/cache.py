"""Keeps arrays computed from patients' files, private to the user and keyed by content."""

import hashlib
import itertools
import json
import math
import os
import sqlite3
import tempfile
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import filelock
import numpy as np
import platformdirs
import safetensors.numpy

from tff_ad.errors import UserError
from tff_ad.storage.code_digest import get_library_digest
from tff_ad.storage.files import replacing

Arrays = dict[str, np.ndarray]
_FLUSH_BYTES = 32_000_000
# Bounds the work that is lost if the command is killed.
_FLUSH_SECONDS = 10
_SEAL = ".seal"
_WAY_ON = "Set TFF_AD_CACHE to a folder of your own that has room."


def cache_folder() -> Path:
    folder = Path(os.environ.get("TFF_AD_CACHE") or platformdirs.user_cache_dir("tff-ad"))
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Permission bits do not tell of a read-only file system.
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"The cache {folder} cannot be written ({error.strerror}). {_WAY_ON}") from None
    return folder


def cached_folder(name: str, write: Callable[[Path], object]) -> Path:
    """Returns a directory that `write` fills once, and again if a file in it has since been changed, added or lost.

    `name` must identify the content. A directory that holds a file of the user's is left to them, and another is used.
    """
    cache_directory = cache_folder()
    try:
        with filelock.FileLock(cache_directory / "folders.lock"):
            for attempt in itertools.count():
                directory = cache_directory / (f"{name}-{attempt}" if attempt else name)
                written_files = _read_seal(directory)
                current_files = _list_files(directory)
                if written_files is not None and written_files == current_files:
                    break
                if current_files.keys() <= (written_files or {}).keys():
                    _fill_directory(directory, write, current_files)
                    break
    except OSError as error:
        raise OSError(f"The cache {cache_directory} cannot be used: {error}. {_WAY_ON}") from error
    return directory


def _fill_directory(directory: Path, write: Callable[[Path], object], stale_files: Iterable[str]) -> None:
    for name in (*stale_files, _SEAL):
        (directory / name).unlink(missing_ok=True)
    with replacing(directory) as partial:
        partial.mkdir(mode=0o700)
        write(partial)
        (partial / _SEAL).write_text(json.dumps(_list_files(partial)))


def _list_files(directory: Path) -> dict[str, list[int]]:
    """Returns the size and modification time of each file under `directory`, by its relative path."""
    statuses = {str(path.relative_to(directory)): path.stat() for path in directory.rglob("*") if path.is_file()}
    return {name: [status.st_size, status.st_mtime_ns] for name, status in statuses.items() if name != _SEAL}


def _read_seal(directory: Path) -> dict[str, list[int]] | None:
    """Returns `_list_files` as it was when `directory` was filled, or None if that is not recorded."""
    try:
        return dict(json.loads((directory / _SEAL).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None


class RowFile:
    """An array that grows by rows and stays on disk, in a nameless file of the cache. Index it with row numbers."""

    def __init__(self, like: np.ndarray) -> None:
        self.dtype, self.shape = like.dtype, (0, *like.shape[1:])
        self.row_bytes = like.dtype.itemsize * math.prod(like.shape[1:])
        self._file = tempfile.TemporaryFile(dir=cache_folder(), buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, rows: np.ndarray) -> None:
        if rows.shape[1:] != self.shape[1:]:
            raise UserError(f"its examples have the shape {rows.shape[1:]}, and the first file's {self.shape[1:]}")
        unwritten = memoryview(rows.astype(self.dtype, copy=False).tobytes())
        try:
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError as error:
            raise OSError(f"The cache {cache_folder()} cannot be used: {error}. {_WAY_ON}") from error
        self.shape = (len(self) + len(rows), *self.shape[1:])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """Read, not mapped: mapped pages would count as the process's memory until the whole file did."""
        numbers = np.flatnonzero(rows) if rows.dtype == bool else rows
        found = np.empty((len(numbers), *self.shape[1:]), self.dtype)
        content = found.reshape(-1).view(np.uint8).data
        starts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1).tolist()
        for start, end in itertools.pairwise([*starts, len(numbers)]):
            unread, offset = (
                content[start * self.row_bytes : end * self.row_bytes],
                int(numbers[start]) * self.row_bytes,
            )
            while unread:
                if not (count := os.preadv(self._file.fileno(), [unread], offset)):
                    raise IndexError(f"There are only {len(self)} rows.")
                unread, offset = unread[count:], offset + count
        return found

    def __array__(self) -> np.ndarray:
        return self[np.arange(len(self))]


def append_rows(files: dict[str, RowFile], arrays: Arrays) -> None:
    """Each array to the file of its name, which is made if it is new."""
    for name, rows in sorted(arrays.items()):
        if name not in files:
            files[name] = RowFile(rows)
        files[name].append(rows)


class ArrayCache:
    """Safe to share between threads and processes. A damaged entry is computed again."""

    def __init__(self) -> None:
        self._path = cache_folder() / "prepared.sqlite"
        self._lock = threading.Lock()
        self._pending: list[tuple[bytes, int, bytes]] = []
        self._pending_bytes = 0
        self._flush_time = time.monotonic()
        self._connect()

    def __contains__(self, key: tuple[object, ...]) -> bool:
        with self._lock:
            return bool(self._execute(lambda db: db.execute(_EXISTS, (_digest(key),)).fetchall()))

    def get(self, *key: object) -> Arrays | None:
        with self._lock:
            rows = self._execute(lambda db: db.execute(_SELECT, (_digest(key),)).fetchall())
        if rows and zlib.crc32(rows[0][1]) == rows[0][0]:
            return safetensors.numpy.load(rows[0][1])
        return None

    def put(self, arrays: Arrays, *key: object) -> None:
        content = safetensors.numpy.save({name: np.require(a, requirements="C") for name, a in arrays.items()})
        with self._lock:
            self._pending.append((_digest(key), zlib.crc32(content), content))
            self._pending_bytes += len(content)
            if self._pending_bytes > _FLUSH_BYTES or time.monotonic() - self._flush_time > _FLUSH_SECONDS:
                self._flush()

    def flush(self) -> None:
        """`get` finds what has been `put` only after this."""
        with self._lock:
            self._flush()

    def close(self) -> None:
        self.flush()
        self._database.close()

    def _flush(self) -> None:
        if self._pending:
            self._execute(lambda db: db.executemany(_INSERT, self._pending).fetchall())
        self._pending, self._pending_bytes = [], 0
        self._flush_time = time.monotonic()

    def _connect(self) -> None:
        try:
            self._path.touch(mode=0o600)
        except OSError as error:
            raise UserError(f"The cache {self._path} cannot be written ({error.strerror}). {_WAY_ON}") from None
        self._database = sqlite3.connect(self._path, timeout=600, check_same_thread=False)
        self._has_table = False

    def _execute(self, statement: Callable[[sqlite3.Connection], list]) -> list:
        try:
            with self._database:
                if not self._has_table:
                    self._database.execute(_CREATE)
                    self._has_table = True
                return statement(self._database)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise OSError(f"The cache {self._path} cannot be used: {error}. {_WAY_ON}") from error
            self._database.close()
            self._path.unlink(missing_ok=True)
            self._connect()
            return []


_CREATE = "CREATE TABLE IF NOT EXISTS arrays (key BLOB PRIMARY KEY, checksum INTEGER, content BLOB)"
_EXISTS = "SELECT 1 FROM arrays WHERE key = ?"
_SELECT = "SELECT checksum, CAST(content AS BLOB) FROM arrays WHERE key = ?"
_INSERT = "INSERT OR REPLACE INTO arrays VALUES (?, ?, ?)"


def _digest(key: object) -> bytes:
    """Tasks call the library and its dependencies, so an entry is also keyed by those."""
    return hashlib.sha256(repr((get_library_digest(), key)).encode()).digest()
