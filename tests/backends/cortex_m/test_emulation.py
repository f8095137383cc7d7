"""The emulators, their guards and the cycle model, on small assembled functions."""

import multiprocessing
import shutil
import signal
import threading
import time

import numpy as np
import psutil
import pytest

from tests.support.cortex_m import CORES, require_emulator
from workbench.backends.cortex_m.assembler.thumb import ThumbAssembler
from workbench.backends.cortex_m.assembler.thumb_operands import LR, PC, R0, R1, R2, R3, R4, SP
from workbench.backends.cortex_m.emulation.cycles import Cost
from workbench.backends.cortex_m.emulation.device import EmulatedDevice, acquire_device
from workbench.backends.cortex_m.emulation.emulator import EmulationError
from workbench.backends.cortex_m.emulation.instructions import InstructionKind, decode_instructions
from workbench.backends.cortex_m.kernel import Call, Constant, Pointer
from workbench.backends.cortex_m.library import Library
from workbench.backends.cortex_m.plan import Plan, Step
from workbench.errors import UnsupportedError
from workbench.targets.target import CPUS

ARENA, ARENA_BYTES = Pointer("arena"), 64


def link(cpu, *bodies, arguments=(ARENA,)):
    """Return a library with one step for each of `bodies`, which emit a function's instructions."""
    require_emulator(cpu)
    steps = []
    for emit_body in bodies:
        code = ThumbAssembler()
        emit_body(code)
        code.bx()
        steps.append(Step(None, [Call(code.finish("test"), arguments)]))
    return Library(Plan(steps, ARENA_BYTES, [], [], [], {}, 0), CPUS[cpu])


def make_loop(count):
    def emit_loop(code):
        with code.loop(R1, count):
            code.ldr(R2, R0)
            code.ldr(R3, R0, 4)
            for _ in range(600):  # longer than a block of QEMU, and than a page
                code.add(R2, R2, R3)
            code.str(R2, R0)

    return emit_loop


@pytest.mark.parametrize(("cpu", "cycles"), [("cortex-m4", 608), ("cortex-m55", 607)])
def test_costs_of_a_loop_follow_the_documented_rules(cpu, cycles):
    device = EmulatedDevice(link(cpu, *map(make_loop, (2, 10, 1010, 2))))
    device.arena.view(np.int32)[:2] = 0, 1
    _, short, long, _ = device.measure_steps()
    assert Cost(*np.subtract(long, short)) == Cost(1000 * 605, 1000 * cycles)
    assert device.arena.view(np.int32)[0] == 600 * 1024


@pytest.mark.parametrize("cpu", CORES)
def test_arguments_beyond_four_are_passed_on_the_stack(cpu):
    def emit_sum(code):
        code.push([R4, LR])
        code.ldr(R4, SP, 12)
        code.ldr(R4, R4)
        code.ldr(R2, SP, 8)
        code.add(R4, R4, R2)
        code.str(R4, R0)
        code.pop([R4, PC])

    constant = Pointer(Constant(np.array([1, 1_000_000], np.int32).tobytes()), 4)
    device = EmulatedDevice(
        link(cpu, emit_sum, arguments=(Pointer("arena", 8), 0, 0, 0, -7, constant))
    )
    device.invoke()
    assert device.arena.view(np.int32)[2] == 999_993


@pytest.mark.parametrize("cpu", CORES)
@pytest.mark.parametrize(("base", "offset"), [(R0, ARENA_BYTES), (R0, -1), (SP, -1)])
def test_write_outside_the_arena_or_the_stated_stack_is_detected(cpu, base, offset):
    def emit_store(code):
        code.mov(R1, 0)
        code.strb(R1, base, offset)

    with pytest.raises(EmulationError, match="wrote outside its memory"):
        EmulatedDevice(link(cpu, emit_store)).invoke()


@pytest.mark.parametrize("cpu", CORES)
def test_fault_and_timeout_raise_and_leave_the_device_usable(cpu):
    bodies = (
        lambda code: code.emit(0xDE00),  # udf
        lambda code: code.b(code.bind()),
        lambda code: code.str(R0, R0),
    )
    device = EmulatedDevice(link(cpu, *bodies))
    for index in (0, 1):
        device.emulator.timeout_seconds = 0.3 if index else 60
        with pytest.raises(EmulationError, match=r"fault|ended at|did not return"):
            device.run_step(index)
    device.emulator.timeout_seconds = 60
    device.run_step(2)
    assert device.arena.view(np.uint32)[0] % 16 == 0


