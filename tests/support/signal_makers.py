"""Seeded random instances of tflite-micro's signal ops."""

import numpy as np

TENSOR_TYPES = {"float32": 0, "int32": 2, "int16": 7}
FFT_LENGTHS = (4, 6, 10, 16, 30, 64, 90, 128, 200, 400, 480, 512)
MAKERS = {}
DTYPES = {}


def register_maker(op_type, dtypes):
    def register(make):
        MAKERS[op_type], DTYPES[op_type] = make, dtypes.split()
        return make

    return register


def add_signal_op(gen, op_type, **overrides):
    """Add `op_type`. Unless `overrides` change the options, every run writes every output."""
    inputs, outputs, options = MAKERS[op_type](gen, **overrides)
    outputs = [gen.b.tensor(shape, dtype) for shape, dtype in outputs]
    return gen.b.custom(op_type, *inputs, outputs=outputs, options=options)


def add_input(gen, *shape):
    return gen.b.input(shape, gen.dtype)


def sample_int16(gen, count, low=-32768, high=32767):
    return gen.b.constant(gen.rng.integers(low, high, count, np.int16, endpoint=True))


def sample_batch_shape(gen):
    return [(), (3,), (2, 2)][gen.sample_int(0, 2)]


@register_maker("SignalWindow", "int16")
def make_window(gen):
    shape = (*sample_batch_shape(gen), gen.sample_int(1, 50))
    inputs = [add_input(gen, *shape), sample_int16(gen, shape[-1])]
    return inputs, [(shape, "int16")], {"shift": gen.sample_int(10, 16)}


@register_maker("SignalFftAutoScale", "int16")
def make_auto_scale(gen):
    size = gen.sample_int(1, 9)
    return [add_input(gen, size)], [((size,), "int16"), ((), "int32")], {}


@register_maker("SignalRfft", "int16 int32 float32")
def make_rfft(gen):
    length, batch_shape = int(gen.pick(FFT_LENGTHS)), sample_batch_shape(gen)
    x = add_input(gen, *batch_shape, gen.sample_int(length - 3, length))
    options = {"T": TENSOR_TYPES[gen.dtype.name], "fft_length": length}
    return [x], [((*batch_shape, length + 2), gen.dtype)], options


@register_maker("SignalIrfft", "int16 int32 float32")
def make_irfft(gen):
    length, batch_shape = int(gen.pick(FFT_LENGTHS)), sample_batch_shape(gen)
    options = {"T": TENSOR_TYPES[gen.dtype.name], "fft_length": length}
    x = add_input(gen, *batch_shape, length + 2)
    return [x], [((*batch_shape, length), gen.dtype)], options


@register_maker("SignalEnergy", "int16")
def make_energy(gen):
    options = {"start_index": gen.sample_int(0, 5), "end_index": gen.sample_int(25, 33)}
    return [add_input(gen, 66)], [((33,), "uint32")], options


@register_maker("SignalFilterBank", "uint32")
def make_filter_bank(gen):
    count = gen.sample_int(1, 12)
    weights = [sample_int16(gen, 60, -100, 4096) for _ in range(2)]
    bands = [sample_int16(gen, count + 1, 0, high) for high in (32, 52, 8)]
    return [add_input(gen, 40), *weights, *bands], [((count,), "uint64")], {"num_channels": count}


@register_maker("SignalFilterBankSquareRoot", "uint64")
def make_square_root(gen):
    shift = gen.b.constant(np.array(gen.pick([0, 0, 3]), np.int32))
    return [add_input(gen, 200), shift], [((200,), "uint32")], {}


@register_maker("SignalFilterBankSpectralSubtraction", "uint32")
def make_spectral_subtraction(gen):
    count, bits = gen.sample_int(1, 40), gen.sample_int(10, 14)
    options = {"num_channels": count, "spectral_subtraction_bits": bits}
    for prefix in ("", "alternate_"):
        options[f"{prefix}smoothing"] = smoothing = gen.sample_int(0, 1 << bits)
        options[f"{prefix}one_minus_smoothing"] = (1 << bits) - smoothing
    options["clamping"], options["smoothing_bits"] = gen.pick([False, True]), gen.sample_int(0, 10)
    options["min_signal_remaining"] = gen.sample_int(0, 900)
    return [add_input(gen, count)], [((count,), "uint32")] * 2, options


@register_maker("SignalPCAN", "uint32")
def make_pcan(gen):
    inputs = [add_input(gen, 200), add_input(gen, 200), sample_int16(gen, 125)]
    return inputs, [((200,), "uint32")], {"snr_shift": gen.sample_int(4, 20)}


@register_maker("SignalFilterBankLog", "uint32")
def make_log(gen):
    options = {"input_correction_bits": gen.sample_int(0, 4)}
    options["output_scale"] = int(gen.pick([64, 1600, 5000]))
    return [add_input(gen, 200)], [((200,), "int16")], options


@register_maker("SignalDelay", "int16")
def make_delay(gen):
    shape = (*sample_batch_shape(gen), gen.sample_int(1, 9))
    return [add_input(gen, *shape)], [(shape, "int16")], {"delay_length": gen.sample_int(0, 12)}


@register_maker("SignalFramer", "int16")
def make_framer(gen, prefill=True):
    step, count, batch_shape = gen.sample_int(1, 5), gen.sample_int(1, 3), sample_batch_shape(gen)
    size = gen.sample_int(step if prefill else 1, 14)
    options = {"frame_size": size, "frame_step": step, "prefill": prefill}
    outputs = [((*batch_shape, count, size), "int16"), ((), "bool")]
    return [add_input(gen, *batch_shape, count * step)], outputs, options


@register_maker("SignalStacker", "int16")
def make_stacker(gen, right=0, step=1):
    count, left = gen.sample_int(1, 9), gen.sample_int(0, 3)
    options = {"num_channels": count, "stacker_step": min(step, left + right + 1)}
    options |= {"stacker_left_context": left, "stacker_right_context": right}
    outputs = [((count * (left + right + 1),), "int16"), ((), "bool")]
    return [add_input(gen, count)], outputs, options


@register_maker("SignalOverlapAdd", "int16 float32")
def make_overlap_add(gen):
    size, count, batch_shape = gen.sample_int(1, 14), gen.sample_int(1, 3), sample_batch_shape(gen)
    options = {"T": TENSOR_TYPES[gen.dtype.name], "frame_step": gen.sample_int(1, size)}
    output = ((*batch_shape, count * options["frame_step"]), gen.dtype)
    return [add_input(gen, *batch_shape, count, size)], [output], options
