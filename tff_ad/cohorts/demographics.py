"""Gives site, sex and age one spelling. The columns stay text, with "" for unknown."""

import dataclasses
import re
from collections.abc import Callable

import pandas as pd

from tff_ad.cohorts.listing import Listing
from tff_ad.cohorts.missing_values import is_missing_value
from tff_ad.errors import UserError, listed

_MAX_AGE = 125
_SEXES = {
    **dict.fromkeys(("f", "female", "woman"), "female"),
    **dict.fromkeys(("m", "male", "man"), "male"),
    **dict.fromkeys(("o", "other", "diverse", "intersex", "nonbinary", "non-binary"), "other"),
    # ADNI and DICOM exports write these for an unknown sex.
    **dict.fromkeys(("u", "x"), ""),
}
# Which code means which sex differs between archives, so a code stays a group of its own.
_SEX_CODE = re.compile(r"([012])(?:[.,]0+)?")
# Archives write everyone over 89 as 89+ or 90+.
_AGE = re.compile(r"(\d{1,3}(?:[.,]\d+)?(?:e\+?0?[012])?) *(?:\+|y|years)?", re.IGNORECASE)


def normalize_demographics(listing: Listing) -> Listing:
    """Returns the `listing` with missing-value codes as "". Raises `UserError` for an unrecognised sex or age."""
    files = listing.files
    sexes = _parse_column(files, "sex", _parse_sex, "F, M, female, male, other or a code from 0 to 2")
    ages = _parse_column(files, "age", _parse_age, f"in years, up to {_MAX_AGE}")
    notes = list(listing.notes)
    for column, values in (("sex", sexes), ("age", ages)):
        codes = files[column][values.eq("") & files[column].ne("")]
        if len(codes):
            notes.append(f"Files whose {column} is a missing-value code, such as {codes.min()}: {len(codes)}.")
    files = files.assign(site=normalize_sites(files["site"]), sex=sexes, age=ages)
    return dataclasses.replace(listing, files=files, notes=tuple(notes))


def normalize_sites(sites: pd.Series) -> pd.Series:
    """Gives `sites` that differ only in case one spelling."""
    spellings = {site.casefold(): site for site in sorted(sites.unique(), reverse=True)}
    return sites.str.casefold().map(spellings)


def parse_years(text: str) -> float | None:
    """Returns the number of years that `text` states, or None."""
    match = _AGE.fullmatch(text)
    return float(match[1].replace(",", ".")) if match else None


def _parse_column(files: pd.DataFrame, column: str, parse: Callable[[str], str | None], expected: str) -> pd.Series:
    parsed = {text: parse(text) for text in files[column].unique()}
    invalid_texts = [text for text, value in parsed.items() if value is None]
    if invalid_texts:
        examples = files[files[column].isin(invalid_texts)].drop_duplicates(column)
        raise UserError(
            f"These values of {column} are not {expected}. Correct them, or ignore the column with "
            f"--columns={column}:none.{listed(list(examples['path'] + ': ' + examples[column]))}"
        )
    return files[column].map(parsed)


def _parse_sex(text: str) -> str | None:
    if match := _SEX_CODE.fullmatch(text):
        return match[1]
    return "" if is_missing_value(text) else _SEXES.get(text.casefold())


def _parse_age(text: str) -> str | None:
    years = parse_years(text)
    if years is not None and 0 < years <= _MAX_AGE:
        return f"{years:g}"
    # Anonymisers write 0 for an age that they removed.
    return "" if years == 0 or is_missing_value(text) else None
