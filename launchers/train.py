"""Trains, evaluates and exports a model. The same command again resumes.

usage: tff-ad train --task=TASK [--data=PATH] --out=RUN [flags]
       tff-ad train --task=TASK --engine=sites --kit=KIT --classes=HEALTHY,ILL --out=RUN [flags]
"""

import dataclasses

from tff_ad.settings import RunSettings
from tff_ad.task import run_settings, task_options

from .arguments import Command, peek


def main(arguments: list[str]) -> None:
    command = Command(__doc__)
    command.add_path("out", "The run's folder.")
    command.add_settings(RunSettings)
    command.add_hyperparameters([peek(arguments, "algorithm") or RunSettings.algorithm])
    command.add_task_options(peek(arguments, "task"))
    given = command.parse(arguments)
    out = given.pop("out")
    settings = run_settings(**given)

    from tff_ad.storage.migrations import validate_flag_file
    from tff_ad.storage.run_folder import RunFolder

    # An existing run keeps the settings that it was started with.
    if not RunFolder(out).record.is_file():
        validate_flag_file(given, settings, dataclasses.asdict(task_options(settings)))

    from tff_ad.reports.terminal import print_result
    from tff_ad.runs.train import train

    summary = train(settings, out)
    print_result(f"{out}: {summary['algorithm']} after {summary['rounds']} rounds, on the test set", summary)
