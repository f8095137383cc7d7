"""Estimates of the instructions that tflite-micro with CMSIS-NN executes on a Cortex-M."""

from workbench.targets.instructions.estimator import (
    estimate_instructions,
    estimate_network_instructions,
)

__all__ = ["estimate_instructions", "estimate_network_instructions"]
