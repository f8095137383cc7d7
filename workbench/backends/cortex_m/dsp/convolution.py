"""Convolutions and fully connected layers: gather a few patches, widen them, and run a tile."""

import math
from functools import cached_property

import numpy as np

from workbench.backends.cortex_m.assembler.thumb import Label
from workbench.backends.cortex_m.assembler.thumb_operands import R0, R1, R2, R3, R4, Condition
from workbench.backends.cortex_m.dsp.macros import (
    CALL_INSTRUCTIONS,
    MAX_OFFSET,
    REGISTERS,
    Cursor,
    MacroAssembler,
    pack_header,
)
from workbench.backends.cortex_m.dsp.patches import PIXEL_COUNT, PatchGatherer
from workbench.backends.cortex_m.dsp.requantization import (
    Requantizer,
    ScaledSumRequantizer,
    create_requantizer,
)
from workbench.backends.cortex_m.dsp.tile import (
    OUTPUT,
    WEIGHTS,
    Tile,
    WeightFormat,
    count_steps,
    pack_blocks,
)
from workbench.backends.cortex_m.kernel import Call, Constant, Kernel, MachineFunction, Pointer
from workbench.backends.cortex_m.layers import Stripe, WeightedLayer
from workbench.backends.cortex_m.weights import fold_zero_point

_HEADER_BYTES = 16
_ARGUMENTS = ("input", "first_output", "constants", "pixel_count", "scratch")
_PADDING_ARGUMENTS = ("first_row", "input_bytes")


def _choose_weight_format(layer: WeightedLayer, sum_bounds: np.ndarray) -> WeightFormat:
    """Return the fastest format that is exact, and whose size the layer's work justifies."""
    tap_count = layer.weights[0].size
    pixel_count = layer.output_shape.height * layer.output_shape.width
    # From about 40 taps on, loading twice the words takes more cycles than unpacking them.
    if tap_count <= 16 or (tap_count <= 40 and layer.weights.size <= min(4 * pixel_count, 4096)):
        return WeightFormat.HALFWORDS
    weights = layer.weights.reshape(layer.group_count, -1, layer.weights[0].size)
    low, high = weights[:, :-1:2], weights[:, 1::2]
    high_bounds = sum_bounds.reshape(2, layer.group_count, -1)[..., 1::2]
    overflows = ((high == -128) & (low < 0)).any() or (np.abs(high_bounds) >= 1 << 23).any()
    return WeightFormat.BYTES if overflows else WeightFormat.FUSED


