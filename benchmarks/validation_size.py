"""How often tuning on few validation subjects harms a model. `python -m benchmarks.validation_size`

Each trial trains logistic regressions on synthetic Gaussian features, at rates that range from underfitting to
overfitting, and compares the expected log loss on new subjects with and without tuning.
"""

import numpy as np
import scipy.special
import scipy.stats

from tff_ad.metrics.validation import TEMPERATURES, best_temperature

TRIAL_COUNT = 3000
SUBJECTS_PER_SIDE = (1, 2, 3, 4, 5, 6, 8, 10, 15, 20, 30)
# An increase of the log loss by more than this counts as harm. A model at chance has a loss of 0.69.
HARM_THRESHOLD = 0.05
_FEATURE_COUNT = 30
_TRAINING_SUBJECTS_PER_SIDE = 50
_ROUND_COUNT = 20
_STEPS_PER_ROUND = 5
_RATE_FACTORS = np.array([1, 1 / 3, 3])
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(40)


def draw_subjects(generator: np.random.Generator, class_mean: np.ndarray, count: int) -> np.ndarray:
    """Returns `count` feature vectors around `class_mean`. A control's are negated, so every label is positive."""
    return class_mean + generator.normal(size=(count, _FEATURE_COUNT))


def train_candidates(features: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Returns the weights by [candidate, round, feature] of gradient descent on `features` at each of `rates`."""
    weights = np.zeros((len(rates), _FEATURE_COUNT))
    history = []
    for _ in range(_ROUND_COUNT):
        for _ in range(_STEPS_PER_ROUND):
            errors = scipy.special.expit(-weights @ features.T)
            weights = weights + rates[:, None] * (errors @ features) / len(features)
        history.append(weights)
    return np.stack(history, 1)


def compute_expected_loss(weights: np.ndarray, class_mean: np.ndarray) -> float:
    """Returns the log loss of `weights` on the population around `class_mean`, by quadrature."""
    margins = weights @ class_mean + np.linalg.norm(weights) * _NODES
    return float(np.logaddexp(0, -margins) @ _NODE_WEIGHTS / _NODE_WEIGHTS.sum())


def simulate_trial(generator: np.random.Generator) -> np.ndarray:
    """Returns the change of the loss by [validation size, (early stopping, calibration, choice of rate)]."""
    best_auc = generator.uniform(0.7, 0.95)
    class_mean = np.full(_FEATURE_COUNT, scipy.stats.norm.ppf(best_auc) / np.sqrt(2 * _FEATURE_COUNT))
    rate = 10 ** generator.uniform(-2.5, -0.5)
    training_features = draw_subjects(generator, class_mean, 2 * _TRAINING_SUBJECTS_PER_SIDE)
    weights = train_candidates(training_features, rate * _RATE_FACTORS)
    untuned = weights[0, -1]
    untuned_loss = compute_expected_loss(untuned, class_mean)
    changes = []
    for count in SUBJECTS_PER_SIDE:
        margins = weights @ draw_subjects(generator, class_mean, 2 * count).T
        losses = np.logaddexp(0, -margins).sum(2)
        losses_by_temperature = np.logaddexp(0, -margins[0, -1] / TEMPERATURES[:, None]).sum(1)
        temperature = best_temperature(np.array([[2 * count, loss, 0]]) for loss in losses_by_temperature)
        tuned = (weights[0, losses[0].argmin()], untuned / temperature, weights[losses[:, -1].argmin(), -1])
        changes.append([compute_expected_loss(candidate, class_mean) - untuned_loss for candidate in tuned])
    return np.array(changes)


def main() -> None:
    generator = np.random.default_rng(0)
    changes = np.array([simulate_trial(generator) for _ in range(TRIAL_COUNT)])
    print(f"Fraction of {TRIAL_COUNT} trials harmed, and mean change of the log loss")
    print("| controls, and patients | early stopping | calibration | choice of three rates |")
    for count, by_trial in zip(SUBJECTS_PER_SIDE, changes.swapaxes(0, 1), strict=True):
        cells = (f"{(column > HARM_THRESHOLD).mean():.1%}, {column.mean():+.3f}" for column in by_trial.T)
        print(f"| {count} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
