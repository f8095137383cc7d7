"""A sample of each registered view. tests/views/test_window_sizes.py renders them all.

To add a view, add a function that returns its result to `VIEW_SAMPLES`.
"""

from functools import cache

import numpy as np
from PIL import Image

import workbench as wb
from tests.support.audio_models import make_melody, make_pitch_model
from tests.support.drawn import generate_test_set
from tests.support.planted_heads import draw_boxes, load_constant_model, make_color_model
from tests.support.task_models import make_lookup_model
from workbench.analysis.benchmark import Benchmark
from workbench.backends.npu.precompiled.description import describe_precompiled

BOARD = wb.Target(cpu="cortex-m4", ram="128KB", flash="1MB", clock_hz=80e6)


@cache
def load_model(name="mobilenet.tflite"):
    return wb.load(name)


@cache
def compile_for_npu():
    return load_model().compile("npu", sram="min")


def run_model():
    return load_model().run(load_model().sample_image, backend="reference")


def find_shapes(head, **keywords):
    image = draw_boxes((240, 160), red=(0.25, 0.25, 0.5, 0.5), blue=(0.5, 0.25, 0.75, 0.75))
    return make_color_model(head, task=head).run(image, "reference", **keywords)


def make_failing_diff():
    model = load_model()
    dump = dict(model.run(backend="reference", capture=True).tensors)
    name = model.network.main.ops[5].outputs[0].name
    dump[name] = dump[name] ^ np.int8(64)
    return model.diff(backends="reference", against=dump)


def make_float_diff():
    model, float_model = load_model(), load_model("mobilenet_float.tflite")
    return model.diff(model.sample_image, backends="reference", against=float_model)


def make_evaluation():
    images, classes = generate_test_set(24)
    data = [
        (Image.fromarray(image), (int(label) + index % 2) % 12)
        for index, (image, label) in enumerate(zip(images, classes, strict=True))
    ]
    return load_model().evaluate(data, backend="reference")


def evaluate_lookup(actual, expected):
    model = make_lookup_model([actual], ["background", "a class with a long name", "cat"])
    data = [(Image.open(path), expected) for path in wb.sample_pictures()[:3]]
    return model.evaluate(data, backend="reference", against="reference")


def make_detection_evaluation():
    boxes = np.array([[0.1, 0.2, 0.5, 0.7], [0.55, 0.5, 0.95, 0.9]])
    return evaluate_lookup(
        wb.Detections(boxes, [0.9, 0.6], [1, 2]), wb.Detections(boxes * 0.7, [1, 1], [2, 1])
    )


def make_regression_evaluation():
    b = wb.Builder()
    x = np.random.default_rng(0).standard_normal((4, 64), np.float32)
    return b.build(b.relu(b.input((1, 64)))).evaluate((x, x), backend="reference")


def make_conversion():
    model = wb.load(b"""
        <ir_version: 10, opset_import: ["" : 21]>
        pool (float[1, 3, 8, 8] image) => (float[1, 3, 4, 4] features) {
            activation = Relu(image)
            features = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(activation)
        }""")
    return model.convert_to_tflite().transform_result


def make_precompiled(directory):
    compile_for_npu().export_tflite(directory / "ethosu.tflite")
    return describe_precompiled(wb.load(directory / "ethosu.tflite").network)


def make_sensitivity():
    return load_model("mobilenet_float.tflite").sensitivity(wb.sample_pictures()[:2], trials=1)


def make_quantization_search():
    target = wb.Target(cpu="cortex-m4", ram="200KB", clock_hz=80e6)
    model, samples = load_model("mobilenet_float.tflite"), generate_test_set(8)[0]
    options = {"equalize": False, "correct_bias": False, "keep_float": "SOFTMAX"}
    return model.quantize(samples, min_snr_db=25, target=target, **options).transform_result


# Each takes a temporary directory.
VIEW_SAMPLES = {
    "model": lambda _: load_model().model_summary,
    "graph": lambda _: load_model().graph(),
    "blocks": lambda _: load_model().graph(blocks=True).blocks,
    "conversion": lambda _: make_conversion(),
    "run": lambda _: run_model(),
    "top_k": lambda _: run_model().top_k(5),
    "audio": lambda _: make_pitch_model().run(make_melody(), "reference", frontend="micro"),
    "timeline": lambda _: (
        make_pitch_model().run(make_melody(), "reference", frontend="micro").timeline
    ),
    "detections": lambda _: find_shapes("fomo").get_detections(),
    "segmentation": lambda _: find_shapes("mask", resize="crop"),
    "keypoints": lambda _: find_shapes("heatmap").get_keypoints(),
    "curve": lambda _: load_constant_model([np.sin(np.arange(900) / 40)[None]]).run(
        None, "reference"
    ),
    "plan": lambda _: load_model().plan("100KB"),
    "shrink": lambda _: load_model().shrink().shrinking,
    "fit": lambda _: load_model().check_fit(BOARD),
    "library": lambda _: load_model().compile("cortex-m").library,
    "exported_library": lambda directory: (
        load_model().compile("cortex-m").export_library(directory)
    ),
    "comparison": lambda _: wb.compare_models(
        [load_model(), load_model("mobilenet_float.tflite")], target=BOARD
    ),
    "profile": lambda _: load_model().compile("reference").profile(runs=1),
    "benchmark": lambda _: Benchmark("cpu", [1e-3, 1.1e-3, 1.15e-3, 1.2e-3, 1.9e-3], 10),
    "diff": lambda _: make_failing_diff(),
    "float_diff": lambda _: make_float_diff(),
    "schedule": lambda _: compile_for_npu().schedule,
    "tradeoff": lambda _: compile_for_npu().schedule.tradeoff(),
    "precompiled": make_precompiled,
    "evaluation": lambda _: make_evaluation(),
    "detection_evaluation": lambda _: make_detection_evaluation(),
    "segmentation_evaluation": lambda _: evaluate_lookup(
        wb.Segmentation(np.eye(4, dtype=int)), np.tri(4, dtype=int) * 2
    ),
    "regression_evaluation": lambda _: make_regression_evaluation(),
    "quantization": lambda _: make_quantization_search(),
    "sensitivity": lambda _: make_sensitivity(),
    "report": lambda directory: load_model().report(
        directory / "report.html", backends=["npu"], budget="64KB", against="reference"
    ),
}
