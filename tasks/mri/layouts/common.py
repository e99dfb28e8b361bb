"""What the readers of all layouts do alike."""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

import pandas as pd

from tff_ad.cohorts.listing import Listing, make_listing
from tff_ad.errors import UserError

from ..series import SeriesName, SeriesType, parse_description

Row = Mapping[str, str]
MAX_DAYS_TO_DIAGNOSIS = 183
NO_DIAGNOSIS_NOTE = f"Scans left out because no diagnosis lies within {MAX_DAYS_TO_DIAGNOSIS} days"
T1W_FILE = re.compile(r"sub-.+_T1w\.nii(\.gz)?")
_DESCRIBING_ENTITY = re.compile(r"_(?:acq-|rec-|(?=inv-))([^_]+)")
_PART_ENTITY = re.compile(r"_part-([^_]+)")


def noted(what: str, names: Collection[str]) -> list[str]:
    """A note of what was left out, if anything was."""
    return [f"{what}: {len(names)}, as {min(names)}."] if names else []


def find_nearest_label(day: int, labels_by_day: Mapping[int, str]) -> str:
    """The label that is nearest to `day`, the earlier of two equally near, or "" if none is near enough."""
    nearest = min(sorted(labels_by_day), key=lambda other: abs(other - day), default=None)
    return "" if nearest is None or abs(nearest - day) > MAX_DAYS_TO_DIAGNOSIS else labels_by_day[nearest]


def rank_t1w_files(paths: Iterable[str]) -> tuple[list[str], list[str]]:
    """Of `paths` with BIDS names, the whole-head magnitude images from best to worst, and notes on the others."""
    ranked = []
    omitted = collections.defaultdict(list)
    for path in paths:
        file_name = PurePosixPath(path).name
        name = parse_description(" ".join(_DESCRIBING_ENTITY.findall(file_name)))
        if set(_PART_ENTITY.findall(file_name)) - {"mag"}:
            omitted["Phase images left out"].append(path)
        elif name.series_type is SeriesType.OTHER:
            omitted["Images left out because their acq, rec or inv label names no T1 of the whole head"].append(path)
        else:
            ranked.append((rank_description(name._replace(has_contrast_agent="_ce-" in file_name)), path))
    return [path for _, path in sorted(ranked)], [note for item in omitted.items() for note in noted(*item)]


def rank_description(name: SeriesName) -> tuple[bool, ...]:
    """Lower is better, for scans of which only the `name` is known."""
    return not name.is_requested, name.has_background_noise, name.has_contrast_agent, name.is_mp2rage


def visit_listing(
    root: Path, scans: Sequence[Row], visits: Sequence[Row], notes: Sequence[str], family: str
) -> Listing:
    """Takes the first of the `scans` of each visit. `visits` are all that have a diagnosis, scanned or not."""
    firsts = {(scan["subject"], scan["visit"]): scan for scan in reversed(scans)}
    repeats = {scan["path"] for scan in scans} - {scan["path"] for scan in firsts.values()}
    notes = [*notes, *noted("Scans left out as repeats within a visit", repeats)]
    if not scans:
        raise UserError(f"{root} has no T1 scan with a diagnosis. {' '.join(notes)}")
    unscanned = [visit for visit in visits if (visit["subject"], visit["visit"]) not in firsts]
    return dataclasses.replace(
        make_listing(root, firsts.values(), notes, family),
        visits_without_files=pd.DataFrame(unscanned, columns=["subject", "visit", "label"]),
    )
