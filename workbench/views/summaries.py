"""Statistics and histograms of dequantized tensor values, as data for the script."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.graph import Tensor
from workbench.utils.formatting import shorten_text

BIN_COUNT = 32
MAX_LISTED_VALUES = 8  # larger tensors are summarized, not listed
SAMPLE_SIZE = 1 << 16
_BATCH_VALUE_COUNT = 1 << 19  # values

Summary = dict[str, Any]


def format_range(low: float, high: float) -> str:
    return f"{low:.4g} to {high:.4g}"


def summarize_tensors(arrays: Mapping[Tensor, np.ndarray]) -> dict[Tensor, Summary]:
    """Summarize each tensor. Small ones of equal size are batched, as there may be thousands."""
    summaries: dict[Tensor, Summary] = {}
    by_size = defaultdict(list)
    for tensor, values in arrays.items():
        if values.size <= MAX_LISTED_VALUES or not np.can_cast(values.dtype, np.float64):
            summaries[tensor] = _list_values(values)
        elif values.size <= SAMPLE_SIZE:
            by_size[values.size].append(tensor)
        else:
            [summaries[tensor]] = _summarize_rows(_sample_real_values(tensor, values)[None])
            sampled = f"{SAMPLE_SIZE:,} of {values.size:,} values, and the extremes"
            summaries[tensor]["facts"]["sampled"] = sampled
    for size, tensors in by_size.items():
        for start in range(0, len(tensors), _BATCH_VALUE_COUNT // size):
            batch = tensors[start : start + _BATCH_VALUE_COUNT // size]
            rows = np.array(
                [tensor.dequantize(arrays[tensor]).ravel() for tensor in batch], np.float64
            )
            summaries.update(zip(batch, _summarize_rows(rows), strict=True))
    return summaries


def _list_values(values: np.ndarray) -> Summary:
    first = values.ravel()[:MAX_LISTED_VALUES].tolist()
    text = ", ".join([f"{x:.6g}" if isinstance(x, float) else str(x) for x in first])
    return {
        "facts": {
            "stored": shorten_text(text, 200) + " …" * (values.size > MAX_LISTED_VALUES)
            or "nothing"
        }
    }


def _summarize_rows(rows: np.ndarray) -> list[Summary]:
    count, size = rows.shape
    finite = np.isfinite(rows)
    counts = finite.sum(1)
    with np.errstate(all="ignore"):
        low, high = (
            rows.min(1, where=finite, initial=np.inf),
            rows.max(1, where=finite, initial=-np.inf),
        )
        peak = np.maximum(-low, high).clip(min=np.finfo(float).tiny)
        normalized = np.where(
            finite, rows / peak[:, None], 0
        )  # the largest doubles' squares overflow
        mean = normalized.sum(1) / counts
        variance = np.maximum(np.einsum("ij,ij->i", normalized, normalized) / counts - mean**2, 0)
        bins_per_unit = BIN_COUNT / np.where(high > low, high / peak - low / peak, 1)
        bins = (
            ((normalized - (low / peak)[:, None]) * bins_per_unit[:, None])
            .astype(np.intp)
            .clip(0, BIN_COUNT - 1)
        )
    indices = (bins + BIN_COUNT * np.arange(count)[:, None])[finite]
    histograms = np.bincount(indices, minlength=BIN_COUNT * count).reshape(count, BIN_COUNT)
    columns = (
        counts,
        low,
        high,
        mean * peak,
        np.sqrt(variance) * peak,
        (rows == 0).mean(1),
        histograms,
    )
    return [_make_summary(size, *row) for row in zip(*(c.tolist() for c in columns), strict=True)]


def _make_summary(
    size: int,
    finite: int,
    low: float,
    high: float,
    mean: float,
    std: float,
    zeros: float,
    histogram: list[int],
) -> Summary:
    facts = {"NaN or ∞": f"{size - finite:,} of {size:,}"} if finite < size else {}
    if not finite:
        return {"facts": facts}
    facts["values"] = format_range(low, high)
    facts["mean ± std"] = f"{mean:.3g} ± {std:.3g}"
    facts["zeros"] = f"{zeros:.1%}"
    return {"facts": facts, "histogram": histogram, "ends": [f"{low:.3g}", f"{high:.3g}"]}


def _sample_real_values(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    """Return a seeded sample of the dequantized `values`, and their extremes."""
    quantization = tensor.quantization if values.dtype.kind in "iu" else None
    axis = quantization.axis if quantization and quantization.per_channel else None
    others = tuple(other for other in range(values.ndim) if other != axis)
    extremes = [tensor.dequantize(end(values, others, keepdims=True)) for end in (np.min, np.max)]
    indices = np.random.default_rng(0).integers(values.size, size=SAMPLE_SIZE)
    sample = values.reshape(-1)[indices]
    if quantization:
        channels = 0 if axis is None else np.unravel_index(indices, values.shape)[axis]
        sample = (sample - quantization.zero_points[channels]) * quantization.scales[channels]
    return np.append(sample.astype(np.float64), [extremes[0].min(), extremes[1].max()])
