"""Loads what a setting such as `--keras_model=FILE.py:FUNCTION` names."""

import ast
import functools
import importlib.util
import runpy
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tff_ad.errors import UserError
from tff_ad.settings import RunSettings

CODE_SETTINGS = ("keras_model", "aggregator", "algorithm")
_INSTALLATION_DIRECTORY_NAMES = frozenset({"site-packages", "dist-packages"})


def code_bytes(settings: RunSettings, includes_imports: bool = True) -> bytes:
    """Returns the user's own code in a run of these `settings`, which must not change while the run is under way.

    `includes_imports` adds the user's modules that this code imports.
    """
    references = (getattr(settings, name) for name in CODE_SETTINGS)
    files = [_source_file(reference) for reference in references if ":" in reference]
    for file in files:
        # Running a file may add the directories of its imports to sys.path.
        _definitions(file.resolve(), file.read_bytes())
    if includes_imports:
        files += find_imported_files(files)
    return b"".join(file.read_bytes() for file in files)


def find_imported_files(files: Iterable[Path]) -> list[Path]:
    """Returns the sources of the modules that `files` import, also indirectly, without those that are installed."""
    files_by_module: dict[str, list[Path]] = {}
    pending_files = list(files)
    while pending_files:
        for name in _list_imported_modules(pending_files.pop()) - files_by_module.keys():
            files_by_module[name] = _find_user_sources(name)
            pending_files += files_by_module[name]
    return [file for name in sorted(files_by_module) for file in files_by_module[name]]


def _list_imported_modules(file: Path) -> set[str]:
    """Returns the top-level names in the absolute imports of `file`, including those inside functions."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except SyntaxError:
        # A package may hold a file that is never imported.
        return set()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return {name.partition(".")[0] for name in names}


def _find_user_sources(module_name: str) -> list[Path]:
    if module_name in sys.stdlib_module_names or module_name in ("tff_ad", "__main__"):
        return []
    spec = importlib.util.find_spec(module_name)
    if spec is None:
        return []
    sources: list[Path] = []
    for location in map(Path, spec.submodule_search_locations or filter(None, [spec.origin])):
        if _INSTALLATION_DIRECTORY_NAMES.isdisjoint(location.parts):
            sources += [location] if location.suffix == ".py" else sorted(location.rglob("*.py"))
    return sources


def relative_to(folder: Path, reference: str) -> str:
    """The reference with an absolute path."""
    path, _, name = reference.rpartition(":")
    return f"{(folder / path).resolve()}:{name}" if path else reference


def without_path(reference: str) -> str:
    """The name alone, for what may be published."""
    return reference.rpartition(":")[2]


def load_function(reference: str) -> Callable[..., Any]:
    path, name = _source_file(reference), without_path(reference)
    function = _definitions(path.resolve(), path.read_bytes()).get(name)
    if not callable(function):
        raise UserError(f"{path} defines no function {name}.")
    return function


def _source_file(reference: str) -> Path:
    path = Path(reference.rpartition(":")[0])
    if not path.is_file():
        raise UserError(f"{reference} must be FILE.py:FUNCTION, and there is no such file.")
    return path


@functools.cache
def _definitions(path: Path, content: bytes) -> dict[str, Any]:
    """Runs the file once for each `content` that it has."""
    return runpy.run_path(str(path))
