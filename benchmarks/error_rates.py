"""Simulates every interval and verdict that tff-ad prints, through the code that prints it, where the truth is known.

Each scenario makes one trial. It returns, for each thing checked, whether the interval held the truth ("covers")
or whether the verdict was given ("false" under no effect, "power" under a real one).
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.special
import scipy.stats
from sklearn.linear_model import LogisticRegression

from tff_ad.cohorts.description import describe_losses
from tff_ad.metrics.classification import per_subject, scores_of
from tff_ad.metrics.confounds import RULED_OUT, check_confounds
from tff_ad.metrics.fairness import client_fairness
from tff_ad.metrics.groups import group_figures
from tff_ad.metrics.held_out import held_out_figures
from tff_ad.metrics.intervals import intervals
from tff_ad.privacy.audit import audit_scores, membership_guesses
from tff_ad.progress import track
from tff_ad.runs.outcome import Outcome
from tff_ad.studies.estimates import Estimator

Generator = np.random.Generator
Trial = Iterator[tuple[str, str, bool]]
_TRIALS_A_REPEAT = 200
_normal = scipy.stats.norm.cdf


def error_rates(_: Path, repeats: int) -> pd.DataFrame:
    """In percent: how often an interval covers the truth, and a verdict is given falsely or rightly (power)."""
    tables = {}
    for name, scenario in track(SCENARIOS.items(), "Scenarios", len(SCENARIOS)):
        # A run has so many intervals that, with few trials, one of them would fall short by chance.
        tables[name] = rates(scenario, _TRIALS_A_REPEAT * repeats * (3 if name.startswith("one_run") else 1))
    return pd.concat(tables).reindex(columns=["covers", "false", "power"])


def rates(scenario: Callable[[Generator], Trial], trials: int) -> pd.DataFrame:
    results = [result for trial in range(trials) for result in scenario(np.random.default_rng([7, trial]))]
    return 100 * pd.DataFrame(results).groupby([0, 1], sort=False)[2].mean().unstack().rename_axis(
        index=None, columns=None
    )


def one_run(generator: Generator, sizes: tuple[int, ...], effect: float, examples: int = 8) -> Trial:
    """A fixed model on new subjects."""
    classes = [str(number) for number in range(len(sizes))]
    found = held_out_figures(classes, *_predictions(generator, sizes, effect, examples))
    for (level, metric), truth in _truths(sizes, effect, examples).items():
        yield f"{level}.{metric}", "covers", _holds(found[level]["intervals"][metric], truth)
    for name, own in found["subject"]["auc_by_disease"].items():
        yield (
            "AUC of one disease",
            "covers",
            _holds(own["interval"], _disease_truth(len(sizes), effect, examples, name)),
        )
    yield "better than chance", _kind(effect), found["subject"]["intervals"]["auc"][0] > 0.5


def group_gap(generator: Generator, groups: int, size: int, gap: float) -> Trial:
    """One group is harder than the others by `gap` standard deviations."""
    targets, group = np.arange(groups * size) % 2, np.arange(groups * size) // size
    effects = np.where(group == 0, 1.5 - gap, 1.5)
    people = _people(targets).assign(site=group.astype(str))
    scores = effects * (targets - 0.5) + generator.normal(size=len(targets))
    found = group_figures(people, people, _binary(scores))["site"]
    for metric, scale in (("sensitivity", 2), ("specificity", 2), ("auc", 2**0.5)):
        best, worst = _normal(1.5 / scale), _normal((1.5 - gap) / scale)
        yield f"a group's {metric}", "covers", _holds(found["groups"]["0"]["intervals"][metric], worst)
        yield f"gap in {metric}", "covers", _holds(found["gaps"][metric]["interval"], best - worst)
        yield f"gap in {metric}", _kind(gap), found["gaps"][metric]["interval"][0] > 0


def study(generator: Generator, effect: float, folds: int, features: int, seeds: int = 1) -> Trial:
    """Two logistic regressions, of 100 subjects. Only the first one's hold the effect.

    The truth is the mean, over the models trained, of their figure on new people. With no folds, each seed splits anew.
    """
    targets = np.arange(100) % 2
    people, shifts = _people(targets), np.zeros((2, features))
    shifts[0, 0] = effect
    values = generator.normal(size=(2, 100, features)) + shifts[:, None] * (targets - 0.5)[:, None]
    deals = [(generator.permutation(50) % (folds or 5)).repeat(2) for _ in range(seeds)]
    estimator, outcomes, truths = Estimator(people), [], []
    for own, shift in zip(values, shifts, strict=True):
        fits = [[_fit(own, shift, people, deal == fold) for fold in range(folds or 1)] for deal in deals]
        outcomes.append([Outcome.pooled([outcome for outcome, _ in fit]) for fit in fits])
        truths.append(pd.DataFrame([truth for fit in fits for _, truth in fit]).mean())
    for metric in truths[0].index:
        ours, theirs = ({seed: estimator.draws(metric, [o]) for seed, o in enumerate(row)} for row in outcomes)
        found: Any = estimator.estimate(metric, ours)
        difference: Any = estimator.difference(metric, ours, theirs, 1)
        yield metric, "covers", _holds(found["interval"], truths[0][metric])
        yield f"difference in {metric}", "covers", _holds(difference["interval"], truths[0][metric] - truths[1][metric])
        yield f"difference in {metric}", _kind(effect), difference["verdict"] != "inconclusive"


def noisy_seeds(generator: Generator, seeds: int, effect: float) -> Trial:
    """On one split, each seed gives a model of another quality. The truth is the mean over all seeds."""
    people = _people(np.arange(100) % 2)
    estimator, shared = Estimator(people), generator.normal(size=100)

    def row(mean: float) -> dict[int, Any]:
        scores = [generator.normal(mean, 0.2) * (people["target"] - 0.5) + 0.8 * shared for _ in range(seeds)]
        outcomes = [Outcome(people, _binary(own + generator.normal(0, 0.6, 100)), pd.DataFrame()) for own in scores]
        return {seed: estimator.draws("subject.auc", [outcome]) for seed, outcome in enumerate(outcomes)}

    truth = _normal((1 + effect) / 2.04**0.5) - _normal(1 / 2.04**0.5)
    difference: Any = estimator.difference("subject.auc", row(1 + effect), row(1), 1)
    yield "difference in subject.auc", "covers", _holds(difference["interval"], truth)
    yield "difference in subject.auc", _kind(effect), difference["verdict"] != "inconclusive"


_FAIRNESS = ("fairness.mean", "fairness.worst_10", "fairness.best_10", "fairness.std_points", "worst_group.site")


def fairness(generator: Generator, each: int, effect: float) -> Trial:
    """Ten clients, of which the first model serves three worse. The truth is a figure's mean at this size."""
    ours, theirs = (_served(generator, each, own) for own in (effect, 0))
    estimator = Estimator(ours.examples.drop_duplicates("subject").set_index("file"))
    for metric in _FAIRNESS[: 4 if each < 5 else 5]:
        draws = [{0: estimator.draws(metric, [outcome])} for outcome in (ours, theirs)]
        truths = [_fairness_truths(each, own)[metric] for own in (effect, 0)]
        found: Any = estimator.estimate(metric, draws[0])
        difference: Any = estimator.difference(metric, *draws, 1)
        yield metric, "covers", _holds(found["interval"], truths[0])
        yield f"difference in {metric}", "covers", _holds(difference["interval"], truths[0] - truths[1])
        if not effect or metric != "fairness.best_10":
            yield f"difference in {metric}", _kind(effect), difference["verdict"] != "inconclusive"
    rows = ours.examples
    spread = client_fairness(
        ours.probabilities.argmax(1) == rows["target"].to_numpy(), rows["client"].to_numpy(), rows["subject"].to_numpy()
    )
    yield "spread above chance", _kind(effect), spread["std_points"] > spread["shuffled_std_points"][1] + 1e-9


