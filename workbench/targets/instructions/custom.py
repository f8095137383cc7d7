"""The custom ops that tflite-micro ships: signal processing and detection post-processing."""

from workbench.graph import Op
from workbench.targets.instructions.loops import (
    ONCE,
    KernelCall,
    KernelModel,
    count_copies,
    get_input,
    nest,
)

_LINEAR_SIGNAL_OPS = (
    "Delay Energy FftAutoScale FilterBank FilterBankLog FilterBankSpectralSubtraction "
    "FilterBankSquareRoot Framer OverlapAdd PCAN Stacker Window"
)


def _model_linear(op: Op, isa: str) -> KernelCall:
    source = get_input(op, 0)
    counts = {"inputs": source.size, "outputs": op.outputs[0].size}
    if op.type == "SignalFilterBank":
        counts["weights"] = get_input(op, 1).size
    return KernelCall(f"{op.type} {source.type_name}", counts)


def _model_circular_buffer(op: Op, isa: str) -> KernelCall:
    slot_bytes = get_input(op, 0).nbytes
    shift = count_copies("shift", 1, op.outputs[0].nbytes - slot_bytes, slot_bytes)
    return KernelCall(op.type, shift | count_copies("copy", 1, slot_bytes, slot_bytes))


def _model_fft(op: Op, isa: str) -> KernelCall:
    spectrum = op.outputs[0] if op.type == "SignalRfft" else get_input(op, 0)
    length = spectrum.shape[-1] - 2  # the spectrum has length / 2 + 1 complex values
    radix_4_count, radix_2_count = divmod(length.bit_length() - 2, 2)
    stages = ONCE | {"radix-4": radix_4_count, "radix-2": radix_2_count}
    counts = nest({"points": spectrum.size // spectrum.shape[-1] * length}, stages)
    return KernelCall(f"{op.type} {spectrum.type_name}", counts)


def _model_detection(op: Op, isa: str) -> KernelCall:
    """Model a frame in which few boxes pass the score threshold. Each that does adds to this."""
    _, anchor_count, class_count = get_input(op, 1).shape
    return KernelCall(op.type, nest({"anchors": anchor_count}, ONCE | {"classes": class_count}))


MODELS: dict[str, KernelModel] = {
    **{f"Signal{name}": _model_linear for name in _LINEAR_SIGNAL_OPS.split()},
    "CIRCULAR_BUFFER": _model_circular_buffer,
    "SignalIrfft": _model_fft,
    "SignalRfft": _model_fft,
    "TFLite_Detection_PostProcess": _model_detection,
}
