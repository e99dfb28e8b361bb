"""Puts a person's visits in order, and chooses among them. A label belongs to a visit."""

import dataclasses
import re

import pandas as pd

from tff_ad.cohorts import diagnoses
from tff_ad.cohorts.label_rules import LabelRules
from tff_ad.cohorts.labels import MAX_LISTED_LABELS, label_key
from tff_ad.cohorts.listing import Listing
from tff_ad.errors import UserError, listed
from tff_ad.settings import DataSettings

STABLE, PROGRESSIVE = "sMCI", "pMCI"
_DAYS_A_MONTH = 365.25 / 12
_MONTHS = {"d": 1 / _DAYS_A_MONTH, "w": 7 / _DAYS_A_MONTH, "m": 1, "y": 12}
_FIRST = re.compile(r"bl|base(line)?|sc(mri|reening)?")
_UNIT, _NUMBER = r"(?P<unit>d(ays?)?|w(eeks?)?|m(o|onths?)?|y(ears?)?)", r"(?P<number>\d+(\.\d+)?)"
_DURATIONS = (re.compile(f"{_UNIT}[ _-]?{_NUMBER}"), re.compile(f"{_NUMBER}[ _-]?{_UNIT}"))
_COUNTED = re.compile(rf"((?P<prefix>v|visit|mr|wave|t|tp|session|follow.?up|fu)[ _-]?)?{_NUMBER}")
_DATES = ("%Y/%m/%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d/%b/%Y", "%d/%b/%y", "%b/%d/%Y")
# One leap cycle, which has every length that a number of calendar months can have.
_START_DATES = pd.date_range("2000-01-01", "2003-12-31")


def with_chosen_visits(listing: Listing, settings: DataSettings) -> Listing:
    """Applies `--visits` to the rows that `--labels` does not drop.

    What becomes of a person depends on their own rows alone, as privacy needs.
    """
    if settings.visits == "all":
        return listing
    flag = f"--visits={settings.visits}"
    rules = LabelRules.parse(settings.labels)
    files = _drop_labels(listing.files, rules)
    if files.empty:
        raise UserError("--labels drops every class.")
    if unknown := list(files["path"][files["visit"].eq("") | files["subject"].eq("")]):
        raise UserError(
            f"{flag} needs a table that gives the subject and the visit of these files:{listed(unknown, 5)}"
        )
    history = _drop_labels(get_all_visits(listing), rules)
    history = add_visit_times(history, in_months=settings.visits == "conversion")
    chosen = files[history.loc["file", "time"] == 0]
    notes = [f"Files of later visits, left out by {flag}: {len(files) - len(chosen)}."]
    if dropped_count := len(listing.files) - len(files):
        notes.insert(0, f"Files dropped by --labels: {dropped_count}.")
    if settings.visits == "conversion":
        outcomes = _outcomes(history[history["time"] >= 0], rules, settings.within_months)
        without = outcomes.value_counts().drop([STABLE, PROGRESSIVE], errors="ignore")
        exclusions = [f"Subjects left out because {why}: {count}." for why, count in without.items()]
        notes += exclusions
        chosen = chosen.assign(label=chosen["subject"].str.casefold().map(outcomes))
        chosen = chosen[chosen["label"].isin([STABLE, PROGRESSIVE])]
        if chosen.empty:
            raise UserError(f"{flag} leaves nobody. {' '.join(exclusions)}")
    return dataclasses.replace(listing, files=chosen.reset_index(drop=True), notes=(*listing.notes, *notes))


def get_remaining_rules(listing: Listing, chosen: Listing, settings: DataSettings) -> LabelRules:
    """Returns the part of `--labels` that is left for the classes once `with_chosen_visits` has made `chosen`."""
    consumed_keys = set(map(label_key, get_all_visits(listing)["label"].unique()))
    if settings.visits != "conversion":
        consumed_keys -= set(map(label_key, chosen.files["label"].unique()))
    return LabelRules.parse(settings.labels).remove_rules(consumed_keys)


def get_all_visits(listing: Listing) -> pd.DataFrame:
    """Returns the files of the `listing` under the index "file", and its visits without a file under "none"."""
    parts = {"file": listing.files, "none": listing.visits_without_files}
    return pd.concat({name: rows for name, rows in parts.items() if rows is not None})


def add_visit_times(history: pd.DataFrame, in_months: bool) -> pd.DataFrame:
    """Adds `person`, and the `time` since their first file, to a `history` from `get_all_visits`.

    `in_months` is as for `visit_times`.
    """
    history = history.assign(person=history["subject"].str.casefold(), time=visit_times(history["visit"], in_months))
    first_times = history.loc["file"].groupby("person")["time"].min()
    return history.assign(time=history["time"] - history["person"].map(first_times))


def visit_times(visits: pd.Series, in_months: bool = False) -> pd.Series:
    """Numbers that put visits in order: months, unless the visits are only counted, which `in_months` refuses."""
    plain = _normalize_visits(visits)
    if (dates := dates_of(plain)) is not None:
        return (dates - dates.min()).dt.days / _DAYS_A_MONTH
    texts = list(plain.unique())
    readings = [{text: _months(text) for text in texts}]
    readings += [] if in_months else [_count_visits(texts)]
    for times in readings:
        if None not in times.values():
            return plain.map(times)
    unread = min(([text for text in texts if times[text] is None] for times in readings), key=len)
    ways = "as dates or as times such as m06" + ("" if in_months else ", or number them")
    raise UserError(f"These visits do not say when they were. Write all visits {ways}.{listed(unread, 5)}")


