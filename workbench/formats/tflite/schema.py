"""LiteRT's flatbuffer schema, read from schema.json.

That file lists the members of each enumeration and union in the order of their codes, and each
field of a table as `[slot, kind, type, default]`. `python -m tests.support.tflite_schema`
regenerates it from the installed LiteRT.
"""

import json
import re
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from flatbuffers import number_types

from workbench.formats.flatbuffer import Field, Table

SCHEMA_PATH = Path(__file__).with_name("schema.json")
VERSION = 3
IDENTIFIER = b"TFL3"
SUBGRAPH_SUFFIX = "_subgraph_index"

OPTION_UNIONS = {"builtin_options": "BuiltinOptions", "builtin_options2": "BuiltinOptions2"}
_TYPE_FIELDS = "quantized_bias_type in_data_type out_data_type output_type out_type idx_out_type"
# Options that hold an enumeration, which schema.json lists as plain numbers.
OPTION_ENUMERATIONS = {
    "padding": "Padding",
    "fused_activation_function": "ActivationFunctionType",
    "weights_format": "FullyConnectedOptionsWeightsFormat",
    "kernel_type": "LSTMKernelType",
    "mode": "MirrorPadMode",
    "type": "LSHProjectionType",
    "combiner": "CombinerType",
    **dict.fromkeys([*_TYPE_FIELDS.split(), "key_dtype", "value_dtype"], "TensorType"),
}
# Ops whose options table is not named after them.
_OPS_BY_OPTIONS_TABLE = {
    "Pool2D": "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
    "Reducer": "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL",
    "MaximumMinimum": "MAXIMUM MINIMUM",
    "L2Norm": "L2_NORMALIZATION",
    "SequenceRNN": "UNIDIRECTIONAL_SEQUENCE_RNN",
    "Conv3D": "CONV_3D_TRANSPOSE",
    "Random": "RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL",
}


@cache
def _load_schema() -> dict[str, dict[str, Any]]:
    return dict(json.loads(SCHEMA_PATH.read_bytes()))


def _make_field(name: str, slot: int, kind: Any, type_name: str = "", default: Any = None) -> Field:
    if kind == "union":
        return Field(name, slot, kind, member=partial(_get_union_member, type_name))
    if kind in ("table", "tables"):
        return Field(name, slot, kind, table=get_table(type_name))
    flags = getattr(number_types, f"{type_name.capitalize()}Flags") if type_name else None
    return Field(name, slot, kind, flags, default)


@cache
def get_table(name: str) -> Table:
    fields = _load_schema()["tables"][name]
    return Table(name, [_make_field(field, *entry) for field, entry in fields.items()])


def _get_union_member(union: str, tag: int) -> Table | None:
    return get_table(get_enum_names(union)[tag]) if tag and tag in get_enum_names(union) else None


@cache
def get_enum_codes(enumeration: str) -> dict[str, int]:
    return {name: code for code, name in enumerate(_load_schema()["enumerations"][enumeration])}


@cache
def get_enum_names(enumeration: str) -> dict[int, str]:
    return {code: name for name, code in get_enum_codes(enumeration).items()}


def decode_option_value(name: str, value: Any) -> Any:
    """Convert an option to an attribute: a vector to a tuple, an enumeration code to its name."""
    if isinstance(value, np.ndarray):
        return tuple(value.tolist())
    return (
        get_enum_names(OPTION_ENUMERATIONS[name]).get(value, value)
        if name in OPTION_ENUMERATIONS
        else value
    )


def get_op_name(code: int) -> str:
    return get_enum_names("BuiltinOperator").get(code, f"BUILTIN_{code}")


def get_op_code(name: str) -> int | None:
    match = re.fullmatch(r"BUILTIN_(\d{1,9})", name)
    return int(match[1]) if match else get_enum_codes("BuiltinOperator").get(name)


@cache
def get_options_table(op_type: str) -> Table | None:
    """Return the table that holds the attributes of the builtin `op_type`, if it has one."""
    stem = next(
        (stem for stem, ops in _OPS_BY_OPTIONS_TABLE.items() if op_type in ops.split()), op_type
    )
    table_name = f"{stem}Options".replace("_", "").lower()
    table_names = [name for union in OPTION_UNIONS.values() for name in get_enum_codes(union)]
    return next((get_table(name) for name in table_names if name.lower() == table_name), None)