class ConvolutionKernel(Kernel[WeightedLayer]):
    """Computes all stripes of a layer with one function.

    Args:
        layer: Any convolution.
        weight_format: One that is exact for `layer`.
        requantizer: One that is exact for `layer`.
        pixel_count: The pixels of a tile, from 1 to 3. The rest of a stripe runs one at a time.
        widens: Whether patches are widened once into scratch memory, rather than at each use.
    """

    def __init__(
        self,
        layer: WeightedLayer,
        weight_format: WeightFormat,
        requantizer: Requantizer,
        pixel_count: int,
        widens: bool,
    ) -> None:
        super().__init__(layer)
        self._widens = widens
        self._gatherer = PatchGatherer(layer)
        self._gathers = self._gatherer.is_needed
        _, width, channel_count = layer.output_shape
        has_remainder = pixel_count > 1 and width % pixel_count > 0
        self._tiles = [
            Tile(
                pixel_count=count,
                block_size=2 if pixel_count > 1 or channel_count // layer.group_count < 3 else 4,
                is_widened=widens,
                step_count=count_steps(layer.weights[0].size),
                max_unrolled_steps=self._get_max_unrolled_steps(count == pixel_count),
                channel_count=channel_count // layer.group_count,
                pixel_bytes=channel_count,
                weight_format=weight_format,
                requantizer=requantizer,
                shares_constants=bool((requantizer.constants == requantizer.constants[0]).all()),
            )
            for count in [pixel_count, 1][: 1 + has_remainder]
        ]

    def _get_max_unrolled_steps(self, is_main_tile: bool) -> int:
        """A step takes 34 bytes of code, so only a layer with many products gets 32 of them."""
        product_count = self.layer.output_shape.size * self.layer.weights[0].size
        return 32 if is_main_tile and product_count >= 250_000 else 16

    @property
    def _gathered_bytes(self) -> int:
        return self._gathers * self._gatherer.get_scratch_bytes(self._tiles[0].pixel_count)

    def get_scratch_bytes(self, row_count: int) -> int:
        widened_bytes = 2 * self._tiles[0].pixel_count * self._gatherer.patch_bytes
        return self._gathered_bytes + self._widens * widened_bytes

    @cached_property
    def _tile_instructions(self) -> list[float]:
        gather = self._gathers * self._gatherer.estimate_instructions()
        word_count = self._widens * self._gatherer.patch_bytes // 4
        return [
            tile.estimate_instructions()
            + tile.pixel_count * gather
            + word_count * (3 * tile.pixel_count + 1.5)
            + (24 if self._gathers else 16)
            for tile in self._tiles
        ]

    def estimate_instructions(self, row_count: int) -> float:
        tile_counts = divmod(row_count * self.layer.output_shape.width, self._tiles[0].pixel_count)
        tiles = math.sumprod(self._tile_instructions, tile_counts[: len(self._tiles)])
        return CALL_INSTRUCTIONS + self.layer.group_count * (tiles + 10)

    def create_calls(self, stripe: Stripe) -> list[Call]:
        source = self.layer.inputs[0]
        pixel_count = stripe.row_count * self.layer.output_shape.width
        arguments: list[Pointer | int] = [Pointer(0), Pointer("output"), Pointer(self._constants)]
        arguments.append(pixel_count)
        if self._gathers or self._widens:
            arguments.append(Pointer("scratch"))
        if self._gathers:
            rows = source.compute_rows(stripe)
            first_row, input_rows = -rows.before, rows.stop - rows.start
            arguments += [first_row * source.row_bytes, input_rows * source.row_bytes]
        return [Call(self._function, tuple(arguments))]

    @cached_property
    def _constants(self) -> Constant:
        """A header, and all blocks."""
        layer, tile = self.layer, self._tiles[0]
        requantizer = tile.requantizer
        arrays = (
            self._gatherer.order_weights().astype(np.int16) << requantizer.weight_shift[:, None],
            fold_zero_point(layer) << requantizer.weight_shift,
            requantizer.constants[:, : 0 if tile.shares_constants else 2],
        )
        groups = zip(*(np.split(array, layer.group_count) for array in arrays), strict=True)
        header = pack_header(
            layer.input_zero_point, [requantizer.clamp.offset, *requantizer.constants[0]]
        )
        blocks = [
            pack_blocks(weights, bias, constants, tile.block_size, tile.weight_format)
            for weights, bias, constants in groups
        ]
        return Constant(b"".join([header, *blocks]))

    @cached_property
    def _function(self) -> MachineFunction:
        layer, group_count = self.layer, self.layer.group_count
        variables = [*Tile.VARIABLES, "pixels_left", "groups_left", "padding"]
        variables += PatchGatherer.VARIABLES if self._gathers else ["next_pixel"]
        a = MacroAssembler(variables, _ARGUMENTS + _PADDING_ARGUMENTS)
        a.ldm(R2, [R0, R1, R3, R4], True)
        if self._gathers:
            a.store(R0, "padding")
        a.store(R1, "output_offset")
        a.strd(R3, R4, *a.get_slot("first"))
        a.store(R2, "constants")
        if self._gathers or self._widens:
            a.assign("patch", "scratch", self._widens * self._gathered_bytes)
        if group_count > 1:
            a.mov(R0, group_count)
            a.store(R0, "groups_left")
        next_group = a.bind()
        self._emit_group(a)
        if group_count > 1:
            a.assign("input", "input", layer.weights.shape[3])
            a.assign("first_output", "first_output", self._tiles[0].channel_count)
            group_bytes = (len(self._constants.data) - _HEADER_BYTES) // group_count
            a.assign("constants", "constants", group_bytes)
            a.count_down("groups_left", 1, next_group)
        a.emit_return()
        return a.finish("convolution")

    def _emit_group(self, a: MacroAssembler) -> None:
        main, *remainder = self._tiles
        a.assign("pixels_left", "pixel_count")
        if self._gathers:
            self._gatherer.emit_start(a)
        else:
            a.assign("next_pixel", "input")
        a.load(OUTPUT, "first_output")
        next_tile, is_remainder, is_done = a.bind(), Label(), Label()
        a.add(R3, OUTPUT, main.channel_count)
        a.strd(OUTPUT, R3, *a.get_slot("output"))
        if self._gathers:
            a.mov(PIXEL_COUNT, main.pixel_count)
            if remainder:
                a.load(R0, "pixels_left")
                a.cmp(R0, main.pixel_count)
                a.it(Condition.LT)
                a.mov(PIXEL_COUNT, 1)
            self._gatherer.emit(a)
        if remainder:
            a.load(R0, "pixels_left")
            a.cmp(R0, main.pixel_count)
            a.b(is_remainder, Condition.LT)
        self._emit_tile(a, main, next_tile)
        for tile in remainder:
            a.b(is_done)
            a.bind(is_remainder)
            self._emit_tile(a, tile, next_tile)
        a.bind(is_done)

    def _emit_tile(self, a: MacroAssembler, tile: Tile, next_tile: Label) -> None:
        pixel_bytes = self._gatherer.patch_bytes
        if not self._gathers:
            pixel_bytes = self.layer.input_shape.channels
            a.load(R0, "next_pixel")
            a.add(R1, R0, tile.pixel_count * pixel_bytes)
            a.store(R1, "next_pixel")
            if not self._widens:
                a.store(R0, "patch")
        elif self._widens:
            a.load(R0, "scratch")
        if self._widens:
            self._emit_widening(a, tile.pixel_count, pixel_bytes)
        a.load(WEIGHTS, "constants")
        tile.emit(a)
        a.add(OUTPUT, OUTPUT, tile.pixel_count * tile.pixel_bytes - tile.channel_count)
        a.count_down("pixels_left", tile.pixel_count, next_tile)

    def _emit_widening(self, a: MacroAssembler, pixel_count: int, pixel_bytes: int) -> None:
        """Sign-extend the patches at `R0`, `pixel_bytes` apart, and interleave them by step."""
        source, (target, counter, *data) = Cursor(a, R0), REGISTERS[1:]
        words_per_store = 3 // pixel_count
        a.load(target, "patch")
        for word_count in a.repeat(self._gatherer.patch_bytes // 4, 3, counter, [source]):
            for start in range(0, word_count, words_per_store):
                count = min(words_per_store, word_count - start)
                pairs = [
                    (
                        data[2 * word * pixel_count + pixel],
                        data[(2 * word + 1) * pixel_count + pixel],
                    )
                    for word in range(count)
                    for pixel in range(pixel_count)
                ]
                for index, (_, odd) in enumerate(pairs):
                    word, pixel = divmod(index, pixel_count)
                    a.ldr(odd, *source.resolve(4 * word + pixel * pixel_bytes))
                for even, odd in pairs:
                    a.sxtb16(even, odd)
                    a.sxtb16(odd, odd, 8)
                a.stm(target, data[: 2 * len(pairs)], True)
                source.offset += 4 * count


def list_convolution_kernels(layer: WeightedLayer, sum_bounds: np.ndarray) -> list[Kernel]:
    """Return the fastest kernel, and then those that need less scratch memory."""
    height, width, channel_count = layer.output_shape
    weight_format = _choose_weight_format(layer, sum_bounds)
    requantizer = create_requantizer(layer.requantization, sum_bounds)
    if weight_format is WeightFormat.HALFWORDS:
        scaled = ScaledSumRequantizer.create(layer.requantization, sum_bounds)
        if scaled and scaled.has_common_shift and not scaled.corrects_ties:
            requantizer = scaled
    return [
        ConvolutionKernel(layer, weight_format, requantizer, pixel_count, widens)
        for pixel_count, widens in ((3, True), (2, True), (1, True), (1, False))
        if pixel_count <= height * width and (pixel_count - 1) * channel_count <= MAX_OFFSET
    ]
