"""Classification metrics under any weighting of the subjects, which is what a bootstrap needs."""

import numpy as np
import pandas as pd
import scipy.sparse


class Scores:
    """Predictions grouped by subject. Class 0 is the healthy one, and the likeliest class is predicted.

    With two classes, precision, recall, specificity and F1 are those of the disease. With more, they are means
    over the classes present, each against the rest. The AUC is always any disease against none.

    `models` says which model made each prediction, if several did. Their scores are not on one scale, so the AUC
    then counts only the pairs of a patient and a control that one model scored. `ranks` orders the predictions for
    the AUC, in place of their probability of disease.
    """

    def __init__(
        self,
        targets: np.ndarray,
        probabilities: np.ndarray,
        subjects: np.ndarray,
        models: np.ndarray | None = None,
        ranks: np.ndarray | None = None,
    ) -> None:
        self.subjects, first, subject = np.unique(subjects, return_index=True, return_inverse=True)
        self.subject_targets, self._present = np.zeros(len(first), int), np.unique(targets)
        np.maximum.at(self.subject_targets, subject, targets)
        classes = probabilities.shape[1]
        self._confusion = np.zeros((len(first), classes, classes))
        np.add.at(self._confusion, (subject, targets, probabilities.argmax(1)), 1)
        self._averaged = np.array([1]) if classes == 2 else self._present
        # Summed, not 1 - p(healthy), which would round the smallest scores into ties.
        ranks = probabilities[:, 1:].sum(1, dtype=np.float64) if ranks is None else ranks
        score = np.unique(ranks, return_inverse=True)[1]
        model = 0 if models is None else np.unique(models, return_inverse=True)[1]
        levels, level = np.unique(model * len(targets) + score, return_inverse=True)
        self._model_starts = np.unique(levels // len(targets), return_index=True)[1]
        self._healthy_levels, self._disease_levels = (
            scipy.sparse.csr_matrix((members.astype(float), (level, subject)), (len(levels), len(first)))
            for members in (targets == 0, targets > 0)
        )

    def confusion(self) -> np.ndarray:
        """Counts, with a row for each true class and a column for each predicted one."""
        return self._confusion.sum(0).astype(int)

    def point(self) -> dict[str, float | None]:
        """Each metric, or None where the data cannot give it."""
        values = self.weighted(np.ones((1, len(self.subject_targets))))
        return {name: None if np.isnan(value[0]) else float(value[0]) for name, value in values.items()}

    def weighted(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Each metric for each row of `weights`, which has a column a subject."""
        confusion = np.tensordot(weights, self._confusion, 1)
        correct, actual, predicted = confusion.diagonal(axis1=1, axis2=2), confusion.sum(2), confusion.sum(1)
        total, averaged = actual.sum(1, keepdims=True), self._averaged
        ranked_right = pairs = np.zeros(len(weights))
        for healthy, disease in self._levels_by_model(weights):
            ranked_right = ranked_right + (disease * (healthy.cumsum(0) - healthy / 2)).sum(0)
            pairs = pairs + healthy.sum(0) * disease.sum(0)
        with np.errstate(divide="ignore", invalid="ignore"):
            recall = correct / actual
            return {
                "accuracy": correct.sum(1) / total[:, 0],
                "balanced_accuracy": recall[:, self._present].mean(1),
                "precision": np.nan_to_num(correct / predicted)[:, averaged].mean(1),
                "recall": recall[:, averaged].mean(1),
                "specificity": (1 - (predicted - correct) / (total - actual))[:, averaged].mean(1),
                "f1": (2 * correct / (actual + predicted))[:, averaged].mean(1),
                "auc": ranked_right / pairs,
            }

    def sizes(self) -> dict[str, float]:
        """How many subjects each metric rests on."""
        actual, predicted = (np.count_nonzero(self._confusion.sum(axis), 0) for axis in (2, 1))
        return metric_sizes(actual, predicted, len(self.subjects))

    def roc(self) -> tuple[np.ndarray, np.ndarray]:
        """The false and the true positive rates of a curve whose area is the AUC: the mean of the models' curves."""
        steps = []
        for healthy, disease in self._levels_by_model(np.ones((1, len(self.subjects)))):
            # A level's patients are found while its controls are, from the highest score down.
            controls, patients = healthy[::-1, 0], disease[::-1, 0]
            if controls.any():
                ends = controls.cumsum() / controls.sum()
                steps.append(np.stack([ends - controls / controls.sum(), ends, patients * controls.sum()], 1))
        starts, ends, rises = np.concatenate(steps).round(12).T
        knots = np.unique([0, *starts, *ends])
        first, last, tied = np.searchsorted(knots, starts), np.searchsorted(knots, ends), starts < ends
        jumps, slopes = np.bincount(first[~tied], rises[~tied], len(knots)), rises[tied] / (ends - starts)[tied]
        slope = (np.bincount(first[tied], slopes, len(knots)) - np.bincount(last[tied], slopes, len(knots))).cumsum()
        heights = np.stack([np.r_[0, slope[:-1] * np.diff(knots)], jumps], 1).cumsum()
        return knots.repeat(2), heights / heights[-1]

    def _levels_by_model(self, weights: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """The weight of controls and of patients at each score, from the lowest up."""
        sides = (levels @ weights.T for levels in (self._healthy_levels, self._disease_levels))
        return list(zip(*(np.split(side, self._model_starts[1:]) for side in sides), strict=True))


def metric_sizes(actual: np.ndarray, predicted: np.ndarray, everyone: int) -> dict[str, float]:
    """From the subjects who have, and are given, each class. A mean over classes is as uncertain as its smallest."""
    averaged = np.array([1]) if len(actual) == 2 else np.flatnonzero(actual)

    def of_mean(counts: np.ndarray) -> float:
        return len(counts) ** 2 / (1 / np.maximum(counts, 0.1)).sum()

    return {
        "accuracy": everyone,
        "balanced_accuracy": of_mean(actual[actual > 0]),
        "precision": of_mean(predicted[averaged]),
        "recall": of_mean(actual[averaged]),
        "specificity": min(of_mean(everyone - actual[averaged]), everyone),
        "f1": of_mean(actual[averaged]),
        "auc": max(min(actual[0], actual[1:].sum()), 1),
    }


def find_constant_prediction(confusion: np.ndarray | list[list[int]]) -> int | None:
    """Returns the class that is predicted for everyone in `confusion`, by [true, predicted], or None.

    One subject, or a test set of one class that is predicted correctly, does not show a constant model.
    """
    counts = np.asarray(confusion)
    predicted_classes = np.flatnonzero(counts.sum(0))
    if len(predicted_classes) != 1 or counts.sum() == 1 or counts.trace() == counts.sum():
        return None
    return int(predicted_classes[0])


def mean_by(groups: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The position of each group's first member, and the group's mean row of `values`."""
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    sums = np.zeros((len(first), values.shape[1]))
    np.add.at(sums, group, values)
    return first, sums / np.bincount(group)[:, None]


def scores_of(rows: pd.DataFrame, probabilities: np.ndarray) -> Scores:
    """`rows` has a `subject` and a `target` for each prediction, and a `model` if there are several."""
    models = rows["model"].to_numpy() if "model" in rows else None
    return Scores(rows["target"].to_numpy(), probabilities, rows["subject"].to_numpy(), models)


def case_numbers(rows: pd.DataFrame) -> np.ndarray:
    """The same number for the rows of one `subject` with one `target`."""
    return rows.groupby(["subject", "target"]).ngroup().to_numpy()


def per_subject(examples: pd.DataFrame, probabilities: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    """One prediction for each diagnosis that a subject has had: the mean probability of its examples."""
    first, means = mean_by(case_numbers(examples), probabilities)
    return examples.iloc[first], means


def any_disease(rows: pd.DataFrame, probabilities: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    """The same predictions with all diseases as one class."""
    merged = np.stack([probabilities[:, 0], probabilities[:, 1:].sum(1)], 1)
    return rows.assign(target=rows["target"].gt(0).astype(int)), merged


def cross_entropy(targets: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return -np.log(np.maximum(probabilities[np.arange(len(targets)), targets], 1e-7))
