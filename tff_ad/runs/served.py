"""The SavedModel: writing it, and applying it to raw files."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tff_ad.errors import UserError
from tff_ad.execution.threads import map_in_threads, worker_count
from tff_ad.models.flat import FlatModel, Weights
from tff_ad.models.inference import tempered
from tff_ad.progress import track
from tff_ad.settings import DataSettings, RunSettings
from tff_ad.storage.checkpoints import weights_digest
from tff_ad.storage.files import read_arrays, replacing, write_arrays, write_json
from tff_ad.storage.migrations import with_todays_options, without_exact_count
from tff_ad.storage.run_folder import DESCRIPTION, FORMAT_VERSION, MODEL_FILE_PATTERNS, RunFolder, read_versioned
from tff_ad.task import Summed, Task, load_task

SIGNATURE = "serving_default"
_SCREENING = "screening.npz"


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    """All that an export is made of.

    Attributes:
      synthetic: True if it was trained on synthetic data.
      privacy: The budget of a private run.
      summed: Adds up a function of the training examples, for `Task.serving_function`. None if no sums exist.
    """

    settings: RunSettings
    task: Task
    classes: Sequence[str]
    network: FlatModel
    weights: Weights
    temperature: float
    synthetic: bool
    privacy: dict[str, Any] | None
    summed: Summed | None


class ServedModel:
    """Opens the `folder` of a finished run, or one written by `export`: the highest version, if it has several.

    `columns` is for listing a cohort with its `task`.
    """

    def __init__(self, folder: Path | str, columns: str = "") -> None:
        run = RunFolder(folder)
        folder = run.saved_model if run.record.is_file() else Path(folder)
        versions = [path for path in folder.glob("*/") if path.name.isdecimal()]
        if versions and not (folder / DESCRIPTION).is_file():
            folder = max(versions, key=lambda path: int(path.name))
            if not (folder / DESCRIPTION).is_file():
                raise UserError(f"{folder}, the highest version in {run.path}, is not an exported model.")
        if not (folder / DESCRIPTION).is_file():
            raise UserError(f"{run.path} is neither an exported model nor a finished run.")
        description = with_todays_options(read_versioned(folder / DESCRIPTION))
        self.classes: list[str] = description["classes"]
        self.synthetic: bool = description["synthetic"]
        self.private = bool(description["privacy"])
        self.task = load_task(
            DataSettings(**{n: description[n] for n in ("task", "model", "task_options")}, columns=columns)
        )
        self.task.serves_only = True
        try:
            with open_for_tensorflow(folder) as alias:
                self._loaded = tf.saved_model.load(alias)
        except (OSError, ValueError, RuntimeError, KeyError, tf.errors.OpError) as error:
            raise UserError(f"The model in {folder} is damaged ({type(error).__name__}).") from None

    def predict(self, paths: Sequence[Path | str], workers: int | None = None) -> list[np.ndarray | UserError]:
        """For each of the `paths`, a row of probabilities for each of its examples, or what is wrong with the file.

        `workers` is the number of threads, by default one a core.
        """
        signature, paths = self._loaded.signatures[SIGNATURE], list(paths)

        def answers(batch: Sequence[Path | str]) -> list[np.ndarray | UserError]:
            loaded = [
                _or_error(lambda path: self.task.load(path, self.task.detail(path)), Path(path)) for path in batch
            ]
            usable = {index: raw for index, raw in enumerate(loaded) if not isinstance(raw, UserError)}
            together = self.task.serve_together(signature, list(usable.values())) if usable else []
            for (index, raw), rows in zip(usable.items(), together, strict=True):
                loaded[index] = _or_error(self.task.serve, signature, raw) if rows is None else rows
            return loaded

        # Few files may each be slow to load, as volumes are, so every thread gets several batches.
        size = min(self.task.served_together, len(paths) // (8 * worker_count(workers)) + 1)
        batches = (paths[start : start + size] for start in range(0, len(paths), size))
        done = itertools.chain.from_iterable(map_in_threads(answers, batches, workers))
        return list(track(done, "Predicting", len(paths)))


@contextlib.contextmanager
def open_for_tensorflow(directory: Path) -> Iterator[str]:
    """Yields an alias of `directory` in plain ASCII, because TensorFlow reads a path as a glob pattern in UTF-8."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _or_error(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except UserError as error:
        return error
    except OSError as error:
        return UserError(error.strerror)


