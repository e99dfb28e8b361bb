"""The allowlist of diagnosis names and rating scales, and their order of severity."""

import decimal
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence

_HEALTHY = re.compile(
    r"no[nt]?(demented|dementia|ad|impairment)|(healthy|normal)?controls?|healthy|normal"
    r"|cognitively(normal|unimpaired)|cn|cu|hc|nc|nl|cc|cdr0"
)
_ALZHEIMERS = r"(probable|possible)?(ad|alzheimer['\u2019]?s?(disease)?)"
_DEMENTIA_NAME = rf"(dementia|demented|dat|cd|{_ALZHEIMERS}(dementia)?|dementiadueto{_ALZHEIMERS})"
_SEVERITY_SUFFIX = rf"({_DEMENTIA_NAME}|impairment)?"
# From least to most severe. Dementia of no stated degree cannot be ranked against the three degrees.
_STAGES = (
    r"smc|scd|sci|subjective(memory|cognitive)(complaints?|concerns?|decline|impairment)",
    r"e(arly)?mci",
    rf"(verymild|questionable){_SEVERITY_SUFFIX}|cdr0\.5|s(table)?mci|(n?a|(non)?amnestic)?(mci|mildcognitiveimpairment)",
    r"l(ate)?mci|p(rogressive)?mci",
    rf"mild{_SEVERITY_SUFFIX}|cdr1",
    rf"moderate{_SEVERITY_SUFFIX}|cdr2",
    rf"severe{_SEVERITY_SUFFIX}|cdr3",
    rf"{_DEMENTIA_NAME}|disease",
)
UNKNOWN_STAGE = len(_STAGES)
_SUBJECTIVE, _MCI, _DEGREES, _DEMENTIA = 0, {1, 2, 3}, {4, 5, 6}, 7
_CONVERSION_OUTCOME = re.compile(r"(s(table)?|p(rogressive)?)mci")
_CDR_SCORES = {0.5, 1.0, 2.0, 3.0}
_NUMBERED = re.compile(r"(\D*?)([-+]?\d+(?:[.,]\d+)?)")


def label_key(label: str) -> str:
    """Spellings that differ in case, or in spaces, hyphens or underscores between words, are one class.

    So are 1 and 1.0. A sign, or a mark between two digits, is part of the label.
    """
    plain = unicodedata.normalize("NFKC", label).casefold().replace("\N{MINUS SIGN}", "-").strip().rstrip(".")
    plain = re.sub(r"(?<=[^\W\d_])[ _]*-(?=[ _])|(?<=[^\W\d_])-(?=\w)|(?<=[\w ])-(?=[^\W\d])", "", plain)
    plain = re.sub(r"(?<![\d _])[ _]+|[ _]+(?![\d _])", "", plain)
    if match := _NUMBERED.fullmatch(plain):
        return f"{match[1]}{decimal.Decimal(match[2].replace(',', '.')).normalize() + 0:f}"
    return plain


def get_stage(key: str) -> int:
    """Returns the rank in severity of the diagnosis with this `label_key`, or `UNKNOWN_STAGE`."""
    return next((rank for rank, pattern in enumerate(_STAGES) if re.fullmatch(pattern, key)), UNKNOWN_STAGE)


def is_healthy(key: str) -> bool:
    return bool(_HEALTHY.fullmatch(key))


def excludes_impairment(key: str) -> bool:
    """As `is_healthy`, but False for non-AD, which in some cohorts is another dementia."""
    return is_healthy(key) and not key.endswith("ad")


def is_disease(key: str) -> bool:
    return get_stage(key) != UNKNOWN_STAGE


def is_subjective_decline(key: str) -> bool:
    """True for a complaint without objective impairment, which studies count either as healthy or as disease."""
    return get_stage(key) == _SUBJECTIVE


def is_mci(key: str) -> bool:
    """True if `key` is a diagnosis of MCI at one visit. sMCI and pMCI describe several visits."""
    return get_stage(key) in _MCI and not _CONVERSION_OUTCOME.fullmatch(key)


def is_dementia(key: str) -> bool:
    """True if `key` names dementia. "mild" and "disease" alone do not."""
    return bool(re.fullmatch(rf"(mild|moderate|severe)?{_DEMENTIA_NAME}|cdr[123]", key))


def is_numbered(key: str) -> bool:
    return bool(_NUMBERED.fullmatch(key))


def is_less_severe(key: str, healthy_key: str) -> bool:
    """True if `key` names health, or a stage that is no later than that of `healthy_key`."""
    return is_healthy(key) or (is_disease(healthy_key) and get_stage(key) <= get_stage(healthy_key))


def select_diseases(keys: Collection[str], healthy_key: str) -> set[str]:
    """Returns those of the `keys` that are known to be more severe than `healthy_key`, by name or by rating scale."""
    candidates = {key for key in keys if key != healthy_key and not is_less_severe(key, healthy_key)}
    named = set(filter(is_disease, candidates))
    if named and not is_numbered(healthy_key):
        # Beside named diagnoses, a number is a code and not a grade.
        return named
    return named | _select_scale_grades(candidates, healthy_key)


def _select_scale_grades(keys: Collection[str], healthy_key: str) -> set[str]:
    """Returns the `keys` that are CDR scores, or that count up or down from `healthy_key` without a gap."""
    matches = [match for key in keys if (match := _NUMBERED.fullmatch(key))]
    healthy_match = _NUMBERED.fullmatch(healthy_key)
    prefixes = {healthy_match[1]} if healthy_match else {match[1] for match in matches}
    if len(prefixes) != 1:
        return set()
    origin = float(healthy_match[2]) if healthy_match else 0.0
    keys_by_value = {float(match[2]): match[0] for match in matches if match[1] in prefixes and float(match[2]) >= 0}
    values = _count_from(origin, 1, keys_by_value) or _count_from(origin, -1, keys_by_value)
    if origin == 0:
        values |= _CDR_SCORES & keys_by_value.keys()
    return {keys_by_value[value] for value in values}


def _count_from(origin: float, step: int, values: Collection[float]) -> set[float]:
    """Returns `origin + step`, `origin + 2 * step` and so on, up to the first that is not in `values`."""
    consecutive: set[float] = set()
    for step_count in range(1, len(values) + 1):
        if origin + step_count * step not in values:
            break
        consecutive.add(origin + step_count * step)
    return consecutive


def sort_by_severity(
    healthy: str, others: Collection[str], rank: Callable[[str], int] = get_stage
) -> tuple[Sequence[str], bool]:
    """Returns the key `healthy` and the `others` in order, and whether that order is known.

    `rank` gives the stage of a key that is not on a numeric scale.
    """
    numbered = {key: match for key in (healthy, *others) if (match := _NUMBERED.fullmatch(key))}
    if numbered.keys() >= set(others) and len({numbered[key][1] for key in others}) == 1:
        values = {key: float(match[2]) for key, match in numbered.items()}
        rising = sorted(others, key=values.__getitem__)
        if healthy not in values:
            # Without a number for health, a scale may run either way, but a CDR does not.
            return [healthy, *rising], len(others) == 1 or numbered[rising[0]][1] == "cdr"
        if values[healthy] > values[rising[-1]]:
            return [healthy, *reversed(rising)], True
        return [healthy, *rising], values[healthy] < values[rising[0]]
    stages = {rank(key) for key in others}
    clear = (
        len(stages) == len(others) and UNKNOWN_STAGE not in stages and not (_DEMENTIA in stages and stages & _DEGREES)
    )
    return [healthy, *sorted(others, key=lambda key: (rank(key), key))], clear or len(others) == 1
