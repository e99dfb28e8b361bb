"""Measures a recording's bandwidth, noise and voice properties on a sample of its frames, in TensorFlow ops."""

import itertools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from .audio import RATE
from .segmentation import Segments
from .sound import HOP, WINDOW, Sound, decibels, frame_spectra, quantile

SUSTAINED_SPECTRAL_CHANGE = 2.2
"""The `spectral_change` in dB below which a sound is sustained, like a vowel, and not articulated."""
MAX_SNR = 45.0
_SPECTRUM_FRAME_COUNT = 600
_FREQUENCIES = np.fft.rfftfreq(WINDOW, 1 / RATE)
_BANDWIDTH_THRESHOLD_DB = -65.0
# Speech is strongest in the lowest band, so noise there counts 8 dB less.
_NOISE_BANDS = ((80, 800), (800, 3400), (3400, 7600))
_NOISE_WEIGHTS = (10**-0.8, 1.0, 1.0)
_LOW_BAND = (80, 240)
_HIGH_BAND = (4400, 7000)
# With more speech than this, the quietest tenth of the frames may hold the voice.
_MAX_SPEECH_FRACTION_FOR_NOISE = 0.8

# A window of 64 ms resolves harmonics. Its pitch is compared with that 30 ms later, and its envelope 80 ms later.
_LONG_WINDOW = 1024
_LAG_FRAMES = (0, 3, 8)
_LONG_WINDOW_COUNT = 64
_LONG_FREQUENCIES = np.fft.rfftfreq(_LONG_WINDOW, 1 / RATE)
_ENVELOPE_EDGES = (60, 250, 500, 750, 1120, 1560, 2180, 2960, 3900, 5300, 7000)
# A voice's period in samples, from 500 Hz to 60 Hz.
_PERIODS = np.arange(32, 267)


class Acoustics(NamedTuple):
    """Scalars that do not depend on the recording's level. They are meaningless without speech segments.

    Attributes:
      bandwidth: The highest frequency in Hz at which the mean spectrum is within 65 dB of the speech's level.
      low_band_level: The power below 240 Hz relative to the speech's, in dB.
      snr: The speech's power relative to the noise in the noisiest of three bands, in dB.
      high_band_snr: The ratio of speech to noise from 4.4 to 7 kHz, in dB.
      pitch_change: The lower quartile of the strongest partial's change of frequency over 30 ms, in percent.
      spectral_change: The mean change of the spectral envelope over 80 ms, in dB.
      partial_count: The upper quartile of the number of spectral peaks within 40 dB of the highest.
      fundamental_level: The upper quartile of the power below 560 Hz relative to the frame's, in dB.
      periodicity: The median autocorrelation at the best period that a voice can have.
      level_deviation: The standard deviation of the speech frames' level, in dB.
    """

    bandwidth: tf.Tensor
    low_band_level: tf.Tensor
    snr: tf.Tensor
    high_band_snr: tf.Tensor
    pitch_change: tf.Tensor
    spectral_change: tf.Tensor
    partial_count: tf.Tensor
    fundamental_level: tf.Tensor
    periodicity: tf.Tensor
    level_deviation: tf.Tensor


def measure_acoustics(segments: Segments) -> Acoustics:
    """The `Acoustics` of the recording that was cut into `segments`."""
    sound = segments.sound
    speech_frames = tf.ragged.range(segments.starts, segments.starts + segments.lengths).values
    # Frame 0 stands in if there is no speech, so that no op below gets an empty input.
    speech_frames = tf.pad(speech_frames, [[0, tf.cast(tf.size(speech_frames) == 0, tf.int32)]])
    speech_spectra = frame_spectra(_gather_windows(sound, _subsample(speech_frames, _SPECTRUM_FRAME_COUNT), WINDOW))
    mean_spectrum = tf.reduce_mean(speech_spectra, 0)
    speech_power = tf.reduce_sum(mean_spectrum[2:])

    all_spectra = frame_spectra(
        _gather_windows(sound, _subsample(tf.range(sound.frames), _SPECTRUM_FRAME_COUNT), WINDOW)
    )
    noise = quantile(tf.transpose(all_spectra @ _get_band_matrix(_FREQUENCIES, *_NOISE_BANDS, _HIGH_BAND)), 0.1)
    snr = decibels(speech_power) - decibels(tf.reduce_max(noise[:-1] * _NOISE_WEIGHTS))
    low_power, high_power = tf.unstack((mean_spectrum[None] @ _get_band_matrix(_FREQUENCIES, _LOW_BAND, _HIGH_BAND))[0])

    earlier, overlapping, later = _compute_lagged_spectra(sound, speech_frames)
    spectral_change = tf.reduce_mean(tf.abs(_compute_envelope(earlier) - _compute_envelope(later)))
    speech_fraction = tf.cast(tf.size(speech_frames) / sound.frames, tf.float32)
    # The noise behind a vowel that fills the recording cannot be measured.
    is_unmeasurable = (spectral_change < SUSTAINED_SPECTRAL_CHANGE) & (speech_fraction > _MAX_SPEECH_FRACTION_FOR_NOISE)
    fundamental_power, total_power = tf.unstack(
        earlier @ _get_band_matrix(_LONG_FREQUENCIES, (60, 560), (60, 4000)), 2, 1
    )
    return Acoustics(
        bandwidth=_measure_bandwidth(mean_spectrum, speech_power),
        low_band_level=decibels(low_power) - decibels(speech_power),
        snr=tf.where(is_unmeasurable, MAX_SNR, tf.clip_by_value(snr, 0, MAX_SNR)),
        high_band_snr=decibels(high_power) - decibels(noise[-1]),
        pitch_change=quantile(_measure_pitch_change(earlier, overlapping), 0.25),
        spectral_change=spectral_change,
        partial_count=quantile(_count_partials(earlier), 0.75),
        fundamental_level=quantile(decibels(fundamental_power) - decibels(total_power), 0.75),
        periodicity=quantile(_measure_periodicity(earlier), 0.5),
        level_deviation=tf.math.reduce_std(decibels(tf.reduce_sum(speech_spectra[:, 2:], 1))),
    )


