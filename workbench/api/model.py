"""`Model`, the entry point to every analysis and transform."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from workbench.analysis.tasks.decoder import TaskOption
from workbench.api.conversion_methods import ConversionMethods
from workbench.api.device_methods import DeviceMethods
from workbench.api.editing_methods import EditingMethods
from workbench.api.evaluation_methods import EvaluationMethods
from workbench.api.options import check_keywords, reject_keywords
from workbench.api.program import Program
from workbench.api.quantization_methods import QuantizationMethods
from workbench.api.view_methods import ViewMethods
from workbench.backends import BACKENDS
from workbench.core.fixed_point import Rounding
from workbench.data.labels import read_labels
from workbench.data.options import InputOptions, Normalize
from workbench.errors import InputError
from workbench.lowering.shape_inference import resize_inputs
from workbench.runtime.options import CompileOptions, CustomOpClasses, Profiler
from workbench.runtime.state import VariableStore
from workbench.targets.target import Target, resolve_target
from workbench.utils.byte_size import resolve_byte_size
from workbench.utils.display import Displayable
from workbench.utils.notebook_progress import show_notebook_progress

if TYPE_CHECKING:
    import pandas as pd

    from workbench.analysis.benchmark import Benchmark
    from workbench.analysis.diff.result import Diff
    from workbench.analysis.profile import Profile
    from workbench.analysis.result import Result
    from workbench.transforms.shrink.result import ShrinkResult


class Model(
    ViewMethods,
    DeviceMethods,
    ConversionMethods,
    EditingMethods,
    QuantizationMethods,
    EvaluationMethods,
    Displayable,
):
    """A model, in the terms of its file format. It is immutable: transforms return a new one.

    Attributes:
        transform_result: What the transform that returned this model did, or None. It is
            displayed in place of the model summary.
    """

    @property
    def shrinking(self) -> "ShrinkResult | None":
        """`transform_result` if `shrink` returned this model, else None."""
        from workbench.transforms.shrink.result import ShrinkResult

        return self.transform_result if isinstance(self.transform_result, ShrinkResult) else None

    @property
    def table(self) -> "pd.DataFrame":
        return (self.transform_result or self.model_summary).table

    def get_terminal_table(self) -> "pd.DataFrame":
        return self.transform_result.get_terminal_table() if self.transform_result else self.table

    def summary(self) -> str:
        return (self.transform_result or self.model_summary).summary()

    def _repr_html_(self) -> str:
        return (self.transform_result or self.model_summary)._repr_html_()

    @check_keywords
    def reconfigure(
        self, shapes: Any = None, labels: Any = None, task: TaskOption | None = None
    ) -> Model:
        """Return this model with other input shapes, labels or task.

        Args:
            shapes: As for `load`. None keeps the current shapes.
            labels: As for `load`. None keeps the current labels.
            task: As for `load`. None keeps the current task.

        Raises:
            InputError: `shapes`, `labels` or `task` is invalid.
        """
        network = self.network if shapes is None else resize_inputs(self.network, shapes)
        labels = self.user_labels if labels is None else read_labels(labels)
        return self._derive_model(network, labels, self.source)._apply_task(task)

    @check_keywords
    @show_notebook_progress("Compiling")
    def compile(
        self,
        backend: str = "cpu",
        *,
        signature: str | None = None,
        executor: str | None = None,
        rounding: Rounding | None = None,
        arena_size: int | str | None = None,
        custom_ops: CustomOpClasses | None = None,
        profiler: Profiler | None = None,
        remote: str | None = None,
        token: str | None = None,
        certificate: str | None = None,
        **backend_options: Any,
    ) -> Program:
        """Compile the model for one backend.

        Args:
            backend: "cpu", "reference", "cortex-m", "npu", "onnxruntime", or a plugin's name.
            signature: The key of the entry point to compile. The default is the main graph.
            executor: "graph" or "vm". The default is "graph" wherever the model allows it.
            rounding: "double" (the default) or "single": how a .tflite model's integer ops
                requantize, as tflite-micro's TFLITE_SINGLE_ROUNDING selects. "single" needs the
                backend "cpu", "cortex-m" or "reference".
            arena_size: The exact size of the host arena, in bytes or as text such as "64KB".
            custom_ops: `CustomOp` classes by op name, such as a `Resolver`.
            profiler: An object whose `begin(op)` and `end(op)` are called around each op.
            remote: The URL of a `workbench serve` on which to compile and run.
            token: That server's token. The default is $WORKBENCH_TOKEN.
            certificate: A PEM file to trust for an https:// server.
            **backend_options: For "cpu": `threads`, `instruction_set`, `cache`, `cache_dir` and
                `cache_token`. For "npu": `accelerator`, `memory_mode`, `sram`, `cascades`,
                `system` and `check`. For "cortex-m": `cpu` and `ram`. For "onnxruntime": `threads`.

        Returns:
            The compiled program.

        Raises:
            InputError: `backend` or an option is unknown, or an option's value is invalid.
            InvalidModelError: An op breaks a rule.
            UnsupportedError: Some ops cannot run. The message names all of them.
            BudgetError: No schedule fits in `sram` or `ram`.
            RemoteError: The server is unreachable or rejects the request.
        """
        options = CompileOptions(
            signature=signature,
            executor=executor,
            rounding=rounding,
            arena_size=arena_size,
            custom_ops=custom_ops,
            profiler=profiler,
            remote=remote,
            token=token,
            certificate=certificate,
            backend_options=backend_options,
        )
        return Program(self, backend, options)

    @cached_property
    def _default_program(self) -> tuple[Program, VariableStore | None]:
        """The program that `run` reuses, and its variables unless it is known to have none."""
        # With a copy there is no reference cycle, so the arena is freed as soon as the model is.
        program = copy(self).compile()
        is_stateless = program.interpreter.is_concurrent
        return program, None if is_stateless else cast(VariableStore, program.state)

    def run(
        self,
        inputs: Any = None,
        backend: str = "cpu",
        *,
        capture: bool = False,
        task: TaskOption | None = None,
        normalize: Normalize | None = None,
        resize: str | None = None,
        channel_order: str | None = None,
        frontend: Any = None,
        fill: str | None = None,
        seed: int | None = None,
        **backend_options: Any,
    ) -> "Result":
        """Compile the model and run it once, from its initial state.

        With the default `backend` and `task` and no `backend_options`, it is compiled only once.

        Args:
            inputs: An array, an image or a file; a list of these in input order; or a dict by name.
            backend: The name of the backend.
            capture: If true, keep every input and op result in `Result.tensors`.
            task: As for `load`.
            normalize, resize, channel_order, frontend, fill, seed: As for `prepare`.
            **backend_options: Keywords of `compile`, such as `signature` and `threads`.

        Returns:
            The outputs.

        Raises:
            WorkbenchError: As for `compile` and `Program.run`.
        """
        keywords = None
        if capture or not (
            normalize is resize is channel_order is frontend is fill is seed is None
        ):
            options = InputOptions(normalize, resize, channel_order, frontend, fill, seed)
            keywords = {"capture": capture, **options.to_keywords()}
        if backend_options or task is not None or type(backend) is not str or backend != "cpu":
            reject_keywords(Model.run, backend_options)
            with self._apply_task(task).compile(backend, **backend_options) as program:
                result = program.run(inputs, **keywords or {})
        else:
            program, state = self._default_program
            # Unpacking even an empty dict would add a tenth to the time of a small model.
            if state is None:
                result = program.run(inputs, **keywords) if keywords else program.run(inputs)
            else:
                with state.lock:
                    state.reset()
                    result = program.run(inputs, **keywords) if keywords else program.run(inputs)
        if type(inputs) is np.ndarray and result.input_values is None:
            result.input_values = (inputs,)  # the result's view plots the input
        return result

    @check_keywords
    def profile(
        self,
        inputs: Any = None,
        backend: str = "cpu",
        *,
        runs: int | None = None,
        normalize: Normalize | None = None,
        resize: str | None = None,
        channel_order: str | None = None,
        frontend: Any = None,
        fill: str | None = None,
        seed: int | None = None,
        **backend_options: Any,
    ) -> "Profile":
        """Compile the model, and measure the time of each op.

        Args:
            inputs, backend, **backend_options: As for `run`.
            runs: As for `Program.profile`.
            normalize, resize, channel_order, frontend, fill, seed: As for `prepare`.

        Returns:
            The time per op.

        Raises:
            WorkbenchError: As for `compile` and `Program.profile`.
        """
        options = InputOptions(normalize, resize, channel_order, frontend, fill, seed)
        with self.compile(backend, **backend_options) as program:
            return program.profile(inputs, runs, **options.to_keywords())

    @check_keywords
    def benchmark(
        self,
        inputs: Any = None,
        backend: str = "cpu",
        *,
        repeat: int | None = None,
        number: int | None = None,
        normalize: Normalize | None = None,
        resize: str | None = None,
        channel_order: str | None = None,
        frontend: Any = None,
        fill: str | None = None,
        seed: int | None = None,
        **backend_options: Any,
    ) -> "Benchmark":
        """Compile the model, and time whole runs.

        Args:
            backend: As for `run`, or "litert" if that is installed. It and "onnxruntime" run in a
                subprocess, in their fastest configuration, which the result names.
            inputs, **backend_options: As for `run`.
            repeat, number: As for `Program.benchmark`.
            normalize, resize, channel_order, frontend, fill, seed: As for `prepare`.

        Returns:
            A result whose `times` has the seconds per run of each measurement.

        Raises:
            WorkbenchError: As for `compile` and `Program.benchmark`.
        """
        from workbench.analysis.benchmark import resolve_counts
        from workbench.api.baseline_program import LITERT, BaselineProgram, is_baseline

        options = InputOptions(normalize, resize, channel_order, frontend, fill, seed)
        compile_options = CompileOptions.from_keywords(backend_options)
        program: Program | BaselineProgram
        if is_baseline(BACKENDS.check_name(backend, [LITERT]), compile_options):
            program = BaselineProgram(self, backend, compile_options)
        else:
            program = self.compile(backend, **backend_options)
        with program:
            counts = resolve_counts(backend, repeat, number)
            return program.benchmark(inputs, *counts, **options.to_keywords())

    @check_keywords
    def diff(
        self,
        inputs: Any = None,
        backends: Sequence[str] | str = ("cpu",),
        against: Any = "onnxruntime",
        tolerance: float | None = None,
        *,
        backend: Sequence[str] | str | None = None,
        normalize: Normalize | None = None,
        resize: str | None = None,
        channel_order: str | None = None,
        frontend: Any = None,
        fill: str | None = None,
        seed: int | None = None,
        **backend_options: Any,
    ) -> "Diff":
        """Compare every op's result with a baseline's.

        Args:
            inputs: As for `prepare`. The default is the input in `against`, if that has one.
            backends: The backend or backends to check.
            against: The baseline: a backend, "litert", "tflite-micro", another model, or a device's
                tensors: a log, a directory of files, an .npz, a dict or a `Result`. Against a
                device, both roundings are tried unless `rounding` is given.
            tolerance: The own error allowed per op: in quantization steps for integers, and as a
                fraction of the magnitude for floats. The default depends on the op.
            backend: The same as `backends`, under the name that `run` and `compile` use.
            normalize, resize, channel_order, frontend, fill, seed: As for `prepare`.
            **backend_options: Keywords of `compile`, except `signature`. Each of `backends` gets
                those that it takes.

        Returns:
            The error and the verdict of each op on each backend.

        Raises:
            InputError: An argument is invalid.
            ModelFileError: The model that `against` names cannot be read.
            UnsupportedError: A backend or the external runtime cannot run the model.
        """
        from workbench.api.diff import diff

        options = CompileOptions.from_keywords(backend_options)
        if options.signature is not None:
            raise InputError("diff has no option signature. It compares the main graph.")
        backends = backends if backend is None else backend
        input_options = InputOptions(normalize, resize, channel_order, frontend, fill, seed)
        return diff(
            self, inputs, backends, against, tolerance, options, input_options=input_options
        )

    @check_keywords
    @show_notebook_progress("Shrinking")
    def shrink(
        self,
        budget: int | str | None = None,
        kernels: str = "any",
        prune: bool = True,
        *,
        target: Target | str | None = None,
    ) -> Model:
        """Rewrite the model to need less arena on stock tflite-micro, with identical outputs.

        Args:
            budget: The arena to fit with the fewest estimated instructions, in bytes or as text
                such as "64KB". The default is `target.ram`. With neither, the arena is minimized
                for at most 10% more estimated instructions.
            kernels: "any", or "reference" to let an op's output overlap its input, which is correct
                only with tflite-micro's reference kernels, and so is refused for a Cortex-M target.
            prune: If true, remove the channels that cannot change a result.
            target: A CPU's name or a `Target`. The default is every built-in target. For one with
                an NPU, the model is only pruned, and loses any offline plan.

        Returns:
            The new model. Its `shrinking` describes the changes.

        Raises:
            BudgetError: `budget` cannot be met. `needed` is the smallest that can.
            InputError: `budget`, `kernels` or `target` is invalid, or they conflict.
            UnsupportedError: The model has another format than .tflite, and cannot be converted.
        """
        from workbench.transforms.shrink import shrink

        model = self.get_tflite_model()
        model.validate()
        shrinking = shrink(
            model.network, resolve_byte_size(budget), kernels, prune, resolve_target(target)
        )
        return self._derive_model(shrinking.network, self.user_labels, transform_result=shrinking)
