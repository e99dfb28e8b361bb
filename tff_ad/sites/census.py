"""The procedure that describes the sites' subjects: class sizes, notes and confounds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats

from tff_ad.cohorts.description import describe_losses
from tff_ad.metrics import confounds
from tff_ad.settings import class_names
from tff_ad.sites.collective import sum_over_sites
from tff_ad.sites.disclosure import MIN_SUBJECTS
from tff_ad.sites.procedures import ProcedureContext, procedure

# Five bins that hold equally many subjects, if a trait is normal.
_EDGES = scipy.stats.norm.ppf([0.2, 0.4, 0.6, 0.8])
_TOO_FEW = {"not_checkable": f"known for under {MIN_SUBJECTS} controls or patients, or at too few sites"}


@procedure
def describe_data(context: ProcedureContext) -> dict[str, Any]:
    """Returns the `data` of a summary."""
    cohort = context.data.cohort
    is_synthetic, is_inferred = sum_over_sites([cohort.synthetic, cohort.people.origin == "inferred"]) > 0
    return {
        "folder": ", ".join(context.session.sites),
        "synthetic": bool(is_synthetic),
        "subject_origin": "inferred" if is_inferred else "given",
        "subject_doubt": "",
        "labels": {name: index for index, name in enumerate(class_names(context.session.settings))},
        "classes": _count_by_class(context),
        "family": "",
        "losses": {},
        "notes": _list_notes(context),
        "confounds": check_confounds(context),
    }


def check_confounds(context: ProcedureContext) -> dict[str, dict[str, Any]]:
    """Returns the check of each trait, of sex and age, and of the site. None gives a count that could be subtracted."""
    widths = {**context.trait_widths, "sex": 1, "age": 1}
    significance_level = confounds.FALSE_ALARMS / (len(widths) + 1)
    checks = {name: _check_trait(context, name, width, significance_level) for name, width in widths.items()}
    for name in checks.keys() & set(context.session.task.possible_symptoms):
        checks[name]["may_be_a_symptom"] = True
    return checks | {"site": _check_site(context, significance_level)}


def get_trait_widths(traits: Mapping[str, np.ndarray]) -> dict[str, int]:
    return {name: array[0].size for name, array in traits.items()}


def _get_described_files(context: ProcedureContext) -> pd.DataFrame:
    return context.data.get_files(*context.get_plan().described_splits)


def _count_by_class(context: ProcedureContext) -> dict[str, dict[str, int | None]]:
    data = context.data
    files = _get_described_files(context)
    classes = class_names(context.session.settings)
    files_by_class = {name: files[files["target"] == target] for target, name in enumerate(classes)}
    released = []
    if context.disclosure.try_release([data.to_set(files)]):
        groups = {name: [data.to_set(rows)] for name, rows in files_by_class.items()}
        released = context.disclosure.release_groups(groups, [data.to_set(files)])
    example_counts = data.cohort.examples["file"].value_counts()
    sizes = {}
    for name, rows in files_by_class.items():
        counts: list[Any] = [None] * 3
        if name in released:
            counts = sum_over_sites([rows["subject"].nunique(), len(rows), example_counts[rows.index].sum()]).tolist()
        sizes[name] = dict(zip(("subjects", "files", "examples"), counts, strict=True))
    return sizes


def _list_notes(context: ProcedureContext) -> list[str]:
    """Returns the notes that apply to any site, without saying to which or to how many."""
    data = context.data
    files = _get_described_files(context)
    losses = describe_losses(files, data.cohort.lost)
    conditions = {
        "The run is private, so counts and confounds describe only its held-out subjects.": bool(
            context.session.settings.dp_epsilon
        ),
        "The validation subjects are too few to report on, and are neither used nor counted.": (
            data.split.eq("validation").any() and "validation" not in context.get_plan().described_splits
        ),
        "One or more sites left out unusable files, which their own reports list.": bool(losses),
        "One or more sites left out subjects whom the model has seen, or files that it refused.": (
            data.split.eq("seen").any()
        ),
        "CONFOUNDED: at one or more sites, unusable files fall unevenly by class (Kruskal-Wallis, p < 0.025).": (
            bool(losses) and losses["class"]["uneven"]
        ),
        "One or more sites give sex as a code, so their subjects are in no group by sex.": bool(
            set(files["sex"]) - {"", *context.session.list_group_names("sex")}
        ),
    }
    site_counts = sum_over_sites(list(conditions.values()))
    return [note for note, site_count in zip(conditions, site_counts, strict=True) if site_count]


def _check_trait(context: ProcedureContext, name: str, width: int, significance_level: float) -> dict[str, Any]:
    """Checks a confound of `width` columns, from a table of controls and patients by quintile of each column."""
    values, is_patient = _get_trait_values(context, name, width)
    is_sufficient, is_empty = context.disclosure.find_sufficient(np.bincount(is_patient, minlength=2))
    if is_empty.all():
        return {"not_checkable": "not in the data"}
    if not is_sufficient.all():
        return dict(_TOO_FEW)
    count, sums, squares = sum_over_sites([(values**power).sum(0) for power in range(3)])
    mean = sums / count
    deviation = np.sqrt(np.maximum(squares / count - mean**2, 0)) + 1e-3
    table = np.zeros((width, len(_EDGES) + 1, 2), int)
    np.add.at(table, (np.arange(width), np.searchsorted(_EDGES, (values - mean) / deviation), is_patient[:, None]), 1)
    return confounds.check_counts(sum_over_sites(table), significance_level) | {"subjects": None}


def _check_site(context: ProcedureContext, significance_level: float) -> dict[str, Any]:
    """Each site adds its own term of the test, so its fraction of patients stays with it. There is then no AUC."""
    site_count = len(context.session.sites)
    counts = np.bincount(confounds.ever_ill(_get_described_files(context)).to_numpy(int), minlength=2)
    control_count, patient_count = sum_over_sites(counts).tolist()
    if site_count == 1 or min(control_count, patient_count) < MIN_SUBJECTS:
        return dict(_TOO_FEW)
    term = 0.0
    is_extreme = False
    if counts.any():
        term, exact_p = confounds.category_tests(counts.sum(), counts[1], control_count + patient_count, patient_count)
        is_extreme = 2 * exact_p * site_count < significance_level
    statistic, extreme_site_count = sum_over_sites([term, float(is_extreme)])
    predicts = bool(extreme_site_count or 2 * scipy.stats.chi2.sf(statistic, site_count - 1) < significance_level)
    return {
        **dict.fromkeys(("auc", "interval", "subjects", "p_value")),
        "predicts": predicts,
        "verdict": confounds.CONFOUNDED if predicts else confounds.NOT_SHOWN,
        "test": confounds.CATEGORY_TEST,
        "significance_level": significance_level,
    }


def _get_trait_values(context: ProcedureContext, name: str, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns a row for each subject whose trait is known, and 1 for each of them who is a patient."""
    files = _get_described_files(context)
    files = files[confounds.at_worst_diagnosis(files)]
    traits = context.data.cohort.traits
    if name in traits:
        values = traits[name][files.index]
    elif name == "sex":
        values = files["sex"].map({"female": 0.0, "male": 1.0}).to_numpy(float)
    elif name == "age":
        values = pd.to_numeric(files["age"]).to_numpy(float)
    else:
        values = np.full((len(files), width), np.nan)
    means = pd.DataFrame(values.reshape(len(files), width), dtype=float).groupby(files["subject"].to_numpy()).mean()
    means = means.dropna()
    # arcsinh keeps the order, and brings sample rates and the like into the range of a fixed-point sum.
    return np.arcsinh(means.to_numpy()), confounds.ever_ill(files)[means.index].to_numpy(int)
