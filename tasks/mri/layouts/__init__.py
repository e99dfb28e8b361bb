"""The ways in which archives lay out their scans. Each is built from its public description."""

from collections.abc import Mapping
from pathlib import Path

from tff_ad.cohorts.listing import Listing

from .adni import read_adni
from .bids import has_participants_table, read_bids
from .oasis import read_oasis
from .oasis3 import read_oasis3


def read_layout(root: Path, columns: Mapping[str, str], t1_series: str) -> Listing | None:
    """The archive at `root`, or None if its layout is not known. The other arguments are the flags of their names."""
    if has_participants_table(root):
        return read_bids(root, columns)
    return read_adni(root, t1_series) or read_oasis(root) or read_oasis3(root) or read_bids(root, columns)
