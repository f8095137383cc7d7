"""Post-training quantization of TFLite models, by TFLite's quantization specification."""

from dataclasses import fields
from itertools import islice
from typing import Any

import numpy as np

from workbench.data import normalization
from workbench.data.calibration_inputs import iterate_inputs
from workbench.data.options import DEFAULT_INPUT_OPTIONS, InputOptions, Normalize
from workbench.data.synthetic_inputs import generate_input
from workbench.errors import InputError
from workbench.formats.tflite import metadata
from workbench.graph import Graph, Network
from workbench.targets.problems import find_problems, group_problems
from workbench.transforms.quantize.builder import (
    build_network,
    exclude_unquantizable_ops,
    exclude_unsupported_int4,
)
from workbench.transforms.quantize.calibration import MIN_VALIDATION_SAMPLE_COUNT, calibrate
from workbench.transforms.quantize.canonicalize import canonicalize_float_network
from workbench.transforms.quantize.measurement import Accuracy, NoiseMeter
from workbench.transforms.quantize.op_constraints import is_float
from workbench.transforms.quantize.options import Precisions, QuantizeOptions, resolve_precisions
from workbench.transforms.quantize.result import QuantizeResult, format_op_list
from workbench.transforms.quantize.search import CostEstimator, search_precisions
from workbench.transforms.quantize.tuning import measure_accuracy, tune_network
from workbench.transforms.quantize.unsigned import convert_to_signed, has_unsigned_activations
from workbench.transforms.quantize.verification import verify_outputs_vary
from workbench.utils.formatting import format_count
from workbench.utils.messages import format_option_name, warn_user

# The numbers of inputs on which a converted uint8 model is measured.
_MAX_GIVEN_SAMPLE_COUNT, _RANDOM_SAMPLE_COUNT = 16, 4


def quantize(
    network: Network,
    samples: Any,
    options: QuantizeOptions,
    input_options: InputOptions = DEFAULT_INPUT_OPTIONS,
    estimate_cost: CostEstimator | None = None,
) -> QuantizeResult:
    """Quantize a float network, or convert a uint8 one to int8, and measure the result.

    Args:
        network: A TFLite network.
        samples: Calibration data, in any form that `Dataset` accepts. It is read once.
        options: The types and methods to use.
        input_options: How the samples are preprocessed.
        estimate_cost: Judges a network on a target. `options.min_snr_db` requires it.

    Raises:
        UnsupportedError: A uint8 op has no int8 form, or the target runs no mix of types.
        InputError: An argument or sample is invalid, the network is already int8, or quantization
            would erase part of an input or output.
        BudgetError: No mix of types reaches `options.min_snr_db` on the target.
    """
    if has_unsigned_activations(network):
        result = _convert_unsigned_network(network, samples, options, input_options)
    else:
        result = _quantize_float_network(network, samples, options, input_options, estimate_cost)
    dtype = np.dtype(options.activations)
    stem = network.name.removesuffix(".tflite").removesuffix("_float").removesuffix("_uint8")
    result.network.name = f"{stem}_{dtype}.tflite"
    problems = [p for p in find_problems(result.network, options.target) if p.is_blocking]
    result.notes = [*result.notes, *map(str, group_problems(problems))]
    return result


def _quantize_float_network(
    source: Network,
    samples: Any,
    options: QuantizeOptions,
    input_options: InputOptions,
    estimate_cost: CostEstimator | None,
) -> QuantizeResult:
    requested = resolve_precisions(source.main, options)
    network = canonicalize_float_network(source)
    network = _attach_normalization_metadata(network, input_options.normalize)
    if samples is None:
        raise InputError(
            f"{source.name} is a float model, so it needs samples to calibrate on. Pass a "
            "directory, an .npz file, an array or an iterable of inputs like those it will see."
        )
    calibration = calibrate(network, iterate_inputs(network, samples, input_options, "Calibrating"))
    calibrated, corrections = tune_network(network, calibration, requested, options)
    precisions = exclude_unsupported_int4(calibrated, requested, options.target)
    int8_indices = requested.int4_ops - precisions.int4_ops
    meter, search = NoiseMeter(network, calibration.retained_samples), None
    if options.min_snr_db is not None:
        assert estimate_cost
        search = search_precisions(
            calibrated, calibration, precisions, options, meter, estimate_cost
        )
        precisions = search.chosen.precisions
    precisions, float_ops = exclude_unquantizable_ops(calibrated, precisions)
    float_ops = {reason: precisions.list_source_ops(ops) for reason, ops in float_ops.items()}
    for reason, ops in float_ops.items():
        warn_user(f"Left in float, {reason}: {', '.join(sorted({op.type for op in ops}))}.")
    ops = network.main.ops
    if kept := [op for op in ops if requested.get_dtype(op) is None and is_float(op)]:
        float_ops["as requested"] = precisions.list_source_ops(kept)
    quantized = build_network(calibrated, precisions)
    retained_count, sample_count = len(calibration.retained_samples), calibration.sample_count
    verify_outputs_vary(calibrated.network, quantized, precisions, calibration.retained_samples)
    notes = [*_describe_skipped_ops(meter), *_describe_isolated_ops(network.main, precisions)]
    int8_indices |= {
        op.index for op in ops if precisions.get_dtype(op) == np.int16
    } & precisions.int4_ops
    if int8_ops := precisions.list_source_ops(op for op in ops if op.index in int8_indices):
        notes.append(
            f"These keep int8 weights, with no working int4 kernel: {format_op_list(int8_ops)}."
        )
    if sample_count == 1 and (options.equalize or options.correct_bias):
        notes.append("No correction was tried: with one sample, none can be held out to judge it.")
    source_indices = {op.index: precisions.get_source_op(op).index for op in ops}
    subset = f"a random {retained_count:,} of " * (retained_count < sample_count)
    description = f"{subset}the {format_count(sample_count, 'calibration sample')}"
    if sample_count < MIN_VALIDATION_SAMPLE_COUNT:
        description += (
            ", so expect less on other inputs. A figure for held-out samples takes "
            f"{MIN_VALIDATION_SAMPLE_COUNT} samples or more"
        )
    return QuantizeResult(
        quantized.network,
        source.converted_from if options.source_ops else source.name,
        search.chosen.accuracy
        if search
        else measure_accuracy(calibrated, calibration, precisions, quantized, meter),
        description,
        sorted({op.type for op in meter.saturating_ops}),
        [source_indices.get(index, -1) for index in quantized.source_indices],
        corrections,
        len(calibration.held_out_samples),
        float_ops,
        search,
        notes,
    )


