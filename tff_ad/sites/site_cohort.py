"""A site's data as a session uses it: checked against the site's own reading of it, and divided into blocks."""

import dataclasses
from typing import NamedTuple

import pandas as pd

from tff_ad.cohorts.cohort import Cohort, load_cohort
from tff_ad.cohorts.labels import Classes
from tff_ad.cohorts.sources import list_files
from tff_ad.errors import UserError
from tff_ad.settings import DataSettings, class_names
from tff_ad.sites.procedures import SessionContext
from tff_ad.sites.refusals import Reason, Refusal, refused_as
from tff_ad.sites.registry import compute_subject_tokens
from tff_ad.task import load_task

_MEMBERSHIP_COLUMNS = ["path", "digest", "subject"]


class SiteCohort(NamedTuple):
    """The `cohort` under a run's classes and task options, and its `subject_tokens`, which depend on neither."""

    cohort: Cohort
    subject_tokens: pd.Series


class CohortLoader:
    """Reads the data of the site `site_name` as its own `settings` say."""

    def __init__(self, site_name: str, settings: DataSettings) -> None:
        self._site_name = site_name
        self._settings = settings
        self._tokens_by_fingerprint: dict[str, pd.Series] = {}

    def load_own(self) -> Cohort:
        """Returns the cohort under the site's own settings. With `class_order` it may lack classes."""
        stated = [name.strip() for name in self._settings.class_order.split(",") if name.strip()]
        task = load_task(self._settings)
        if not stated and list_files(task, self._settings.data).files["label"].nunique() == 1:
            raise UserError("This site has only one class. Name all the consortium's, as in --class_order=CN,AD.")
        cohort = load_cohort(task, self._settings, Classes(tuple(stated), {}) if stated else None)
        cohort.people.require_known()
        return cohort

    def load_for_session(self, session: SessionContext) -> SiteCohort:
        """Reads the data again. Raises `Refusal` if the coordinator's settings would change who is in it."""
        classes = class_names(session.settings)
        with refused_as(Reason.DATA):
            cohort = load_cohort(session.task, session.settings, Classes(classes, {}))
            cohort.people.require_known()
            if session.settings.dp_epsilon:
                cohort.people.require_independent_grouping()
        if cohort.classes != classes:
            raise Refusal(Reason.DATA, f"Its --labels make {', '.join(cohort.classes)}.")
        fingerprint = cohort.fingerprint()
        if fingerprint not in self._tokens_by_fingerprint:
            with refused_as(Reason.DATA):
                own_cohort = self.load_own()
            if not own_cohort.files[_MEMBERSHIP_COLUMNS].equals(cohort.files[_MEMBERSHIP_COLUMNS]):
                raise Refusal(Reason.TASK_OPTIONS, f"The run has {session.settings.task_options!a}.")
            self._tokens_by_fingerprint = {fingerprint: compute_subject_tokens(own_cohort)}
        cohort = dataclasses.replace(cohort, files=cohort.files.assign(site=self._site_name))
        return SiteCohort(cohort, self._tokens_by_fingerprint[fingerprint])
