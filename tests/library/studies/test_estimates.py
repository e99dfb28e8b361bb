import numpy as np
import pandas as pd
import pytest
import scipy.stats

from tff_ad.runs.outcome import Outcome
from tff_ad.studies.estimates import Estimator

FILES = pd.DataFrame({"subject": np.arange(200), "target": np.arange(200) % 2, "sex": ["f", "f", "m", "m"] * 50})
ESTIMATOR = Estimator(FILES)


def draws(wrong, metric="subject.accuracy"):
    predicted = FILES["target"] ^ FILES["subject"].isin(wrong).astype(int)
    examples = FILES.assign(file=FILES.index, test=True, measured=True, client=FILES.index // 20)
    return ESTIMATOR.draws(metric, [Outcome(examples, np.eye(2)[predicted], pd.DataFrame())])


def test_interval_is_the_binomial_one_however_often_a_seed_repeats():
    for seeds in (1, 10):
        found = ESTIMATOR.estimate("subject.accuracy", dict.fromkeys(range(seeds), draws(range(40))))
        assert found["interval"] == pytest.approx(
            scipy.stats.binomtest(160, 200).proportion_ci(method="wilson"), abs=0.005
        )


def paired_difference(*arguments):
    return ESTIMATOR.difference("subject.accuracy", *arguments)


def test_pairing_finds_a_small_gain_and_many_comparisons_or_disagreeing_seeds_hide_it():
    better, worse = {0: draws(range(40)), 1: draws(range(40))}, {0: draws(range(48)), 1: draws(range(48))}
    found = paired_difference(better, worse, 1)
    assert (found["mean"], found["verdict"]) == (pytest.approx(0.04), "higher")
    assert found["interval"][1] - 0.04 == pytest.approx(1.96 * np.sqrt(0.04 * 0.96 / 200), abs=0.004)
    assert paired_difference(better, worse, 50)["verdict"] == "inconclusive"
    assert paired_difference(better, {0: draws(range(80)), 1: draws(range(20))}, 1)["verdict"] == "inconclusive"


def test_client_and_group_figures():
    assert draws(range(10), "fairness.worst_10").values[0] == 0.5
    assert draws(range(10), "fairness.std_points").values[0] == pytest.approx(np.std([50] + [100] * 9))
    assert draws([0, 1, 4, 2], "worst_group.sex").values[0] == 0.97
