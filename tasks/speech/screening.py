"""Decides from a recording's `Acoustics` whether it holds a voice, and whether it is in a model's training range."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tff_ad.task import Summed

from .acoustics import MAX_SNR, SUSTAINED_SPECTRAL_CHANGE, Acoustics
from .audio import RATE

SCREENING_FEATURES = ("acoustics", "recording_fraction")
DEFAULT_MIN_BANDWIDTH = 6000
DEFAULT_MIN_SNR = 18
_RANGE_DEVIATIONS = 3.5


class _Measure(NamedTuple):
    """How the training range of one field of `Acoustics` is set. Clean wideband speech has high values of each.

    Attributes:
      ceiling: Values are clipped to this, so that outliers on the harmless side do not widen the range.
      sufficient: The lower limit is never higher, since the models' answers hold above it. There is an upper limit
        only if the training mean is lower.
      min_deviation: The floor of the standard deviation, for small or uniform cohorts.
      low_cause: The message below the range, with {value} and {limit}.
      high_cause: The message above the range, or "" for no upper limit.
    """

    ceiling: float
    sufficient: float
    min_deviation: float
    low_cause: str
    high_cause: str = ""


_BANDWIDTH = "its bandwidth is {value} Hz"
_SNR = "its speech is {value} dB above the noise in the noisiest band"
# In the order in which causes are reported: noise also lowers the measures after it.
_MEASURES = {
    "bandwidth": _Measure(
        ceiling=RATE / 2,
        sufficient=6900,
        min_deviation=200,
        low_cause=_BANDWIDTH + ", and the training range starts at {limit} Hz",
        high_cause=_BANDWIDTH + ", and the training range ends at {limit} Hz",
    ),
    "snr": _Measure(
        ceiling=MAX_SNR,
        sufficient=26,
        min_deviation=2.5,
        low_cause=_SNR + ", and the training range starts at {limit} dB",
        high_cause=_SNR + ", and the training range ends at {limit} dB",
    ),
    "high_band_snr": _Measure(
        ceiling=15,
        sufficient=4,
        min_deviation=1,
        low_cause="its bandwidth is limited: over 4400 Hz its speech is {value} dB above the noise, and the training "
        "range starts at {limit} dB",
    ),
    "low_band_level": _Measure(
        ceiling=0,
        sufficient=-43,
        min_deviation=3,
        low_cause="its bandwidth is limited: under 240 Hz its level is {value} dB, and the training range starts at "
        "{limit} dB",
    ),
    "spectral_change": _Measure(
        ceiling=5,
        sufficient=SUSTAINED_SPECTRAL_CHANGE,
        min_deviation=0.4,
        low_cause="it is a sustained sound, such as a vowel or music, and the model was trained on connected speech",
        high_cause="it is articulated, and the model was trained on sustained vowels",
    ),
    "level_deviation": _Measure(
        ceiling=9,
        sufficient=5.8,
        min_deviation=0.5,
        low_cause="its level varies by {value} dB, as in music or reverberation, and the training range starts at "
        "{limit} dB",
    ),
}


class Limits(NamedTuple):
    """The accepted values of the field `name` of `Acoustics`, and the message for each side."""

    name: str
    low: float
    high: float
    low_cause: str
    high_cause: str = ""


def find_voiceless_cause(acoustics: Acoustics) -> tf.Tensor:
    """Why `acoustics` are not those of a voice, or "". No threshold depends on a cohort, and sustained vowels pass."""
    is_articulated = acoustics.spectral_change >= SUSTAINED_SPECTRAL_CHANGE
    # A voice holds its pitch more steadily in a sustained vowel than in connected speech.
    has_fixed_pitch = acoustics.pitch_change < tf.where(is_articulated, 0.08, 0.02)
    # A hoarse voice is aperiodic too, but is either sustained or has syllables.
    is_polyphonic = is_articulated & (acoustics.periodicity < 0.35) & (acoustics.level_deviation < 5)
    return _select_first_cause(
        [
            (acoustics.fundamental_level < -25, "its pitch is above that of a voice, like a siren or a whistle"),
            (acoustics.partial_count <= 3, "it has only pure tones"),
            (has_fixed_pitch, "its pitch is steadier than that of a voice, like tones or music"),
            (is_polyphonic, "it has neither a single pitch nor syllables, like music or machinery"),
        ]
    )


def create_screening_features(acoustics: Acoustics, segment_count: int) -> dict[str, np.ndarray]:
    """The `SCREENING_FEATURES` of a recording's segments. Their `recording_fraction` adds up to 1."""
    values = [min(float(getattr(acoustics, name)), measure.ceiling) for name, measure in _MEASURES.items()]
    return {
        "acoustics": np.tile(np.array(values, np.float32), (segment_count, 1)),
        "recording_fraction": np.full(segment_count, 1 / segment_count, np.float32),
    }


