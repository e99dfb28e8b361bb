"""A run's model and process, loaded on an engine, and kept with its cohort and workers for the next runs."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
import tree

from tff_ad.aggregators.private_mean import PrivateMeanFactory
from tff_ad.algorithms.processes import build_process, compilation_key
from tff_ad.cohorts.cohort import Cohort, load_cohort
from tff_ad.errors import UserError
from tff_ad.execution.placement import Placement, placed
from tff_ad.models.flat import FlatModel, for_training
from tff_ad.models.inference import Predictor
from tff_ad.settings import DEFINE_A_COHORT, AlgorithmSettings, DataSettings, EngineSettings, RunSettings
from tff_ad.task import Task
from tff_ad.user_code import load_function

_KEPT = 3
_FOR_PRIVACY = "TFF's private factories also protect a whole client and keep no budget: use --dp_epsilon."
_ALSO_COMPILED = ("task", "model", "task_options", "precision", "engine", "keras_model", "aggregator")
Shapes = Mapping[str, Sequence[int]]


def graph_key(settings: RunSettings) -> str:
    """Equal for runs that can share a `RunningProcess`: they may differ in seed, split, rates, q and the like."""
    clip = bool(settings.dp_epsilon) and settings.dp_clip
    return repr([*compilation_key(settings), clip, *(getattr(settings, name) for name in _ALSO_COMPILED)])


class RunningProcess:
    """A model and its learning process on an engine.

    Attributes:
      model: In float32 on the CPU, whatever the clients train.
      sums_updates: Whether the clients' updates are only added up, as a private run's always are.
      noise_slots: A private aggregator's state, which is no part of the state between rounds.
    """

    def __init__(
        self,
        task: Task,
        classes: Sequence[str],
        features: Shapes,
        settings: RunSettings,
        placement: Placement,
        streams: bool,
    ) -> None:
        self._build = model_builder(task, classes, features, settings)
        self.model = FlatModel(self._build, settings.seed)
        _refuse_misfit(self.model, classes, features)
        self._initial_weights = {settings.seed: self.model.initial_weights}
        self.predictor = Predictor(self.model, settings.workers)

        plain = settings.precision == "float32" and not placement.on_gpu
        trained = self.model if plain else FlatModel(for_training(self._build, settings.precision, placement.on_gpu))
        self._process = build_process(trained, settings, _aggregator(self.model, settings), streams=streams)
        self.sums_updates = self._process.sums_updates or bool(settings.dp_epsilon)
        self.engine = placement.start_engine(self._process)
        self._state = self.engine.initialize()
        if any(np.asarray(leaf).dtype.kind not in "biuf" for leaf in tree.flatten(self._state.aggregator)):
            self.engine.close()
            raise UserError(f"--aggregator keeps text in its state, which a checkpoint cannot hold. {_FOR_PRIVACY}")
        if settings.dp_epsilon:
            self.noise_slots, self._state = self._state.aggregator, self._state._replace(aggregator=())

    def initial_state(self, settings: AlgorithmSettings, population: int = 0) -> Any:
        if settings.seed not in self._initial_weights:
            self._initial_weights[settings.seed] = FlatModel(self._build, settings.seed).initial_weights
        state = self._process.restarted(self._state, settings, population)
        return state._replace(global_model_weights=self._initial_weights[settings.seed])


class RunCache:
    """For one thread, in a `with` block. The data must not change meanwhile."""

    def __init__(self) -> None:
        self._cohorts: dict[Any, Cohort] = {}
        self._processes: dict[Any, RunningProcess] = {}
        self._placements: dict[Any, Placement] = {}
        self._resources = contextlib.ExitStack()

    def cohort(self, task: Task, settings: DataSettings) -> Cohort:
        key = repr([task.preparation_options(), *(getattr(settings, name) for name in DEFINE_A_COHORT)])
        if key not in self._cohorts:
            if len(self._cohorts) == _KEPT:
                del self._cohorts[next(iter(self._cohorts))]
            self._cohorts[key] = load_cohort(task, settings)
        return self._cohorts[key]

    def placement(self, settings: EngineSettings) -> Placement:
        key = (settings.engine, settings.device)
        if key not in self._placements:
            self._placements[key] = self._resources.enter_context(placed(settings))
        return self._placements[key]

    def process(
        self, task: Task, classes: Sequence[str], features: Shapes, settings: RunSettings, streams: bool
    ) -> RunningProcess:
        key = (graph_key(settings), tuple(classes), streams)
        if key not in self._processes:
            if len(self._processes) == _KEPT:
                self._processes.pop(next(iter(self._processes))).engine.close()
            self._processes[key] = RunningProcess(task, classes, features, settings, self.placement(settings), streams)
        return self._processes[key]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._resources:
            for process in self._processes.values():
                process.engine.close()


def feature_shapes(cohort: Cohort) -> dict[str, list[int]]:
    """Those of one example."""
    return {name: list(rows.shape[1:]) for name, rows in cohort.features.items()}


def model_builder(
    task: Task, classes: Sequence[str], features: Shapes, settings: RunSettings
) -> Callable[[], tf.keras.Model]:
    build = load_function(settings.keras_model) if settings.keras_model else task.build_model
    return functools.partial(_with_named_inputs, build, len(classes), list(features))


def _with_named_inputs(build: Callable[[int], tf.keras.Model], classes: int, names: Collection[str]) -> tf.keras.Model:
    """Where a task has only one feature, its model need not name it."""
    model = build(classes)
    if len(names) == 1 and getattr(model, "inputs", None) and tf.is_tensor(model.input):
        return tf.keras.Model(dict.fromkeys(names, model.input), model.output)
    return model


def _refuse_misfit(model: FlatModel, classes: Sequence[str], features: Shapes) -> None:
    inputs = model.features_spec
    if not (isinstance(inputs, dict) and inputs.keys() <= features.keys()):
        raise UserError(f"The model's inputs must be a dict with some of the keys {', '.join(features)}.")
    for name, spec in inputs.items():
        if not spec.shape[1:].is_compatible_with(found := tuple(features[name])):
            raise UserError(f"The model's input {name} has the shape {spec.shape[1:]}, and the data's has {found}.")
    if max(model.output_shape[1], 2) != len(classes):
        raise UserError(f"The model has {model.output_shape[1]} outputs for {len(classes)} classes.")


def _aggregator(model: FlatModel, settings: RunSettings) -> tff.aggregators.WeightedAggregationFactory | None:
    if settings.dp_epsilon:
        if model.moves_statistics:
            raise UserError("--dp_epsilon cannot cover BatchNorm: its statistics describe the data without noise.")
        return PrivateMeanFactory(settings.dp_clip)
    aggregator = load_function(settings.aggregator)() if settings.aggregator else None
    if settings.aggregator and not isinstance(aggregator, tff.aggregators.WeightedAggregationFactory):
        raise UserError(f"--aggregator must return a weighted TFF aggregation factory. {_FOR_PRIVACY}")
    return aggregator
