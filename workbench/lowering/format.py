"""The interface that a model file format implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from workbench.errors import UnsupportedError
from workbench.graph import Graph, Network, Op
from workbench.graph.op_traits import OpTraits

if TYPE_CHECKING:
    from workbench.lowering.context import LoweringContext

# Returns one Operand or LazyTranspose per output of the op: alone, or in a list.
Lowering = Callable[["LoweringContext"], Any]
# The model file's directory, or a function that downloads a file by its path relative to that.
ExternalDataLocator = Path | Callable[[str], Path] | None


class OpGroup(NamedTuple):
    """A fusion group: `members` are lowered together as `op`. An unfused op is its only member."""

    op: Op
    members: tuple[Op, ...]


class Format(ABC):
    """Reads a kind of model file and lowers its ops. Register an instance in `FORMATS`.

    The registered name is the `format` of its networks, and the extension of its files.

    Attributes:
        is_channels_first: True if images are NCHW, False if they are NHWC.
        runs_on_tflm: True if tflite-micro and LiteRT run its files, which is what an exact arena
            size, `shrink`, `quantize` and `export_c` require.
        has_placeholder_shapes: True if its converters write 1 for sizes that they did not infer.
        keeps_names_when_quantized: True if its quantizers change ops but keep tensor names.
        has_float_fallback: True if a quantized op without an integer kernel is lowered as
            dequantize, float op, quantize, even for a backend that uses integer kernels.
        label_storage: Where its files hold class labels, or None if they cannot.
    """

    is_channels_first: ClassVar[bool] = False
    runs_on_tflm: ClassVar[bool] = False
    has_placeholder_shapes: ClassVar[bool] = False
    keeps_names_when_quantized: ClassVar[bool] = False
    has_float_fallback: ClassVar[bool] = False
    label_storage: ClassVar[Literal["attachments", "metadata"] | None] = None

    @abstractmethod
    def matches(self, header: bytes) -> bool:
        """Return whether a file that starts with `header`, up to 4,096 bytes, has this format."""

    @abstractmethod
    def read(self, data: bytes, locator: ExternalDataLocator) -> Network:
        """Parse a file, checking its indices, buffers and limits.

        Args:
            data: The content of the file.
            locator: Where to find the external data that the file refers to.

        Returns:
            The model graph, with ops in execution order.

        Raises:
            ModelFileError: The file is damaged or truncated.
            InvalidModelError: The graph breaks a structural rule.
        """

    def can_write(self, network: Network) -> bool:
        """Return whether `write` takes `network`, which may have another format."""
        return False

    def write(self, network: Network) -> bytes:
        """Return `network` as a file of this format.

        Raises:
            UnsupportedError: The format cannot represent `network`.
        """
        raise UnsupportedError(f"Workbench does not write .{network.format} files.")

    @abstractmethod
    def get_lowering(self, op: Op) -> Lowering | None:
        """Return the function that lowers `op` to core ops, or None if there is none."""

    def get_op_traits(self, op: Op) -> OpTraits:
        """Return the semantics of `op` that analyses and views depend on."""
        return OpTraits()

    def get_op_groups(self, network: Network, graph: Graph) -> Sequence[OpGroup]:
        """Partition the ops of `graph` into the groups that are lowered together, in order."""
        return [OpGroup(op, (op,)) for op in graph.ops]

    def remap_interface(  # noqa: B027
        self,
        source: Network,
        subgraph: Network,
        input_origins: Sequence[int | None],
        output_origins: Sequence[int | None],
    ) -> None:
        """Correct what `subgraph`, which was cut from `source`, still says of the whole model.

        Args:
            source: The whole model.
            subgraph: The network to modify.
            input_origins: For each input of `subgraph`, its position in `source`, or None.
            output_origins: For each output, the position of the one that has its classes, or None.
        """

    def validate(self, network: Network) -> None:  # noqa: B027
        """Check the format's own rules, beyond those that lowering checks.

        Raises:
            InvalidModelError: An op breaks a rule.
        """
