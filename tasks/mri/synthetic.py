"""A synthetic cohort of brain-like phantoms. Later stages have wider ventricles and sulci, with overlap."""

from pathlib import Path

import numpy as np
import scipy.ndimage
import tensorflow as tf

from tff_ad.storage.files import write_csv

_SUBJECTS_BY_STAGE = {"Non_Demented": 60, "Mild_Demented": 35, "Moderate_Demented": 25}
_SLICES, _SIDE = 6, 64
_NOISE_BY_SITE = {"north": 0.015, "south": 0.02, "west": 0.03}


def write_phantoms(folder: Path) -> None:
    generator = np.random.default_rng(0)
    rows: list[dict[str, object]] = []
    for stage, (label, count) in enumerate(_SUBJECTS_BY_STAGE.items()):
        (folder / label).mkdir()
        for _ in range(count):
            subject = f"synthetic-{len(rows) // _SLICES:03d}"
            site = str(generator.choice(list(_NOISE_BY_SITE)))
            person = {
                "site": site,
                "sex": str(generator.choice(["F", "M"])),
                "age": generator.integers(60, 90),
            }
            volume = _phantom(generator, atrophy=generator.normal(stage, 0.4))
            volume += generator.normal(0, _NOISE_BY_SITE[site], volume.shape)
            for index, image in enumerate((255 * volume.clip(0, 1)).astype(np.uint8)[..., None]):
                path = f"{label}/{subject}-{index}.png"
                (folder / path).write_bytes(tf.io.encode_png(image).numpy())
                rows.append({"path": path, "label": label, "subject": subject, **person})
    write_csv(folder / "manifest.csv", list(rows[0]), rows)


def _phantom(generator: np.random.Generator, atrophy: float) -> np.ndarray:
    depth, y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in (_SLICES, _SIDE, _SIDE)), indexing="ij")
    width, length = generator.normal([0.72, 0.88], 0.02)
    radius = np.hypot(x / width, y / length) + 0.015 * depth**2
    middle, drift = scipy.ndimage.gaussian_filter(generator.normal(size=(2, _SIDE, _SIDE)), (0, 1.3, 1.3))
    folds = middle + 0.12 * depth * drift
    folds /= folds.std()
    tissue = np.where(radius + 0.15 * folds < 0.7, 0.85, 0.6)
    tissue[(np.abs(folds) < 0.22 + 0.05 * atrophy) & (radius > 0.45)] = 0.15
    swelling = (1 + 0.35 * atrophy) * (1 - 0.08 * depth**2)
    tissue[np.hypot((np.abs(x) - 0.12 - 0.3 * y**2) / 0.08, y / 0.26) < swelling] = 0.1
    return scipy.ndimage.gaussian_filter(tissue * (radius < 1), (0, 0.6, 0.6))
