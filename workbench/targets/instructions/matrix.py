"""Matrix products: CMSIS-NN's tilings, and the ops that consist of them."""

import math

from workbench.graph import Op
from workbench.targets.instructions.loops import (
    ONCE,
    KernelCall,
    KernelModel,
    TripCounts,
    add_counts,
    count_copies,
    get_input,
    nest,
    unroll,
)

type _Tiling = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]

_UNTILED: _Tiling = ((1,), (1,), (1,))
# The unrolled widths of the loops over rows (pixels), columns (output channels) and depth.
_TILINGS: dict[str, dict[str, _Tiling]] = {
    "matmul int8": {
        "scalar": ((2, 1), (2, 1), (1,)),
        "dsp": ((2, 1), (2, 1), (16, 4, 1)),
        "mve": ((4, 1), (4, 1), (16,)),
    },
    "matmul int4": {
        "scalar": ((2, 1), (4, 1), (2, 1)),
        "dsp": ((2, 1), (4, 1), (16, 4, 1)),
        "mve": ((4, 3, 2, 1), (1,), (16,)),
    },
    "im2col int8": {
        "scalar": ((2, 1), (2, 1), (1,)),
        "dsp": ((2, 1), (2, 1), (4, 1)),
        "mve": ((4, 1), (4, 1), (16,)),
    },
    "im2col int4": {
        "scalar": ((2, 1), (4, 1), (2, 1)),
        "dsp": ((2, 1), (4, 1), (4, 1)),
        "mve": ((4, 3, 2, 1), (1,), (32, 16)),
    },
    "im2col int16": {
        "scalar": ((2, 1), (2, 1), (1,)),
        "dsp": ((2, 1), (2, 1), (4, 1)),
        "mve": ((4, 1), (1,), (8,)),
    },
    "matvec int8": {
        "scalar": ((1,), (3, 1), (1,)),
        "dsp": ((1,), (2, 1), (16, 4, 1)),
        "mve": ((1,), (4, 1), (16,)),
    },
    "matvec int4": {
        "scalar": ((1,), (4, 1), (2, 1)),
        "dsp": ((1,), (4, 1), (4, 1)),
        "mve": ((1,), (4, 1), (32, 16)),
    },
    "matvec int16": {
        "scalar": _UNTILED,
        "dsp": ((1,), (2, 1), (4, 1)),
        "mve": ((1,), (4, 1), (8,)),
    },
    "scatter int8": {
        "scalar": ((4, 2, 1), (1,), (2, 1)),
        "dsp": ((4, 2, 1), (1,), (4, 1)),
        "mve": ((4, 2, 1), (1,), (16,)),
    },
}
# An int16 kernel accumulates this many products in 32 bits, and the rest one by one in 64 bits.
MAX_INT16_FAST_DEPTH = 512


def count_product(
    routine: str, isa: str, rows: int, columns: int, depth: int, max_fast_depth: float = math.inf
) -> TripCounts:
    """Return the trip counts of one call of `routine`. One that `_TILINGS` lacks is untiled."""
    row_widths, column_widths, depth_widths = _TILINGS.get(routine, {}).get(isa, _UNTILED)
    fast_depth = int(min(depth, max_fast_depth))
    depth_counts = ONCE | unroll("k", fast_depth, depth_widths) | {"slow-k": depth - fast_depth}
    row_counts = unroll("m", rows, row_widths)
    tiles = nest(ONCE | row_counts, unroll("n", columns, column_widths), depth_counts)
    return {"product": 1} | row_counts | tiles


def get_arithmetic(op: Op, source_index: int = 0) -> str:
    """Return the type that selects the kernel of an op whose input 1 holds its weights."""
    source, weights = get_input(op, source_index).type_name, get_input(op, 1).type_name
    if (source, weights) == ("int8", "int4"):
        return weights
    is_supported = weights == source or (source, weights) == ("int16", "int8")
    return source if is_supported else f"{source} with {weights}"


