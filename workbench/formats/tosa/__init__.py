"""TOSA 1.0 and the 1.1 draft, as .tosa flatbuffers.

Loading a file of another format calls `matches`, so the other methods import their modules lazily.
"""

from collections.abc import Sequence
from weakref import WeakSet

from workbench.errors import UnsupportedError
from workbench.formats.tosa.format_data import TosaNetworkData
from workbench.formats.tosa.op_traits import get_op_traits
from workbench.graph import Graph, Network, Op
from workbench.graph.op_traits import OpTraits
from workbench.lowering.format import ExternalDataLocator, Format, Lowering, OpGroup


class Tosa(Format):
    def __init__(self) -> None:
        self._validated_networks: WeakSet[Network] = WeakSet()  # networks are immutable

    def matches(self, header: bytes) -> bool:
        return header[4:8] == b"TOSA"

    def read(self, data: bytes, locator: ExternalDataLocator) -> Network:
        from workbench.formats.tosa.reader import read_tosa

        return read_tosa(data)

    def can_write(self, network: Network) -> bool:
        return isinstance(network.format_data, TosaNetworkData)

    def write(self, network: Network) -> bytes:
        """Return the file that `network` was read from. There is no TOSA serializer."""
        if isinstance(network.format_data, TosaNetworkData):
            return network.format_data.source_bytes
        raise UnsupportedError(f"Workbench cannot convert a .{network.format} model to .tosa.")

    def remap_interface(
        self,
        source: Network,
        subgraph: Network,
        input_origins: Sequence[int | None],
        output_origins: Sequence[int | None],
    ) -> None:
        from workbench.formats.tosa.variables import link_variables

        subgraph.format_data = None  # the source's bytes
        link_variables(subgraph.graphs)

    def get_op_traits(self, op: Op) -> OpTraits:
        return get_op_traits(op)

    def get_lowering(self, op: Op) -> Lowering | None:
        from workbench.formats.tosa.lowerings import LOWERINGS, lower_op_group

        return lower_op_group if op.type in LOWERINGS and not op.is_custom else None

    def get_op_groups(self, network: Network, graph: Graph) -> Sequence[OpGroup]:
        from workbench.formats.tosa.fusion import find_op_groups

        return find_op_groups(graph)

    def validate(self, network: Network) -> None:
        from workbench.formats.tosa.validation import validate_network

        if network not in self._validated_networks:
            validate_network(network)
            self._validated_networks.add(network)


FORMAT = Tosa()
