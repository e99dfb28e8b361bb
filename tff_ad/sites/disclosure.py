"""Statistical disclosure control: the sites decide together which sets of subjects a released number may describe.

Every method is collective: all sites call it with their own part of the same sets, and get the same answer. A set is
a boolean vector over a site's subjects.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from tff_ad.sites.collective import sum_over_sites
from tff_ad.sites.registry import SubjectRegistry

MIN_SUBJECTS = 5
SubjectSets = Sequence[np.ndarray]


class DisclosureControl:
    """Checks sets against the minimum and against all that were released before.

    Args:
      registry: This site's.
      released_ids: The sets that every site has recorded. No other can have been released.
      min_sites: The number of sites that a set's subjects must come from.
    """

    def __init__(self, registry: SubjectRegistry, released_ids: Sequence[str], min_sites: int) -> None:
        self._registry = registry
        self._released_ids = sorted(released_ids)
        self._min_sites = min_sites

    def find_sufficient(self, counts: np.ndarray, min_sites: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns which sets are large enough and which are empty, given this site's subject `counts` in each.

        `min_sites` may lower the required number of sites. Counts are clipped, so the sites learn no large one.
        """
        subject_counts, site_counts = sum_over_sites([np.minimum(counts, MIN_SUBJECTS), counts > 0])
        required_sites = min(self._min_sites, min_sites or self._min_sites)
        return (subject_counts >= MIN_SUBJECTS) & (site_counts >= required_sites), subject_counts == 0

    def are_sufficient(self, subject_sets: SubjectSets, min_sites: int | None = None) -> bool:
        """Returns whether each of the `subject_sets` has enough subjects from enough sites."""
        is_sufficient, _ = self.find_sufficient(np.sum(subject_sets, axis=1), min_sites)
        return bool(is_sufficient.all())

    def are_sufficient_or_empty(self, subject_sets: SubjectSets, min_sites: int | None = None) -> bool:
        is_sufficient, is_empty = self.find_sufficient(np.sum(subject_sets, axis=1), min_sites)
        return bool((is_sufficient | is_empty).all())

    def can_release(self, subject_sets: SubjectSets, min_sites: int | None = None) -> bool:
        """Returns whether each set is sufficient or empty, and so is its difference from each other or earlier one."""
        candidates = np.array(subject_sets)
        released = self._registry.load_released(self._released_ids)
        earlier = [((members ^ released.members) & released.comparable).sum(1) for members in candidates]
        mutual = [(members ^ candidates).sum(1) for members in candidates]
        counts = np.column_stack([candidates.sum(1), mutual, np.reshape(earlier, (len(candidates), -1))])
        is_sufficient, is_empty = self.find_sufficient(counts, min_sites)
        is_allowed = is_sufficient | is_empty
        first_earlier = 1 + len(candidates)
        # A set that is empty, or was released before, discloses nothing new.
        is_repeated = is_empty[:, 0] | is_empty[:, first_earlier:].any(1)
        return bool(is_allowed[:, :first_earlier].all() and (is_allowed[:, first_earlier:].all(1) | is_repeated).all())

    def try_release(self, subject_sets: SubjectSets, min_sites: int | None = None) -> bool:
        """Returns `can_release`. If that is True, every site has recorded the `subject_sets` as released."""
        if not self.can_release(subject_sets, min_sites):
            return False
        set_ids = sum_over_sites([self._registry.hash_set(members) for members in subject_sets])
        new_sets = {
            f"{set_id:x}": members
            for set_id, members in zip(set_ids, subject_sets, strict=True)
            if f"{set_id:x}" not in self._released_ids
        }
        if new_sets:
            self._registry.record_released(new_sets)
            self._released_ids += new_sets
            # This sum completes only after every site has recorded, whatever the coordinator fails to deliver.
            sum_over_sites([0])
        return True

    def release_groups(
        self, groups: Mapping[str, SubjectSets], parents: SubjectSets, min_sites: int | None = None
    ) -> list[str]:
        """Releases as many `groups` as leave a releasable remainder, and returns their names.

        Args:
          groups: For each name, one subset of each of the `parents`.
          parents: Released sets, from which a reader could subtract the groups.
          min_sites: As for `find_sufficient`.
        """
        names = [name for name, subject_sets in groups.items() if self.can_release(subject_sets, min_sites)]
        if not names:
            return []
        sizes = dict(zip(names, sum_over_sites([np.sum(groups[name]) for name in names]).tolist(), strict=True))
        names.sort(key=sizes.__getitem__, reverse=True)
        while names:
            selected = np.array([groups[name] for name in names])
            remainders = np.array(parents) & ~selected.any(0)
            if self.try_release([*np.concatenate(selected), *remainders], min_sites):
                break
            names.pop()
        return [name for name in groups if name in names]
