"""The definition of every option. This imports no NumPy and scans no entry point, for speed."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from workbench.backends import BACKENDS
from workbench.errors import InputError
from workbench.targets.target import CPUS, NPU_NAMES, Target, resolve_frequency, resolve_target
from workbench.utils.byte_size import parse_bytes


@dataclass(frozen=True)
class Option:
    """A command-line option. `name` is the API's keyword. An unset option is not passed on."""

    name: str
    help: str
    metavar: str = ""  # empty for a switch
    parse: Callable[[str], Any] = str
    suggestions: Iterable[str] = ()  # for tab completion; it may be lazy, as `BACKENDS` is
    nargs: str | None = None
    flags: tuple[str, ...] = ()
    positional: bool = False
    is_comma_separated: bool = False

    @property
    def spellings(self) -> tuple[str, ...]:
        return () if self.positional else self.flags or (f"--{self.name.replace('_', '-')}",)

    def convert(self, argument: Any) -> Any:
        """Convert argument text, or the object that a notebook's `$name` names, for the API."""
        if self.nargs in ("*", "+"):
            if self.is_comma_separated:
                argument = [part for item in argument for part in _split_commas(item)]
            return [self._convert_item(item) for item in argument]
        return self._convert_item(argument)

    def _convert_item(self, argument: Any) -> Any:
        try:
            return self.parse(argument) if isinstance(argument, str) else argument
        except ValueError as error:
            label = self.spellings[0] if self.spellings else self.metavar
            raise InputError(f"{argument!r} is not valid for {label}: {self.help}") from error


def _split_commas(item: Any) -> Iterable[Any]:
    if isinstance(item, str):
        return item.split(",")
    return item if isinstance(item, list | tuple) else [item]


def _parse_shape(text: str) -> Any:
    name, _, sizes = text.rpartition("=")
    shape = [
        int(size)
        for size in sizes.strip("[]()").replace("x", ",").replace("×", ",").split(",")
        if size
    ]
    return {name: shape} if name else shape


def merge_shapes(shapes: list[Any]) -> Any:
    """Merge `NAME=SHAPE` arguments into one dict. Unnamed shapes stay a list."""
    if not all(isinstance(item, Mapping) for item in shapes):
        return shapes
    return {name: shape for item in shapes for name, shape in item.items()}


def merge_types(side: str, items: list[Any]) -> Any:
    """Merge `NAME=TYPE` arguments into one dict, unless there is one type for all."""
    if all(isinstance(item, str) and "=" in item for item in items):
        pairs = (item.rsplit("=", 1) for item in items)
        return {_parse_index_or_name(name): type_name for name, type_name in pairs}
    if len(items) > 1:
        raise InputError(f"--{side} takes one type, or NAME=TYPE for each tensor.")
    return items[0]


def merge_target_options(keywords: dict[str, Any]) -> None:
    """Replace the values of `TARGET_OPTIONS` in `keywords` with one `target`."""
    board = {o.name: keywords.pop(o.name) for o in _BOARD_OPTIONS if o.name in keywords}
    if {"positional_target", "target"} <= keywords.keys():
        raise InputError("The board is named twice. Give it either as an argument or as --target.")
    if target := resolve_target(keywords.pop("positional_target", keywords.get("target"))):
        keywords["target"] = Target(**vars(target) | board)
    elif board:
        flag = next(option for option in _BOARD_OPTIONS if option.name in board).spellings[0]
        raise InputError(f"{flag} describes a board. Name its CPU too, as in --target cortex-m55.")


