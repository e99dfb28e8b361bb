"""From a study's finished runs to its rows' figures."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tff_ad.cohorts.cohort import Cohort
from tff_ad.runs.outcome import Outcome
from tff_ad.runs.rounds import kept_round
from tff_ad.runs.tuning import ValidationSet
from tff_ad.storage.history import Row as Round
from tff_ad.studies.estimates import Estimator
from tff_ad.studies.jobs import Job
from tff_ad.studies.plan import CRITERIA, Plan, describe
from tff_ad.studies.validation_sets import describe_shortage


@dataclasses.dataclass
class Result:
    """`outcome` is None if the run failed, and `failure` then says why. `validation_set` is None if unused."""

    job: Job
    outcome: Outcome | None
    history: list[Round]
    failure: str
    validation_set: ValidationSet | None = None
    chosen: bool = False

    def validation(self, column: str) -> float | None:
        """The value of this `column` of rounds.csv in the kept round."""
        if not self.history:
            return None
        early_stopping = self.validation_set is not None and self.validation_set.tuning.early_stopping
        return self.history[kept_round(self.history, early_stopping) - 1].get(column)

    @functools.cached_property
    def predicts_one_class(self) -> bool:
        """Whether the run's model gives all of its test subjects the same class."""
        return self.outcome is not None and self.outcome.predicts_one_class()


@dataclasses.dataclass(frozen=True)
class RowResults:
    """`pooled` has, for each seed, the chosen runs' outcomes joined over folds. It is empty if any of them failed."""

    results: list[Result]
    pooled: dict[int, list[Outcome]]

    @classmethod
    def choose(cls, results: list[Result], criterion: str) -> "RowResults":
        contests = collections.defaultdict(list)
        for result in results:
            contests[result.job.settings.seed, result.job.settings.alone, result.job.fold].append(result)
        winners: dict[tuple[int, str], list[Any]] = collections.defaultdict(list)
        for (seed, site, _), entrants in contests.items():
            able = [r for r in entrants if r.outcome and (len(entrants) == 1 or r.validation(criterion) is not None)]
            if not able:
                for result in entrants:
                    result.failure = result.failure or f"There is no {criterion} to choose by."
                # A figure from the runs that happened to survive would flatter the row.
                return cls(results, {})
            winner = CRITERIA[criterion](able, key=lambda result: result.validation(criterion) or 0)
            winner.chosen = True
            winners[seed, site].append(winner.outcome)
        pooled = collections.defaultdict(list)
        for (seed, _), outcomes in winners.items():
            pooled[seed].append(Outcome.pooled(outcomes))
        return cls(results, dict(pooled))


def row_figures(
    plan: Plan, rows: Mapping[str, RowResults], cohort: Cohort, estimator: Estimator
) -> list[dict[str, Any]]:
    draws = {
        name: {m: {seed: estimator.draws(m, pooled) for seed, pooled in row.pooled.items()} for m in plan.metrics}
        for name, row in rows.items()
    }
    references = {row.name: other.name for row in plan.rows if (other := plan.reference(row))}
    on_the_papers_data = _is_the_papers(cohort, plan.paper_data)
    figures = []
    for row in plan.rows:
        found, own, versus = rows[row.name], draws[row.name], references.get(row.name)
        tested = [outcomes[0].part("test")[0]["subject"].unique() for outcomes in found.pooled.values()]
        people = np.unique(np.concatenate(tested)) if tested else []
        compared = [plan.metrics[0], *plan.also_compare]
        differences = {
            m: versus and estimator.difference(m, own[m], draws[versus][m], len(references) * len(compared))
            for m in compared
        }
        chosen = [describe(r.job.candidate) for r in found.results if r.chosen and len(row.candidates) > 1]
        figures.append(
            {
                "name": row.name,
                "arm": row.arm,
                "varied": row.varied,
                "seeds": len(row.seeds),
                "runs": len(found.results),
                "failed": sum(bool(result.failure) for result in found.results),
                "test_subjects": len(people),
                "subjects_shared": _may_share_people(found.results[0].job, cohort),
                "within_subject": any(not o.examples["test"].all() for pooled in found.pooled.values() for o in pooled),
                "metrics": {m: estimator.estimate(m, own[m]) for m in plan.metrics},
                "by_site": _by_site(found, plan.metrics, estimator) if plan.folds == "site" else {},
                "shuffled_std_points": _chance_spread(found) if "fairness.std_points" in plan.metrics else None,
                "versus": versus,
                "difference": differences.pop(plan.metrics[0]),
                "other_differences": differences,
                "paper": dict(plan.paper.get(row.name, {})) if on_the_papers_data else {},
                "candidates": len(row.candidates) if chosen else 1,
                "chosen": dict(collections.Counter(chosen).most_common()),
                "models": _count_models(found.results, plan.choose_on) if found.pooled else {},
                "curves": _mean_curves(found.results),
            }
        )
    return figures


