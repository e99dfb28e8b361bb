"""Says what the data holds, and what is wrong with it.

usage: tff-ad inspect --task=TASK [--data=PATH] [--out=DIR]
"""

from collections.abc import Mapping
from typing import Any

from tff_ad.settings import DataSettings, names_of
from tff_ad.task import task_options

from .arguments import Command, peek


def main(arguments: list[str]) -> None:
    command = Command(__doc__)
    command.add_path("out", "A new folder for the description and, for volumes, a contact sheet.", required=False)
    command.add_settings(DataSettings)
    command.add_task_options(peek(arguments, "task"))
    given = command.parse(arguments)
    out = given.pop("out", None)
    settings = data_settings(given)

    from tff_ad.cohorts.description import inspect_data
    from tff_ad.reports.terminal import print_description

    print_description(inspect_data(settings, out))


def data_settings(given: Mapping[str, Any]) -> DataSettings:
    """Checked. The flags that are not general ones are the task's."""
    general = {name: value for name, value in given.items() if name in names_of(DataSettings)}
    settings = DataSettings(**general, task_options={name: given[name] for name in given.keys() - general.keys()})
    task_options(settings)
    return settings
