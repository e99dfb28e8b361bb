"""Brings what a site stored in format 2 to today's format."""

import dataclasses
from pathlib import Path

from tff_ad.cohorts.cohort import Cohort
from tff_ad.runs.federation import Federation
from tff_ad.settings import RunSettings
from tff_ad.sites.blocks import select_site_blocks
from tff_ad.sites.site_budget import SCORED, TRAINED, SiteLedger
from tff_ad.storage.tables import read_table


def migrate_ledger(ledger: SiteLedger, cohort: Cohort, settings: RunSettings) -> None:
    """Gives each subject of `cohort` the role that they had under the split settings of a format 2 `ledger`.

    The blocks get the roles that the same split settings give them today, so those settings remain allowed.
    `settings` supplies all the others.
    """
    if "split" not in ledger.content or not ledger.policy.epsilon:
        return
    stored_settings = dataclasses.replace(settings, **ledger.content.pop("split"))
    is_trained = Federation.divide(cohort, stored_settings, by_lot=True).file_split == "train"
    selection = select_site_blocks(cohort, stored_settings)
    subjects = cohort.files["subject"]
    ledger.add_role(TRAINED, selection["train"], cohort, subjects[is_trained])
    ledger.add_role(SCORED, selection["test"] + selection["validation"], cohort, subjects[~is_trained])
    ledger.write()


def has_changed_since_last_run(runs_directory: Path, cohort: Cohort) -> bool:
    """Returns whether the files of `cohort` differ from those of the latest run in `runs_directory`, if there is one.

    Format 2 kept no other record of a site's cohort.
    """
    split_paths = sorted(runs_directory.glob("*/split.csv"), key=lambda path: path.stat().st_mtime_ns)
    if not split_paths:
        return False
    stored_paths = {row["path"].removeprefix("'") for _, row in read_table(split_paths[-1], ["path"])}
    return stored_paths != set(cohort.files["path"])
