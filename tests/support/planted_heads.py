"""Models with planted objects, in the layouts that each head's exporter writes."""

import json
import math

import numpy as np
from PIL import Image, ImageDraw

import workbench as wb
from tests.support.onnx_models import make_proto

WIDTH, HEIGHT = 96, 64  # unequal, so that swapped axes show
STRIDES = (8, 16, 32)
CELL_COUNT = sum((WIDTH // stride) * (HEIGHT // stride) for stride in STRIDES)
NAMES = ["cat", "dog", "fox"]
# Rows of (class, score, x_min, y_min, x_max, y_max), in pixels. The third is suppressed by the
# first, and the fourth is not, since it is of another class.
PLANTED = [
    (1, 0.9, 10, 8, 40, 30),
    (2, 0.7, 50, 20, 90, 60),
    (1, 0.65, 11, 8, 41, 30),
    (0, 0.6, 10, 8, 40, 30),
    (0, 0.2, 60, 2, 70, 12),
]
EXPECTED = [PLANTED[0], PLANTED[1], PLANTED[3]]
COLORS = {"background": (0, 0, 0), "red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}


def load_constant_model(outputs, metadata=None, format="onnx", is_dynamic=False, **keywords):
    """Load a model of a WIDTH×HEIGHT image that always gives `outputs`."""
    outputs = [np.asarray(output, np.float32) for output in outputs]
    if format == "tflite":
        b = wb.Builder()
        zero = b.mul(b.mean(b.input((len(outputs[0]), HEIGHT, WIDTH, 3)), [0, 1, 2, 3]), 0.0)
        network = b.build(*(b.add(zero, output) for output in outputs)).network.copy()
        if metadata:
            content = metadata if isinstance(metadata, str) else json.dumps(metadata)
            network.attachments["metadata.json"] = content.encode()
        return wb.load(wb.Model(network).to_bytes(), **keywords)
    size = "height, width" if is_dynamic else f"{HEIGHT}, {WIDTH}"
    results = ", ".join(f"float{list(output.shape)} y{i}" for i, output in enumerate(outputs))
    body = " ".join(f"y{i} = Add(zero, c{i})" for i in range(len(outputs)))
    proto = make_proto(
        f"planted (float[{len(outputs[0])}, 3, {size}] x) => ({results}) "
        f"{{ mean = ReduceMean <keepdims=0> (x) zero = Sub(mean, mean) {body} }}",
        **{f"c{i}": output for i, output in enumerate(outputs)},
    )
    for key, value in (metadata or {}).items():
        proto.metadata_props.add(key=key, value=str(value))
    return wb.load(proto, **keywords)


def make_ultralytics_metadata(task="detect", names=NAMES, **others):
    return {"stride": 32, "task": task, "names": dict(enumerate(names)), **others}


def get_center_and_size(box, is_normalized=False):
    left, top, right, bottom = box
    values = np.array([(left + right) / 2, (top + bottom) / 2, right - left, bottom - top])
    return values / ([WIDTH, HEIGHT] * 2 if is_normalized else 1)


def make_yolov5_output(is_normalized=False):
    rows = np.zeros((3 * CELL_COUNT, 5 + len(NAMES)))
    for index, (class_id, score, *box) in enumerate(PLANTED):
        rows[40 * index + 7, :5] = [*get_center_and_size(box, is_normalized), score / 0.95]
        rows[40 * index + 7, 5 + class_id] = 0.95
    return rows[None]


def make_yolov8_output(is_normalized=False, class_count=3, extras=()):
    rows = np.zeros((CELL_COUNT, 4 + class_count + len(extras)))
    for index, (class_id, score, *box) in enumerate(PLANTED):
        rows[20 * index + 3, :4] = get_center_and_size(box, is_normalized)
        rows[20 * index + 3, 4 + class_id % class_count] = score
        rows[20 * index + 3, 4 + class_count :] = extras
    return rows.T[None]


def make_yolox_maps():
    """Return each stride's [1, rows, columns, 4 + 1 + classes], with probabilities."""
    maps = [np.zeros((1, HEIGHT // s, WIDTH // s, 5 + len(NAMES))) for s in STRIDES]
    for index, (class_id, score, *box) in enumerate(PLANTED):
        stride, (x, y, width, height) = STRIDES[index % 3], get_center_and_size(box)
        column, row = int(x // stride) + index // 3, int(y // stride)
        cell = maps[index % 3][0, row, column]
        cell[:2] = x / stride - column, y / stride - row
        cell[2:5] = math.log(width / stride), math.log(height / stride), score / 0.95
        cell[5 + class_id] = 0.95
    return maps


def make_color_model(head, size=(64, 64), **keywords):
    """Build a model that scores each of COLORS at each pixel, so that it finds drawn shapes."""
    b = wb.Builder(head)
    x = b.input((1, *size[::-1], 3))
    if head == "fomo":
        x = b.average_pool_2d(x, filter=8, stride=8)
    weights = 12 * np.vstack([np.zeros(3), 2 * np.eye(3) - 1]).astype(np.float32)
    x = b.conv_2d(x, weights[:, None, None], np.float32([0, -4, -4, -4]))
    if head == "heatmap":
        x = b.logistic(
            b.average_pool_2d(b.slice(x, [0, 0, 0, 1], [-1, -1, -1, 3]), filter=3, stride=1)
        )
    else:
        x = b.softmax(x) if head == "fomo" else b.arg_max(x, 3)
    labels = list(COLORS)[head == "heatmap" :]
    return b.build(x, mean=0, std=255).reconfigure(labels=labels, **keywords)


def draw_boxes(size, **boxes):
    """Draw a filled (left, top, right, bottom), in fractions, for each name in COLORS."""
    image = Image.new("RGB", size)
    for name, box in boxes.items():
        left, top, right, bottom = np.rint(np.multiply(box, size * 2))
        ImageDraw.Draw(image).rectangle((left, top, right - 1, bottom - 1), COLORS[name])
    return image
