"""From encoded image bytes to model input, in TensorFlow ops that training and serving share."""

import tensorflow as tf

from .limits import MAX_PIXELS

# The signature and the start of the header chunk, which the width and the height follow.
_PNG_START = b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR"
SIGNATURE_SIDE, _OUTLINE_SIDE = 64, 16
CHANNELS = {"standard": 1, "tissue": 6}
# Brightness relative to white matter, from fluid up, and the level under which a pixel is background.
_DARKEST, _BRIGHTEST, _BACKGROUND = 0.25, 1.0, 0.08


def decode(encoded: tf.Tensor) -> tf.Tensor:
    """One grey channel, from 0 to 1."""
    image = tf.io.decode_image(encoded, channels=1, dtype=tf.float32, expand_animations=False)
    return tf.ensure_shape(image, [None, None, 1])


def decode_within_limit(encoded: tf.Tensor) -> tf.Tensor:
    """`decode` for a server, whose requests have passed no other check. It takes only JPEG and PNG."""
    is_png = tf.strings.substr(encoded, 0, len(_PNG_START)) == _PNG_START
    size = tf.cond(
        is_png,
        lambda: tf.io.decode_raw(tf.strings.substr(encoded, len(_PNG_START), 8), tf.int32, little_endian=False),
        lambda: tf.io.extract_jpeg_shape(encoded)[:2],
    )
    pixel_count = tf.reduce_prod(tf.cast(size, tf.int64))
    # An empty string fails to decode. An assertion is stateful, and would serialise the images of a batch.
    return decode(tf.where(pixel_count <= MAX_PIXELS, encoded, b""))


def features(image: tf.Tensor, intensity: str, side: int) -> dict[str, tf.Tensor]:
    """`image` is the model's input, and `outline` a coarse view to tell a brain slice from anything else."""
    coarse = _shrink(image, _OUTLINE_SIDE)[:, :, 0]
    return {
        "image": _model_input(image, intensity, side),
        "outline": tf.math.divide_no_nan(coarse, tf.reduce_max(coarse)),
    }


def _model_input(image: tf.Tensor, intensity: str, side: int) -> tf.Tensor:
    """Scaled by the image's own statistics, so that none is pooled across patients."""
    if intensity == "standard":
        # Scaled up, since the op's floor on the deviation would bind for 12-bit data in a 16-bit file.
        return tf.image.per_image_standardization(65536 * _shrink(image, side))
    return _shrink(_tissue_maps(image), side)


def _tissue_maps(image: tf.Tensor) -> tf.Tensor:
    """Each brain pixel's soft membership of six brightness levels. Shrinking these keeps a thin sulcus visible."""
    brain = image > _BACKGROUND * tf.reduce_max(image)
    values = tf.pad(tf.boolean_mask(image, brain), [[0, 1]])
    white_matter = tf.raw_ops.NthElement(input=values, n=tf.size(values) // 10, reverse=True)
    relative = tf.clip_by_value(tf.math.divide_no_nan(image, white_matter), _DARKEST, _BRIGHTEST)
    levels = CHANNELS["tissue"]
    position = tf.where(brain, (relative - _DARKEST) / (_BRIGHTEST - _DARKEST) * (levels - 1), -1.0)
    return tf.nn.relu(1 - tf.abs(position - tf.range(float(levels))))


def signature(image: tf.Tensor) -> tf.Tensor:
    """A thumbnail that is enough to tell whose brain this is."""
    small = _shrink(image, SIGNATURE_SIDE)[:, :, 0]
    return tf.cast(tf.round(255 * tf.math.divide_no_nan(small, tf.reduce_max(small))), tf.uint8)


def background(image: tf.Tensor) -> tf.Tensor:
    """The mean and deviation in the four corners, where there is no head."""
    height, width = tf.unstack(tf.shape(image)[:2] // 10 + 1)
    rows = tf.concat([image[:height], image[-height:]], 0)
    corners = tf.concat([rows[:, :width], rows[:, -width:]], 1)
    return tf.stack([tf.reduce_mean(corners), tf.math.reduce_std(corners)])


def _shrink(image: tf.Tensor, side: int) -> tf.Tensor:
    return tf.image.resize(image, [side, side], method="area")
