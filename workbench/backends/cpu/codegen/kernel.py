"""A kernel: a loop nest and its fused elementwise expression, which alone determine its code."""

from typing import NamedTuple, Protocol, runtime_checkable

from workbench.backends.cpu.codegen.expression import ElementwiseExpr, ExprEmitter
from workbench.backends.cpu.codegen.kernel_builder import KernelBuilder
from workbench.backends.cpu.codegen.targets import CodegenTarget
from workbench.backends.llvm.builder import INDEX, POINTER, FunctionBuilder, LLVMType
from workbench.graph import Shape

# The operand pointer table, the first and the end work item, and this thread's scratch memory.
PARAMETERS = (POINTER, INDEX, INDEX, POINTER)
STATUS = LLVMType("i32")  # 0, or 1 + the index of an expression node whose result was undefined


class LoopNest(Protocol):
    """A loop nest with constant bounds, divided into work items that may run in any order."""

    @property
    def width(self) -> int:
        """The row length, in elements, over which the fused expression is evaluated."""

    @property
    def work_item_count(self) -> int: ...

    @property
    def scratch_bytes(self) -> int: ...

    @property
    def cycles(self) -> float:
        """An estimate, without the expression. It decides how work is split and parallelized."""

    def emit(self, emitter: ExprEmitter) -> None: ...


class Footprint(NamedTuple):
    """The elements that a work item may read from the first operand, and write to the result."""

    source: range | None  # None for any
    result: range
    reduced: range | None = None  # the elements of the expression, if they are not the result's


@runtime_checkable
class StreamingLoopNest(Protocol):
    """A loop nest that can run in bands: no bound of a footprint decreases from item to item."""

    def get_footprint(self, item: int) -> Footprint: ...


def compute_row_footprint(
    input_shape: Shape,
    output_shape: Shape,
    image: int,
    rows: range,
    stride: int,
    extent: int,
    padding: int,
) -> Footprint:
    """Return the footprint of the output `rows` of an NHWC image, for windows of `extent` rows."""

    def to_elements(shape: Shape, *bounds: int) -> range:
        clipped = (image * shape[1] + min(max(row, 0), shape[1]) for row in bounds)
        return range(*(row * shape[2] * shape[3] for row in clipped))

    top, bottom = rows.start * stride - padding, (rows.stop - 1) * stride - padding + extent
    return Footprint(
        to_elements(input_shape, top, bottom), to_elements(output_shape, rows.start, rows.stop)
    )


class FusedKernel(NamedTuple):
    loop_nest: LoopNest
    expression: ElementwiseExpr

    def build_function(self, name: str, target: CodegenTarget) -> FunctionBuilder:
        code = KernelBuilder(name, STATUS, PARAMETERS)
        emitter = ExprEmitter(code, target, self.expression, self.loop_nest.width)
        self.loop_nest.emit(emitter)
        code.write(f"ret {code.load(STATUS, emitter.status_address)}")
        return code


def fit_lanes(lanes: int, count: int) -> int:
    """Return `lanes`, or the largest power of two not above `count` if that is smaller."""
    return min(lanes, 1 << (count.bit_length() - 1))
