"""Finds whom each number in a coordinator's files describes, from the sites' own records and none of their logic.

A number that it cannot attribute is a violation, so a new statistic must be added here.
"""

import itertools
import json
import re

import numpy as np
import pandas as pd
import tree
from consortia import NAMES

MIN_SUBJECTS = 5
# Settings, and what follows from the settings or from the number of sites.
_PUBLIC = re.compile(
    r"format_version|attackers|rounds|kept_round|privacy/.*|clients_left_out/.*|tuning/min_subjects|sites/blocks/.*"
    r"|data/labels/.*|data/confounds/.*/(significance_level|auc_limit)|test/shared_subjects"
    r"|round|bytes|(train_)?seconds|.*_clients"
)
_FILES_WITHOUT_STATISTICS = {".lock", "command.txt", "flags.cfg", "run.json", "sites.json", "seen.npz"}
# These are made from the audited files, or hold the model, which is a function of the training set.
_DERIVED_FILES = {"report.html", "plots", "events", "checkpoints", "saved_model"}
_AUDITED_FILES = {"summary.json", "rounds.csv", "screening.npz"}


def find_violations(hospitals, runs):
    """Returns a line for each number, or difference of two, in the `runs` that describes too few subjects or sites."""
    files = pd.read_csv(hospitals.directory / "data/all.csv")
    subjects = files.drop_duplicates("subject").set_index("subject")
    violations = []
    totals = {}
    for run in runs:
        audit = _RunAudit(hospitals, run, subjects)
        violations += [f"{run}: {line}" for line in audit.violations]
        totals |= {members: f"{run}: {path}" for members, path in audit.totals.items()}
    for first, second in itertools.combinations_with_replacement([frozenset(), *totals], 2):
        if _is_too_small(first ^ second, subjects):
            violations.append(f"{totals.get(first, 'nothing')} and {totals[second]} differ by {len(first ^ second)}")
    return violations


def _is_too_small(members, subjects, min_sites=3):
    return bool(members) and (len(members) < MIN_SUBJECTS or subjects.loc[list(members), "site"].nunique() < min_sites)


