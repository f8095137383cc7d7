"""Links exported libraries into bare-metal firmware, with no C library, and runs it under QEMU."""

import shutil
import subprocess
from typing import NamedTuple

import pytest

from tests.support.c_compiler import run_compiler

_NANOSECONDS_PER_INSTRUCTION = 128  # so that a tick of the counter is less than an instruction


class Board(NamedTuple):
    machine: str
    gcc_cpu: str
    vector_address: int
    ram_address: int
    counter_address: int
    counter_hz: float


_AN547 = Board("mps3-an547", "cortex-m55", 0, 0x60000000, 0x49302018, 20e6)
BOARDS = {
    "cortex-m4": Board("mps2-an386", "cortex-m4", 0, 0x21000000, 0x40028018, 25e6),
    "cortex-m7": Board("mps2-an500", "cortex-m7", 0, 0x60000000, 0x40028018, 25e6),
    "cortex-m33": Board("mps2-an505", "cortex-m33", 0x10000000, 0x80000000, 0x40302018, 20e6),
    "cortex-m55": _AN547,
    "cortex-m85": _AN547,  # QEMU has no Cortex-M85
}
_COMPILERS = {
    "gcc": ["arm-none-eabi-gcc", "-Wl,--no-warn-rwx-segments"],
    "clang": ["clang", "--target=arm-none-eabi", "-fuse-ld=lld"],
}
_LINKER_SCRIPT = """
ENTRY(start)
SECTIONS {
  .vectors %d : { KEEP(*(.vectors)) }
  .text %d : { *(.text*) *(.rodata*) }
  .ARM.exidx : { *(.ARM.exidx*) }
  .bss (NOLOAD) : { *(.bss*) . = ALIGN(8) + 65536; stack_top = .; }
}
"""
_SUPPORT = """
#include <stdint.h>
enum { GUARD = 256, PATTERN = 0xA5, PAINTED_STACK = 16384 };

static void call_host(int operation, const void *argument) {
  register int r0 __asm__("r0") = operation;
  register const void *r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

static void print_word(uint32_t word) {
  char text[10];
  for (int i = 0; i < 8; i++) text[i] = "0123456789abcdef"[word >> (28 - 4 * i) & 15];
  text[8] = ' ';
  text[9] = 0;
  call_host(4, text);
}

static void check_model(volatile uint8_t *memory, uint32_t size, void (*reset)(uint8_t *),
                        void (*invoke)(uint8_t *), int (*self_test)(uint8_t *)) {
  volatile uint32_t *counter = (volatile uint32_t *)COUNTER_ADDRESS;
  volatile uint8_t *stack;
  uint8_t *arena = (uint8_t *)memory + GUARD;
  uint32_t changed_count = 0, stack_bytes = PAINTED_STACK;
  for (uint32_t i = 0; i < size + 2 * GUARD; i++) memory[i] = PATTERN;
  print_word((uint32_t)self_test(arena));
  reset(arena);
  __asm__ volatile("mov %0, sp" : "=r"(stack));
  for (int i = 1; i <= PAINTED_STACK; i++) stack[-i] = PATTERN;
  uint32_t start_ticks = *counter;
  invoke(arena);
  uint32_t ticks = *counter - start_ticks;
  while (stack_bytes && *(stack - stack_bytes) == PATTERN) stack_bytes--;
  for (int i = 0; i < GUARD; i++)
    changed_count += (memory[i] != PATTERN) + (memory[GUARD + size + i] != PATTERN);
  print_word(changed_count);
  print_word(stack_bytes);
  print_word(ticks);
}

static void fail(void) { call_host(0x18, 0); }
void check_models(void);
void start(void) {
#ifdef ENABLE_COPROCESSOR
  *(volatile uint32_t *)0xE000ED88 = 15 << 20;
  __asm__ volatile("isb" ::: "memory");
#endif
  check_models();
  call_host(0x18, (void *)0x20026);
}

extern void stack_top(void);
__attribute__((used, section(".vectors")))
static void (*const vectors[])(void) = {stack_top, start, fail, fail};
"""


class FirmwareResult(NamedTuple):
    self_test_result: int
    changed_guard_bytes: int
    stack_bytes: int
    instruction_count: int


def run_firmware(directory, names, cpu, compiler="gcc", float_abi="hard"):
    """Link the libraries `names` in `directory` into one image. Return the result of each."""
    if not shutil.which("qemu-system-arm"):
        pytest.skip("qemu-system-arm is not installed")
    board = BOARDS[cpu]
    includes = "".join(f'#include "{name}.h"\n' for name in names)
    checks = "".join(
        f"static _Alignas({name.upper()}_ARENA_ALIGNMENT) "
        f"uint8_t {name}[{name.upper()}_ARENA_SIZE + 2 * GUARD];\n"
        f"check_model({name}, {name.upper()}_ARENA_SIZE, "
        f"{name}_reset, {name}_invoke, {name}_self_test);\n"
        for name in names
    )
    main = f"__attribute__((noinline)) void check_models(void) {{\n{checks}}}\n"
    (directory / "main.c").write_text(includes + _SUPPORT + main)
    (directory / "link.ld").write_text(_LINKER_SCRIPT % (board.vector_address, board.ram_address))
    # Without this macro, a floating-point instruction in a library would fault.
    needs_coprocessor = float_abi != "soft" or board is _AN547
    run_compiler(
        directory,
        *_COMPILERS[compiler],
        *(f"-mcpu={board.gcc_cpu}", f"-mfloat-abi={float_abi}", "-mthumb", "-O1"),
        *(
            f"-DCOUNTER_ADDRESS={board.counter_address}",
            *["-DENABLE_COPROCESSOR"] * needs_coprocessor,
        ),
        *("-ffreestanding", "-nostdlib", "-Wl,--gc-sections,--fatal-warnings", "-Wl,-Tlink.ld"),
        *("main.c", "-L.", *(f"-l{name}" for name in names), "-o", "firmware.elf"),
    )
    command = ["qemu-system-arm", "-machine", board.machine, "-nodefaults", "-display", "none"]
    command += ["-semihosting", "-icount", "shift=7,sleep=off", "-kernel", "firmware.elf"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    words = [int(word, 16) for word in process.stderr.splitlines()[-1].split()]
    instructions_per_tick = 1e9 / board.counter_hz / _NANOSECONDS_PER_INSTRUCTION
    return [
        FirmwareResult(*words[start : start + 3], round(words[start + 3] * instructions_per_tick))
        for start in range(0, 4 * len(names), 4)
    ]
