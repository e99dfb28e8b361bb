"""Synthetic cohorts of speech-like sound: pulses through formant filters, in phrases with pauses between.

Illness lengthens pauses, shortens phrases and makes the voice breathier, all with overlap. Age does some of the
same, and sites differ in noise and microphone.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.signal
import soundfile

from tff_ad.execution.threads import map_in_threads
from tff_ad.storage.files import write_csv

from .audio import RATE


class _Shape(NamedTuple):
    subjects: tuple[int, int]
    seconds: tuple[float, float]
    separation: float
    dialect: float = 0.0


# Each pair is for the controls and the patients. "adress" has the paper's counts and its ratio of lengths.
# In "unequal", everyone at the smallest site sounds that much more ill, so a model of the majority misjudges them.
COHORTS = {
    "demo": _Shape((30, 30), (16, 16), 3.0),
    "adress": _Shape((51, 53), (62, 100), 1.8),
    "unequal": _Shape((150, 150), (16, 16), 3.0, dialect=3.0),
}
_LABELS = ("control", "AD")
# Each site's share of the subjects, its noise, and its microphone's tilt.
_SITES = {"north": (0.4, 0.004, 0.0), "south": (0.3, 0.01, 0.4), "east": (0.2, 0.02, -0.3), "west": (0.1, 0.04, 0.7)}
_VOWELS = np.array([(730, 1090, 2440), (530, 1840, 2480), (270, 2290, 3010), (570, 840, 2410), (300, 870, 2240)])


def write_recordings(cohort: str, folder: Path) -> None:
    shape = COHORTS[cohort]
    targets = np.repeat([0, 1], shape.subjects)

    def write(number: int) -> dict[str, object]:
        generator, target = np.random.default_rng([len(targets), number]), targets[number]
        site = str(generator.choice(list(_SITES), p=[share for share, *_ in _SITES.values()]))
        sex, age = str(generator.choice(["F", "M"])), int(generator.integers(52, 82))
        severity = generator.normal(shape.separation * (target - 0.5), 0.7) + (age - 67) / 30
        severity += shape.dialect * (site == "west")
        voice = _speak(generator, shape.seconds[target] * generator.lognormal(0, 0.25), severity, sex)
        _, noise, tilt = _SITES[site]
        sound = scipy.signal.lfilter([1, tilt], 1, voice + generator.normal(0, noise, len(voice)))
        subject = f"synthetic-{number:03d}"
        soundfile.write(folder / f"{subject}.flac", sound / np.abs(sound).max() * generator.uniform(0.2, 0.9), RATE)
        known = {"label": _LABELS[target], "subject": subject, "site": site, "sex": sex, "age": age}
        return {"path": f"{subject}.flac", **known}

    rows = list(map_in_threads(write, range(len(targets)), None))
    write_csv(folder / "manifest.csv", list(rows[0]), rows)


def synthesize_recording(seconds: float, seed: int = 0) -> np.ndarray:
    """A voice that speaks for at least `seconds`, over faint noise. `seed` selects the speaker."""
    generator = np.random.default_rng(seed)
    voice = _speak(generator, seconds, 0.0, "FM"[seed % 2])
    return (0.1 * (voice + generator.normal(0, 0.01, len(voice)))).astype(np.float32)


def _speak(generator: np.random.Generator, seconds: float, severity: float, sex: str) -> np.ndarray:
    hesitancy, hoarseness = severity + generator.normal(0, 0.6, 2)
    pitch, tract = generator.normal(*{"F": ([200, 1.15], [20, 0.04]), "M": ([120, 1.0], [15, 0.04])}[sex])
    breath = 0.1 * np.exp(0.35 * hoarseness)
    parts, samples = [np.zeros(RATE // 3)], 0
    while samples < seconds * RATE:
        phrase = [
            _syllable(generator, pitch * generator.lognormal(0, 0.08), tract, breath)
            for _ in range(2 + generator.poisson(4 * np.exp(-0.15 * hesitancy)))
        ]
        phrase.append(np.zeros(int(RATE * (0.15 + generator.lognormal(-1.0 + 0.25 * hesitancy, 0.5)))))
        parts += phrase
        samples += sum(map(len, phrase))
    return np.concatenate(parts)


def _syllable(generator: np.random.Generator, pitch: float, tract: float, breath: float) -> np.ndarray:
    length = int(RATE * generator.uniform(0.14, 0.3))
    cycles = np.cumsum(np.linspace(1.03, 0.97, length)) * pitch / RATE
    pulses = np.diff(np.floor(cycles), prepend=0) * np.sqrt(RATE / pitch)
    source = scipy.signal.lfilter([0.3], [1, -0.9], pulses - pulses.mean()) + generator.normal(0, breath, length)
    angles = 2 * np.pi * tract * _VOWELS[generator.integers(len(_VOWELS))] / RATE
    sound = scipy.signal.lfilter([1], np.poly(0.97 * np.exp(1j * np.concatenate([angles, -angles]))), source)
    return sound / sound.std() * np.sqrt(np.hanning(length)) * generator.lognormal(0, 0.2)
