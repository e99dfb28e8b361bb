"""The first procedure of every session, in which the sites decide whose totals the run may release."""

from typing import Any

import numpy as np

from tff_ad.metrics.groups import groups_by
from tff_ad.runs.client_datasets import Weighting, weighting_of
from tff_ad.runs.tuning import Tuning
from tff_ad.settings import class_names
from tff_ad.sites.collective import sum_over_sites
from tff_ad.sites.procedures import ProcedureContext, ReleasePlan, procedure
from tff_ad.sites.refusals import Reason, Refusal


@procedure
def plan_releases(context: ProcedureContext) -> dict[str, Any]:
    """Sets `context.plan`, and returns the number of validation subjects in use and the `Tuning` that they allow.

    Raises `Refusal` if the test or the training set cannot be released. A validation set that cannot is not used.
    """
    data = context.data
    disclosure = context.disclosure
    test_files = data.get_files("test")
    required_sets = [*data.to_control_and_patient_sets(test_files), data.to_set(test_files)]
    if not disclosure.are_sufficient(required_sets):
        raise Refusal(Reason.TEST_SET)
    described_splits = ["test"]
    # A private run's training subjects are protected by noise, and are not counted even among the sites.
    if data.federation:
        required_sets.append(data.to_set(data.get_files("train")))
        described_splits.append("train")
    if not disclosure.try_release(required_sets):
        raise Refusal(Reason.DIFFERENCE)

    validation_files = data.get_files("validation")
    counts_by_class = [0, 0]
    if disclosure.try_release([data.to_set(validation_files)]):
        described_splits.append("validation")
        targets = validation_files.groupby("subject")["target"].max().to_numpy(int)
        class_count = len(class_names(context.session.settings))
        counts_by_class = sum_over_sites(np.bincount(targets, minlength=class_count)).tolist()
    tuning = Tuning.from_counts(context.session.settings, counts_by_class)

    context.plan = ReleasePlan(tuple(described_splits), _compute_weighting(context))
    return {"validation_subjects": sum(counts_by_class), "tuning": tuning.describe()}


def _compute_weighting(context: ProcedureContext) -> Weighting:
    federation = context.data.federation
    if not federation:
        return Weighting()
    return weighting_of(
        lambda term: sum_over_sites(term(federation)), context.session.settings, lambda: _select_fair_groups(context)
    )


def _select_fair_groups(context: ProcedureContext) -> list[str]:
    """Returns the groups whose summed loss each round may release. Other subjects keep the weight 1."""
    data = context.data
    column = str(context.session.settings.fair_groups)
    names = context.session.list_group_names(column)
    files = data.get_files("train")
    membership = groups_by(data.cohort.files, column)[files.index]
    groups = {name: [data.to_set(files[membership == name])] for name in names}
    min_sites = 1 if column == "site" else None
    groups = {name: sets for name, sets in groups.items() if context.disclosure.are_sufficient(sets, min_sites)}
    has_codes = sum_over_sites(bool(set(membership) - {"", *names}))
    selected = context.disclosure.release_groups(groups, [data.to_set(files)], min_sites)
    if has_codes or len(selected) < 2:
        raise Refusal(Reason.FAIR_GROUPS)
    return selected
