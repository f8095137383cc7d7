"""Build a model in Python."""

from collections.abc import Sequence
from typing import Any

from workbench.api.model import Model
from workbench.data.label_files import is_one_based
from workbench.data.labels import read_labels
from workbench.formats.tflite.builder import NetworkBuilder
from workbench.formats.tflite.metadata import attach_metadata
from workbench.graph import Tensor
from workbench.utils.filesystem import PathLike


class Builder(NetworkBuilder):
    """Builds a model from TFLite's ops, and checks each as it is added.

    >>> b = Builder()
    >>> x = b.input((1, 8, 8, 3))
    >>> model = b.build(b.max_pool_2d(x, filter=2, stride=2))

    Every builtin op is a lower-case method; `op` describes their arguments.
    """

    def build(
        self,
        *outputs: Tensor,
        labels: Sequence[str] | PathLike | None = None,
        mean: Any = None,
        std: Any = None,
    ) -> Model:
        """Return the model so far. Further building does not change it.

        Args:
            *outputs: The model's outputs, after any from `output()`.
            labels: The first output's class names, or the path of a label file, to embed.
            mean: The first input's mean to embed, one value or one per channel. An image is fed
                as `(pixel - mean) / std`, with pixels from 0 to 255.
            std: The first input's standard deviation to embed.

        Returns:
            A TFLite model.

        Raises:
            InputError: The model has no output, an output is not a written tensor of this graph,
                or `labels`, `mean` or `std` is invalid.
        """
        network = self.network(*outputs)
        if any(value is not None for value in (labels, mean, std)):
            label_names = None if labels is None else read_labels(labels)
            network = attach_metadata(
                network, label_names, mean, std, is_one_based(label_names or [])
            )
        return Model(network)
