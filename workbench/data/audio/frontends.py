"""Resolves the option `frontend` to a front end with checked settings."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import Field, fields
from numbers import Integral, Real
from typing import Any

from workbench.data.audio import MODEL_SERVICES
from workbench.data.audio.frontend import Frontend, Waveform
from workbench.data.audio.mel import LogMel, Mfcc
from workbench.data.audio.micro import MicroFrontend
from workbench.data.audio.mltk import MltkFrontend, read_mltk_settings
from workbench.data.audio.preprocessor import Preprocessor
from workbench.errors import InputError
from workbench.graph import Network
from workbench.utils.messages import format_option, format_option_name

_FRONTENDS = {kind.name: kind for kind in (MicroFrontend, LogMel, Mfcc, Waveform, MltkFrontend)}


def _describe_choices() -> str:
    return (
        f"Pass the one that the model was trained with: {format_option('frontend', 'micro')} "
        "(micro_speech, microWakeWord), logmel, mfcc, waveform (the samples themselves), or a "
        "preprocessor model's file."
    )


def resolve_frontend(frontend: Any, network: Network) -> Frontend:
    """Return the front end that the user's `frontend` describes.

    Args:
        frontend: A name, a model or a model's path; a name or a path followed by
            ":setting=value,setting=value"; or a dict of settings whose "type" is one of the first.
            None is "mltk".
        network: The model, whose metadata has the settings of "mltk".

    Raises:
        InputError: The type or a setting is invalid.
        ModelFileError: The preprocessor model cannot be read.
    """
    kind, settings = _split_settings(MltkFrontend.name if frontend is None else frontend)
    if isinstance(kind, str) and kind == MltkFrontend.name:
        if not (stated_settings := read_mltk_settings(network)):
            raise InputError(
                f"audio needs a front end, and the model states none. {_describe_choices()}"
            )
        settings = stated_settings | settings
    if isinstance(kind, str) and kind in _FRONTENDS:
        return _FRONTENDS[kind](**_check_settings(_FRONTENDS[kind], settings))
    is_name = isinstance(kind, str) and not (set(kind) & set("./") or os.path.exists(kind))  # noqa: PTH110 - "" is no file
    is_model = hasattr(kind, "network") and hasattr(kind, "compile")
    if is_name or not (is_model or isinstance(kind, str | os.PathLike | bytes)):
        raise InputError(
            f"{format_option_name('frontend')} names no front end: got {kind!r:.60}. "
            + _describe_choices()
        )
    model = kind if is_model else MODEL_SERVICES["load"](kind)
    return Preprocessor(model=model, **_check_settings(Preprocessor, settings))


def _split_settings(frontend: Any) -> tuple[Any, dict[str, Any]]:
    if isinstance(frontend, Mapping):
        if "type" not in frontend:
            raise InputError(
                f'A front end\'s settings need the key "type", such as "mfcc", got {[*frontend]}.'
            )
        return frontend["type"], {name: frontend[name] for name in frontend if name != "type"}
    kind, _, text = frontend.rpartition(":") if isinstance(frontend, str) else ("", "", "")
    if not kind or not (kind in _FRONTENDS or ("=" in text and "/" not in text)):
        return frontend, {}
    pairs = (item.partition("=") for item in text.split(","))
    return kind, {name.strip(): _parse_value(value.strip()) for name, _, value in pairs}


def _parse_value(text: str) -> Any:
    for convert in (int, float):
        with suppress(ValueError):
            return convert(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _check_settings(kind: type[Frontend], settings: dict[str, Any]) -> dict[str, Any]:
    declared = {field.name: field for field in fields(kind) if field.metadata}
    for name in settings.keys() - declared.keys():
        raise InputError(
            f"The front end ({kind.name}) has no setting {name!r}. It has {', '.join(declared)}."
        )
    return {name: _check_setting(declared[name], value) for name, value in settings.items()}


def _check_setting(field: Field[Any], value: Any) -> Any:
    if value is field.default:
        return value
    if choices := field.metadata.get("choices"):
        if isinstance(value, str | int) and value in choices:
            return value
        expected = " or ".join(str(choice).lower() for choice in choices)
    elif pattern := field.metadata.get("pattern"):
        if isinstance(value, str) and re.fullmatch(pattern, value):
            return value
        expected = f"like {field.metadata['example']}"
    else:
        kind, (low, high) = field.metadata["kind"], field.metadata["range"]
        is_number = isinstance(value, Integral if kind is int else Real)
        if is_number and not isinstance(value, bool) and low <= value <= high:
            return kind(value)
        expected = f"{'an integer' if kind is int else 'a number'} in [{low}, {high}]"
    raise InputError(f"The front end's {field.name} must be {expected}, got {value!r:.60}.")
