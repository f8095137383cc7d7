"""Writes the cortex-m backend's code for firmware: a static library and its header."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from workbench.backends.cortex_m.archive import SELF_TEST_FRAME_BYTES, create_archive
from workbench.backends.cortex_m.kernel import ALIGNMENT
from workbench.backends.cortex_m.model_library import ModelLibrary
from workbench.backends.reference import run_graph
from workbench.errors import InputError
from workbench.graph import Graph, Tensor
from workbench.graph.tensor import format_shape
from workbench.transforms.c_text import C_OUTPUT, render_comment, to_identifier, to_string_literal
from workbench.utils.display import Displayable
from workbench.utils.filesystem import (
    PathLike,
    create_directory,
    expand_user_path,
    write_atomically,
)
from workbench.utils.messages import format_option
from workbench.utils.output_files import OutputKind, check_output_path
from workbench.version import WRITER_NAME

if TYPE_CHECKING:
    import pandas as pd

_LIBRARY_OUTPUT = OutputKind("a library", rb"!<arch>\n.*?\x7fELF.{48}" + WRITER_NAME)
_MAX_NAME_LENGTH = 200
_AMPLITUDES, _ENOUGH_DISTINCT_VALUES = (1, 1 / 4, 1 / 16), 8
_C_TYPES = {"float32": "float", "bool": "uint8_t"}  # others are integers of stdint.h


class TensorBinding(NamedTuple):
    """An input or an output in the arena. `macro` is the prefix of its macros in the header."""

    macro: str
    name: str
    dtype: str
    shape: str
    offset: int
    bytes: int
    scale: float | None
    zero_point: int | None


@dataclass(repr=False)
class ExportedLibrary(Displayable):
    """The files that `export_library` wrote. Iterating over it gives their two paths.

    Attributes:
        library_path, header_path: libNAME.a and NAME.h.
        symbol: NAME, the prefix of the C symbols.
        library: The code, with its sizes.
        inputs, outputs: Where each is in the arena. `table` has them all.
    """

    library_path: Path
    header_path: Path
    symbol: str
    library: ModelLibrary
    inputs: Sequence[TensorBinding]
    outputs: Sequence[TensorBinding]

    def __iter__(self) -> Iterator[Path]:
        return iter((self.library_path, self.header_path))

    @cached_property
    def table(self) -> "pd.DataFrame":
        import pandas as pd

        table = pd.DataFrame([*self.inputs, *self.outputs], columns=list(TensorBinding._fields))
        return table.astype({"scale": float, "zero_point": "Int64"})

    def summary(self) -> str:
        return f"Wrote {self.library_path} and {self.header_path}.\n{self.library.summary()}"

    @property
    def usage(self) -> str:
        """C source that calls the library."""
        symbol, macro = self.symbol, self.symbol.upper()
        parameters, statements = [], []
        for index, item in enumerate(self.inputs):
            parameters.append(f"const {_get_c_type(item)} *input_{index}")
            statements.append(
                f"memcpy(arena + {item.macro}_OFFSET, input_{index}, {item.macro}_SIZE);"
            )
        statements.append(f"{symbol}_invoke(arena);")
        for index, item in enumerate(self.outputs):
            parameters.append(f"{_get_c_type(item)} *output_{index}")
            statements.append(
                f"memcpy(output_{index}, arena + {item.macro}_OFFSET, {item.macro}_SIZE);"
            )
        body = "\n  ".join(statements)
        return f"""\
#include <string.h>
#include "{symbol}.h"  /* link with -l{symbol} */

static _Alignas({macro}_ARENA_ALIGNMENT) uint8_t arena[{macro}_ARENA_SIZE];

/* Call once. It resets the model, and returns 0 if the stored example is exact. */
int start_model(void) {{ return {symbol}_self_test(arena); }}

