"""JIT compilation: kernels are compiled, cached, and stay loaded while they are referenced."""

import hashlib
import io
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

from workbench.backends.cpu.codegen.targets import CodegenTarget
from workbench.backends.llvm.builder import FunctionBuilder, render_module
from workbench.backends.llvm.compiler import LLVM_LOCK, CompileJob, TargetMachinePool, load_llvm
from workbench.utils.disk_cache import Cache

_MAX_CACHE_KEYS = 4096  # a function has two or more, and takes a few kilobytes
_PLACEHOLDER_SYMBOL = "workbench.unnamed"


class _Function(NamedTuple):
    symbol: str  # a digest of its IR
    get_object_code: Callable[[], bytes]  # waits for LLVM if necessary


# An LRU cache, by the digest of a unit and by symbol. Units that differ only in what their IR does
# not contain, such as the number of work items, share a function.
_object_cache: OrderedDict[str, _Function] = OrderedDict()


class CodegenUnit(Protocol):
    """A compilable function. Its `repr` is a cache key, so it must determine its code."""

    def build_function(self, name: str, target: CodegenTarget) -> FunctionBuilder: ...


@cache
def compute_generator_digest() -> str:
    """Return a digest of LLVM's version and of the source of this backend and its IR builder."""
    digest = hashlib.sha256(repr(load_llvm().llvm_version_info).encode())
    backends = Path(__file__).parents[2]
    for path in sorted([*backends.glob("cpu/**/*.py"), *backends.glob("llvm/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _get_triple(target: CodegenTarget) -> str:
    host = str(load_llvm().get_process_triple())
    architecture, system = host.split("-", 1)
    return f"{target.architecture or architecture}-{system}"


def _create_target_machine(target: CodegenTarget) -> Any:
    # Unless it is told that vpdpwssd is fast, LLVM splits it into two instructions.
    features = (*target.features, *["fast-dpwssd"] * any("vnni" in f for f in target.features))
    return (
        load_llvm()
        .Target.from_triple(_get_triple(target))
        .create_target_machine(
            features=",".join(f"+{feature}" for feature in features), opt=2, jit=True
        )
    )


@cache
def _get_target_machines(target: CodegenTarget) -> TargetMachinePool:
    return TargetMachinePool(partial(_create_target_machine, target))


def _render_unit(unit: CodegenUnit, name: str, target: CodegenTarget) -> str:
    bits = 8 * target.vector_bytes
    attributes = f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
    attributes += ' "tune-cpu"="generic"'
    return render_module([unit.build_function(name, target)], attributes)


def compile_to_object_code(unit: CodegenUnit, name: str, target: CodegenTarget) -> bytes:
    with LLVM_LOCK:
        return _get_target_machines(target).compile(_render_unit(unit, name, target))


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _compute_keys(units: Sequence[object], target: CodegenTarget) -> list[str]:
    prefix = f"{compute_generator_digest()} {_get_triple(target)} {target}"
    return [_compute_digest(f"{prefix} {unit}") for unit in units]


def _remember_function(key: str, function: _Function) -> _Function:
    _object_cache[key] = function
    _object_cache.move_to_end(key)
    if len(_object_cache) > _MAX_CACHE_KEYS:
        _object_cache.popitem(last=False)
    return function


def _get_or_compile(key: str, unit: CodegenUnit, target: CodegenTarget) -> _Function:
    if (function := _object_cache.get(key)) is None:
        text = _render_unit(unit, _PLACEHOLDER_SYMBOL, target)
        symbol = "k" + _compute_digest(f"{compute_generator_digest()} {target} {text}")
        if (function := _object_cache.get(symbol)) is None:
            text = text.replace(_PLACEHOLDER_SYMBOL, symbol)
            job = CompileJob(text, _get_target_machines(target))
            function = _Function(symbol, job.get_object_code)
        _remember_function(symbol, function)
    return _remember_function(key, function)


def start_compile(target: CodegenTarget, units: Sequence[CodegenUnit]) -> bool:
    """Compile `units` in the background, for a later library. Return whether any is new."""
    keys = _compute_keys(units, target)
    with LLVM_LOCK:
        has_new_unit = not all(key in _object_cache for key in keys)
        for key, unit in zip(keys, units, strict=True):
            _get_or_compile(key, unit, target)
    return has_new_unit


def mark_as_compiled(description: object, target: CodegenTarget, disk_cache: Cache) -> bool:
    """Record `description` in `disk_cache`, and return whether it was there already."""
    key = f"cpu marker {_compute_keys([description], target)}"
    if disk_cache.get(key) is not None:
        return True
    disk_cache.put(key, b"")
    return False


def _encode_functions(functions: Sequence[_Function]) -> bytes:
    fields = (field for f in functions for field in (f.symbol.encode(), f.get_object_code()))
    return b"".join(len(field).to_bytes(4) + field for field in fields)


def _decode_functions(data: bytes) -> list[_Function]:
    stream = io.BytesIO(data)
    fields = (stream.read(int.from_bytes(size)) for size in iter(lambda: stream.read(4), b""))
    return [
        _Function(symbol.decode(), partial(bytes, code))
        for symbol, code in batched(fields, 2, strict=True)
    ]


class _LoadedImage:
    """Object code in executable memory, which is freed with this object."""

    def __init__(self, functions: Sequence[_Function], target: CodegenTarget) -> None:
        llvm = load_llvm()
        self._engine = llvm.create_mcjit_compiler(
            llvm.parse_assembly(""), _create_target_machine(target)
        )
        for function in {function.symbol: function for function in functions}.values():
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(function.get_object_code()))
        self._engine.finalize_object()
        self.addresses = [self._engine.get_function_address(f.symbol) for f in functions]


# The vm loads each op separately, and most of a network's ops repeat another's kernels.
_images: WeakValueDictionary[tuple[str, ...], _LoadedImage] = WeakValueDictionary()


class JitLibrary:
    """The machine code of `units`, which compiles in the background until `addresses` is read.

    It is unloaded when no library references it.
    """

    def __init__(
        self,
        units: Sequence[CodegenUnit],
        target: CodegenTarget,
        disk_cache: Cache | None,
        cache_token: str = "",
    ) -> None:
        keys = _compute_keys(units, target)
        self._target, self._disk_key = target, f"cpu {cache_token!r} {' '.join(keys)}"
        cached_data = disk_cache.get(self._disk_key) if disk_cache and keys else None
        self._unfilled_cache = disk_cache if keys and cached_data is None else None
        with LLVM_LOCK:
            self._functions = _decode_functions(cached_data or b"") or [
                _get_or_compile(key, unit, target) for key, unit in zip(keys, units, strict=True)
            ]
            for key, function in zip(keys, self._functions, strict=True):
                _remember_function(key, function)

    @cached_property
    def addresses(self) -> list[int]:
        """The address of each unit's function."""
        symbols = tuple(function.symbol for function in self._functions)
        with LLVM_LOCK:
            self._image = _images.get(symbols) or _LoadedImage(self._functions, self._target)
            _images[symbols] = self._image
        if self._unfilled_cache:
            self._unfilled_cache.put(self._disk_key, _encode_functions(self._functions))
        return self._image.addresses
