"""What a task (MRI, speech, or a user's own) gives the library, and how tasks are found."""

from __future__ import annotations

import abc
import collections
import contextlib
import dataclasses
import functools
import importlib.metadata
import pkgutil
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tff_ad.algorithms.registry import declaring, find_algorithm, with_hyperparameters_resolved
from tff_ad.conflicts import OUTSIDE_THE_BUDGET, refuse_conflicts
from tff_ad.errors import UserError
from tff_ad.settings import (
    Checked,
    DataSettings,
    RunSettings,
    as_flags,
    chosen_columns,
    data_path,
    filled,
    names_of,
    names_path,
    with_client_defaults,
    with_split_defaults,
)
from tff_ad.storage.code_digest import get_class_digest
from tff_ad.user_code import CODE_SETTINGS, relative_to

if TYPE_CHECKING:
    import numpy as np
    import tensorflow as tf

    from tff_ad.cohorts.listing import Listing

# `summed(term, finalize=None)`: the sum of `term` over batches of features, or `finalize` of that sum.
Summed = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class TaskSpec:
    """The target of a `tff_ad.tasks` entry point. `--help` loads it, so it must be quick to import.

    Attributes:
      implementation: The `Task` subclass. As "module:Class", it is imported only when it is needed.
      models: Each model's name, with the settings and options whose defaults it changes.
      options: A dataclass of the task's own settings, which become flags.
      downloads: For each model with pretrained weights, the option that names them. A site chooses that itself.
    """

    implementation: str | type[Task]
    models: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=lambda: {"default": {}})
    options: type[Checked] = Checked
    downloads: Mapping[str, str] = dataclasses.field(default_factory=dict)


class Prepared(NamedTuple):
    """One file, ready to train on.

    Attributes:
      features: The model's inputs by name, with a row for each example in the file.
      traits: Arrays that describe the whole file. `signature` is for telling whose it is; each other one is
        checked as a confound, under its name. NaN says that this kind of file has none. The length of a signature's
        first axis may differ between files; `link` and `recognise` then get an array of arrays.
    """

    features: dict[str, np.ndarray]
    traits: dict[str, np.ndarray]


class Inference(NamedTuple):
    """Whose each file is, as far as its content shows.

    Attributes:
      groups: A number for each file that is the same for one person's files, or None if the evidence is not good.
      failure: Why not, as the end of the sentence "The data does not say whose each file is, and ...".
      notes: What the user should know about the groups.
    """

    groups: np.ndarray | None = None
    failure: str = "that cannot be inferred from this kind of file"
    notes: tuple[str, ...] = ()


class Pretrained(NamedTuple):
    """Weights that the features come from: the `option` that chose them, a `name` without a path, and their hash."""

    option: str
    name: str
    sha256: str


