"""Parses and applies the value of `--labels`."""

import dataclasses
import shlex
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, Self

from tff_ad.cohorts.diagnoses import label_key
from tff_ad.errors import UserError

_BINARY, _DROP = "binary", "drop"


class _Rule(NamedTuple):
    old_label: str
    new_label: str


@dataclasses.dataclass(frozen=True)
class LabelRules:
    """The items of `--labels`. `str` formats them as the flag's value.

    Attributes:
      is_binary: True if all diseases become one class after the rules have been applied.
      rules: Each OLD:NEW by the `label_key` of OLD.
    """

    is_binary: bool
    rules: Mapping[str, _Rule]

    @classmethod
    def parse(cls, flag_value: str) -> Self:
        """Parses `flag_value`. An item without a colon starts an OLD that contains a comma."""
        items = [item for item in flag_value.split(",") if item.strip()]
        rule_items = [item for item in items if item.strip().lower() != _BINARY]
        rules: dict[str, _Rule] = {}
        text = ""
        for item in rule_items:
            text += item
            if ":" not in item:
                text += ","
                continue
            old_label, _, new_label = (part.strip() for part in text.rpartition(":"))
            if not (old_label and new_label):
                break
            previous = rules.setdefault(label_key(old_label), _Rule(old_label, new_label))
            if label_key(previous.new_label) != label_key(new_label):
                raise UserError(f"--labels maps {old_label} to both {previous.new_label} and {new_label}.")
            text = ""
        if text:
            raise UserError(f"--labels: write {text.rstrip(',')} as OLD:NEW, OLD:drop or binary.")
        return cls(len(rule_items) < len(items), rules)

    def __str__(self) -> str:
        items = [_BINARY] if self.is_binary else []
        return ",".join(items + [":".join(rule) for rule in self.rules.values()])

    def map_label(self, label: str) -> str | None:
        """Returns the new name of `label`, or None if it is dropped. Rules are not chained."""
        rule = self.rules.get(label_key(label))
        if rule is None:
            return label
        return None if rule.new_label.lower() == _DROP else rule.new_label

    def get_new_labels(self) -> set[str]:
        return {rule.new_label for rule in self.rules.values()}

    def remove_rules(self, labels: Iterable[str]) -> Self:
        """Returns a copy without the rules for these `labels`."""
        keys = set(map(label_key, labels))
        return dataclasses.replace(self, rules={key: rule for key, rule in self.rules.items() if key not in keys})

    def validate_old_labels(self, labels: Collection[str], allow_absent: bool = False) -> None:
        """Raises `UserError` if a rule names none of the data's `labels`.

        With `allow_absent`, only a rule such as A,B:drop raises, where A or B is in `labels` and would be kept.
        """
        keys = set(map(label_key, labels))
        for key, rule in self.rules.items():
            lists_labels = not keys.isdisjoint(map(label_key, rule.old_label.split(",")))
            if key not in keys and (lists_labels or not allow_absent):
                raise UserError(
                    f"--labels: the data has {', '.join(sorted(labels)[:20])}, but not {rule.old_label}. "
                    "Give each label its own OLD:NEW."
                )

    def format_extended_flag(self, labels: Iterable[str], new_label: str) -> str:
        """Returns the shell argument that keeps these rules and also maps the `labels` to `new_label`."""
        added_rules = {label_key(label): _Rule(label, new_label) for label in labels}
        return "--labels=" + shlex.quote(str(dataclasses.replace(self, rules={**self.rules, **added_rules})))
