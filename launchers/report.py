"""Writes report.html and the plots again, for a finished run or study.

usage: tff-ad report DIR
"""

from tff_ad.errors import UserError

from .arguments import Command


def main(arguments: list[str]) -> None:
    command = Command(__doc__)
    command.parse(arguments, takes_files=True)
    if len(command.files) != 1:
        raise UserError("Name one folder: tff-ad report DIR.")

    from tff_ad.reports.pages import report

    print(report(command.files[0]))
