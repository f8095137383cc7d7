"""The model whose firmware printed the logs in tests/analysis/device_logs/data.

Each is the output of `export_c(target=..., trace=True)` linked with tflite-micro 0afb6241d and
CMSIS-NN 773c0ca, under QEMU's Cortex-M4 or Cortex-M55. "single" was built with single rounding. In
"fault", the model's array was replaced by that of `plant_fault(model, FAULTY_OP)`.
"""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

import workbench as wb
from tests.support.random_graphs import RandomGraphBuilder

LOG_DIRECTORY = Path(__file__).parents[1] / "analysis" / "device_logs" / "data"
FAULTY_OP = 2


@cache
def make_traced_model():
    """CONV_2D, DEPTHWISE_CONV_2D, CONV_2D, ADD, MAX_POOL_2D, FULLY_CONNECTED and SOFTMAX."""
    g = RandomGraphBuilder(16)
    g.b = wb.Builder("net")

    def add_layer(add_op, x, shape, axis, channels):
        weights = g.add_weights(shape, axis, per_channel=len(shape) == 4)
        return add_op(x, weights, g.add_bias(x, weights, channels), **g.sample_qparams(4))

    stem = add_layer(g.b.conv_2d, g.input(1, 8, 8, 1), (6, 3, 3, 1), 0, 6)
    x = add_layer(g.b.depthwise_conv_2d, stem, (1, 3, 3, 6), 3, 6)
    x = g.b.add(stem, add_layer(g.b.conv_2d, x, (6, 1, 1, 6), 0, 6), **g.sample_qparams(6))
    x = g.b.max_pool_2d(x, filter=4, stride=4)
    return g.b.build(g.b.softmax(add_layer(g.b.fully_connected, x, (5, 24), 0, 5)))


def make_traced_input(run_index=0):
    """The firmware fills its input with the same formula."""
    positions = np.arange(64) + 64 * run_index
    return ((positions * positions * 7 + positions * 13) % 251).astype(np.int8).reshape(1, 8, 8, 1)


def plant_fault(model, op_index, operand_index=1):
    """Return a copy of `model` in which a constant operand of one op is rolled by one element."""
    graph = model.network.main.copy()
    tensor = graph.ops[op_index].inputs[operand_index]
    tensor.data = np.roll(tensor.data, 1)
    return wb.Model(replace(model.network, graphs=[graph, *model.network.graphs[1:]]))


@cache
def capture_tensors(run_index=0, is_faulty=False, rounding="double"):
    """Return the input and each op's output, by the keys `input_0` and `op_N`."""
    model = plant_fault(make_traced_model(), FAULTY_OP) if is_faulty else make_traced_model()
    x = make_traced_input(run_index)
    tensors = model.run(x, "reference", capture=True, rounding=rounding).tensors
    ops = model.network.main.ops
    return {"input_0": x} | {f"op_{op.index}": tensors[op.outputs[0].name] for op in ops}


def print_rows(arrays, format_value=str, row_length=16, separator=" "):
    lines = []
    for key, array in arrays.items():
        texts = [format_value(value) for value in array.ravel().tolist()]
        rows = [separator.join(texts[i : i + row_length]) for i in range(0, len(texts), row_length)]
        lines += [f"{key}: {rows[0]}", *rows[1:]]
    return lines


def diff_with_device(against, inputs=None, model=None, **keywords):
    return (model or make_traced_model()).diff(inputs, "reference", against, **keywords)


def read_log_lines(name):
    return (LOG_DIRECTORY / name).read_text().splitlines()


def write_log(directory, lines, line_ending="\n", name="uart.log", encoding="utf-8"):
    path = directory / name
    path.write_bytes("".join(line + line_ending for line in lines).encode(encoding))
    return path


def _add_noise(lines):
    return [text for line in lines for text in (line, "battery: 3712 mV", "")]


# The ways in which terminals and loggers save the same lines: keywords of `write_log`.
SAVED_FORMS = {
    "crlf": lambda lines: {"lines": lines, "line_ending": "\r\n"},
    "cr_cr_lf": lambda lines: {"lines": lines, "line_ending": "\r\r\n"},
    "cr": lambda lines: {"lines": lines, "line_ending": "\r"},
    "bom": lambda lines: {"lines": lines, "encoding": "utf-8-sig"},
    "powershell": lambda lines: {"lines": lines, "line_ending": "\r\n", "encoding": "utf-16"},
    "no_extension": lambda lines: {"lines": lines, "name": "ttyACM0"},
    "boot_noise": lambda lines: {
        "lines": ["\xff\x00\xfe rst:0x1", "Arena used: 2720", "\xf8\x80" + lines[0], *lines[1:]],
        "encoding": "latin-1",
    },
    "arduino": lambda lines: {
        "lines": [f"12:10:{i % 60:02}.{i % 1000:03} -> {line}" for i, line in enumerate(lines)]
    },
    "kernel_time": lambda lines: {"lines": [f"[{i * 0.7:9.3f}] {s}" for i, s in enumerate(lines)]},
    "esp_colours": lambda lines: {
        "lines": [f"\x1b[0;32mI ({9 * i}) main: {line}\x1b[0m" for i, line in enumerate(lines)]
    },
    "other_output": lambda lines: {"lines": _add_noise(lines)},
    "repeated": lambda lines: {"lines": lines * 3},
}
