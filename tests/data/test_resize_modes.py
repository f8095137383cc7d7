"""Letterbox, centre crop and the channel order."""

import numpy as np
import pytest
from PIL import Image, ImageOps

import workbench as wb

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 40, 3), np.uint8))


def prepare(image=IMAGE, channels=3, normalize="[0,255]", **keywords):
    b = wb.Builder()
    model = b.build(b.relu(b.input((1, 10, 12, channels))))
    return model.prepare(image, normalize=normalize, **keywords).arrays[0][0]


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_letterbox_and_crop_equal_pillow(mode):
    image, resample = IMAGE.convert(mode), Image.Resampling.BILINEAR
    padded = ImageOps.pad(image, (12, 10), resample, "#727272")
    np.testing.assert_array_equal(prepare(image, len(mode), resize="letterbox").squeeze(), padded)
    cropped = ImageOps.fit(image, (12, 10), resample)
    np.testing.assert_array_equal(prepare(image, len(mode), resize="crop").squeeze(), cropped)


@pytest.mark.parametrize("size", [(1, 1), (1, 500), (500, 1), (13, 11), (11, 9)])
def test_any_aspect_ratio_is_fitted(size):
    image = Image.new("RGB", size, "white")
    assert (prepare(image, resize="crop") == 255).all()
    assert set(prepare(image, resize="letterbox").flat) - {114} == {255}


@pytest.mark.parametrize("normalize", ["[0,1]", "imagenet"])
def test_bgr_reverses_the_channels(normalize):
    expected = prepare(normalize=normalize)[..., ::-1]
    np.testing.assert_array_equal(prepare(normalize=normalize, channel_order="bgr"), expected)


def test_given_mean_is_in_the_order_of_the_model():
    image, normalize = Image.new("RGB", (12, 10), (10, 20, 30)), {"mean": [3, 2, 1], "std": 1}
    assert prepare(image, normalize=normalize, channel_order="bgr")[0, 0].tolist() == [27, 18, 9]


@pytest.mark.parametrize(
    "option", [{"resize": "pad"}, {"resize": (8, 8)}, {"channel_order": "gbr"}]
)
def test_unknown_value_is_refused(option):
    with pytest.raises(wb.InputError, match=f"{next(iter(option))} must be one of"):
        prepare(**option)
