"""What a model's graph says about the kind of input that it takes."""

from workbench.data.images import infer_image_layout
from workbench.formats.tflite.custom_options import STATEFUL_SIGNAL_OPS
from workbench.formats.tflite.mltk_parameters import read_mltk_parameters
from workbench.graph import Network, Tensor
from workbench.lowering.registry import FORMATS

_MIN_IMAGE_SIDE = 8
_MAX_GREY_ASPECT_RATIO = 2
_AUDIO_WORDS = ("audio", "mfcc", "spectrogram", "logmel", "log_mel", "fbank", "waveform")


def has_state(network: Network) -> bool:
    """Return whether a run leaves values that the next run reads."""
    return any(
        op.type in STATEFUL_SIGNAL_OPS or any(t.is_variable or t.is_resource for t in op.operands)
        for op in network.iterate_ops()
    )


def has_stated_frontend(network: Network) -> bool:
    """Return whether the model's metadata has the settings of an audio front end."""
    return any(name.startswith("fe.") for name in read_mltk_parameters(network))


def accepts_images(network: Network) -> bool:
    """Return whether an input looks like a photograph's, so that offering one makes sense.

    A spectrogram has the shape of a grey image. It is told apart by its name or its proportions.
    A run still converts any image whose layout fits.
    """
    return any(_is_image_input(network, tensor) for tensor in network.main.inputs)


def _is_image_input(network: Network, tensor: Tensor) -> bool:
    layout = infer_image_layout(tensor, FORMATS[network.format].is_channels_first)
    if layout is None or any(word in tensor.name.lower() for word in _AUDIO_WORDS):
        return False
    sides = [side for side in (layout.height, layout.width) if side is not None]
    if min(sides, default=_MIN_IMAGE_SIDE) < _MIN_IMAGE_SIDE:
        return False
    if layout.channels > 1 or not sides:
        return True
    return len(sides) == 2 and max(sides) <= _MAX_GREY_ASPECT_RATIO * min(sides)