void run_model({", ".join(parameters) or "void"}) {{
  {body}
}}
"""

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n\n{self.usage.rstrip()}"


def _get_c_type(binding: TensorBinding) -> str:
    return _C_TYPES.get(binding.dtype, f"{binding.dtype}_t")


def export_library(
    library: ModelLibrary,
    graph: Graph,
    model_name: str,
    example: Sequence[np.ndarray],
    is_random: bool,
    directory: PathLike,
    name: str | None,
    source_paths: Sequence[Path],
    overwrite: bool,
) -> ExportedLibrary:
    """Write libNAME.a and NAME.h. `Program.export_library` documents the arguments.

    If `example` is random, the self-test may store it at a lower amplitude.
    """
    if name is not None and not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME_LENGTH):
        raise InputError(
            f'name must be text of 1 to {_MAX_NAME_LENGTH} characters, such as "kws", '
            f"got {name!r:.60}."
        )
    symbol = to_identifier(name or Path(model_name).stem[:_MAX_NAME_LENGTH])
    compiled_shapes = [value.shape for value in library.graph.inputs[: len(example)]]
    if (shapes := [array.shape for array in example]) != compiled_shapes:
        raise InputError(
            f"The example's shapes {shapes} are not the compiled code's {compiled_shapes}. "
            f"Load the model with {format_option('shapes')} to fix its input's sizes."
        )
    example, outputs = _select_example(library, graph, example, _AMPLITUDES if is_random else [1])
    plan, macro = library.plan, symbol.upper()
    input_bindings = _bind_tensors(f"{macro}_INPUT", graph.inputs, example, plan.input_offsets)
    output_bindings = _bind_tensors(f"{macro}_OUTPUT", graph.outputs, outputs, plan.output_offsets)
    header = _render_header(library, model_name, symbol, [*input_bindings, *output_bindings])
    output_directory = expand_user_path(directory)
    files = [
        (f"lib{symbol}.a", _LIBRARY_OUTPUT, create_archive(library, symbol, example, outputs)),
        (f"{symbol}.h", C_OUTPUT, header.encode("ascii")),
    ]
    for file_name, kind, _ in files:  # check all first, so that an error leaves none written
        check_output_path(output_directory / file_name, kind, source_paths, overwrite)
    create_directory(directory)
    library_path, header_path = (
        write_atomically(output_directory / file_name, data) for file_name, _, data in files
    )
    return ExportedLibrary(
        library_path, header_path, symbol, library, input_bindings, output_bindings
    )


def _select_example(
    library: ModelLibrary, graph: Graph, example: Sequence[np.ndarray], amplitudes: Sequence[float]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return `example` at the amplitude whose outputs have most distinct values, and the outputs.

    Full-scale noise saturates many classifiers, whose outputs then hide most faults.
    """

    def attenuate(tensor: Tensor, array: np.ndarray, amplitude: float) -> np.ndarray:
        if amplitude == 1 or not (quantization := tensor.quantization) or quantization.per_channel:
            return array * amplitude if array.dtype.kind == "f" else array
        centered = array.astype(np.float64) - quantization.zero_point
        return np.asarray(np.rint(centered * amplitude) + quantization.zero_point, array.dtype)

    candidates, initial_state = [], [state.initial for state in library.graph.state]
    for amplitude in amplitudes:
        inputs = [attenuate(*pair, amplitude) for pair in zip(graph.inputs, example, strict=True)]
        # The expected outputs come from `reference`, so the self-test shares nothing with the code.
        outputs = run_graph(library.graph, [*inputs, *initial_state])[: len(graph.outputs)]
        distinct_count = sum(np.unique(array).size for array in outputs)
        if distinct_count >= _ENOUGH_DISTINCT_VALUES:
            return inputs, outputs
        candidates.append((distinct_count, inputs, outputs))
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _bind_tensors(
    prefix: str, tensors: Sequence[Tensor], arrays: Sequence[np.ndarray], offsets: Sequence[int]
) -> list[TensorBinding]:
    bindings = []
    for index, (tensor, array, offset) in enumerate(zip(tensors, arrays, offsets, strict=True)):
        scale = zero_point = None
        if (quantization := tensor.quantization) and quantization.scales.size == 1:
            scale, zero_point = quantization.scale, quantization.zero_point
        description = f"{prefix}_{index}", tensor.name, array.dtype.name, format_shape(array.shape)
        bindings.append(TensorBinding(*description, offset, array.nbytes, scale, zero_point))
    return bindings


def _render_macros(binding: TensorBinding) -> str:
    macros = {"OFFSET": str(binding.offset), "SIZE": str(binding.bytes)}
    if binding.scale is not None:
        macros["SCALE"] = f"{np.float32(binding.scale):.8e}f"
        macros["ZERO_POINT"] = f"({binding.zero_point})"
    shape = binding.shape.replace("×", " x ")
    lines = (f"#define {binding.macro}_{name} {value}" for name, value in macros.items())
    return "\n".join([f"/* {to_string_literal(binding.name)}: {binding.dtype}, {shape} */", *lines])


def _render_header(
    library: ModelLibrary, model_name: str, symbol: str, bindings: Sequence[TensorBinding]
) -> str:
    macro, cpu = symbol.upper(), library.cpu
    tensors = "\n\n".join(map(_render_macros, bindings))
    overview = render_comment(
        f"Link with lib{symbol}.a: {library.code_bytes} bytes of code for a {cpu.name}, and "
        f"{library.constant_bytes} of constants. It keeps no state outside the arena, and suits "
        "every float ABI. It makes unaligned accesses, so CCR.UNALIGN_TRP must be clear, and the "
        "arena in normal memory.",
        "It uses Helium, so CPACR must enable CP10 and CP11." * (cpu.kernels == "mve"),
    )
    example_bytes = sum(binding.bytes for binding in bindings)
    self_test = render_comment(
        "Resets, runs one stored example, and resets again. Returns the number of output bytes "
        f"that differ: 0 is a pass. It takes {SELF_TEST_FRAME_BYTES} more bytes of stack, and "
        f"{example_bytes} of flash, which --gc-sections saves if it is never called."
    )
    return f"""\
/* Generated code for {to_string_literal(model_name)}. Written by Workbench. */

{overview}

#ifndef {macro}_LIBRARY_H_
#define {macro}_LIBRARY_H_

#include <stdint.h>

/* Bytes of the arena, whose address must be a multiple of {macro}_ARENA_ALIGNMENT. */
#define {macro}_ARENA_SIZE {library.arena_bytes}
#define {macro}_ARENA_ALIGNMENT {ALIGNMENT}
/* The most bytes of stack that a call uses, without the frames of interrupts. */
#define {macro}_STACK_SIZE {library.stack_bytes}

/* Inputs and outputs are in the arena. Offsets and sizes are in bytes, and a real value is
 * (integer - ZERO_POINT) * SCALE. */

{tensors}

#ifdef __cplusplus
extern "C" {{
#endif

/* Call once before the first inference, and again to clear the model's state. */
void {symbol}_reset(uint8_t *arena);

/* Runs one inference. It overwrites the inputs, and writing the next inputs may overwrite the
 * outputs. */
void {symbol}_invoke(uint8_t *arena);

{self_test}
int {symbol}_self_test(uint8_t *arena);

#ifdef __cplusplus
}}
#endif

#endif
"""
