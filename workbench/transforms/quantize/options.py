"""The options of quantization, and the precision that they request for each op."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from workbench.errors import InputError
from workbench.graph import Graph, Op
from workbench.targets.target import Target
from workbench.transforms.quantize.op_constraints import WEIGHTED_OPS, has_quantized_form
from workbench.utils.messages import format_option, format_option_name

OpSelector = int | str | Op

DEFAULT_PERCENTILE = 99.99
_ACTIVATION_TYPES, _WEIGHT_TYPES = ("int8", "int16"), ("int8", "int4")
_CALIBRATION_METHODS = ("minmax", "percentile", "mse")


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions:
    """The keywords of `Model.quantize`, which documents them. Construction validates them.

    Attributes:
        source_ops: If the user's model was converted to be quantized, its op for the index of
            each converted op. An index from the user, or in a report, is then the source's.
    """

    activations: str = "int8"
    weights: str = "int8"
    calibration: str = "minmax"
    percentile: float | None = None
    equalize: bool = True
    correct_bias: bool = True
    keep_float: OpSelector | Iterable[OpSelector] = ()
    op_activations: Mapping[Any, str] | None = None
    op_weights: Mapping[Any, str] | None = None
    float_io: bool = False
    min_snr_db: float | None = None
    target: Target | None = None
    source_ops: Mapping[int, Op] | None = None

    def __post_init__(self) -> None:
        _resolve_choice("activations", self.activations, _ACTIVATION_TYPES)
        _resolve_choice("weights", self.weights, _WEIGHT_TYPES)
        _resolve_choice("calibration", self.calibration, _CALIBRATION_METHODS)
        if self.percentile is not None:
            name = format_option_name("percentile")
            if not (isinstance(self.percentile, Real) and 50 < self.percentile <= 100):
                raise InputError(
                    f"{name} must be above 50 and at most 100, got {self.percentile!r}."
                )
            if self.calibration == "mse":
                option = format_option("calibration", "mse")
                raise InputError(f"{name} does not apply to {option}. Pass only one of them.")
        snr_db = self.min_snr_db
        is_number = isinstance(snr_db, Real) and not isinstance(snr_db, bool)
        if snr_db is not None and not (is_number and math.isfinite(snr_db)):
            name = format_option_name("min_snr_db")
            raise InputError(f"{name} must be a finite number of decibels, got {snr_db!r:.60}.")

    @property
    def clipping_percentile(self) -> float | None:
        """The percentile at which ranges are clipped, or None for the other methods."""
        if self.percentile is None and self.calibration == "percentile":
            return DEFAULT_PERCENTILE
        return self.percentile


@dataclass(frozen=True)
class Precisions:
    """The types in which ops compute. Ops are named by their index in the float model.

    Attributes:
        default_dtype: The type of the activations of each op that is not in `op_dtypes`.
        op_dtypes: The exceptions. None leaves an op in float.
        int4_ops: The ops whose weights are int4, provided that their activations are int8.
        fixed_weight_ops: The ops whose weights a search may not give another type.
        float_io: Whether the graph's inputs and outputs stay in float.
        source_ops: As in `QuantizeOptions`.
    """

    default_dtype: np.dtype
    op_dtypes: Mapping[int, np.dtype | None] = field(default_factory=dict)
    int4_ops: frozenset[int] = frozenset()
    fixed_weight_ops: frozenset[int] = frozenset()
    float_io: bool = False
    source_ops: Mapping[int, Op] | None = None

    def get_source_op(self, op: Op) -> Op:
        """Return the op that the user knows `op` as."""
        return self.source_ops[op.index] if self.source_ops else op

    def list_source_ops(self, ops: Iterable[Op]) -> list[Op]:
        return list(dict.fromkeys(map(self.get_source_op, ops)))

    def get_dtype(self, op: Op) -> np.dtype | None:
        return self.op_dtypes.get(op.index, self.default_dtype)

    def get_weight_bits(self, op: Op) -> int:
        return 4 if op.index in self.int4_ops and self.get_dtype(op) == np.int8 else 8


def resolve_precisions(graph: Graph, options: QuantizeOptions) -> Precisions:
    """Return the precisions that `options` request for the ops of `graph`.

    Raises:
        InputError: A selector matches no op, or an op has no form in the type that it is given.
    """
    op_dtypes: dict[int, np.dtype | None] = {}
    for op, name in _resolve_op_types(graph, "op_activations", options, _ACTIVATION_TYPES).items():
        if not has_quantized_form(op, np.dtype(name)):
            option = format_option_name("op_activations")
            source = (options.source_ops or {}).get(op.index, op)
            raise InputError(f"{option} selects {source}, which has no {name} form. Leave it out.")
        op_dtypes[op.index] = np.dtype(name)
    selectors = options.keep_float
    if isinstance(selectors, str) or not isinstance(selectors, Iterable):
        selectors = [selectors]
    op_dtypes |= {op.index: None for op in _select_ops(graph, selectors, "keep_float", options)}
    weight_types = {op: options.weights for op in graph.ops if op.type in WEIGHTED_OPS}
    requested_types = _resolve_op_types(graph, "op_weights", options, _WEIGHT_TYPES)
    weight_types |= requested_types
    int4_ops = frozenset(op.index for op, name in weight_types.items() if name == "int4")
    fixed_weight_ops = frozenset(op.index for op in requested_types)
    dtype = np.dtype(options.activations)
    return Precisions(
        dtype, op_dtypes, int4_ops, fixed_weight_ops, options.float_io, options.source_ops
    )


def _select_ops(
    graph: Graph, selectors: Iterable[OpSelector], keyword: str, options: QuantizeOptions
) -> list[Op]:
    """Return the ops that the `selectors` of the option `keyword` name by index, type or name."""
    ops_by_key: dict[Any, list[Op]] = {}
    source_ops = {op: (options.source_ops or {}).get(op.index, op) for op in graph.ops}
    for op, source in source_ops.items():
        for key in {op.type, op.name, source, source.index, source.type, source.name} - {-1}:
            ops_by_key.setdefault(key, []).append(op)
    name, ops = format_option_name(keyword), []
    for selector in selectors:
        is_valid = isinstance(selector, OpSelector | np.integer) and not isinstance(selector, bool)
        if not is_valid or selector not in ops_by_key:
            fusion = ", or is folded or fused into another by the conversion to .tflite"
            raise InputError(
                f"{name} contains {selector!r}, which is not an op of this model"
                f"{fusion * bool(options.source_ops)}. Pass an index, a type or a name from "
                f"{'the table of sensitivity()' if options.source_ops else 'model.ops'}."
            )
        matches = ops_by_key[selector]
        if keyword == "op_weights":
            matches = [op for op in matches if op.type in WEIGHTED_OPS]
        if not matches:
            raise InputError(
                f"{name} selects {source_ops[ops_by_key[selector][0]]}, which has no weights. "
                f"These types have them: {', '.join(WEIGHTED_OPS)}."
            )
        ops += matches
    return ops


def _resolve_op_types(
    graph: Graph, keyword: str, options: QuantizeOptions, choices: tuple[str, ...]
) -> dict[Op, str]:
    """Return the type that the option `keyword` gives each op. A later entry overrides."""
    types_by_selector = getattr(options, keyword)
    if types_by_selector is None:
        return {}
    if not isinstance(types_by_selector, Mapping):
        raise InputError(
            f"{format_option_name(keyword)} must map ops to types, as in "
            f"{format_option(keyword, {3: choices[1]})}, got {types_by_selector!r:.60}."
        )
    return {
        op: _resolve_choice(keyword, type_name, choices)
        for selector, type_name in types_by_selector.items()
        for op in _select_ops(graph, [selector], keyword, options)
    }


def _resolve_choice(keyword: str, value: object, choices: tuple[str, ...]) -> str:
    """Return `value` as one of `choices`. A NumPy type stands for its name."""
    name = value.name if isinstance(value, np.dtype) else getattr(value, "__name__", value)
    if not (isinstance(name, str) and name in choices):
        listed = " or ".join(f'"{choice}"' for choice in choices)
        raise InputError(f"{format_option_name(keyword)} takes {listed}, got {value!r:.60}.")
    return name
