"""Converts printed numbers, decimal or hexadecimal, to the values of a tensor."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from workbench.analysis.diff.baselines import get_real_range
from workbench.errors import InputError
from workbench.graph import Tensor
from workbench.utils.formatting import format_count

_TOKEN = re.compile(r"[^\s,;\[\]{}()|\"]+")
_INTEGER = re.compile(r"[-+]?[0-9]{1,20}")
_DECIMAL = re.compile(r"(?i)[-+]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf)")
_FIXED_POINT = re.compile(r"[-+]?[0-9]*\.([0-9]+)")
_BARE_HEX = re.compile(r"[0-9a-fA-F]+")
_PREFIXED_HEX = re.compile(r"0[xX][0-9a-fA-F]+|0+")  # "%#x" prints zero without the prefix
_PROMOTED_WIDTH = 8  # "%02x" promotes a negative int8_t to int, and prints ffffff80


class PrintedValues(NamedTuple):
    """The values of a tensor.

    Attributes:
        array: The values, usually flat.
        rounding_error: The largest error that printing them with few decimals can have caused.
        open_end: The file and line of the last value, if the file ends directly after it.
    """

    array: np.ndarray
    rounding_error: float = 0.0
    open_end: str = ""


def split_tokens(text: str) -> list[str]:
    return _TOKEN.findall(text)


def is_number(token: str) -> bool:
    return any(pattern.fullmatch(token) for pattern in (_DECIMAL, _BARE_HEX, _PREFIXED_HEX))


def detect_radix(tensor: Tensor, tokens: Sequence[str]) -> int | None:
    """Return 10 or 16, or None if `tokens` are only digits, which fit either."""
    if not all(map(_BARE_HEX.fullmatch, tokens)):
        return 16 if all(map(_PREFIXED_HEX.fullmatch, tokens)) else 10
    lettered_count = sum(not token.isdigit() for token in tokens)
    if all(len(token) % 2 == 0 for token in tokens):
        is_bytes = len(tokens) != tensor.size and sum(map(len, tokens)) == 2 * tensor.nbytes
        if is_bytes or lettered_count or any(token[0] == "0" for token in tokens):
            return 16
    if tensor.dtype.kind in "iu" and lettered_count > 1:  # one letter may be a damaged digit
        return 16
    is_too_wide = any(2 * tensor.dtype.itemsize < len(token) for token in tokens)
    return 10 if lettered_count or is_too_wide else None


def parse_values(tensor: Tensor, tokens: Sequence[str], radixes: Collection[int]) -> PrintedValues:
    """Convert `tokens`. If their radix is unclear, `radixes`, those of the other tensors, decide.

    Raises:
        InputError: A token is invalid, the count is not the tensor's, or the radix is unknown.
    """
    radix = detect_radix(tensor, tokens)
    is_padded = all(len(token) == 2 * tensor.dtype.itemsize for token in tokens)
    if radix is None and is_padded and len(tokens) == tensor.size and len(radixes) != 1:
        raise InputError(
            f"the values of {tensor} may be decimal or hexadecimal. Print them with %+d or 0x%x."
        )
    may_be_hex = set(radixes) == {16} and (is_padded or tensor.dtype.kind in "iu")
    if tokens and (radix == 16 or (radix is None and may_be_hex)):
        return PrintedValues(_parse_hex(tensor, tokens))
    return _parse_decimal(tensor, tokens)


def decode_bytes(tensor: Tensor, data: bytes) -> np.ndarray:
    """Convert the little-endian bytes of `tensor`."""
    if tensor.bits or tensor.dtype.hasobject:
        raise InputError(f"{tensor} cannot be read as bytes. Print its values in decimal.")
    _check_count(tensor, len(data), tensor.nbytes, "byte")
    return np.frombuffer(data, tensor.dtype)


def _check_count(tensor: Tensor, count: int, expected_count: int, noun: str) -> None:
    if count != expected_count:
        cause = "is cut off or damaged" if count < expected_count else "is mixed with other output"
        raise InputError(
            f"got {format_count(count, noun)} for {tensor}, which has {expected_count:,}. "
            f"The dump {cause}, or it is of another tensor or model."
        )


def _parse_hex(tensor: Tensor, tokens: Sequence[str]) -> np.ndarray:
    """Read each token as the bit pattern of one element, or all as the bytes in memory order."""
    digits = [token.lower().removeprefix("0x") for token in tokens]
    widths, element_width = set(map(len, digits)), 2 * tensor.dtype.itemsize
    is_packed = max(widths) > max(element_width, _PROMOTED_WIDTH) or len(digits) == 1 < tensor.size
    if is_packed or (widths == {2} and len(digits) != tensor.size):
        text = "".join(digits)
        return decode_bytes(tensor, bytes.fromhex(text[: len(text) // 2 * 2]))
    _check_count(tensor, len(digits), tensor.size, "value")
    sign_extension = "f" * (_PROMOTED_WIDTH - element_width)
    data = bytearray()
    for token, text in zip(tokens, digits, strict=True):
        text = text.removeprefix(sign_extension) if len(text) == _PROMOTED_WIDTH else text
        if len(text.lstrip("0")) > element_width:
            raise InputError(f"{token!r:.40} does not fit {tensor}. The line is damaged.")
        data += int(text, 16).to_bytes(tensor.dtype.itemsize, "little")
    return decode_bytes(tensor, bytes(data))


def _parse_decimal(tensor: Tensor, tokens: Sequence[str]) -> PrintedValues:
    for token in tokens:
        if not _DECIMAL.fullmatch(token):
            raise InputError(f"{token!r:.40} is not a decimal number. The line is damaged.")
    _check_count(tensor, len(tokens), tensor.size, "value")
    is_integer = tensor.dtype.kind in "iub"
    if is_integer and all(map(_INTEGER.fullmatch, tokens)):
        return PrintedValues(np.array([int(token) for token in tokens]))
    array = np.array([float(token) for token in tokens])
    if is_integer and _holds_quantized_integers(tensor, array):
        return PrintedValues(array.astype(np.int64))
    if is_integer and not tensor.quantization:
        raise InputError(f"{tensor} holds integers, and these values are not.")
    decimal_counts = {len(m[1]) if (m := _FIXED_POINT.fullmatch(t)) else 0 for t in tokens}
    decimal_count = decimal_counts.pop() if len(decimal_counts) == 1 else 0
    return PrintedValues(array, 0.5 * 10.0**-decimal_count if decimal_count else 0.0)


def _holds_quantized_integers(tensor: Tensor, array: np.ndarray) -> bool:
    """Whether floats, as `numpy.savetxt` writes any array, are integers and not real values."""
    if not ((np.abs(array) < 2**63) & (array == np.trunc(array))).all():
        return False
    if tensor.quantization is None:
        return True
    (low, high), margin = get_real_range(tensor), tensor.quantization.scale
    return not (low - margin <= array.min() and array.max() <= high + margin)
