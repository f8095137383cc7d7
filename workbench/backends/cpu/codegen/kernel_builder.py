"""A function builder that limits LLVM's loop strength reduction to the innermost loops.

That pass searches the reassociations of each address across all loops around it, which takes up
to a quarter of a kernel's compile time. It does not look through `freeze`, which emits no code.
"""

import re
from collections.abc import Sequence

from workbench.backends.llvm.builder import FunctionBuilder, Register

_BASE_POINTER = re.compile(r"(?<=getelementptr i8, ptr )%\w+")


class KernelBuilder(FunctionBuilder):
    """Freezes the counter of each outer loop, and the base pointers of each innermost loop."""

    _last_loop_line_index = -1

    def _close_phis(
        self,
        line_index: int,
        phis: Sequence[Register],
        entry_block: str,
        initial: Sequence[Register],
        next_values: Sequence[Register],
    ) -> None:
        if self._last_loop_line_index > line_index:  # that loop is nested in this one
            counter, *carried = next_values
            next_values = [self.emit(counter.type, f"freeze {counter}"), *carried]
        else:
            line_index += self._freeze_base_pointers(line_index, phis)
        self._last_loop_line_index = line_index
        super()._close_phis(line_index, phis, entry_block, initial, next_values)

    def _freeze_base_pointers(self, line_index: int, phis: Sequence[Register]) -> int:
        """Freeze the invariant pointers of the loop at `line_index`. Return their count."""
        body = self._lines[line_index:]
        variant_names = {line.partition(" ")[0] for line in body} | {phi.name for phi in phis}
        frozen_names: dict[str, str] = {}

        def replace_pointer(match: re.Match[str]) -> str:
            if match[0] in variant_names:
                return match[0]
            return frozen_names.setdefault(match[0], f"{match[0]}.{phis[0].name[1:]}")

        self._lines[line_index:] = [_BASE_POINTER.sub(replace_pointer, line) for line in body]
        branch_index = line_index - 2  # the branch into the loop, and its label, precede the body
        self._lines[branch_index:branch_index] = [
            f"{frozen_name} = freeze ptr {name}" for name, frozen_name in frozen_names.items()
        ]
        return len(frozen_names)
