"""How well things other than the disease predict the label, across subjects."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold

from tff_ad.metrics.classification import Scores
from tff_ad.metrics.intervals import intervals, shared_training_inflation

CONFOUNDED, RULED_OUT, NOT_SHOWN = "confounded", "ruled out", "not shown"
_FOLDS = 5
# The chance that any of a cohort's checks raises a false alarm.
FALSE_ALARMS = 0.05
_STRONG_AUC = 0.7
_MOST_CATEGORIES = 12
CATEGORY_TEST = "chi-squared and exact tests"
_MEASURE_TEST = "F tests on ranks"


@dataclasses.dataclass(frozen=True)
class Confound:
    """`values` has a row for each subject of whom it is known. Categories have a column each, with 0 or 1."""

    values: pd.DataFrame
    categorical: bool = False


def confounds_of(files: pd.DataFrame, traits: Mapping[str, np.ndarray]) -> dict[str, Confound]:
    """Each of the task's traits, and site, sex and age. A trait with few values, like a sample rate, is a category."""
    found, subjects = {}, files["subject"]
    for name, array in traits.items():
        rows = array.reshape(len(files), -1)
        kinds, kind = np.unique(rows, axis=0, return_inverse=True)
        few = len(kinds) <= min(_MOST_CATEGORIES, subjects.nunique() / 3)
        means = pd.DataFrame(rows, files.index, dtype=float).groupby(subjects).mean()
        found[name] = _categories(pd.Series(kind, files.index), subjects) if few else Confound(means)
    for name in ("site", "sex"):
        found[name] = _categories(files[name][files[name] != ""], subjects)
    aged = files[files["age"] != ""]
    return found | {"age": Confound(aged[["age"]].astype(float).groupby(aged["subject"]).mean())}


def check_confounds(
    files: pd.DataFrame, traits: Mapping[str, np.ndarray], symptoms: Collection[str] = ()
) -> dict[str, dict[str, Any]]:
    """For each confound: its AUC, its verdict and the statistics that decided that, or why it cannot be checked.

    `symptoms` names the traits that the disease itself may change.
    """
    worst, ill = at_worst_diagnosis(files), ever_ill(files)
    confounds = confounds_of(files[worst], {name: array[worst] for name, array in traits.items()})
    varied = sum(len(confound.values.drop_duplicates()) > 1 for confound in confounds.values())
    checks = {
        name: _check(confound, ill[confound.values.index].to_numpy(), FALSE_ALARMS / max(varied, 1))
        for name, confound in confounds.items()
    }
    return {name: check | ({"may_be_a_symptom": True} if name in symptoms else {}) for name, check in checks.items()}


def at_worst_diagnosis(files: pd.DataFrame) -> np.ndarray:
    """Marks the files under which each person counts, so that they count once."""
    return files["target"].eq(files.groupby("subject")["target"].transform("max")).to_numpy()


def ever_ill(files: pd.DataFrame) -> pd.Series:
    """By subject."""
    return files["target"].gt(0).groupby(files["subject"]).any()


