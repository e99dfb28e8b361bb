"""A site's ten fixed blocks of subjects. A run's settings select blocks, and cannot move a subject between them."""

import hashlib
import hmac
from collections.abc import Collection, Mapping, Sequence

import pandas as pd

from tff_ad.cohorts.cohort import Cohort
from tff_ad.cohorts.splits import personal_keys, validate_given_split
from tff_ad.errors import UserError
from tff_ad.runs.federation import get_given_splits
from tff_ad.runs.seen import normalize_subject_names
from tff_ad.settings import SplitSettings

BLOCK_COUNT = 10
# Where a site's data has a split of its own, its held-out subjects are in these blocks, and the rest in the others.
_BLOCKS_OF_GIVEN_SPLIT = {"test": (0, 1), "validation": (2,)}
# The blocks of "train", "validation" and "test".
BlockSelection = dict[str, list[int]]


def get_subject_ids(cohort: Cohort) -> pd.Series:
    """Returns for each subject an ID that does not depend on other subjects: their name, or else a file's digest."""
    first_digests = personal_keys(cohort.files)
    if cohort.people.names.empty:
        return first_digests
    return normalize_subject_names(first_digests.index.to_series())


def hash_subjects(cohort: Cohort, consortium_key: bytes) -> pd.Series:
    """Returns for each subject a keyed hash of their ID, which is the same at every site."""

    def hash_id(subject_id: str) -> int:
        digest = hmac.digest(consortium_key, b"block " + subject_id.encode(errors="surrogateescape"), "sha256")
        return int.from_bytes(digest[:7])

    return get_subject_ids(cohort).map(hash_id)


def assign_blocks(cohort: Cohort, subject_hashes: pd.Series) -> pd.Series:
    """Returns each subject's block, from their `subject_hashes` and any split that the data itself gives."""
    # Under the default settings, since a run's must not move a subject.
    given_splits = get_given_splits(cohort, SplitSettings())
    if not given_splits:
        return subject_hashes % BLOCK_COUNT
    candidates = _get_given_blocks(given_splits)
    subject_splits = cohort.files.groupby("subject")["split"].min()
    blocks = [choose_block(candidates[subject_splits[subject]], value) for subject, value in subject_hashes.items()]
    return pd.Series(blocks, subject_hashes.index)


def choose_block(candidates: Sequence[int], subject_hash: int) -> int:
    return candidates[subject_hash % len(candidates)]


def select_site_blocks(cohort: Cohort, settings: SplitSettings) -> BlockSelection:
    """Returns `select_blocks` for a site's `cohort`, whose own split holds unless `settings` override it."""
    given_splits = get_given_splits(cohort, settings)
    if given_splits:
        validate_given_split(cohort.files, "subject")
    return select_blocks(settings, given_splits)


def select_blocks(settings: SplitSettings, given_splits: Collection[str] = ()) -> BlockSelection:
    """Returns the blocks of each split. Fractions are rounded to whole blocks, and `given_splits` are not drawn."""
    selection = _get_given_blocks(given_splits)
    seed = settings.split_seed or 0
    available = sorted(selection["train"], key=lambda block: hashlib.sha256(f"{seed} {block}".encode()).digest())
    block_counts = {
        "test": _round_to_blocks(settings.test_fraction),
        "validation": _round_to_blocks(settings.validation_fraction or 0),
    }
    if settings.folds:
        if settings.folds > BLOCK_COUNT:
            raise UserError(f"--folds={settings.folds} is more than the {BLOCK_COUNT} blocks of subjects at a site.")
        start = (settings.fold - 1) * BLOCK_COUNT // settings.folds
        block_counts["test"] = settings.fold * BLOCK_COUNT // settings.folds - start
        available = available[start:] + available[:start]
    for split, block_count in block_counts.items():
        if split not in selection:
            selection[split] = sorted(available[:block_count])
            available = available[block_count:]
    if not available:
        raise UserError(
            f"--test_fraction={settings.test_fraction} and --validation_fraction={settings.validation_fraction} leave "
            f"none of a site's {BLOCK_COUNT} blocks of subjects to train on."
        )
    return selection | {"train": sorted(available)}


def describe_blocks(selection: BlockSelection) -> dict[str, int]:
    """Returns the number of blocks in each split, for a summary."""
    return {split: len(selection[split]) for split in ("train", "validation", "test")}


def split_by_blocks(cohort: Cohort, blocks: pd.Series, selection: Mapping[str, Sequence[int]]) -> pd.Series:
    """Returns each file's split, given each subject's block in `blocks`."""
    split_of_block = {block: split for split, selected in selection.items() for block in selected}
    return cohort.files["subject"].map(blocks).map(split_of_block)


def _round_to_blocks(fraction: float) -> int:
    return max(int(fraction * BLOCK_COUNT + 0.5), 1) if fraction else 0


def _get_given_blocks(given_splits: Collection[str]) -> BlockSelection:
    held_out = {split: list(blocks) for split, blocks in _BLOCKS_OF_GIVEN_SPLIT.items() if split in given_splits}
    reserved = {block for blocks in held_out.values() for block in blocks}
    return held_out | {"train": [block for block in range(BLOCK_COUNT) if block not in reserved]}
