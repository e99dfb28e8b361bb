import numpy as np
import tensorflow as tf
from PIL import Image
from tensorflow.keras.layers import Conv2D

from tff_ad.settings import DataSettings
from tff_ad.task import load_task
from tff_ad.tasks.mri.images import encode_png
from tff_ad.tasks.mri.layers import GreyAsColourConv2D, OrdinalStages
from tff_ad.tasks.mri.models import paper_model


def test_paper_model_has_the_papers_size():
    assert paper_model(4).count_params() == 271_012


def test_preprocessing_is_a_standardised_block_mean_for_grey_and_colour(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(128, 96), dtype=np.uint8)
    blocks = pixels.reshape(32, 4, 32, 3).mean((1, 3))
    task = load_task(DataSettings(task="mri", model="paper"))
    for mode in ("L", "RGB", "RGBA"):
        Image.fromarray(pixels).convert(mode).save(tmp_path / "slice.png")
        image = task.prepare(task.load(tmp_path / "slice.png")).features["image"]
        np.testing.assert_allclose(image[0, :, :, 0], (blocks - blocks.mean()) / blocks.std(), atol=1e-4)


def test_tissue_maps_hold_each_levels_share_at_any_brightness(tmp_path):
    task = load_task(DataSettings(task="mri", model="small"))
    for white in (100, 240):
        levels = np.repeat([0, 0.25, 0.7, 0.775, 1], [20, 10, 30, 20, 20]).reshape(10, 10)
        Image.fromarray(np.uint8(np.round(levels * white))).save(tmp_path / "slice.png")
        shares = task.prepare(task.load(tmp_path / "slice.png")).features["image"].ravel()
        np.testing.assert_allclose(shares, [0.1, 0, 0, 0.4, 0.1, 0.2], atol=0.01)


def test_grey_convolution_equals_one_of_three_channels():
    grey, ours, keras = np.random.default_rng(0).normal(size=(2, 8, 8, 1)), GreyAsColourConv2D(4, 3), Conv2D(4, 3)
    ours(grey), keras(grey.repeat(3, -1))
    keras.set_weights(ours.get_weights())
    np.testing.assert_allclose(ours(grey), keras(grey.repeat(3, -1)), atol=1e-5)


def test_ordinal_stages_are_probabilities_that_rise_in_order():
    probabilities = OrdinalStages(4)(np.linspace(-9, 12, 200)[:, None]).numpy()
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-6)
    assert probabilities.min() >= 0
    assert list(probabilities.argmax(0)) == sorted(set(probabilities.argmax(0)))


def test_private_model_refuses_what_is_no_slice_of_a_head(phantoms):
    task = load_task(DataSettings(task="mri", model="small"))
    respond, spec = task.serving_function(lambda features: tf.fill([tf.shape(features["image"])[0], 2], 0.5), None)
    y, x = np.mgrid[0:255:64j, 0:255:64j]
    others = [0 * x, x, (x + y) % 60, np.random.default_rng(0).uniform(0, 255, x.shape)]
    images = [path.read_bytes() for path in sorted(phantoms.glob("*/*.png"))[::6]]
    answer = tf.function(respond, [spec], autograph=False)(
        [*images, *(encode_png(np.uint8(image)) for image in others)]
    )
    assert answer["familiar"].numpy().tolist() == [True] * len(images) + [False] * len(others)
    assert np.isnan(answer["probabilities"][-len(others) :]).all()
