"""Turns labels into classes: merged, dropped, and ordered from healthy to most severe.

Every class but the first counts as disease in the metrics, so a label becomes one only if it is recognised or declared.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping

from tff_ad.cohorts import diagnoses
from tff_ad.cohorts.diagnoses import label_key
from tff_ad.cohorts.label_rules import LabelRules
from tff_ad.cohorts.missing_values import is_missing_value
from tff_ad.errors import UserError

DROPPED = -1
DISEASE = "disease"
MAX_LISTED_LABELS = 20


@dataclasses.dataclass(frozen=True)
class Classes:
    """What the labels mean.

    Attributes:
      names: The healthy class first.
      numbers: Each label's position in `names`, or `DROPPED`.
      ordered: True if `names` is known to run from least to most severe.
    """

    names: tuple[str, ...]
    numbers: dict[str, int]
    ordered: bool = True


def is_usual_class(name: str) -> bool:
    return diagnoses.is_healthy(label_key(name)) or diagnoses.is_disease(label_key(name))


def assign_classes(labels: Iterable[str], mapping: str = "", healthy: str = "", order: str = "") -> Classes:
    """Returns the classes to train on.

    Args:
      labels: The data's labels.
      mapping: The value of `--labels`.
      healthy: The value of `--healthy`.
      order: The value of `--class_order`.
    """
    labels = set(labels)
    rules = LabelRules.parse(mapping)
    rules.validate_old_labels(labels)
    declared_names = [name.strip() for name in order.split(",") if name.strip()]
    declared_keys = list(map(label_key, declared_names))
    renamed = rename_labels(labels, rules)
    healthy_key = find_healthy_class(renamed, healthy or next(iter(declared_names), ""))
    if rules.is_binary or not declared_names:
        _validate_disease_classes(labels, renamed, healthy_key, rules)
    if rules.is_binary:
        renamed = merge_diseases(renamed, healthy_key)
    names = {label_key(name): name for name in renamed.values()}
    if len(names) < 2:
        raise UserError(f"The data has only the class {names[healthy_key]}; training needs two or more.")
    if not declared_names:
        keys, ordered = diagnoses.sort_by_severity(healthy_key, names.keys() - {healthy_key})
        return create_classes([names[key] for key in keys], labels, renamed, ordered)
    has_duplicates = len(set(declared_keys)) < len(declared_keys)
    if has_duplicates or names.keys() - set(declared_keys) or declared_keys[0] != healthy_key:
        raise UserError(f"--class_order must list {', '.join(names.values())} once each, the healthy class first.")
    # Declared classes stand as they are written, also those that nobody has, so that they tell nothing of the data.
    return create_classes(declared_names, labels, renamed)


def match_classes(labels: Iterable[str], model: Classes, mapping: str = "", healthy: str = "") -> Classes:
    """Fits another cohort's labels to a model's classes. A label whose meaning is not known is refused.

    Args:
      labels: The cohort's labels.
      model: The model's classes. Its `numbers` has the labels that it was trained on.
      mapping: The value of `--labels` for this cohort. With "binary", all the model's diseases become one class.
      healthy: The value of `--healthy` for this cohort.
    """
    labels = set(labels)
    rules = LabelRules.parse(mapping)
    rules.validate_old_labels(labels, allow_absent=True)
    renamed = rename_labels(labels, rules)
    healthy_key = _find_unique_key(_by_key(labels), {label_key(healthy)}) if healthy else ""
    indices = _get_model_indices(model, rules, healthy_key)
    names = model.names
    if rules.is_binary and len(names) > 2:
        names = (names[0], DISEASE)
        indices = {key: min(index, 1) for key, index in indices.items()}
    new_keys = set(map(label_key, renamed.values()))
    indices = dict.fromkeys(filter(diagnoses.excludes_impairment, new_keys), 0) | indices
    if rules.is_binary or names[1:] == (DISEASE,):
        # Without --healthy, nothing tells at which number a rating scale starts.
        candidates = new_keys if healthy else set(filter(diagnoses.is_disease, new_keys))
        indices = dict.fromkeys(_select_mergeable_diseases(candidates, healthy_key), 1) | indices
    if unknown_labels := sorted(label for label in labels if _has_unknown_class(label, renamed, indices)):
        examples = unknown_labels[:MAX_LISTED_LABELS]
        binary_hint = "" if rules.is_binary else " --labels=binary tests any recognised disease against none."
        raise UserError(
            f"The model knows {', '.join(model.names)}, but not {', '.join(examples)}. Name the class without disease "
            f"with --healthy, or give {rules.format_extended_flag(examples, 'CLASS')}, where each CLASS is "
            f"{', '.join(names)} or drop.{binary_hint}"
        )
    return Classes(names, _for_labels(labels, {key: indices[label_key(name)] for key, name in renamed.items()}))


def rename_labels(labels: Collection[str], rules: LabelRules) -> dict[str, str]:
    """Maps the `label_key` of each of the `labels` that the `rules` do not drop to its new name."""
    renamed = {key: name for key, label in _by_key(labels).items() if (name := rules.map_label(label)) is not None}
    if not renamed:
        raise UserError("--labels drops every class.")
    return renamed


def find_healthy_class(renamed: Mapping[str, str], healthy: str) -> str:
    """Returns the key of the new name in `renamed` that is `healthy`, or else that is a usual name for health."""
    names = {label_key(name): name for name in renamed.values()}
    healthy_keys = {label_key(healthy)} if healthy else set(filter(diagnoses.is_healthy, [*renamed, *names]))
    healthy_keys |= {label_key(name) for key, name in renamed.items() if key in healthy_keys}
    return _find_unique_key(names, healthy_keys)


def merge_diseases(renamed: Mapping[str, str], healthy_key: str) -> dict[str, str]:
    """Returns `renamed` with `DISEASE` for every new name but that of `healthy_key`."""
    return {key: name if label_key(name) == healthy_key else DISEASE for key, name in renamed.items()}


def create_classes(
    names: Collection[str], labels: Collection[str], renamed: Mapping[str, str], ordered: bool = True
) -> Classes:
    """Numbers each of the `labels` by the index in `names` of its new name in `renamed`. `ordered` is passed on."""
    keys = list(map(label_key, names))
    indices = {key: keys.index(label_key(name)) for key, name in renamed.items()}
    return Classes(tuple(names), _for_labels(labels, indices), ordered)


def _validate_disease_classes(
    labels: Collection[str], renamed: Mapping[str, str], healthy_key: str, rules: LabelRules
) -> None:
    """Raises `UserError` unless each new name in `renamed` but that of `healthy_key` is known to be a disease."""
    names = {label_key(name): name for name in renamed.values()}
    other_keys = names.keys() - {healthy_key}
    if len(other_keys) == 1:
        # Training needs a second class, so the only other label is the disease, whatever its name.
        declared_keys = other_keys
    elif rules.is_binary:
        # A misspelt NEW would be merged into the disease class and never be shown.
        declared_keys = set()
    else:
        declared_keys = other_keys & set(map(label_key, rules.get_new_labels()))
    select = _select_mergeable_diseases if rules.is_binary else diagnoses.select_diseases
    accepted_keys = {healthy_key} | select(other_keys, healthy_key)
    accepted_keys |= {
        key for key in declared_keys if not (is_missing_value(names[key]) or diagnoses.is_less_severe(key, healthy_key))
    }
    unknown_labels = sorted(label for label in labels if _has_unknown_class(label, renamed, accepted_keys))
    if not unknown_labels:
        return
    examples = unknown_labels[:MAX_LISTED_LABELS]
    unknown_names = dict.fromkeys(renamed[label_key(label)] for label in examples)
    if rules.is_binary:
        choices = f"drop, {names[healthy_key]} or {DISEASE}."
    else:
        choices = "drop or the name of a class. Or list every class, the healthy one first, with --class_order."
    raise UserError(
        f"These labels are not recognised as a disease, and are not the healthy class {names[healthy_key]}: "
        f"{', '.join(unknown_names)}. Give {rules.format_extended_flag(examples, 'NEW')}, where each NEW is {choices}"
    )


def _select_mergeable_diseases(keys: Collection[str], healthy_key: str) -> set[str]:
    """Returns those of the `keys` that may join the class `DISEASE` without a rule."""
    return {key for key in diagnoses.select_diseases(keys, healthy_key) if not diagnoses.is_subjective_decline(key)}


def _has_unknown_class(label: str, renamed: Mapping[str, str], class_keys: Collection[str]) -> bool:
    return label_key(label) in renamed and label_key(renamed[label_key(label)]) not in class_keys


def _get_model_indices(model: Classes, rules: LabelRules, healthy_key: str) -> dict[str, int]:
    """Returns the class index for each key whose meaning to the `model` also holds in the other cohort."""
    class_indices = {label_key(name): index for index, name in enumerate(model.names)}
    # A stored model may have been trained with a missing-value code as a disease.
    indices = {
        label_key(label): index for label, index in model.numbers.items() if index <= 0 or not is_missing_value(label)
    }
    indices |= class_indices
    if not healthy_key:
        return indices
    if indices.get(healthy_key, 0) > 0:
        # The cohort numbers its classes differently from the training data.
        indices = {key: index for key, index in indices.items() if not diagnoses.is_numbered(key)}
    indices = {key: index for key, index in indices.items() if index != 0}
    new_keys = class_indices.keys() & set(map(label_key, rules.get_new_labels()))
    return indices | {key: class_indices[key] for key in new_keys} | {healthy_key: 0}


def _by_key(labels: Collection[str]) -> dict[str, str]:
    return {label_key(label): label for label in sorted(labels, reverse=True)}


def _for_labels(labels: Collection[str], by_key: Mapping[str, int]) -> dict[str, int]:
    return {label: by_key.get(label_key(label), DROPPED) for label in sorted(labels)}


def _find_unique_key(names: Mapping[str, str], healthy_keys: set[str]) -> str:
    matches = names.keys() & healthy_keys
    if len(matches) != 1:
        raise UserError(
            f"Which one of {', '.join(sorted(names.values())[:MAX_LISTED_LABELS])} is the class without disease? "
            "Name it with --healthy, or rename or merge classes with --labels=OLD:NEW."
        )
    return matches.pop()
