"""Lists of ops in messages, so that one cause is stated once."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from workbench.graph.network import Op

_MAX_LISTED_RANGES = 8


def format_index_ranges(indices: Sequence[int]) -> str:
    """Format ascending `indices`, such as "0 to 3, 7"."""
    groups = groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    runs = [[index for _, index in pairs] for _, pairs in groups]
    texts = [f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs]
    omitted_count = sum(map(len, runs[_MAX_LISTED_RANGES:]))
    return ", ".join(texts[:_MAX_LISTED_RANGES]) + f" and {omitted_count:,} more" * bool(
        omitted_count
    )


def format_op_list(ops: Iterable[Op]) -> str:
    """Name every type among `ops`, as in "ops 0 to 3, 7 CONV_2D; op 9 SOFTMAX"."""
    indices_by_type: dict[str, list[int]] = {}
    for op in ops:
        indices_by_type.setdefault(op.type, []).append(op.index)
    return "; ".join(
        f"op{'s' * (len(indices) > 1)} {format_index_ranges(sorted(indices))} {op_type}"
        for op_type, indices in indices_by_type.items()
    )


def group_by_cause(causes: Mapping[Op, str]) -> list[str]:
    """Return one line for each distinct cause, which starts with the ops that have it."""
    ops_by_cause: dict[str, list[Op]] = {}
    for op, cause in causes.items():
        ops_by_cause.setdefault(cause, []).append(op)
    return [
        f"{format_op_list(ops) if ops[1:] else ops[0]}: {cause}"
        for cause, ops in ops_by_cause.items()
    ]
