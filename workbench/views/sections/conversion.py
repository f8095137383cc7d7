"""The card of a converted model."""

from markupsafe import Markup

from workbench.transforms.convert.result import ConversionResult
from workbench.views.elements import render_figures, render_summary, render_table_section
from workbench.views.markup import join
from workbench.views.registry import render_result


@render_result.register(ConversionResult)
def render_conversion_result(result: ConversionResult) -> Markup:
    figures = {
        "Source ops": f"{len(result.source.main.ops):,}",
        "TFLite ops": f"{len(result.network.main.ops):,}",
        "Fused activations": f"{result.fused_activation_count:,}",
        "Transposes": f"{result.transpose_count:,}",
    }
    return join(
        [
            render_summary(result.summary()),
            render_figures(figures),
            render_table_section(result.table, "What the source's ops became", is_open=True),
            render_table_section(result.ops, "Ops"),
        ]
    )
