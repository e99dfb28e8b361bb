"""Detects subject IDs that name a visit or a recording of a person, such as P01_bl and P01_m12."""

import re

import numpy as np
import pandas as pd

_VISIT_TOKEN = re.compile(
    r"(?<![a-z])(?:"
    r"(?:19|20)\d\d(?:-\d\d-\d\d|_\d\d_\d\d|\.\d\d\.\d\d)"
    r"|(?:visit|vis|v|session|sess?|mr|month|mo|m|year|yr|y|week|wk|w|day|d|wave|time(?:point)?|tp|t"
    r"|scan|run|take|rec(?:ording)?|task)[ _.-]?\d+"
    r"|(?:follow[ _.-]?up|fu)(?:[ _.-]?\d+)?"
    r"|baseline|base|bl|screening|sc|pre|post|retest|rescan"
    r"|(?<=[ _.-])\d+[ _.-]?(?:months?|mo|m|years?|yr|y)"
    r")(?![a-z\d])"
)
_SEPARATORS = re.compile(r"[ _./-]+")
# The last part after a separator, or letters after a number: P01_2, P01_b and P01b all have the stem P01.
_SUFFIXED_ID = re.compile(r"(.+)[ _./-].+|(.*\d)[a-z]+\d*")
# Fewer stems than this may be classes or sites, as in AD_01 and CN_01.
MIN_PERSON_COUNT = 6
_MAX_VISIT_COUNT = 12
# The IDs of one person have one sex and mostly one label. Those of one site, such as 101-001 and 101-002, do not.
_MIN_CONSISTENT_FRACTION = 0.7


def find_visit_ids(files: pd.DataFrame, groups: np.ndarray) -> tuple[str, str] | None:
    """Returns two IDs that look like visits of one person and are in different `groups`, or None.

    Args:
      files: The columns `subject`, `label` and `sex` of each file.
      groups: For each file, the group that it is split with.
    """
    rows = files[["subject", "label", "sex"]].assign(group=groups).drop_duplicates()
    ids = rows["subject"].str.casefold()
    for select_suspects in (_select_by_visit_token, _select_by_extended_id, _select_by_suffix):
        suspects = select_suspects(rows, ids)
        if len(suspects):
            example_ids = suspects[suspects["stem"] == suspects["stem"].iloc[0]].drop_duplicates("group")["subject"]
            return example_ids.iloc[0], example_ids.iloc[1]
    return None


def get_person_stems(ids: pd.Series) -> pd.Series:
    """Returns the lower-case `ids` without their visit tokens, and with uniform separators.

    An ID is unchanged if the rest has no digit or is that of many `ids`: AD_M01 to AD_M40 are men, not monthly visits.
    """
    stems = ids.map(_remove_visit_tokens)
    has_digit = np.array([any(map(str.isdecimal, stem)) for stem in stems], bool)
    id_counts = ids.groupby(stems).transform("nunique")
    return stems.where(id_counts.le(_MAX_VISIT_COUNT) & has_digit, ids)


def _select_by_visit_token(rows: pd.DataFrame, ids: pd.Series) -> pd.DataFrame:
    """Selects IDs that differ only in a visit token or in separators, such as P01_bl and P01_m12."""
    return _select_divided(rows, get_person_stems(ids))


def _select_by_extended_id(rows: pd.DataFrame, ids: pd.Series) -> pd.DataFrame:
    """Selects IDs that are another ID with a suffix, such as P07_2 beside P07."""
    stems = ids.map(_remove_suffix)
    return _select_divided(rows, stems.where(stems.isin(ids), ids))


def _select_by_suffix(rows: pd.DataFrame, ids: pd.Series) -> pd.DataFrame:
    """Selects IDs that differ only in any suffix, if the stems are many and each has one label and sex."""
    stems = ids.map(_remove_suffix)
    divided = _select_divided(rows, stems)
    is_consistent = divided.groupby("stem")[["label", "sex"]].nunique().eq(1).all(axis=1)
    suffixes = {name.removeprefix(stem) for name, stem in zip(ids, stems, strict=True)}
    # Where few people have a second visit, the stems still outnumber the suffixes.
    person_count = stems.nunique() if len(suffixes) < stems.nunique() else len(is_consistent)
    if person_count >= MIN_PERSON_COUNT and is_consistent.mean() >= _MIN_CONSISTENT_FRACTION:
        return divided
    return divided.iloc[:0]


def _remove_visit_tokens(name: str) -> str:
    return _SEPARATORS.sub("_", _VISIT_TOKEN.sub("_", name)).strip("_")


def _remove_suffix(name: str) -> str:
    match = _SUFFIXED_ID.fullmatch(name)
    return match[1] or match[2] if match else name


def _select_divided(rows: pd.DataFrame, stems: pd.Series) -> pd.DataFrame:
    """Returns the `rows` whose stem occurs in several groups, with a column `stem`."""
    return rows.assign(stem=stems)[rows["group"].groupby(stems).transform("nunique") > 1]
