"""The methods of `Model` that change its inputs and outputs."""

from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Self

from workbench.api.base import ModelBase
from workbench.api.options import check_keywords

if TYPE_CHECKING:
    from workbench.transforms.extraction import Selection


class EditingMethods(ModelBase):
    @check_keywords
    def extract_subgraph(self, inputs: "Selection" = None, outputs: "Selection" = None) -> Self:
        """Cut the model at tensors or ops, for example to drop a softmax or a detector's head.

        The result gives the same values as this model does there, state included. It keeps the
        normalization of an unchanged input, and the labels of an output or of its logits.

        Args:
            inputs: Where the subgraph starts: tensor names, or the indices of its first ops. The
                default is those of the model's inputs that it needs.
            outputs: Where it ends: tensor names, or the indices of its last ops. A negative index
                counts from the end. The default is the model's outputs.

        Returns:
            The subgraph, in the same format.

        Raises:
            InputError: A name or an index is unknown, or `outputs` need more than `inputs`.
            UnsupportedError: Vela fixed an address that the edit would make unsafe.
        """
        from workbench.transforms.extraction import extract_subgraph

        self.validate()
        network, has_same_inputs, has_same_classes = extract_subgraph(self.network, inputs, outputs)
        path = PurePath(self.name)
        network.name = f"{path.stem.removesuffix('_subgraph')}_subgraph{path.suffix}"
        model = self._derive_model(network, self.user_labels if has_same_classes else None)
        if outputs is not None:  # logits rank as their scores do, but no other head can be cut
            has_logits = has_same_classes and len(model.outputs) == 1
            model.user_task = self.task if has_logits and self.task == "classification" else None
        if not has_same_inputs:
            model.sample_image = None
        return model

    @check_keywords
    def cast_io(self, inputs: Any = None, outputs: Any = None) -> Self:
        """Change the types of the inputs and outputs, by adding or removing conversion ops.

        Args:
            inputs: "float32", "int8", "uint8" or "int16" for every input that holds real values,
                "int32" or "int64" for every one that holds indices, or a dict of types by name or
                position. None leaves them as they are.
            outputs: The same, for the outputs.

        Returns:
            A .tflite model whose inputs and outputs keep their names, order and real values.

        Raises:
            InputError: A type or a name is unknown, or the model computes in float where an integer
                type is asked for, or a .tosa file has no scale for float32.
            UnsupportedError: Vela fixed an address that the edit would make unsafe.
        """
        from workbench.transforms.io_casting import cast_io, check_scales_are_known

        model = self.get_tflite_model()
        model.validate()
        network = cast_io(model.network, inputs, outputs)
        if self.format == "tosa":
            check_scales_are_known(model.network.main, network.main)
        return self._derive_model(network, self.user_labels)
