"""The cpu backend: vector code that LLVM generates for each shape, with no C compiler."""

from workbench.backends.cpu.backend import CpuBackend

BACKEND = CpuBackend()
