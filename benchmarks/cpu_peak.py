"""One core's peak throughput: the backend's inner loop alone, on data in the L1 cache."""

import ctypes
from dataclasses import dataclass

import numpy as np

from workbench.backends.cpu.arrays import copy_aligned
from workbench.backends.cpu.codegen.targets import DotProduct, get_host_target
from workbench.backends.cpu.kernels.tile import RegisterTile
from workbench.backends.cpu.lowering.tile_selection import choose_tile
from workbench.backends.cpu.runtime.jit import JitLibrary
from workbench.backends.llvm.builder import POINTER, VOID, FunctionBuilder
from workbench.core.dtypes import FLOAT32

K_STEPS, ITERATIONS = 64, 4000


@dataclass(frozen=True)
class InnerLoop:
    tile: RegisterTile

    def build_function(self, name, target):
        code = FunctionBuilder(name, VOID, [POINTER])
        (memory,) = code.parameters
        accumulators = self.tile.init_accumulators(code, memory)
        for _ in code.loop(0, ITERATIONS, carried=accumulators):
            self.tile.multiply(
                code,
                accumulators,
                memory,
                self.tile.compute_row_offsets(4 * K_STEPS + 64),
                memory,
                K_STEPS * self.tile.dot.depth,
            )
        code.store(sum(accumulators[1:], accumulators[0]), memory)
        code.write("ret void")
        return code


def measure_peak_rates(clock):
    """Return MACs per second in float32, and with the fastest dot product that takes any int8.

    Winograd and dot products of split weights need fewer instructions, so they can exceed this.
    """
    target, rates = get_host_target(None), {}
    for kind, dot in (
        ("float", DotProduct(FLOAT32, FLOAT32, FLOAT32)),
        ("integer", target.dots[0]),
    ):
        tile = choose_tile(target, dot, dot.weight, 5040, 5040, 5040)
        library = JitLibrary([InnerLoop(tile)], target, None)
        loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.addresses[0])
        memory, times = copy_aligned(np.zeros(1 << 16, np.uint8)), []
        for _ in range(300):
            start = clock()
            loop(memory.ctypes.data)
            times.append(clock() - start)
        rates[kind] = ITERATIONS * K_STEPS * tile.rows * tile.columns * dot.depth / min(times)
    return rates
