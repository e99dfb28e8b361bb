import importlib.metadata
import tomllib

from commands import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
OVERRIDES = PROJECT["tool"]["uv"]["override-dependencies"]


def pins():
    lines = (line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#"))
    return {canonicalize_name(r.name): next(iter(r.specifier)).version for r in map(Requirement, lines)}


def test_overrides_file_repeats_pyproject():
    assert (ROOT / "overrides.txt").read_text().split() == OVERRIDES


def test_requirements_file_agrees_with_pyproject():
    pinned = pins()
    for wanted in map(Requirement, [*PROJECT["project"]["dependencies"], *OVERRIDES]):
        assert pinned[canonicalize_name(wanted.name)] in wanted.specifier, wanted


def test_one_top_level_name_is_installed():
    assert importlib.metadata.distribution("tff-ad").read_text("top_level.txt").split() == ["tff_ad"]
