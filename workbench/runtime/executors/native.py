"""The executor that passes a model to onnxruntime without lowering it."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from workbench.backends.base import Placement
from workbench.backends.onnxruntime import BACKEND
from workbench.backends.onnxruntime.native import NativeSession
from workbench.errors import UnpredictableError, UnsupportedError
from workbench.graph import Tensor
from workbench.lowering.registry import FORMATS
from workbench.runtime.arena import Arena
from workbench.runtime.executors.base import (
    Arrays,
    ExecutionContext,
    Executor,
    GroupObserver,
    OpTimings,
    Tensors,
)


class NativeExecutor(Executor):
    name = "onnxruntime"

    def __init__(self, context: ExecutionContext) -> None:
        if context.backend is not BACKEND:
            raise UnsupportedError(
                f"{type(context.backend).__name__} sets native_format, which only onnxruntime may. "
                "Set it to None, and compile the core graph."
            )
        self._network = context.network
        self.session = NativeSession(self._network, **context.backend_options)
        self.arena = Arena(0, 0)
        context.placements.update(dict.fromkeys(self._network.main.ops, Placement(self.name)))

    def run(self, arrays: Arrays) -> list[np.ndarray]:
        return self.session.run(arrays)

    def run_observed(self, arrays: Arrays, observer: GroupObserver) -> list[np.ndarray]:
        graph = self._network.main
        tensors = self.session.capture(arrays)
        for group in FORMATS[self._network.format].get_op_groups(self._network, graph):
            with observer(group) as results:
                results.update({t: tensors[t] for t in group.op.outputs if t in tensors})
        return self.run(arrays)

    def replay(self, tensors: Mapping[Tensor, np.ndarray], fallback_tensors: Tensors) -> Tensors:
        inputs = self._network.main.inputs
        if tensors.keys() == set(inputs):
            with suppress(UnsupportedError, UnpredictableError):  # fall back to op-by-op replay
                return self.session.capture([tensors[tensor] for tensor in inputs])
        return self.session.replay({**fallback_tensors, **tensors})

    def time(self, arrays: Arrays) -> OpTimings:
        return self.session.time(arrays)
