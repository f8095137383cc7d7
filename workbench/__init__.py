"""Workbench: see, run, fit and check neural networks for small devices."""

import os
from importlib import import_module  # noqa: TID251 - each is also imported for type checking
from typing import TYPE_CHECKING, Any

from workbench import limits, plugins  # noqa: F401 - importing `plugins` registers them
from workbench.errors import (
    BudgetError,
    InputError,
    InvalidModelError,
    LimitError,
    ModelFileError,
    RemoteError,
    UnpredictableError,
    UnsupportedError,
    WorkbenchError,
)
from workbench.utils.gc_utils import disable_gc
from workbench.version import VERSION

if TYPE_CHECKING:
    from workbench import ops
    from workbench.analysis.compare import compare
    from workbench.analysis.tasks.predictions import Detections, Keypoints, Segmentation
    from workbench.api.builder import Builder
    from workbench.api.compare_models import compare_models
    from workbench.api.loading import load, load_program
    from workbench.api.model import Model
    from workbench.api.program import Program
    from workbench.backends.npu.cascade import Cascade
    from workbench.data.audio.clips import Audio
    from workbench.graph import Quantization
    from workbench.runtime.custom import CustomOp, Resolver
    from workbench.sources.loader import sample_pictures
    from workbench.targets.target import Target

__version__ = VERSION

# onnxruntime uploads model names and hashes unless this is set before its import. Worker
# processes inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# These load on first use, so that `%load_ext workbench` and `workbench --help` need no NumPy.
_LAZY_EXPORTS = {
    "Audio": "data.audio.clips",
    "Builder": "api.builder",
    "Cascade": "backends.npu.cascade",
    "CustomOp": "runtime.custom",
    "Detections": "analysis.tasks.predictions",
    "Keypoints": "analysis.tasks.predictions",
    "Model": "api.model",
    "Program": "api.program",
    "Quantization": "graph",
    "Resolver": "runtime.custom",
    "Segmentation": "analysis.tasks.predictions",
    "Target": "targets.target",
    "compare": "analysis.compare",
    "compare_models": "api.compare_models",
    "load": "api.loading",
    "load_program": "api.loading",
    "sample_pictures": "sources.loader",
}

__all__ = [
    "Audio",
    "BudgetError",
    "Builder",
    "Cascade",
    "CustomOp",
    "Detections",
    "InputError",
    "InvalidModelError",
    "Keypoints",
    "LimitError",
    "Model",
    "ModelFileError",
    "Program",
    "Quantization",
    "RemoteError",
    "Resolver",
    "Segmentation",
    "Target",
    "UnpredictableError",
    "UnsupportedError",
    "WorkbenchError",
    "compare",
    "compare_models",
    "limits",
    "load",
    "load_program",
    "ops",
    "sample_pictures",
]


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("workbench.ops")
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    with disable_gc():
        globals()[name] = getattr(import_module(f"workbench.{_LAZY_EXPORTS[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    """Register the magics. IPython calls this for `%load_ext workbench`."""
    from workbench_jupyter.magics import register_magics

    register_magics(shell)
