"""Tests a finished run on another cohort, without the people it has seen.

usage: tff-ad evaluate --run=RUN --data=PATH [--out=DIR]
       tff-ad evaluate --run=RUN --engine=sites --kit=KIT [--out=DIR]
"""

from tff_ad.settings import DataSettings, EvaluationSettings, names_of

from .arguments import Command


def main(arguments: list[str]) -> None:
    command = Command(__doc__)
    command.add_path("run", "A finished run's folder.")
    command.add_path("data", "The cohort to test on, in any form that train takes.", required=False)
    command.add_path("out", "A new folder for summary.json and predictions.csv.", required=False)
    command.add_settings(DataSettings, only=names_of(DataSettings) - {"task", "data", "model", "class_order"})
    command.add_settings(EvaluationSettings)
    given = command.parse(arguments)

    from tff_ad.reports.terminal import print_result
    from tff_ad.runs.evaluate import evaluate

    print_result(f"{given['run']} on {given.get('data', 'the sites')}", evaluate(**given))
