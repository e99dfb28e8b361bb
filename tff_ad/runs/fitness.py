"""Whether a new run would do what its settings say. A run that has begun is not asked again."""

import dataclasses
from typing import Any

from tff_ad.algorithms.registry import declaring, find_algorithm, used_hyperparameters
from tff_ad.cohorts.cohort import Cohort
from tff_ad.errors import UserError
from tff_ad.metrics.validation import MIN_SUBJECTS_TO_TUNE
from tff_ad.runs.federation import Federation
from tff_ad.runs.tuning import TUNING_SETTINGS, ValidationSet
from tff_ad.settings import AlgorithmSettings, RunSettings, as_flags
from tff_ad.task import Task, task_spec, with_defaults


def checked_federation(task: Task, cohort: Cohort, settings: RunSettings) -> Federation:
    """Divides the cohort, unless the run's figures would mislead."""
    # A private run always splits by subject, and so needs known people too.
    if settings.split == "subject":
        cohort.people.require_known()
    if settings.dp_epsilon:
        cohort.people.require_independent_grouping()
    federation = Federation.divide(cohort, settings)
    sizes = [len(rows) for rows in federation.partition.training_rows()]
    if (flag := task.needs_ordered_classes()) and not cohort.labels.ordered:
        raise UserError(
            f"{flag} needs the classes in order of severity, and their names do not tell it. "
            f"Give it, as with --class_order={','.join(cohort.classes)}."
        )
    lone = cohort.files.groupby("label")["subject"].nunique().loc[lambda subjects: subjects == 1]
    if settings.dp_epsilon and len(lone) and not settings.class_order:
        raise UserError(
            f"Only one subject is {lone.index[0]}, so a private model with that class would give them away. "
            "Merge it with --labels, or state the classes as public with --class_order."
        )
    if settings.finetune_epochs and not federation.partition.measured_on.any():
        raise UserError("--finetune_epochs: no client has held-out examples to test its copy on.")
    if 0 in sizes[: settings.attackers]:
        raise UserError(f"--attackers={settings.attackers}: client {sizes.index(0)} has no data to attack with.")
    refuse_too_few_clients(settings, settings.clients_per_round or len(sizes) - sizes.count(0))
    return federation


def refuse_too_few_clients(settings: AlgorithmSettings, clients: int) -> None:
    try:
        for hyperparameters in used_hyperparameters(settings):
            hyperparameters.check_clients(clients)
    except UserError as error:
        raise UserError(f"--algorithm={settings.algorithm} {error}") from None


def idle_settings(task: Task, federation: Federation, settings: RunSettings) -> dict[str, str]:
    """A message for each setting that was changed from its default and has no effect."""
    corpus = "synthetic" if federation.cohort.synthetic else federation.cohort.corpus
    needs = _idle_hyperparameters(settings) | _unmet_needs(federation, settings)
    needs |= task.idle_options(bool(settings.keras_model), corpus, federation.cohort.traits)
    values, spec = as_flags(dataclasses.asdict(settings)), task_spec(settings.task, settings.model)
    defaults = (
        dataclasses.asdict(spec.options()) | dataclasses.asdict(RunSettings()) | dict(spec.models[settings.model])
    )
    for name in (name for name in needs if defaults.get(name) is None and name not in settings.task_options):
        unset: dict[str, Any] = {name: None}
        if name in settings.hyperparameters:
            unset = {"hyperparameters": {other: v for other, v in settings.hyperparameters.items() if other != name}}
        defaults[name] = as_flags(dataclasses.asdict(with_defaults(dataclasses.replace(settings, **unset)))).get(name)
    return {
        name: f"--{name}={values[name]} has no effect here: it needs {need}."
        for name, need in needs.items()
        # Turning off what would do nothing anyway is harmless.
        if values[name] not in (defaults.get(name), None) and values[name] is not False
    }


def _idle_hyperparameters(settings: AlgorithmSettings) -> dict[str, str]:
    needs = {name: f"one of {', '.join(declaring(name))}" for name in settings.hyperparameters}
    for used in used_hyperparameters(settings):
        needs = {name: need for name, need in needs.items() if name not in vars(used)} | used.idle()
    return needs


def _unmet_needs(federation: Federation, settings: RunSettings) -> dict[str, str]:
    algorithm, given = find_algorithm(settings.algorithm), federation.given_splits(settings)
    own_test, steps = settings.folds or settings.test_site, algorithm.local_steps or settings.finetune_epochs
    needs = {
        "local_epochs": ("an algorithm with local steps", algorithm.local_steps),
        **dict.fromkeys(("client_optimizer", "learning_rate"), ("an algorithm with local steps", steps)),
        "momentum": ("local steps of --client_optimizer=sgd", steps and settings.client_optimizer == "sgd"),
        "attack_scale": ("an --attack on the updates", settings.attack not in (None, "flip_labels")),
        "clients_per_round": ("a federated algorithm", not algorithm.pooled),
        "dirichlet_alpha": ("--partition=dirichlet", settings.partition == "dirichlet"),
        **dict.fromkeys(("dp_delta", "dp_clip", "dp_sampling", "dp_subjects"), ("--dp_epsilon", settings.dp_epsilon)),
        **dict.fromkeys(TUNING_SETTINGS, _check_validation_set(federation, settings)),
        "test_fraction": (
            "a test set that is drawn, not a fold, a site or the data's own",
            not (own_test or "test" in given),
        ),
        "validation_fraction": ("a validation set that is drawn, not the data's own", "validation" not in given),
        "within_months": ("--visits=conversion", settings.visits == "conversion"),
        "resplit": ("data with a split of its own", federation.cohort.files["split"].ne("").any()),
    }
    return {name: need for name, (need, met) in needs.items() if not met}


def _check_validation_set(federation: Federation, settings: RunSettings) -> tuple[str, bool]:
    """Returns what early stopping and calibration need, and whether `federation` has it under `settings`."""
    validation_set = ValidationSet.select(federation, settings)
    if settings.engine == "sites":
        # The minimum applies to the total over all sites, which only the coordinator has.
        return "validation subjects", bool(len(validation_set.rows))
    need = (
        f"{MIN_SUBJECTS_TO_TUNE} controls and as many patients for validation, and "
        f"--validation_fraction={settings.validation_fraction} or the data's own split gives "
        f"{validation_set.describe_counts()}"
    )
    return need, validation_set.tuning.has_enough_subjects