def _parse_index_or_name(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def _parse_op_type(text: str) -> dict[int | str, str]:
    selector, type_name = text.rsplit("=", 1)
    return {_parse_index_or_name(selector): type_name}


def _parse_budget(text: str) -> int | str:
    return text if text == "min" else parse_bytes(text)


MODEL = Option(
    "model",
    "a .tflite, .onnx or .tosa file, a sample's name, or hf://owner/repo/file",
    "MODEL",
    positional=True,
)
TASK = Option(
    "task",
    "what the outputs mean, if the file does not say: a task, or a head such as yolox",
    "NAME",
    suggestions=(
        *("classification", "detection", "segmentation", "pose", "regression"),
        *(
            "postprocess",
            "yolov5",
            "yolov8",
            "yolox",
            "fomo",
            "mask",
            "movenet",
            "yolo-pose",
            "heatmap",
        ),
    ),
)
LABELS = Option("labels", "a text file with one class name a line", "FILE")
LOAD_OPTIONS = (
    Option(
        "shapes",
        "input shapes, such as 1x96x96x3, image=1x96x96x3 or batch=4",
        "SHAPE",
        _parse_shape,
        nargs="+",
        flags=("--shapes", "--shape"),
    ),
    LABELS,
    TASK,
)

POSITIONAL_INPUTS = Option(
    "positional_inputs",
    "images, .npy or .npz files, in input order or as NAME=FILE",
    "INPUT",
    nargs="*",
    positional=True,
)
PREPROCESSING_OPTIONS = (
    Option(
        "normalize",
        "how an image's pixels are scaled, if the model's metadata does not say",
        "HOW",
        suggestions=("[0,1]", "[-1,1]", "[0,255]", "imagenet"),
    ),
    Option(
        "resize",
        "how an image is fitted to the input: stretch, letterbox or crop",
        "HOW",
        suggestions=("stretch", "letterbox", "crop"),
    ),
    Option(
        "channel_order",
        "the order of the model's colour channels: rgb or bgr",
        "ORDER",
        suggestions=("rgb", "bgr"),
    ),
    Option(
        "frontend",
        "what turns audio into the model's features: micro, mltk, logmel, mfcc, waveform or a "
        "preprocessor model's file, with any settings as in mfcc:coefficients=13,step_ms=10",
        "WHAT",
        suggestions=("micro", "mltk", "logmel", "mfcc", "waveform"),
    ),
)
FILL = Option(
    "fill",
    "zeros, ones or random, for inputs that are not given",
    "WORD",
    suggestions=("zeros", "ones", "random"),
)
INPUT_OPTIONS = (
    POSITIONAL_INPUTS,
    replace(
        POSITIONAL_INPUTS,
        name="inputs",
        help="the same as INPUT",
        nargs="+",
        positional=False,
        flags=("--inputs", "--input", "-i"),
    ),
    FILL,
    Option("seed", "the seed of a random fill (default 0)", "N", int),
    *PREPROCESSING_OPTIONS,
)

BACKEND = Option(
    "backend",
    "cpu (default), reference, cortex-m, npu, onnxruntime, or an installed plugin",
    "NAME",
    BACKENDS.check_name,
    suggestions=BACKENDS,
    flags=("--backend", "-b"),
)
BACKEND_LIST = Option(
    "backends",
    "any of cpu (default), reference, cortex-m, npu, onnxruntime and installed plugins",
    "NAME",
    suggestions=BACKENDS,
    nargs="+",
    is_comma_separated=True,
    flags=("--backend", "--backends", "-b"),
)
BENCHMARK_BACKEND = replace(
    BACKEND,
    help="cpu (default), reference, cortex-m, npu, onnxruntime, litert, or a plugin",
    parse=str,
)
BENCHMARK_BACKEND_LIST = replace(
    BACKEND_LIST,
    help="any of cpu (default), reference, cortex-m, npu, onnxruntime, litert and plugins",
)
NPU_OPTIONS = (
    Option(
        "accelerator",
        "the NPU: ethos-u55-32, -64, -128 or -256, or ethos-u65-256 or -512",
        "NAME",
        suggestions=NPU_NAMES,
    ),
    Option(
        "memory_mode",
        "the NPU's memories: shared-sram (default), sram-only or dedicated-sram",
        "MODE",
        suggestions=("shared-sram", "sram-only", "dedicated-sram"),
    ),
    Option(
        "sram",
        "the NPU's SRAM budget, such as 64KB, or min (default: the fastest schedule)",
        "SIZE",
        _parse_budget,
        ("min",),
    ),
)
CORTEX_M_OPTIONS = (
    Option(
        "cpu",
        "the cortex-m backend's core: cortex-m4 (default), -m7, -m33, -m55 or -m85",
        "CPU",
        suggestions=[name for name, cpu in CPUS.items() if cpu.has_simd],
    ),
    Option(
        "ram",
        "the most arena for the cortex-m backend, such as 64KB, or min (default: tflite-micro's)",
        "SIZE",
        _parse_budget,
        ("min",),
    ),
)
ROUNDING = Option(
    "rounding",
    "double (default) or single, as the device's tflite-micro was built",
    "WORD",
    suggestions=("double", "single"),
)
COMPILE_OPTIONS = (
    Option("threads", "threads for one inference (default 1)", "N", int),
    Option(
        "executor",
        "graph or vm (default: graph wherever the model allows it)",
        "NAME",
        suggestions=("graph", "vm"),
    ),
    ROUNDING,
    Option("arena_size", "run in a host arena of exactly this size", "SIZE", parse_bytes),
    *NPU_OPTIONS,
    Option("remote", "run on the `workbench serve` at this address", "URL"),
    Option(
        "token",
        "the server's token (default: $WORKBENCH_TOKEN, which keeps it out of notebooks)",
        "TOKEN",
    ),
    Option("certificate", "a certificate to trust for an https:// server", "FILE"),
)
SIGNATURE = Option("signature", "the entry point to run, where the model has several", "KEY")

TOP_K = Option("k", "how many of the best classes to show", "K", int, flags=("--top", "-k"))
THRESHOLD = Option(
    "threshold", "the minimum score of a detection or a pose (default 0.5)", "X", float
)
OUTPUT_NAME = Option(
    "output",
    "the output that holds the scores (default 0)",
    "NAME",
    _parse_index_or_name,
    flags=("--of",),
)
OUTPUTS = Option("outputs", "save the outputs to this .npz, or a single one to an .npy", "FILE")
CAPTURE = Option("capture", "keep every intermediate tensor, and save them with --outputs")
PROFILE = Option("profile", "also time each op")
BENCHMARK_OPTIONS = (
    Option("repeat", "how many times to measure", "N", int, flags=("--repeat", "-r")),
    Option("number", "runs in each measurement", "N", int, flags=("--number", "-n")),
)
BUDGET = Option("budget", "the arena available on the device, such as 64KB", "SIZE", parse_bytes)
TARGET = Option(
    "target",
    f"the device's CPU: {', '.join(CPUS)}",
    "CPU",
    suggestions=CPUS,
    flags=("--target", "--cpu", "-t"),
)
POSITIONAL_TARGET = replace(
    TARGET, name="positional_target", help="the same as --target", nargs="?", positional=True
)
CLOCK = Option(
    "clock_hz",
    "the board's clock, such as 80MHz",
    "HZ",
    resolve_frequency,
    flags=("--clock", "--clock-hz"),
)
_BOARD_OPTIONS = (
    Option("npu", "the board's Ethos-U, such as ethos-u55-256", "NAME", suggestions=NPU_NAMES),
    Option("ram", "the board's RAM for the model, such as 256KB", "SIZE", parse_bytes),
    Option("flash", "the board's flash for the model and the runtime", "SIZE", parse_bytes),
    CLOCK,
)
TARGET_OPTIONS = (TARGET, *_BOARD_OPTIONS)
KERNELS = Option(
    "kernels",
    "any (default), or reference to let an op's output overlap its input",
    "WORD",
    suggestions=("any", "reference"),
)
IO_LAYOUT = Option(
    "io_layout",
    "nhwc (default) to make images channels-last, or keep",
    "WORD",
    suggestions=("nhwc", "keep"),
)
NO_PRUNE = Option("no_prune", "keep the channels that cannot change a result")
SAVE = Option(
    "save", "write the new model to this file", "FILE", flags=("--output", "--save", "-o")
)
FORCE = Option(
    "overwrite",
    "replace the output file even if it is an input, or not an earlier output of the same kind",
    flags=("--force",),
)
AGAINST = Option(
    "against",
    "a backend, litert, tflite-micro, another model, or a device's log, directory or .npz",
    "WHAT",
    suggestions=ChainMap(dict.fromkeys(("litert", "tflite-micro")), cast(Any, BACKENDS)),
)
EVALUATE_AGAINST = replace(
    AGAINST, help="another backend or model to compare with", suggestions=BACKENDS
)
TOLERANCE = Option(
    "tolerance",
    "each op's own error allowed: quantization steps, or for floats a fraction of the magnitude",
    "X",
    float,
)
DEVICE_PROFILE = Option("profile", "a device's log, whose measured times are shown", "LOG")
LOG = Option("log", "the output of the tracer or of a MicroProfiler", "LOG", positional=True)
TICK_RATE = Option("ticks_per_second", "the rate of the log's timer, if not the clock", "N", float)
OTHER_MODELS = replace(MODEL, name="models", help="the models to compare with", nargs="+")
COMPARISON_DATA = Option("data", "labelled samples on which to measure accuracy", "DATA")
EXPORT_FILE = Option(
    "file",
    "a C file, written with its header, or a .tflite file for an Ethos-U",
    "FILE",
    positional=True,
)
LIBRARY_DIRECTORY = Option(
    "directory", "where to write libNAME.a and NAME.h", "DIRECTORY", positional=True
)
MODEL_FILE = replace(EXPORT_FILE, help="the file to write; its extension selects the format")
C_NAME = Option("name", "the prefix of the C symbols (default: the file's stem)", "NAME")
TRACE = Option("trace", "also write a tracer that prints each op's tensor and ticks")
OVERLAY = Option(
    "overlay",
    "colour ops by time, estimate, cycles, macs, live, error or placement",
    "WORD",
    suggestions=("time", "estimate", "cycles", "macs", "live", "error", "placement"),
)
BLOCKS = Option("blocks", "group ops into collapsible blocks (default: above 100 ops)")
NO_BLOCKS = Option("no_blocks", "draw every op, with no blocks")
DATA = Option(
    "data",
    "a directory of images (one subdirectory per class, for accuracy) or an .npz",
    "DATA",
    positional=True,
)
EVALUATION_DATA = replace(
    DATA, help="a directory of samples, a COCO .json, a YOLO data.yaml or an .npz"
)
ANNOTATIONS = Option(
    "annotations",
    "a COCO .json, a data.yaml, or a directory of YOLO text, masks or true outputs",
    "PATH",
)
METRIC = Option("metric", "a function of a sample's result and label, as $name", "FUNCTION")
EVALUATE_OPTIONS = (
    ANNOTATIONS,
    THRESHOLD,
    Option(
        "classes",
        "the only classes on which to score a detector",
        "NAME",
        nargs="+",
        is_comma_separated=True,
    ),
    Option("ignore_index", "the mask value that is not scored (default 255)", "N", int),
    Option("scheduler", "run on the Dask cluster at this address, such as tcp://HOST:8786", "URL"),
)
SAMPLES = replace(
    DATA,
    help="a directory of inputs or an .npz, to calibrate on. A uint8 model needs none",
    nargs="?",
)
OP_TYPE_OPTIONS = tuple(
    Option(
        f"op_{role}",
        f"the {role}' type for ops given by index, type or name, such as 3={example}",
        "OP=TYPE",
        _parse_op_type,
        nargs="+",
        is_comma_separated=True,
    )
    for role, example in (("activations", "int16"), ("weights", "int4"))
)
QUANTIZE_OPTIONS = (
    Option("activations", "int8 (default) or int16", "TYPE", suggestions=("int8", "int16")),
    Option("weights", "int8 (default) or int4", "TYPE", suggestions=("int8", "int4")),
    Option(
        "calibration",
        "minmax (default), percentile or mse",
        "WORD",
        suggestions=("minmax", "percentile", "mse"),
    ),
    Option("percentile", "the percentage that percentile calibration keeps (99.99)", "X", float),
    Option(
        "keep_float",
        "ops to leave in float, by index, type or name",
        "OP",
        _parse_index_or_name,
        nargs="+",
        is_comma_separated=True,
    ),
    *OP_TYPE_OPTIONS,
    Option("float_io", "keep inputs and outputs in float"),
    Option("no_equalize", "do not equalize channel ranges across layers"),
    Option("no_correct_bias", "do not correct biases for the rounding of weights"),
    Option("min_snr_db", "search for the cheapest mix of types with this output SNR", "DB", float),
    *TARGET_OPTIONS,
)
CUT_OPTIONS = tuple(
    Option(
        name,
        f"where the subgraph {verb}: tensor names, or the indices of its {position} ops",
        "TENSOR",
        _parse_index_or_name,
        nargs="+",
        flags=flags,
    )
    for name, verb, position, flags in (
        ("inputs", "starts", "first", ("--inputs", "--from")),
        ("outputs", "ends", "last", ("--outputs", "--to")),
    )
)
IO_TYPE_OPTIONS = tuple(
    Option(
        name,
        f"float32, int8, uint8, int16, int32 or int64, or NAME=TYPE for each of some {name}",
        "TYPE",
        suggestions=("float32", "int8", "uint8", "int16"),
        nargs="+",
    )
    for name in ("inputs", "outputs")
)
SENSITIVITY_OPTIONS = (
    *(o for o in QUANTIZE_OPTIONS if o.name in ("activations", "calibration", "percentile")),
    Option("trials", "samples to run for each op (default 32)", "N", int),
)
