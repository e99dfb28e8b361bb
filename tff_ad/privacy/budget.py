"""The noise that a budget needs, and the sampling that its accounting assumes."""

import dataclasses
import functools
import logging
import random
from collections.abc import Callable
from typing import Any

import dp_accounting
import numpy as np

from tff_ad.aggregators.private_mean import secret_normal
from tff_ad.errors import UserError
from tff_ad.settings import PrivacySettings

# The count's noise, over that of a count which spent the whole budget. The rounds then need 2% more noise.
_COUNT_NOISE = 5


@dataclasses.dataclass(frozen=True)
class Budget:
    """Enough to recompute epsilon, for adding or removing one subject.

    The events are `steps` Poisson-sampled Gaussian mechanisms and, unless the user gave the number of subjects, one
    Gaussian of the deviation `count_noise` on that number. `expected_subjects` derives from the noisy number.
    """

    epsilon: float
    delta: float
    noise_multiplier: float
    sampling_probability: float
    steps: int
    clip: float
    expected_subjects: float
    count_noise: float | None = None
    unit: str = "subject"
    accountant: str = "pld"

    @classmethod
    def plan(cls, settings: PrivacySettings, steps: int, subjects: int) -> "Budget":
        """Each call draws a new count, so a run keeps its budget in its ledger."""
        refuse_large_delta(settings, subjects)
        count = settings.dp_subjects or subjects + (count_deviation(settings) or 0) * float(secret_normal(()))
        return cls.for_count(settings, steps, count)

    @classmethod
    def for_count(cls, settings: PrivacySettings, steps: int, count: float) -> "Budget":
        """`count` is public, or already has its noise."""
        delta, sampling, count_noise = settings.dp_delta, settings.dp_sampling, count_deviation(settings)
        noise, epsilon = _calibrate(settings.dp_epsilon, delta, sampling, steps, count_noise)
        expected = sampling * round(max(count, count_noise or 1, 1))
        return cls(epsilon, delta, noise, sampling, steps, settings.dp_clip, expected, count_noise)

    @classmethod
    def of_format_1(cls, settings: PrivacySettings, steps: int, subjects: int) -> "Budget":
        """That format stored no budget. It used Renyi accounting and the exact number of subjects."""
        sampling, delta = settings.dp_sampling, settings.dp_delta
        # The accountant warns of each order that it skips, and skipping one can only raise epsilon.
        logging.getLogger("absl").setLevel(logging.ERROR)
        accountant, events = dp_accounting.rdp.RdpAccountant, _events(sampling, steps, None)
        bracket = dp_accounting.LowerEndpointAndGuess(0, 10)
        noise = dp_accounting.calibrate_dp_mechanism(accountant, events, settings.dp_epsilon, delta, bracket, tol=1e-4)
        epsilon = float(accountant().compose(events(noise)).get_epsilon(delta))
        return cls(
            epsilon, delta, float(noise), sampling, steps, settings.dp_clip, sampling * subjects, accountant="rdp"
        )

    def sample(self, subjects: int) -> np.ndarray:
        """Each subject by its own coin. The guarantee needs the draw to be secret, so the operating system makes it."""
        coin = random.SystemRandom()
        return np.flatnonzero([coin.random() < self.sampling_probability for _ in range(subjects)])


def count_deviation(settings: PrivacySettings) -> float | None:
    """Of the noise on the number of subjects, or None if the user gave that number."""
    if settings.dp_subjects:
        return None
    return _COUNT_NOISE * _calibrate(settings.dp_epsilon, settings.dp_delta, sampling=1, steps=1)[0]


def refuse_large_delta(settings: PrivacySettings, subjects: int) -> None:
    if settings.dp_delta * subjects >= 1:
        raise UserError(f"--dp_delta={settings.dp_delta} would allow one of the {subjects} subjects to be exposed.")


def _events(sampling: float, steps: int, count_noise: float | None) -> Callable[[float], Any]:
    def events(noise: float) -> dp_accounting.DpEvent:
        step = dp_accounting.PoissonSampledDpEvent(sampling, dp_accounting.GaussianDpEvent(noise))
        count = [dp_accounting.GaussianDpEvent(count_noise)] if count_noise else []
        return dp_accounting.ComposedDpEvent([dp_accounting.SelfComposedDpEvent(step, steps), *count])

    return events


@functools.cache
def _calibrate(
    epsilon: float, delta: float, sampling: float, steps: int, count_noise: float | None = None
) -> tuple[float, float]:
    """The least noise multiplier that keeps to the budget, and the epsilon that it spends."""
    # The accountant rounds losses up to this grid, so a coarse one only costs a little noise.
    accountant = functools.partial(dp_accounting.pld.PLDAccountant, value_discretization_interval=epsilon / 5000)
    events = _events(sampling, steps, count_noise)

    def spent(noise: float) -> float:
        return float(accountant().compose(events(noise)).get_epsilon(delta))

    # From above, since the accountant's time and memory grow quickly as the noise falls below what is needed.
    enough = 10 * steps**0.5 * max(1 / epsilon, epsilon**-0.5)
    while spent(enough / 2) <= epsilon:
        enough /= 2
    if spent(enough) > epsilon:
        raise UserError(f"No noise gives --dp_epsilon={epsilon} at --dp_delta={delta}. Raise one of them.")
    bracket = dp_accounting.ExplicitBracketInterval(enough / 2, enough)
    noise = dp_accounting.calibrate_dp_mechanism(accountant, events, epsilon, delta, bracket, tol=enough * 1e-4)
    return float(noise), spent(noise)
