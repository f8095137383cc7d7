"""The registries of model formats, and of the custom ops that a higher layer lowers."""

from typing import TYPE_CHECKING

from workbench.utils.registry import Registry

if TYPE_CHECKING:
    from workbench.lowering.format import Format, Lowering

FORMATS: "Registry[Format]" = Registry("format", "workbench.formats")
ACCELERATOR_OPS: "Registry[Lowering]" = Registry("accelerator op")
