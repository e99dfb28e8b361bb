"""Makes absl flags from the settings' dataclasses."""

import collections
import dataclasses
import difflib
import sys
import textwrap
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from absl import flags

from tff_ad.algorithms.registry import Emphasis, find_algorithm, installed_algorithms
from tff_ad.errors import UserError
from tff_ad.settings import kinds_of
from tff_ad.task import task_specs

_DEFINERS: dict[type, Any] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
}
_UNDECODABLE_FLAG_FILE = "--flagfile is not UTF-8 text. Save it as UTF-8, or give its flags on the command line."


class Command:
    """One verb's flags."""

    def __init__(self, usage: str | None) -> None:
        self.files: list[str] = []
        self._usage = usage or ""
        self._flags = flags.FlagValues()
        self._flags.set_gnu_getopt()
        self._kinds: dict[str, type] = {}
        self._help: dict[str, list[str]] = collections.defaultdict(list)
        self._required: list[str] = []

    def add_path(self, name: str, help: str, required: bool = True) -> None:
        self._define(name, str, help)
        if required:
            self._required.append(name)

    def add_settings(self, settings: type, only: Collection[str] | None = None) -> None:
        for field in dataclasses.fields(settings):
            if field.metadata and (only is None or field.name in only):
                self._define(field.name, kinds_of(settings)[field.name][0], _help_of(field))

    def add_task_options(self, chosen: str, task_required: bool = True) -> None:
        """Two tasks may have an option of one name: the flag is then the `chosen` task's."""
        self._required += ["task"] * task_required
        self._add_plug_ins({name: spec.options for name, spec in task_specs().items()}, [chosen])

    def add_hyperparameters(self, chosen: Sequence[str]) -> None:
        """Those of the installed algorithms and of the `chosen` ones, which may be in the user's files."""
        algorithms = installed_algorithms() | {name: find_algorithm(name) for name in chosen}
        kinds = {name: algorithm.hyperparameters for name, algorithm in algorithms.items()}
        self._add_plug_ins(kinds | {"--fair_groups": Emphasis}, chosen)

    def _add_plug_ins(self, owners: Mapping[str, type], chosen: Sequence[str]) -> None:
        users: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
        for owner, settings in sorted(owners.items(), key=lambda item: item[0] not in chosen):
            for field in (field for field in dataclasses.fields(settings) if field.metadata):
                users[field.name, _help_of(field)].append(owner)
                if owner in chosen or field.name not in self._kinds:
                    self._kinds[field.name] = kinds_of(settings)[field.name][0]
        for (name, help), names in users.items():
            self._help[name].append(f"For {', '.join(names)}. {help}")

    def parse(self, arguments: Sequence[str], takes_files: bool = False) -> dict[str, Any]:
        """The flags that were given. Prints the help and exits if that is asked for."""
        if {"--help", "-h"} & set(arguments):
            print(self._usage)
            for name, helps in (self._help | {"flagfile": ["A file with one flag a line."]}).items():
                print(f"  --{name}", *(textwrap.indent(textwrap.fill(help, 94), " " * 6) for help in helps), sep="\n")
            sys.exit()
        for name, kind in self._kinds.items():
            _DEFINERS[kind](name, None, self._help[name][0], flag_values=self._flags, module_name=__name__)
        try:
            self.files = self._flags(["tff-ad", *arguments])[1:]
        except flags.UnrecognizedFlagError as error:
            close = difflib.get_close_matches(error.flagname, list(self._flags), 1)
            hint = f"Did you mean --{close[0]}?" if close else "--help lists the flags."
            raise UserError(f"There is no flag --{error.flagname}. {hint}") from None
        except flags.Error as error:
            raise UserError(str(error)) from None
        except UnicodeDecodeError:
            raise UserError(_UNDECODABLE_FLAG_FILE) from None
        if self.files and not takes_files:
            raise UserError(f"Unexpected argument {self.files[0]}. Flags are written --name=value.")
        given = {name: self._flags[name].value for name in self._flags if self._flags[name].present}
        for name in self._required:
            if not given.get(name):
                raise UserError(f"--{name} is required.")
        return given

    def _define(self, name: str, kind: Any, help: str) -> None:
        self._kinds[name] = kind
        self._help[name].append(help)


def peek(arguments: Sequence[str], name: str) -> str:
    """The value of one flag, on which it depends what other flags there are."""
    values = flags.FlagValues()
    values.set_gnu_getopt()
    flags.DEFINE_string(name, "", "The only flag known so far.", flag_values=values, module_name=__name__)
    try:
        values(["tff-ad", *arguments], known_only=True)
    except flags.Error as error:
        raise UserError(str(error)) from None
    except UnicodeDecodeError:
        raise UserError(_UNDECODABLE_FLAG_FILE) from None
    return values[name].value


def _help_of(field: dataclasses.Field) -> str:
    choices = f" One of {', '.join(field.metadata['choices'])}." if field.metadata["choices"] else ""
    if field.name == "algorithm":
        choices = f" There are {', '.join(installed_algorithms())}."
    return field.metadata["help"] + choices + ("" if field.default in (None, "") else f" Default: {field.default}.")
