"""The general settings' names, defaults, help and allowed values. The launchers make their flags from these.

`--help` imports this module, so it stays clear of NumPy and TensorFlow.
"""

import dataclasses
import functools
import numbers
import operator
import re
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tff_ad.errors import UserError

MAX_FILES = 1_000_000
MANIFEST_COLUMNS = ("path", "label", "subject", "site", "split", "sex", "age", "visit")
ATTACK_SCALES = {"flip_labels": 1.0, "flip_sign": 1.0, "scale": 10.0, "noise": 10.0, "alie": 1.5}
_COMPARISONS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}
_ACCEPTED = {float: numbers.Real, int: numbers.Integral}
_MAX_INT32 = 2**31 - 1
_MAX_SEED = _MAX_INT32
_MAX_INT64 = 2**63 - 1
_MAX_FLOAT32 = 3.4e38
_MAX_CLIENTS = 100_000
_MAX_EPOCHS = 10_000
_MAX_FOLDS = 1000


def setting(
    default: Any,
    help: str,
    *,
    choices: Sequence[str] = (),
    minimum: float | None = None,
    above: float | None = None,
    maximum: float | None = None,
    below: float | None = None,
    is_input: bool = False,
) -> Any:
    """A dataclass field that becomes a flag and is checked by `Checked`.

    Args:
      default: The value where none is given.
      help: What `--help` says.
      choices: The only values allowed, if any are listed.
      minimum: The least value allowed.
      above: A bound that the value must exceed.
      maximum: The greatest value allowed. Default: the greatest that TensorFlow's type for it holds.
      below: A bound that the value must stay under.
      is_input: True if a process reads the value from its state, so that another value needs no new compilation.
    """
    bounds = {"at least": minimum, "above": above, "at most": maximum, "below": below}
    stated = {words: bound for words, bound in bounds.items() if bound is not None}
    metadata = {"help": help, "choices": choices, "bounds": stated, "is_input": is_input}
    return dataclasses.field(default=default, metadata=metadata)


