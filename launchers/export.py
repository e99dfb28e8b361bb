"""Writes a finished run's SavedModel and its model card, which name no patient, to a new folder.

usage: tff-ad export --run=RUN --out=DIR [--version=N]
"""

from tff_ad.settings import ExportSettings

from .arguments import Command


def main(arguments: list[str]) -> None:
    command = Command(__doc__)
    command.add_path("run", "A finished run's folder.")
    command.add_path("out", "The folder to create, or with --version the one to add to.")
    command.add_settings(ExportSettings)
    given = command.parse(arguments)

    from tff_ad.runs.export import export

    synthetic = export(**given)["data"]["synthetic"]
    print(
        f"Exported to {given['out']}, with a model card."
        + (" The model was trained on SYNTHETIC data." if synthetic else "")
    )
