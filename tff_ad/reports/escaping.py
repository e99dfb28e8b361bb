"""Escapes users' text, such as labels and paths, for the terminal, Markdown and LaTeX."""

import re

# Control characters except the newline, surrogates (undecodable bytes of a path), and bidirectional overrides.
_CONTROL_CHARACTER = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_MARKDOWN_SYNTAX = re.compile(
    r"""
    [\\`*_<>|&$~\#{}]
    | \](?=[(\[:])  # ends the text of a link, an image or a link definition
    | :(?=//) | (?<=www)\.  # makes an automatic link
    | ^[-+=](?![\d.])  # starts a list item, a rule or a heading's underline
    """,
    re.VERBOSE,
)
_LATEX_REPLACEMENTS = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "]": "{]}"},
        **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "*": "{*}", "`": r"\textasciigrave{}"},
    }
)


def escape_control_characters(text: str) -> str:
    """Returns `text` with each control character except the newline as a Python escape sequence."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_markdown(text: str) -> str:
    """Returns `text` as one line of literal Markdown."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", _format_one_line(text))


def escape_latex(text: str) -> str:
    """Returns `text` as one line of literal LaTeX."""
    return _format_one_line(text).translate(_LATEX_REPLACEMENTS)


def _format_one_line(text: str) -> str:
    return escape_control_characters(" ".join(text.split()))
