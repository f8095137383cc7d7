"""A model's machine code: what the emulators run, and what firmware links."""

from itertools import accumulate

import numpy as np

from workbench.backends.cortex_m.kernel import Call, Constant, Pointer, get_instruction_set
from workbench.backends.cortex_m.linker import Linker
from workbench.backends.cortex_m.ops.copy import create_copy_calls
from workbench.backends.cortex_m.plan import Plan
from workbench.targets.target import Cpu


class Library:
    """The linked code of `plan`.

    Attributes:
        linker: Holds the code and the constants.
        invoke, reset: The two entry points.
    """

    def __init__(self, plan: Plan, cpu: Cpu) -> None:
        self.plan, self.cpu = plan, cpu
        self.linker = Linker(cpu)
        self.invoke = self.linker.add_entry_point([c for step in plan.steps for c in step.calls])
        self.reset = self.linker.add_entry_point(self._list_reset_calls())

    def _list_reset_calls(self) -> list[Call]:
        return [
            call
            for offset, initial in self.plan.variables
            for call in create_copy_calls(
                Pointer("arena", offset),
                Pointer(Constant(initial.tobytes())),
                initial.nbytes,
                get_instruction_set(self.cpu),
                4,
            )
        ]

    @property
    def arena_bytes(self) -> int:
        return self.plan.arena_bytes

    @property
    def stack_bytes(self) -> int:
        return max(self.invoke.stack_bytes, self.reset.stack_bytes)

    @property
    def code_bytes(self) -> int:
        return len(self.linker.code)

    @property
    def constant_bytes(self) -> int:
        return len(self.linker.constants)

    @property
    def flash_bytes(self) -> int:
        return self.code_bytes + self.constant_bytes

    def find_steps(self, offsets: np.ndarray) -> np.ndarray:
        """Return the index of the step that each of `offsets`, within `invoke`, belongs to."""
        call_counts = list(accumulate(len(step.calls) for step in self.plan.steps))
        call_indices = np.searchsorted(self.invoke.return_offsets[:-1], offsets, "right")
        return np.searchsorted(call_counts, call_indices, "right")
