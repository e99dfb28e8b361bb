"""DementiaBank's corpora, each read by a small adapter. They are known by their content, not their folder's name."""

from collections.abc import Mapping
from pathlib import Path

from tff_ad.cohorts.listing import Listing
from tff_ad.errors import UserError

from .. import SpeechOptions
from . import adress, adress_m, adresso, pitt, taukadial
from .download import Download

_READERS = {
    "ADReSS 2020": adress.read,
    "ADReSSo": adresso.read,
    "ADReSS-M": adress_m.read,
    "TAUKADIAL": taukadial.read,
    "Pitt": pitt.read,
}


def read_corpus(root: Path, options: SpeechOptions, columns: Mapping[str, str]) -> Listing | None:
    download = Download(root, options, columns)
    found = {name: rows for name, read in _READERS.items() if (rows := read(download))}
    if len(found) > 1:
        raise UserError(f"{root} holds {' and '.join(found)}, which may share people. Name the folder of one.")
    if options.adress_subset == "paper" and "ADReSS 2020" not in found:
        raise UserError(f"--adress_subset=paper needs ADReSS 2020, and {root} does not hold it.")
    for name, rows in found.items():
        # The ADReSS corpora are drawn from Pitt, under new ids.
        return download.listing(name, rows, family="" if name == "TAUKADIAL" else "Pitt")
    return None
