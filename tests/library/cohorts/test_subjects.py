"""Whose each file is, with a task that reads any file at once and can infer nothing."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from tff_ad.cohorts.cohort import load_cohort
from tff_ad.errors import UserError
from tff_ad.runs.fitness import checked_federation
from tff_ad.settings import chosen_columns
from tff_ad.task import Prepared, Task, resolved, run_settings


class Notes(Task):
    suffixes = frozenset({".txt"})
    synthesize = build_model = serving_function = serve = None

    def load(self, path, detail=""):
        return path.read_text()

    def prepare(self, raw):
        return Prepared({"length": np.array([len(raw)])}, {})


def divided(root, **flags):
    """Each file's true person, which is its content, and its split."""
    task, run = Notes("notes", "default", None), resolved(run_settings("mri", data=str(root), clients=1, **flags))
    task.columns = chosen_columns(run.columns)
    cohort = load_cohort(task, run)
    people = [(cohort.root / path).read_text().split()[0] for path in cohort.files["path"]]
    return cohort.files.assign(person=people, split=checked_federation(task, cohort, run).file_split)


def write(root, place, people=12, files=3):
    rows = []
    for person in range(people):
        for number in range(files):
            row = {"label": ("control", "AD")[person % 2], "who": f"P{person:02d}", "n": number}
            path = root / f"{place(row)}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{row['who']} {number}")
            rows.append({"path": str(path.relative_to(root)), **row})
    return pd.DataFrame(rows)


LAYOUTS = [
    "{label}/{who}_{n}",
    "{label}/{who}/{n}",
    "{label}/{who}/ses-{n}/{who}",
    "{label}/batch{n}/{who}/{n}",
    "{label}/{month}/{who}",
    "{label}/{month}/{who}/{n}",
    "{label}/{month}/{who}_{n}",
    "{label}/{who}_visit{n}/{n}",
    "{label}/{who}-{n}/{n}",
]


@settings(max_examples=150)
@given(
    layouts=st.lists(st.sampled_from(LAYOUTS), min_size=1, max_size=3),
    mixed_by=st.sampled_from(["label", "who", "n"]),
    in_splits=st.booleans(),
    column=st.sampled_from([None, None, None, "", "subject", "Subject", "RID", "kennung"]),
    seed=st.integers(0, 99),
)
def test_known_people_stay_whole_or_the_data_is_refused(layouts, mixed_by, in_splits, column, seed):
    def place(row):
        layout = layouts[sum(str(row[mixed_by]).encode()) % len(layouts)]
        top = ("train/", "test/")[row["n"] == 0] * in_splits
        return top + layout.format(month=("may", "june", "july")[row["n"]] + row["label"], **row)

    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(UserError):
        rows = write(Path(folder), place, people=8 + seed % 9, files=2 + seed % 2)
        if column is not None:
            table = rows[["path", "label"]].assign(**{column: rows["who"]} if column else {})
            table.sample(frac=1, random_state=seed).to_csv(f"{folder}/manifest.csv", index=False)
        assert divided(folder, seed=seed).groupby("person")["split"].nunique().max() == 1
        event("trained")


@pytest.mark.parametrize("layout", LAYOUTS[1:3])
def test_subject_folders_need_no_flag(tmp_path, layout):
    write(tmp_path, lambda row: layout.format(**row))
    assert divided(tmp_path)["subject"].nunique() == 12


def test_refusal_names_the_ways_on_and_each_leads_on(tmp_path):
    rows = write(tmp_path, lambda row: LAYOUTS[0].format(**row))
    with pytest.raises(UserError, match=r"(?s)subject column.*--subject_pattern.*--one_file_per.*--split=example"):
        divided(tmp_path)
    files = divided(tmp_path, subject_pattern=r"(P\d+)_")
    assert files["subject"].equals(files["person"])
    assert divided(tmp_path, one_file_per_subject=True)["subject"].nunique() == 36
    assert len(divided(tmp_path, split="example")) == 36
    with pytest.raises(UserError, match=r"finds no subject(.|\n)*P10_0"):
        divided(tmp_path, subject_pattern=r"(P0\d)_")

    rows.to_csv(tmp_path / "manifest.csv", index=False)
    assert divided(tmp_path, columns="subject:who")["subject"].nunique() == 12
    for columns in ("", "subject:who"):
        with pytest.raises(UserError, match="--one_file_per_subject does not fit"):
            divided(tmp_path, one_file_per_subject=True, columns=columns)


def test_columns_without_a_table_are_refused(tmp_path):
    write(tmp_path, lambda row: LAYOUTS[1].format(**row))
    with pytest.raises(UserError, match="has no table"):
        divided(tmp_path, columns="subject:who")
