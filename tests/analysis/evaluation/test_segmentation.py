"""`evaluate` on segmenters, with masks as labelling tools save them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.support.task_models import make_argmax_segmenter, paint_classes, write_text
from workbench.errors import InputError

PREDICTED = np.array([[0, 0, 1, 1], [0, 0, 1, 1], [0, 0, 2, 2], [0, 0, 2, 2]])
TRUTH = np.array([[0, 1, 1, 1], [0, 1, 1, 1], [0, 0, 0, 2], [255, 255, 255, 255]], np.uint8)
# Without the last row, the intersections and unions are 4/7, 4/6 and 1/2.
MIOU = (4 / 7 + 4 / 6 + 1 / 2) / 3
SEGMENTER = make_argmax_segmenter(labels=["background", "cat", "dog"])


def evaluate(data, model=SEGMENTER, **options):
    return model.evaluate(data, backend="reference", **options)


def make_palette_image(mask):
    image = Image.fromarray(mask)
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768, np.uint8).tobytes())
    return image


def save_pair(root, image_name, mask_name, mask):
    for name, image in ((image_name, paint_classes(PREDICTED)), (mask_name, mask)):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(root / name, image) if name.endswith(".npy") else image.save(root / name)
    return root


@pytest.mark.parametrize(
    ("image_name", "mask_name", "mask"),
    [
        ("JPEGImages/a.bmp", "SegmentationClass/a.png", make_palette_image(TRUTH)),
        ("images/val/x/a.png", "masks/val/x/a.png", Image.fromarray(TRUTH)),
        ("valid/a.b.bmp", "valid/a.b_mask.png", Image.fromarray(TRUTH).convert("RGB")),
        ("images/a.png", "annotations/a.png", Image.fromarray(TRUTH.astype(np.uint16))),
        ("images/a.png", "masks/a.npy", np.kron(TRUTH, np.ones((3, 3), int))),
    ],
)
def test_mask_layouts_give_the_hand_worked_miou(image_name, mask_name, mask, tmp_path):
    result = evaluate(save_pair(tmp_path, image_name, mask_name, mask))
    assert (result.samples, result.labelled) == (1, 1)
    assert result.metrics == pytest.approx({"miou": MIOU, "pixel_accuracy": 9 / 12})
    assert list(result.per_class["label"]) == ["background", "cat", "dog"]


def test_masks_in_memory_and_through_an_executor(tmp_path):
    pixels = np.asarray(paint_classes(PREDICTED))
    save_pair(tmp_path, "photos/a.png", "truth/a.png", make_palette_image(TRUTH))
    paint_classes(PREDICTED).save(tmp_path / "photos/unlabelled.png")
    with ThreadPoolExecutor(1) as executor:
        results = [
            evaluate((np.stack([pixels] * 2), np.stack([TRUTH] * 2))),
            *(evaluate(([Image.fromarray(pixels)] * n, [TRUTH] * n)) for n in (1, 2, 3)),
            evaluate(((pixels, TRUTH), (pixels, TRUTH))),
            evaluate([(tmp_path / "photos/a.png", str(tmp_path / "truth/a.png"))]),
            evaluate(tmp_path / "photos", annotations=tmp_path / "truth", executor=executor),
        ]
    assert [result.metrics["miou"] for result in results] == pytest.approx([MIOU] * 7)
    assert "1 of 2 have no label" in results[-1].summary()


def test_mask_values_are_matched_by_name(tmp_path):
    swapped = np.choose(TRUTH.clip(max=3), [0, 2, 1, 255]).astype(np.uint8)
    save_pair(tmp_path, "a.png", "a_mask.png", Image.fromarray(swapped))
    write_text(tmp_path / "_classes.csv", "Pixel Value, Class\n0, background\n1, dog\n2, cat")
    assert evaluate(tmp_path).metrics["miou"] == pytest.approx(MIOU)


def test_255_is_the_foreground_only_if_no_mask_holds_1():
    model, predicted = make_argmax_segmenter(2), PREDICTED.clip(max=1)
    image, white = paint_classes(predicted), 255 * predicted
    result = evaluate([(image, white)], model)
    assert list(result.per_class["iou"]) == [1, 1] and "read as class 1" in result.summary()
    assert list(evaluate([(image, white)], model, ignore_index=255).per_class["pixels"]) == [8]
    assert list(evaluate([(image, white), (image, predicted)], model).per_class["pixels"]) == [
        16,
        8,
    ]


def test_unlabelled_masks_are_scored_against_the_baseline():
    result = evaluate(
        [paint_classes(PREDICTED)], make_argmax_segmenter(), against=make_argmax_segmenter(2)
    )
    assert result.agreement == 12 / 16  # the baseline takes class 2 for class 0
    assert result.metrics["miou"] == result.metrics["agreement_miou"] == (8 / 12 + 1 + 0) / 3


@pytest.mark.parametrize(
    ("name", "mask", "message"),
    [
        ("a.jpg", Image.fromarray(TRUTH), "a.png: the mask is a JPEG"),
        ("a.png", paint_classes(PREDICTED), "colours"),
        ("a.png", Image.fromarray(TRUTH // 255 * 128), "holds 128.*0 to 2.*ignore_index"),
        ("a.npy", TRUTH / 2, "class indices"),
    ],
)
def test_invalid_masks_are_rejected(name, mask, message, tmp_path):
    with pytest.raises(InputError, match=message):
        evaluate(save_pair(tmp_path, "images/a.png", f"masks/{name}", mask))


def test_comparison_uses_miou():
    data = [(paint_classes(PREDICTED), TRUTH % 2)]
    models = {"three": make_argmax_segmenter(), "two": make_argmax_segmenter(2)}
    comparison = wb.compare_models(models, data=data)
    before, after = (evaluate(data, model).metrics["miou"] for model in models.values())
    assert list(comparison.table["miou"]) == [before, after] and "top_1" not in comparison.table
    assert f"mIoU {100 * (after - before):+.1f} points" in comparison.summary()
