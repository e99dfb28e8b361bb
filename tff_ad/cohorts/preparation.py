"""Prepares a cohort's files on all cores, each content once."""

import collections
import contextlib
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from tff_ad.cohorts.listing import files_of, missing
from tff_ad.errors import UserError
from tff_ad.execution.threads import map_in_threads
from tff_ad.progress import track
from tff_ad.storage.cache import ArrayCache, Arrays
from tff_ad.storage.inputs import get_reading_key, require_unchanged
from tff_ad.task import Prepared, Task


def file_digest(path: Path) -> str:
    try:
        if path.is_dir():
            return hashlib.sha256("".join(sorted(map(file_digest, files_of(path)))).encode()).hexdigest()
        if not path.is_file():
            raise UserError(missing(path))
        if not path.stat().st_size:
            raise UserError("the file is empty")
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise UserError(error.strerror) from None


def prepare_files(task: Task, root: Path, files: pd.DataFrame, workers: int | None) -> Iterator[Prepared | UserError]:
    """`Task.prepare` of each file, or what is wrong with it."""

    def as_arrays(raw: Any) -> Arrays:
        parts = task.prepare(raw)._asdict()
        return {f"{part}/{name}": array for part, arrays in parts.items() for name, array in arrays.items()}

    def as_prepared(arrays: Arrays) -> Prepared:
        prepared = Prepared({}, {})
        for key, array in arrays.items():
            part, _, name = key.partition("/")
            getattr(prepared, part)[name] = array
        return prepared

    results = map_cached(task, "Preparing", as_arrays, root, files, workers)
    return (result if isinstance(result, UserError) else as_prepared(result) for result in results)


def map_cached(
    task: Task,
    step: str,
    compute: Callable[[Any], Arrays],
    root: Path,
    files: pd.DataFrame,
    workers: int | None,
) -> Iterator[Arrays | UserError]:
    """`compute` of each loaded file, or the `UserError` that it raised. Results wait in the cache, not in memory."""
    recipe = repr((step, task.source_digest, task.preparation_options()))
    rows = list(files[["path", "digest", "detail"]].itertuples())
    errors: dict[str, UserError] = {}

    def get_key(row: Any) -> tuple[object, ...]:
        return recipe, row.digest, row.detail, get_reading_key(root / row.path)

    with contextlib.closing(ArrayCache()) as cache:

        def computed(row: Any) -> Arrays | UserError:
            path = root / row.path
            try:
                with require_unchanged(path, (row.digest, row.detail), lambda: (file_digest(path), task.detail(path))):
                    key = get_key(row)
                    arrays = compute(task.load(path, row.detail))
            except UserError as error:
                return errors.setdefault(row.path, error.with_traceback(None))
            cache.put(arrays, *key)
            return arrays

        missing = [row for row in rows if get_key(row) not in cache]
        with contextlib.closing(map_in_threads(computed, missing, workers)) as computing:
            collections.deque(track(computing, step, len(missing)), maxlen=0)
        cache.flush()
        for row in rows:
            # An entry that turns out to be damaged is computed again.
            found = errors.get(row.path) or cache.get(*get_key(row))
            yield from [found] if found else map_in_threads(computed, [row], 1)
