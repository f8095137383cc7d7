"""Conversion of a model of any format to .tflite. docs/convert.md describes the passes."""

import json
from pathlib import PurePath

from workbench.data.exporter_metadata import read_exporter_metadata
from workbench.data.labels import embed_labels, get_embedded_labels
from workbench.data.normalization import find_first_normalization
from workbench.errors import InputError, InvalidModelError, UnsupportedError
from workbench.formats.tflite.metadata import attach_metadata
from workbench.graph import Network, Tensor
from workbench.lowering.registry import FORMATS
from workbench.transforms.convert.importer import lower_model
from workbench.transforms.convert.interface import check_image_sizes, describe_implicit_choices
from workbench.transforms.convert.result import ConversionResult
from workbench.transforms.convert.translation import Counterpart, translate
from workbench.transforms.convert.verification import measure_errors
from workbench.utils.allocation import translate_memory_errors
from workbench.utils.gc_utils import disable_gc
from workbench.utils.messages import format_option_name

_DESCRIPTIONS = {
    "nhwc": "Converted by Workbench, with NHWC images.",
    "keep": "Converted by Workbench.",
}


def check_io_layout(io_layout: object) -> None:
    if not (isinstance(io_layout, str) and io_layout in _DESCRIPTIONS):
        name = format_option_name("io_layout")
        raise InputError(f'{name} must be "nhwc" or "keep", got {io_layout!r:.60}.')


@disable_gc()
def convert(source: Network, io_layout: str) -> ConversionResult:
    """Convert `source` at its current input shapes, and check the result against it.

    Raises:
        InputError: An image input has a dynamic size that is not set.
        InvalidModelError: An op of `source` breaks a rule.
        UnsupportedError: Some ops cannot be converted. The message names all of them.
    """
    with translate_memory_errors(source.name):
        check_image_sizes(source)
        FORMATS[source.format].validate(source)
        model = lower_model(source)
        translation = translate(model, io_layout)
        errors = measure_errors(model, translation)
    network = translation.network
    network.name, network.converted_from = f"{PurePath(source.name).stem}.tflite", source.name
    network.conversion_notes = tuple(describe_implicit_choices(source, network, io_layout))
    network.description, network.is_sample = _DESCRIPTIONS[io_layout], source.is_sample
    if settings := read_exporter_metadata(source):
        network.attachments["metadata.json"] = json.dumps(settings, default=str).encode()
    if normalization := find_first_normalization(source):
        network = attach_metadata(network, mean=normalization.mean, std=normalization.std)
    if labels := get_embedded_labels(source):
        network = embed_labels(network, labels)
    return ConversionResult(source, network, translation, errors)


@disable_gc()
def find_counterparts(network: Network, source: Network) -> dict[Tensor, Counterpart]:
    """Match the tensors of `network` to those of `source`, if it was converted from that.

    `source` is converted again and tensors are matched by name, so the file needs no table for
    this, and may have been saved, quantized or shrunk since.
    """
    io_layout = next((k for k, text in _DESCRIPTIONS.items() if network.description == text), None)
    if io_layout is None or FORMATS[source.format].runs_on_tflm:
        return {}
    try:
        counterparts = translate(lower_model(source), io_layout).counterparts
    except InvalidModelError, UnsupportedError:  # so `network` was made from another model
        return {}
    by_name = {(t.name, t.shape): counterpart for t, counterpart in counterparts.items()}
    return {
        tensor: by_name[tensor.name, tensor.shape]
        for tensor in network.main.tensors
        if (tensor.name, tensor.shape) in by_name
    }
