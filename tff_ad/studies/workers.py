"""Trains a study's runs on a pool, so that each worker compiles few graphs."""

import concurrent.futures
import functools
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from tff_ad import progress
from tff_ad.cohorts.cohort import Cohort
from tff_ad.errors import TrainingError, UserError
from tff_ad.runs.outcome import Outcome, finetuned
from tff_ad.runs.process_cache import RunCache, graph_key
from tff_ad.runs.recorded import load_recorded_cohort
from tff_ad.runs.training import training
from tff_ad.settings import RunSettings
from tff_ad.storage.run_folder import RunFolder, read_versioned
from tff_ad.studies.pools import process_pool, ray_pool
from tff_ad.task import load_task

OUTCOME = "outcome.npz"
_GRAPHS_A_WORKER_TO_GROUP_BY = 8


class _Run(NamedTuple):
    directory: Path
    settings: RunSettings
    fingerprint: str


def train_all(
    runs: Mapping[Path, RunSettings], fingerprints: Mapping[Path, str], shared: RunSettings, record: Path
) -> Iterator[tuple[Path, str]]:
    """Yields each run's directory as it ends, with the cause if it failed.

    Args:
      runs: The settings by run directory.
      fingerprints: Likewise. A run fails if its input no longer has this fingerprint.
      shared: The settings that choose the pool.
      record: A file in the study's directory.
    """
    if not runs:
        return
    with (ray_pool if shared.engine == "ray" else process_pool)(shared, len(runs)) as pool:
        adapted = (_Run(path, pool.adapted(settings), fingerprints[path]) for path, settings in runs.items())
        ordered = sorted(adapted, key=_graph)
        batches = [list(group) for _, group in itertools.groupby(ordered, _graph)]
        # With many graphs, each is compiled by one worker only. With few, single runs balance the load.
        if len(batches) < _GRAPHS_A_WORKER_TO_GROUP_BY * pool.size:
            batches = [[run] for run in ordered]
        running: set[concurrent.futures.Future] = set()
        while batches or running:
            # No more at once than --workers allows, even if a cluster has room.
            while batches and len(running) < pool.size:
                running.add(pool.submit(_train, batches.pop(0), record))
            done, running = concurrent.futures.wait(running, return_when=concurrent.futures.FIRST_COMPLETED)
            for batch in done:
                yield from batch.result()


def study_cohort(run_cache: RunCache, settings: RunSettings, record: Path) -> Cohort:
    """The data, with the subjects and classes that the study of this `record` was started with."""
    task = load_task(settings)
    load_cohort = functools.partial(run_cache.cohort, task, settings)
    if not record.is_file():
        return load_cohort()
    stored, split = read_versioned(record).get("fingerprint"), next(record.parent.glob("runs/*/split.csv"), Path())
    return load_recorded_cohort(load_cohort, task, settings, split, lambda other: other.fingerprint() == stored)


def stored_outcome(run: Path, settings: RunSettings) -> Outcome | None:
    """None if the run is still to do. Format 1 stored the shared model's answers also where copies were asked for."""
    # Without its record, nothing shows which input an outcome is of.
    outcome = Outcome.load(run / OUTCOME) if RunFolder(run).record.is_file() else None
    return None if outcome and settings.finetune_epochs and "model" not in outcome.examples else outcome


def _graph(run: _Run) -> str:
    return graph_key(run.settings)


_run_cache = functools.cache(RunCache)


def _train(batch: list[_Run], record: Path) -> list[tuple[Path, str]]:
    if not record.is_file():
        raise UserError(f"A node of the cluster cannot see {record}. Put --out and --data on a shared file system.")
    progress.silence()
    ended = []
    for folder, settings, fingerprint in batch:
        try:
            cohort = study_cohort(_run_cache(), settings, record)
            with training(_run_cache(), settings, folder, cohort, fingerprint) as trained_run:
                outcome = Outcome.of(trained_run)
                if settings.finetune_epochs:
                    outcome = finetuned(_run_cache(), trained_run, outcome)
                outcome.save(folder / OUTCOME)
            ended.append((folder, ""))
        except OSError:
            raise
        except Exception as error:  # A user's own model may raise anything.
            cause = str(error) if isinstance(error, UserError | TrainingError) else f"{type(error).__name__}: {error}"
            ended.append((folder, cause))
    return ended