def audit(generator: Generator, effect: float, folds: int) -> Trial:
    """Being trained on lowers a subject's loss by `effect` standard deviations."""
    people, own = _people(np.arange(100) % 2), generator.normal(size=100)
    outcomes = []
    for fold in range(folds):
        tested = np.arange(100) // 2 % 5 == fold
        losses = 0.9 * own + generator.normal(0, 0.19**0.5, 100) - effect * ~tested
        guesses = membership_guesses(people.assign(trained_on=~tested), losses)
        outcomes.append(Outcome(people[tested], _binary(own[tested]), guesses))
    interval = intervals(audit_scores(outcomes[0].guesses))["auc"]
    if folds > 1:
        estimator = Estimator(people)
        found: Any = estimator.estimate("audit.auc", {0: estimator.draws("audit.auc", [Outcome.pooled(outcomes)])})
        interval = found["interval"]
    yield "audit.auc", "covers", _holds(interval, _normal(effect / 2**0.5))


def confounds(generator: Generator, subjects: int, planted: str = "") -> Trial:
    """Six checks, of which at most one has an effect."""
    ill = np.arange(subjects) % 2
    files = _people(ill).assign(
        site=generator.choice(list("abcd"), subjects),
        sex=generator.choice(list("fm"), subjects),
        age=(generator.normal(70, 8, subjects) + 8 * ill * (planted == "age")).astype(str),
    )
    traits = {
        "room": generator.normal(size=(subjects, 13)),
        "duration": generator.normal(size=subjects) * (1 + 2 * ill * (planted == "duration")),
        "rate": np.where(ill * (planted == "rate"), 44_100, generator.choice([16_000, 48_000], subjects)),
    }
    if planted == "site":
        files.loc[(ill == 1) & (np.arange(subjects) < 0.4 * subjects), "site"] = "patients only"
    found = check_confounds(files, traits)
    if not planted:
        yield "any confounded", "false", any(check["predicts"] for check in found.values())
        for name in ("site", "age", "room"):
            yield f"AUC of {name}", "covers", _holds(found[name]["interval"], 0.5)
            yield f"{name} ruled out", "power", found[name]["verdict"] == RULED_OUT
        return
    truth = {"age": _normal(2**-0.5), "duration": 2 / np.pi * np.arctan(3), "rate": 1, "site": 0.7}[planted]
    yield f"AUC of {planted}", "covers", _holds(found[planted]["interval"], truth)
    yield f"{planted} confounded", "power", found[planted]["predicts"]
    yield f"{planted} ruled out", "false", found[planted]["verdict"] == RULED_OUT