def save_model(trained: TrainedModel, target: Path, rounds: int) -> list[np.ndarray]:
    """Saves the task's preprocessing and the model as one function of raw input. Returns its screening sums."""
    task, model = trained.task, trained.network
    sums: list[np.ndarray] = []

    def record_sum(summed: Summed, term: Any, finalize: Any = None) -> np.ndarray:
        sums.append(np.asarray(summed(term, finalize)))
        return sums[-1]

    summed = None if trained.privacy or not trained.summed else functools.partial(record_sum, trained.summed)
    model.assign(trained.weights)
    respond, input_spec = task.serving_function(
        lambda batch: tempered(model.classify(batch), trained.temperature), summed
    )
    prepared = {name: tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in model.features_spec.items()}

    def serve(raw: tf.Tensor) -> dict[str, Any]:
        return {
            **respond(raw),
            "classes": tf.constant(trained.classes),
            "synthetic": tf.constant(trained.synthetic),
        }

    # Variables and one function, without the Keras objects, which would take seconds to save and to load.
    module = tf.Module()
    signature = tf.function(serve, autograph=False).get_concrete_function(input_spec or prepared)
    own = {weight.ref() for weight in model.keras.weights}
    of_the_task = sorted((v for v in signature.variables if v.ref() not in own), key=lambda variable: variable.name)
    module.weights = [*model.keras.weights, *of_the_task]
    pretrained = task.pretrained()
    description = {
        "format_version": FORMAT_VERSION,
        "task": task.name,
        "model": task.model,
        "task_options": dataclasses.asdict(task.options) | ({pretrained.option: pretrained.name} if pretrained else {}),
        "pretrained": pretrained and pretrained._asdict(),
        "classes": trained.classes,
        "synthetic": trained.synthetic,
        "privacy": without_exact_count(trained.privacy),
        "rounds": rounds,
        "weights_sha256": weights_digest(trained.weights),
    }
    with replacing(target, owned_patterns=MODEL_FILE_PATTERNS) as partial:
        try:
            partial.mkdir()
            with open_for_tensorflow(partial) as alias:
                tf.saved_model.save(module, alias, signatures=signature)
        except tf.errors.OpError as error:
            raise OSError(f"{target} could not be written. Is the disk full?") from error
        (partial / DESCRIPTION).parent.mkdir()
        write_json(partial / DESCRIPTION, description, private=False)
    return sums


def write_screening(run: Path, sums: Sequence[np.ndarray]) -> None:
    """With these and the weights, a site can build the same model from its own code."""
    if sums:
        arrays = {str(index): array for index, array in enumerate(sums)}
        write_arrays(run / _SCREENING, arrays | {"format_version": np.array(FORMAT_VERSION)})


def read_screening(run: Path) -> tuple[int, list[np.ndarray]]:
    """Returns the format and the sums that `write_screening` stored in `run`. Before format 3, speech has none."""
    description = read_versioned(RunFolder(run).saved_model / DESCRIPTION)
    if description["task"] == "speech" and description["format_version"] < 3:
        return description["format_version"], []
    if not (sums := read_arrays(run / _SCREENING)):
        raise UserError(f"{run / _SCREENING} is missing or damaged. Repeat the run's train command.")
    return int(sums.pop("format_version", 2)), list(sums.values())


def replayed(sums: Sequence[np.ndarray], format_version: int) -> Summed | None:
    """Returns `sums` that were made elsewhere, in their order. Before `format_version` 3 they were not finalized."""
    remaining = iter(sums)

    def get_next_sum(term: Any, finalize: Any = None) -> Any:
        return finalize(next(remaining)) if finalize and format_version < 3 else next(remaining)

    return get_next_sum if len(sums) else None
