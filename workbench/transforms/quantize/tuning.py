"""Calibrates a network, and keeps each correction that lowers the noise on held-out samples."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from workbench.data.normalization import read_normalization_metadata
from workbench.graph import Network
from workbench.transforms.quantize.builder import (
    QuantizedNetwork,
    build_network,
    exclude_unquantizable_ops,
)
from workbench.transforms.quantize.calibration import (
    MIN_VALIDATION_SAMPLE_COUNT,
    CalibratedNetwork,
    Calibration,
    ChannelValues,
    Ranges,
    Statistics,
    compute_ranges,
)
from workbench.transforms.quantize.clipping import clip_ranges
from workbench.transforms.quantize.equalization import apply_factors, compute_group_factors
from workbench.transforms.quantize.measurement import Accuracy, Noise, NoiseMeter
from workbench.transforms.quantize.op_constraints import WEIGHTED_OPS
from workbench.transforms.quantize.options import Precisions, QuantizeOptions
from workbench.utils.notebook_progress import show_notebook_progress

EQUALIZATION, BIAS_CORRECTION = "Equalization", "Bias correction"
# Groups are equalized in tiers, by their predicted gain, and each tier must help by itself.
_GAIN_TIERS_DB = (10.0, 1.0)


class Correction(NamedTuple):
    """A correction that was tried, with the SNR of the logits on the held-out samples."""

    name: str
    is_applied: bool
    snr_before_db: float
    snr_after_db: float


@show_notebook_progress("Trying corrections")
def tune_network(
    network: Network, calibration: Calibration, precisions: Precisions, options: QuantizeOptions
) -> tuple[CalibratedNetwork, list[Correction]]:
    """Return `network` with its final ranges and helpful corrections, and what was tried."""
    factors: ChannelValues = {}
    corrections: list[Correction] = []
    has_weights = any(op.type in WEIGHTED_OPS for op in network.main.ops)
    if has_weights and calibration.held_out_samples and (options.equalize or options.correct_bias):
        factors, corrections = _try_corrections(network, calibration, precisions, options)
    calibrated = _apply_statistics(network, calibration.statistics, factors)
    if any(item.name == BIAS_CORRECTION and item.is_applied for item in corrections):
        calibrated = _add_means(calibrated, calibration.fitting_statistics)
    arguments = calibrated.network, calibrated.ranges, calibration.retained_samples
    if percentile := options.clipping_percentile:
        ranges = clip_ranges(*arguments, lambda bins, _: bins.compute_percentile_range(percentile))
    elif options.calibration == "mse":
        # A tensor that any int16 op touches is clipped only as far as suits int16.
        dtype = max([precisions.default_dtype, *filter(None, precisions.op_dtypes.values())])
        ranges = clip_ranges(*arguments, lambda bins, bounds: bins.compute_mse_range(bounds, dtype))
    else:
        ranges = calibrated.ranges
    return replace(calibrated, ranges=ranges), corrections


def measure_accuracy(
    calibrated: CalibratedNetwork,
    calibration: Calibration,
    precisions: Precisions,
    quantized: QuantizedNetwork,
    meter: NoiseMeter,
) -> Accuracy:
    """Measure `quantized`, which was built with `precisions`. `meter` has the retained samples."""
    retained = meter.measure(meter.compile(quantized.network, quantized.tensor_map))
    if calibration.sample_count < MIN_VALIDATION_SAMPLE_COUNT:
        return Accuracy(retained)
    fitted = _compute_ranges(calibrated.network, calibration.fitting_statistics, calibrated.factors)
    ranges = dict(calibrated.ranges)
    for tensor in fitted.keys() & ranges.keys():  # the final range may be clipped
        lows, highs = zip(ranges[tensor], fitted[tensor], strict=True)
        ranges[tensor] = max(lows), min(highs)
    network, tensor_map, _ = build_network(replace(calibrated, ranges=ranges), precisions)
    sample_count = len(calibration.held_out_samples)
    return Accuracy(retained, meter.measure(meter.compile(network, tensor_map), (), sample_count))


def _try_corrections(
    network: Network, calibration: Calibration, precisions: Precisions, options: QuantizeOptions
) -> tuple[ChannelValues, list[Correction]]:
    statistics = calibration.fitting_statistics
    tiers = list(_iterate_factor_tiers(network, calibration)) if options.equalize else []
    if not (tiers or options.correct_bias):
        return {}, []
    # All trials leave the same ops in float, so that float ops do not pass for a better range.
    most_equalized = _apply_statistics(network, calibration.statistics, tiers[-1] if tiers else {})
    precisions, _ = exclude_unquantizable_ops(most_equalized, precisions)
    meter = NoiseMeter(network, calibration.held_out_samples)

    def measure_noise(calibrated: CalibratedNetwork) -> Noise:
        quantized = build_network(calibrated, precisions)
        return meter.measure(meter.compile(quantized.network, quantized.tensor_map)).logits

    best = _apply_statistics(network, statistics, {})
    best_noise = plain_noise = measure_noise(best)
    corrections = []
    for factors in tiers:
        candidate = _apply_statistics(network, statistics, factors)
        if (noise := measure_noise(candidate)).is_measurably_below(best_noise):
            best, best_noise = candidate, noise
        snr_db = (best_noise if best.factors else noise).snr_db
        corrections = [Correction(EQUALIZATION, bool(best.factors), plain_noise.snr_db, snr_db)]
    if options.correct_bias:
        noise = measure_noise(_add_means(best, statistics))
        is_better = noise.is_measurably_below(best_noise)
        corrections.append(Correction(BIAS_CORRECTION, is_better, best_noise.snr_db, noise.snr_db))
    return best.factors, corrections


def _iterate_factor_tiers(network: Network, calibration: Calibration) -> Iterator[ChannelValues]:
    """Yield the factors of more and more groups."""
    groups, tensor_count = compute_group_factors(network, calibration), 0
    for min_gain_db in _GAIN_TIERS_DB:
        selected = (group.factors for group in groups if group.gain_db >= min_gain_db)
        factors = {tensor: values for group in selected for tensor, values in group.items()}
        if len(factors) > tensor_count:
            tensor_count = len(factors)
            yield factors


def _apply_statistics(
    network: Network, statistics: Statistics, factors: ChannelValues
) -> CalibratedNetwork:
    ranges = _compute_ranges(network, statistics, factors)
    return CalibratedNetwork(apply_factors(network, factors), ranges, factors)


def _compute_ranges(network: Network, statistics: Statistics, factors: ChannelValues) -> Ranges:
    ranges = compute_ranges(statistics, factors)
    # An image input covers every pixel level, whatever the samples contained.
    for tensor in network.main.inputs:
        declared = read_normalization_metadata(network, network.main, tensor)
        if declared and tensor in ranges:
            (low, high), (pixel_min, pixel_max) = ranges[tensor], declared.bounds
            ranges[tensor] = min(low, pixel_min), max(high, pixel_max)
    return ranges


def _add_means(calibrated: CalibratedNetwork, statistics: Statistics) -> CalibratedNetwork:
    factors = calibrated.factors
    means = {t: channels.mean * factors.get(t, 1) for t, channels in statistics.items()}
    return replace(calibrated, means=means)
