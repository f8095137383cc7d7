"""ONNX models, binary or in the text syntax. docs/onnx.md says what is covered."""

import re
from collections.abc import Sequence

from workbench.formats.onnx.op_traits import get_op_traits
from workbench.graph import Graph, Network, Op
from workbench.graph.op_traits import OpTraits
from workbench.lowering.format import ExternalDataLocator, Format, Lowering, OpGroup

# A binary file starts with the field ir_version, and a text file with a header or a graph.
_TEXT_SYNTAX = rb"(\xef\xbb\xbf)?(\s|#[^\n]*\n)*(<\s*\w+\s*:|\w+\s*\()"


class OnnxFormat(Format):
    """Imports its modules lazily: the onnxruntime backend needs only `exporter`."""

    is_channels_first = True
    keeps_names_when_quantized = True
    has_float_fallback = True
    label_storage = "metadata"

    def matches(self, header: bytes) -> bool:
        return header.startswith(b"\x08") or re.match(_TEXT_SYNTAX, header) is not None

    def can_write(self, network: Network) -> bool:
        return True

    def read(self, data: bytes, locator: ExternalDataLocator) -> Network:
        from workbench.formats.onnx.parsing import parse_model
        from workbench.formats.onnx.reader import read_model_proto
        from workbench.formats.onnx.type_inference import complete_types

        network = read_model_proto(parse_model(data), locator)
        complete_types(network)
        return network

    def write(self, network: Network) -> bytes:
        from workbench.formats.onnx.export import export_onnx

        return export_onnx(network)

    def get_op_traits(self, op: Op) -> OpTraits:
        return get_op_traits(op)

    def get_lowering(self, op: Op) -> Lowering | None:
        from workbench.formats.onnx.lowerings import get_lowering

        return get_lowering(op)

    def get_op_groups(self, network: Network, graph: Graph) -> Sequence[OpGroup]:
        from workbench.formats.onnx.fusion import find_op_groups

        return find_op_groups(graph)


FORMAT = OnnxFormat()
