"""Writes small .tosa files, so that TOSA is tested without the public vectors."""

from typing import NamedTuple

import numpy as np

from workbench.formats.flatbuffer import encode
from workbench.formats.tosa import schema

TOSA_TYPE_NAMES = {
    "bool": "BOOL",
    "int8": "INT8",
    "int16": "INT16",
    "int32": "INT32",
    "int64": "INT48",
    "float16": "FP16",
    "bfloat16": "BF16",
    "float32": "FP32",
}


class TosaConstant(NamedTuple):
    """A constant operand. Other operands: a list is a constant shape, an array a graph input."""

    values: np.ndarray
    type: str | None = None


def make_scalar(value, dtype):
    return TosaConstant(np.array([value], dtype))


def pack_elements(values, type):
    values = np.ascontiguousarray(values).reshape(-1)
    if type == "INT4":
        nibbles = [int(v) & 15 for v in values] + [0]
        return np.array(
            [a | b << 4 for a, b in zip(nibbles[::2], nibbles[1::2], strict=False)], "u1"
        )
    if type == "INT48":
        return np.frombuffer(
            b"".join(int(v).to_bytes(6, "little", signed=True) for v in values), "u1"
        )
    return values.view(np.uint8)


class TosaBlockBuilder:
    """Builds one basic block. Methods take and return tensors by name."""

    def __init__(self, name="main"):
        lists = ("operators", "tensors", "shapes", "inputs", "outputs")
        self.record = {"name": name, **{key: [] for key in lists}}

    def add_tensor(self, type, shape, **fields):
        name = f"{self.record['name']}{len(self.record['tensors']) + len(self.record['shapes'])}"
        if type == "SHAPE":
            self.record["shapes"].append({"name": name, "rank": shape[0], **fields})
        else:
            code = schema.TYPES.index(type)
            self.record["tensors"].append({"name": name, "type": code, "shape": shape, **fields})
        return name

    def input(self, type, shape):
        self.record["inputs"].append(self.add_tensor(type, shape))
        return self.record["inputs"][-1]

    def add_variable(self, name, type, shape, initial=None):
        data = None if initial is None else pack_elements(initial, type)
        return self.add_tensor(type, shape, variable=True, variable_name=name, data=data)

    def add_operand(self, operand):
        if isinstance(operand, str):
            return operand
        if isinstance(operand, np.ndarray):
            return self.input(TOSA_TYPE_NAMES[operand.dtype.name], operand.shape)
        values, type = (np.array(operand, "i8"), "SHAPE") if isinstance(operand, list) else operand
        type = type or TOSA_TYPE_NAMES[values.dtype.name]
        name = self.add_tensor(type, values.shape, data=pack_elements(values, type))
        return self.op("CONST_SHAPE" if type == "SHAPE" else "CONST", [], name)

    def op(self, type, inputs, *outputs, **attributes):
        """Add an op. Each output is a tensor's name, or a type and a shape."""
        names = [self.add_operand(operand) for operand in inputs]
        results = [out if isinstance(out, str) else self.add_tensor(*out) for out in outputs]
        for key, value in attributes.items():
            if key in schema.ENUMERATIONS:
                attributes[key] = schema.ENUMERATIONS[key].index(value)
            elif key in ("min_val", "max_val"):
                attributes[key] = np.frombuffer(value.tobytes().ljust(8, b"\0"), np.uint8)
        code = schema.OPS.index(type)
        record = {"op": code, "attribute_type": code, "attribute": attributes}
        self.record["operators"].append({**record, "inputs": names, "outputs": results})
        return results[0] if len(results) == 1 else results

    def set_outputs(self, *outputs):
        self.record["outputs"] = list(outputs)
        return self


def make_tosa_file(*blocks, version=(1, 0, 0)):
    regions = [{"name": block.record["name"], "blocks": [block.record]} for block in blocks]
    numbers = dict(zip(("major", "minor", "patch"), version, strict=True))
    return encode(schema.GRAPH, {"version": numbers, "regions": regions}, schema.IDENTIFIER)


