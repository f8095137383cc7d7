"""The model graph, drawn."""

from workbench.views.graph.view import GraphView

__all__ = ["GraphView"]
