"""Detects that an input changed between hashing and reading, which would cache a result under the wrong key."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from tff_ad.errors import UserError

_CHANGED = "it changed while the command was reading it; repeat the command"


class _FileState(NamedTuple):
    relative_path: str
    inode: int
    size: int
    modified_ns: int
    status_changed_ns: int


@contextlib.contextmanager
def require_unchanged(path: Path, expected_identity: object, get_identity: Callable[[], object]) -> Iterator[None]:
    """Raises `UserError`, with the cause alone, unless the block read the content that `expected_identity` describes.

    Args:
      path: The file or directory that the block reads.
      expected_identity: The hashes under which the block's result will be cached.
      get_identity: Computes them again. It raises `UserError` if the input is gone.
    """
    initial_states = _list_states(path)

    def verify_input() -> None:
        # The states reveal content that was replaced and then restored, which the hashes do not.
        if get_identity() != expected_identity or _list_states(path) != initial_states:
            raise UserError(_CHANGED)

    try:
        yield
    except Exception:
        # A decoder may raise anything for a file that is removed or rewritten while it reads.
        verify_input()
        raise
    verify_input()


def get_reading_key(path: Path) -> object:
    """Returns what a reader sees of `path` besides the hash of its content, for a cache key.

    A file's suffix selects its decoder. A directory's hash omits its files' names and its subdirectories.
    """
    if not path.is_dir():
        name = path.with_suffix("") if path.suffix.lower() == ".gz" else path
        return path.name[len(name.stem) :].lower()
    return [(state.relative_path, state.inode, state.size, state.modified_ns) for state in _list_states(path)]


def _list_states(path: Path) -> list[_FileState]:
    """Lists `path`, or the files under it that are not hidden. One that cannot be accessed is omitted."""
    states = []
    for file in sorted(path.rglob("[!.]*")) if os.path.isdir(path) else [path]:
        with contextlib.suppress(OSError):
            if file.is_file():
                status = file.stat()
                name = str(file.relative_to(path))
                states.append(_FileState(name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return states