def _subsample(values: tf.Tensor, max_count: int) -> tf.Tensor:
    """At most `max_count` evenly spaced `values`."""
    size = tf.size(values, tf.int64)
    count = tf.minimum(size, max_count)
    return tf.gather(values, tf.range(count) * size // count)


def _gather_windows(sound: Sound, frames: tf.Tensor, length: int) -> tf.Tensor:
    """A row of `length` samples from the start of each of the `frames`."""
    return sound.at(frames[:, None] * HOP + tf.range(length))


def _get_band_matrix(frequencies: np.ndarray, *bands: tuple[int, int]) -> np.ndarray:
    """Sums a spectrum with these `frequencies` over each of the `bands`, which are in Hz."""
    return np.stack([(low <= frequencies) & (frequencies < high) for low, high in bands], 1).astype(np.float32)


def _measure_bandwidth(mean_spectrum: tf.Tensor, speech_power: tf.Tensor) -> tf.Tensor:
    smooth_spectrum = tf.nn.avg_pool1d(mean_spectrum[None, :, None], 3, 1, "SAME")[0, :, 0]
    # The reference is the speech's power, spread over 1 kHz.
    levels = decibels(smooth_spectrum) - decibels(speech_power * _FREQUENCIES[1] / 1000)
    return tf.reduce_max(tf.where(levels > _BANDWIDTH_THRESHOLD_DB, np.float32(_FREQUENCIES), 0))


def _compute_lagged_spectra(sound: Sound, speech_frames: tf.Tensor) -> list[tf.Tensor]:
    """For each of `_LAG_FRAMES`, the power spectra at that lag from the louder half of a sample of `speech_frames`."""
    frames = _subsample(speech_frames, 2 * _LONG_WINDOW_COUNT)
    windows = tf.stack([_gather_windows(sound, frames + lag, _LONG_WINDOW) for lag in _LAG_FRAMES])
    powers = tf.reduce_min(tf.math.reduce_variance(windows, 2), 0)
    loudest = tf.math.top_k(powers, (tf.size(frames) + 1) // 2).indices
    spectra = tf.signal.rfft(tf.gather(windows, loudest, axis=1) * np.float32(np.hanning(_LONG_WINDOW)))
    return tf.unstack(tf.square(tf.math.real(spectra)) + tf.square(tf.math.imag(spectra)))


def _compute_envelope(spectra: tf.Tensor) -> tf.Tensor:
    """The level of each band in dB, with a floor 50 dB below the peak of each of the `spectra`."""
    bands = _get_band_matrix(_LONG_FREQUENCIES, *itertools.pairwise(_ENVELOPE_EDGES))
    return decibels(spectra @ bands + 1e-5 * tf.reduce_max(spectra, 1, keepdims=True))


def _measure_pitch_change(earlier: tf.Tensor, later: tf.Tensor) -> tf.Tensor:
    """The percentage by which the highest peak from 150 Hz to 3.1 kHz of each `earlier` spectrum moves in `later`."""
    peak_indices = 10 + tf.argmax(earlier[:, 10:200], 1, tf.int32)

    def interpolate_peak_offsets(spectra: tf.Tensor) -> tf.Tensor:
        neighbours = tf.gather(spectra, peak_indices[:, None] + [-1, 0, 1], batch_dims=1)
        below, centre, above = tf.unstack(decibels(neighbours), 3, 1)
        return 0.5 * (below - above) / tf.minimum(below - 2 * centre + above, -1e-5)

    shifts = interpolate_peak_offsets(later) - interpolate_peak_offsets(earlier)
    return 100 * tf.abs(shifts) / tf.cast(peak_indices, tf.float32)


def _count_partials(spectra: tf.Tensor) -> tf.Tensor:
    """For each of the `spectra`, the peaks from 60 Hz to 4 kHz."""
    powers = spectra[:, 4:256]
    is_peak = powers >= tf.nn.max_pool1d(powers[:, :, None], 5, 1, "SAME")[:, :, 0]
    is_strong = powers > 1e-4 * tf.reduce_max(powers, 1, keepdims=True)
    return tf.reduce_sum(tf.cast(is_peak & is_strong, tf.float32), 1)


def _measure_periodicity(spectra: tf.Tensor) -> tf.Tensor:
    """For each of the `spectra`, the peak autocorrelation below 1.5 kHz, divided by that of the window."""
    is_in_band = (_LONG_FREQUENCIES >= 60) & (_LONG_FREQUENCIES < 1500)
    cosines = np.cos(2 * np.pi * np.outer(_LONG_FREQUENCIES[is_in_band], _PERIODS) / RATE)
    window = np.hanning(_LONG_WINDOW)
    window_correlation = np.correlate(window, window, "full")[_LONG_WINDOW - 1 + _PERIODS] / (window @ window)
    # Magnitudes instead of powers, so that one bass note or a hum does not decide alone.
    magnitudes = tf.sqrt(tf.boolean_mask(spectra, is_in_band, axis=1))
    peaks = tf.reduce_max(magnitudes @ np.float32(cosines / window_correlation), 1)
    return tf.math.divide_no_nan(peaks, tf.reduce_sum(magnitudes, 1))
