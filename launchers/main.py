"""`tff-ad VERB [flags]`. Nothing heavy is imported until the flags have been accepted."""

import importlib
import sys

from tff_ad.errors import TrainingError, UserError
from tff_ad.helpers import start_helpers
from tff_ad.reports.escaping import escape_control_characters

from .interrupts import INTERRUPTED_STATUS, exit_if_interrupted, start_interrupt_watchdog
from .process import exit_now, tune_process

VERBS = ("inspect", "train", "evaluate", "export", "predict", "slices", "study", "report", "provision", "site")


def main() -> None:
    tune_process()
    if sys.argv[1:2] == ["train"] and not {"--help", "-h"} & set(sys.argv):
        start_helpers("tff_ad.reports.plots")
    start_interrupt_watchdog()
    try:
        status = run(sys.argv[1:])
    finally:
        # Also if another exception has replaced the KeyboardInterrupt, as one does inside an import.
        exit_if_interrupted()
    exit_now(status)


def run(arguments: list[str]) -> int:
    """Runs one command and returns its exit status."""
    try:
        if not arguments or arguments[0] in ("help", "--help", "-h"):
            print(_overview())
        elif arguments[0] in VERBS:
            importlib.import_module(f".{arguments[0]}", __package__).main(arguments[1:])
        else:
            raise UserError(f"{arguments[0]} is not a verb. Choose one of {', '.join(VERBS)}.")
    except SystemExit as ending:  # After --help, or from Ray's handler of SIGTERM.
        return int(ending.code or 0)
    except (UserError, TrainingError, OSError) as error:
        print(escape_control_characters(f"tff-ad: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        return INTERRUPTED_STATUS
    return 0


def _overview() -> str:
    purposes = (importlib.import_module(f".{verb}", __package__).__doc__ or "" for verb in VERBS)
    lines = [f"  {verb:10}{purpose.splitlines()[0]}" for verb, purpose in zip(VERBS, purposes, strict=True)]
    return "\n".join(["usage: tff-ad VERB [flags]", "", *lines, "", "tff-ad VERB --help lists a verb's flags."])
