"""Where model files come from."""

from collections.abc import Callable
from pathlib import Path

from workbench.utils.registry import Registry

# By file name: a function that takes that name, builds the sample once, and returns its path.
SAMPLE_BUILDERS: Registry[Callable[[str], Path]] = Registry("sample")
