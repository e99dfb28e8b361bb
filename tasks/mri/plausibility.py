"""Tells a slice of a head from other images by the public template alone, so that a private model can check it too."""

import functools

import numpy as np
import tensorflow as tf

from .volumes.template import template

PLANE_NAMES = ("axial", "coronal", "sagittal")
_SIDE = 24
# As fractions of the image's brightest pixel.
_FOREGROUND_LEVEL = 0.2
_MAX_BACKGROUND_LEVEL = 0.15
# A neck and a face may fill the other two.
_MIN_DARK_CORNERS = 2
# Low enough for a head with its skull, since only the cohort could tell whether the model was trained on such slices.
_MIN_HEAD_CORRELATION = 0.5


def is_plausible_slice(image: tf.Tensor) -> tf.Tensor:
    """True if the decoded `image` shows something shaped like a head on a dark background."""
    coarse = tf.image.resize(image, [10, 10], method="area")[::9, ::9]
    dark_corner_count = tf.math.count_nonzero(coarse < _MAX_BACKGROUND_LEVEL * tf.reduce_max(image))
    is_like_head = tf.reduce_max(correlate_with_template(image)) >= _MIN_HEAD_CORRELATION
    return is_like_head & (dark_corner_count >= _MIN_DARK_CORNERS)


def correlate_with_template(image: tf.Tensor) -> tf.Tensor:
    """For each of `PLANE_NAMES`, the best correlation of the decoded `image` with a section, in any orientation."""
    pattern = _compute_pattern(image)
    views = [tf.reverse(view, axes) for view in (pattern, tf.transpose(pattern)) for axes in ([], [0], [1], [0, 1])]
    vectors = tf.transpose(tf.reshape(views, [len(views), -1]))
    return tf.stack([tf.reduce_max(tf.matmul(sections, vectors)) for sections in _load_sections()])


def _compute_pattern(image: tf.Tensor) -> tf.Tensor:
    """The foreground's bounding box, shrunk and scaled so that its product with another is their correlation."""
    indices = tf.where(image[:, :, 0] >= _FOREGROUND_LEVEL * tf.reduce_max(image))
    first = tf.reduce_min(indices, 0)
    end = tf.reduce_max(indices, 0) + 1
    small = tf.image.resize(image[first[0] : end[0], first[1] : end[1]], [_SIDE, _SIDE], method="area")[:, :, 0]
    return tf.math.l2_normalize(small - tf.reduce_mean(small), epsilon=1e-9)


@functools.cache
def _load_sections() -> list[np.ndarray]:
    stacks = [np.moveaxis(template(2).voxels, axis, 0) for axis in range(len(PLANE_NAMES))]
    # The first call may come while the serving function is traced.
    with tf.init_scope():
        return [
            np.array(
                [np.ravel(_compute_pattern(section[..., None])) for section in stack if (section > 0).mean() > 0.2]
            )
            for stack in stacks
        ]
