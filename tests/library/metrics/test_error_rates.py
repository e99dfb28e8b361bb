"""A quick, seeded part of `python -m benchmarks error_rates`. The bounds allow for the few trials."""

import pytest

from benchmarks.error_rates import SCENARIOS, rates


@pytest.mark.parametrize(
    ("scenario", "trials"),
    [
        ("one_run sizes=(20, 20) effect=2.5", 100),
        ("group_gap groups=10 size=40 gap=0", 30),
        ("study effect=0 folds=5 features=1", 100),
        ("noisy_seeds seeds=5 effect=0", 30),
        ("confounds subjects=30", 40),
        ("uneven_loss effect=0", 50),
    ],
)
@pytest.mark.long
def test_intervals_hold_and_verdicts_are_rarely_false(scenario, trials):
    found = rates(SCENARIOS[scenario], trials).reindex(columns=["covers", "false"])
    assert found.notna().any().any()
    assert not (found["covers"] < 89).any()
    assert not (found["false"] > 11).any()


@pytest.mark.parametrize(
    ("scenario", "verdict"),
    [
        ("study effect=1.5 folds=5 features=1", "difference in subject.auc"),
        ("group_gap groups=2 size=40 gap=1.5", "gap in auc"),
        ("confounds subjects=100 planted=duration", "duration confounded"),
    ],
)
def test_real_effects_are_found(scenario, verdict):
    assert rates(SCENARIOS[scenario], 15).loc[verdict, "power"] >= 60
