"""Calibration: statistics of each float tensor, from one pass over a stream of samples."""

import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from workbench.graph import Network, Tensor
from workbench.runtime.interpreter import Interpreter
from workbench.utils.progress import track_progress

Range = tuple[float, float]
Ranges = dict[Tensor, Range]
Arrays = list[np.ndarray]
ChannelValues = Mapping[Tensor, np.ndarray]  # one value for each index of a tensor's last axis

_MIN_RETAINED_COUNT, _MAX_RETAINED_COUNT = 16, 256
# The activations of all retained samples. This bounds their memory and the time to run them.
_MAX_RETAINED_ELEMENTS = 1 << 27
_MAX_HELD_OUT_COUNT = 32
MIN_VALIDATION_SAMPLE_COUNT = 30  # of which 8 are held out; an SNR from fewer varies too much


class ChannelStatistics(NamedTuple):
    """The statistics of a tensor along its last axis. `low` and `high` include zero."""

    low: np.ndarray
    high: np.ndarray
    total: np.ndarray
    square_total: np.ndarray
    row_count: int

    @classmethod
    @np.errstate(all="ignore")
    def from_values(cls, values: np.ndarray) -> ChannelStatistics:
        rows = values.reshape(-1, values.shape[-1] if values.ndim else 1)
        # NumPy reduces long rows much faster, so the outermost axis goes first.
        outer_size = next((size for size in values.shape[:-1] if size > 1), 1)
        blocks = rows.reshape(outer_size, -1, rows.shape[1])
        return cls(
            blocks.min(axis=0).min(axis=0, initial=0),
            blocks.max(axis=0).max(axis=0, initial=0),
            blocks.sum(axis=0).sum(axis=0, dtype=np.float64),
            np.einsum("ijk,ijk->jk", blocks, blocks).sum(axis=0, dtype=np.float64),
            len(rows),
        )

    @np.errstate(all="ignore")
    def merge(self, other: ChannelStatistics) -> ChannelStatistics:
        """Combine two statistics. If the last axis is dynamic, the result has one channel."""
        if self.low.size != other.low.size:
            return self._merge_channels().merge(other._merge_channels())
        return ChannelStatistics(
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.total + other.total,
            self.square_total + other.square_total,
            self.row_count + other.row_count,
        )

    def _merge_channels(self) -> ChannelStatistics:
        return ChannelStatistics(
            self.low.min(keepdims=True),
            self.high.max(keepdims=True),
            self.total.sum(keepdims=True),
            self.square_total.sum(keepdims=True),
            self.row_count * self.low.size,
        )

    @property
    def mean(self) -> np.ndarray:
        return self.total / self.row_count

    @property
    def mean_square(self) -> np.ndarray:
        return self.square_total / self.row_count

    @property
    def magnitude(self) -> np.ndarray:
        return np.maximum(-self.low, self.high).astype(np.float64)


Statistics = dict[Tensor, ChannelStatistics]


@dataclass(frozen=True)
class Calibration:
    """What remains of the samples after one pass.

    Attributes:
        statistics: Of all samples. A value is NaN or infinite if one in the tensor was.
        fitting_statistics: Of the samples that are not in `held_out_samples`.
        retained_samples: A seeded uniform choice of the samples, in random order.
        held_out_samples: The first of `retained_samples`. Empty if there is only one sample.
        sample_count: The number of all samples.
    """

    statistics: Statistics
    fitting_statistics: Statistics
    retained_samples: list[Arrays]
    held_out_samples: list[Arrays]
    sample_count: int


@dataclass(frozen=True)
class CalibratedNetwork:
    """A float network, with all that is needed to quantize it.

    Attributes:
        network: The network. Its constants include `factors`.
        ranges: The range of each float activation, which includes zero.
        factors: For each equalized activation, its channels' ratios to those of the source model.
        means: Channel means of activations. Each weighted op that reads one gets a corrected bias.
    """

    network: Network
    ranges: Ranges
    factors: ChannelValues = field(default_factory=dict)
    means: ChannelValues = field(default_factory=dict)


def calibrate(network: Network, samples: Iterable[Arrays], min_retained: int = 0) -> Calibration:
    """Run each of the non-empty `samples` once, in memory that does not grow with their number."""
    capture = create_capture_function(network)
    statistics: Statistics = {}

    def add_sample(arrays: Arrays) -> None:
        for tensor, values in capture(arrays).items():
            new = ChannelStatistics.from_values(values)
            statistics[tensor] = statistics[tensor].merge(new) if tensor in statistics else new

    stream = iter(samples)
    first = next(stream)
    element_count = sum(array.size for array in (*first, *capture(first).values()))
    capacity = min(_MAX_RETAINED_ELEMENTS // max(element_count, 1), _MAX_RETAINED_COUNT)
    capacity = max(capacity, _MIN_RETAINED_COUNT, min_retained)
    # Reservoir sampling. A sample is added to the statistics once it cannot be held out.
    rng, retained, sample_count = random.Random(0), list[Arrays](), 0
    for sample_count, arrays in enumerate(chain([first], stream), 1):
        index = sample_count - 1 if sample_count <= capacity else rng.randrange(sample_count)
        if sample_count > capacity:
            add_sample(retained[index] if index < capacity else arrays)
        if index < capacity:
            retained[index : index + 1] = [[array.copy() for array in arrays]]
    rng.shuffle(retained)
    held_out_count = min((sample_count + 2) // 4, _MAX_HELD_OUT_COUNT, len(retained))
    fitting_statistics: Statistics = {}
    for index in track_progress(range(len(retained))[::-1], "Calibrating"):
        if index < held_out_count and not fitting_statistics:
            fitting_statistics = dict(statistics)
        add_sample(retained[index])
    return Calibration(
        statistics, fitting_statistics, retained, retained[:held_out_count], sample_count
    )


def create_capture_function(network: Network) -> Callable[[Arrays], dict[Tensor, np.ndarray]]:
    """Return a function that runs one sample from the initial state, and returns its floats."""
    interpreter = Interpreter(network)

    def capture(arrays: Arrays) -> dict[Tensor, np.ndarray]:
        interpreter.reset()
        captured = interpreter.capture(arrays).items()
        return {t: values for t, values in captured if t.dtype == np.float32 and values.size}

    return capture


def compute_ranges(statistics: Statistics, factors: ChannelValues) -> Ranges:
    """Return the minimum and maximum of each tensor, with its channels multiplied by `factors`."""
    return {
        tensor: (
            float(np.min(channels.low * factors.get(tensor, 1))),
            float(np.max(channels.high * factors.get(tensor, 1))),
        )
        for tensor, channels in statistics.items()
    }


def get_range(tensor: Tensor, ranges: Ranges) -> Range:
    """Return the range of a float constant, or the calibrated one. Both include zero."""
    if tensor.data is not None and tensor.dtype == np.float32:
        return float(tensor.data.min(initial=0)), float(tensor.data.max(initial=0))
    return ranges.get(tensor, (0.0, 0.0))
