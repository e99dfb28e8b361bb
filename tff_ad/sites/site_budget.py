"""A site's privacy ledger across all runs, kept in its kit so that no other --out can spend the budget again."""

import hashlib
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from tff_ad.aggregators.private_mean import secret_normal
from tff_ad.cohorts.cohort import Cohort
from tff_ad.privacy.budget import Budget, count_deviation
from tff_ad.settings import RunSettings
from tff_ad.sites.blocks import BlockSelection, choose_block, get_subject_ids
from tff_ad.sites.kits import Kit
from tff_ad.sites.refusals import Reason, Refusal
from tff_ad.storage.files import write_json
from tff_ad.storage.run_folder import FORMAT_VERSION, read_versioned

SPENT = "spent.json"
TRAINED = "trained"
SCORED = "scored"


class SiteLedger:
    """The ledger in `kit`. Every change is on disk when its method returns.

    Under a budget, it records the role of each block and subject: `TRAINED` on with noise, or `SCORED` without.

    Attributes:
      content: As it is stored.
    """

    def __init__(self, kit: Kit) -> None:
        self._path = kit.folder / SPENT
        self.policy = kit.policy
        roles: dict[str, Any] = {role: {"blocks": [], "subjects": []} for role in (TRAINED, SCORED)}
        stored = read_versioned(self._path) if self._path.exists() else {}
        self.content: dict[str, Any] = {"runs": {}, "roles": roles, **stored}

    def write(self) -> None:
        write_json(self._path, self.content | {"format_version": FORMAT_VERSION})

    def get_blocks(self, role: str) -> list[int]:
        return self.content["roles"][role]["blocks"]

    def keep_roles(self, cohort: Cohort, blocks: pd.Series, subject_hashes: pd.Series) -> pd.Series:
        """Returns `blocks`, with any subject who has a recorded role in a block of that role.

        A subject is recognised by their ID or by any file, so a new ID or new files do not change their role.
        """
        identifiers = _list_identifiers(cohort)
        subjects_by_role = {
            role: set(identifiers.index[identifiers.isin(recorded["subjects"])])
            for role, recorded in self.content["roles"].items()
        }
        if both := sorted(subjects_by_role[TRAINED] & subjects_by_role[SCORED]):
            raise Refusal(Reason.DATA, f"{both[0]} has files of a subject trained on and of one scored. Remove either.")
        blocks = blocks.copy()
        for role, subjects in subjects_by_role.items():
            for subject in subjects:
                if blocks[subject] not in self.get_blocks(role):
                    blocks[subject] = choose_block(self.get_blocks(role), subject_hashes[subject])
        return blocks

    def validate_selection(self, selection: BlockSelection) -> None:
        """Under a budget, raises `Refusal` if `selection` would give a block the other role."""
        held_out = {*selection["test"], *selection["validation"]}
        conflicts = held_out.intersection(self.get_blocks(TRAINED))
        conflicts |= set(selection["train"]).intersection(self.get_blocks(SCORED))
        if self.policy.epsilon and conflicts:
            raise Refusal(Reason.SPLIT, f"The blocks {sorted(conflicts)} have had the other role.")

    def add_role(self, role: str, blocks: Collection[int], cohort: Cohort, subjects: Collection[str]) -> None:
        """Under a budget, adds these `blocks` and `subjects` of `cohort` to `role`. Call `write` before any reply."""
        if self.policy.epsilon:
            recorded = self.content["roles"][role]
            identifiers = _list_identifiers(cohort)
            recorded["blocks"] = sorted({*recorded["blocks"], *blocks})
            recorded["subjects"] = sorted({*recorded["subjects"], *identifiers[identifiers.index.isin(subjects)]})


def _list_identifiers(cohort: Cohort) -> pd.Series:
    """Returns hashes of each subject's ID and of each of their files, indexed by subject."""
    ids = get_subject_ids(cohort).map(lambda subject_id: hashlib.sha256(ascii(subject_id).encode()).hexdigest())
    return pd.concat([ids, cohort.files.set_index("subject")["digest"]]).str[:16]


class SiteBudget:
    """One private run's entry in the `ledger`. The run is charged in full before its first noisy reply.

    Each site adds 1 / (sites - 1) of the noise variance, so the rest suffices if one site gives its own away.

    Args:
      ledger: The site's.
      run_id: The coordinator's name for the run.
      sites: All who take part.
      settings: The run's.
      subject_count: The number of this site's training subjects.
    """

    def __init__(
        self, ledger: SiteLedger, run_id: str, sites: tuple[str, ...], settings: RunSettings, subject_count: int
    ) -> None:
        self._ledger = ledger
        self._settings = settings
        self._subject_count = subject_count
        self._noise_scale = max(len(sites) - 1, 1) ** -0.5
        # Under other terms it is another run, whatever the coordinator calls it.
        terms = [getattr(settings, name) for name in ("dp_epsilon", "dp_delta", "dp_sampling", "dp_subjects", "rounds")]
        self._key = f"{run_id}-{hashlib.sha256(ascii([terms, sites]).encode()).hexdigest()[:8]}"
        runs = ledger.content["runs"]
        self._entry = runs.get(self._key, {"epsilon": settings.dp_epsilon, "delta": settings.dp_delta, "rounds": 0})
        if ledger.policy.epsilon:
            for name, limit in (("epsilon", ledger.policy.epsilon), ("delta", ledger.policy.delta)):
                spent = sum(entry[name] for entry in (runs | {self._key: self._entry}).values())
                if spent > limit * (1 + 1e-9):
                    raise Refusal(Reason.BUDGET, f"With this run, {name} would add up to {spent:g} of {limit:g}.")
        # Only the coordinator divides by the count, so any will do here.
        self._plan = Budget.for_count(settings, settings.rounds or 0, 1)

    def get_noisy_count(self) -> float:
        """Returns the same value each time. Every site draws once for this entry, so there is only one total."""
        deviation = count_deviation(self._settings)
        if not deviation:
            raise Refusal(Reason.REQUEST)
        self._entry.setdefault("count", self._subject_count + self._noise_scale * deviation * float(secret_normal(())))
        self._charge()
        return self._entry["count"]

    def spend_round(self) -> np.ndarray:
        """Pays for a round, also one that is asked for again, and returns the indices of the sampled subjects."""
        if self._entry["rounds"] >= self._plan.steps:
            raise Refusal(Reason.ROUNDS_SPENT)
        self._entry["rounds"] += 1
        self._charge()
        return self._plan.sample(self._subject_count)

    def add_noise(self, sums: list[np.ndarray]) -> list[np.ndarray]:
        """Adds noise to the vectors in `sums`, the clipped updates, and zeroes the scalars, which are exact counts."""
        deviation = self._noise_scale * self._plan.noise_multiplier * self._plan.clip
        return [
            (leaf + deviation * secret_normal(leaf.shape)).astype(leaf.dtype) if leaf.ndim else np.zeros_like(leaf)
            for leaf in sums
        ]

    def _charge(self) -> None:
        self._ledger.content["runs"][self._key] = self._entry
        self._ledger.write()
