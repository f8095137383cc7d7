"""The registries of lowerings: by builtin op name and by custom op code."""

from collections.abc import Callable

from workbench.lowering.format import Lowering

BUILTINS: dict[str, Lowering] = {}
CUSTOMS: dict[str, Lowering] = {}


def lowers(*names: str, table: dict[str, Lowering] = BUILTINS) -> Callable[[Lowering], Lowering]:
    """Return a decorator that registers a function as the lowering of TFLite ops.

    The function takes a `LoweringContext`, and returns one core operand per output of the op.

    Args:
        *names: The builtin op names, such as "ADD", or the custom op codes.
        table: `BUILTINS` or `CUSTOMS`. An existing entry for a name is replaced.

    Returns:
        A decorator that returns the function unchanged.
    """

    def register(lowering: Lowering) -> Lowering:
        table.update(dict.fromkeys(names, lowering))
        return lowering

    return register
