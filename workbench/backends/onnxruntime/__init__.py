"""The onnxruntime backend: exports core graphs to ONNX, so it uses no Workbench kernel."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from onnx import ModelProto

from workbench.backends.base import Backend, Executable, Placement, Runner, Timings
from workbench.backends.onnxruntime.op_templates import (
    describe_template,
    has_large_constant,
    make_template,
)
from workbench.backends.onnxruntime.session import OnnxRuntimeSession, profile_nodes
from workbench.core.graph import CoreGraph, Group, Operand, Value
from workbench.formats.onnx.exporter import CoreGraphExporter, format_unsupported_ops
from workbench.formats.onnx.exporter.emitter import OnnxEmitter


class OnnxRuntimeRunner(Runner):
    """One runner serves all threads: onnxruntime owns its memory and allows concurrent runs."""

    def __init__(self, graph: CoreGraph, threads: int) -> None:
        super().__init__(graph)
        self._threads = threads
        self._session = OnnxRuntimeSession(self._export_model(graph.outputs), threads)

    def _export_model(self, outputs: Sequence[Operand]) -> ModelProto:
        names = [f"input {position}" for position in range(len(self.graph.inputs))]
        exporter = CoreGraphExporter(self.graph, OnnxEmitter(guards=True), names)
        return exporter.build_model(
            {f"output {index}": output for index, output in enumerate(outputs)}
        )

    @cached_property
    def _capture_session(self) -> OnnxRuntimeSession:
        group_outputs = [value for group in self.graph.groups for value in group.outputs]
        return OnnxRuntimeSession(self._export_model(group_outputs), self._threads)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._session.run(inputs)

    def steps(self, inputs: Sequence[np.ndarray]) -> Iterator[Mapping[Value, np.ndarray]]:
        results = iter(self._capture_session.run(inputs))
        for group in self.graph.groups:
            yield {value: next(results) for value in group.outputs}

    def time(self, inputs: Sequence[np.ndarray]) -> Timings:
        seconds: Counter[str] = Counter()
        seconds_by_node = profile_nodes(
            self._export_model(self.graph.outputs), self._threads, inputs
        )
        for name, duration in seconds_by_node.items():
            seconds[name.partition("/")[0]] += duration
        groups: list[tuple[Group, ...]] = [(group,) for group in self.graph.groups]
        return Timings(groups, [seconds[str(index)] for index in range(len(groups))])


class _TemplateRunner(Runner):
    """Runs `graph` in the session of its template, which takes `parameters` as extra inputs."""

    def __init__(self, graph: CoreGraph, template: Runner, parameters: list[np.ndarray]) -> None:
        super().__init__(graph)
        self._template, self._parameters = template, parameters

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._template.run([*inputs, *self._parameters])

    def steps(self, inputs: Sequence[np.ndarray]) -> Iterator[Mapping[Value, np.ndarray]]:
        steps = self._template.steps([*inputs, *self._parameters])
        for group, results in zip(self.graph.groups, steps, strict=True):
            yield dict(zip(group.outputs, results.values(), strict=True))


def _make_executable(runner: Runner) -> Executable:
    return Executable([Placement("onnxruntime")] * len(runner.graph.groups), lambda _: runner)


@dataclass(frozen=True)
class OnnxRuntimeOptions:
    threads: int = 1


class OnnxRuntimeBackend(Backend):
    """The independent baseline of a diff. Quantized ops run as dequantize, float op, quantize."""

    uses_integer_kernels = False
    options_type = OnnxRuntimeOptions
    manages_memory = True
    native_format = "onnx"

    def compile(self, graph: CoreGraph, **options: Any) -> Executable:
        return _make_executable(OnnxRuntimeRunner(graph, OnnxRuntimeOptions(**options).threads))

    def create_op_compiler(self, **options: Any) -> Callable[[CoreGraph], Executable]:
        threads = OnnxRuntimeOptions(**options).threads
        templates: WeakValueDictionary[Hashable, Runner] = WeakValueDictionary()

        def compile_op(graph: CoreGraph) -> Executable:
            if has_large_constant(graph) or any(map(format_unsupported_ops, graph.groups)):
                return self.compile(graph, **options)
            key, parameters = describe_template(graph)
            if (template := templates.get(key)) is None:
                template = templates[key] = OnnxRuntimeRunner(make_template(graph), threads)
            return _make_executable(_TemplateRunner(graph, template, parameters))

        return compile_op


BACKEND = OnnxRuntimeBackend()