def compute_training_limits(summed: Summed) -> list[Limits]:
    """Each measure's mean over the training recordings, plus and minus `_RANGE_DEVIATIONS` standard deviations.

    `summed` releases only the number of recordings, and each measure's sum and sum of squares. There are no limits
    if every site withheld those as describing too few subjects.
    """
    scales = np.array([measure.min_deviation for measure in _MEASURES.values()])

    def sum_moments(batch: Mapping[str, np.ndarray]) -> np.ndarray:
        values = batch["acoustics"] / scales
        return np.stack([batch["recording_fraction"].astype(float) @ values**power for power in range(3)])

    counts, sums, squares = summed(sum_moments)
    if not counts.all():
        return []
    variances = np.maximum(squares / counts - (sums / counts) ** 2, 1)
    # Rounded, so that the order of summation does not change the exported graph.
    means = np.round(scales * sums / counts, 2)
    margins = np.round(_RANGE_DEVIATIONS * scales * np.sqrt(variances), 2)
    limits = []
    for (name, measure), mean, margin in zip(_MEASURES.items(), means, margins, strict=True):
        has_upper_limit = measure.high_cause and mean < measure.sufficient and mean + margin < measure.ceiling
        high = mean + margin if has_upper_limit else math.inf
        limits.append(Limits(name, min(mean - margin, measure.sufficient), high, measure.low_cause, measure.high_cause))
    return limits


def create_fixed_limits(min_bandwidth: float, min_snr: float, advice: str = "") -> list[Limits]:
    """Limits that need no statistic of a cohort. `advice` replaces the messages' mention of the flags."""
    bandwidth_advice = advice or "Train with a lower --min_bandwidth to accept it"
    snr_advice = advice or "Train with a lower --min_snr to accept it"
    return [
        Limits(
            "bandwidth", min_bandwidth, math.inf, f"{_BANDWIDTH}, under the limit of {{limit}} Hz. {bandwidth_advice}"
        ),
        Limits("snr", min_snr, math.inf, f"{_SNR}, under the limit of {{limit}} dB. {snr_advice}"),
    ]


def find_range_cause(acoustics: Acoustics, limits: Sequence[Limits]) -> tf.Tensor:
    """The message of the first of the `limits` that `acoustics` violate, or ""."""
    causes = []
    for limit in limits:
        value = getattr(acoustics, limit.name)
        causes.append((value < np.float32(limit.low), _format_cause(limit.low_cause, value, limit.low)))
        causes.append((value > np.float32(limit.high), _format_cause(limit.high_cause, value, limit.high)))
    return _select_first_cause(causes)


def get_accepted_range(limits: Sequence[Limits], name: str) -> list[float]:
    """The lowest and highest value of the measure `name` that all the `limits` accept."""
    matching = [limit for limit in limits if limit.name == name]
    return [
        float(max(0, *(limit.low for limit in matching))),
        float(min(_MEASURES[name].ceiling, *(limit.high for limit in matching))),
    ]


def _format_cause(template: str, value: tf.Tensor, limit: float) -> tf.Tensor:
    precision = 0 if "{value} Hz" in template else 1
    message = template.replace("{limit}", f"{limit:.{precision}f}")
    if "{value}" not in message:
        return tf.constant(message)
    before, after = message.split("{value}")
    return tf.strings.join([before, tf.strings.as_string(value, precision), after])


def _select_first_cause(causes: Sequence[tuple[tf.Tensor, tf.Tensor | str]]) -> tf.Tensor:
    """The message of the first of the `causes` whose condition is true, or ""."""
    conditions = tf.stack([*(condition for condition, _ in causes), True])
    return tf.gather(tf.stack([*(message for _, message in causes), ""]), tf.argmax(conditions))
