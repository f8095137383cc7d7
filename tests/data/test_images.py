import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

import workbench as wb
from tests.support.bare_inputs import make_network, make_tensor, prepare_for_tensor
from tests.support.shared import get_shared_model_path, get_shared_path
from workbench.errors import InputError
from workbench.formats.tflite.metadata import attach_metadata
from workbench.graph import Op
from workbench.sources.loader import sample_pictures

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
PIXELS[0, :2] = [[0], [255]]
IMAGE = Image.fromarray(PIXELS)
GREY = IMAGE.convert("L")
INDEXED = Image.frombytes("P", IMAGE.size, bytes(range(48)))
INDEXED.putpalette(PIXELS.tobytes())
SHAPE = (1, 6, 8, 3)
RAW = make_tensor(SHAPE, "uint8")
IMAGENET = (PIXELS / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)


def prepare_array(target, source=IMAGE, **options):
    return prepare_for_tensor(target, source, **options).arrays[0]


def make_exif_options(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return {"exif": exif}


@pytest.mark.parametrize(
    ("image", "name", "options", "expected"),
    [
        (IMAGE, "mon été.BMP", {}, IMAGE),
        (IMAGE, "png.jpg", {"format": "PNG"}, IMAGE),
        (IMAGE.convert("RGBA"), "alpha.png", {}, IMAGE),
        (INDEXED, "palette.png", {}, IMAGE),
        (INDEXED, "palette.gif", {}, IMAGE),
        (IMAGE.convert("CMYK"), "print.tiff", {}, IMAGE),
        (IMAGE.transpose(Image.Transpose.ROTATE_90), "turned.png", make_exif_options(6), IMAGE),
        (IMAGE.transpose(Image.Transpose.ROTATE_90), "turned.tiff", make_exif_options(6), IMAGE),
        (
            IMAGE.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
            "mirror.png",
            make_exif_options(2),
            IMAGE,
        ),
        (GREY, "grey.png", {}, GREY),
        (GREY.convert("LA"), "grey.png", {}, GREY),
        (Image.fromarray(np.array(GREY, np.uint16) * 257), "deep.png", {}, GREY),
        (Image.fromarray((np.array(GREY, np.uint16) * 257).astype(">u2")), "deep.tiff", {}, GREY),
        (Image.fromarray(np.array(GREY, np.uint16) * 257), "deep.pgm", {}, GREY),
        (Image.new("RGBA", (8, 6), 0), "clear.png", {}, Image.new("RGB", (8, 6), "white")),
    ],
)
def test_image_variants_give_same_pixels(tmp_path, image, name, options, expected):
    image.save(tmp_path / name, **options)
    assert np.array_equal(prepare_array(RAW, tmp_path / name)[0], expected.convert("RGB"))


def test_cmyk_jpeg_is_not_inverted(tmp_path):
    Image.new("RGB", (8, 6), (200, 30, 90)).convert("CMYK").save(tmp_path / "a.jpg", quality=100)
    assert np.allclose(prepare_array(RAW, tmp_path / "a.jpg"), (200, 30, 90), atol=2)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (Image.fromarray(np.array(GREY, np.float32)), "no defined range"),
        (Image.fromarray(np.array(GREY, np.uint16)), "would be black"),
        (Image.new("RGB", (0, 4)), "no pixels"),
    ],
)
def test_image_without_usable_pixels_is_rejected(image, cause):
    with pytest.raises(InputError, match=cause):
        prepare_array(RAW, image)


def test_truncated_image_error_names_file(tmp_path):
    (tmp_path / "cut.png").write_bytes(sample_pictures()[0].read_bytes()[:2000])
    with pytest.raises(InputError, match=r"cut\.png.*damaged"):
        prepare_array(RAW, tmp_path / "cut.png")


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (make_tensor((1, 3, 6, 8), "uint8"), PIXELS.transpose(2, 0, 1)[None]),
        (make_tensor((3, 6, 8), "uint8"), PIXELS.transpose(2, 0, 1)),
        (make_tensor((6, 8, 3), "uint8"), PIXELS),
        (make_tensor((1, 6, 8, 1), "uint8"), np.array(GREY)[None, ..., None]),
        (make_tensor((1, 6, 8), "uint8"), np.array(GREY)[None]),
        (make_tensor((6, 8), "uint8"), np.array(GREY)),
        (make_tensor((2, 6, 8, 3), "uint8"), np.stack([PIXELS, PIXELS])),
        (make_tensor((1, 1, 1, 3), "uint8", signature=(-1, -1, -1, 3)), PIXELS[None]),
    ],
)
def test_image_matches_input_channels_and_layout(target, expected):
    assert np.array_equal(prepare_array(target), expected)


def test_image_list_becomes_batch():
    batch = prepare_array(make_tensor(SHAPE, "uint8", signature=(-1, 6, 8, 3)), [IMAGE, GREY])
    assert np.array_equal(batch, [PIXELS, GREY.convert("RGB")])
    with pytest.raises(InputError, match="at a time, not 2"):
        prepare_array(RAW, [IMAGE, GREY])


def test_resize_averages_pixels_and_is_reported():
    stripes = Image.fromarray(np.tile(np.uint8([0, 255]), (60, 40)))
    inputs = prepare_for_tensor(RAW, stripes)
    assert np.allclose(inputs.arrays[0], 127.5, atol=5)
    assert inputs.images[0].size == (8, 6)
    assert "made RGB, resized from 80×60 to 8×6" in inputs.notes[0]