def _model_fully_connected(op: Op, isa: str) -> KernelCall:
    weights, output, arithmetic = get_input(op, 1), op.outputs[0], get_arithmetic(op)
    columns, depth = weights.shape
    rows = output.size // columns
    is_per_channel = bool(weights.quantization and weights.quantization.per_channel)
    if arithmetic == "int8" and len(output.shape) > 2 and depth % 4 == 0:
        setup = {"dense": 1, "multipliers": 0 if is_per_channel else columns}
        counts = count_product("matmul int8", isa, rows, columns, depth)
        return KernelCall("CONV_2D int8 1x1", counts | setup)
    max_fast_depth = MAX_INT16_FAST_DEPTH if arithmetic == "int16" else math.inf
    counts = count_product(f"matvec {arithmetic}", isa, 1, columns, depth, max_fast_depth)
    variant = " per-channel" * (is_per_channel and arithmetic in ("int8", "int16"))
    return KernelCall(f"{op.type} {arithmetic}{variant}", nest({"": rows}, counts))


def _model_batch_matmul(op: Op, isa: str) -> KernelCall:
    left, right, output = get_input(op, 0), get_input(op, 1), op.outputs[0]
    rows, columns = output.shape[-2:]
    is_left_transposed = bool(op.attributes.get("adj_x"))
    depth = left.shape[-2 if is_left_transposed else -1]
    batch_count = math.prod(output.shape[:-2])
    routine = f"matvec {left.type_name}"
    counts = nest({"": batch_count * rows}, count_product(routine, isa, 1, columns, depth))
    sums = nest({"sums": batch_count}, ONCE | {"n": columns}, ONCE | unroll("k", depth, (16, 1)))
    transposed = [left] * is_left_transposed
    if not (op.attributes.get("adj_y") or right.is_constant):  # a constant is transposed once
        transposed.append(right)
    copies = {
        "rank": len(output.shape),
        "transposes": len(transposed),
        "transposed-rows": sum(tensor.size // tensor.shape[-2] for tensor in transposed),
        "transposed-elements": sum(tensor.size for tensor in transposed),
    }
    return KernelCall(f"{op.type} {get_arithmetic(op)}", counts | sums | copies)


def _model_svdf(op: Op, isa: str) -> KernelCall:
    source, time_weights, state = get_input(op, 0), get_input(op, 2), get_input(op, 4)
    batch_size, depth = source.shape
    filter_count, memory_size = time_weights.shape
    counts = nest(
        {"": batch_size},
        count_product(f"matvec {get_arithmetic(op)}", isa, 1, filter_count, depth)
        | nest({"filters": filter_count}, ONCE | unroll("memory", memory_size, (8, 4, 2, 1))),
    )
    return KernelCall(
        f"{op.type} {get_arithmetic(op)} {time_weights.type_name}",
        counts | {"outputs": op.outputs[0].size} | count_copies("shift", 1, state.nbytes, 0),
    )


def _model_lstm(op: Op, isa: str) -> KernelCall:
    source, output = get_input(op, 0), op.outputs[0]
    unit_count, routine = output.shape[-1], f"matvec {get_arithmetic(op)}"
    step_count = output.size // unit_count
    batch_size = source.shape[1 if op.attributes.get("time_major") else 0]
    # CMSIS-NN starts from no hidden state, so its first step has no recurrent product.
    recurrent_count = step_count - batch_size * (source.dtype.kind == "i")
    counts = add_counts(
        nest({"": step_count}, count_product(routine, isa, 1, unit_count, source.shape[-1])),
        nest({"": recurrent_count}, count_product(routine, isa, 1, unit_count, unit_count)),
        {"steps": step_count, "outputs": output.size, "state": batch_size * unit_count},
        {"clipped": output.size * (op.attributes.get("cell_clip", 0) > 0)},
    )
    return KernelCall(f"{op.type} {get_arithmetic(op)}", counts)


MODELS: dict[str, KernelModel] = {
    "BATCH_MATMUL": _model_batch_matmul,
    "FULLY_CONNECTED": _model_fully_connected,
    "SVDF": _model_svdf,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _model_lstm,
}