@functools.cache
def kinds_of(settings: type) -> dict[str, tuple[type, ...]]:
    """The types that each setting may have, its own first."""
    return {name: typing.get_args(hint) or (hint,) for name, hint in typing.get_type_hints(settings).items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checked:
    """Refuses, on construction, a value that its `setting` does not allow."""

    def __post_init__(self) -> None:
        kind: type = type(self)
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is None or not field.metadata:
                continue
            kinds = kinds_of(kind)[field.name]
            fits = isinstance(value, tuple(_ACCEPTED.get(kind, kind) for kind in kinds))
            if not fits or (isinstance(value, bool) and bool not in kinds):
                raise UserError(f"--{field.name}={value!r}: must be of type {kinds[0].__name__}.")
            choices = field.metadata["choices"]
            if choices and value not in choices:
                raise UserError(f"--{field.name}={value}: choose one of {', '.join(choices)}.")
            for words, bound in _get_bounds(field, kinds[0]):
                if not _COMPARISONS[words](value, bound):
                    raise UserError(f"--{field.name}={value}: must be a number {words} {bound}.")
            # 1 and 1.0, or NumPy's numbers, are then the same setting and can be written as JSON.
            object.__setattr__(self, field.name, kinds[0](value))


def _get_bounds(field: dataclasses.Field, value_type: type) -> list[tuple[str, float]]:
    """Returns the bounds that `field` declares, followed by the range of the tensor that holds its `value_type`."""
    bounds = list(field.metadata["bounds"].items())
    limit = {float: _MAX_FLOAT32, int: _MAX_INT32 if field.metadata["is_input"] else _MAX_INT64}.get(value_type)
    return [*bounds, ("at least", -limit), ("at most", limit)] if limit else bounds


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerSettings(Checked):
    """How much is done at once."""

    workers: int | None = setting(
        None,
        "Threads or Ray workers; results do not depend on it. Default: one a GPU, or else one a core.",
        minimum=1,
        maximum=1024,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineSettings(WorkerSettings):
    """Where clients are trained."""

    engine: str = setting(
        "local",
        "Threads of this process, TFF's stock executor, Ray actors, or hospitals that keep their files.",
        choices=("local", "tff", "ray", "sites"),
    )
    ray_address: str = setting("", "HOST:PORT of a trusted Ray cluster's head. Default: a private local instance.")
    device: str = setting(
        "auto", "What trains the clients: auto takes any visible GPUs.", choices=("auto", "cpu", "gpu")
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSettings(WorkerSettings):
    """Which files to read, and what to call their classes."""

    task: str = setting("", "The kind of data, such as mri or speech.")
    data: str = setting(
        "synthetic", "Class folders, a known corpus, a manifest, a zip or Parquet; hf:DATASET; or synthetic[:NAME]."
    )
    model: str = setting("default", "The task's model: default, paper, small (mri) or whisper (speech).")
    labels: str = setting(
        "", "Merge or drop labels: OLD:NEW,OLD:drop,... With binary, all recognised diseases are then one class."
    )
    healthy: str = setting("", "The class without disease, where its name is not a usual one.")
    class_order: str = setting("", "The classes from healthy to most severe, where their names do not tell: A,B,C.")
    columns: str = setting("", "What a table calls its columns, as in label:DX,subject:RID.")
    subject_pattern: str = setting("", "A regular expression whose group finds the subject in each file's path.")
    subject_id_pattern: str = setting("", "A regular expression whose group finds the person in each given subject ID.")
    one_file_per_subject: bool = setting(False, "State that no two files are of one person.")
    visits: str = setting(
        "all",
        "Every visit under its own label, each person's first, or stable against progressive MCI from their first.",
        choices=("all", "baseline", "conversion"),
    )
    within_months: int = setting(
        36, "How soon MCI must become dementia to count as progressive.", minimum=1, maximum=1200
    )
    age_bands: str = setting("65,75", "The ages at which a new band starts, for groups and for --partition=age.")
    skip_unusable: bool = setting(False, "Leave out files that cannot be read, and record which.")
    task_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        chosen_columns(self.columns)
        first_ages(self.age_bands)
        for name in ("subject_pattern", "subject_id_pattern"):
            try:
                re.compile(getattr(self, name))
            except (re.error, OverflowError) as error:
                raise UserError(f"--{name}={getattr(self, name)} is no regular expression: {error}.") from None
        if self.subject_pattern and self.one_file_per_subject:
            raise UserError("--subject_pattern and --one_file_per_subject each say whose a file is. Give one.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitSettings(Checked):
    """Who is held out, and which client gets whom."""

    split: str = setting(
        "subject",
        "Hold out whole subjects, or single files (which shares people and flatters the score).",
        choices=("subject", "example"),
    )
    resplit: bool = setting(False, "Ignore a split that comes with the data and draw a new one.")
    test_fraction: float = setting(0.2, "Share of each class held out for testing.", above=0, below=1)
    validation_fraction: float | None = setting(
        None, "Share held out for validation. Default: 0.1, or 0 with --split=example.", minimum=0, below=1
    )
    folds: int | None = setting(
        None,
        "Cross-validate: test on one of this many folds, whatever split the data has.",
        minimum=2,
        maximum=_MAX_FOLDS,
    )
    fold: int = setting(1, "Which of --folds to test on.", minimum=1, maximum=_MAX_FOLDS)
    test_site: str = setting("", "Test on this site's subjects, whatever split the data has.")
    split_seed: int | None = setting(
        None, "Seeds the split and the partition. Default: --seed.", minimum=0, maximum=_MAX_SEED
    )
    clients: int | None = setting(
        None,
        "Number of clients. Default: 5, or one for each value of the columns of --partition.",
        minimum=1,
        maximum=_MAX_CLIENTS,
    )
    partition: str | None = setting(
        None,
        "How data is dealt to clients: iid, subject, dirichlet, or by columns, as in site or age,sex. "
        "Default: subject, or iid with --split=example.",
    )
    dirichlet_alpha: float = setting(0.5, "Lower gives clients more unequal class mixes.", minimum=0.01)


class _GathersHyperparameters(type):
    """Lets an algorithm's own settings be given like any other, as in `AlgorithmSettings(q=2)`."""

    def __call__(cls, **given: Any) -> Any:
        own = {name: given.pop(name) for name in given.keys() - names_of(cls)}
        return super().__call__(**given | {"hyperparameters": {**given.get("hyperparameters", {}), **own}})


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlgorithmSettings(Checked, metaclass=_GathersHyperparameters):
    """How clients train and how the server combines their work.

    Any other keyword, such as `q`, is one of the algorithm's `hyperparameters`, and is checked when that is built.
    """

    algorithm: str = setting("fedavg", "The learning algorithm: a name, or FILE.py:NAME for your own.")
    seed: int = setting(
        0, "Seeds weights, shuffling, dropout and sampling.", minimum=0, maximum=_MAX_SEED, is_input=True
    )
    local_epochs: int = setting(
        2, "Passes over its data that a client makes in a round.", minimum=1, maximum=_MAX_EPOCHS, is_input=True
    )
    batch_size: int = setting(32, "Examples in a client's batch.", minimum=1, maximum=1_000_000, is_input=True)
    client_optimizer: str = setting("sgd", "What the clients descend with.", choices=("sgd", "adam"))
    learning_rate: float | None = setting(
        None, "The clients' rate. Default: the model's own, or 0.01 for sgd and 0.001 for adam.", above=0, is_input=True
    )
    momentum: float = setting(0.9, "The momentum of the clients' sgd.", minimum=0, below=1, is_input=True)
    fair_groups: str | None = setting(
        None, "Give more weight to the groups with the highest loss.", choices=("sex", "age", "site")
    )
    attack: str | None = setting(None, "What the simulated faulty clients do.", choices=tuple(ATTACK_SCALES))
    attackers: int = setting(
        0, "How many clients are faulty: the first ones.", minimum=0, maximum=MAX_FILES, is_input=True
    )
    attack_scale: float | None = setting(
        None,
        "The attack's strength. Default: 1 for flip_sign, 10 for scale and noise, 1.5 for alie.",
        above=0,
        is_input=True,
    )
    client_dropout: float = setting(
        0.0, "The chance that a client's update is lost in mid-round.", minimum=0, below=1, is_input=True
    )
    hyperparameters: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrivacySettings(Checked):
    """Differential privacy whose unit is the person."""

    dp_epsilon: float | None = setting(
        None, "Train with differential privacy at this epsilon.", minimum=0.01, maximum=1e4
    )
    dp_delta: float = setting(1e-5, "The guarantee's delta.", minimum=1e-12, below=1)
    dp_clip: float = setting(0.5, "The norm that each subject's update is clipped to.", above=0, maximum=1e9)
    dp_sampling: float = setting(0.5, "The chance that a subject takes part in a round.", minimum=1e-4, maximum=1)
    dp_subjects: int | None = setting(
        None,
        "A public estimate of the training subjects. Default: a noisy count, paid from the budget.",
        minimum=1,
        maximum=10**9,
    )
    audit: bool = setting(
        False, "Test whether the model gives away who it was trained on. Always on with --dp_epsilon."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConsortiumSettings(Checked):
    """For `--engine=sites`."""

    kit: str = setting("", "With --engine=sites: the coordinator's kit, from provision.")
    site_figures: bool = setting(False, "With --engine=sites: show each site's own figures, if all consent.")
    timeout: float | None = setting(
        None, "With --engine=sites: stop if a site takes longer than this many seconds to reply.", above=0, maximum=1e9
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(EngineSettings, ConsortiumSettings, PrivacySettings, AlgorithmSettings, SplitSettings, DataSettings):
    """Everything that defines a run. `tff_ad.task.run_settings` makes one with the model's own defaults."""

    rounds: int | None = setting(
        None,
        "Rounds to train; raise it to continue a run. Default: 20, or 200 for qfedsgd.",
        minimum=1,
        maximum=_MAX_INT32,
    )
    clients_per_round: int | None = setting(
        None, "Clients sampled in a round. Default: all.", minimum=1, maximum=MAX_FILES
    )
    class_weights: bool = setting(False, "Weight the loss so that each class counts equally.")
    subject_weights: bool = setting(
        False, "Let each person count equally, however many examples they have. On for speech, but for paper."
    )
    early_stopping: bool = setting(
        False, "Keep the round with the lowest validation loss. On for speech, but for paper."
    )
    calibrate: bool = setting(False, "Fit a temperature on the validation subjects. On for default and whisper.")
    finetune_epochs: int = setting(
        0, "Also test each client's own copy after this many more epochs.", minimum=0, maximum=_MAX_EPOCHS
    )
    alone: str = setting("", "Train on this client's data only. Needs --algorithm=centralized.")
    keras_model: str = setting("", "FILE.py:FUNCTION that takes the number of classes and returns your own model.")
    aggregator: str = setting("", "FILE.py:FUNCTION that returns a TFF aggregator to use in place of the mean.")
    precision: str = setting(
        "float32",
        "Of the clients' arithmetic. Weights, tests and exports stay float32.",
        choices=("float32", "bfloat16"),
    )
    classes: str = setting("", "With --engine=sites: the classes, from healthy to most severe, as in CN,MCI,AD.")
    unmasked: bool = setting(False, "With --engine=sites: read each site's update, as robust rules do, if all consent.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProvisionSettings(Checked):
    """Who is in a consortium."""

    coordinator: str = setting("", "HOST:PORT at which the sites reach the coordinator.")
    sites: str = setting("", "The sites' names, as in A,B,C.")
    requests: str = setting("", "The .csr files of sites that made their own keys, separated by commas.")
    days: int = setting(365, "How long the certificates hold.", minimum=1, maximum=3650)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportSettings(Checked):
    """How `export` lays out its folder."""

    version: int | None = setting(
        None, "Write OUT/VERSION with warm-up requests, as TensorFlow Serving expects.", minimum=0, maximum=_MAX_INT64
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluationSettings(ConsortiumSettings):
    """Where `evaluate` tests, and whom it counts as unseen."""

    engine: str = setting("local", "Test on --data, or at the sites of --kit.", choices=("local", "sites"))
    disjoint_subjects: bool = setting(
        False, "State that the data has no subject whom the run has seen, where sites hold the record of those."
    )
    shared_names: str | None = setting(
        None, "Whether subjects with the name of a seen one are that person.", choices=("same", "different")
    )
    split: str = setting(
        "subject",
        "example scores data of unknown subjects file by file, with no claim.",
        choices=("subject", "example"),
    )


def chosen_columns(columns: str) -> dict[str, str]:
    """`--columns` as the table's own lower-case name for each of ours, or "" for none."""
    chosen: dict[str, str] = {}
    for rule in filter(str.strip, columns.lower().split(",")):
        name, _, own = (part.strip() for part in rule.partition(":"))
        if name not in MANIFEST_COLUMNS or not own or name in chosen:
            raise UserError(f"--columns: write {rule} as NAME:YOURS, with each of {', '.join(MANIFEST_COLUMNS)} once.")
        chosen[name] = "" if own == "none" and name not in ("path", "label") else own
    return chosen


def first_ages(age_bands: str) -> list[int]:
    """`--age_bands` as numbers."""
    ages = [int(age) if re.fullmatch(r"\s*\d{1,3}\s*", age) else 0 for age in age_bands.split(",")]
    if min(ages) < 1 or ages != sorted(set(ages)):
        raise UserError(f"--age_bands={age_bands}: give whole years in rising order, as in 65,75.")
    return ages


def class_names(settings: RunSettings) -> tuple[str, ...]:
    """`--classes` as names."""
    return tuple(name.strip() for name in settings.classes.split(",") if name.strip())


def partition_columns(settings: SplitSettings) -> list[str]:
    """The columns whose values are the clients, or none if clients are drawn."""
    if settings.partition in (None, "iid", "subject", "dirichlet"):
        return []
    return [name.strip() for name in str(settings.partition).lower().split(",")]


def data_path(data: str) -> Path:
    """Absolute. A link to a file stays a link, since git-annex keeps a table's content far from its files."""
    path = Path(data).expanduser()
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def names_path(data: str) -> bool:
    return data.partition(":")[0] != "synthetic" and not data.startswith("hf:")


def names_of(settings: type) -> set[str]:
    return {field.name for field in dataclasses.fields(settings)}


def compiled_values(settings: Any, kind: type) -> list[Any]:
    """The values of the settings of `kind` that are fixed when a process is compiled."""
    fields = dataclasses.fields(kind)
    return [getattr(settings, field.name) for field in fields if field.metadata and not field.metadata["is_input"]]


DEFINE_A_COHORT = tuple(sorted(names_of(DataSettings) - {"model", "workers", "task_options"}))


def as_flags(values: Mapping[str, Any]) -> dict[str, Any]:
    """With the task's options and the algorithm's hyperparameters beside the other settings."""
    general = {name: value for name, value in values.items() if name not in ("task_options", "hyperparameters")}
    return {**general, **values.get("task_options", {}), **values.get("hyperparameters", {})}


def with_client_defaults(settings: AlgorithmSettings) -> Any:
    """A copy with the defaults that depend on the client optimizer and the attack filled in."""
    rate = 0.001 if settings.client_optimizer == "adam" else 0.01
    return filled(settings, learning_rate=rate, attack_scale=ATTACK_SCALES.get(settings.attack or ""))


def with_split_defaults(settings: RunSettings) -> Any:
    """A copy with the defaults that depend on the split filled in."""
    if settings.engine == "sites":
        settings = filled(settings, partition="site")
    return filled(
        settings,
        validation_fraction=0.0 if settings.split == "example" else 0.1,
        split_seed=settings.seed,
        partition="iid" if settings.split == "example" else "subject",
        clients=None if partition_columns(settings) else 5,
    )


def filled(settings: Any, **defaults: Any) -> Any:
    """A copy with these values for the settings that are None."""
    return dataclasses.replace(
        settings, **{name: value for name, value in defaults.items() if getattr(settings, name) is None}
    )
