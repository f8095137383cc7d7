"""Whether an output can be ranked as class scores."""

from workbench.analysis.tasks.decoder import Decoder
from workbench.analysis.tasks.output_layout import OutputSpec
from workbench.graph import Graph, Network
from workbench.graph.op_traits import OpFamily
from workbench.graph.tensor import format_shape
from workbench.lowering.registry import FORMATS
from workbench.utils.messages import format_option

_LAYER_FAMILIES = (OpFamily.DENSE, OpFamily.CONVOLUTION)


def find_ranking_problem(
    network: Network, graph: Graph, decoder: Decoder, position: int, shape: tuple[int, ...]
) -> str | None:
    """Return why output `position`, of this run's `shape`, is not class scores, or None.

    A vector of a model with no known task can be logits, so it is ranked unless the graph shows
    that it is something else. The message names the call to use instead.
    """
    if decoder.task == "classification":
        return None
    if decoder.task or decoder.function:
        return (
            f"Output {position} is not class scores. {decoder.describe_usage()} "
            "%run_model and `workbench run` show the same."
        )
    spec = next((s for s in decoder.layout.outputs if s.position == position), None)
    content = _describe_content(network, graph, decoder, spec._replace(shape=shape)) if spec else ""
    if not content:
        return None
    return (
        f"Output {position} ({format_shape(shape)}) is {content}, not class scores. "
        f"{decoder.describe_usage()} To rank it anyway, pass "
        f"{format_option('task', 'classification')}."
    )


def find_output_ambiguity(decoder: Decoder) -> str | None:
    """Return why the first of an image model's vectors is not ranked by default, or None.

    Several vectors with no activation and no labels are as often landmarks as logits.
    """
    specs = decoder.layout.outputs
    has_evidence = decoder.task or decoder.labels or not decoder.layout.input_size
    if has_evidence or len(specs) < 2 or specs[0].activation or specs[0].has_probability_range:
        return None
    if any(spec.vector_length is None for spec in specs):
        return None
    return (
        f"The outputs ({decoder.layout.format_shapes()}) may be coordinates, not class scores. "
        f"{decoder.describe_usage()} To rank the first anyway, pass "
        f"{format_option('task', 'classification')}."
    )


def _describe_content(network: Network, graph: Graph, decoder: Decoder, spec: OutputSpec) -> str:
    """Return what `spec` holds if it cannot be class scores, else ""."""
    if spec.activation == "argmax":
        return "indices"
    matrices = [s for s in decoder.layout.outputs if len(s.shape) == 3 and s.vector_length is None]
    if len(spec.shape) == 3 and any(
        other.position != spec.position and other.shape[:2] == spec.shape[:2] for other in matrices
    ):
        return "a row for each anchor"
    if spec.vector_length is None:
        # The classes of each step of a sequence are ranked row by row.
        is_matrix = len([size for size in spec.shape[1:] if size != 1]) == 2
        has_image = any(
            len(tensor.shape) == 4 and 1 not in tensor.shape[2:3] for tensor in graph.inputs[:1]
        )
        if not is_matrix or (has_image and spec.activation != "softmax"):
            return "a feature map or a matrix"
    if spec.activation == "softmax":
        return ""
    if spec.vector_length == 1 and spec.activation != "sigmoid" and not spec.has_probability_range:
        return "a single value"
    get_traits = FORMATS[network.format].get_op_traits
    layers = [op for op in graph.ops if get_traits(op).family in _LAYER_FAMILIES]
    if not layers:
        return "audio features" if any(op.type.startswith("Signal") for op in graph.ops) else ""
    narrowest = min(tensor.size for op in layers for tensor in (op.operands[0], op.outputs[0]))
    if (
        graph.inputs
        and spec.shape == graph.inputs[0].shape
        and 2 * narrowest <= graph.inputs[0].size
    ):
        return "a signal like the input, as from an autoencoder"
    return ""
