import re

import numpy as np
import pandas as pd

from tff_ad.metrics.confounds import check_confounds
from tff_ad.reports.caveats import confound_line, data_caveats


def people(count):
    """With ten files each. The first half are healthy."""
    generator = np.random.default_rng(0)
    columns = {"subject": range(count), "target": np.arange(count) // (count // 2), "sex": ""}
    columns |= {"age": generator.integers(60, 90, count).astype(str), "site": list("ab") * (count // 2)}
    return pd.DataFrame(columns).loc[np.arange(10 * count) // 10].reset_index(drop=True)


def confounded(checks):
    return {name for name, check in checks.items() if check.get("predicts")}


def test_categories_need_no_order_and_missing_confounds_are_listed():
    traits = {"rate": np.repeat([16_000, 48_000, 44_100], [50, 100, 150]), "size": np.full((300, 2), 128)}
    checks = check_confounds(people(30), traits)
    assert confounded(checks) == {"rate"}
    assert (checks["rate"]["auc"], checks["size"]["auc"]) == (1, 0.5)
    assert checks["sex"] == {"not_checkable": "not in the data"}


def test_site_with_only_patients_is_a_confound_though_its_auc_is_low():
    files = people(400)
    files.loc[files["subject"] >= 362, "site"] = "clinic"
    checks = check_confounds(files, {})
    assert (confounded(checks), checks["site"]["auc"] < 0.65) == ({"site"}, True)


def test_few_subjects_show_nothing_and_many_rule_a_confound_out():
    assert [check_confounds(people(count), {})["age"]["verdict"] for count in (16, 400)] == ["not shown", "ruled out"]
    assert "not shown" in confound_line({"confounds": check_confounds(people(16), {})})


def test_verdict_is_printed_with_the_statistic_that_decided_it():
    verdicts = set()
    for count in (16, 40, 400):
        files = people(count)
        files.loc[files["subject"] >= 0.93 * count, "site"] = "clinic"
        for name, check in check_confounds(files, {}).items():
            if "auc" not in check:
                continue
            line = confound_line({"confounds": {name: check}})
            p_value, level = map(float, re.search(r"p = (\S+) [<>=]+ ([\d.e-]+)", line).groups())
            assert (p_value < level) == ("differs between" in line) == check["predicts"]
            if not check["predicts"]:
                assert (float(re.search(r"bound (\S+)", line)[1]) < 0.7) == ("no strong effect" in line)
            verdicts.add(check["verdict"])
    assert len(verdicts) == 3


def test_duration_is_worded_as_a_possible_symptom():
    checks = check_confounds(people(40), {"duration": np.arange(400.0)}, ["duration"])
    data = {"synthetic": False, "confounds": checks, "losses": {}, "subject_origin": "given", "notes": []}
    (line,) = data_caveats(data)
    assert "can be a symptom" in line
    assert "F tests on ranks: p = " in line
    assert "CONFOUNDED" not in line
