"""A whole run as one builtin function, for plans that are one dispatch table on one thread.

A small model's kernels take less time than Python needs to check and copy its arrays. The native
function here does that, runs the table without the GIL, and updates the variables. It is compiled
once: a descriptor of 64-bit words, a header and then one record per buffer, tells it the program.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy._core._multiarray_umath import _ARRAY_API as _ARRAY_API_CAPSULE

from workbench.backends.base import DirectCall
from workbench.backends.cpu.codegen.targets import CodegenTarget
from workbench.backends.llvm.builder import INDEX, POINTER, FunctionBuilder, LLVMType, Register

_INT = LLVMType("i32")
_METH_O, _PY_EQ, _NPY_ARRAY_C_CONTIGUOUS = 8, 2, 1
_allocate_raw = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(
    ("PyMem_RawMalloc", ctypes.pythonapi)
)
_create_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
_get_capsule_pointer = ctypes.PYFUNCTYPE(
    ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p
)(("PyCapsule_GetPointer", ctypes.pythonapi))
# The function table of NumPy's C API, found as `import_array` does.
_ARRAY_API = _get_capsule_pointer(_ARRAY_API_CAPSULE, None)
_get_abi_version = ctypes.PYFUNCTYPE(ctypes.c_uint)(_ARRAY_API[0])
# `NPY_ABI_VERSION` fixes the layout of `_ArrayObject`, and the index of `PyArray_NewFromDescr`.
_ABI_VERSION, _NEW_ARRAY_INDEX = 0x02000000, 94
_METHOD_NAME = ctypes.create_string_buffer(b"direct_call")


class _ArrayObject(ctypes.Structure):
    """The start of NumPy's `PyArrayObject_fields`, which is part of its binary interface."""

    _fields_ = (
        ("head", ctypes.c_byte * (object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p))),
        ("type", ctypes.c_void_p),
        ("data", ctypes.c_void_p),
        ("nd", ctypes.c_int),
        ("dimensions", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("base", ctypes.c_void_p),
        ("descr", ctypes.c_void_p),
        ("flags", ctypes.c_int),
    )


class _Header(IntEnum):
    """Word indices in the header of a descriptor. Each list of records has a start and a count."""

    NONE = 0
    ARRAY_TYPE = 1
    NEW_ARRAY = 2
    RUN_TABLE = 3
    TABLE = 4
    ERROR_ADDRESS = 5
    INPUTS = 6
    STATE_LOADS = 8
    OUTPUTS = 10
    STATE_STORES = 12


class _Record(IntEnum):
    """Word indices in a record: of an array in the arena, and of what it is copied from or to."""

    ARENA_ADDRESS = 0
    BYTES = 1
    DTYPE = 2
    RANK = 3
    MIN_RANK = 4  # one less than RANK if the batch axis may be omitted
    SHAPE_END = 5
    VARIABLE_ADDRESS = 6  # 0 for an input or an output
    SIZE = 7


