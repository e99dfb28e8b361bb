"""The default MRI model beside what needs no model, on the Kaggle brains whose OASIS-1 records are known."""

from pathlib import Path

import pandas as pd

from tff_ad import run_study
from tff_ad.reports.formats import figure

from .whole_commands import real_data

_STUDY = """
metrics = ["subject.auc"]
folds = 5
baselines = ["{baseline}"]

[settings]
task = "mri"
clients = 10

[[arms]]
name = "default model"
"""


def yardsticks(folder: Path, repeats: int) -> pd.DataFrame:
    """Any dementia against none: the AUC, its difference from the model's, and the model's own by sex and age."""
    reference = real_data("mri").parent.parent / "reference"
    records = pd.read_csv(real_data("oasis-slices") / "axial.csv", index_col="subject")[["sex", "age", "nwbv"]]
    people = pd.read_csv(reference / "oasis-overlap.csv").join(records, "oasis").set_index("mri_subject")
    files = pd.read_csv(reference / "mri-subjects.csv").join(people, "subject", how="inner")
    files["path"] = f"{real_data('mri')}/" + files["path"]
    table = {}
    # A study has no baseline of brain volume, so that goes in under the name of age. The folds are the same.
    for name, baseline, age in (
        ("whole-brain volume", "age", 100 * files["nwbv"]),
        ("age and sex", "age_sex", files["age"]),
    ):
        files.assign(age=age)[["path", "label", "subject", "sex", "age"]].to_csv(folder / "files.csv", index=False)
        (folder / "study.toml").write_text(_STUDY.format(baseline=baseline))
        summary = run_study(str(folder / "study.toml"), folder / baseline, data=str(folder / "files.csv"))
        table["default model"], table[name] = (_cells(row) for row in summary["rows"])
    for grouping in summary["groups"].values():
        for name, group in grouping["groups"].items():
            table[f"model, {name}"] = {"people": f"{group['patients']} + {group['controls']}"} | {
                metric: figure(metric, group[metric], interval) for metric, interval in group["intervals"].items()
            }
    return pd.DataFrame(table).T


def _cells(row: dict) -> dict[str, str]:
    found = {"auc": row["metrics"]["subject.auc"], "difference": row["difference"]}
    return {name: figure("auc", own["mean"], own["interval"]) for name, own in found.items() if own}
