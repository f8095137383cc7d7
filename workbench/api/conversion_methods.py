"""The methods of `Model` that convert it and save it."""

from pathlib import Path
from typing import Self

from workbench.api.base import ModelBase
from workbench.api.options import check_keywords
from workbench.utils.filesystem import PathLike, expand_user_path
from workbench.utils.notebook_progress import show_notebook_progress
from workbench.utils.output_files import MODEL_OUTPUT, check_output_path, write_output


class ConversionMethods(ModelBase):
    @check_keywords
    @show_notebook_progress("Converting")
    def convert_to_tflite(self, io_layout: str = "nhwc") -> Self:
        """Convert the model to TFLite builtins, at its current input shapes.

        Args:
            io_layout: "nhwc" to make the image inputs and outputs of a channels-first model NHWC,
                or "keep" to leave every input and output as it is.

        Returns:
            The converted model, whose `transform_result` says what was done and how it was
            checked. A .tflite model is returned as it is.

        Raises:
            InputError: `io_layout` is invalid, or an image's dynamic size is not set.
            InvalidModelError: An op breaks a rule.
            UnsupportedError: Some ops cannot be converted. The message names all of them.
        """
        from workbench.transforms.convert import check_io_layout

        check_io_layout(io_layout)
        return self.get_tflite_model(io_layout)

    @check_keywords
    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write the model to a file.

        Args:
            path: The file. Its extension selects the format: the model's own, .tflite or .onnx.
                A conversion keeps the layout of the inputs and outputs.
            overwrite: If true, replace `path` even if it is an input or not an earlier output.

        Returns:
            The path that was written.

        Raises:
            InputError: `path` may not be replaced.
            UnsupportedError: The format cannot represent the model or its labels.
        """
        data = self.to_bytes(expand_user_path(path).suffix.lower().lstrip("."))
        return write_output(path, data, MODEL_OUTPUT, self.source_paths, overwrite)

    def check_save_path(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Raise now if `save` would reject `path`, for this model or one derived from it."""
        check_output_path(path, MODEL_OUTPUT, self.source_paths, overwrite)