def _convert_unsigned_network(
    source: Network, samples: Any, options: QuantizeOptions, input_options: InputOptions
) -> QuantizeResult:
    ignored_names = ("target", "source_ops", "equalize", "correct_bias")
    for option in fields(options):
        default: Any = option.default
        is_set = not np.array_equal(getattr(options, option.name), default)
        if is_set and option.name not in ignored_names:
            raise InputError(
                f"{format_option_name(option.name)} applies only to a float model. {source.name} "
                "is uint8, and is converted to int8 with the scales that it has."
            )
    signed = convert_to_signed(source)
    if samples is None:
        rng, consumers = np.random.default_rng(0), source.main.get_consumers()
        inputs = [
            [generate_input(source, t, consumers, "random", rng) for t in source.main.inputs]
            for _ in range(_RANDOM_SAMPLE_COUNT)
        ]
        description = f"{len(inputs)} inputs of random noise, as no samples were given"
    else:
        stream = iterate_inputs(source, samples, input_options, "Reading samples")
        inputs = [list(map(np.copy, arrays)) for arrays in islice(stream, _MAX_GIVEN_SAMPLE_COUNT)]
        description = f"the first {format_count(len(inputs), 'sample')}"
    meter = NoiseMeter(source, inputs)
    return QuantizeResult(
        signed.network,
        source.name,
        Accuracy(meter.measure(meter.compile(signed.network, signed.tensor_map))),
        description,
        sorted({op.type for op in meter.saturating_ops}),
        notes=[*signed.notes, *_describe_skipped_ops(meter)],
    )


def _describe_skipped_ops(meter: NoiseMeter) -> list[str]:
    types = " and ".join(sorted({op.type for op in meter.skipped_ops}))
    return [f"Noise is measured before {types}, whose result is not a signal."] * bool(types)


def _describe_isolated_ops(graph: Graph, precisions: Precisions) -> list[str]:
    """Name the int16 ops whose operands and results are all rounded to int8 by adjacent ops."""
    int8_ops = [op for op in graph.ops if precisions.get_dtype(op) == np.int8]
    results = {tensor for op in int8_ops for tensor in op.outputs}
    consumers, isolated = graph.get_consumers(), []
    for op in graph.ops:
        if precisions.get_dtype(op) == np.int16 and set(op.outputs).isdisjoint(graph.outputs):
            readers = [reader for tensor in op.outputs for reader in consumers[tensor]]
            operands = (t for t in op.operands if t.dtype == np.float32 and not t.is_constant)
            if results.issuperset(operands) and all(
                precisions.get_dtype(reader) == np.int8 for reader in readers
            ):
                isolated.append((op, readers))
    if not isolated:
        return []
    ops = format_op_list(precisions.list_source_ops(op for op, _ in isolated))
    readers = precisions.list_source_ops(reader for _, items in isolated for reader in items)
    return [
        f"int16 gains no precision between int8 ops: {ops}. To widen the result, give int16 also "
        f"to {format_op_list(readers)}."
    ]


def _attach_normalization_metadata(network: Network, normalize: Normalize | None) -> Network:
    """Store `normalize` in a model that has no metadata, so that later runs need not pass it."""
    if (
        normalize is None
        or len(network.main.inputs) != 1
        or metadata.METADATA_KEY in network.metadata
    ):
        return network
    parsed = normalization.parse_normalization(normalize)
    return metadata.attach_metadata(network, mean=parsed.mean, std=parsed.std)
