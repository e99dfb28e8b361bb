"""Reads a study file into the rows of its table. docs/studies.md describes the format."""

import contextlib
import dataclasses
import importlib.resources
import itertools
import math
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tff_ad.errors import UserError
from tff_ad.settings import DEFINE_A_COHORT, RunSettings, as_flags, names_of, names_path
from tff_ad.task import run_settings, task_specs
from tff_ad.user_code import CODE_SETTINGS, relative_to

MAX_RUNS = 100_000
BASELINES = {"pooled": "all data pooled", "alone": "each site alone", "age_sex": "age and sex alone"}
CRITERIA = {
    "validation_loss": min,
    "validation_subject_loss": min,
    "validation_worst_client_loss": min,
    "validation_subject_auc": max,
}
_METRIC = re.compile(
    r"(subject|example)\.(accuracy|balanced_accuracy|precision|recall|specificity|f1|auc)"
    r"|disease\.(sensitivity|specificity)|fairness\.(mean|worst_10|best_10|std_points)|worst_group\.(sex|age|site)|audit\.auc"
)
_ARM_KEYS = {"name": str, "grid": dict, "choose": (dict, list), "seeds": list}
_STUDY_KEYS = {
    **dict.fromkeys(("title", "about", "choose_on", "versus", "plot_x"), str),
    **dict.fromkeys(("seeds", "metrics", "also_compare", "baselines", "arms"), list),
    **dict.fromkeys(("settings", "grid", "paper", "paper_data"), dict),
    "choose": (dict, list),
    "folds": (int, str),
}
# Rows are compared subject by subject and share their workers, so these are the same for all of them.
_STUDY_WIDE = {*DEFINE_A_COHORT, "ray_address", "device"}
_SET_BY_THE_STUDY = {"seed", "folds", "fold", "test_site", "alone", "task_options", "hyperparameters"}


@dataclasses.dataclass(frozen=True)
class Row:
    """One line of the table.

    Attributes:
      varied: Its values on the grid.
      candidates: Settings to add to `given`. Each fold takes the one that does best on its validation subjects.
      baseline: A key of `BASELINES`, the name of a confound, or "".
      own: The settings that it does not share with the whole study.
    """

    arm: str
    varied: dict[str, Any]
    given: dict[str, Any]
    candidates: list[dict[str, Any]]
    seeds: tuple[int, ...]
    baseline: str = ""
    own: frozenset[str] = frozenset()

    @property
    def trains(self) -> bool:
        """False for a baseline that is only a logistic regression."""
        return self.baseline in ("", "pooled", "alone")

    @property
    def chooses(self) -> bool:
        """True if each fold takes one of several candidates."""
        return self.trains and len(self.candidates) > 1

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.arm, describe(self.varied)])) or "the model"


@dataclasses.dataclass(frozen=True)
class Plan:
    name: str
    rows: list[Row]
    title: str = ""
    about: str = ""
    folds: int | str = 0
    metrics: tuple[str, ...] = ("subject.auc", "subject.accuracy", "disease.sensitivity", "disease.specificity")
    also_compare: tuple[str, ...] = ()
    choose_on: str = "validation_subject_loss"
    versus: str = ""
    plot_x: str = ""
    paper: Mapping[str, Mapping[str, float]] = dataclasses.field(default_factory=dict)
    paper_data: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def reference(self, row: Row) -> Row | None:
        """The row to compare with: the one of the arm `versus` that agrees on the grid, or else the first."""
        others = [other for other in self.rows if other.arm == (self.versus or self.rows[0].arm)]
        if row in others:
            only_arm = all(other.arm == row.arm or other.baseline for other in self.rows)
            return others[0] if only_arm and row != others[0] else None
        return next((o for o in others if all(row.varied.get(k, v) == v for k, v in o.varied.items())), None)


