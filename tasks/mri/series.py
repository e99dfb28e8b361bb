"""Classifies a series by its description, for DICOM directories and for ADNI's collection table alike."""

import enum
import re
from typing import NamedTuple


def _compile_words(pattern: str) -> re.Pattern[str]:
    """Matches `pattern` where no letter adjoins it. Digits may, as in 3DT1 and MPRAGE2."""
    return re.compile(rf"(?<![a-z])(?:{pattern})(?![a-z])")


# The vendors' names of 3D T1-weighted gradient echoes, and ADNI's of its corrected images.
_T1_SEQUENCE = re.compile(
    r"(me ?)?mp ?rage|mp ?2 ?rage|(ir ?|e)?f?spgr|bravo|efgre ?3d|tfl ?3d|3d ?tfe|tfe ?3d|(?<![a-z])(mpr|mt1)(?![a-z])"
)
_T1_CONTRAST = re.compile(r"(?<![a-z])(?:[se]|3d|sag|ax|cor)?t1(?:w|ffe|tfe|se)?(?![a-z\d])")
# Each overrules a T1 name, as in t1_localizer, T1_map and t1_mp2rage_INV1. A name in neither list is not accepted.
_OTHER_CONTRAST = re.compile(
    r"flair|scout|locali[sz]er|survey|calibration|field ?map|fmri|diffusion|perfusion|hippo|angio|smart ?brain|phantom|"
    r"(?<![a-z])[se]?t2|(?<![a-z])b[01] ?map|t1 ?map|t1 ?images|t1 ?rho|(?<![a-z])inv ?[12]|mask(?!ed)|"
    + _compile_words(
        "pdw?|double tse|dual|dwi|dti|diff|adc|swi|swan|qsm|bold|p?c?asl|cbf|tof|mra|mrv|mip|loc|stir|dir|psir|"
        "fgatir|wmn|phase(?! [aplr] ?[aplr])|dce|dyn|moco|setter|aseg|aparc|seg|spine|neck|orbits?|pituitary|iac"
    ).pattern
)
_AGENT_WORDS = "contrast|gd|gad|gado|ce|km|mdc"
_CONTRAST_AGENT = re.compile(r"\+ ?c(?![a-z])|(?<![a-z])c ?\+|" + _compile_words(f"post|{_AGENT_WORDS}").pattern)
_NO_CONTRAST_AGENT = _compile_words(f"(pre|non?|without|wo|w o|ohne|senza|sans) ?({_AGENT_WORDS})")
_REPEAT = _compile_words("repeat|rpt|rep|rescan|mpr r")
_MP2RAGE = re.compile(r"mp ?2 ?rage")
_DENOISED = re.compile(r"uni ?den|denoised")
# Plane, acceleration and corrections, none of which changes the contrast.
_NEUTRAL_WORDS = _compile_words(
    "sag|sagittal|ax|axial|tra|trans|cor|coronal|iso|d|mm|x|p|s|ns|nd|dis|norm|we|ir|tfe|tfl|ffe|fl|cs|pre|rms|wip|"
    "accel|accelerated|grappa|sense|asset|arc|ipat|pat|adni|brain|head|vol|volume|anat|uni|den|images|"
    "gradwarp|b|correction|n|m|scaled"
)


class SeriesType(enum.Enum):
    T1 = enum.auto()
    OTHER = enum.auto()
    UNKNOWN = enum.auto()


class SeriesName(NamedTuple):
    """What a description says.

    Attributes:
      series_type: Whether it names a T1, something else, or nothing that is known.
      is_requested: True if `--t1_series` lists it.
      has_contrast_agent: True for a scan after gadolinium.
      names_3d_sequence: True if it names a sequence such as MPRAGE, and not only the contrast.
      is_mp2rage: True for MP2RAGE, whose contrast differs from that of the other sequences.
      has_background_noise: True for an MP2RAGE image that is not denoised.
      unknown_words: The words that none of the above explains.
    """

    series_type: SeriesType
    is_requested: bool
    has_contrast_agent: bool
    names_3d_sequence: bool
    is_mp2rage: bool
    has_background_noise: bool
    unknown_words: frozenset[str]


def parse_description(description: str, t1_series: str = "") -> SeriesName:
    """Classifies a series' `description`. `t1_series` is the value of `--t1_series`, whose names overrule the lists."""
    text = _normalize(description)
    is_requested = bool(text) and text in map(_normalize, t1_series.split(","))
    if is_requested:
        series_type = SeriesType.T1
    elif _OTHER_CONTRAST.search(text):
        series_type = SeriesType.OTHER
    elif _T1_SEQUENCE.search(text) or _T1_CONTRAST.search(text):
        series_type = SeriesType.T1
    else:
        series_type = SeriesType.UNKNOWN

    remainder = text
    for pattern in (_REPEAT, _T1_SEQUENCE, _T1_CONTRAST, _NO_CONTRAST_AGENT, _CONTRAST_AGENT, _NEUTRAL_WORDS):
        remainder = pattern.sub(" ", remainder)
    return SeriesName(
        series_type=series_type,
        is_requested=is_requested,
        has_contrast_agent=bool(_CONTRAST_AGENT.search(_NO_CONTRAST_AGENT.sub(" ", text))),
        names_3d_sequence=bool(_T1_SEQUENCE.search(text)),
        is_mp2rage=bool(_MP2RAGE.search(text)),
        has_background_noise=bool(_MP2RAGE.search(text)) and not _DENOISED.search(text),
        unknown_words=frozenset(re.findall("[a-z]+", remainder)),
    )


def _normalize(description: str) -> str:
    """Lower case, with one space between words, since archives replace punctuation by underscores."""
    return " ".join(re.findall(r"[a-z\d+]+", description.casefold()))
