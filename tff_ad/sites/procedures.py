"""The statistics that a coordinator can ask for by name, and what a site gives them to work on.

A procedure runs at all sites in lockstep, on sealed sums. The coordinator receives only its result.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from tff_ad.cohorts.cohort import Cohort
from tff_ad.metrics.groups import band_names
from tff_ad.runs.client_datasets import Weighting
from tff_ad.runs.federation import Federation
from tff_ad.settings import RunSettings, first_ages
from tff_ad.sites.disclosure import DisclosureControl
from tff_ad.sites.refusals import Reason, Refusal
from tff_ad.task import Task

# Rows with a `file`, a `subject` and a `target`, and the model's probabilities for them.
Predictions = tuple[pd.DataFrame, np.ndarray]


class SessionContext(NamedTuple):
    """What the coordinator and all sites know alike."""

    settings: RunSettings
    task: Task
    sites: Sequence[str]

    def list_group_names(self, column: str) -> list[str]:
        """Returns the groups by `column`, sorted. They are fixed in advance, so that no site's own values leave it."""
        names = {"sex": ["female", "male"], "age": band_names(first_ages(self.settings.age_bands))}
        return sorted(names.get(column, self.sites if self.settings.site_figures else []))


@dataclasses.dataclass(frozen=True)
class SiteData:
    """What a site lets a procedure add up.

    Attributes:
      cohort: All its data.
      split: Each file's. One that a finished model has seen is "seen".
      predict: Maps "validation" or "test" to its examples and their probabilities before any temperature.
      federation: That of a run whose training examples may be summed without noise.
      get_noisy_count: Returns the number of training subjects of a private run, with this site's noise.
    """

    cohort: Cohort
    split: pd.Series
    predict: Callable[[str], Predictions]
    federation: Federation | None = None
    get_noisy_count: Callable[[], float] | None = None

    @functools.cached_property
    def subjects(self) -> pd.Index:
        return pd.Index(self.cohort.files["subject"].unique()).sort_values()

    def get_files(self, *splits: str) -> pd.DataFrame:
        return self.cohort.files[self.split.isin(splits)]

    def to_set(self, rows: pd.DataFrame) -> np.ndarray:
        """Returns the subjects of these `rows` as a set for `DisclosureControl`."""
        return self.subjects.isin(rows["subject"])

    def to_control_and_patient_sets(self, rows: pd.DataFrame) -> list[np.ndarray]:
        return [self.to_set(rows[rows["target"] == 0]), self.to_set(rows[rows["target"] > 0])]


class ReleasePlan(NamedTuple):
    """What the sites decided when the session began.

    Attributes:
      described_splits: The splits whose subjects may be counted and described without noise.
      weighting: For training. It stays at the sites.
    """

    described_splits: tuple[str, ...]
    weighting: Weighting


@dataclasses.dataclass
class ProcedureContext:
    """A procedure's first argument. It lasts for one session.

    Attributes:
      trait_widths: The number of columns of each trait that any site has.
      plan: None until `plan_releases` has finished, which every other request waits for.
    """

    session: SessionContext
    data: SiteData
    disclosure: DisclosureControl
    trait_widths: Mapping[str, int]
    plan: ReleasePlan | None = None

    def get_plan(self) -> ReleasePlan:
        if self.plan is None:
            raise Refusal(Reason.REQUEST, "It came before the sites had decided what may be released.")
        return self.plan


Procedure = Callable[..., dict[str, Any]]
_Declared = TypeVar("_Declared", bound=Procedure)
_PROCEDURES: dict[str, Procedure] = {}
# The key under which a result may hold a list of arrays. JSON must be able to hold the rest.
ARRAYS = "arrays"


def procedure(function: _Declared) -> _Declared:
    """Lets a coordinator call `function(context, *arguments)` by its name."""
    _PROCEDURES[function.__name__] = function
    return function


def find_procedure(name: str) -> Procedure:
    if name not in _PROCEDURES:
        raise Refusal(Reason.REQUEST)
    return _PROCEDURES[name]
