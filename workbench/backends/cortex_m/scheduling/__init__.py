"""Chooses the kernels, the cascades and the arena's layout, for a budget of RAM."""

from workbench.backends.cortex_m.scheduling.planner import create_plan

__all__ = ["create_plan"]