@pytest.mark.parametrize(
    ("dtype", "scale", "zero_point"),
    [("int8", 1 / 255, -128), ("int8", 2 / 255, -1), ("int8", 1, -128), ("uint8", 1 / 128, 128)],
)
def test_standard_range_maps_each_pixel_level_to_one_lsb(dtype, scale, zero_point):
    array = prepare_array(make_tensor(SHAPE, dtype, scale, zero_point))
    assert np.array_equal(array[0], PIXELS.astype(int) + np.iinfo(dtype).min)


def test_imagenet_range_is_detected_behind_quantize_op():
    source, quantized = make_tensor(SHAPE), make_tensor(SHAPE, "int8", 0.018658, -14)
    assert np.allclose(quantized.dequantize(prepare_array(quantized)), IMAGENET, atol=0.01)
    network = make_network(source, ops=[Op(0, "QUANTIZE", [source], [quantized])])
    assert np.allclose(prepare_array(network), IMAGENET, atol=1e-5)


@pytest.mark.parametrize(
    "target",
    [
        make_tensor(SHAPE),
        make_tensor(SHAPE, "int8"),
        make_tensor(SHAPE, "int8", 0.05, 3),
        make_tensor(SHAPE, "int16", 1 / 32767),
    ],
)
def test_unknown_scaling_requires_normalize(target):
    with pytest.raises(InputError, match=r'normalize="\[0,1\]", "\[-1,1\]".*"imagenet"'):
        prepare_array(target)


@pytest.mark.parametrize(
    ("normalize", "expected"),
    [
        ("[0,1]", PIXELS / 255),
        ("[-1, 1]", PIXELS / 127.5 - 1),
        ((0, 255), PIXELS),
        ("ImageNet", IMAGENET),
        ({"mean": (1, 2, 3), "std": 2}, (PIXELS - np.array([1, 2, 3])) / 2),
    ],
)
def test_normalize_scales_pixels(normalize, expected):
    assert np.allclose(prepare_array(make_tensor(SHAPE), normalize=normalize), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("target", "normalize", "cause"),
    [
        (make_tensor(SHAPE), "caffe", "not known"),
        (make_tensor(SHAPE), (1, 0), "not known"),
        (make_tensor(SHAPE), {"mean": 0.5, "std": 0.2}, "by 255"),
        (make_tensor((1, 6, 8, 1)), "imagenet", "1 channel"),
        (make_tensor(SHAPE, "int8", 1 / 128), "[0,255]", "little would be left"),
        (RAW, "[0,1]", "little would be left"),
        (make_tensor((1, 640)), "[0,1]", "not an image"),
    ],
)
def test_invalid_normalization_is_rejected(target, normalize, cause):
    with pytest.raises(InputError, match=cause):
        prepare_array(target, normalize=normalize)


def test_normalize_overrides_metadata_which_overrides_range():
    target = make_tensor(SHAPE, "int8", 2 / 255, -1)
    network = make_network(target)
    network.main.outputs = [target]
    network = attach_metadata(network, mean=0, std=255)
    assert np.allclose(target.dequantize(prepare_array(network)), PIXELS / 255, atol=0.004)
    assert np.array_equal(prepare_array(network, normalize="[-1,1]")[0], PIXELS.astype(int) - 128)


@pytest.mark.parametrize("name", ["mobilenet.tflite", "mobilenet_float.tflite"])
def test_sample_models_classify_sample_images_by_default(name):
    program = wb.load(name).compile()
    for path in sample_pictures():
        assert program.run(path).top_k(1).table["label"][0] == path.stem


@pytest.mark.parametrize(
    "name",
    [
        "mobilenet_v1_0.25_128_quant",
        pytest.param("mobilenet_v2_1.0_224_quant", marks=pytest.mark.whole),
        pytest.param("tf2_mobilenet_v2_1.0_224_ptq", marks=pytest.mark.whole),
    ],
)
def test_public_mobilenets_classify_photographs(name):
    program = wb.load(get_shared_model_path(name)).compile()
    cat = program.run(get_shared_path("images/cat.bmp")).top_k(5).table
    assert (283, "tiger cat") in zip(cat["id"], cat["label"], strict=True)
    if "v2" in name:
        assert (
            program.run(get_shared_path("images/grace_hopper.bmp")).top_k(1).table["id"][0] == 653
        )


def make_swapped_icc_profile():
    """Return an RGB profile whose red and blue primaries are sRGB's blue and red."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    return swapped.replace("sRGB".encode("utf-16-be"), "BGR ".encode("utf-16-be"))


@pytest.mark.parametrize("image", [IMAGE, IMAGE.convert("RGBA"), INDEXED])
def test_icc_profile_is_applied(image, tmp_path):
    image.save(tmp_path / "image.png", icc_profile=make_swapped_icc_profile())
    inputs = prepare_for_tensor(RAW, tmp_path / "image.png")
    assert np.abs(inputs.arrays[0][0].astype(int) - PIXELS[..., ::-1]).max() <= 1
    assert "converted to sRGB" in inputs.notes[0]


def test_srgb_or_damaged_icc_profile_changes_no_pixel(tmp_path):
    for profile in (ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"x" * 200):
        IMAGE.save(tmp_path / "image.png", icc_profile=profile)
        assert np.array_equal(prepare_for_tensor(RAW, tmp_path / "image.png").arrays[0][0], PIXELS)


def test_damaged_metadata_asks_for_normalize():
    network = make_network(make_tensor(SHAPE, "float32"))
    network.metadata["TFLITE_METADATA"] = b"\xff" * 9
    with pytest.raises(InputError, match="Pass normalize="):
        prepare_array(network)
