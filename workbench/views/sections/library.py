"""Views of the cortex-m backend's code, and of its exported files."""

from markupsafe import Markup

from workbench.backends.cortex_m.model_library import ModelLibrary
from workbench.transforms.library_export import ExportedLibrary
from workbench.utils.formatting import format_si_count
from workbench.views.amounts import format_size
from workbench.views.elements import render_figures, render_summary, render_table_section
from workbench.views.markup import join, tag
from workbench.views.registry import render_result


def _render_sizes(library: ModelLibrary) -> Markup:
    sizes = {
        "Arena": library.arena_bytes,
        "Stack": library.stack_bytes,
        "Code": library.code_bytes,
        "Constants": library.constant_bytes,
    }
    figures = {name: format_size(size) for name, size in sizes.items()}
    instructions = format_si_count(library.plan.estimated_instructions)
    return render_figures(figures | {"Instructions (estimated)": instructions})


@render_result.register(ModelLibrary)
def render_library(library: ModelLibrary, is_open: bool = True) -> Markup:
    return join(
        [
            render_summary(library.summary()),
            _render_sizes(library),
            render_table_section(library.table, "Results in the arena", is_open=is_open),
        ]
    )


@render_result.register(ExportedLibrary)
def render_exported_library(exported: ExportedLibrary) -> Markup:
    return join(
        [
            render_summary(exported.summary()),
            _render_sizes(exported.library),
            tag("pre", exported.usage, class_="source"),
            render_table_section(exported.table, "Inputs and outputs", is_open=True),
        ]
    )
