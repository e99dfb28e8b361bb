"""Deals examples to clients. Held-out examples are dealt by the same rule, to measure each client on."""

import dataclasses

import numpy as np
import pandas as pd

from tff_ad.errors import UserError, listed
from tff_ad.settings import SplitSettings, partition_columns

NO_CLIENT = -1
_WITHIN_SUBJECT_SHARE = 0.2


@dataclasses.dataclass(frozen=True)
class Partition:
    """Which client has each example, and for what.

    Attributes:
      names: The clients' names.
      client: Each example's client, as a position in `names`, or `NO_CLIENT`.
      trained_on: True for the examples that clients train on.
      measured_on: True for the examples that clients are measured on.
      within_subject: True if each client is one person, and is measured on the end of its own data.
    """

    names: tuple[str, ...]
    client: np.ndarray
    trained_on: np.ndarray
    measured_on: np.ndarray
    within_subject: bool = False

    def training_rows(self) -> list[np.ndarray]:
        rows = np.flatnonzero(self.trained_on)
        by_client = rows[np.argsort(self.client[rows], kind="stable")]
        return np.split(by_client, np.cumsum(np.bincount(self.client[rows], minlength=len(self.names)))[:-1])

    def trained_at(self, name: str) -> "Partition":
        """The same, with only this client training."""
        if name not in self.names:
            raise UserError(f"--alone={name}: the clients are{listed(self.names)}")
        return dataclasses.replace(self, trained_on=self.trained_on & (self.client == self.names.index(name)))


def partition_examples(examples: pd.DataFrame, settings: SplitSettings, keep_whole: bool = False) -> Partition:
    """`examples` has the columns `subject`, `target`, `split` and `site`, and for a partition by columns, `home`.

    With `keep_whole`, a client that is one person holds nothing back, so what they train on depends on nobody else.
    """
    training, testing = (examples["split"].eq(name).to_numpy() for name in ("train", "test"))
    if partition_columns(settings):
        names, client = _by_home(examples, settings)
        return Partition(names, client, training, testing & (client != NO_CLIENT))

    count = settings.clients or 1
    names = tuple(str(number) for number in range(count))
    by_subject = settings.partition != "iid"
    units = examples["subject"] if by_subject else examples.index.to_series()
    available = units[training].nunique()
    if count > available:
        kind = "subjects" if by_subject else "examples"
        raise UserError(f"--clients={count} is more than the {available} training {kind}.")

    generator = np.random.default_rng([settings.split_seed or 0, 1])
    shares = None
    if settings.partition == "dirichlet":
        shares = generator.dirichlet(np.full(count, settings.dirichlet_alpha), examples["target"].max() + 1)
    # Where splits share people, or folds take turns, one deal covers all, so that a person stays at one client.
    one_deal = bool(settings.folds) or (by_subject and settings.split == "example")
    deals = pd.Series("all", examples.index) if one_deal else examples["split"]
    client = np.empty(len(examples), int)
    for rows in examples.groupby(deals).indices.values():
        targets = examples["target"].iloc[rows].groupby(units.iloc[rows]).max()
        client[rows] = units.iloc[rows].map(_deal(targets, count, shares, generator))

    if settings.partition == "subject" and not (one_deal or keep_whole) and count == available:
        own = examples.groupby("subject")["target"]
        size = own.transform("size")
        last = own.cumcount(ascending=False) < np.minimum(np.ceil(size * _WITHIN_SUBJECT_SHARE), size - 1)
        stretch = training & last.to_numpy()
        return Partition(names, np.where(training, client, NO_CLIENT), training & ~stretch, stretch, True)
    return Partition(names, client, training, testing)


def _deal(targets: pd.Series, count: int, shares: np.ndarray | None, generator: np.random.Generator) -> pd.Series:
    """A client for each unit: in turn, class after class, or by each class's `shares`."""
    ordered = targets.iloc[generator.permutation(len(targets))].sort_values(kind="stable")
    if shares is None:
        return pd.Series(np.arange(len(ordered)) % count, ordered.index)
    clients = [
        np.searchsorted(np.cumsum(shares[target]), (np.arange(size) + 0.5) / size)
        for target, size in ordered.value_counts().sort_index().items()
    ]
    return pd.Series(np.concatenate(clients), ordered.index)


def _by_home(examples: pd.DataFrame, settings: SplitSettings) -> tuple[tuple[str, ...], np.ndarray]:
    homes, flag, what = examples["home"], f"--partition={settings.partition}", " and ".join(partition_columns(settings))
    if without := list(examples["subject"][homes == ""].unique()):
        raise UserError(f"{flag} needs a manifest with the {what} of these subjects:{listed(without, 5)}")
    spread = homes.groupby(examples["subject"]).nunique()
    if several := list(spread.index[spread > 1]):
        raise UserError(f"{flag} needs one {what} a subject, but these have more:{listed(several)}")
    held_out = examples["site"].str.casefold().eq(settings.test_site.casefold()) & bool(settings.test_site)
    names = sorted(homes[~held_out].unique())
    if settings.clients not in (None, len(names)):
        raise UserError(f"--clients={settings.clients}, but {flag} gives {len(names)}. Leave the flag out.")
    return tuple(names), pd.Index(names).get_indexer(homes)


def sample_clients(clients: int, per_round: int | None, seed: int, round_number: int) -> np.ndarray:
    """The clients of a round, drawn without replacement from the seed and the round alone."""
    generator = np.random.default_rng([seed, 2, round_number])
    return np.sort(generator.choice(clients, per_round or clients, replace=False))
