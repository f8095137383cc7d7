"""The interface of an emulator."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

MEMORY_ADDRESS = 0x6000_0000  # external RAM in the Cortex-M memory map, which is executable
TIMEOUT_SECONDS = 600


# The blocks that a call executes, in order: each a uint64 with the address in its low word and the
# size in bytes in its high word. Only the last instruction of a block may branch.
type Trace = np.ndarray


class EmulationError(RuntimeError):
    """The code faulted or did not return, which is a defect of the compiler."""


class Emulator(ABC):
    """A core with one memory, from `MEMORY_ADDRESS`. Code must not change once it has run.

    Attributes:
        memory: The bytes of that memory, which may be read and written between calls.
        timeout_seconds: For one call.
    """

    memory: np.ndarray
    timeout_seconds: float = TIMEOUT_SECONDS

    @abstractmethod
    def call(self, address: int, arguments: Sequence[int], stack_address: int) -> int:
        """Call the Thumb function at `address` with up to four arguments, and return r0."""

    @abstractmethod
    def trace(self, address: int, arguments: Sequence[int], stack_address: int) -> Trace:
        """Call a function as `call` does, and return the blocks that it executes."""
