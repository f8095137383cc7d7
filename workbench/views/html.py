"""Any result as a notebook output."""

from workbench.utils.display import Displayable
from workbench.utils.gc_utils import disable_gc
from workbench.views.assets import append_script, render_view
from workbench.views.registry import render_result

# Importing a section registers its views.
from workbench.views.sections import (  # noqa: F401
    accuracy,
    conversion,
    diff,
    evaluation,
    fit,
    library,
    memory,
    npu,
    quantization,
    runs,
    timing,
)


@disable_gc()
def to_html(result: Displayable) -> str:
    """Return static HTML for `result`, and the script that makes it interactive."""
    return append_script(render_view(render_result(result)))
