"""Baselines that need no scan and no recording: logistic regression on a confound, or on age and sex."""

import numpy as np
import pandas as pd

from tff_ad.cohorts.cohort import Cohort
from tff_ad.errors import UserError
from tff_ad.metrics.classification import case_numbers
from tff_ad.metrics.confounds import confounds_of, logistic_probabilities
from tff_ad.runs.federation import Federation
from tff_ad.runs.outcome import Outcome, held_out_examples
from tff_ad.settings import RunSettings


def baseline_values(cohort: Cohort, baseline: str) -> pd.DataFrame:
    """What the baseline knows, with a row for each subject under each diagnosis that they have had."""
    cases = case_numbers(cohort.files)
    confounds = confounds_of(cohort.files.assign(subject=cases), cohort.traits)
    if baseline not in (*confounds, "age_sex"):
        raise UserError(f"baselines may list pooled, alone, age_sex, {', '.join(confounds)}, but not {baseline}.")
    names = ("age", "sex") if baseline == "age_sex" else (baseline,)
    columns = [confounds[name].values for name in names]
    known_names = [name for name in names if not confounds[name].values.empty]
    if 0 < len(known_names) < len(names):
        raise UserError(f"baselines lists {baseline}, but the data gives only {known_names[0]}. List that instead.")
    return pd.concat(columns, axis=1).reindex(np.unique(cases))


def baseline_outcome(cohort: Cohort, values: pd.DataFrame, settings: RunSettings) -> Outcome:
    """Fitted on the run's training subjects. An unknown value takes their mean."""
    federation = Federation.divide(cohort, settings)
    cases = cohort.examples.assign(case=case_numbers(cohort.files)[cohort.examples["file"]])
    targets = cases[federation.partition.trained_on].groupby("case")["target"].first()
    values = values.fillna(values.loc[targets.index].mean()).dropna(axis=1)
    if values.empty:
        raise UserError("The data does not give what this baseline needs.")
    examples = held_out_examples(federation, settings)
    known, unseen = values.loc[targets.index].to_numpy(), values.loc[cases["case"][examples.index]].to_numpy()
    probabilities = np.zeros((len(examples), len(cohort.classes)))
    probabilities[:, np.unique(targets)] = logistic_probabilities(known, targets.to_numpy(), unseen)
    return Outcome(examples, probabilities, pd.DataFrame())
