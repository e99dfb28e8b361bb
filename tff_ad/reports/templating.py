"""Fills the templates, in which users' text stays text."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from tff_ad.reports.escaping import escape_control_characters, escape_latex, escape_markdown


@jinja2.pass_context
def _escape_value(context: jinja2.runtime.Context, value: Any) -> Any:
    """Escapes every printed `value` for the template's language, unless the template marks it as `safe`."""
    if hasattr(value, "__html__"):
        return value
    # HTML's own syntax is escaped afterwards, by `autoescape`.
    escape_by_suffix = {".html": escape_control_characters, ".md": escape_markdown, ".tex": escape_latex}
    return escape_by_suffix[Path(str(context.name)).suffix](str(value))


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=jinja2.select_autoescape(),
    finalize=_escape_value,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["latex"] = escape_latex
# A width that keeps a figure and its interval on one line.
_TEMPLATES.filters["lines"] = lambda text: textwrap.wrap(text, 24, break_long_words=False, break_on_hyphens=False)


def filled(template: str, content: Mapping[str, Any]) -> bytes:
    return _TEMPLATES.get_template(template).render(content).encode("utf-8", "backslashreplace")
