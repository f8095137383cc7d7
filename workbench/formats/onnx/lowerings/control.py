"""If, Loop and Scan: inlined where control flow is static, otherwise run by the vm executor."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench import limits
from workbench.core import compose
from workbench.core.graph import Operand, Value
from workbench.errors import InvalidModelError, UnsupportedError
from workbench.formats.onnx.format_data import get_op_data
from workbench.formats.onnx.lowerings.operands import get_operand, get_opset, get_scalar
from workbench.formats.onnx.lowerings.recurrent import select_index
from workbench.formats.onnx.lowerings.registry import lowers
from workbench.graph import Tensor
from workbench.lowering.context import DataDependentError, LoweringContext
from workbench.lowering.lowerer import LazyOperand


class _SubgraphCaller:
    """A callable subgraph. It takes operands if it is inlined, otherwise run-time values."""

    def __init__(self, ctx: LoweringContext, role: str, is_inline: bool) -> None:
        self.ctx, self.graph = ctx, ctx.get_subgraph(role)
        self._role, self._is_inline = role, is_inline
        count = len(ctx.op.inputs)
        self.explicit_input_count = count - get_op_data(ctx.op).capture_count
        self._captured = self.get_inputs(self.explicit_input_count, count)

    def get_inputs(self, start: int, stop: int) -> list[Operand]:
        read = get_operand if self._is_inline else type(self.ctx).constant
        return [read(self.ctx, position) for position in range(start, stop)]

    def check_trip_count(self, trip_count: int) -> None:
        limits.check("loop_iterations", trip_count, "the number of iterations")
        if self._is_inline:
            self.ctx.check_unroll_limit(self._role, trip_count)

    def __call__(self, *operands: Any) -> list[Any]:
        call: Callable[..., list[Any]] = self.ctx.inline if self._is_inline else self.ctx.run
        return call(self._role, [*operands, *self._captured])


def _inline_or_interpret(
    ctx: LoweringContext, role: str, execute: Callable[[_SubgraphCaller], list[Any]]
) -> list[LazyOperand]:
    return ctx.inline_or_interpret(lambda is_inline: execute(_SubgraphCaller(ctx, role, is_inline)))


@lowers("If")
def lower_if(ctx: LoweringContext) -> list[LazyOperand]:
    return _inline_or_interpret(
        ctx, "then_branch" if get_scalar(ctx, 0) else "else_branch", _SubgraphCaller.__call__
    )


def _stack_scan_outputs(slices: Sequence[Operand], template: Tensor, axis: int = 0) -> Operand:
    if slices:
        return compose.stack(slices, axis)
    return np.moveaxis(np.empty((0, *template.shape), template.dtype), 0, axis)


@lowers("Loop")
def lower_loop(ctx: LoweringContext) -> list[LazyOperand]:
    def execute(body: _SubgraphCaller) -> list[Operand]:
        max_trip_count, condition = get_scalar(ctx, 0, np.inf), np.asarray(get_scalar(ctx, 1, True))
        carried = body.get_inputs(2, body.explicit_input_count)
        count = len(carried)
        scan_outputs: list[list[Operand]] = []
        while len(scan_outputs) < max_trip_count and (condition.item() or not ctx.has_input(1)):
            body.check_trip_count(len(scan_outputs) + 1)
            next_condition, *results = body(
                np.asarray(len(scan_outputs), np.int64), condition, *carried
            )
            if ctx.has_input(1) and isinstance(next_condition, Value):
                raise DataDependentError("the loop condition depends on values.")
            condition = next_condition if ctx.has_input(1) else condition
            carried = results[:count]
            scan_outputs.append(results[count:])
        scanned = enumerate(body.graph.outputs[1 + count :])
        return [
            *carried,
            *(
                _stack_scan_outputs([trip[index] for trip in scan_outputs], t)
                for index, t in scanned
            ),
        ]

    return _inline_or_interpret(ctx, "body", execute)


@lowers("Scan")
def lower_scan(ctx: LoweringContext) -> list[LazyOperand]:
    if get_opset(ctx) < 9:
        raise UnsupportedError(
            "Scan in opset 8 is not supported. Convert the model to a later opset."
        )

    def get_axes_and_directions(name: str, count: int) -> list[tuple[int, int]]:
        axes, backward = (
            ctx.get_attribute(f"scan_{name}_{a}", [0] * count) for a in ("axes", "directions")
        )
        return list(zip(axes, backward, strict=True))

    def execute(body: _SubgraphCaller) -> list[Operand]:
        count = body.explicit_input_count - ctx.get_attribute("num_scan_inputs")
        if not 0 <= count < body.explicit_input_count:
            raise InvalidModelError(
                f"num_scan_inputs must be between 1 and {body.explicit_input_count}, "
                f"got {body.explicit_input_count - count}."
            )
        carried, scan_inputs = (
            body.get_inputs(0, count),
            body.get_inputs(count, body.explicit_input_count),
        )
        sequences = [
            (x, compose.normalize_axis(axis, x.ndim), is_backward)
            for x, (axis, is_backward) in zip(
                scan_inputs, get_axes_and_directions("input", len(scan_inputs)), strict=True
            )
        ]
        (trip_count,) = {x.shape[axis] for x, axis, _ in sequences}
        body.check_trip_count(trip_count)
        scan_outputs = []
        for trip in range(trip_count):
            rows = [
                select_index(x, trip_count - 1 - trip if is_backward else trip, axis)
                for x, axis, is_backward in sequences
            ]
            results = body(*carried, *rows)
            carried = results[:count]
            scan_outputs.append(results[count:])
        templates = body.graph.outputs[count:]
        return carried + [
            _stack_scan_outputs(
                [trip[index] for trip in scan_outputs[:: -1 if is_backward else 1]],
                templates[index],
                axis,
            )
            for index, (axis, is_backward) in enumerate(
                get_axes_and_directions("output", len(templates))
            )
        ]

    return _inline_or_interpret(ctx, "body", execute)
