"""The names and units of metrics, as summaries and views show them."""

import math

_FRACTION_NAMES = {
    "top_1": "top-1",
    "top_5": "top-5",
    "agreement": "agreement",
    "map": "mAP",
    "map_50": "mAP at IoU 0.5",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "miou": "mIoU",
    "pixel_accuracy": "pixel accuracy",
    "keypoint_error": "keypoint error",
    "pck": "PCK",
}
_DECIBEL_NAMES = {"snr_db": "SNR", "psnr_db": "PSNR"}
_OTHER_NAMES = {"mae": "mean absolute error", "max_error": "largest error"}
# The metrics that a summary and a table show. `Evaluation.metrics` has the others too.
MAIN_METRICS = _FRACTION_NAMES | _DECIBEL_NAMES | _OTHER_NAMES
FRACTION_KEYS = {*_FRACTION_NAMES, "ap", "ap_50", "iou", "matched"}
FRACTION_KEYS |= {f"agreement_{key}" for key in _FRACTION_NAMES}


def format_metric_name(key: str) -> str:
    if key.startswith("agreement_"):
        return f"agreement, {format_metric_name(key.removeprefix('agreement_'))}"
    return MAIN_METRICS.get(key, key)


def format_metric_title(key: str) -> str:
    name = format_metric_name(key)
    return name[:1].upper() + name[1:] if name[:2].islower() else name


def format_metric_value(key: str, value: float) -> str:
    if math.isnan(value):
        return "undefined"
    if key.removeprefix("agreement_") in _DECIBEL_NAMES:
        return f"{value:.1f} dB".replace("inf", "∞")
    return f"{value:.2%}" if key in FRACTION_KEYS else f"{value:.4g}"


def format_metrics(metrics: dict[str, float]) -> str:
    pairs = metrics.items()
    return ", ".join(f"{format_metric_name(k)} {format_metric_value(k, v)}" for k, v in pairs)


def format_metric_change(key: str, before: float, after: float) -> str:
    """Return a phrase such as "mAP -1.2 points"."""
    change = 0 if after == before else after - before
    if math.isnan(change):
        return f"{format_metric_name(key)} undefined"
    amount = f"{100 * change:+.1f} points" if key in FRACTION_KEYS else f"{change:+.3g}"
    return f"{format_metric_name(key)} {amount}" + " dB" * (key in _DECIBEL_NAMES)
