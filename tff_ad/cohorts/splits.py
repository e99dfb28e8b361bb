"""Decides which files are for training, validation and testing."""

import hashlib

import numpy as np
import pandas as pd

from tff_ad.errors import UserError, listed
from tff_ad.settings import SplitSettings


def split_files(files: pd.DataFrame, settings: SplitSettings, by_lot: bool = False) -> pd.Series:
    """Each file's split, stratified by class. A split that came with the data is kept.

    `by_lot` gives up the stratifying, so that no subject's split depends on another subject, as privacy needs.
    """
    unit = "subject" if settings.split == "subject" else "digest"
    given = files["split"].ne("").all() and not (settings.resplit or settings.folds or settings.test_site)
    if given:
        validate_given_split(files, unit)
    # A person whose diagnosis changed is dealt with those of their worst.
    units = files.groupby(unit).agg({"target": "max", "split": "first"})
    split = units["split"].copy() if given else pd.Series("train", units.index)
    if settings.folds:
        folds = _folds(units["target"], settings.folds, settings.split_seed or 0)
        if by_lot:
            folds = (_lots(files, settings, "fold") * settings.folds).astype(int) + 1
        split[folds == settings.fold] = "test"
    elif settings.test_site:
        split[files[unit][files["site"].str.casefold() == settings.test_site.casefold()].unique()] = "test"
        if not split.eq("test").any():
            raise UserError(f"--test_site={settings.test_site}: the data has no such site.")
    validation_fraction = settings.validation_fraction or 0.0
    if settings.test_fraction + validation_fraction >= 1:
        raise UserError("--test_fraction and --validation_fraction leave nothing to train on.")
    wanted = {"test": settings.test_fraction, "validation": validation_fraction}
    # A fold that happens to hold nobody must not make others the test set.
    fixed = {"test", *split} if settings.folds else set(split)
    to_draw = {name: share for name, share in wanted.items() if share and name not in fixed}
    free = units["target"][split == "train"]
    split.update(
        _by_lot(_lots(files, settings, "split")[free.index], to_draw)
        if by_lot
        else _stratified(free, to_draw, settings)
    )

    result = files[unit].map(split)
    if not result.eq("test").any():
        cause = "The lot fell on no subject; try another --split_seed" if by_lot else "No class has two subjects"
        raise UserError(f"Nobody is held out for testing. {cause}.")
    for label in sorted(set(files["label"]) - set(files["label"][result == "train"])):
        raise UserError(f"The split leaves no {label} to train on. Use another, or merge classes with --labels.")
    return result


def personal_keys(files: pd.DataFrame) -> pd.Series:
    """For each subject, a hash that depends on their own files alone, as a rank among the names would not."""
    return files.sort_values("digest").drop_duplicates("subject").set_index("subject")["digest"].sort_index()


def _stratified(targets: pd.Series, shares: dict[str, float], settings: SplitSettings) -> pd.Series:
    generator = np.random.default_rng([settings.split_seed or 0, 0, settings.fold - 1])
    split = pd.Series("train", targets.index)
    for _, members in targets.groupby(targets):
        remaining = generator.permutation(members.index)
        for name, share in shares.items():
            # Even a rare class is tested on and trained on, if it has two members.
            count = min(max(round(share * len(members)), name == "test"), len(remaining) - 1)
            split[remaining[:count]] = name
            remaining = remaining[count:]
    return split


def _by_lot(lots: pd.Series, shares: dict[str, float]) -> pd.Series:
    positions = np.searchsorted(np.cumsum(list(shares.values())), lots, side="right")
    return pd.Series(np.array([*shares, "train"], object)[positions], lots.index)


def _lots(files: pd.DataFrame, settings: SplitSettings, purpose: str) -> pd.Series:
    """For each subject, a number from 0 to 1."""

    def lot(key: str) -> float:
        return int(hashlib.sha256(f"{purpose} {settings.split_seed or 0} {key}".encode()).hexdigest()[:12], 16) / 16**12

    return personal_keys(files).map(lot)


def _folds(targets: pd.Series, folds: int, seed: int) -> pd.Series:
    """Each unit's fold, counted from 1: dealt in turn, class after class."""
    if folds > len(targets):
        raise UserError(f"--folds={folds} is more than the {len(targets)} subjects.")
    ordered = targets.sample(frac=1, random_state=np.random.default_rng([seed, 3])).sort_values(kind="stable")
    return pd.Series(np.arange(len(ordered)) % folds + 1, ordered.index)[targets.index]


def validate_given_split(files: pd.DataFrame, unit: str) -> None:
    """Raises `UserError` if a value of the column `unit` occurs in more than one `split` of `files`."""
    shared = files[files.groupby(unit)["split"].transform("nunique") > 1].drop_duplicates([unit, "split"])
    if len(shared):
        rows = [f"{row.subject}: {row.path} is in {row.split}" for row in shared.sort_values(unit).itertuples()]
        raise UserError(f"The data's own split shares people. Mend it, or use --resplit.{listed(rows)}")
