"""Runs a grid of settings over seeds and folds, and compares them. The same command again resumes.

usage: tff-ad study --study=NAME_OR_FILE [--data=PATH] --out=DIR [flags that override every run's settings]
"""

import dataclasses

from tff_ad.settings import Checked, RunSettings, setting
from tff_ad.studies.fork_server import start_fork_server
from tff_ad.studies.plan import plug_ins, read_plan, shipped_studies

from .arguments import Command, peek
from .interrupts import block_interrupts


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Size(Checked):
    seeds: int | None = setting(None, "Use only this many of the study's seeds.", minimum=1)


def main(arguments: list[str]) -> None:
    command = Command(__doc__)
    command.add_path("study", f"A TOML file, or one of {', '.join(shipped_studies())}.")
    command.add_path("out", "The study's folder.")
    command.add_settings(_Size)
    command.add_settings(RunSettings)
    study, algorithm = peek(arguments, "study"), peek(arguments, "algorithm")
    task, algorithms = plug_ins(study) if study else ("", [])
    command.add_hyperparameters([algorithm] if algorithm else algorithms)
    command.add_task_options(peek(arguments, "task") or task, task_required=False)
    given = command.parse(arguments)
    out = given.pop("out")
    _Size(seeds=given.get("seeds"))
    read_plan(**given)

    if given.get("engine") != "ray":
        # Otherwise Ctrl-C prints the server's traceback while it imports TensorFlow.
        with block_interrupts():
            start_fork_server()

    from tff_ad.reports.terminal import print_study
    from tff_ad.studies.study import run_study

    print_study(out, run_study(out=out, **given))
