"""The lines of a log that a serial terminal saved."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from workbench.errors import InputError
from workbench.utils.filesystem import PathLike, read_bytes

# ANSI escape sequences, and control characters other than tabs and line endings.
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\0-\x08\x0b\x0c\x0e-\x1f\x7f]")
# A driver that adds CR to MicroPrintf's CRLF gives CR CR LF, and some firmware prints LF CR.
_LINE_ENDING = re.compile(r"\r{0,2}\n\r?|\r")
# The messages of common fault handlers, and of tflite-micro and its examples.
_FAULT_MESSAGE = re.compile(
    r"(?i)\b(?:hard|bus|usage|mpu|memmanage|segmentation)[ _]?fault|^fault\b|guru meditation"
    r"|fatal error|abort\(\)|invoke(?:\(\))? failed|failed to invoke"
)


class LogFile(NamedTuple):
    """`lines` have no terminal codes. The last is empty if the file ends with a line ending."""

    name: str
    lines: Sequence[str]

    def locate(self, line_number: int) -> str:
        return f"{self.name}, line {line_number}"

    def make_error(self, line_number: int, message: str) -> InputError:
        return InputError(f"{self.locate(line_number)}: {message}")


def read_log(path: PathLike) -> LogFile:
    text = read_bytes(path).decode("utf-8-sig", errors="replace")
    return LogFile(Path(path).name, _LINE_ENDING.split(_TERMINAL_CODES.sub("", text)))


def describe_skipped(log: LogFile, reasons: Sequence[tuple[int, str]]) -> list[str]:
    """Return a note on the first of `reasons`, each a line number and a clause, if there is one."""
    return [f"Skipped at {text}." for text in _describe_first(log, reasons)]


def describe_uncompared(log: LogFile, reasons: Sequence[tuple[int, str]], remedy: str) -> list[str]:
    """Return a diff's problem for the first of `reasons`, if there is one."""
    return [f"Not compared in full at {text}. {remedy}" for text in _describe_first(log, reasons)]


def describe_device_fault(log: LogFile, start_line_number: int) -> list[str]:
    """Return a diff's problem for the first fault message after `start_line_number`, if any."""
    for line_number, line in enumerate(log.lines[start_line_number:], start_line_number + 1):
        if _FAULT_MESSAGE.search(line):
            return [
                f"The device reports a fault at line {line_number} of {log.name}: "
                f"{line.strip()[-80:]!r}. Fix its cause, such as a small arena or stack, and "
                "capture the log again."
            ]
    return []


def _describe_first(log: LogFile, reasons: Sequence[tuple[int, str]]) -> list[str]:
    if not reasons:
        return []
    (line_number, reason), more_count = min(reasons), len(reasons) - 1
    suffix = f" (and {more_count:,} more)" * bool(more_count)
    return [f"line {line_number} of {log.name}{suffix}: {reason}"]
