"""Runs the backends under test against a baseline, or against each inference of a device."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from workbench.analysis.device_logs.baselines import ChecksumBaseline, DeviceCapture
from workbench.analysis.diff.baselines import Baseline, ComparisonTensors
from workbench.analysis.diff.dump_baseline import DumpBaseline
from workbench.analysis.diff.result import Diff
from workbench.analysis.diff.rounding import ROUNDINGS, RoundingEvidence
from workbench.api.base import ModelBase
from workbench.backends import BACKENDS
from workbench.core.fixed_point import Rounding
from workbench.data.inputs import Inputs
from workbench.errors import InputError
from workbench.graph import Op
from workbench.runtime.factory import create_interpreter
from workbench.runtime.options import CompileOptions, select_baseline_rounding
from workbench.runtime.protocols import InterpreterProtocol
from workbench.utils.gc_utils import disable_gc
from workbench.utils.progress import track_progress

type _Comparison = tuple[Diff, Mapping[str, ComparisonTensors]]


class DiffRunner(ExitStack):
    """Compiles each backend once for each rounding, and closes what it compiled on exit.

    `interpreters`, by backend name, were compiled with `options`. They are reused, and left reset.
    """

    def __init__(
        self,
        model: ModelBase,
        backends: Sequence[str],
        options: CompileOptions,
        interpreters: Mapping[str, InterpreterProtocol],
        tolerance: float | None,
    ) -> None:
        super().__init__()
        self._model, self._network = model, model.network
        self._backends, self._options, self._tolerance = backends, options, tolerance
        self._default_rounding: Rounding = options.rounding or "double"
        self._subjects = {(name, self._default_rounding): i for name, i in interpreters.items()}

    def compare(self, baseline: Baseline, inputs: Inputs) -> Diff:
        return self._compare(baseline, inputs, self._default_rounding)[0]

    def compare_with_device(self, capture: DeviceCapture, inputs: Inputs) -> Diff:
        """Return the diff of the first inference that differs, or else that has a problem, if any.

        Both roundings are tried. An inference of a log or a directory runs on its own inputs.
        """
        network, requested = self._network, self._options.rounding
        has_requantization = any(t.quantization for g in network.graphs for t in g.tensors)
        probes = [
            name
            for name in self._backends
            if has_requantization and select_baseline_rounding(network, name, "single") == "single"
        ]
        # The requested rounding goes first, so that an invalid one is reported.
        roundings = dict.fromkeys((self._default_rounding, *(ROUNDINGS if probes else ())))
        evidence = RoundingEvidence(network.main)
        selected: dict[Rounding, Diff] = {}
        has_problem = False
        for line_number, baseline in capture.baselines.items():
            own_inputs = (
                self._select_inputs(baseline, inputs) if capture.uses_own_inputs else inputs
            )
            runs = {r: self._compare(baseline, own_inputs, r) for r in roundings}
            for name in probes:
                evidence.add_comparison({r: compared[name] for r, (_, compared) in runs.items()})
                if isinstance(baseline, ChecksumBaseline):
                    self._retry_checksum(baseline, name, runs[evidence.best_fit][1][name], evidence)
            diffs = {rounding: diff for rounding, (diff, _) in runs.items()}
            diff = diffs[requested or evidence.best_fit]
            # An inference that is cut off lacks outputs, which `capture.problems` reports.
            is_unproven = not diff.agrees and line_number not in capture.partial_line_numbers
            if not selected or diff.first_fault or (is_unproven and not has_problem):
                selected, selected_line_number, has_problem = diffs, line_number, is_unproven
            if diff.first_fault:
                break
        diff = selected[requested or evidence.best_fit]
        diff.baseline_problems += capture.problems
        if capture.uses_own_inputs:
            _check_fault(diff, capture.baselines[selected_line_number], inputs)
            diff.findings += _describe_capture(capture, diff, selected_line_number, inputs)
        if probes:
            diff.rounding = evidence.rounding
            diff.findings.insert(0, evidence.describe(diff.against, requested))
        return diff

    def _retry_checksum(
        self,
        baseline: ChecksumBaseline,
        backend: str,
        compared: ComparisonTensors,
        evidence: RoundingEvidence,
    ) -> None:
        """Rerun the op whose checksum differs with the other rounding, for a mixed build."""
        if tensor := compared.checksum_mismatch:
            other = next(rounding for rounding in ROUNDINGS if rounding != evidence.best_fit)
            replayed = self._get_subject(backend, other).replay(compared.operands)
            if tensor in replayed and baseline.matches_checksum(tensor, replayed[tensor]):
                evidence.add_tensor(other, tensor)

    @disable_gc()
    def _compare(self, baseline: Baseline, inputs: Inputs, rounding: Rounding) -> _Comparison:
        captured, comparisons, exclusions = {}, {}, {}
        for name in track_progress(self._backends, "Comparing"):
            subject = self._get_subject(name, rounding)
            subject.reset()
            captured[name] = subject.capture(inputs.arrays)
            subject.reset()
            fallbacks = _find_simulator_fallbacks(subject)  # before a replay updates the placements
            comparisons[name] = baseline.collect_tensors(subject, captured[name])
            exclusions[name] = fallbacks | {
                op: f"both sides run it on {backend}, so diff against another backend"
                for op, backend in baseline.find_self_comparisons(subject).items()
            }
        arguments = self._tolerance, inputs.notes, exclusions, inputs.is_synthetic
        return Diff(self._network, baseline, captured, comparisons, *arguments), comparisons

    def _select_inputs(self, baseline: DumpBaseline, inputs: Inputs) -> Inputs:
        if (arrays := baseline.get_inputs()) is None:
            return inputs
        return replace(inputs, arrays=self._model.prepare(arrays).arrays)

    def _get_subject(self, backend: str, rounding: Rounding) -> InterpreterProtocol:
        network, options = self._network, self._options
        if rounding != self._default_rounding:
            rounding = select_baseline_rounding(network, backend, rounding)
            options = replace(options, rounding=rounding)
        if (backend, rounding) not in self._subjects:
            options = options.select_for_backend(backend, self._backends)
            is_stepwise = options.arena_size is None  # a whole run's arena must be checked
            subject = create_interpreter(
                network, network.main, backend, options, self._model.to_portable, is_stepwise
            )
            self.callback(subject.close)
            self._subjects[backend, rounding] = subject
        return self._subjects[backend, rounding]


def _find_simulator_fallbacks(subject: InterpreterProtocol) -> dict[Op, str]:
    """Return the ops that a simulator runs on another backend, with the reason for each."""
    placements = subject.placements if BACKENDS[subject.backend].is_simulator else {}
    return {
        op: f"it fell back to {backend}" + f": {reason}" * bool(reason)
        for op, (backend, reason) in placements.items()
        if backend != subject.backend
    }


def _check_fault(diff: Diff, baseline: DumpBaseline, inputs: Inputs) -> None:
    """Refuse to blame an op for a cut value, or for an input that is not the device's."""
    if not (fault := diff.first_fault):
        return
    baseline.check_fault(fault.tensor, fault.element)
    if inputs.is_synthetic and baseline.get_inputs() is None:
        earlier = diff.table.query(f"op < {fault.op.index}")
        if not (earlier["verdict"] == "agrees").any():
            raise InputError(
                f"{baseline.name} does not hold the model's input, and a synthetic one gives other "
                "results. Pass the input that the device ran, or dump it as input_0."
            )


def _describe_capture(
    capture: DeviceCapture, diff: Diff, line_number: int, inputs: Inputs
) -> list[str]:
    lines = list(capture.notes)
    if len(capture.baselines) > 1:
        subject = f"the {len(capture.baselines):,} distinct inferences in {diff.against}"
        verdict = f"All of {subject} agree. This is" if diff.agrees else f"Of {subject}, this is"
        lines.append(f"{verdict} the one at line {line_number}.")
    own_inputs = [baseline.get_inputs() for baseline in capture.baselines.values()]
    given = [array.tobytes() for array in inputs.arrays]
    if not any(own is None or [array.tobytes() for array in own] == given for own in own_inputs):
        lines.append(f"The input in {diff.against} is not the given one, and was used instead.")
    if diff.first_fault and not capture.has_checksums:
        lines.append("This log has no checksums, so a damaged digit would also be a difference.")
    return lines
