"""A view that the kernel redraws, under a row of controls."""

import json
import secrets
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import anywidget
import traitlets
from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle, display

from workbench.utils.display import Displayable
from workbench.utils.messages import get_flag_spelling, use_flag_spelling
from workbench.views.assets import append_script, read_script, render_view
from workbench.views.markup import encode_json_attribute, tag
from workbench_jupyter.widgets.controls import Control

_INACTIVE_TEXT = "The controls are inactive: no kernel holds this view. Run the cell to use them."
_EMPTY_OUTPUT = {"text/html": "", "text/plain": ""}


def _read_source(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _is_run_from_jupyterlab() -> bool:
    """Return whether the running cell's request has the metadata that JupyterLab adds."""
    kernel = getattr(get_ipython(), "kernel", None)
    return kernel is not None and "deletedCells" in kernel.get_parent().get("metadata", {})


class LiveView(anywidget.AnyWidget):
    """The state that the kernel and `live.js` share."""

    _esm = (
        f"{read_script()}\nconst PANEL_STYLE = {json.dumps(_read_source('live.css'))};\n"
        f"const INACTIVE_TEXT = {json.dumps(_INACTIVE_TEXT)};\n{_read_source('live.js')}"
    )

    key = traitlets.Unicode().tag(sync=True)  # the model's id
    controls = traitlets.List(traitlets.Dict()).tag(sync=True)
    status = traitlets.Unicode().tag(sync=True)
    is_error = traitlets.Bool(False).tag(sync=True)  # whether `status` is an error
    # The HTML of each view. One that does not change keeps its state in the browser.
    parts = traitlets.List(traitlets.Unicode()).tag(sync=True)
    revision = traitlets.Int(0).tag(sync=True)  # counts the changes of `parts`
    selection = traitlets.Any(None).tag(sync=True)  # [graph, op], or None
    output = traitlets.Dict().tag(sync=True)  # the selected op's index and output
    budget = traitlets.Int(None, allow_none=True)  # the last value of the view's SRAM slider


class Panel(Displayable):
    """Displayed as an element that `live.js` fills, and a static copy that shows if it does not.

    A widget output would be an error in a reopened notebook, and JupyterLab runs the script without
    one. Any other front end gets an empty one, until it reports that the script runs.
    """

    def __init__(self, *controls: Control) -> None:
        key = secrets.token_hex(16)
        self.live = LiveView(model_id=key, key=key)
        self._controls = controls
        self._flags = get_flag_spelling()  # of the interface that created the panel
        self._parts: Sequence[Any] = ()
        self._encoded_op_outputs: str | None = None
        self._copies: list[DisplayHandle] = []
        self._widget_outputs: list[DisplayHandle] = []
        self._is_connected = False
        for control in controls:
            control.observe(self._send_controls)
        self._send_controls()
        self.live.on_msg(self._handle_message)

    def set_status(self, text: str, is_error: bool = False) -> None:
        with self.live.hold_sync():
            self.live.status, self.live.is_error = text, is_error

    def set_op_outputs(self, outputs: Mapping[int, Any]) -> None:
        """Set the side panel's data for the static copy, which has no kernel to ask."""
        self._encoded_op_outputs = encode_json_attribute(outputs)

    def show(self, *parts: Any) -> None:
        self._parts = parts
        self.live.parts = [str(render_view(part)) for part in parts]
        self.live.revision += 1
        for copy in self._copies:
            copy.update(self._make_static_copy(), raw=True)

    def describe_settings(self) -> str:
        """Return the controls' values for the static copy, unless the view states them."""
        return ""

    def handle_removal(self) -> None:
        """Respond to the removal of the panel from the page."""

    def _send_controls(self, _: Any = None) -> None:
        self.live.controls = [control.to_json() for control in self._controls]

    def _handle_message(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        if message["type"] == "connected":
            self._is_connected = True
            while self._widget_outputs:
                self._widget_outputs.pop().update(_EMPTY_OUTPUT, raw=True)
        elif message["type"] == "removed":
            self.handle_removal()
        else:
            try:
                with use_flag_spelling(self._flags):
                    if message["type"] == "budget":
                        self.live.budget = message["value"]
                    else:
                        self._controls[message["index"]].value = message["value"]
            finally:
                self.live.send({"type": "handled"})

    def _repr_html_(self) -> str:
        note = tag("p", f"{self.describe_settings()} {_INACTIVE_TEXT}".strip(), class_="note")
        return append_script(
            render_view(
                tag("div", note, class_="verdict"),
                *self._parts,
                data_copy=self.live.key,
                data_revision=self.live.revision,
                data_outputs=self._encoded_op_outputs,
            )
        )

    def _make_static_copy(self) -> dict[str, str]:
        return {"text/html": self._repr_html_(), "text/plain": repr(self)}

    def _ipython_display_(self) -> None:
        if not (self._is_connected or _is_run_from_jupyterlab()):
            bundle, _ = self.live._repr_mimebundle_() or ({}, {})
            # A front end without widgets shows nothing, instead of the widget's repr.
            output = display({**bundle, "text/plain": ""}, raw=True, display_id=True)
            self._widget_outputs.append(output)
        host = tag("workbench-panel", data_key=self.live.key)
        display({"text/html": str(host), "text/plain": ""}, raw=True)
        self._copies.append(display(self._make_static_copy(), raw=True, display_id=True))
