"""Predicts a plan's costliest kernels while its graph is still being lowered.

LLVM can then compile them on other cores while the later layers' weights are packed. A wrong
prediction only wastes that work.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from workbench.backends.cpu.codegen.kernel import FusedKernel
from workbench.backends.cpu.low_level_ir import LowLevelBuilder, LowLevelOp
from workbench.backends.cpu.planning.execution_plan import KernelCall
from workbench.backends.cpu.planning.fusion import fuse_ops
from workbench.backends.cpu.planning.planner import ClusterPlanner
from workbench.backends.cpu.planning.view_folding import ViewFolder
from workbench.backends.cpu.strided_view import StridedView, make_dense_dims
from workbench.core.graph import CoreGraph, Operand, Value

WINDOW_GROUPS = 12
_MAX_IDLE_WINDOWS = 4  # in a row, without a new kernel; the rest of the graph probably repeats


class _PlaceholderViews(ViewFolder):
    """Takes every value as dense, and copies no constant."""

    def get_view(self, operand: Operand) -> StridedView:
        if isinstance(operand, Value):
            return self.value_views.get(operand) or self.allocate(operand)
        base = np.empty(operand.size, operand.dtype)
        return StridedView(base, operand.dtype, make_dense_dims(operand.size))


class KernelPredictor:
    """Passes the kernels of each window of groups to `start_compile`, which says if any is new."""

    def __init__(
        self,
        graph: CoreGraph,
        stepwise: bool,
        start_compile: Callable[[Sequence[FusedKernel]], bool],
    ) -> None:
        self._groups, self._stepwise, self._start_compile = graph.groups, stepwise, start_compile
        self._last_uses = {x: i for i, group in enumerate(graph.groups) for x in group.inputs}
        self._group_count = self._op_count = self._idle_window_count = 0

    def finish_group(self, builder: LowLevelBuilder) -> None:
        """Note that `builder` has lowered one more group."""
        self._group_count += 1
        if self._group_count % WINDOW_GROUPS or self._idle_window_count >= _MAX_IDLE_WINDOWS:
            return
        ops, self._op_count = builder.ops[self._op_count :], len(builder.ops)
        has_new_kernel = self._start_compile(list(self._predict_kernels(builder, ops)))
        self._idle_window_count = 0 if has_new_kernel else self._idle_window_count + 1

    def _predict_kernels(
        self, builder: LowLevelBuilder, ops: Sequence[LowLevelOp]
    ) -> Iterator[FusedKernel]:
        end = self._group_count
        outputs = [x for group in self._groups[end - WINDOW_GROUPS : end] for x in group.outputs]
        lowered = (
            builder.lookup_value(x)
            for x in outputs
            if self._stepwise or self._last_uses.get(x, end) >= end
        )
        stored_values = {x for x in lowered if isinstance(x, Value)}
        planner = ClusterPlanner(builder)
        planner.views = _PlaceholderViews(planner.emitter)
        for cluster in fuse_ops(ops, stored_values):
            may_fuse_later = cluster.root.result in stored_values and not self._stepwise
            if cluster.loop_nest_op and not may_fuse_later:
                planner.add_cluster(cluster)
        return (entry.kernel for entry in planner.emitter.entries if isinstance(entry, KernelCall))
