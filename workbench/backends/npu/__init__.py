"""An Ethos-U55-class NPU: a compiler, a cycle estimator and a bit-exact simulator."""

from typing import Any

from workbench.backends.base import Backend, Executable
from workbench.backends.npu.options import NpuOptions
from workbench.core.graph import CoreGraph
from workbench.formats.tflite.ethos_u import is_ethos_u_op


class NpuBackend(Backend):
    options_type = NpuOptions
    is_simulator = True

    def compile(self, graph: CoreGraph, **options: Any) -> Executable:
        # Imported here so that importing `Cascade` does not load the compiler.
        from workbench.backends.npu.compiler import compile_graph
        from workbench.backends.npu.precompiled.lowering import compile_precompiled

        if any(is_ethos_u_op(group.op) for group in graph.groups):
            return compile_precompiled(graph, options)
        return compile_graph(graph, NpuOptions(**options))


BACKEND = NpuBackend()
