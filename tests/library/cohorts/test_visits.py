import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from tff_ad.cohorts.listing import make_listing
from tff_ad.cohorts.visits import visit_times, with_chosen_visits
from tff_ad.errors import UserError
from tff_ad.metrics.held_out import held_out_figures
from tff_ad.runs.train import train
from tff_ad.settings import DataSettings
from tff_ad.task import run_settings


@pytest.mark.parametrize(
    "visits",
    [
        "bl,m06,M24",
        "ses-M000,ses-M006,ses-M024",
        "d0,26 weeks,2y",
        "2020-01-20,2020-07-20 10:30:00,2022-01-20",
        "20.01.2020,20.07.2020,20.01.2022",
        "1/20/20,7/20/20,1/20/22",
        "20-Jan-2020,20-Jul-2020,20-Jan-2022",
    ],
)
def test_every_spelling_gives_the_same_months(visits):
    np.testing.assert_allclose(visit_times(pd.Series(visits.split(",")), in_months=True), [0, 6, 24], atol=0.1)


def test_visits_that_do_not_say_when_are_refused():
    assert visit_times(pd.Series(["v2", "v10", "baseline"])).argsort().tolist() == [2, 0, 1]
    for visits, unread_visit in (("1,2,-4", "-4"), ("v1,v2,fu1", "fu1")):
        with pytest.raises(UserError, match=f"\n  {unread_visit}$"):
            visit_times(pd.Series(visits.split(",")))
    for visits, cause in (("1,2", "do not say when"), ("3/4/2020,5/6/2021", "day or its month"), ("m6,late", "late")):
        with pytest.raises(UserError, match=cause):
            visit_times(pd.Series(visits.split(",")), in_months=True)


def chosen(root, **flags):
    courses = {
        "fast": "0:MCI 12:MCI 24:AD",
        "on time": "0:LMCI 36:Dementia",
        "slow": "0:MCI 36:MCI 48:AD",
        "lost": "0:MCI 12:MCI",
        "unclear": "0:MCI 12:MCI 48:AD",
        "well": "6:CN 12:MCI 24:AD",
    }
    visits = [(name, *visit.split(":")) for name, course in courses.items() for visit in course.split()]
    rows = [{"path": f"{name}{m}", "subject": name, "visit": f"m{m}", "label": label} for name, m, label in visits]
    files = with_chosen_visits(make_listing(root, rows), DataSettings(**flags)).files
    return dict(zip(files["path"], files["label"], strict=True))


def test_conversion_counts_only_those_whose_outcome_is_known(tmp_path):
    assert chosen(tmp_path, visits="conversion") == {"fast0": "pMCI", "on time0": "pMCI", "slow0": "sMCI"}
    assert set(chosen(tmp_path, visits="conversion", within_months=12).values()) == {"sMCI"}
    assert len(first := chosen(tmp_path, visits="baseline")) == 6 and first["well6"] == "CN"


def get_outcome(visits, **flags):
    """Returns the class of a subject with these `visits`, which are pairs of time and label, or None."""
    rows = [{"path": f"a{time}", "subject": "a", "visit": time, "label": label} for time, label in visits]
    listing = make_listing(Path(), rows)
    try:
        return with_chosen_visits(listing, DataSettings(visits="conversion", **flags)).files["label"].item()
    except UserError as error:
        if "leaves nobody" not in str(error):
            raise
        return None


@pytest.mark.parametrize(
    ("first", "day_before", "anniversary", "day_after"),
    [
        ("2020-03-15", "2023-03-14", "2023-03-15", "2023-03-16"),
        ("2019-03-15", "2022-03-14", "2022-03-15", "2022-03-16"),
        ("2020-02-29", "2023-02-27", "2023-02-28", "2023-03-01"),
        ("d0", "d1094", "d1095", "d1097"),
        ("d10", "d1104", "d1106", "d1107"),
    ],
)
def test_window_ends_on_the_calendar_anniversary(first, day_before, anniversary, day_after):
    times = (day_before, anniversary, day_after)
    assert [get_outcome([(first, "MCI"), (time, "MCI")]) for time in times] == [None, "sMCI", "sMCI"]
    assert [get_outcome([(first, "MCI"), (time, "AD")]) for time in times] == ["pMCI", "pMCI", None]


