"""Writes docs/operators.md by running each op's test cases."""

from collections import defaultdict
from contextlib import suppress

import workbench as wb
from tests.support import tflite_cases, tosa_cases
from tests.support.shared import ROOT
from workbench.formats.onnx.lowerings import LOWERINGS as ONNX_OPS
from workbench.runtime.interpreter import Interpreter

PAGE = ROOT / "docs" / "operators.md"
BACKENDS = ("reference", "cpu", "npu", "onnxruntime")
HEAD = """\
# Operators

`python -m tests.support.operator_table` writes this page by running each op's test cases and noting
where the op ran. A cell lists the types, of those tried, that the backend runs itself; `all` is
every type in the `reference` column. `–` on `npu` or `cpu` means that the op falls back to the next
backend, and on `onnxruntime` that a diff reads "unchecked". `vm` marks control flow, which the
executor does itself. Sizes matter too: `program.table` has the answer for a given model.
"""


def iterate_tflite_runs():
    for case in tflite_cases.CASES:
        network = case.make_network()
        yield network, case.make_run_inputs(network)[0], case.dtype


def iterate_tosa_runs():
    for file, inputs, _ in tosa_cases.VALID.values():
        yield wb.load(file).network, inputs, None


def format_table(runs):
    dtypes_by_op = defaultdict(lambda: defaultdict(set))
    for network, inputs, dtype in runs:
        for backend in BACKENDS:
            with suppress(wb.UnsupportedError):
                interpreter = Interpreter(network, backend)
                interpreter.run(inputs)
                for op, placement in interpreter.placements.items():
                    tensors = [*op.operands, *op.outputs]
                    if placement.backend == "vm" and op.subgraphs:
                        dtypes_by_op[op.type][backend].add("vm")
                    elif placement.backend in (backend, "vm") and (dtype or tensors):
                        dtypes_by_op[op.type][backend].add(dtype or tensors[0].type_name)
    rows = [["Op", *BACKENDS], ["---"] * (1 + len(BACKENDS))]
    for name, types in sorted(dtypes_by_op.items()):
        cells = [", ".join(sorted(types[backend])) or "–" for backend in BACKENDS]
        same = ["all" if cell == cells[0] != "vm" else cell for cell in cells[1:]]
        rows.append([f"`{name}`", cells[0], *same])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def format_page():
    onnx = ", ".join(f"`{name}`" for name in sorted(ONNX_OPS))
    return (
        f"{HEAD}\n## TFLite\n\n{format_table(iterate_tflite_runs())}\n\n"
        f"## TOSA\n\n{format_table(iterate_tosa_runs())}\n\n"
        "## ONNX\n\nThese lower to the same core ops as the two above, and onnxruntime runs "
        f"the file as it is.\n\n{onnx}.\n"
    )


if __name__ == "__main__":
    PAGE.write_text(format_page())