def uneven_loss(generator: Generator, effect: float) -> Trial:
    """A tenth of 100 subjects lose most of their five files, and `effect` more of the patients do."""
    ill = np.arange(100) % 2
    people = pd.DataFrame({"subject": np.arange(100).astype(str), "label": ill.astype(str), "site": list("abcd" * 25)})
    files = people.assign(site=generator.permutation(people["site"])).loc[np.arange(500) // 5]
    files = files.assign(path=range(500))
    lost = (generator.random(100) < 0.1 + effect * ill).repeat(5) & (generator.random(500) < 0.8)
    uneven = any(found["uneven"] for found in describe_losses(files[~lost], files[lost]).values())
    yield "uneven loss", _kind(effect), uneven


def _people(targets: np.ndarray) -> pd.DataFrame:
    rows = np.arange(len(targets))
    columns = {"subject": rows, "file": rows, "target": targets, "test": True, "measured": True, "client": ""}
    return pd.DataFrame(columns | dict.fromkeys(("site", "sex", "age", "age_band"), ""))


def _binary(scores: Any) -> np.ndarray:
    return scipy.special.expit(np.asarray(scores)[:, None] * [-1, 1])


def _predictions(
    generator: Generator, sizes: tuple[int, ...], effect: float, examples: int
) -> tuple[pd.DataFrame, np.ndarray]:
    """The true class's logit is higher by `effect`. A subject's examples share most of their noise."""
    targets = np.repeat(np.arange(len(sizes)), sizes)
    own = (effect * np.eye(len(sizes))[targets] + generator.normal(size=(len(targets), len(sizes)))).repeat(examples, 0)
    rows = _people(targets).loc[np.arange(len(targets)).repeat(examples)]
    return rows, scipy.special.softmax(own + generator.normal(0, 0.5, own.shape), 1)


@functools.cache
def _truths(sizes: tuple[int, ...], effect: float, examples: int) -> Mapping[tuple[str, str], Any]:
    many = tuple(size * (100_000 // sum(sizes)) for size in sizes)
    predictions = _predictions(np.random.default_rng(0), many, effect, examples)
    levels = {"example": predictions, "subject": per_subject(*predictions)}
    return {(level, name): value for level, own in levels.items() for name, value in scores_of(*own).point().items()}


@functools.cache
def _disease_truth(classes: int, effect: float, examples: int, name: str) -> float:
    rows, means = per_subject(*_predictions(np.random.default_rng(0), (20_000,) * classes, effect, examples))
    odds = pd.Series(means[:, int(name)] / means[:, 0]).groupby(rows["target"].to_numpy())
    return scipy.stats.mannwhitneyu(odds.get_group(int(name)), odds.get_group(0))[0] / 20_000**2


def _fit(
    features: np.ndarray, shift: np.ndarray, people: pd.DataFrame, tested: np.ndarray
) -> tuple[Outcome, dict[str, float]]:
    model = LogisticRegression().fit(features[~tested], people["target"][~tested])
    length = np.linalg.norm(model.coef_[0]) + 1e-12
    apart, offset = model.coef_[0] @ shift / length, model.intercept_[0] / length
    sensitivity, specificity = _normal(apart / 2 + offset), _normal(apart / 2 - offset)
    truths = {
        "subject.auc": _normal(apart / 2**0.5),
        "subject.accuracy": (sensitivity + specificity) / 2,
        "disease.sensitivity": sensitivity,
    }
    return Outcome(people[tested], model.predict_proba(features[tested]), pd.DataFrame()), truths


def _served(generator: Generator, each: int, effect: float) -> Outcome:
    clients = np.arange(10 * each) // each
    people = _people(np.arange(10 * each) % 2).assign(client=clients, site=(clients // 3).clip(0, 2).astype(str))
    rows = people.loc[people.index.repeat(8)]
    ease = (1.2 - effect * (clients < 3) + generator.normal(size=len(people))).repeat(8)
    right = ease + generator.normal(0, 0.7, len(rows)) > 0
    return Outcome(rows, np.eye(2)[np.where(right, rows["target"], 1 - rows["target"])], pd.DataFrame())


@functools.cache
def _fairness_truths(each: int, effect: float) -> Mapping[str, float]:
    generator = np.random.default_rng(0)
    outcomes = [_served(generator, each, effect) for _ in range(400)]
    estimator = Estimator(outcomes[0].examples.drop_duplicates("subject").set_index("file"))
    return {metric: np.mean([estimator.point(metric, own) or 0 for own in outcomes]) for metric in _FAIRNESS}


def _holds(interval: Any, truth: float) -> bool:
    return bool(interval[0] - 1e-9 <= truth <= interval[1] + 1e-9)


def _kind(effect: float) -> str:
    return "power" if effect else "false"


def _scenario(function: Callable[..., Trial], **given: Any) -> tuple[str, Callable[[Generator], Trial]]:
    name = " ".join([function.__name__, *(f"{key}={value}" for key, value in given.items())])
    return name, functools.partial(function, **given)


SCENARIOS = dict(
    [
        *(
            _scenario(one_run, sizes=sizes, effect=effect)
            for sizes in ((5, 5), (20, 20), (20, 14, 6))
            for effect in (0, 1, 2.5)
        ),
        *(_scenario(group_gap, groups=groups, size=40, gap=gap) for groups in (2, 4, 10) for gap in (0, 1.5)),
        *(
            _scenario(study, effect=effect, folds=folds, **more)
            for folds, more in (
                *((folds, {"features": features}) for folds in (5, 3) for features in (1, 10)),
                (5, {"features": 1, "seeds": 3}),
                (0, {"features": 1, "seeds": 5}),
            )
            for effect in (0, 1.5)
        ),
        *(_scenario(noisy_seeds, seeds=seeds, effect=effect) for seeds in (2, 5) for effect in (0, 1)),
        *(_scenario(fairness, each=each, effect=effect) for each in (2, 10) for effect in (0, 1.5)),
        *(_scenario(audit, effect=effect, folds=folds) for folds in (1, 5) for effect in (0, 1)),
        *(_scenario(confounds, subjects=subjects) for subjects in (30, 200)),
        *(_scenario(confounds, subjects=100, planted=name) for name in ("age", "duration", "site")),
        _scenario(confounds, subjects=30, planted="rate"),
        *(_scenario(uneven_loss, effect=effect) for effect in (0, 0.3)),
    ]
)