class Task(abc.ABC):
    """Reads one kind of file and models it. Methods are called from several threads at once.

    A subclass needs `suffixes`, `load` and `build_model`. The rest has defaults. The library makes it with its `name`,
    the name of the chosen `model`, and its `options`.

    Attributes:
      suffixes: The endings of its files, in lower case.
      numbered_classes: The names of the labels 0, 1, ... in a Parquet file that gives none.
      numbered_classes_digests: If not empty, the SHA-256 of each Parquet file that `numbered_classes` applies to.
      screening_features: What `serving_function` needs to see of the training examples to refuse unlike input.
      served_together: How many loaded files `serve_together` is given at most.
      possible_symptoms: The traits that the disease itself may change, which are worded apart from other confounds.
      columns: The user's `--columns`, for `read_corpus` to pass to `read_table`.
      is_private: True if it was made for a run with `--dp_epsilon`.
      serves_only: True if it was made for an exported model. Of `prepare`, only the traits are then used.
    """

    suffixes: frozenset[str]
    synthetic_cohorts: Sequence[str] = ("demo",)
    numbered_classes: Sequence[str] = ()
    numbered_classes_digests: Collection[str] = ()
    screening_features: Sequence[str] = ()
    possible_symptoms: Sequence[str] = ()
    served_together = 1
    augments = False
    is_private = False
    serves_only = False
    columns: Mapping[str, str] = types.MappingProxyType({})

    def __init__(self, name: str, model: str, options: Any) -> None:
        self.name, self.model, self.options = name, model, options

    @abc.abstractmethod
    def load(self, path: Path, detail: str = "") -> Any:
        """The file at `path`, given its `detail`. Raises `UserError` with the cause alone."""

    @abc.abstractmethod
    def build_model(self, classes: int) -> tf.keras.Model:
        """A new model for so many `classes`. It takes a dict of features, or the only one."""

    def prepare(self, raw: Any) -> Prepared:
        """Turns the `raw` result of `load` into examples. Raises `UserError` with the cause alone.

        By default that is an array of numbers: one example, whose only input is called `features`.
        """
        import numpy as np

        if not np.isfinite(example := np.asarray(raw, np.float32)).all():
            raise UserError("a value is missing or infinite")
        return Prepared({"features": example[None]}, {})

    def synthesize(self, cohort: str, folder: Path) -> None:
        """Writes a `cohort` of `synthetic_cohorts` into `folder`, with a manifest.csv, the same each time."""
        raise UserError(f"--task={self.name} has no synthetic cohort. Give --data.")

    def serving_function(
        self, classify: Callable[[Any], tf.Tensor], summed: Summed | None
    ) -> tuple[Callable[..., Any], tf.TensorSpec | None]:
        """A TensorFlow function from raw input to a dict of outputs, and the spec of that input.

        Args:
          classify: Maps a dict of features to probabilities.
          summed: Adds up a function of the `screening_features` over the training examples, client by client. None
            for a private model, whose budget would not cover that, and for a stored model without such sums. A second
            argument maps the sum to the value that is needed, which alone is then stored or leaves the sites. Give
            one for a histogram or a rare count.

        By default there is no spec, and the exported model takes prepared features by name.
        """
        return lambda features: {"probabilities": classify(features)}, None

    def serve(self, signature: Any, raw: Any) -> np.ndarray:
        """Calls the exported `signature` on one `raw` file, and returns a row of probabilities for each example."""
        features, specs = self.prepare(raw).features, signature.structured_input_signature[1]
        for name in (name for name, spec in specs.items() if not spec.shape.is_compatible_with(features[name].shape)):
            raise UserError(f"its examples have the shape {features[name].shape[1:]}, not {specs[name].shape[1:]}")
        return signature(**{name: features[name] for name in specs})["probabilities"].numpy()

    def serve_together(self, signature: Any, raws: Sequence[Any]) -> list[np.ndarray | None]:
        """What `serve` would return for each of the `raws`, from one call of the `signature`.

        None leaves a file to `serve`, which by default gets them all.
        """
        return [None] * len(raws)

    def attention_maps(
        self, classify: Callable[[Any], tf.Tensor], features: Mapping[str, Any], subjects: Sequence[np.ndarray]
    ) -> dict[str, dict[str, Any]]:
        """For the report: by the name of each view, an `anatomy` and an `effect` to draw over it, from 0 to 1.

        `classify` is the trained model, and `subjects` has each test subject's rows of the `features`.
        """
        return {}

    def write_quality_control(self, folder: Path, files: Mapping[str, Path], workers: int | None) -> None:
        """Writes what a person should look at into `folder`, for `inspect --out`.

        `files` has the paths by name, and `workers` is the number of threads.
        """
        return

    def made_up_request(self) -> dict[str, Any]:
        """Inputs of the exported function that come from no patient, to warm a server up with."""
        return {}

    def preparation_options(self) -> object:
        """The settings that prepared and augmented files depend on. The cache keeps an entry for each value."""
        return self.model, self.options

    def pretrained(self) -> Pretrained | None:
        """The pretrained weights that `prepare` uses, if any. A run records them, and resumes with no others."""
        return None

    def is_part(self, path: Path) -> bool:
        """True for a `path` that is one part of a folder which `load` takes whole, such as a DICOM series."""
        return False

    def detail(self, path: Path) -> str:
        """What other files say about this `path`. It is passed to `load`, and cached results depend on it."""
        return ""

    def describe_details(self, details: Sequence[str]) -> list[str]:
        """What the user should know about the `details` of all the files."""
        return []

    def idle_options(self, own_model: bool, corpus: str, traits: Collection[str]) -> dict[str, str]:
        """The options that have no effect here, each with what it needs. Changing one of them is refused.

        `own_model` is True if the user's own model is trained. `corpus` is `Listing.corpus`, or "synthetic".
        `traits` names those that the files have.
        """
        return {}

    def needs_ordered_classes(self) -> str:
        """The flag that makes the model rely on the order of the classes, or ""."""
        return ""

    def augment(self, raw: Any) -> dict[str, np.ndarray]:
        """If `augments`: extra training examples of a `raw` file, shaped [example, copy, ...], the same each time."""
        raise NotImplementedError

    def read_corpus(self, root: Path) -> Listing | None:
        """The files of a corpus at `root` whose layout the task knows, or None."""
        return None

    def stated_identity(self, path: Path) -> str:
        """A keyed hash of the ID that the file at `path` gives its person, such as DICOM's PatientID, or ""."""
        return ""

    def link(self, signatures: np.ndarray) -> np.ndarray | None:
        """A number for each of the `signatures`, the same for those surely of one person. None if it cannot tell."""
        return None

    def infer_subjects(self, signatures: np.ndarray, targets: np.ndarray) -> Inference:
        """Each person's files, from their `signatures` and class `targets`. By default `link`'s, if none is alone."""
        groups = self.link(signatures)
        if groups is None:
            return Inference()
        if alone := list(collections.Counter(groups.tolist()).values()).count(1):
            return Inference(failure=f"inferring it failed: {alone} files match no other")
        return Inference(groups)

    def recognise(self, known: np.ndarray, signatures: np.ndarray) -> np.ndarray:
        """For each of `signatures`, whether it shows a person whom one of those `known` shows."""
        raise NotImplementedError

    @functools.cached_property
    def source_digest(self) -> str:
        """Changes with the task's code, so that nothing cached by other code is ever served."""
        return get_class_digest(type(self))


