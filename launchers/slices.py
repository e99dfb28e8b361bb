"""Writes a volume's slices as an MRI model takes them, for those who call its SavedModel themselves.

usage: tff-ad slices --model=DIR --out=DIR VOLUME
"""

from pathlib import Path

from tff_ad.errors import UserError

from .arguments import Command


def main(arguments: list[str]) -> None:
    command = Command(__doc__)
    command.add_path("model", "An exported model, or a finished run.")
    command.add_path("out", "A new folder for the PNG files.")
    given = command.parse(arguments, takes_files=True)
    if len(command.files) != 1:
        raise UserError("Name one volume.")

    from tff_ad.runs.served import ServedModel
    from tff_ad.tasks.mri.scans import write_slices

    task = ServedModel(given["model"]).task
    if task.name != "mri":
        raise UserError(f"--model={given['model']} is a model of {task.name}, not of mri.")
    count = write_slices(Path(command.files[0]), task.options, given["out"])
    print(f"Wrote {count} slices to {given['out']}. The volume's probability is the mean of theirs.")
