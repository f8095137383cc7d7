"""Cross-layer equalization: a factor per channel, so that one scale suits all of a tensor.

A channel of magnitude r, whose errors reach the outputs with gain g, gets the factor
g^(1-a) / r^a. With a = 1 every channel would fill the tensor's range, but the next op's weights
would take up the whole imbalance. The products r × g do not depend on how the source model
happens to scale its channels, so neither does the result.
"""

import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.formats.tflite.format_data import copy_without_encoding
from workbench.graph import Network, Op, Tensor
from workbench.transforms.quantize.calibration import Calibration, ChannelValues, Statistics
from workbench.transforms.quantize.channel_factors import round_factors
from workbench.transforms.quantize.channel_links import (
    JOINING_OPS,
    ChannelLinks,
    DisjointSets,
    find_channel_links,
)
from workbench.transforms.quantize.op_constraints import WEIGHTED_OPS
from workbench.transforms.quantize.weights import (
    get_input_channels,
    get_weighted_operands,
    to_channel_rows,
)

_EXPONENTS = (0.5, 0.75)  # the values of a to try
# A channel whose r × g is below this fraction of the largest may be nearly inactive on the
# samples by chance. It is not amplified further, which leaves it headroom.
_MIN_IMPORTANCE = 1 / 4
_MIN_ACTIVITY = 0.01  # the gain through a channel that was never active
_RELU6_MAGNITUDE_LIMIT = 4.0  # below 6, as a margin for inputs beyond the samples
_OFFSETS = 2.0 ** np.array([0, -1, 1, -2, 2, -3, 3, -4, 4, -6, 6, -8, 8])


class GroupFactors(NamedTuple):
    """The factors for a group of linked tensors, and the noise reduction that they predict."""

    factors: ChannelValues
    gain_db: float


class _WeightNoiseTerms(NamedTuple):
    """What the rounding noise of one op's weights depends on."""

    peaks: np.ndarray  # [output channel, input channel]: the largest weight times the output's gain
    powers: np.ndarray  # [input channel]: the mean square, times the number of taps
    data: Tensor


def compute_group_factors(network: Network, calibration: Calibration) -> list[GroupFactors]:
    """Return the best factors for each group of linked tensors, from the fitting statistics."""
    links = find_channel_links(network, calibration.statistics)
    statistics = calibration.fitting_statistics
    if not (links.weighted_ops and statistics.keys() >= links.variables.keys()):
        return []
    # The limits keep the float function, so they cover all samples.
    peaks = _gather_magnitudes(links, links.clamped_tensors, calibration.statistics)
    is_fixed = links.is_fixed | (peaks > _RELU6_MAGNITUDE_LIMIT)
    with np.errstate(all="ignore"):
        solver = _FactorSolver(network, links, statistics, is_fixed, _RELU6_MAGNITUDE_LIMIT / peaks)
        return [solver.solve_group(tensors) for tensors in _group_tensors(links, is_fixed)]


def apply_factors(network: Network, factors: ChannelValues) -> Network:
    """Return `network` with constants that multiply its activations by `factors`.

    The result shares its activations with `network`, so that their statistics still apply.
    """
    graph = network.main
    tensors, ops = list(graph.tensors), []
    for op in graph.ops:
        inputs = list(op.inputs)
        for position, multipliers in _compute_constant_multipliers(op, factors).items():
            constant = inputs[position]
            assert constant is not None
            data = (constant.data * multipliers).astype(np.float32)
            inputs[position] = scaled = replace(copy_without_encoding(constant), data=data)
            tensors.append(scaled)
        ops.append(replace(op, inputs=inputs))
    return replace(network, graphs=[replace(graph, tensors=tensors, ops=ops), *network.graphs[1:]])


def _compute_constant_multipliers(op: Op, factors: ChannelValues) -> dict[int, np.ndarray]:
    """Return what to multiply the constant inputs of `op` by, keyed by position."""
    output_factors = factors.get(op.outputs[0]) if op.outputs else None
    if op.type in JOINING_OPS and output_factors is not None:
        return {i: output_factors for i, t in enumerate(op.inputs) if t and t.is_constant}
    if op.type not in WEIGHTED_OPS or op.is_custom:
        return {}
    (data, weights, bias), layout = get_weighted_operands(op), WEIGHTED_OPS[op.type]
    multipliers = {}
    if output_factors is not None:
        multipliers[1] = output_factors.reshape(-1, *[1] * (len(weights.shape) - 1 - layout.axis))
        if bias and bias.size:
            multipliers[layout.bias] = output_factors
    if data in factors:
        input_factors = factors[data][get_input_channels(op, factors[data].size)]
        multipliers[1] = multipliers.get(1, 1) / input_factors
    return multipliers


def _gather_magnitudes(
    links: ChannelLinks, tensors: list[Tensor], statistics: Statistics
) -> np.ndarray:
    """Return the largest magnitude that each variable has in `tensors`."""
    magnitudes = np.zeros(links.is_fixed.size)
    for tensor in tensors:
        np.maximum.at(magnitudes, links.variables[tensor], statistics[tensor].magnitude)
    return magnitudes


def _group_tensors(links: ChannelLinks, is_fixed: np.ndarray) -> list[list[Tensor]]:
    """Partition the tensors that have a free variable, so that no two parts share one."""
    sets = DisjointSets(is_fixed.size)
    free_variables = {t: items[~is_fixed[items]] for t, items in links.variables.items()}
    free_variables = {tensor: items for tensor, items in free_variables.items() if items.size}
    for items in free_variables.values():
        sets.merge(items, items.min(keepdims=True))
    groups = defaultdict(list)
    for tensor, items in free_variables.items():
        groups[sets.find_roots(items[:1]).item()].append(tensor)
    return list(groups.values())


