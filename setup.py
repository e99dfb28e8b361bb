"""Installs tasks/ and launchers/ inside tff_ad, so that one top-level name reaches an environment."""

from setuptools import find_packages, setup

NESTED = {"tff_ad.tasks": "tasks", "tff_ad.launchers": "launchers"}

setup(
    package_dir={"tff_ad": "tff_ad", **NESTED},
    package_data={"": ["studies/*.toml", "templates/*", "*.pyi"]},
    packages=[
        *find_packages(include=["tff_ad", "tff_ad.*"]),
        *(f"tff_ad.{name}" for name in find_packages(include=[f"{top}*" for top in NESTED.values()])),
    ],
)
