"""The controls of a panel. `live.js` draws them."""

from typing import Any, Literal

import traitlets

type ControlKind = Literal["select", "number", "range", "checkbox", "button"]


class Control(traitlets.HasTraits):
    """A labelled value that the user or the kernel sets. A button's value counts its clicks.

    Args:
        kind: The HTML element or input type.
        label: The text beside the control, or on the button.
        value: The initial value.
        **settings: `options` for a select; `min` and `max` for a number or a range.
    """

    value = traitlets.Any()
    label = traitlets.Unicode()
    is_hidden = traitlets.Bool(False)

    def __init__(self, kind: ControlKind, label: str, value: Any, **settings: Any) -> None:
        super().__init__(label=label, value=value)
        self.kind, self.settings = kind, settings

    def to_json(self) -> dict[str, Any]:
        state = {"label": self.label, "value": self.value, "hidden": self.is_hidden}
        return {"kind": self.kind, **state, **self.settings}