@pytest.mark.parametrize("cpu", CORES)
@pytest.mark.parametrize("method", ["invoke", "measure_steps"])
def test_interrupt_ends_an_emulation(cpu, method):
    device = EmulatedDevice(link(cpu, lambda code: code.b(code.bind())))
    device.emulator.timeout_seconds = 20
    start = time.monotonic()
    threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            getattr(device, method)()
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert time.monotonic() - start < device.emulator.timeout_seconds


def test_idle_qemu_process_that_was_killed_is_replaced():
    device = EmulatedDevice(link("cortex-m55", lambda code: code.str(R0, R0)))
    device.invoke()
    process = device.emulator._resources.get_process(())
    process.kill()
    process.wait()
    device.arena[:] = 0
    device.invoke()
    assert device.arena.any()


def test_missing_qemu_names_the_package(monkeypatch):
    library = link("cortex-m55", lambda code: None)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(UnsupportedError, match="apt install qemu-system-arm"):
        EmulatedDevice(library)


def test_idle_emulator_processes_are_bounded():
    for _ in range(7):
        with acquire_device(link("cortex-m55", lambda code: None)) as device:
            device.invoke()
    names = [child.name() for child in psutil.Process().children()]
    assert 1 <= names.count("qemu-system-arm") <= 4


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_forked_child_does_not_share_the_emulator():
    library = link("cortex-m55", lambda code: None)

    def fill_arena(value):
        with acquire_device(library) as device:
            device.arena[:] = value
            device.invoke()
        return device

    device = fill_arena(1)
    child = multiprocessing.get_context("fork").Process(target=fill_arena, args=(2,))
    child.start()
    child.join()
    device.invoke()
    assert (child.exitcode, set(device.arena)) == (0, {1})


# The encodings are those that GNU as gives.
@pytest.mark.parametrize(
    ("halfwords", "kind", "word_count"),
    [
        ((0x6801,), InstructionKind.LOAD, 1),  # ldr r1, [r0]
        ((0x5681,), InstructionKind.LOAD, 1),  # ldrsb r1, [r0, r2]
        ((0xF880, 0x8000), InstructionKind.STORE, 1),  # strb r8, [r0]
        ((0xB570,), InstructionKind.MULTIPLE, 4),  # push {r4-r6, lr}
        ((0xE9D0, 0x2300), InstructionKind.MULTIPLE, 2),  # ldrd r2, r3, [r0]
        ((0xED2D, 0x8B10), InstructionKind.MULTIPLE, 16),  # vpush {d8-d15}
        ((0xFBB1, 0xF0F2), InstructionKind.DIVIDE, 1),  # udiv r0, r1, r2
        ((0xFB21, 0x0002), InstructionKind.SIMPLE, 1),  # smlad r0, r1, r2, r0
        ((0xF00F, 0xC003), InstructionKind.LOOP_END, 1),  # le lr, .
        ((0xECB0, 0x1E10), InstructionKind.VECTOR_MEMORY, 1),  # vldrb.8 q0, [r0], #16
        ((0xEC90, 0x0F02), InstructionKind.VECTOR_GATHER, 1),  # vldrb.s32 q0, [r0, q1]
        ((0xEEF0, 0x4F22), InstructionKind.VECTOR_MULTIPLY, 1),  # vmlava.s8 r4, q0, q1
        ((0xFF22, 0x0B44), InstructionKind.VECTOR_MULTIPLY, 1),  # vqrdmulh.s32 q0, q1, q2
        ((0xEF22, 0x0844), InstructionKind.VECTOR_INTEGER, 1),  # vadd.i32 q0, q1, q2
    ],
)
def test_instruction_is_classified(halfwords, kind, word_count):
    (instruction,) = decode_instructions(np.array(halfwords, np.uint16).view(np.uint8).data)
    assert instruction == (kind, 2 * len(halfwords), word_count)