def describe(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def validate_run_count(run_count: int) -> None:
    """Raises UserError if `run_count`, which counts all or a part of a study's runs, is above `MAX_RUNS`."""
    if run_count > MAX_RUNS:
        raise UserError(
            f"the study has at least {run_count:,} runs, and the limit is {MAX_RUNS:,}. "
            "Shorten grid, choose or seeds, or use fewer folds."
        )


def shipped_studies() -> dict[str, Path]:
    named = (spec.implementation for spec in task_specs().values() if isinstance(spec.implementation, str))
    packages = (implementation.partition(":")[0].rpartition(".")[0] for implementation in named)
    folders = [Path(str(importlib.resources.files(package))) / "studies" for package in packages if package]
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.toml"))}


def read_plan(study: str, seeds: int | None = None, **overrides: Any) -> Plan:
    """`overrides` replace settings in every row, and `seeds` keeps only that many of each row's seeds."""
    with _opened(study) as (path, content):
        plan = _plan(path, content, seeds, as_flags(overrides))
        _check(plan)
    return plan


def plug_ins(study: str) -> tuple[str, list[str]]:
    """The task and the algorithms that a study's file names, whose flags may override its settings."""
    with _opened(study) as (path, content):
        given = [row.given | candidate for row in _plan(path, content, 1, {}).rows for candidate in row.candidates]
    return str(given[0].get("task", "")), sorted({own["algorithm"] for own in given if "algorithm" in own})


@contextlib.contextmanager
def _opened(study: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    path = shipped_studies().get(study, Path(study))
    if not path.is_file():
        raise UserError(f"--study={study}: name a file, or one of {', '.join(shipped_studies())}.")
    try:
        yield path, tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, UserError) as error:
        raise UserError(f"{path}: {error}") from None


def _plan(path: Path, content: dict[str, Any], seeds: int | None, overrides: dict[str, Any]) -> Plan:
    _check_keys(content, _STUDY_KEYS, strict=True)
    shared, rows = content.pop("settings", {}), []
    if names_path(str(shared.get("data", "synthetic"))):
        shared["data"] = str(path.parent / Path(shared["data"]).expanduser())
    defaults = {"name": "", "grid": {}, "choose": content.pop("choose", {}), "seeds": content.pop("seeds", [0])}
    grid = content.pop("grid", {})
    fold_count = max(content["folds"], 1) if isinstance(content.get("folds"), int) else 1
    run_count = 0
    for arm in content.pop("arms", [{}]):
        _check_keys(arm, _ARM_KEYS, strict=False)
        name, own_grid, choose, own_seeds = (arm.pop(key, default) for key, default in defaults.items())
        candidate_count = len(choose) if isinstance(choose, list) else _count_combinations(choose)
        if not (candidate_count and own_seeds and all(type(seed) is int for seed in own_seeds)):
            raise UserError("seeds must list whole numbers, and choose must not be empty.")
        row_seeds = tuple(dict.fromkeys(own_seeds))[:seeds]
        # An empty grid gives no row, and must not hide the number of candidates.
        run_count += max(_count_combinations(grid | own_grid), 1) * candidate_count * len(row_seeds) * fold_count
        validate_run_count(run_count)
        candidates = choose if isinstance(choose, list) else _combinations(choose)
        if not all(isinstance(candidate, dict) for candidate in candidates):
            raise UserError("choose must be a table of lists, or a list of tables.")
        for varied in _combinations(grid | own_grid):
            per_row = {*arm, *varied, *itertools.chain(*candidates)}
            if keys := per_row & _STUDY_WIDE | {*per_row, *shared, *overrides} & _SET_BY_THE_STUDY:
                raise UserError(f"{min(keys)} cannot be set there: it holds for the whole study, or the study sets it.")
            if keys := overrides.keys() & {*varied, *itertools.chain(*candidates)}:
                raise UserError(f"--{min(keys)} cannot be overridden, since the study varies it.")
            given = _located(path.parent, shared | arm | varied) | overrides
            located = [_located(path.parent, candidate) for candidate in candidates]
            rows.append(Row(name, varied, given, located, row_seeds, own=frozenset(per_row)))
    if not rows:
        raise UserError("arms and each list in a grid must not be empty.")
    baselines = content.pop("baselines", [])
    validate_run_count(run_count + len(baselines) * len(rows[0].seeds) * fold_count)
    for baseline in baselines:
        name = BASELINES.get(str(baseline), f"{baseline} alone")
        rows.append(dataclasses.replace(rows[0], arm=name, varied={}, baseline=str(baseline)))
    return Plan(path.stem, rows, **content)


def _check(plan: Plan) -> None:
    names = [row.name for row in plan.rows]
    problems = {
        "each arm needs a name of its own.": len(set(names)) < len(names),
        'folds must be "site", or a number from 2.': plan.folds in (1, True)
        or plan.folds not in ("site", *range(1001)),
        f"choose_on must be one of {', '.join(CRITERIA)}.": plan.choose_on not in CRITERIA,
        f"versus names no arm: {plan.versus}.": plan.versus not in ("", *(row.arm for row in plan.rows)),
        "A study cannot use engine = sites: its many runs would each draw on the hospitals' data. Use train.": any(
            row.given.get("engine") == "sites" for row in plan.rows
        ),
        "engine = ray holds for the whole study.": len({row.given.get("engine") == "ray" for row in plan.rows}) > 1,
        f"plot_x names no key of a grid: {plan.plot_x}.": plan.plot_x
        not in ("", *(k for r in plan.rows for k in r.varied)),
        "metrics must not be empty.": not plan.metrics,
        "also_compare must list some of the metrics after the first.": any(
            metric not in plan.metrics[1:] for metric in plan.also_compare
        ),
        "settings needs a task.": "task" not in plan.rows[0].given,
        **{f"there is no metric {metric}.": not _METRIC.fullmatch(str(metric)) for metric in plan.metrics},
        **{f"paper names no row: {name}.": name not in names for name in plan.paper},
    }
    for message in filter(problems.get, problems):
        raise UserError(message)
    for row in plan.rows:
        for candidate in row.candidates:
            run_settings(**row.given | candidate)


def _check_keys(table: Any, kinds: Mapping[str, Any], strict: bool) -> None:
    if not isinstance(table, dict):
        raise UserError("write each arm as an [[arms]] table.")
    for key, value in table.items():
        if strict and key not in kinds:
            hint = "It belongs under [settings]." if key in names_of(RunSettings) else f"There are {', '.join(kinds)}."
            raise UserError(f"there is no key {key}. {hint}")
        if not isinstance(value, kinds.get(key, object)):
            raise UserError(f"{key} = {value!r} is not of the kind that docs/studies.md describes.")


def _count_combinations(grid: dict[str, Any]) -> int:
    for key, values in grid.items():
        if not isinstance(values, list):
            raise UserError(f"{key} must be a list of the values to try.")
    return math.prod(map(len, grid.values()))


def _combinations(grid: dict[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _located(folder: Path, given: dict[str, Any]) -> dict[str, Any]:
    return given | {name: relative_to(folder, str(given[name])) for name in CODE_SETTINGS if name in given}