class _FactorSolver:
    """Chooses factors by a first-order model of the rounding noise that reaches the outputs."""

    def __init__(
        self,
        network: Network,
        links: ChannelLinks,
        statistics: Statistics,
        is_fixed: np.ndarray,
        max_factors: np.ndarray,
    ) -> None:
        self._links, self._statistics = links, statistics
        self._is_fixed, self._max_factors = is_fixed, max_factors
        self._consumers = network.main.get_consumers()
        # A tensor that only a ReLU reads is quantized with the range of that ReLU's result.
        self._rounded_tensors = {
            tensor
            for tensor in links.variables
            if [op.type for op in self._consumers[tensor]] not in (["RELU"], ["RELU6"])
        }
        self._magnitudes = _gather_magnitudes(links, list(self._rounded_tensors), statistics)
        self._power_gains = np.zeros(is_fixed.size)
        self._weight_terms: dict[Op, _WeightNoiseTerms] = {}
        for op in reversed(links.weighted_ops):
            self._propagate_gains(op)

    def _get_power_gains(self, variables: np.ndarray) -> np.ndarray:
        """Return the squared gains. Channels that no weighted op reads count equally."""
        gains = self._power_gains[variables]
        return gains if gains.any() else np.ones(variables.size)

    def _propagate_gains(self, op: Op) -> None:
        """Add the gains from the input channels of `op`, given those from its output channels."""
        (data, weights, _), output = get_weighted_operands(op), op.outputs[0]
        gains = self._get_power_gains(self._links.variables[output])
        if not (channels := self._statistics[output]).low.any():  # errors pass only while active
            gains = gains * np.fmax(channels.mean**2 / channels.mean_square, _MIN_ACTIVITY)
        variables = self._links.variables[data]
        rows = np.abs(to_channel_rows(op, np.asarray(weights.data))) * np.sqrt(gains)[:, None]
        indices = np.broadcast_to(np.asarray(get_input_channels(op, variables.size)), weights.shape)
        indices = to_channel_rows(op, indices)
        channel_gains = np.bincount(indices.ravel(), rows.ravel() ** 2, variables.size)
        np.add.at(self._power_gains, variables, channel_gains)
        # The scale of a depthwise filter follows its factor, so its rounding does not change.
        if op.type != "DEPTHWISE_CONV_2D":
            peaks = np.zeros((len(rows), variables.size))
            np.maximum.at(peaks, (np.arange(len(rows))[:, None], indices), rows)
            powers = self._statistics[data].mean_square * rows.shape[1] / variables.size
            self._weight_terms[op] = _WeightNoiseTerms(peaks, powers, data)

    def solve_group(self, tensors: list[Tensor]) -> GroupFactors:
        items = [self._links.variables[tensor] for tensor in tensors]
        variables = np.unique(np.concatenate(items))
        positions = dict(zip(tensors, (np.searchsorted(variables, i) for i in items), strict=True))
        gains = np.sqrt(self._get_power_gains(variables))
        is_fixed, max_factors = self._is_fixed[variables], self._max_factors[variables]
        is_constrained = is_fixed.any() or np.isfinite(max_factors).any()
        factors = np.ones(variables.size)
        noise = original_noise = self._predict_noise(factors, gains, positions)
        for exponent in _EXPONENTS:
            unconstrained = _balance_channels(self._magnitudes[variables], gains, exponent)
            for offset in _OFFSETS if is_constrained else _OFFSETS[:1]:
                candidate = round_factors(np.minimum(unconstrained * offset, max_factors))
                candidate[is_fixed] = 1
                if (new_noise := self._predict_noise(candidate, gains, positions)) < 0.98 * noise:
                    factors, noise = candidate, new_noise
        gain_db = 10 * math.log10(original_noise / noise) if 0 < noise < math.inf else 0.0
        return GroupFactors({t: factors[indices] for t, indices in positions.items()}, gain_db)

    def _predict_noise(
        self, factors: np.ndarray, gains: np.ndarray, positions: dict[Tensor, np.ndarray]
    ) -> float:
        """Return the relative noise power from rounding a group and its consumers' weights."""
        noise = 0.0
        for tensor, indices in positions.items():
            channels, scaling = self._statistics[tensor], factors[indices]
            consumers = self._consumers[tensor]
            if tensor in self._rounded_tensors:
                scale = (np.max(channels.high * scaling) - np.min(channels.low * scaling)) / 255
                share = max((_get_noise_share(op, tensor) for op in consumers), default=0)
                noise += share * scale**2 * np.sum((gains[indices] / scaling) ** 2)
            for terms in filter(None, map(self._weight_terms.get, consumers)):
                scales = (terms.peaks / scaling).max(axis=1) / 127
                noise += (scales @ scales) * (terms.powers @ scaling**2)
        return float(noise)


def _get_noise_share(op: Op, tensor: Tensor) -> float:
    """Return the fraction of the noise power of `tensor` that remains after `op`."""
    is_average = op.type in ("MEAN", "AVERAGE_POOL_2D")
    return op.outputs[0].size / max(tensor.size, 1) if is_average else 1.0


def _balance_channels(magnitudes: np.ndarray, gains: np.ndarray, exponent: float) -> np.ndarray:
    """Return the factors g^(1-a) / r^a, for a = `exponent`, with a median of 1."""
    importances = magnitudes * gains
    importances = np.maximum(importances, _MIN_IMPORTANCE * importances.max())
    magnitudes = np.where(gains > 0, importances / gains, magnitudes)
    factors = importances ** (1 - exponent) / magnitudes
    is_defined = np.isfinite(factors) & (factors > 0)
    return (
        np.where(is_defined, factors / np.median(factors[is_defined]), 1)
        if is_defined.any()
        else np.ones(factors.size)
    )
