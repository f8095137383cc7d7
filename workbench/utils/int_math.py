"""Integer rounding."""


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, divisor: int) -> int:
    return ceil_div(value, divisor) * divisor
