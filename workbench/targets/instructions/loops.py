"""Trip counts of loop nests. A kernel's instruction count is linear in them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from workbench.graph import Op, Tensor

type TripCounts = dict[str, int]  # by the name of the loop body


class KernelCall(NamedTuple):
    """The code path that an op takes, and how often each of its loop bodies runs."""

    kernel: str
    trip_counts: TripCounts


# The second argument is `Cpu.kernels`: "scalar", "dsp" or "mve".
type KernelModel = Callable[[Op, str], KernelCall]

ONCE: TripCounts = {"": 1}  # a factor of `nest` for the code around a loop
_MAX_LOOP_DEPTH = 5
_WORD_BYTES = 4


def nest(*factors: TripCounts) -> TripCounts:
    """Return the trip counts of nested loops, given the bodies of each, outermost first."""
    product = ONCE
    for factor in factors:
        product = {
            f"{outer} {inner}".strip(): outer_count * inner_count
            for outer, outer_count in product.items()
            for inner, inner_count in factor.items()
            if inner_count
        }
    return product


def add_counts(*terms: TripCounts) -> TripCounts:
    total: TripCounts = {}
    for term in terms:
        for name, count in term.items():
            total[name] = total.get(name, 0) + count
    return total


def unroll(name: str, count: int, widths: Sequence[int]) -> TripCounts:
    """Split `count` iterations among bodies that each handle one of `widths`, widest first.

    Any remainder takes one iteration of a tail, as in a predicated vector loop.
    """
    trip_counts = {}
    for width in widths:
        trip_counts[f"{name}/{width}"], count = divmod(count, width)
    return trip_counts | {f"{name}-tail": 1} if count else trip_counts


def count_levels(shape: Sequence[int]) -> TripCounts:
    """Return the trip counts of one loop per axis. Level 0 is the innermost."""
    padded = (1,) * _MAX_LOOP_DEPTH + tuple(shape)
    return {
        f"level{level}": math.prod(padded[: len(padded) - level])
        for level in range(_MAX_LOOP_DEPTH)
    }


def count_copies(
    name: str, call_count: int, byte_count: int, alignment: int, is_vector: bool = False
) -> TripCounts:
    """Return the trip counts of calls to `memcpy` or `memset`, or to their Helium versions.

    Args:
        alignment: A common divisor of the calls' byte offsets in their tensors, or 0.
    """
    if not byte_count:
        return {f"empty-{name}": call_count}
    if is_vector:
        return {name: call_count, f"{name} vectors": call_count * -(-byte_count // 16)}
    widths: tuple[int, ...] = (64, 16, 4, 1)
    if alignment % _WORD_BYTES:
        kind = "odd" if alignment % 2 else "even"
        name, widths = f"{kind}-{name}", (1,)
    if byte_count < 16:
        name = f"{'tiny' if byte_count < 8 else 'short'}-{name}"
    return nest({name: call_count}, ONCE | unroll("bytes", byte_count, widths))


def get_input(op: Op, index: int) -> Tensor:
    """Return a required input.

    Raises:
        IndexError: `op` has no such input.
    """
    if (tensor := op.inputs[index]) is None:
        raise IndexError(index)
    return tensor


def get_constant(op: Op, index: int) -> list[int]:
    """Return the values of an input, or an empty list if they are known only at run time."""
    data = get_input(op, index).data
    return [] if data is None else [int(value) for value in data.flat]