class _RunAudit:
    def __init__(self, hospitals, run, subjects):
        directory = hospitals.directory / run
        self.summary = json.loads((directory / "summary.json").read_text())
        self.violations = sorted(
            {path.name for path in directory.iterdir()} - _FILES_WITHOUT_STATISTICS - _DERIVED_FILES - _AUDITED_FILES
        )
        self.totals = {}
        self._classes = list(self.summary["data"]["classes"])
        records = [hospitals.get_record_directory(name, run) for name in NAMES]
        predictions = pd.concat([pd.read_csv(path) for record in records for path in record.glob("predictions.csv")])
        predictions = predictions.groupby("subject")[[f"p_{name}" for name in self._classes]].mean()
        subjects = subjects.assign(split=hospitals.read_splits(records[0].name))
        subjects["target"] = subjects["label"].map(self._classes.index)
        edges = [
            int(age) for age in json.loads((directory / "run.json").read_text())["settings"]["age_bands"].split(",")
        ]
        bands = [
            f"under {edges[0]}",
            *(f"{a} to {b - 1}" for a, b in itertools.pairwise(edges)),
            f"{edges[-1]} and over",
        ]
        subjects["age_band"] = pd.cut(subjects["age"], [0, *edges, 200], right=False, labels=bands)
        self._subjects = subjects
        self._test = subjects[subjects["split"] == "test"].assign(score=1 - predictions.iloc[:, 0])
        self._test["predicted"] = predictions.to_numpy().argmax(1)[predictions.index.get_indexer(self._test.index)]
        if self.summary["test"]["diseases_merged"]:
            self._test["predicted"] = (self._test["score"] > 0.5).astype(int)
            self._test["target"] = self._test["target"].clip(upper=1)

        numbers = {"/".join(map(str, path)): value for path, value in tree.flatten_with_path(self.summary)}
        numbers |= pd.read_csv(directory / "rounds.csv").iloc[-1].dropna().astype(float).to_dict()
        for path, value in numbers.items():
            if isinstance(value, int | float) and not isinstance(value, bool) and not _PUBLIC.fullmatch(path):
                self._attribute(path, value)
        self._check_remainders()
        if (directory / "screening.npz").exists():
            self._add_total("screening.npz", self._get_split("train"))
            for name, array in np.load(directory / "screening.npz").items():
                if array.dtype.kind == "i" and array.size > 3:
                    self.violations.append(f"screening.npz has a histogram as {name}")

    def _get_split(self, *splits):
        return self._subjects[self._subjects["split"].isin(splits)]

    def _get_described(self):
        splits = ["test", *["validation"] * bool(self.summary["validation_subjects"])]
        return self._get_split(*splits, *["train"] * (not self.summary["privacy"]))

    def _get_group(self, column, name):
        return self._test[self._test["age_band" if column == "age" else column] == name]

    def _add_total(self, path, rows, count=None):
        self.totals.setdefault(frozenset(rows.index), path)
        if count not in (None, len(rows)):
            self.violations.append(f"{path} is {count}, but its set has {len(rows)} subjects")

    def _add_sides(self, path, rows):
        for side in (rows, rows[rows["target"] == 0], rows[rows["target"] > 0]):
            self._add_total(path, side)

    def _require_size(self, path, *row_sets, min_sites=2):
        for rows in row_sets:
            if _is_too_small(set(rows.index), self._subjects, min_sites):
                self.violations.append(f"{path} describes {len(rows)} subjects of {rows['site'].nunique()} sites")

    def _attribute(self, path, value):
        test = self._test
        match path.split("/"):
            case ["examples" | "train_loss" | "q_step"]:
                if not self.summary["privacy"]:
                    self._add_total(path, self._get_split("train"))
            case ["validation_subjects"]:
                self._add_total(path, self._get_split(*["validation"] * bool(value)), value)
            case ["temperature"] if value == 1:
                pass
            case [name] if name == "temperature" or name.startswith("validation_"):
                self._add_total(path, self._get_split("validation"))
            case ["data", "classes", name, unit]:
                described = self._get_described()
                self._add_total(path, described[described["label"] == name], value if unit == "subjects" else None)
            case ["data", "confounds", name, "auc" | "interval" | "p_value" | "auc_bound", *_]:
                described = self._get_described().dropna(subset=[name] if name in ("sex", "age") else [])
                self._require_size(
                    path, described[described["target"] == 0], described[described["target"] > 0], min_sites=3
                )
            case ["test", "subjects_by_class", name]:
                target = 1 if name == "disease" else self._classes.index(name)
                self._add_total(path, test[test["target"] == target], value)
            case ["test", _, "confusion", actual, predicted]:
                self._require_size(path, test[(test["target"] == int(actual)) & (test["predicted"] == int(predicted))])
            case ["test", "subject", "calibration" | "roc", *_]:
                sizes = self.summary["test"]["subject"]["calibration"]["subjects"]
                ranked = test.assign(is_positive=test["predicted"] > 0).sort_values(["is_positive", "score"])
                edges = np.cumsum([0, *sizes])
                self._require_size(
                    path, *(ranked[a:b] for a, b in itertools.pairwise(edges)), ranked[edges[-1] :], min_sites=3
                )
                if (test["predicted"] == 0).sum() not in edges:
                    self.violations.append(f"a bin of {path} crosses the threshold")
                if len(self.summary["test"]["subject"]["roc"]["true_positive_rate"]) != len(edges):
                    self.violations.append(f"{path} has other bins than the calibration")
            case ["test", _, *names] if {"auc", "count", "majority_baseline", "auc_by_disease"} & set(names):
                self._add_sides(path, test)
            case ["test", _, *_]:
                self._require_size(path, test[test["predicted"] == 0], test[test["predicted"] > 0])
            case ["groups", column, "groups", name, *names]:
                group = self._get_group(column, name)
                self._add_sides(path, group)
                if {"sensitivity", "specificity"} & set(names):
                    rest = test.drop(
                        pd.concat([self._get_group(column, n) for n in self.summary["groups"][column]["groups"]]).index
                    )
                    self._require_size(
                        path, *(rows[(rows["score"] > 0.5) == side] for rows in (group, rest) for side in (True, False))
                    )
            case ["groups", _, "gaps", *_]:
                pass  # Differences between the groups' own metrics.
            case _:
                self.violations.append(f"{path} is not attributed")

    def _check_remainders(self):
        """What is left of a whole after all its released parts."""
        described = self._get_described()
        released = [name for name, counts in self.summary["data"]["classes"].items() if counts["subjects"] is not None]
        if released:
            self._add_total("the other classes", described[~described["label"].isin(released)])
        for column, metrics in self.summary["groups"].items():
            shown = pd.concat([self._get_group(column, name) for name in metrics["groups"]])
            self._add_sides(f"the other groups by {column}", self._test.drop(shown.index))
