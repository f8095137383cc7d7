"""Build a TFLite network op by op, lowering each op to validate it and infer its shapes."""

import difflib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self

from flatbuffers import flexbuffers
from numpy.typing import ArrayLike, DTypeLike

from workbench.core.graph import Spec
from workbench.errors import InputError, WorkbenchError, prefix_errors
from workbench.formats.tflite import op_defaults, schema
from workbench.formats.tflite.format_data import copy_without_encoding
from workbench.formats.tflite.lowerings import RELAXED_METADATA_KEY, find_lowering
from workbench.formats.tflite.tensor_factory import ShapeLike, make_constant, make_tensor
from workbench.formats.tflite.writer import check_options
from workbench.graph import Graph, Network, Op, Signature, Tensor
from workbench.graph.verifier import verify_network
from workbench.lowering.context import DataDependentError
from workbench.lowering.format import OpGroup
from workbench.lowering.lowerer import Lowerer, get_declared_spec


class NetworkBuilder:
    """Builds a `Network`. Each builtin op is a lower-case method: `b.conv_2d(x, w, stride=2)`."""

    def __init__(self, name: str = "model", *, relaxed: bool = False, signature: str = "") -> None:
        """Start an empty model.

        Args:
            name: The model's name.
            relaxed: If True, each op's float32 results are rounded to float16.
            signature: The signature key of the main graph. If empty, it has no signature.
        """
        network = Network("tflite", [], name)
        if relaxed:
            network.metadata[RELAXED_METADATA_KEY] = b"1"
            network.metadata["reduced_precision_support"] = b"fp16accfp32"
        self._start_graph(network, {}, "main", signature)

    def _start_graph(
        self, network: Network, signature_keys: dict[int, str], name: str, signature: str
    ) -> None:
        if signature in signature_keys.values():
            raise InputError(f"The model has a signature {signature!r} already.")
        self._network, self._signature_keys, self._graph_index = (
            network,
            signature_keys,
            len(network.graphs),
        )
        self._graph = Graph(name, [], [], [], [])
        network.graphs.append(self._graph)
        if signature:
            signature_keys[self._graph_index] = signature
        self._lowerer = Lowerer(network)
        # Lowers the same ops with doubled dynamic dimensions, to find which sizes depend on them.
        self._dynamic_lowerer: Lowerer | None = None

    def subgraph(self, name: str = "", *, signature: str = "") -> Self:
        """Add a graph to this model: a branch, a loop body or another entry point.

        Args:
            name: The graph's name. The default is `signature`, or else `graph_<index>`.
            signature: The signature key that makes the graph an entry point.

        Returns:
            A builder for the new graph. Pass it to an op, as in `b.while_(x, cond=c, body=d)`.

        Raises:
            InputError: The model has `signature` already.
        """
        builder = object.__new__(type(self))
        name = name or signature or f"graph_{len(self._network.graphs)}"
        builder._start_graph(self._network, self._signature_keys, name, signature)
        return builder

    def tensor(
        self,
        shape: ShapeLike,
        dtype: DTypeLike = "float32",
        *,
        name: str = "",
        scale: ArrayLike | None = None,
        zero_point: ArrayLike | None = None,
        axis: int = 0,
        dynamic: Collection[int] = (),
    ) -> Tensor:
        """Declare a tensor for an op's `outputs=` or `intermediates=`.

        Args:
            shape: The sizes. None or -1 is a dynamic dimension whose current size is 1.
            dtype: A NumPy dtype, or a type name such as "int4".
            name: The tensor's name. The default is `tensor_<index>`.
            scale: The quantization scale of an integer tensor, or one per channel along `axis`.
            zero_point: The zero point, or one per channel. The default is 0.
            axis: The channel axis of per-channel quantization.
            dynamic: Axes that are dynamic, with their size in `shape` as the current one.

        Returns:
            The tensor, which no op writes yet.

        Raises:
            InputError: `shape`, `dtype` or the quantization parameters are invalid.
            LimitError: The tensor is larger than `limits.tensor_bytes`.
        """
        tensor = make_tensor(shape, dtype, scale, zero_point, axis, dynamic)
        return self._add_tensor(tensor, name, "tensor")

    def input(
        self,
        shape: ShapeLike,
        dtype: DTypeLike = "float32",
        *,
        name: str = "",
        scale: ArrayLike | None = None,
        zero_point: ArrayLike | None = None,
        axis: int = 0,
        dynamic: Collection[int] = (),
    ) -> Tensor:
        """Add the graph's next input.

        Args:
            shape: The sizes. None or -1 is a dynamic dimension whose current size is 1.
            dtype: A NumPy dtype, or a type name such as "int4".
            name: The input's name. The default is `input_<index>`.
            scale: The quantization scale of an integer tensor, or one per channel along `axis`.
            zero_point: The zero point, or one per channel. The default is 0.
            axis: The channel axis of per-channel quantization.
            dynamic: Axes that are dynamic, with their size in `shape` as the current one.

        Returns:
            The input tensor.

        Raises:
            InputError: An input has `name` already, or `shape`, `dtype` or the quantization
                parameters are invalid.
            LimitError: The tensor is larger than `limits.tensor_bytes`.
        """
        name = name or f"input_{len(self._graph.inputs)}"
        if any(tensor.name == name for tensor in self._graph.inputs):
            raise InputError(f"The graph has an input {name!r} already.")
        tensor = make_tensor(shape, dtype, scale, zero_point, axis, dynamic)
        self._graph.inputs.append(self._add_tensor(tensor, name, "input"))
        if tensor.signature and not self._dynamic_lowerer:
            self._dynamic_lowerer = Lowerer(self._network)
            self._dynamic_lowerer.values.update(self._lowerer.values)
        self._add_placeholder(tensor)
        return tensor

    def constant(
        self,
        values: ArrayLike,
        dtype: DTypeLike | None = None,
        *,
        name: str = "",
        scale: ArrayLike | None = None,
        zero_point: ArrayLike | None = None,
        axis: int = 0,
        sparse: bool = False,
    ) -> Tensor:
        """Add a constant tensor.

        Args:
            values: A number or an array. With `scale`, floats are quantized and saturate, and
                integers are taken as already quantized.
            dtype: A NumPy dtype, or a type name such as "int4". The default is the dtype of
                `values`, with float32 for float64 and int32 for Python integers.
            name: The tensor's name. The default is `constant_<index>`.
            scale: The quantization scale of an integer tensor, or one per channel along `axis`.
            zero_point: The zero point, or one per channel. The default is 0.
            axis: The channel axis of per-channel quantization.
            sparse: If True, the file stores only nonzero elements. Pass the tensor to `densify`.

        Returns:
            The constant tensor.

        Raises:
            InputError: `values` are not numbers that `dtype` can represent, or `dtype` or the
                quantization parameters are invalid.
            InvalidModelError: `sparse` is True for a scalar or an empty array.
            LimitError: The tensor is larger than `limits.tensor_bytes`.
        """
        tensor = make_constant(values, dtype, scale, zero_point, axis, sparse)
        return self._add_tensor(tensor, name, "constant")

    def variable(
        self,
        shape: ShapeLike,
        dtype: DTypeLike = "float32",
        *,
        name: str = "",
        scale: ArrayLike | None = None,
        zero_point: ArrayLike | None = None,
        axis: int = 0,
        dynamic: Collection[int] = (),
    ) -> Tensor:
        """Add the state tensor of a recurrent op. It starts at zero and persists between runs.

        Args:
            shape: The sizes. None or -1 is a dynamic dimension whose current size is 1.
            dtype: A NumPy dtype, or a type name such as "int4".
            name: The tensor's name. The default is `variable_<index>`.
            scale: The quantization scale of an integer tensor, or one per channel along `axis`.
            zero_point: The zero point, or one per channel. The default is 0.
            axis: The channel axis of per-channel quantization.
            dynamic: Axes that are dynamic, with their size in `shape` as the current one.

        Returns:
            The variable tensor.

        Raises:
            InputError: `shape`, `dtype` or the quantization parameters are invalid.
            LimitError: The tensor is larger than `limits.tensor_bytes`.
        """
        tensor = make_tensor(shape, dtype, scale, zero_point, axis, dynamic)
        tensor.is_variable = True
        return self._add_tensor(tensor, name, "variable")

    def op(
        self,
        type: str,
        /,
        *inputs: Any,
        name: str = "",
        dtype: Any = None,
        scale: Any = None,
        zero_point: Any = None,
        shape: Any = None,
        outputs: Sequence[Tensor] | None = None,
        intermediates: Sequence[Tensor] = (),
        **attributes: Any,
    ) -> Any:
        """Add a builtin op. If this raises, the builder is unchanged.

        Args:
            type: The op's name in the TFLite schema, in either case, such as "CONV_2D".
            *inputs: In the schema's order: tensors, None for an omitted input, or numbers and
                arrays, which become constants.
            name: The name of the op and of its output.
            dtype: The output's dtype, where the inputs do not imply it.
            scale: The output's quantization scale, required where the op computes a new range.
            zero_point: The output's zero point.
            shape: The output's shape, required only where it depends on run-time values.
            outputs: Tensors from `tensor()`, in place of `dtype`, `scale`, `zero_point`, `shape`.
            intermediates: Tensors from `tensor()` that quantize an integer LSTM's inner results.
            **attributes: The op's options by their schema names, or the shorthands `stride`,
                `dilation`, `filter` and `activation`. A subgraph is a builder from `subgraph()`.

        Returns:
            The output tensor, or a list of them if there is not exactly one.

        Raises:
            InputError: `type` is unknown, a tensor is misused, or a required argument is missing.
            InvalidModelError: The inputs or attributes violate the op's constraints.
            UnsupportedError: Workbench does not support this form of the op.
        """
        op = Op(len(self._graph.ops), _resolve_builtin_name(type), [], [], name=name)
        with self._add_op_or_roll_back(op):
            op.inputs = self._resolve_inputs(op, inputs)
            op.subgraphs = {
                role.rstrip("_"): self._get_subgraph_index(attributes.pop(role))
                for role, value in list(attributes.items())
                if isinstance(value, NetworkBuilder)
            }
            op.attributes = op_defaults.complete_attributes(op, attributes)
            check_options(op)
            op.intermediates = [self._check_owned(tensor) for tensor in intermediates]
            op_defaults.complete_inputs(op, self.constant)
            op_defaults.check_input_groups(op)
            op_defaults.set_bias_quantization(op)
            if outputs is None:
                dtype = (
                    op_defaults.get_output_type_attribute(attributes) if dtype is None else dtype
                )
                outputs = self._add_outputs(op, shape, dtype, scale, zero_point)
            op.outputs = self._check_unwritten(outputs)
            op_defaults.check_equal_quantization(op)
            op_defaults.set_type_attributes(op, attributes)
            self._infer_shapes(op)
        return op.outputs[0] if len(op.outputs) == 1 else list(op.outputs)

    def custom(
        self,
        code: str,
        /,
        *inputs: Any,
        outputs: Sequence[Tensor] | None = None,
        options: bytes | Mapping[str, Any] = b"",
    ) -> Any:
        """Add a custom op. If this raises, the builder is unchanged.

        Args:
            code: The custom op code.
            *inputs: Tensors, None for an omitted input, or numbers and arrays, which become
                constants.
            outputs: Tensors from `tensor()`. The default is one with the shape, dtype and
                quantization of the first input.
            options: The op's custom options. A mapping is stored as a flexbuffer, as converters do.

        Returns:
            The output tensor, or a list of them if there is not exactly one.

        Raises:
            InputError: An input is not readable in this graph, or an output is written already.
            InvalidModelError: `code` has a lowering, and the op violates its constraints.
        """
        op = Op(len(self._graph.ops), code, [], [], is_custom=True)
        with self._add_op_or_roll_back(op):
            op.inputs = self._resolve_inputs(op, inputs)
            encoded_options = (
                flexbuffers.Dumps(dict(options)) if isinstance(options, Mapping) else options
            )
            op.custom_options = bytes(encoded_options)
            templates = op.operands[:1] if outputs is None else []
            op.outputs = self._check_unwritten(
                outputs or [self._add_tensor_like(tensor, op) for tensor in templates]
            )
            self._infer_shapes(op)
        return op.outputs[0] if len(op.outputs) == 1 else list(op.outputs)

    def output(self, *tensors: Tensor, **named: Tensor) -> None:
        """Append tensors to the graph's outputs.

        Args:
            *tensors: Outputs that keep their names.
            **named: Outputs that are renamed to their keywords.

        Raises:
            InputError: A tensor is not of this graph, or no op writes it.
        """
        for tensor in (*tensors, *named.values()):
            self._graph.outputs.append(self._check_readable(tensor))
        for name, tensor in named.items():
            tensor.name = name

    def network(self, *outputs: Tensor) -> Network:
        """Return a copy of the network so far, which further building does not change.

        Args:
            *outputs: Outputs of this graph, after those from `output()`, in the copy only.

        Raises:
            InputError: The main graph has no output, or one of `outputs` is not readable.
        """
        network = self._network.copy()
        graph = network.graphs[self._graph_index]
        graph.outputs += [graph.tensors[self._check_readable(tensor).index] for tensor in outputs]
        if not network.main.outputs:
            raise InputError("The model has no output. Name one: build(tensor).")
        for index, key in self._signature_keys.items():
            sides = (network.graphs[index].inputs, network.graphs[index].outputs)
            input_indices, output_indices = (
                {tensor.name: tensor.index for tensor in side} for side in sides
            )
            network.signatures.append(Signature(key, index, input_indices, output_indices))
        verify_network(network)
        return network

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if schema.get_op_code(name.rstrip("_").upper()) is None or not name.islower():
            raise AttributeError(
                f"The builder has no method {name}.{_suggest_builtin(name).lower()}"
            )
        return partial(self.op, name.rstrip("_"))

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *map(str.lower, schema.get_enum_codes("BuiltinOperator"))]

    @contextmanager
    def _add_op_or_roll_back(self, op: Op) -> Iterator[None]:
        """Append `op` if the body succeeds. Otherwise remove the tensors that it added."""
        tensor_count = len(self._graph.tensors)
        try:
            yield
        except WorkbenchError as error:
            del self._graph.tensors[tensor_count:]
            if str(error).startswith(f"op {op.index} "):
                raise
            with prefix_errors(op):
                raise
        self._graph.ops.append(op)

    def _add_tensor(self, tensor: Tensor, name: str, name_prefix: str) -> Tensor:
        tensor.index = len(self._graph.tensors)
        tensor.name = name or f"{name_prefix}_{tensor.index}"
        self._graph.tensors.append(tensor)
        return tensor

    def _check_owned(self, tensor: Any) -> Tensor:
        if (
            not isinstance(tensor, Tensor)
            or tensor not in self._graph.tensors[tensor.index : tensor.index + 1]
        ):
            raise InputError(f"{tensor!r} is not a tensor of this graph.")
        return tensor

    def _has_value(self, tensor: Tensor) -> bool:
        return tensor in self._lowerer.values or tensor.data is not None or tensor.is_variable

    def _check_readable(self, tensor: Any) -> Tensor:
        if not self._has_value(self._check_owned(tensor)):
            raise InputError(f"{tensor.name} is read before any op writes it.")
        return self._check_owned(tensor)

    def _check_unwritten(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if written := [tensor for tensor in tensors if self._has_value(self._check_owned(tensor))]:
            raise InputError(
                f"{written[0].name} has its values already, so it cannot be an output."
            )
        return list(tensors)

    def _get_subgraph_index(self, builder: NetworkBuilder) -> int:
        if builder._network is not self._network or builder is self:
            raise InputError("a branch or a body must come from this builder's subgraph().")
        return builder._graph_index

    def _resolve_inputs(self, op: Op, inputs: Sequence[Any]) -> list[Tensor | None]:
        first_tensor = next((item for item in inputs if isinstance(item, Tensor)), None)
        return [
            None if item is None
            else self._check_readable(item) if isinstance(item, Tensor)
            else op_defaults.add_literal(op, index, item, first_tensor, self.constant)
            for index, item in enumerate(inputs)
        ]  # fmt: skip

    def _add_tensor_like(self, tensor: Tensor, op: Op) -> Tensor:
        result = replace(copy_without_encoding(tensor), data=None, is_variable=False)
        return self._add_tensor(result, "", op.type.lower())

    def _add_outputs(
        self, op: Op, shape: Any, dtype: Any, scale: Any, zero_point: Any
    ) -> list[Tensor]:
        if op.type in ("IF", "WHILE"):
            branch = self._network.graphs[op.subgraphs.get("then", self._graph_index)]
            return [
                self._add_tensor_like(t, op)
                for t in (branch.outputs if op.type == "IF" else op.operands)
            ]
        if op.type == "READ_VARIABLE" and shape is None:
            return [self._add_tensor_like(self._find_assigned_value(op), op)]
        dtypes = op_defaults.infer_output_dtypes(op, dtype)
        results = []
        for index, output_dtype in enumerate(dtypes):
            is_data = not (index and op.type in op_defaults.SECOND_OUTPUT_DTYPES)
            output_scale, output_zero_point = (scale, zero_point) if is_data else (None, None)
            tensor = make_tensor(
                () if shape is None else shape, output_dtype, output_scale, output_zero_point
            )
            tensor.shape_known = shape is not None
            if scale is None and is_data:
                tensor.quantization = op_defaults.infer_output_quantization(op, tensor.dtype)
            if op.type == "VAR_HANDLE":
                tensor.is_resource = True
            name = op.name and (f"{op.name}_{index}" if len(dtypes) > 1 else op.name)
            results.append(self._add_tensor(tensor, name, op.type.lower()))
        return results

    def _find_assigned_value(self, read_op: Op) -> Tensor:
        """Return a tensor that an ASSIGN_VARIABLE stores in the variable that `read_op` reads."""
        producers = {t: op for op in self._network.iterate_ops() for t in op.outputs}
        handle_attributes = {
            t: op.attributes for t, op in producers.items() if op.type == "VAR_HANDLE"
        }
        read_attributes = [handle_attributes.get(tensor) for tensor in read_op.operands]
        for op in self._network.iterate_ops():
            if (
                op.type == "ASSIGN_VARIABLE"
                and [handle_attributes.get(op.operands[0])] == read_attributes
            ):
                return op.operands[1]
        raise InputError("nothing is assigned to this variable yet, so give shape= and dtype=.")

    def _add_placeholder(self, tensor: Tensor) -> None:
        self._lowerer.add_placeholder(tensor, get_declared_spec(tensor))
        if self._dynamic_lowerer:
            sizes = zip(tensor.shape, tensor.signature or tensor.shape, strict=True)
            doubled = tuple(size * 2 if declared == -1 else size for size, declared in sizes)
            self._dynamic_lowerer.add_placeholder(tensor, Spec(doubled, tensor.dtype))

    def _infer_shapes(self, op: Op) -> None:
        """Lower `op` to validate it, and set the shapes and signatures of its outputs."""
        op.name = op.name or (op.outputs[0].name if op.outputs else "")
        try:
            if find_lowering(op) is None:
                raise DataDependentError
            results = self._lowerer.add_op_group(OpGroup(op, (op,))).results
        except DataDependentError:
            if not all(tensor.shape_known for tensor in op.outputs):
                raise InputError(
                    "the output shape is not known until run time, so give shape=."
                ) from None
            for tensor in op.outputs:
                self._add_placeholder(tensor)
            return
        for tensor, operand in results.items():
            tensor.shape, tensor.shape_known = operand.shape, True
        if self._dynamic_lowerer:
            self._mark_dynamic_dimensions(op, self._dynamic_lowerer)

    def _mark_dynamic_dimensions(self, op: Op, dynamic_lowerer: Lowerer) -> None:
        with prefix_errors("with longer dynamic dimensions"):
            try:
                results = dynamic_lowerer.add_op_group(OpGroup(op, (op,))).results
            except WorkbenchError:
                for tensor in op.outputs:
                    del self._lowerer.values[tensor]
                raise
        for tensor, operand in results.items():
            if operand.shape != tensor.shape:
                sizes = zip(tensor.shape, operand.shape, strict=True)
                tensor.signature = tuple(size if size == doubled else -1 for size, doubled in sizes)


def _resolve_builtin_name(name: str) -> str:
    if schema.get_op_code(name.upper()) is None or name.upper() == "CUSTOM":
        raise InputError(f"TFLite has no builtin op {name}.{_suggest_builtin(name)}")
    return name.upper()


def _suggest_builtin(name: str) -> str:
    matches = difflib.get_close_matches(name.upper(), schema.get_enum_codes("BuiltinOperator"), 1)
    return f" Did you mean {matches[0]}?" if matches else ""
