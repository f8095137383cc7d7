"""Registers the built-in formats, backends, accelerator ops, samples and front ends.

Lower layers find these by name in a registry, so none imports a layer above it. Each is imported on
first use, so that `workbench --help` and `%load_ext workbench` need no NumPy.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.backends import BACKENDS
from workbench.data.audio import MODEL_SERVICES
from workbench.lowering.registry import ACCELERATOR_OPS, FORMATS
from workbench.sources import SAMPLE_BUILDERS
from workbench.utils.display import FRONT_ENDS

if TYPE_CHECKING:
    from workbench.backends.base import Backend
    from workbench.lowering.format import Format, Lowering


@FORMATS.register_loader("tflite")
def _load_tflite_format() -> "Format":
    from workbench.formats.tflite import FORMAT

    return FORMAT


@FORMATS.register_loader("tosa")
def _load_tosa_format() -> "Format":
    from workbench.formats.tosa import FORMAT

    return FORMAT


@FORMATS.register_loader("onnx")
def _load_onnx_format() -> "Format":
    from workbench.formats.onnx import FORMAT

    return FORMAT


@BACKENDS.register_loader("cpu")
def _load_cpu_backend() -> "Backend":
    from workbench.backends.cpu import BACKEND

    return BACKEND


@BACKENDS.register_loader("reference")
def _load_reference_backend() -> "Backend":
    from workbench.backends.reference import BACKEND

    return BACKEND


@BACKENDS.register_loader("npu")
def _load_npu_backend() -> "Backend":
    from workbench.backends.npu import BACKEND

    return BACKEND


@BACKENDS.register_loader("cortex-m")
def _load_cortex_m_backend() -> "Backend":
    from workbench.backends.cortex_m.backend import BACKEND

    return BACKEND


@BACKENDS.register_loader("onnxruntime")
def _load_onnxruntime_backend() -> "Backend":
    from workbench.backends.onnxruntime import BACKEND

    return BACKEND


@ACCELERATOR_OPS.register_loader("ethos-u")
def _load_ethos_u_lowering() -> "Lowering":
    from workbench.backends.npu.precompiled.lowering import lower_ethos_u

    return lower_ethos_u


@FRONT_ENDS.register_loader("html")
def _load_html_renderer() -> Callable[..., Any]:
    from workbench.views.html import to_html

    return to_html


@FRONT_ENDS.register_loader("warning")
def _load_warning_display() -> Callable[..., Any]:
    from workbench_jupyter.notes import display_warning

    return display_warning


@FRONT_ENDS.register_loader("explorer")
def _load_explorer() -> Callable[..., Any]:
    from workbench_jupyter.widgets.explore import Explorer

    return Explorer


@MODEL_SERVICES.register_loader("load")
def _load_model_loader() -> Callable[[Any], Any]:
    from workbench.api.loading import load

    return load


@MODEL_SERVICES.register_loader("create_runner")
def _load_runner_factory() -> Callable[[Any], Any]:
    from workbench.runtime.interpreter import Interpreter

    return lambda network: Interpreter(network, "reference").run


def _build_mobilenet_v2(name: str) -> Path:
    from workbench.samples.mobilenet_v2 import get_sample_path

    return get_sample_path(name)


SAMPLE_BUILDERS.register("imagenet_mobilenet_v2.tflite", _build_mobilenet_v2)
SAMPLE_BUILDERS.register("imagenet_mobilenet_v2_float.tflite", _build_mobilenet_v2)
