"""The integer options of tflite-micro's custom ops, and which of its signal ops keep state."""

import struct

from flatbuffers import flexbuffers

from workbench.errors import InvalidModelError
from workbench.graph import Op

STATEFUL_SIGNAL_OPS = frozenset(
    f"Signal{name}"
    for name in ("Delay", "FilterBankSpectralSubtraction", "Framer", "OverlapAdd", "Stacker")
)


def read_int_option(op: Op, name: str, minimum: int = 0, maximum: int = 2**31 - 1) -> int:
    """Return an integer or boolean of the flexbuffer map in `op.custom_options`.

    Raises:
        InvalidModelError: The option is unreadable, or is not in [`minimum`, `maximum`].
    """
    try:
        value = int(flexbuffers.GetRoot(op.custom_options or b"").AsMap[name].AsInt)
    except (struct.error, AssertionError, LookupError, TypeError, ValueError) as error:
        raise InvalidModelError(f"custom_options is damaged or has no integer {name}.") from error
    if not minimum <= value <= maximum:
        raise InvalidModelError(f"{name} must be in [{minimum}, {maximum}], got {value}.")
    return value
