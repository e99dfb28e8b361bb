"""Synthetic files that give a chosen number of examples. They measure speed and nothing else."""

from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

Rows = list[dict[str, str]]
_STAGES = ("control", "very mild", "mild", "moderate")
_TEST_FILES = 8
SEGMENTS_A_RECORDING = 40
_RATE = 16_000


def write_slices(folder: Path, examples: int) -> Rows:
    generator = np.random.default_rng(0)
    for number in range(examples + _TEST_FILES):
        coarse = Image.fromarray(generator.integers(256, size=(32, 32), dtype=np.uint8))
        coarse.resize((128, 128), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg")
    return _rows("jpg", examples, _STAGES)


def write_recordings(folder: Path, examples: int) -> Rows:
    """Buzzes of 0.8 s, which the detector extends to nearly the 100 frames of a segment."""
    generator = np.random.default_rng(0)
    sounding = np.tile(np.repeat([0, 1, 0], [4000, 12_800, 4000]), SEGMENTS_A_RECORDING)
    for number in range(examples // SEGMENTS_A_RECORDING + _TEST_FILES):
        buzz = np.arange(len(sounding)) * generator.uniform(100, 200) / _RATE % 1 - 0.5
        soundfile.write(folder / f"{number}.flac", buzz * sounding + generator.normal(0, 0.003, len(buzz)), _RATE)
    return _rows("flac", examples // SEGMENTS_A_RECORDING, _STAGES[:2])


def _rows(suffix: str, training: int, labels: tuple[str, ...]) -> Rows:
    splits = ["train"] * training + ["test"] * _TEST_FILES
    return [
        {"path": f"{number}.{suffix}", "label": labels[number % len(labels)], "subject": str(number), "split": split}
        for number, split in enumerate(splits)
    ]
