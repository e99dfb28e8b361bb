"""How often inferred subjects divide a real person, on incomplete and augmented copies of the Kaggle set."""

import io
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import tensorflow as tf
from PIL import Image, ImageEnhance, ImageOps

from tff_ad.cohorts.splits import split_files
from tff_ad.settings import SplitSettings
from tff_ad.tasks.mri import preprocessing
from tff_ad.tasks.mri.subjects import infer_brains

# People, the share of slices missing, and the augmented copies of each slice.
_CASES = [
    *((200, missing, 0) for missing in (0, 0.1, 0.2, 0.3, 0.5)),
    *((people, missing, 0) for people in (40, 10) for missing in (0, 0.1, 0.2, 0.5)),
    *((100, missing, 2) for missing in (0, 0.2, 0.5)),
]


def subjects(_: Path, repeats: int) -> pd.DataFrame:
    """Of the draws that were not refused: the subjects found, and the people in two splits, in percent."""
    data, generator = Path(os.environ["TFF_AD_TEST_DATA"]), np.random.default_rng(2)
    truth = pd.read_csv(data.parent / "reference/mri-subjects.csv")
    truth["target"] = truth["label"].factorize()[0]
    images = [Image.open(data / "mri" / path).convert("L") for path in truth["path"]]
    changes = [lambda image: image, *[lambda image: _augmented(image, generator)] * 2]
    versions = [_signatures(images, change) for change in changes]
    rows = {}
    for people, missing, copies in _CASES:
        draws = []
        for _draw in range(repeats):
            chosen = truth["subject"].isin(generator.choice(truth["subject"].unique(), people, replace=False))
            kept = truth[chosen & (generator.random(len(truth)) >= missing)]
            signatures = np.concatenate([version[kept.index] for version in versions[: copies + 1]])
            draws.append(_outcome(pd.concat([kept] * (copies + 1), ignore_index=True), signatures))
        found = pd.DataFrame(filter(None, draws), columns=["found", "leaked"], dtype=float)
        rows[f"{people} people, {missing:.0%} missing, {copies} copies"] = {
            "refused": repeats - len(found),
            "fewest subjects": found["found"].min(),
            "most subjects": found["found"].max(),
            "mean leaked": found["leaked"].mean(),
            "most leaked": found["leaked"].max(),
        }
    return pd.DataFrame(rows).T


def _outcome(files: pd.DataFrame, signatures: np.ndarray) -> tuple[int, float] | None:
    groups = infer_brains(signatures, files["target"].to_numpy()).groups
    if groups is None:
        return None
    split = split_files(files.assign(subject=groups, split=""), SplitSettings(validation_fraction=0.1))
    return len(set(groups)), 100 * split.groupby(files["subject"]).nunique().gt(1).mean()


def _augmented(image: Image.Image, generator: np.random.Generator) -> Image.Image:
    """In the original 176x208 frame: turned by any angle, zoomed by up to 15%, brightened by up to 30%, mirrored."""
    image = image.resize((176, 208), Image.BILINEAR).rotate(generator.uniform(0, 360), Image.BILINEAR)
    x, y = np.array([88, 104]) * generator.uniform(-0.15, 0.15)
    image = image.transform((200, 190), Image.EXTENT, (x, y, 176 - x, 208 - y), Image.BILINEAR)
    image = ImageEnhance.Brightness(image).enhance(generator.uniform(0.7, 1.3))
    return ImageOps.mirror(image) if generator.random() < 0.5 else image


def _signatures(images: list[Image.Image], change: Callable[[Image.Image], Image.Image]) -> np.ndarray:
    @tf.function(autograph=False)
    def signature(encoded: tf.Tensor) -> tf.Tensor:
        return preprocessing.signature(preprocessing.decode(encoded))

    def as_jpeg(image: Image.Image) -> tf.Tensor:
        change(image).save(stream := io.BytesIO(), "JPEG", quality=90)
        return tf.constant(stream.getvalue())

    return np.stack([signature(as_jpeg(image)) for image in images])
