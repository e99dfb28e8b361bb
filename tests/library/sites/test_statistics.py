"""Metrics from sums, against the same metrics from all predictions, and what is withheld."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks.summed import PlaintextConsortium, generate_cohort
from tff_ad.metrics.held_out import held_out_figures
from tff_ad.sites import census, planning, scoring
from tff_ad.sites.refusals import Refusal


def describe_test(files, probabilities, classes="CN,AD"):
    consortium = PlaintextConsortium(files, probabilities, classes)
    return consortium.call(scoring.describe_test, 1.0)


def set_scores(scores):
    return np.stack([1 - np.array(scores), scores], 1)


@pytest.mark.parametrize("classes", ["CN,AD", "CN,MCI,AD"])
def test_metrics_and_intervals_agree_with_those_from_all_predictions(classes):
    files, probabilities = generate_cohort(np.arange(300) % len(classes.split(",")))
    actual = describe_test(files, probabilities, classes)["test"]
    expected = held_out_figures(classes.split(","), files, probabilities)
    reference_auc = roc_auc_score(files["target"] > 0, 1 - probabilities[:, 0])
    assert actual["example"]["auc"] == pytest.approx(reference_auc, abs=1e-3)
    for level in ("subject", "example"):
        assert actual[level]["confusion"] == expected[level]["confusion"]
        for metric, interval in expected[level]["intervals"].items():
            assert actual[level][metric] == pytest.approx(expected[level][metric], abs=1e-3)
            assert actual[level]["intervals"][metric] == pytest.approx(interval, abs=0.01)
    for name, metrics in expected["subject"]["auc_by_disease"].items():
        assert actual["subject"]["auc_by_disease"][name]["interval"] == pytest.approx(metrics["interval"], abs=0.01)
    roc = actual["subject"]["roc"]
    area = np.trapz(roc["true_positive_rate"], roc["false_positive_rate"])
    assert area == pytest.approx(expected["subject"]["auc"], abs=0.02)


def test_rare_disease_is_merged_and_too_few_patients_are_refused():
    test = describe_test(*generate_cohort(np.array([0] * 20 + [1] * 20 + [2] * 2)), "CN,MCI,AD")["test"]
    assert (test["subjects_by_class"], test["subject"]["auc_by_disease"]) == ({"CN": 20, "disease": 22}, {})
    consortium = PlaintextConsortium(*generate_cohort(np.array([0] * 20 + [1] * 4)), "CN,AD")
    with pytest.raises(Refusal, match="under 5 controls or patients"):
        consortium.call(planning.plan_releases)


def test_calibration_bins_hold_every_subject():
    files, _ = generate_cohort(np.arange(60) % 2, example_count=1)
    calibration = describe_test(files, set_scores([0.1] * 29 + [0.3] + [0.9] * 30))["test"]["subject"]["calibration"]
    assert calibration["subjects"] == [30, 30]


def test_metrics_at_the_threshold_are_withheld_if_one_side_is_small():
    files, _ = generate_cohort(np.arange(39) % 2, example_count=1)
    result = describe_test(files, set_scores([0.45] * 38 + [0.9]))
    metrics = result["test"]["subject"]
    withheld = ("accuracy", "recall", "specificity", "precision", "confusion", "calibration", "roc")
    assert [metrics[name] for name in withheld] == [None] * len(withheld)
    assert metrics["intervals"]["recall"] is None and metrics["auc"] is not None
    assert [group["sensitivity"] for group in result["groups"]["sex"]["groups"].values()] == [None, None]


def test_no_small_group_follows_by_subtraction():
    files, probabilities = generate_cohort(np.arange(200) % 2, example_count=1)
    bands = ["under 65"] * 120 + ["65 to 74"] * 74 + ["75 and over"] * 6
    groups = describe_test(files.assign(age_band=bands), probabilities)["groups"]
    assert list(groups["age"]["groups"]) == ["under 65"]
    bands = ["under 65"] * 120 + ["65 to 74"] * 40 + ["75 and over"] * 40
    groups = describe_test(files.assign(age_band=bands), probabilities)["groups"]
    assert len(groups["age"]["groups"]) == 3


def test_confounds_are_found_from_counts():
    files, probabilities = generate_cohort(np.arange(120) % 2, example_count=1)
    noise = np.random.default_rng(0).normal(size=(120, 6))
    room = noise + np.outer(files["target"], [0, 0, 2, 0, 0, 0])
    traits = {"noise": noise, "room": room, "rate": np.where(files["target"], 44100, 16000)}
    checks = PlaintextConsortium(files, probabilities, "CN,AD", traits).call(census.check_confounds)
    assert [checks[name]["predicts"] for name in (*traits, "site")] == [False, True, True, False]
    assert checks["rate"]["auc"] == 1
    files["site"] = files["site"].mask((files["target"] == 1) & (files.index < 40), "d")
    assert PlaintextConsortium(files, probabilities, "CN,AD").call(census.check_confounds)["site"]["predicts"]
