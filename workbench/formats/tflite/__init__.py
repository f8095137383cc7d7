"""The TensorFlow Lite format."""

from collections.abc import Callable, Sequence
from functools import cached_property

from workbench.formats.tflite.op_traits import get_op_traits
from workbench.graph import Network, Op
from workbench.graph.op_traits import OpTraits
from workbench.lowering.format import ExternalDataLocator, Format, Lowering


class TfliteFormat(Format):
    """Imports its modules on first use, because loading a file of any format calls `matches`."""

    runs_on_tflm = True
    has_placeholder_shapes = True
    label_storage = "attachments"

    def matches(self, header: bytes) -> bool:
        return header[4:8] == b"TFL3"

    def can_write(self, network: Network) -> bool:
        return network.format == "tflite"

    def read(self, data: bytes, locator: ExternalDataLocator) -> Network:
        from workbench.formats.tflite.reader import read_network

        return read_network(data, locator)

    def write(self, network: Network) -> bytes:
        from workbench.formats.tflite.writer import write_network

        return write_network(network)

    def remap_interface(
        self,
        source: Network,
        subgraph: Network,
        input_origins: Sequence[int | None],
        output_origins: Sequence[int | None],
    ) -> None:
        from workbench.formats.tflite.metadata import remap_metadata

        remap_metadata(source, subgraph, input_origins, output_origins)

    def get_op_traits(self, op: Op) -> OpTraits:
        return get_op_traits(op)

    def get_lowering(self, op: Op) -> Lowering | None:
        return self._find_lowering(op)

    @cached_property
    def _find_lowering(self) -> Callable[[Op], Lowering | None]:
        """The lookup function, cached so that no import statement runs per op."""
        from workbench.formats.tflite.lowerings import find_lowering

        return find_lowering


FORMAT = TfliteFormat()