def dates_of(texts: pd.Series) -> pd.Series | None:
    """The days, if all are dates of one spelling. A time of day is dropped."""
    days = texts.str.replace(r"(?i)[ t_]\d\d?[:_]\d\d.*", "", regex=True).str.replace(r"[-., ]+", "/", regex=True)
    tried = (pd.to_datetime(days, format=spelling, errors="coerce") for spelling in _DATES)
    readings = [dates for dates in tried if dates.notna().all() and days.str.len().min() >= 6]
    if conflicting := [dates for dates in readings if not dates.equals(readings[0])]:
        example = texts[conflicting[0] != readings[0]].iloc[0]
        raise UserError(f"The date {example} could have its day or its month first. Write dates as YYYY-MM-DD.")
    return readings[0] if readings else None


def _normalize_visits(visits: pd.Series) -> pd.Series:
    return visits.str.strip().str.casefold().str.removeprefix("ses-")


def _drop_labels(rows: pd.DataFrame, rules: LabelRules) -> pd.DataFrame:
    dropped_labels = [label for label in rows["label"].unique() if rules.map_label(label) is None]
    return rows[~rows["label"].isin(dropped_labels)]


def _months(visit: str) -> float | None:
    for match in filter(None, (pattern.fullmatch(visit) for pattern in _DURATIONS)):
        return float(match["number"]) * _MONTHS[match["unit"][0]]
    return 0.0 if _FIRST.fullmatch(visit) else None


def _count_visits(visits: list[str]) -> dict[str, float | None]:
    """Returns the number of each of the `visits`, or None where it has none that can be compared with the others."""
    matches = [match for match in map(_COUNTED.fullmatch, visits) if match]
    # Follow-ups are numbered from the second visit, so fu1 cannot be ordered against v1 or v2.
    follow_ups = [match for match in matches if (match["prefix"] or "").startswith("f")]
    if len(follow_ups) < len(matches):
        matches = [match for match in matches if match not in follow_ups]
    numbers = {match[0]: float(match["number"]) for match in matches}
    return {visit: -1.0 if _FIRST.fullmatch(visit) else numbers.get(visit) for visit in visits}


def _outcomes(history: pd.DataFrame, rules: LabelRules, window: int) -> pd.Series:
    """For each person, their class or why they have none. `time` counts months from their first file."""
    keys = {label: label_key(rules.map_label(label) or "") for label in history["label"].unique()}
    has_mci = history["label"].map({label: diagnoses.is_mci(key) for label, key in keys.items()})
    has_dementia = history["label"].map({label: diagnoses.is_dementia(key) for label, key in keys.items()})
    is_unimpaired = history["label"].map(
        {
            label: diagnoses.excludes_impairment(key) or diagnoses.is_subjective_decline(key)
            for label, key in keys.items()
        }
    )
    if unknown_labels := sorted(history["label"][~(has_mci | has_dementia | is_unimpaired)].unique()):
        examples = unknown_labels[:MAX_LISTED_LABELS]
        raise UserError(
            f"--visits=conversion does not recognise these labels as healthy, MCI or dementia: {', '.join(examples)}. "
            f"Give {rules.format_extended_flag(examples, 'NEW')}, where each NEW is CN, MCI, dementia or drop."
        )
    is_within_window, reaches_window_end = _compare_with_window(history, window)
    has_conflict = has_dementia.groupby([history["person"], history["time"]]).transform("nunique") > 1
    facts = {
        "began_with_mci": has_mci & history["time"].eq(0),
        "progressed": has_dementia & is_within_window,
        "was_followed": ~has_dementia & reaches_window_end,
        "has_conflict": has_conflict & is_within_window,
    }
    people = pd.DataFrame(facts).groupby(history["person"]).any()
    outcomes = pd.Series(f"it is not known how they were after {window} months", people.index)
    outcomes[people["was_followed"]] = STABLE
    outcomes[people["progressed"]] = PROGRESSIVE
    outcomes[people["has_conflict"]] = "they have both dementia and another diagnosis at one visit"
    outcomes[~people["began_with_mci"]] = "they did not have MCI at their first visit"
    return outcomes


def _compare_with_window(history: pd.DataFrame, months: int) -> tuple[pd.Series, pd.Series]:
    """Returns whether each visit of `history` is at most, and whether it is at least, `months` after the first."""
    elapsed_days = (history["time"] * _DAYS_A_MONTH).round(3)
    window = pd.DateOffset(months=months)
    dates = dates_of(_normalize_visits(history["visit"]))
    if dates is None:
        # Without a start date, the anniversary may be any of several days: three years have 1095 or 1096.
        window_days = (_START_DATES + window - _START_DATES).days
        return elapsed_days <= window_days.max(), elapsed_days >= window_days.min()
    anniversaries = dates - pd.to_timedelta(elapsed_days.round(), unit="D") + window
    return dates <= anniversaries, dates >= anniversaries
