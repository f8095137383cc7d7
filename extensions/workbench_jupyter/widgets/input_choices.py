"""The inputs that the explorer offers."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from workbench.api.base import ModelBase
from workbench.data.audio.clips import AUDIO_SUFFIXES
from workbench.data.default_input import DefaultInput
from workbench.data.input_kinds import accepts_images, has_stated_frontend
from workbench.data.options import InputOptions
from workbench.data.synthetic_inputs import FILLS
from workbench.sources.loader import sample_pictures
from workbench.utils.filesystem import expand_user_path

_ARRAY_SUFFIXES = {".npy", ".npz"}
_IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp"}
_MAX_FILE_COUNT = 40


class InputChoice(NamedTuple):
    inputs: Any
    options: InputOptions


def list_input_choices(
    model: ModelBase, inputs: Any, options: InputOptions
) -> dict[str, InputChoice]:
    """Return choices by label: `inputs`, the files beside it that suit `model`, and the fills.

    Another file replaces the first file of `inputs`. Their other values, and every option, stay.
    """
    values = inputs
    if isinstance(inputs, DefaultInput):
        values, options = inputs.value, InputOptions(**{**inputs.options, **options.to_keywords()})
    key, file = _find_first_file(values)
    if file:
        first_label = file.name
    elif values is None:
        first_label = f"fill: {options.fill}" if options.fill else "default"
    else:
        first_label = "as given"
    choices = {first_label: InputChoice(inputs, options)}
    suffixes = set(_ARRAY_SUFFIXES)
    has_frontend = options.frontend is not None or has_stated_frontend(model.network)
    if has_frontend or (file and file.suffix.lower() in AUDIO_SUFFIXES):
        suffixes.update(AUDIO_SUFFIXES)
    elif accepts_images(model.network):
        suffixes.update(_IMAGE_SUFFIXES)
    directory = file.parent if file else Path()
    paths = sorted(path for path in directory.glob("*.*") if path.suffix.lower() in suffixes)
    for path in [*paths[:_MAX_FILE_COUNT], *(sample_pictures() if model.sample_image else [])]:
        other_values = _replace_value(values, key, path.absolute())
        choices.setdefault(path.name, InputChoice(other_values, options))
    for fill in FILLS:
        choices.setdefault(f"fill: {fill}", InputChoice(None, replace(options, fill=fill)))
    return choices


def _find_first_file(values: Any) -> tuple[Any, Path | None]:
    """Return the key or index of the first path in `values`, if they have several, and the path."""
    if not isinstance(values, Mapping):
        values = dict(enumerate(values)) if isinstance(values, list | tuple) else {None: values}
    for key, value in values.items():
        if isinstance(value, str | os.PathLike):
            return key, expand_user_path(value)
    return None, None


def _replace_value(values: Any, key: Any, path: Path) -> Any:
    if key is None:
        return path
    if isinstance(values, Mapping):
        return {**values, key: path}
    return [*values[:key], path, *values[key + 1 :]]
