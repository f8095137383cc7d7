"""The drawings of boxes, masks, skeletons, curves and images."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.support import planted_heads as t
from tests.support.browser import (
    find_layout_problems,
    launch_chromium,
    open_monitored_page,
    show_outputs,
)
from tests.support.html_pages import Page, get_svg_texts

IMAGE = t.draw_boxes((240, 160), red=(0.25, 0.25, 0.5, 0.5), blue=(0.5, 0.25, 0.75, 0.75))


def decode_image(source):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))))


def run_detector(**keywords):
    model = t.load_constant_model(
        [t.make_yolov8_output()], t.make_ultralytics_metadata(), **keywords
    )
    return model.run(IMAGE, "reference")


def test_boxes_are_positioned_without_a_script_and_labels_stay_text():
    html = run_detector(labels=["cat", "<b>dog", "fox"])._repr_html_()
    styles = [style for style in Page(html).values("style") if "border" in style]
    assert "left:10.42%;top:12.50%;width:31.25%;height:34.38%" in styles[0]
    assert ["display:none" in style for style in styles] == [False, False, False, True]
    assert "&lt;b&gt;dog · 0.90" in html


def test_labels_that_do_not_match_are_reported_beside_the_outputs():
    html = run_detector(labels=["cat"])._repr_html_()
    assert "Got 1 label, and the class count is 3" in html
    assert "1×7×126" in html


def test_mask_has_a_colour_and_an_area_for_each_class():
    html = t.make_color_model("mask").run(IMAGE, "reference")._repr_html_()
    mask = decode_image(Page(html).values("src")[1])
    background, red, blue = mask[10, 10], mask[120, 180], mask[160, 300]
    assert background[3] == 0 < red[3]
    assert tuple(red) != tuple(blue)
    for pixel, text in ((red, "red 6.2%"), (blue, "blue 12.5%")):
        assert f'color:#{bytes(pixel[:3]).hex()}" class="swatch">■</span> {text}' in html


def test_model_without_a_task_names_the_heads_that_match():
    assert "task=&#34;fomo&#34;" in t.make_color_model("fomo").run(IMAGE, "reference")._repr_html_()


@pytest.mark.parametrize("channel_order", ["rgb", "bgr"])
def test_image_to_image_output_is_shown_in_colour(channel_order):
    b = wb.Builder()
    model = b.build(b.mul(b.input((1, 160, 240, 3)), 1.0), mean=127.5, std=127.5)
    html = model.run(IMAGE, "reference", channel_order=channel_order)._repr_html_()
    np.testing.assert_array_equal(decode_image(Page(html).values("src")[1]), IMAGE)


@pytest.mark.parametrize("values", [[-3, 1, np.nan, 2], [0, 0], [1e30, -1e30], np.arange(5000)])
def test_regression_is_a_curve_over_its_input(values):
    b = wb.Builder()
    model = b.build(b.mul(b.input((1, len(values))), 0.5))
    (figure,) = Page(model.run(np.float32([values]), "reference")._repr_html_()).figures
    assert "input" in " ".join(get_svg_texts(figure))
    assert len([e for e in figure.iter() if "trace" in e.get("class", "") and e.get("d")]) == 2


def test_report_draws_the_prediction_and_both_sides(tmp_path):
    path = tmp_path / "report.html"
    t.make_color_model("fomo").report(path, IMAGE, backend="reference", task="fomo")
    assert Page(path.read_text()).values("data-side") == ["", "reference", "onnxruntime"]


@pytest.mark.whole
def test_sliders_work_without_a_kernel_and_labels_do_not_overlap():
    scores = np.linspace(0.1, 0.9, 17)
    points = np.column_stack([scores, scores[::-1], scores])
    pose = t.load_constant_model([points[None, None]]).run(IMAGE, "reference", normalize="[0,1]")
    with launch_chromium() as browser, open_monitored_page(browser, 390) as page:
        show_outputs(page, run_detector()._repr_html_(), pose._repr_html_())
        boxes, readouts = page.locator(".box:visible"), page.locator("output")
        for threshold, count in (("0.05", 4), ("0.8", 1), ("0.95", 0), ("0.6", 3)):
            page.locator("input").first.fill(threshold)
            assert boxes.count() == count
            assert f": {count} detection" in readouts.first.text_content()
        same_box = [
            page.locator(".box > span", has_text=n).first.bounding_box() for n in ("dog", "cat")
        ]
        first, second = same_box
        assert (
            abs(first["y"] - second["y"]) >= first["height"]
            or abs(first["x"] - second["x"]) >= first["width"]
        )
        before = page.locator(".skeleton").get_attribute("src")
        page.locator("input").last.fill("0.75")
        assert readouts.last.text_content() == "Score ≥ 0.75: 4 keypoints"
        assert page.locator(".skeleton").get_attribute("src") != before
        assert find_layout_problems(page) == page.errors == []
