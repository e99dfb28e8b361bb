import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from tff_ad.metrics.classification import Scores, per_subject, scores_of
from tff_ad.metrics.fairness import client_fairness
from tff_ad.metrics.held_out import held_out_figures
from tff_ad.metrics.intervals import intervals, shared_training_inflation


@given(st.integers(2, 4), st.integers(0, 10_000))
def test_weighted_metrics_match_scikit_learn(classes, seed):
    generator = np.random.default_rng(seed)
    subjects = generator.permutation(np.repeat(np.arange(12), 3))
    targets, counts = subjects % classes, generator.integers(1, 4, 12)
    # Eighths, so that scores tie.
    probabilities = generator.multinomial(8, np.ones(classes) / classes, 36) / 8
    truth = {"y_true": targets, "y_pred": probabilities.argmax(1), "sample_weight": counts[subjects]}
    averaged = {**truth, "average": "binary" if classes == 2 else "macro", "zero_division": 0}
    against_rest = metrics.multilabel_confusion_matrix(**truth)[int(classes == 2) :]
    expected = {
        "accuracy": metrics.accuracy_score(**truth),
        "balanced_accuracy": metrics.balanced_accuracy_score(**truth),
        "precision": metrics.precision_score(**averaged),
        "recall": metrics.recall_score(**averaged),
        "specificity": np.mean(against_rest[:, 0, 0] / against_rest[:, 0].sum(1)),
        "f1": metrics.f1_score(**averaged),
        "auc": metrics.roc_auc_score(targets > 0, 1 - probabilities[:, 0], sample_weight=counts[subjects]),
    }
    actual = Scores(targets, probabilities, subjects).weighted(counts[None])
    assert {name: value[0] for name, value in actual.items()} == pytest.approx(expected)


def binary(disease):
    return np.stack([1 - np.asarray(disease), disease], 1)


def test_subject_is_judged_by_mean_probability_not_by_vote():
    rows = pd.DataFrame({"target": [1, 1, 1, 0], "subject": list("aaab")})
    scores = scores_of(*per_subject(rows, binary([0.4, 0.4, 1, 0.1])))
    assert scores.confusion().tolist() == [[1, 0], [0, 1]]


def test_metrics_that_one_class_cannot_give_are_none():
    scores = Scores(np.zeros(3, int), binary([0.1, 0.2, 0.9]), np.arange(3))
    assert (scores.point()["auc"], scores.point()["recall"], intervals(scores)["auc"]) == (None, None, None)


def test_interval_has_the_binomial_width_and_copies_of_a_subject_do_not_narrow_it():
    targets = np.arange(200) % 2
    probabilities = binary(np.where(np.arange(200) < 140, targets, 1 - targets))
    alone = intervals(Scores(targets, probabilities, np.arange(200)))
    copied = intervals(Scores(*(np.repeat(a, 30, 0) for a in (targets, probabilities, np.arange(200)))))
    margin = 1.96 * np.sqrt(0.7 * 0.3 / 200)
    assert alone["accuracy"] == pytest.approx([0.7 - margin, 0.7 + margin], abs=0.01)
    assert copied["accuracy"] == pytest.approx(alone["accuracy"])


def test_perfect_score_on_ten_people_is_not_called_certain():
    targets = np.arange(10) % 2
    found = intervals(Scores(targets, binary(targets), np.arange(10)))
    assert found["accuracy"] == pytest.approx([0.7225, 1], abs=1e-4)
    assert found["auc"][0] < 0.6


def test_fairness_figures_and_the_spread_that_chance_gives():
    clients = np.repeat(np.arange(20), 20)
    correct = np.tile(np.arange(20), 20) < clients
    figures = client_fairness(correct, clients, np.arange(400))
    assert [figures[name] for name in ("mean", "worst_10", "best_10")] == pytest.approx([0.475, 0.025, 0.925])
    assert figures["std_points"] == pytest.approx(np.arange(0, 100, 5).std())
    low, high = figures["shuffled_std_points"]
    assert low < 100 * np.sqrt(0.475 * 0.525 / 20) < high < figures["std_points"]
    assert len(figures["accuracy_by_client"]) == 20


@given(st.integers(1, 4), st.integers(0, 10_000))
def test_auc_and_roc_rank_within_each_models_subjects(count, seed):
    generator = np.random.default_rng(seed)
    models, targets = np.sort(np.arange(40) % count), np.arange(40) % 2 * (np.arange(40) > 3)
    disease = (generator.integers(6, size=40) + targets + 8 * models) / 32
    own = [(targets[models == model], disease[models == model]) for model in range(count)]
    expected = np.average([metrics.roc_auc_score(*o) for o in own], weights=[t.sum() * (1 - t).sum() for t, _ in own])
    scores = Scores(targets, binary(disease), np.arange(40), models)
    assert (scores.point()["auc"], metrics.auc(*scores.roc())) == pytest.approx((expected, expected))


def test_each_disease_is_ranked_against_health_alone():
    probabilities = np.random.default_rng(0).dirichlet(np.ones(3), 60)
    rows = pd.DataFrame({"subject": range(60), "target": np.arange(60) % 3})
    found = held_out_figures("abc", rows, probabilities)["subject"]["auc_by_disease"]
    kept = rows["target"] != 1
    expected = metrics.roc_auc_score(rows["target"][kept], (probabilities[:, 2] / probabilities[:, 0])[kept])
    assert (list(found), found["c"]["auc"]) == (["b", "c"], pytest.approx(expected))


def test_inflation_is_nadeau_and_bengios():
    folds = [range(start, 100, 5) for start in range(5)]
    others = [range(start, start + 20) for start in range(0, 100, 20)]
    assert shared_training_inflation(folds, 100) == pytest.approx((1 / 5 + 20 / 80) / (1 / 5))
    assert shared_training_inflation(folds + others, 100) == shared_training_inflation(folds, 100)
    assert shared_training_inflation(folds[:1] * 3, 100) == 1
