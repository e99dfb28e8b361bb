import numpy as np
import pandas as pd
import pytest
import scipy.special
import sklearn.metrics

from tff_ad.metrics.groups import group_figures
from tff_ad.metrics.validation import TEMPERATURES, best_temperature, example_sums, subject_sums, validation_figures
from tff_ad.models.inference import tempered


def test_groups_have_sizes_gaps_and_a_mark_when_small():
    sexes = np.repeat(["female", "male", "other", ""], [20, 20, 4, 2])
    files = pd.DataFrame(
        {"subject": range(46), "target": np.arange(46) % 2, "sex": sexes, "site": "", "age_band": "65 to 74"}
    )
    predicted = np.where(files.index.isin([21, 23, 25, 41, 43]), 0, files["target"])
    found = group_figures(files, files.assign(file=files.index), np.eye(2)[predicted])
    assert {column: list(found[column]["groups"]) for column in found} == {
        "sex": ["female", "male", "other"],
        "age": ["65 to 74"],
    }
    men, others = (found["sex"]["groups"][name] for name in ("male", "other"))
    assert (men["patients"], men["sensitivity"], men["specificity"], men["auc"]) == (10, 0.7, 1, 0.85)
    assert (men["too_small_to_judge"], others["too_small_to_judge"]) == (False, True)
    gap = found["sex"]["gaps"]["sensitivity"]
    assert (gap["gap"], gap["worst"]) == (pytest.approx(0.3), "male")
    assert gap["interval"][0] == 0 < gap["interval"][1]


@pytest.mark.parametrize("overconfidence", [0.5, 1, 3])
def test_temperature_undoes_overconfidence(overconfidence):
    generator = np.random.default_rng(0)
    logits = generator.normal(0, 1.5, 5000)
    targets = (generator.random(5000) < scipy.special.expit(logits)).astype(int)
    stated = scipy.special.expit(overconfidence * logits[:, None] * [-1, 1])
    subjects = np.arange(5000)
    sums = (subject_sums(subjects % 7, targets, np.asarray(tempered(stated, t)), subjects) for t in TEMPERATURES)
    assert best_temperature(sums) == pytest.approx(overconfidence, rel=0.12)


def test_sums_made_at_each_client_give_the_pooled_validation_figures():
    generator = np.random.default_rng(0)
    subjects = generator.integers(30, size=200)
    targets, clients, stated = subjects % 3, subjects % 4, generator.dirichlet(np.ones(3), 200)
    apart = [(clients[own], targets[own], stated[own], subjects[own]) for own in clients == np.arange(4)[:, None]]
    figures = validation_figures(
        np.concatenate([example_sums(*site[:3]) for site in apart]), np.concatenate([subject_sums(*s) for s in apart])
    )
    means = pd.DataFrame(stated).groupby(subjects).mean()
    assert list(figures.values()) == pytest.approx(
        [
            sklearn.metrics.log_loss(targets, stated),
            sklearn.metrics.log_loss(means.index % 3, means),
            max(sklearn.metrics.log_loss(site[1], site[2], labels=range(3)) for site in apart),
            sklearn.metrics.accuracy_score(targets, stated.argmax(1)),
            sklearn.metrics.accuracy_score(means.index % 3, means.idxmax(axis=1)),
        ]
    )
