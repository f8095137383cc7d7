"""Extract the TFLite schema from the source of LiteRT's generated Python module.

`python -m tests.support.tflite_schema` rewrites workbench/formats/tflite/schema.json.
"""

import ast
import inspect
import json
import re
from importlib import import_module

from workbench.formats.tflite.schema import SCHEMA_PATH

GENERATED_MODULE = "ai_edge_litert.schema_py_generated"


def extract_schema(source):
    """Return the contents of schema.json for `source`, which flatc generated."""
    classes = dict(re.findall(r"^class (\w+)\(object\):\n((?:(?: .*)?\n)*)", source, re.MULTILINE))
    enumerations, tables = {}, {}
    for name, body in classes.items():
        if "def " not in body:
            enumerations[name] = _extract_members(body)
        elif f"{name}T" in classes:
            accessors = re.findall(rf"^def {name}Add(\w+)\(", source, re.MULTILINE)
            tables[name] = {
                _to_snake_case(accessor): _extract_field(accessor, body, classes[f"{name}T"])
                for accessor in accessors
            }
    return {"enumerations": enumerations, "tables": tables}


def _extract_members(class_body):
    members = re.findall(r"(\w+) = (-?\d+)", class_body)
    assert [int(code) for _, code in members] == list(range(len(members))), members
    return [name for name, _ in members]


def _extract_field(accessor, table_body, object_body):
    """Return `[slot, kind, type, default]`, without the entries that `kind` does not have."""
    index_parameter, body = re.search(
        rf"def {accessor}\(self(, j)?\):\n((?: {{8}}.*\n)+)", table_body
    ).groups()
    slot = int(re.search(r"Offset\((\d+)\)", body)[1]) // 2 - 2
    if ".Union(" in body:
        union = re.search(rf"= (\w+)Creator\(self\.\w+, \w+\.{accessor}\(\)\)", object_body)[1]
        return [slot, "union", union]
    if ".Indirect(" in body:
        return [slot, "tables" if index_parameter else "table", re.search(r"obj = (\w+)", body)[1]]
    if ".String(" in body:
        return [slot, "strings" if index_parameter else "string"]
    number_type = re.search(r"\.Get\(flatbuffers\.number_types\.(\w+)Flags", body)[1].lower()
    if index_parameter:
        return [slot, "vector", number_type]
    return [slot, "scalar", number_type, ast.literal_eval(body.split()[-1])]


def _to_snake_case(name):
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


def format_schema(schema):
    """Return JSON with one line per enumeration or table, so that a diff names what changed."""
    sections = []
    for section, entries in schema.items():
        lines = ",\n".join(f'  "{name}": {json.dumps(entry)}' for name, entry in entries.items())
        sections.append(f' "{section}": {{\n{lines}\n }}')
    return "{\n" + ",\n".join(sections) + "\n}\n"


if __name__ == "__main__":
    generated_source = inspect.getsource(import_module(GENERATED_MODULE))
    SCHEMA_PATH.write_text(format_schema(extract_schema(generated_source)))
