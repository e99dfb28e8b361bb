"""Prints a model's answer for each file, as CSV.

usage: tff-ad predict --model=DIR FILE...
"""

import sys

from tff_ad.errors import UserError
from tff_ad.settings import WorkerSettings

from .arguments import Command


def main(arguments: list[str]) -> None:
    command = Command(__doc__)
    command.add_path("model", "An exported model, or a finished run.")
    command.add_settings(WorkerSettings)
    given = command.parse(arguments, takes_files=True)
    if not command.files:
        raise UserError("Name at least one file to predict.")

    from tff_ad.runs.predictions import print_predictions

    print_predictions(sys.stdout, given["model"], command.files, WorkerSettings(workers=given.get("workers")).workers)