@functools.cache
def task_specs() -> dict[str, TaskSpec]:
    return {point.name: point.load() for point in importlib.metadata.entry_points(group="tff_ad.tasks")}


def register_task(name: str, spec: TaskSpec) -> None:
    """Makes the task of this `spec` known by `name` to this program. A package uses an entry point instead."""
    task_specs()[name] = spec


def task_spec(task: str, model: str) -> TaskSpec:
    if task not in task_specs():
        raise UserError(f"--task={task}: choose one of {', '.join(sorted(task_specs()))}.")
    spec = task_specs()[task]
    if model not in spec.models:
        raise UserError(f"--model={model}: choose one of {', '.join(spec.models)}.")
    for name in sorted(names_of(spec.options) & names_of(RunSettings)):
        raise UserError(f"--task={task} declares the option {name}, which is a general setting. It must be renamed.")
    return spec


def task_options(settings: DataSettings) -> Checked:
    spec = task_spec(settings.task, settings.model)
    for name in settings.task_options.keys() - names_of(spec.options):
        raise UserError(f"--{name} does not apply to --task={settings.task}.")
    own = {name: value for name, value in spec.models[settings.model].items() if name in names_of(spec.options)}
    return spec.options(**{**own, **settings.task_options})


def load_task(settings: DataSettings) -> Task:
    options, named = task_options(settings), task_spec(settings.task, settings.model).implementation
    task = (pkgutil.resolve_name(named) if isinstance(named, str) else named)(settings.task, settings.model, options)
    task.columns = chosen_columns(settings.columns)
    task.is_private = isinstance(settings, RunSettings) and bool(settings.dp_epsilon)
    return task


def with_defaults(settings: RunSettings) -> Any:
    """A copy with every default that depends on another setting filled in."""
    general = with_hyperparameters_resolved(with_split_defaults(with_client_defaults(settings)))
    return filled(general, rounds=find_algorithm(settings.algorithm).rounds)


def resolved(settings: RunSettings) -> RunSettings:
    """The settings as a run records them: checked, with every default filled in and every path absolute."""
    refuse_conflicts(settings)
    data = str(data_path(settings.data)) if names_path(settings.data) else settings.data
    return dataclasses.replace(
        with_defaults(settings),
        data=data if settings.data and settings.engine != "sites" else "",
        task_options=dataclasses.asdict(task_options(settings)),
        **{name: relative_to(Path(), getattr(settings, name)) for name in CODE_SETTINGS},
    )


def run_settings(task: str, model: str = RunSettings.model, **given: Any) -> RunSettings:
    """The settings of a run: those given, then the model's defaults, then the general ones.

    Args:
      task: Such as mri or speech.
      model: One of the task's models.
      **given: Any flag of `tff-ad train` but --out, the task's options and the algorithm's hyperparameters among them.
    """
    spec = task_spec(task, model)
    defaults = {name: value for name, value in spec.models[model].items() if name not in names_of(spec.options)}
    if given.get("dp_epsilon"):
        defaults |= dict.fromkeys(OUTSIDE_THE_BUDGET, False)
    values = defaults | as_flags(given)
    algorithm = values.get("algorithm", RunSettings.algorithm)
    own = names_of(find_algorithm(str(algorithm)).hyperparameters)
    for name in sorted(own & names_of(spec.options)):
        raise UserError(f"--task={task} and --algorithm={algorithm} both declare {name}. One must rename it.")
    # What no algorithm declares goes to the task, which refuses it by name.
    foreign = {name for name in values.keys() - names_of(RunSettings) - own if not declaring(name)}
    options = {name: values.pop(name) for name in list(values) if name in foreign | names_of(spec.options)}
    settings = RunSettings(task=task, model=model, task_options=options, **values)
    resolved(settings)
    return settings


def shortest_flags(settings: RunSettings) -> dict[str, Any]:
    """The flags of resolved `settings`, without each one that would have its value anyway."""
    flags = {name: value for name, value in as_flags(dataclasses.asdict(settings)).items() if value is not None}
    for name in [name for name in reversed(flags) if name != "task"]:
        others = {other: value for other, value in flags.items() if other != name}
        with contextlib.suppress(UserError):
            if resolved(run_settings(**others)) == settings:
                flags = others
    return flags
