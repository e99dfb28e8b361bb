"""How an algorithm is declared and found. `--help` imports this module, so it stays clear of TensorFlow."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from tff_ad.algorithms import builtin
from tff_ad.errors import UserError
from tff_ad.settings import AlgorithmSettings, Checked, RunSettings, compiled_values, names_of, setting
from tff_ad.user_code import load_function

if TYPE_CHECKING:
    import tensorflow_federated as tff

    from tff_ad.algorithms.client_optimizers import ClientOptimizer
    from tff_ad.algorithms.client_rule import ClientRule
    from tff_ad.models.flat import FlatModel


class Components(NamedTuple):
    """What an algorithm's builder returns.

    Attributes:
      client_rule: What each client computes.
      aggregator: Combines the clients' updates. Default: their mean, weighted by examples.
      server_optimizer: Takes minus the aggregated delta as its gradient. Default: the delta is added as it is.
    """

    client_rule: ClientRule
    aggregator: tff.aggregators.WeightedAggregationFactory | None = None
    server_optimizer: tff.learning.optimizers.Optimizer | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hyperparameters(Checked):
    """The base of an algorithm's own settings: a frozen dataclass of `setting`s, each of which becomes a flag."""

    def with_defaults(self) -> Self:
        """A copy with the defaults that depend on another hyperparameter filled in."""
        return self

    def idle(self) -> dict[str, str]:
        """Those that have no effect beside the others' values, each with what it needs. Changing one is refused."""
        return {}

    def check_clients(self, clients: int) -> None:
        """Raises `UserError` if the rule would not do what its name says with this many `clients` a round."""

    def compiled_values(self) -> list[Any]:
        """Runs that agree in these share a compiled process. By default, every setting that is no input."""
        return compiled_values(self, type(self))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Emphasis(Hyperparameters):
    """What `fair_groups` adds to any algorithm."""

    q: float = setting(1.0, "How strongly a high loss is favoured.", minimum=0, maximum=20, is_input=True)


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """A builder with what `algorithm` was told about it. Calling it calls the builder."""

    build: Callable[..., Components]
    hyperparameters: type[Hyperparameters]
    takes_aggregator: bool
    local_steps: bool
    pooled: bool
    rounds: int
    updates: str | None

    def __call__(self, model: FlatModel, client_optimizer: ClientOptimizer, hyperparameters: Any) -> Components:
        return self.build(model, client_optimizer, hyperparameters)


def algorithm(
    hyperparameters: type[Hyperparameters] = Hyperparameters,
    *,
    takes_aggregator: bool = False,
    local_steps: bool = True,
    pooled: bool = False,
    rounds: int = 20,
    updates: Literal["summed", "stacked"] | None = None,
) -> Callable[[Callable[..., Components]], Algorithm]:
    """Declares a function `(model, client_optimizer, hyperparameters) -> Components` as an algorithm.

    Args:
      hyperparameters: The dataclass of its own settings.
      takes_aggregator: True if a round only needs the mean of updates that each depend on one client's data and the
        global weights. Another aggregator may then replace the mean, and private training covers it.
      local_steps: False if clients use neither the optimizer nor `local_epochs`.
      pooled: True if it trains on all the data as one client.
      rounds: The default number of rounds.
      updates: "summed" if its aggregator only adds up what the clients give it, so that sites can mask that, or
        "stacked" if it needs each client's. Default: "summed" without an aggregator of its own, else "stacked".
    """
    for name in sorted(names_of(hyperparameters) & {*names_of(RunSettings), "out", "study", "seeds"}):
        raise UserError(f"{hyperparameters.__name__} declares {name}, which is a general setting. Rename it.")
    return lambda build: Algorithm(build, hyperparameters, takes_aggregator, local_steps, pooled, rounds, updates)


@functools.cache
def installed_algorithms() -> dict[str, Algorithm]:
    """Those of the entry-point group `tff_ad.algorithms`, and those in `builtin`, whose names nothing can take."""
    found = {point.name: point.load() for point in importlib.metadata.entry_points(group="tff_ad.algorithms")}
    for module in pkgutil.iter_modules(builtin.__path__, f"{builtin.__name__}."):
        found |= vars(importlib.import_module(module.name))
    return {name: found[name] for name in sorted(found) if isinstance(found[name], Algorithm)}


def find_algorithm(name: str) -> Algorithm:
    """An installed one, or that of FILE.py:NAME."""
    found = load_function(name) if ":" in name else installed_algorithms().get(name)
    if isinstance(found, Algorithm):
        return found
    if found:
        raise UserError(f"--algorithm={name} must be declared with @tff_ad.algorithms.algorithm(...).")
    raise UserError(f"--algorithm={name}: choose one of {', '.join(installed_algorithms())}, or give FILE.py:NAME.")


def declaring(name: str) -> dict[str, type[Hyperparameters]]:
    """The installed algorithms that have this hyperparameter, and `--fair_groups` if it does."""
    users = {user: found.hyperparameters for user, found in installed_algorithms().items()}
    return {user: kind for user, kind in (users | {"--fair_groups": Emphasis}).items() if name in names_of(kind)}


def read_hyperparameters(kind: type[Hyperparameters], settings: AlgorithmSettings) -> Any:
    """Those of one `kind`, checked, with their defaults."""
    given = {name: value for name, value in settings.hyperparameters.items() if name in names_of(kind)}
    return kind(**given).with_defaults()


def used_hyperparameters(settings: AlgorithmSettings) -> list[Hyperparameters]:
    """Those of the algorithm and of `fair_groups`."""
    own = read_hyperparameters(find_algorithm(settings.algorithm).hyperparameters, settings)
    return [read_hyperparameters(Emphasis, settings), own] if settings.fair_groups else [own]


def with_hyperparameters_resolved(settings: AlgorithmSettings) -> Any:
    """A copy that lists each hyperparameter in use, and another algorithm's only if it was changed from its default.

    A study's arms share their settings, so another algorithm's is no mistake by itself.
    """
    values = {name: value for used in used_hyperparameters(settings) for name, value in vars(used).items()}
    for name in sorted(settings.hyperparameters.keys() - values.keys()):
        if not (kinds := list(declaring(name).values())):
            raise UserError(f"There is no setting {name}, in general or for {settings.algorithm}.")
        value = getattr(kinds[0](**{name: settings.hyperparameters[name]}), name)
        if value not in (None, *(getattr(kind().with_defaults(), name) for kind in kinds)):
            values[name] = value
    return dataclasses.replace(settings, hyperparameters=values)
