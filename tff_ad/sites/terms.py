"""The terms of a run, which the coordinator proposes and each site checks against its own kit."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from tff_ad.conflicts import SHARED_WITH_SITES
from tff_ad.settings import DataSettings, RunSettings, names_of
from tff_ad.sites.kits import MIN_SITES, Kit
from tff_ad.sites.refusals import Reason, Refusal, refused_as
from tff_ad.task import Task, load_task, resolved, task_options, task_spec

# How a site reads its own files is its own business.
OWN = names_of(DataSettings) - SHARED_WITH_SITES


@dataclasses.dataclass(frozen=True)
class Terms:
    """As they travel.

    Attributes:
      run: The run's id, which names its folder at each site.
      sites: All who take part.
      settings: Those of `SHARED_WITH_SITES`.
      pretrained: The hash of the pretrained weights, or "".
      keepers: The sites that must already have a record of the run.
    """

    run: str
    sites: list[str]
    settings: dict[str, Any]
    pretrained: str
    keepers: list[str]


def proposed(run: str, kit: Kit, settings: RunSettings, task: Task, keepers: list[str]) -> dict[str, Any]:
    """The `Terms` as JSON. An option that names pretrained weights may be a path, so it stays behind."""
    shared = {name: value for name, value in dataclasses.asdict(settings).items() if name in SHARED_WITH_SITES}
    shared["task_options"].pop(task_spec(settings.task, settings.model).downloads.get(settings.model), None)
    pretrained = task.pretrained()
    return dataclasses.asdict(Terms(run, list(kit.sites), shared, pretrained.sha256 if pretrained else "", keepers))


def accepted(terms: Terms, kit: Kit, own: DataSettings) -> tuple[RunSettings, Task]:
    """The settings of the site's part in the run, and its task. Raises `Refusal` for what its kit does not allow."""
    if not re.fullmatch("[0-9a-f]{32}", terms.run):
        raise Refusal(Reason.REQUEST)
    if tuple(terms.sites) != kit.sites:
        raise Refusal(Reason.SITES, f"The coordinator lists {terms.sites!a}.")
    if terms.settings.get("task") != own.task:
        raise Refusal(Reason.TASK)
    with refused_as(Reason.SETTINGS):
        settings = _checked(terms.settings, kit, own)
    consents = {
        Reason.FEW_SITES: len(kit.sites) >= MIN_SITES or kit.policy.fewer_than_three_sites,
        Reason.UNMASKED: not settings.unmasked or kit.policy.unmasked_updates,
        Reason.SITE_FIGURES: not settings.site_figures or kit.policy.site_figures,
    }
    for reason, is_given in consents.items():
        if not is_given:
            raise Refusal(reason)
    with refused_as(Reason.PRETRAINED):
        task = load_task(settings)
        pretrained = task.pretrained()
    if terms.pretrained != (pretrained.sha256 if pretrained else ""):
        raise Refusal(Reason.PRETRAINED)
    return settings, task


def _checked(shared: Mapping[str, Any], kit: Kit, own: DataSettings) -> RunSettings:
    # Before anything reads the settings, since merely finding FILE.py:NAME would run that file.
    if shared.keys() - SHARED_WITH_SITES or ":" in str(shared.get("algorithm")):
        raise Refusal(Reason.SETTINGS, f"They are {sorted(shared)!a}, with {shared.get('algorithm')!a}.")
    settings = RunSettings(**shared, engine="sites", kit=str(kit.folder))
    if option := task_spec(settings.task, settings.model).downloads.get(settings.model):
        if own.model != settings.model:
            raise Refusal(Reason.PRETRAINED, f"Start it with --model={settings.model} to allow the download.")
        chosen = {**settings.task_options, option: getattr(task_options(own), option)}
        settings = dataclasses.replace(settings, task_options=chosen)
    return dataclasses.replace(resolved(settings), **{name: getattr(own, name) for name in OWN})
