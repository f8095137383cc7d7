"""Audio inputs: decoding, front ends, and the windows of a clip that a model takes."""

from collections.abc import Callable
from typing import Any

from workbench.utils.registry import Registry

# Functions of the layers that run a model, which this one cannot import: "load" is
# `workbench.load`, and "create_runner" returns a function from a network's inputs to its outputs.
MODEL_SERVICES: Registry[Callable[[Any], Any]] = Registry("model service")
