"""Parses binary or text ONNX into a ModelProto, with its local functions inlined."""

import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, helper, inliner, parser

from workbench import limits
from workbench.errors import InvalidModelError, ModelFileError, WorkbenchError, translate_exceptions

# For a text file that has a graph and no model header.
_DEFAULT_OPSETS = (helper.make_opsetid("", 21),)


def parse_model(data: bytes) -> ModelProto:
    model = _parse_binary(data) if data.startswith(b"\x08") else _parse_text(data)
    if not model.HasField("graph") or not model.opset_import:
        raise ModelFileError(
            "the file has no graph or no opset, so it is truncated. Download it again."
        )
    _sort_topologically(model.graph)
    return inline_functions(model)


def _sort_topologically(graph: GraphProto) -> None:
    """Sort the nodes topologically and stably. onnxruntime's tools append nodes out of order."""
    producers = {
        name: index for index, node in enumerate(graph.node) for name in node.output if name
    }
    dependencies = {
        index: {
            producers[name] for n in iterate_nodes([node]) for name in n.input if name in producers
        }
        for index, node in enumerate(graph.node)
    }
    if all(
        producer < index
        for index, node_dependencies in dependencies.items()
        for producer in node_dependencies
    ):
        return
    sorter, ready, ranks = (
        TopologicalSorter(dependencies),
        list[int](),
        dict[tuple[str, ...], int](),
    )
    with suppress(CycleError):  # the reader reports the cycle, with the node's name
        sorter.prepare()
        while ready := sorted([*ready, *sorter.get_ready()], reverse=True):
            ranks[tuple(graph.node[ready[-1]].output)] = len(ranks)
            sorter.done(ready.pop())
        graph.node.sort(key=lambda node: ranks[tuple(node.output)])


def _parse_binary(data: bytes) -> ModelProto:
    try:
        return ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelFileError("the ONNX file is damaged or truncated. Download it again.") from error


def _parse_text(data: bytes) -> ModelProto:
    with translate_onnx_errors(ModelFileError, "the file is not valid ONNX text"):
        text = data.decode("utf-8-sig")
        code = re.sub(r'"(\\.|[^"\\])*"|#.*', "", text)
        # The parser recurses, and would overflow the stack.
        depths = accumulate(1 if bracket in "{(" else -1 for bracket in re.findall(r"[{}()]", code))
        limits.check("nesting", max(depths, default=0) // 2, "the bracket nesting depth")
        if code.lstrip().startswith("<"):
            return parser.parse_model(text)
        return helper.make_model_gen_version(
            parser.parse_graph(text), opset_imports=_DEFAULT_OPSETS
        )


def translate_onnx_errors(
    error_type: type[WorkbenchError], prefix: str
) -> AbstractContextManager[None]:
    """Re-raise exceptions from onnx and onnxruntime as `error_type`, starting with `prefix`."""

    def format_message(error: Exception) -> str:
        cause = error.args[0] if error.args and isinstance(error.args[0], bytes) else str(error)
        text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h):\d+ ", "", as_text(cause))
        return f"{prefix}: {' '.join(text.split())[:600]}"

    return translate_exceptions(error_type, format_message)


def as_text(field: str | bytes) -> str:
    """Decode a string field. Protobuf returns bytes for one that is not valid UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def iterate_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield `nodes` and, recursively, the nodes of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from iterate_nodes(attribute.g.node)


def inline_functions(model: ModelProto) -> ModelProto:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    op_counts: dict[tuple[str, str, str], int] = {}

    def count_ops(nodes: Iterable[NodeProto], depth: int) -> int:
        limits.check("nesting", depth, "the function call depth (is a function recursive?)")
        keys = [(node.domain, node.op_type, node.overload) for node in iterate_nodes(nodes)]
        for key in keys:
            if key in functions and key not in op_counts:
                op_counts[key] = 1 + count_ops(functions[key].node, depth + 1)
        return sum(op_counts.get(key, 1) for key in keys)

    limits.check("ops", count_ops(model.graph.node, 0), "the number of ops")
    if not functions:
        return model
    imported_domains = {opset.domain for opset in model.opset_import}
    function_opsets = {
        opset.domain: opset for function in model.functions for opset in function.opset_import
    }
    model.opset_import.extend(
        opset for domain, opset in function_opsets.items() if domain not in imported_domains
    )
    with translate_onnx_errors(InvalidModelError, "the model's functions cannot be inlined"):
        return inliner.inline_local_functions(model)