def make_single_op_file(type, operands, *outputs, **attributes):
    """Return a file with one op, and the arrays for its inputs."""
    block = TosaBlockBuilder()
    results = block.op(type, operands, *outputs, **attributes)
    block.set_outputs(*([results] if isinstance(results, str) else results))
    return make_tosa_file(block), [
        operand for operand in operands if isinstance(operand, np.ndarray)
    ]


def make_rescale_operands(multiplier, shift, source, result, input_zp=0, output_zp=0, scale32=True):
    """Return RESCALE's operands after the first."""
    multipliers = np.array(multiplier, "i4" if scale32 else "i2", ndmin=1)
    shifts = np.array(shift, "i1", ndmin=1)
    return [
        TosaConstant(multipliers),
        TosaConstant(shifts),
        make_scalar(input_zp, source),
        make_scalar(output_zp, result),
    ]


def make_conv_layer_file(batch=1):
    """Return a file with an int8 convolution, its RESCALE and CLAMP, a pool and a reshape."""
    rng, block = np.random.default_rng(0), TosaBlockBuilder()
    weight = TosaConstant(rng.integers(-127, 128, (4, 3, 3, 2), np.int8))
    operands = [
        weight,
        TosaConstant(np.arange(4, dtype="i4")),
        make_scalar(3, "i1"),
        make_scalar(0, "i1"),
    ]
    window = {"pad": [1] * 4, "stride": [1, 1], "dilation": [1, 1], "acc_type": "INT32"}
    shape = (batch, 6, 6, 4)
    x = block.input("INT8", (batch, 6, 6, 2))
    x = block.op("CONV2D", [x, *operands], ("INT32", shape), **window)
    scale = make_rescale_operands([1234567891] * 4, [39, 40, 39, 41], "i4", "i1", output_zp=-5)
    modes = {"scale32": True, "per_channel": True, "rounding_mode": "DOUBLE_ROUND"}
    x = block.op("RESCALE", [x, *scale], ("INT8", shape), **modes)
    x = block.op("CLAMP", [x], ("INT8", shape), min_val=np.int8(-5), max_val=np.int8(127))
    window = {"kernel": [3, 3], "stride": [3, 3], "pad": [0] * 4, "acc_type": "INT32"}
    zero_points = [make_scalar(-5, "i1"), make_scalar(-5, "i1")]
    x = block.op("AVG_POOL2D", [x, *zero_points], ("INT8", (batch, 2, 2, 4)), **window)
    return make_tosa_file(
        block.set_outputs(block.op("RESHAPE", [x, [batch, 16]], ("INT8", (batch, 16))))
    )


def make_running_total_file(initial=(3, 4)):
    """Return a file that adds its input to a variable, and outputs the old and new values."""
    block, spec = TosaBlockBuilder(), ("INT32", (2,))
    total = block.add_variable("total", *spec, initial and np.array(initial, "i4"))
    old = block.op("IDENTITY", [total], spec)
    block.op("IDENTITY", [block.op("ADD", [old, block.input(*spec)], spec)], total)
    return make_tosa_file(block.set_outputs(old, block.op("IDENTITY", [total], spec)))


def make_doubling_loop_file(body_type="FP32"):
    """Return a file that takes a count and a vector, and doubles the vector that many times."""
    main, cond, body = TosaBlockBuilder(), TosaBlockBuilder("test"), TosaBlockBuilder("body")
    specs = [("INT32", ()), ("FP32", (2,))]
    count, _ = (cond.input(*spec) for spec in specs)
    cond.set_outputs(cond.op("GREATER", [count, TosaConstant(np.array(0, "i4"))], ("BOOL", ())))
    count, x = body.input(*specs[0]), body.input(body_type, (2,))
    decremented = body.op("SUB", [count, TosaConstant(np.array(1, "i4"))], specs[0])
    body.set_outputs(decremented, body.op("ADD", [x, x], (body_type, (2,))))
    inputs = [main.input(*spec) for spec in specs]
    results = main.op("WHILE_LOOP", inputs, *specs, cond_graph="test", body_graph="body")
    return make_tosa_file(main.set_outputs(results[1]), cond, body)