def result_lines(plan: Plan, results: Sequence[Result], cohort: Cohort, estimator: Estimator) -> list[dict[str, Any]]:
    """The rows of results.csv. A candidate that was not chosen shows no test figure, so that nobody picks by it."""
    lines = []
    for result in results:
        job, scored = result.job, result.outcome if result.chosen else None
        lines.append(
            {
                "row": job.row.name,
                "seed": job.settings.seed,
                "fold": job.fold,
                "site": job.settings.alone,
                "candidate": describe(job.candidate),
                "chosen": result.chosen,
                plan.choose_on: result.validation(plan.choose_on) if result.outcome else None,
                **{metric: estimator.point(metric, scored) if scored else None for metric in plan.metrics},
                "predicts_one_class": result.predicts_one_class if scored else None,
                "synthetic": cohort.synthetic,
                "subjects_shared": _may_share_people(job, cohort),
                "failure": result.failure,
                "folder": str(job.folder(Path())) if job.row.trains else "",
            }
        )
    return lines


def _count_models(results: Sequence[Result], criterion: str) -> dict[str, int]:
    """Counts the models behind a row's metrics. Only runs of formats 1 and 2 can be in the last two counts."""
    names = ("total", "predict_one_class", "not_tuned", "tuned_on_too_few", "tuned_on_other_clients")
    counts = dict.fromkeys(names, 0)
    for result in results:
        if not result.chosen:
            continue
        counts["total"] += 1
        counts["predict_one_class"] += result.predicts_one_class
        if result.validation_set is None:
            continue
        tuning = result.validation_set.tuning
        chooses = result.job.row.chooses
        chose_on_too_few = chooses and bool(describe_shortage(result.validation_set, criterion))
        counts["not_tuned"] += bool(tuning.skipped)
        counts["tuned_on_too_few"] += chose_on_too_few or (tuning.is_applied and not tuning.has_enough_subjects)
        counts["tuned_on_other_clients"] += tuning.uses_other_clients and (chooses or tuning.is_applied)
    return counts


def _by_site(row: RowResults, metrics: Sequence[str], estimator: Estimator) -> dict[str, Any]:
    """Each held-out site's own figures."""
    outcomes: dict[str, dict[int, list[Any]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for result in row.results:
        if row.pooled and result.chosen:
            outcomes[result.job.fold][result.job.settings.seed].append(result.outcome)
    figures = {}
    for site, by_seed in outcomes.items():
        draws = {m: {seed: estimator.draws(m, own) for seed, own in by_seed.items()} for m in metrics}
        figures[site] = {
            "test_subjects": next(iter(by_seed.values()))[0].part("test")[0]["subject"].nunique(),
            "metrics": {metric: estimator.estimate(metric, draws[metric]) for metric in metrics},
        }
    return figures


def _may_share_people(job: Job, cohort: Cohort) -> bool:
    return job.settings.split == "example" or cohort.people.origin == "unknown"


def _is_the_papers(cohort: Cohort, marks: Mapping[str, Any]) -> bool:
    files = cohort.files
    known = {
        "files": len(files),
        "subjects": files["subject"].nunique(),
        "classes": len(cohort.classes),
        "family": cohort.family,
    }
    return not cohort.synthetic and all(known.get(name) == value for name, value in marks.items())


def _chance_spread(row: RowResults) -> list[float] | None:
    ranges: list[Any] = [
        (o.fairness() or {}).get("shuffled_std_points") for pooled in row.pooled.values() for o in pooled
    ]
    return np.mean(ranges, 0).tolist() if ranges and all(ranges) else None


def _mean_curves(results: Sequence[Result]) -> dict[str, list[float]]:
    rounds = pd.DataFrame([row for result in results if result.chosen for row in result.history])
    if rounds.empty:
        return {}
    means = rounds.filter(["round", "train_loss", "validation_loss"]).astype(float).groupby("round").mean()
    return means.dropna(axis=1).reset_index().to_dict("list")