def check_counts(table: np.ndarray, most_p: float) -> dict[str, Any]:
    """A check from counts by [column, bin, ill]. The strongest column decides, at a level that allows for that."""

    def subjects(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bins, ill = np.unravel_index(np.arange(counts.size).repeat(counts.ravel()), counts.shape)
        return pd.get_dummies(bins, dtype=float).to_numpy(), ill > 0

    varied = [counts for counts in table if np.count_nonzero(counts.sum(1)) > 1]
    members, ill = subjects(min(varied, key=lambda counts: _p_of_categories(*subjects(counts)), default=table[0]))
    check = _check(Confound(pd.DataFrame(members), categorical=True), ill, most_p / max(len(varied), 1))
    # Columns that are each weak may be strong together.
    if len(varied) > 1 and not check.get("predicts", True):
        return check | {"verdict": NOT_SHOWN, "auc_bound": None}
    return check


def category_tests(sizes: Any, patients: Any, everyone: int, all_patients: int) -> tuple[Any, Any]:
    """For categories of these sizes: each one's term of a chi-square statistic, and its exact two-sided p."""
    share = all_patients / everyone
    terms = (patients - share * sizes) ** 2 / sizes / (share * (1 - share) * everyone / (everyone - 1))
    chance = scipy.stats.hypergeom(everyone, all_patients, sizes)
    return terms, 2 * np.minimum(chance.cdf(patients), chance.sf(patients - 1))


def logistic_probabilities(values: np.ndarray, targets: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """Fits a logistic regression on standardised `values` and their squares, and applies it to `unseen`.

    The squares let it find patients who lie on both sides of the controls.
    """
    centre, spread = values.mean(0), values.std(0) + 1e-6
    curved = ~np.isin(values, (0, 1)).all(0)

    def expanded(rows: np.ndarray) -> np.ndarray:
        standard = (rows - centre) / spread
        return np.concatenate([standard, standard[:, curved].clip(-3, 3) ** 2 / 2], 1)

    model = LogisticRegression(max_iter=1000, class_weight="balanced").fit(expanded(values), targets)
    return model.predict_proba(expanded(unseen))


def _categories(values: pd.Series, subjects: pd.Series) -> Confound:
    """A subject whose files differ is of another category than those whose files agree."""
    pairs = pd.DataFrame({"subject": subjects[values.index], "value": values.astype(str) + "\n"}).drop_duplicates()
    return Confound(pd.get_dummies(pairs.sort_values("value").groupby("subject")["value"].sum(), dtype=float), True)


def _check(confound: Confound, ill: np.ndarray, most_p: float) -> dict[str, Any]:
    values = confound.values.to_numpy(float)
    if not len(values):
        return {"not_checkable": "not in the data"}
    if min(ill.sum(), (~ill).sum()) < _FOLDS:
        return {"not_checkable": f"known for under {_FOLDS} subjects on one side"}
    if not np.ptp(values, 0).any():
        chance = {"auc": 0.5, "interval": [0.5, 0.5], "subjects": len(ill)}
        return chance | {"predicts": False, "verdict": RULED_OUT, "is_constant": True}
    probabilities, folds = np.zeros((len(ill), 2)), np.zeros(len(ill), int)
    splits = list(StratifiedKFold(_FOLDS, shuffle=True, random_state=0).split(values, ill))
    for fold, (fit, held) in enumerate(splits):
        probabilities[held], folds[held] = logistic_probabilities(values[fit], ill[fit], values[held]), fold
    scores = Scores(ill.astype(int), probabilities, np.arange(len(ill)), folds)
    interval: Any = intervals(scores, shared_training_inflation([held for _, held in splits], len(ill)))["auc"]
    # The verdict has a test of its own. A site with only patients biases a model, yet may leave the AUC near chance.
    p_value = min(float((_p_of_categories if confound.categorical else _p_of_measures)(values, ill)), 1.0)
    predicts = p_value < most_p
    auc: Any = scores.point()["auc"]
    # An AUC below chance is only noise, and rules out no more than one at chance would.
    auc_bound = min(interval[1] + max(0.5 - auc, 0), 1.0)
    return {
        "auc": auc,
        "interval": interval,
        "subjects": len(ill),
        "predicts": predicts,
        "verdict": CONFOUNDED if predicts else RULED_OUT if auc_bound < _STRONG_AUC else NOT_SHOWN,
        "test": CATEGORY_TEST if confound.categorical else _MEASURE_TEST,
        "p_value": p_value,
        "significance_level": most_p,
        "auc_bound": auc_bound,
        "auc_limit": _STRONG_AUC,
    }


def _p_of_categories(members: np.ndarray, ill: np.ndarray) -> float:
    """The smaller of two tests, doubled: of all the categories together, and of the most extreme one (exact)."""
    sizes = members.sum(0)
    terms, exact = category_tests(sizes, ill @ members, len(ill), ill.sum())
    together, extreme = scipy.stats.chi2.sf(terms.sum(), len(sizes) - 1), exact.min()
    return extreme if len(sizes) == 2 else 2 * min(together, extreme * len(sizes))


def _p_of_measures(values: np.ndarray, ill: np.ndarray) -> float:
    """The smaller of two F tests on the ranks, doubled: of a shift, and of a difference in spread."""
    ranks = scipy.stats.rankdata(values, axis=0) - (len(ill) + 1) / 2

    def p_of(columns: np.ndarray) -> float:
        axes, strengths, _ = np.linalg.svd(columns - columns.mean(0), full_matrices=False)
        axes = axes[:, strengths > 1e-6][:, : len(ill) // 4]
        if not (count := axes.shape[1]):
            return 1.0
        explained, freedom = (((ill - ill.mean()) @ axes) ** 2).sum() / (ill.var() * len(ill)), len(ill) - count - 1
        return scipy.stats.f.sf(explained / count / max(1 - explained, 1e-12) * freedom, count, freedom)

    return 2 * min(p_of(ranks), p_of(np.abs(ranks)))
