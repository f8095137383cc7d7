"""The buffers of those custom ops of tflite-micro whose needs are known."""

import math

from workbench.errors import InvalidModelError
from workbench.formats.tflite import ethos_u
from workbench.formats.tflite.custom_options import read_int_option
from workbench.graph import Op
from workbench.memory.buffers import align_size
from workbench.memory.tflm.operands import get_dimension, get_input
from workbench.memory.tflm.reference_requests import ArenaRequests, RequestFunction
from workbench.targets.target import Cpu

_KISS_FFT_HEADER_BYTES = 264


def get_custom_requests(op: Op, cpu: Cpu) -> ArenaRequests | None:
    """Return the requests of a custom op, or None if its kernel or its options are unknown."""
    try:
        return _REQUESTS[op.type](op, cpu)
    except InvalidModelError, KeyError:
        return None


def _request_ethos_u(op: Op, cpu: Cpu) -> ArenaRequests:
    """The driver takes a 64-bit address and a size for each operand."""
    operand_count = len(op.inputs) + len(op.outputs)
    return ArenaRequests([8 * operand_count, cpu.pointer_bytes * operand_count], initial=[12])


def _request_decode(op: Op, cpu: Cpu) -> ArenaRequests:
    """The kernel keeps an array of pointers, and the state of each output's lookup table."""
    if any(tensor.data is None or tensor.data.flat[0] for tensor in op.operands[1::2]):
        raise ValueError("Only the state of a lookup table has a known size.")
    states = [9 * cpu.pointer_bytes] * len(op.outputs)
    return ArenaRequests(persistent=[cpu.pointer_bytes * len(states), *states])


def _request_detection(op: Op, cpu: Cpu) -> ArenaRequests:
    box_count, max_count = get_dimension(get_input(op, 0), 1), read_int_option(op, "max_detections")
    words_per_box = [
        4,  # decoded coordinates
        get_dimension(get_input(op, 1), 2),  # scores
        *(1, 1, max_count, max_count, 1, max_count),  # scores and indices while sorting
        max(read_int_option(op, "num_classes"), max_count),
        min(box_count, max_count),
    ]
    scratch = [box_count, *(4 * box_count * word_count for word_count in words_per_box)]
    return ArenaRequests(scratch, initial=[112])


def _count_fft_state_bytes(op: Op, cpu: Cpu) -> int:
    half_length = read_int_option(op, "fft_length") // 2
    complex_count = half_length + half_length * 3 // 2  # twiddle factors and a work area
    complex_bytes = 2 * get_input(op, 0).dtype.itemsize
    return 3 * cpu.pointer_bytes + _KISS_FFT_HEADER_BYTES + complex_bytes * complex_count


def _request_rfft(op: Op, cpu: Cpu) -> ArenaRequests:
    frame_bytes = read_int_option(op, "fft_length") * get_input(op, 0).dtype.itemsize
    op_data_bytes = 16 + 4 * cpu.pointer_bytes
    return ArenaRequests([frame_bytes], initial=[op_data_bytes, _count_fft_state_bytes(op, cpu)])


def _request_irfft(op: Op, cpu: Cpu) -> ArenaRequests:
    header_bytes = 2 * cpu.pointer_bytes if get_input(op, 0).type_name == "float32" else 0
    state_bytes = header_bytes + _count_fft_state_bytes(op, cpu)
    return ArenaRequests(initial=[16 + 2 * cpu.pointer_bytes, state_bytes])


def _count_ring_buffer_bytes(capacity: int, cpu: Cpu) -> int:
    """A ring buffer has a header, and holds each int16 sample twice."""
    return 8 + 4 * cpu.pointer_bytes + 4 * capacity


def _list_ring_buffers(op: Op, capacity: int, cpu: Cpu) -> list[int]:
    """Return the sizes of two pointer tables, and of a ring buffer for each row of the input."""
    row_count = math.prod(get_input(op, 0).shape[:-1])
    buffer_bytes = align_size(_count_ring_buffer_bytes(capacity, cpu))
    return [row_count * size for size in (cpu.pointer_bytes, cpu.pointer_bytes, buffer_bytes)]


def _request_delay(op: Op, cpu: Cpu) -> ArenaRequests:
    capacity = get_dimension(get_input(op, 0), -1) + read_int_option(op, "delay_length")
    buffers = _list_ring_buffers(op, capacity, cpu)
    return ArenaRequests(persistent=buffers, initial=[8 + 3 * cpu.pointer_bytes])


def _request_framer(op: Op, cpu: Cpu) -> ArenaRequests:
    size, step = (read_int_option(op, name, 1) for name in ("frame_size", "frame_step"))
    buffers = _list_ring_buffers(op, math.ceil(size / step) * step, cpu)
    return ArenaRequests(persistent=buffers, initial=[16 + 3 * cpu.pointer_bytes])


def _request_stacker(op: Op, cpu: Cpu) -> ArenaRequests:
    left, right = (read_int_option(op, f"stacker_{side}_context") for side in ("left", "right"))
    capacity = read_int_option(op, "num_channels") * (left + right + 1)
    op_data_bytes = 16 + 5 * cpu.pointer_bytes
    return ArenaRequests(initial=[op_data_bytes, _count_ring_buffer_bytes(capacity, cpu)])


def _request_overlap_add(op: Op, cpu: Cpu) -> ArenaRequests:
    frames = get_input(op, 0)
    row_count = math.prod(frames.shape[:-2])
    frame_bytes = align_size(get_dimension(frames, -1) * frames.dtype.itemsize)
    buffers = [row_count * cpu.pointer_bytes, row_count * frame_bytes]
    return ArenaRequests(persistent=buffers, initial=[16 + 2 * cpu.pointer_bytes])


def _request_filter_bank(op: Op, cpu: Cpu) -> ArenaRequests:
    sum_bytes = 8 * (read_int_option(op, "num_channels") + 1)
    return ArenaRequests(initial=[8 + 7 * cpu.pointer_bytes, sum_bytes])


def _request_spectral_subtraction(op: Op, cpu: Cpu) -> ArenaRequests:
    noise_bytes = 4 * read_int_option(op, "num_channels")
    return ArenaRequests(initial=[32 + 3 * cpu.pointer_bytes, noise_bytes])


def _request_op_data(size: int) -> RequestFunction:
    return lambda op, cpu: ArenaRequests(initial=[size])


_REQUESTS: dict[str, RequestFunction] = {
    ethos_u.OP_TYPE: _request_ethos_u,
    "TFLM_DECODE": _request_decode,
    "TFLite_Detection_PostProcess": _request_detection,
    "SignalDelay": _request_delay,
    "SignalEnergy": _request_op_data(8),
    "SignalFftAutoScale": _request_op_data(0),
    "SignalFilterBank": _request_filter_bank,
    "SignalFilterBankLog": _request_op_data(8),
    "SignalFilterBankSpectralSubtraction": _request_spectral_subtraction,
    "SignalFilterBankSquareRoot": _request_op_data(0),
    "SignalFramer": _request_framer,
    "SignalIrfft": _request_irfft,
    "SignalOverlapAdd": _request_overlap_add,
    "SignalPCAN": _request_op_data(4),
    "SignalRfft": _request_rfft,
    "SignalStacker": _request_stacker,
    "SignalWindow": _request_op_data(8),
}
