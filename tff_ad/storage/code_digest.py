"""Hashes of the code that computes cached results, so that none is served to other code."""

import functools
import hashlib
import importlib.metadata
import inspect
import re
import secrets
import sys
from collections.abc import Iterable
from pathlib import Path

from tff_ad.user_code import find_imported_files

_LIBRARY_DIRECTORY = Path(__file__).parents[1]


@functools.cache
def get_library_digest() -> str:
    """Returns a hash of this library's source and of the installed versions of its dependencies."""
    requirements = [line for line in importlib.metadata.requires("tff-ad") or () if "extra ==" not in line]
    versions = [importlib.metadata.version(re.split(r"[^\w.-]", line)[0]) for line in requirements]
    source_digest = _hash_files(sorted(_LIBRARY_DIRECTORY.rglob("*.py")))
    return hashlib.sha256(f"{source_digest} {versions}".encode()).hexdigest()


def get_class_digest(task_class: type) -> str:
    """Returns a hash of the code of `task_class`, its base classes and the user's own modules that they import."""
    files: list[Path] = []
    for base in task_class.__mro__:
        if _is_covered_elsewhere(base.__module__):
            continue
        module = sys.modules.get(base.__module__)
        if not getattr(module, "__file__", None):
            # A notebook's code cannot be read, so nothing is shared with another process.
            return secrets.token_hex(32)
        file = Path(inspect.getfile(base))
        # A module outside any package may lie among all the installed ones.
        sources = sorted(file.parent.rglob("*.py")) if getattr(module, "__package__", "") else [file]
        files += sources
        if not base.__module__.startswith("tff_ad."):
            files += find_imported_files(sources)
    return hashlib.sha256(f"{task_class.__qualname__} {_hash_files(files)}".encode()).hexdigest()


def _is_covered_elsewhere(module_name: str) -> bool:
    """True for a module of Python or of the library, without its tasks."""
    package, *subpackages = module_name.split(".")
    return package in sys.stdlib_module_names or (package == "tff_ad" and subpackages[:1] != ["tasks"])


def _hash_files(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(file.read_bytes()).digest() for file in files)).hexdigest()