class _CallEmitter:
    def __init__(self, code: FunctionBuilder) -> None:
        self.code = code
        descriptor = self.get_item(code.parameters[0], code.to_register(INDEX, 0))
        self.header = self.load_member(descriptor, "data")

    def get_item(self, items: Register, index: Register) -> Register:
        return self.code.call("PyTuple_GetItem", POINTER, items, index)

    def load_member(self, array: Register, name: str, type: LLVMType = POINTER) -> Register:
        return self.code.load(type, array + getattr(_ArrayObject, name).offset)

    def load_word(self, base: Register, index: int, type: LLVMType = POINTER) -> Register:
        return self.code.load(type, base + 8 * index)

    def call_procedure(self, name: str, argument: Register) -> None:
        self.code.declarations.add(f"declare void @{name}(ptr)")
        self.code.write(f"call void @{name}({argument})")

    @contextmanager
    def return_if(self, condition: Register, value: str) -> Iterator[None]:
        with self.code.emit_if(condition):
            yield
            self.code.write(f"ret ptr {value}")
            self.code.start_block(self.code.make_label())

    def decline_if(self, predicate: str, left: Register, right: Any) -> None:
        """Return None if the comparison holds."""
        none = self.load_word(self.header, _Header.NONE)
        with self.return_if(self.code.compare(predicate, left, right), none.name):
            self.call_procedure("Py_IncRef", none)

    def is_null(self, pointer: Register) -> Register:
        return self.code.compare("eq", pointer, Register(self.code, POINTER, "null"))

    def count_records(self, field: _Header) -> Register:
        return self.load_word(self.header, field + 1, INDEX)

    def loop_over_records(self, field: _Header) -> Iterator[tuple[Register, Register]]:
        first, zero = self.load_word(self.header, field, INDEX), self.code.to_register(INDEX, 0)
        for index in self.code.loop_or_skip(zero, self.count_records(field), []):
            yield index, self.header + (first + index * _Record.SIZE) * 8

    def copy_bytes(self, record: Register, address: Register, is_load: bool) -> None:
        """Copy from `address` into the arena if `is_load`, else from the arena to `address`."""
        arena_address = self.load_word(record, _Record.ARENA_ADDRESS)
        operands = (arena_address, address) if is_load else (address, arena_address)
        self.code.call("memcpy", POINTER, *operands, self.load_word(record, _Record.BYTES, INDEX))

    def copy_variables(self, field: _Header) -> None:
        for _, record in self.loop_over_records(field):
            address = self.load_word(record, _Record.VARIABLE_ADDRESS)
            self.copy_bytes(record, address, is_load=field is _Header.STATE_LOADS)

    def get_last_dimensions(self, record: Register, count: Register) -> Register:
        return self.load_word(record, _Record.SHAPE_END) + count * -8

    def create_array(self, record: Register) -> Register:
        create, dtype = (
            self.load_word(self.header, _Header.NEW_ARRAY),
            self.load_word(record, _Record.DTYPE),
        )
        rank = self.load_word(record, _Record.RANK, INDEX)
        array_type = self.load_word(self.header, _Header.ARRAY_TYPE)
        shape = f"{self.code.resize(rank, 'i32')}, {self.get_last_dimensions(record, rank)}"
        self.call_procedure("Py_IncRef", dtype)  # the call steals a reference
        arguments = f"{array_type}, {dtype}, {shape}, ptr null, ptr null, i32 0, ptr null"
        return self.code.emit(POINTER, f"call ptr {create.name}({arguments})")

    def load_input(self, record: Register, array: Register) -> None:
        code = self.code
        array_type = self.load_word(self.header, _Header.ARRAY_TYPE)
        self.decline_if("ne", self.load_member(array, "type"), array_type)
        self.decline_if("eq", self.load_member(array, "flags", _INT) & _NPY_ARRAY_C_CONTIGUOUS, 0)
        rank = code.resize(self.load_member(array, "nd", _INT), "i64")
        self.decline_if("sgt", rank, self.load_word(record, _Record.RANK, INDEX))
        self.decline_if("slt", rank, self.load_word(record, _Record.MIN_RANK, INDEX))
        shape = self.get_last_dimensions(record, rank)
        dimensions = self.load_member(array, "dimensions")
        self.decline_if("ne", code.call("memcmp", _INT, dimensions, shape, rank * 8), 0)
        dtypes = self.load_member(array, "descr"), self.load_word(record, _Record.DTYPE)
        is_equal = code.call(
            "PyObject_RichCompareBool", _INT, *dtypes, code.to_register(_INT, _PY_EQ)
        )
        self.decline_if("ne", is_equal, 1)
        self.copy_bytes(record, self.load_member(array, "data"), is_load=True)

    def run_table(self) -> None:
        code, error = self.code, self.load_word(self.header, _Header.ERROR_ADDRESS)
        run, table = (self.load_word(self.header, f) for f in (_Header.RUN_TABLE, _Header.TABLE))
        code.store(code.to_register(INDEX, 0), error)
        thread_state = code.call("PyEval_SaveThread", POINTER)
        code.write(f"call void {run.name}({table})")
        self.call_procedure("PyEval_RestoreThread", thread_state)
        self.decline_if("ne", code.load(INDEX, error), 0)

    def copy_outputs(self) -> Register:
        code = self.code
        outputs = code.call("PyList_New", POINTER, self.count_records(_Header.OUTPUTS))
        with self.return_if(self.is_null(outputs), "null"):
            pass
        for index, record in self.loop_over_records(_Header.OUTPUTS):
            array = self.create_array(record)
            with self.return_if(self.is_null(array), "null"):
                self.call_procedure("Py_DecRef", outputs)
            self.copy_bytes(record, self.load_member(array, "data"), is_load=False)
            code.call("PyList_SetItem", _INT, outputs, index, array)
        return outputs