@pytest.mark.parametrize("label", ["AD dementia", "DAT", "Alzheimer's dementia", "Dementia due to AD", "CDR 1"])
def test_names_of_dementia_count_as_progression(label):
    assert get_outcome([("bl", "MCI"), ("m36", label)]) == "pMCI"


@pytest.mark.parametrize(
    "label", ["Unknown", "-4", "FTD", "non-AD", "mild", "Mild cognitive impairment (amnestic)", "pMCI"]
)
def test_conversion_refuses_an_unrecognized_label_until_a_rule_maps_it(label):
    visits = [("bl", "MCI"), ("m36", label)]
    with pytest.raises(UserError, match=re.escape(f"{label}:NEW")):
        get_outcome(visits)
    outcomes = [get_outcome(visits, labels=f"{label}:{new_label}") for new_label in ("dementia", "MCI", "drop")]
    assert outcomes == ["pMCI", "sMCI", None]


def test_subject_with_mci_and_dementia_at_the_first_visit_has_no_outcome():
    assert get_outcome([("sc", "MCI"), ("bl", "AD"), ("m36", "AD")]) is None


def test_a_persons_visits_are_scored_apart_and_resampled_together():
    generator = np.random.default_rng(0)
    targets, scores = np.tile([0, 1], 30), generator.uniform(size=60) * 0.7 + np.tile([0, 0.3], 30)

    def figures(copies):
        examples = pd.DataFrame({"subject": np.arange(60) // 2, "target": targets}).iloc[np.tile(range(60), copies)]
        return held_out_figures(["CN", "AD"], examples, np.tile(np.stack([1 - scores, scores], 1), (copies, 1)))

    once = figures(1)
    assert once["subject"]["auc"] == pytest.approx(roc_auc_score(targets, scores))
    assert once["subjects_by_class"] == {"CN": 30, "AD": 30} and once["subjects_who_changed"] == 30
    assert figures(5)["example"]["intervals"]["auc"] == pytest.approx(once["subject"]["intervals"]["auc"])


@pytest.mark.plots
def test_converters_stay_whole_and_the_report_describes_the_people(phantoms, tmp_path):
    data = shutil.copytree(phantoms, tmp_path / "data")
    table = pd.read_csv(data / "manifest.csv")
    later = table.index % 6 >= 3
    table.loc[later & (table.index // 6 % 2 == 0), "label"] = "Moderate_Demented"
    table.to_csv(data / "manifest.csv", index=False)
    settings = run_settings("mri", data=str(data), rounds=1, local_epochs=1)
    with pytest.raises(UserError, match="a column named visit"):
        train(settings, tmp_path / "run")
    table.assign(visit=np.where(later, "m12", "bl")).to_csv(data / "manifest.csv", index=False)
    summary = train(settings, tmp_path / "run")

    split = pd.read_csv(tmp_path / "run/split.csv")
    assert split.groupby("subject")[["split", "client"]].nunique().eq(1).all(axis=None)
    tested = table[table["subject"].isin(split["subject"][split["split"] == "test"])]
    assert summary["test"]["subjects_by_class"] == tested.groupby("label")["subject"].nunique().to_dict()
    row, people = summary["people"][-2], tested.drop_duplicates("subject")
    assert (row["split"], row["subjects"], row["sex"]["female"]) == ("test", len(people), people["sex"].eq("F").sum())
    assert row["age"]["mean"] == pytest.approx(people["age"].mean())

    # Nothing outside the head ever differs, so the model cannot be using it.
    effect = np.array(json.loads((tmp_path / "run/summary.json").read_text())["attention"]["axial"]["effect"])
    assert effect[0, 0] < 0.05 < effect[8:24, 8:24].mean()
    command = f"tff-ad train --task=mri --data={data} --local_epochs=1 --rounds=1 --out=NEW"
    assert sorted((tmp_path / "run/command.txt").read_text().split()) == sorted(command.split())
