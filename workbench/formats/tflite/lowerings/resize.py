"""Nearest-neighbor and bilinear resize ops."""

from fractions import Fraction

import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import FLOAT32, FLOATS, INT32, UINT8
from workbench.core.graph import Operand
from workbench.core.op_definition import check_size, require
from workbench.core.resize import compute_resize_samples
from workbench.core.shape_checks import check_at_least, check_rank
from workbench.formats.tflite.lowerings import gemmlowp
from workbench.formats.tflite.lowerings.operands import (
    get_int_list,
    get_nhwc_input,
    quantize_output,
    round_as_float32,
)
from workbench.formats.tflite.lowerings.registry import lowers
from workbench.lowering.context import LoweringContext

# (denominator, step, offset): output index i samples input (i × step + offset) / denominator.
AxisSampling = tuple[int, int, int]


class _ResizeGeometry:
    def __init__(self, ctx: LoweringContext, x: Operand) -> None:
        self.x, self.sizes = x, get_int_list(ctx, 1)
        self.align_corners = ctx.get_attribute("align_corners", False)
        self.half_pixel_centers = ctx.get_attribute("half_pixel_centers", False)
        require(
            len(self.sizes) == 2,
            f"size must be a height and a width, got {len(self.sizes)} values.",
        )
        check_at_least(1, size=tuple(self.sizes), input=x.shape[1:3])
        check_size((max(x.shape[0], 1), *self.sizes, max(x.shape[3], 1)), x.dtype, "the result")
        self.ratios = [
            Fraction(input_size - 1, output_size - 1)
            if self.align_corners and output_size > 1
            else Fraction(input_size, output_size)
            for input_size, output_size in zip(x.shape[1:3], self.sizes, strict=True)
        ]

    def compute_sampling(self, ratio: Fraction, shift_back: bool) -> AxisSampling:
        """Return one axis's sampling. `shift_back` subtracts half a pixel from each position."""
        step, denominator = ratio.as_integer_ratio()
        return 2 * denominator, 2 * step, step * self.half_pixel_centers - denominator * shift_back

    def compute_float32_positions(self, axis: int) -> np.ndarray:
        indices = np.arange(self.sizes[axis], dtype=FLOAT32) + np.float32(
            0.5 * self.half_pixel_centers
        )
        return indices * np.float32(self.ratios[axis])

    def make_attributes(self, samplings: list[AxisSampling]) -> dict[str, list[int]]:
        attributes: dict[str, list[int]] = {"scale": [], "offset": [], "border": []}
        for input_size, output_size, (denominator, step, offset) in zip(
            self.x.shape[1:3], self.sizes, samplings, strict=True
        ):
            step = max(step, 1)  # zero only for an input of one pixel, where any step is equivalent
            attributes["scale"] += [denominator, step]
            attributes["offset"].append(offset)
            attributes["border"].append(
                (output_size - 1) * step + offset - (input_size - 1) * denominator
            )
        return attributes


@lowers("RESIZE_NEAREST_NEIGHBOR")
def lower_resize_nearest_neighbor(ctx: LoweringContext) -> Operand:
    x = ctx.input(0)
    check_rank(x, 4)
    geometry = _ResizeGeometry(ctx, x)
    attributes = geometry.make_attributes(
        [geometry.compute_sampling(r, not geometry.align_corners) for r in geometry.ratios]
    )
    source_indices, matches_core_op = [], True
    for axis, size in enumerate(x.shape[1:3]):
        positions = geometry.compute_float32_positions(axis)
        rounded = round_as_float32(positions) if geometry.align_corners else positions
        source_indices.append(np.minimum(rounded, size - 1).astype(INT32))
        denominator, step = attributes["scale"][2 * axis : 2 * axis + 2]
        lower, upper, fraction = compute_resize_samples(
            size, denominator, step, attributes["offset"][axis], attributes["border"][axis]
        )
        matches_core_op &= np.array_equal(
            source_indices[axis], np.where(2 * fraction >= denominator, upper, lower)
        )
    if matches_core_op:
        return ops.resize(x, mode="nearest", **attributes)
    # The kernels compute positions in float32, whose rounding sometimes selects the other pixel.
    return compose.take(compose.take(x, source_indices[0], 1), source_indices[1], 2)


@lowers("RESIZE_BILINEAR")
def lower_resize_bilinear(ctx: LoweringContext) -> Operand:
    x = get_nhwc_input(ctx)
    geometry = _ResizeGeometry(ctx, x)
    require(
        not (geometry.align_corners and geometry.half_pixel_centers),
        "align_corners and half_pixel_centers cannot both be true.",
    )
    samplings = [
        geometry.compute_sampling(ratio, geometry.half_pixel_centers) for ratio in geometry.ratios
    ]
    if x.dtype in FLOATS:
        return quantize_output(
            ctx, ops.resize(x, mode="bilinear", **geometry.make_attributes(samplings))
        )
    if x.dtype != UINT8:  # positions have 10 fraction bits
        steps = [
            (1024 * ratio.numerator + ratio.denominator // 2) // ratio.denominator
            for ratio in geometry.ratios
        ]
        samplings = [
            (1024, step, (step // 2 - 512) * geometry.half_pixel_centers) for step in steps
        ]
    weight_sum = samplings[0][0] * samplings[1][0]
    if x.dtype == UINT8 and (weight_sum.bit_count() > 1 or weight_sum > 1 << 16):
        return _resize_bilinear_in_float32(geometry)
    sums = ops.resize(x, mode="bilinear", **geometry.make_attributes(samplings))
    shift = weight_sum.bit_length() - 1
    if ctx.rounding == "single":  # ties round upward, not away from zero
        return ops.cast(ops.arithmetic_right_shift(sums, shift, round=True), dtype=x.dtype)
    return ops.cast(gemmlowp.shift_right_rounding(sums, shift), dtype=x.dtype)


def _resize_bilinear_in_float32(geometry: _ResizeGeometry) -> Operand:
    """Reproduce LiteRT's uint8 kernel where its weights are not exact in float32."""
    neighbors = []
    for axis, size in enumerate(geometry.x.shape[1:3]):
        positions = geometry.compute_float32_positions(axis) - np.float32(
            0.5 * geometry.half_pixel_centers
        )
        lower, upper = (
            np.clip(np.floor(positions), 0, size - 1),
            np.clip(np.ceil(positions), 0, size - 1),
        )
        fraction = (positions - lower).reshape(1, -1, 1, 1).swapaxes(1, axis + 1)
        neighbors.append([(lower.astype(INT32), 1 - fraction), (upper.astype(INT32), fraction)])
    total: Operand = np.zeros((), FLOAT32)
    for columns, column_weight in neighbors[1]:
        for rows, row_weight in neighbors[0]:
            corner = compose.take(compose.take(geometry.x, rows, 1), columns, 2)
            total = ops.add(
                total, ops.mul(ops.mul(ops.cast(corner, dtype=FLOAT32), row_weight), column_weight)
            )
    return ops.cast(ops.floor(ops.add(total, 0.5)), dtype=UINT8)