@dataclass(frozen=True)
class DirectCallFunction:
    """A `PyCFunction` whose `self` is a tuple that starts with the descriptor."""

    def build_function(self, name: str, target: CodegenTarget) -> FunctionBuilder:
        code = FunctionBuilder(name, POINTER, [POINTER, POINTER])
        emitter, values = _CallEmitter(code), code.parameters[1]
        value_count = code.call("PyTuple_Size", INDEX, values)
        with emitter.return_if(code.compare("slt", value_count, 0), "null"):
            pass
        emitter.decline_if("ne", value_count, emitter.count_records(_Header.INPUTS))
        for index, record in emitter.loop_over_records(_Header.INPUTS):
            emitter.load_input(record, emitter.get_item(values, index))
        emitter.copy_variables(_Header.STATE_LOADS)
        emitter.run_table()
        outputs = emitter.copy_outputs()
        emitter.copy_variables(_Header.STATE_STORES)  # last, so that a failed run changes none
        code.write(f"ret {outputs}")
        return code


def create_method_definition(function_address: int) -> int:
    """Return the address of a `PyMethodDef`. It is never freed: builtins read it until exit."""
    address = _allocate_raw(4 * 8)
    name = ctypes.addressof(_METHOD_NAME)
    (ctypes.c_uint64 * 4).from_address(address)[:] = [name, function_address, _METH_O, 0]
    return int(address)


def create_direct_call(
    method_definition: int,
    table_words: tuple[int, int, int],
    inputs: Sequence[np.ndarray],
    outputs: Sequence[np.ndarray],
    variables: Sequence[np.ndarray],
    owner: object,
) -> DirectCall | None:
    """Return the builtin function that runs one dispatch table, or None if NumPy's ABI is unknown.

    Args:
        method_definition: From `create_method_definition`, for a `DirectCallFunction`.
        table_words: The addresses of the dispatch loop, of the table, and of its error word.
        inputs: The C-contiguous arena arrays that the table reads, those of `variables` last.
        outputs: Those that it writes, with the new values of `variables` last.
        variables: The C-contiguous storage of the variables.
        owner: An object that keeps the table and its kernels alive.
    """
    if _get_abi_version() != _ABI_VERSION:
        return None
    referents = [*inputs, *outputs, *variables, owner]
    sections = []
    for arrays in (inputs, outputs):
        count = len(arrays) - len(variables)
        shapes = [np.array(array.shape, np.int64) for array in arrays]
        addresses = [0] * count + [variable.ctypes.data for variable in variables]
        records = list(map(_make_record, arrays, shapes, addresses, strict=True))
        sections += [records[:count], records[count:]]
        referents += shapes
    words = [id(None), id(np.ndarray), _ARRAY_API[_NEW_ARRAY_INDEX], *table_words]
    start = len(words) + 2 * len(sections)
    for records in sections:
        words += [start, len(records)]
        start += len(records) * _Record.SIZE
    words += [word for records in sections for record in records for word in record]
    context = np.array(words, np.uint64), referents
    call: DirectCall = _create_builtin(method_definition, context, None)
    return call


def _make_record(array: np.ndarray, shape: np.ndarray, variable_address: int) -> list[int]:
    ranks = array.ndim, array.ndim - (array.shape[:1] == (1,))
    shape_end = shape.ctypes.data + shape.nbytes
    return [array.ctypes.data, array.nbytes, id(array.dtype), *ranks, shape_end, variable_address]
