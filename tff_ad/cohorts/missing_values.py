"""The codes and words that tables use for a missing value."""

import re

# Negative integers and repeated digits are the conventions of ADNI, NACC, SPSS and REDCap exports.
_MISSING_CODE = re.compile(r"(-\d+|9|99|9{2,}[789]|7{3,}|8{3,})([.,]0+)?")
_MISSING_TEXT = re.compile(
    r"|na|nan|null|none|unk|unknown|missing|pending|tbd|unspecified|undetermined|unlabell?ed"
    r"|not(known|available|applicable|assessed|recorded|reported|specified|stated|given|done)|no(data|label)"
)
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")
# Other negative IDs occur where they are signed hashes.
_NEGATIVE_ID_CODE = re.compile(r"-(\d|9+)([.,]0+)?")


def is_missing_value(text: str) -> bool:
    """True if `text` is empty, only punctuation, a spreadsheet error, a word such as Unknown or a code such as 999."""
    return _is_missing_text(text) or bool(_MISSING_CODE.fullmatch(text.strip().replace("\N{MINUS SIGN}", "-")))


def is_missing_id(text: str) -> bool:
    """As `is_missing_value` for the `text` of an ID, which may be any positive number."""
    return _is_missing_text(text) or bool(_NEGATIVE_ID_CODE.fullmatch(text))


def _is_missing_text(text: str) -> bool:
    letters_and_digits = re.sub(r"[\W_]", "", text.casefold())
    return bool(_MISSING_TEXT.fullmatch(letters_and_digits) or _SPREADSHEET_ERROR.fullmatch(text))
