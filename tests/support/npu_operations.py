"""Hardware operations for the tests of the encoder and the cycle model, and streams from Vela."""

from functools import cache

import numpy as np
import pytest

import workbench as wb
from workbench.backends.npu.hardware import ACCELERATORS, MEMORY_MODES
from workbench.backends.npu.stream.cost import Machine
from workbench.backends.npu.stream.operation import (
    Activation,
    AddressRange,
    DmaTransfer,
    FeatureMap,
    Kernel,
    KernelOperation,
    Layout,
    Operator,
    Padding,
    Region,
    Scale,
    Shape,
    Strides,
    Tiles,
    Upscale,
    compute_ifm_shape,
)
from workbench.backends.npu.vela import compile_with_vela, get_vela_version
from workbench.formats.tflite.ethos_u import list_ethos_u_ops
from workbench.formats.tflite.reader import read_network

requires_vela = pytest.mark.skipif(get_vela_version() is None, reason="Vela is not installed")


def make_machine(accelerator="ethos-u55-256", memory_mode="shared-sram"):
    accelerator = ACCELERATORS[accelerator]
    return Machine(accelerator, MEMORY_MODES[memory_mode], accelerator.default_system)


def make_feature_map(address, shape, dtype=np.int8, layout=Layout.NHCWB16):
    shape, dtype = Shape(*shape), np.dtype(dtype)
    strides = Strides.compute_dense(shape, dtype.itemsize, layout)
    return FeatureMap(
        Region.SCRATCH, shape, dtype, Tiles.create_single(address, shape), strides, layout
    )


def make_operation(
    operator=Operator.CONVOLUTION,
    shape=(16, 16, 16),
    *,
    source=0,
    destination=0x100000,
    block=(4, 4, 16),
    kernel=None,
    input_depth=None,
    weight_range=(Region.CONSTANTS, 1024, 1024),
    **fields,
):
    """Return an operation on int8 bricks, from the address `source` to `destination`."""
    shape, kernel = Shape(*shape), kernel or Kernel()
    ifm_shape = compute_ifm_shape(
        shape, input_depth or shape.depth, kernel, Padding(), Upscale.NONE
    )
    if operator.has_weights:
        scales = AddressRange(weight_range[0], 0x200000, 10 * shape.depth)
        fields = {"weights": (AddressRange(*weight_range),), "scales": (scales,)} | fields
    elif operator is not Operator.MAX_POOL:
        fields = {"output_scale": Scale()} | fields
    defaults = {
        "ifm": make_feature_map(source, ifm_shape),
        "ofm": make_feature_map(destination, shape),
        "activation": Activation(-128, 127),
    }
    return KernelOperation(
        operator=operator, block=Shape(*block), kernel=kernel, **defaults | fields
    )


def make_transfer(destination, length=1024, region=Region.SCRATCH):
    return DmaTransfer(
        AddressRange(Region.CONSTANTS, 0, length), AddressRange(region, destination, length)
    )


@cache
def make_convolutional_model(activations="int8"):
    """Return a quantized model with convolutions, pools, a residual sum and a softmax."""
    rng = np.random.default_rng(0)

    def make_parameters(*shape, channel_count=32):
        return rng.normal(0, 0.1, shape).astype(np.float32), np.zeros(channel_count, np.float32)

    b = wb.Builder()
    x = b.conv_2d(b.input((1, 48, 48, 3)), *make_parameters(32, 3, 3, 3), padding="SAME")
    y = b.depthwise_conv_2d(x, *make_parameters(1, 3, 3, 32), padding="SAME")
    x = b.add(x, b.conv_2d(y, *make_parameters(32, 1, 1, 32), padding="SAME"))
    x = b.max_pool_2d(x, filter_height=3, filter_width=3, stride_h=3, stride_w=3, padding="VALID")
    x = b.conv_2d(x, *make_parameters(96, 3, 3, 32, channel_count=96), padding="VALID")
    x = b.mean(x, np.int32([1, 2]))
    model = b.build(b.softmax(b.fully_connected(x, *make_parameters(32, 96))))
    samples = rng.normal(size=(2, 48, 48, 3)).astype(np.float32)
    return model.quantize(samples, activations=activations)


def get_vela_op(machine, sram=None, activations="int8"):
    """Return the `ethos-u` op that Vela makes of `make_convolutional_model`."""
    data, _ = compile_with_vela(make_convolutional_model(activations).network, machine, sram)
    [op] = list_ethos_u_ops(read_network(data))
    return op
