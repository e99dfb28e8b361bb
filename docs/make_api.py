"""Writes api.md from the public names' signatures and docstrings. A test fails while the two differ."""

import dataclasses
import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PACKAGES = ("tff_ad", "tff_ad.models", "tff_ad.algorithms", "tff_ad.aggregators", "tff_ad.execution")
_HEAD = """# API reference

`python docs/make_api.py` writes this page from the code. [Python API](python-api.md) has examples.
"""


def public_names(package: str) -> Iterator[tuple[str, Any]]:
    """Each class and function that the package lists, and then a class's own documented methods."""
    module = importlib.import_module(package)
    for name in module.__all__:
        if not inspect.ismodule(found := getattr(module, name)):
            yield name, found
            members = vars(found).items() if inspect.isclass(found) else ()
            for own, member in members:
                if inspect.isfunction(member) and member.__doc__ and not own.startswith("_"):
                    yield f"{name}.{own}", member


def parameters(found: Any) -> list[inspect.Parameter]:
    """Without `self`, and without a dataclass's settings, which have a help text each."""
    own = vars(found) if inspect.isclass(found) else None
    if own is not None and (("__init__" not in own and "_fields" not in own) or _settings(found)):
        return []
    listed = inspect.signature(own["__init__"] if own and "__init__" in own else found).parameters.values()
    return [parameter for parameter in listed if parameter.name != "self"]


def page() -> str:
    parts = [_HEAD]
    for package in PACKAGES:
        parts.append(f"## {package}\n")
        for name, found in public_names(package):
            shown = inspect.Signature([_plain(parameter) for parameter in parameters(found)])
            settings = "".join(f"\n  {field.name}: {field.metadata['help']}" for field in _settings(found))
            text = inspect.cleandoc(found.__doc__) + (f"\n\nSettings:{settings}" if settings else "")
            heading = "####" if "." in name else "###"
            parts.append(f"{heading} `{name}{shown if shown.parameters or inspect.isfunction(found) else ''}`\n")
            parts.append(f"{_as_markdown(text)}\n")
    return "\n".join(parts).replace("=Ellipsis", "=...")


def _settings(found: Any) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(found) if field.metadata] if dataclasses.is_dataclass(found) else []


def _plain(parameter: inspect.Parameter) -> inspect.Parameter:
    """Without its type, and with a default only if that reads well."""
    simple = parameter.default is parameter.empty or isinstance(parameter.default, str | int | float | tuple | None)
    return parameter.replace(annotation=parameter.empty, default=parameter.default if simple else ...)


def _as_markdown(text: str) -> str:
    lines = []
    for line in text.splitlines():
        name, _, meaning = line[2:].partition(": ")
        lines.append(f"- `{name}`: {meaning}" if line.startswith("  ") and line[2] != " " else line)
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page())
