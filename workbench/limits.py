"""Limits on the size of inputs. Change one by assignment: `wb.limits.ops = 500_000`."""

from workbench.errors import LimitError

file_bytes = 2 << 30
ops = 200_000
tensor_bytes = 2 << 30
nesting = 32
loop_iterations = 100_000
attachment_bytes = 64 << 20
audio_seconds = 600
npu_work = 10_000_000_000


def check(limit: str, amount: int, subject: str) -> None:
    """Raise `LimitError` if `amount` exceeds the limit named `limit`. `subject` describes it."""
    maximum = globals()[limit]
    if amount > maximum:
        raise LimitError(
            f"{subject} is {amount:,}, past the limit of {maximum:,}. "
            f"If that is intended, raise workbench.limits.{limit}."
        )
