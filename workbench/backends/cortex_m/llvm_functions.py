"""Compiles an `IRFunction` to a `MachineFunction`."""

import re
from functools import cache, lru_cache
from typing import Any

from workbench.backends.cortex_m.kernel import IRFunction, MachineFunction
from workbench.backends.llvm.builder import render_module
from workbench.backends.llvm.compiler import LLVM_LOCK, compile_module, load_llvm
from workbench.targets.target import Cpu

# By `Cpu.kernels`: the triple, the core that LLVM schedules for, and features without the FPU.
_TARGETS = {
    "dsp": ("thumbv7em-unknown-none-eabi", "cortex-m4", "-fpregs"),
    "mve": ("thumbv8.1m.main-unknown-none-eabi", "cortex-m55", "+mve,-mve.fp,-vfp2sp"),
}
_ATTRIBUTES = '"no-realign-stack" "no-jump-tables"="true" "frame-pointer"="none"'
_FRAME_DIRECTIVE = re.compile(r"^\s*\.(save|vsave|pad)\s+(.*)", re.MULTILINE)


@cache
def _get_target_machine(instruction_set: str) -> Any:
    triple, core, features = _TARGETS[instruction_set]
    return load_llvm().Target.from_triple(triple).create_target_machine(core, features, opt=2)


def compile_function(function: IRFunction, cpu: Cpu) -> MachineFunction:
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(function).__name__).lower().strip("_")
    text = render_module([function.build_function(name)], _ATTRIBUTES)
    return _compile_text(name, text, cpu.kernels)


@lru_cache(maxsize=1024)  # by text, since an `IRFunction` may keep a whole graph alive
def _compile_text(name: str, text: str, instruction_set: str) -> MachineFunction:
    llvm, machine = load_llvm(), _get_target_machine(instruction_set)
    with LLVM_LOCK:
        object_file = llvm.ObjectFileRef.from_data(compile_module(text, machine))
        sections = {item.name(): item.data() for item in object_file.sections()}
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            assembly = machine.emit_assembly(module)
    if b".rel.text" in sections:
        raise AssertionError(f"{name} calls a function or reads a global:\n{assembly}")
    return MachineFunction(name, sections[b".text"], _count_stack_bytes(assembly))


def _count_stack_bytes(assembly: str) -> int:
    """Add up the unwinding directives, which describe each change of the stack pointer."""
    return sum(
        int(operands[1:])
        if directive == "pad"
        else (operands.count(",") + 1) * (8 if directive == "vsave" else 4)
        for directive, operands in _FRAME_DIRECTIVE.findall(assembly)
    )
