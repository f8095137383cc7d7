"""Backends, which compile and run core graphs, and their registry."""

from typing import TYPE_CHECKING

from workbench.utils.registry import Registry

if TYPE_CHECKING:
    from workbench.backends.base import Backend

BACKENDS: "Registry[Backend]" = Registry("backend", "workbench.backends")
