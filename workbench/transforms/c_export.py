"""C export for tflite-micro firmware: the model's bytes, its arena size and its op resolver."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from workbench.errors import InputError, UnsupportedError
from workbench.formats.loading import read_network
from workbench.graph import Network
from workbench.lowering.registry import FORMATS
from workbench.memory.plan import Plan, plan_memory
from workbench.memory.plan_formatting import describe_problems, describe_scope
from workbench.memory.tflm.allocator import count_resource_variables
from workbench.memory.tflm.requests import DISTINCT_CPUS
from workbench.targets.flash import get_int8_registrations
from workbench.targets.support.custom_ops import CUSTOM_KERNELS
from workbench.targets.support.kernels import KERNELS
from workbench.targets.target import CPUS, Target, resolve_target
from workbench.transforms.c_text import C_OUTPUT, render_comment, to_identifier, to_string_literal
from workbench.transforms.c_tracer import render_tracer
from workbench.utils.filesystem import PathLike, expand_user_path, write_atomically
from workbench.utils.messages import format_option
from workbench.utils.output_files import check_output_path

_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx")
_HEADER_SUFFIXES = (".h", ".hh", ".hpp")
_BYTES_PER_LINE = 16
_RESOLVER_HEADER = "tensorflow/lite/micro/micro_mutable_op_resolver.h"
# The MicroMutableOpResolver method of each op, without its "Add" prefix.
_BUILTIN_METHODS = {name: name.title().replace("_", "") for name in KERNELS} | {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
}
# Each of these CMSIS-NN functions shares an object file with one that a kernel calls, and is not
# called from any other file.
_CMSIS_NN_SYMBOLS = [
    f"arm_{kernel}_s8_get_buffer_size_dsp"
    for kernel in ("convolve_wrapper", "depthwise_conv_wrapper", "fully_connected", "avgpool")
]
_IS_CORTEX_M = "defined(__ARM_ARCH_PROFILE) && __ARM_ARCH_PROFILE == 'M'"
_LACKS_HELIUM = f"{_IS_CORTEX_M} && \\\n    !defined(__ARM_FEATURE_MVE)"
# By `Cpu.kernels`, the name of a code path of CMSIS-NN and the condition that selects it.
_KERNEL_PATHS = {
    "mve": ("Helium", "defined(__ARM_FEATURE_MVE)"),
    "dsp": ("DSP", f"{_LACKS_HELIUM} && defined(__ARM_FEATURE_DSP)"),
    "scalar": ("scalar", f"{_LACKS_HELIUM} && !defined(__ARM_FEATURE_DSP)"),
}
_CMSIS_NN_ERROR = """\
#ifdef CMSIS_NN
#error "This model is wrong with CMSIS-NN. Shrink the original with kernels=\\"any\\"."
#endif
"""


def export_c(
    network: Network,
    path: PathLike,
    name: str | None = None,
    source_paths: Sequence[Path] = (),
    overwrite: bool = False,
    target: Target | str | None = None,
    trace: bool = False,
) -> list[Path]:
    """Write a C source file that holds the model, and its header.

    Args:
        network: A network whose format runs on tflite-micro.
        path: Either of the two files, their common stem, or an existing directory.
        name: The prefix of the C symbols. The default is the source file's stem.
        source_paths: The files from which the model was loaded, which must not be replaced.
        overwrite: Whether to replace those, and other files that Workbench did not write.
        target: The device that the arena is for. None means every built-in one.
        trace: Whether to write the tracer too, as a second header.

    Returns:
        The paths of the source file, the header and, with `trace`, the tracer's header.

    Raises:
        UnsupportedError: The model would not run correctly on `target`.
        InputError: An option or the offline memory plan is invalid, or a path may not be written.
    """
    target = resolve_target(target)
    if not isinstance(trace, bool):
        raise InputError(f"trace must be True or False, got {trace!r:.60}.")
    model_format = FORMATS[network.format]
    # The verdict is on the exported bytes, in which shapes that loading corrected are right.
    data = model_format.write(network)
    plan = plan_memory(read_network(data, network.name), target=target)
    _check_runs(plan)
    source, header = _resolve_output_paths(
        expand_user_path(path), to_identifier(name or Path(network.name).stem)
    )
    symbol = to_identifier(name or source.stem)
    texts = {
        source: _render_source(symbol, data, plan),
        header: _render_header(symbol, len(data), plan),
    }
    if trace:
        texts[header.with_stem(f"{header.stem}_trace")] = render_tracer(
            plan.network, symbol, to_string_literal(network.name), _count_kernels(network)
        )
    for file in texts:  # check all first, so that an error leaves none written
        check_output_path(file, C_OUTPUT, source_paths, overwrite)
    return [write_atomically(file, text.encode("ascii")) for file, text in texts.items()]


def _check_runs(plan: Plan) -> None:
    if not (problems := [problem for problem in plan.problems if problem.is_blocking]):
        return
    sentences = [f"{plan.network.name} cannot be exported.", *describe_problems(problems)]
    if usable := [cpu for cpu in plan.cpus if not any(cpu in p.cpus for p in problems)]:
        sentences.append(f"Or pass {format_option('target')} one of {', '.join(usable)}.")
    raise (InputError if plan.faults else UnsupportedError)(" ".join(sentences))


def _count_kernels(network: Network) -> int:
    return max(len({(op.is_custom, op.type) for op in network.iterate_ops()}), 1)


def _resolve_output_paths(path: Path, default_stem: str) -> tuple[Path, Path]:
    path = path / default_stem if path.is_dir() else path
    suffix = path.suffix.lower()
    stem = path.with_suffix("") if suffix in (*_SOURCE_SUFFIXES, *_HEADER_SUFFIXES) else path
    source = path if suffix in _SOURCE_SUFFIXES else Path(f"{stem}.c")
    return source, path if suffix in _HEADER_SUFFIXES else Path(f"{stem}.h")


def _render_source(symbol: str, data: bytes, plan: Plan) -> str:
    # The source does not include its header, whose file name may not be valid in an #include.
    lines = "".join(
        f"  0x{data[start : start + _BYTES_PER_LINE].hex(' ').replace(' ', ', 0x')},\n"
        for start in range(0, len(data), _BYTES_PER_LINE)
    )
    return f"""\
/* A .tflite model, written by Workbench. */
{_render_link_guard() if plan.kernels == "reference" else ""}
#ifdef __cplusplus
extern "C" const unsigned char {symbol}_tflite[];
alignas(16)
#else
_Alignas(16)
#endif
const unsigned char {symbol}_tflite[{len(data)}] = {{
{lines}}};
"""


def _render_link_guard() -> str:
    """Return C that fails to compile, or else to link, in firmware that uses CMSIS-NN.

    A COMDAT group lets several such models link together, but not with the library's definitions.
    """
    definitions = "".join(f'        ".globl {name}\\n{name}:\\n"\n' for name in _CMSIS_NN_SYMBOLS)
    return f"""
{_CMSIS_NN_ERROR}
/* A project that links a prebuilt tflite-micro may not define CMSIS_NN. There these symbols clash
 * with CMSIS-NN's, so that the link fails. */
#if defined(__GNUC__) && defined(__ELF__)
__asm__(".ifndef {_CMSIS_NN_SYMBOLS[0]}\\n"
        ".pushsection .rodata.model_needs_reference_kernels,\\"aG\\",%progbits,"
        "model_needs_reference_kernels,comdat\\n"
{definitions}        ".byte 0\\n.popsection\\n.endif");
#endif
"""


def _render_arena(macro: str, plan: Plan) -> str:
    libraries = dict.fromkeys(
        "CMSIS-NN" if CPUS[name].uses_cmsis_nn else "the reference kernels" for name in plan.cpus
    )
    scope = f"{describe_scope(plan.target, plan.cpus)}, with {' or '.join(libraries)}"
    comment = render_comment(
        f"Bytes of an arena aligned to 16, {scope}.",
        "It is an estimate: no firmware run backs it." * plan.is_estimate,
        f"It does not fit the target's {plan.budget} bytes." * (plan.fits is False),
        plan.kernel_advice,
        *(f"Not counted in full: {to_string_literal(reason)}." for reason in plan.unknowns),
    )
    text = (
        f"{comment}\n#define {macro}_ARENA_SIZE{'_AT_LEAST' * (not plan.is_exact)} {plan.total}\n"
    )
    if plan.kernels == "reference":
        return f"{text}\n{_CMSIS_NN_ERROR}"
    return text + _render_cpu_guards(plan)


def _render_cpu_guards(plan: Plan) -> str:
    """Return an #error for each code path of CMSIS-NN that needs more than `plan.total`."""
    text, covered = "", {"reference", *(CPUS[name].kernels for name in plan.cpus)}
    for cpu in (cpu for cpu in DISTINCT_CPUS if cpu.kernels not in covered):
        total = plan_memory(plan.network, target=Target(cpu.name), effort=0).total
        if total > plan.total:
            path_name, condition = _KERNEL_PATHS[cpu.kernels]
            message = (
                f"The arena is for {plan.cpu}. The {path_name} kernels need {total} bytes: "
                "export for this CPU."
            )
            text += f'\n#if {condition}\n#error "{message}"\n#endif\n'
    return text


def _render_variable_count(macro: str, network: Network) -> str:
    if not (count := count_resource_variables(network)):
        return ""
    return f"""\
/* The model has resource variables. The arena has room for exactly this many:
 *   auto* allocator = tflite::MicroAllocator::Create(arena, sizeof arena);
 *   auto* variables = tflite::MicroResourceVariables::Create(allocator, {macro}_VARIABLE_COUNT);
 *   tflite::MicroInterpreter interpreter(model, resolver, allocator, variables);
 */
#define {macro}_VARIABLE_COUNT {count}

"""


def _render_registration(symbol: str, plan: Plan) -> str:
    types = sorted({(op.is_custom, op.type) for op in plan.network.iterate_ops()})
    methods = {key: (CUSTOM_KERNELS if key[0] else _BUILTIN_METHODS).get(key[1]) for key in types}
    comment = render_comment(
        f"Adds the model's ops to a MicroMutableOpResolver<{symbol.upper()}_OP_COUNT>. True if "
        "each gave kTfLiteOk.",
        *(
            f"tflite-micro has no kernel for {to_string_literal(name)}: register your own."
            for (_, name), method in methods.items()
            if not method
        ),
    )

    def render_return(registrations: Mapping[str, str]) -> str:
        arguments = {op_type: f"tflite::{name}()" for op_type, name in registrations.items()}
        calls = [
            f"resolver.Add{method}({arguments.get(op_type, '')}) == 0"
            for (_, op_type), method in methods.items()
            if method
        ]
        return f"  return {' &&\n         '.join(calls) or 'static_cast<void>(resolver), true'};\n"

    include, body = "", render_return({})
    uses_cmsis_nn = plan.target and plan.target.core.uses_cmsis_nn
    if uses_cmsis_nn and (registrations := get_int8_registrations(plan.network)):
        # Without the macro, tflite-micro's headers define these as the general registrations.
        include = f'#ifdef CMSIS_NN\n#include "{_RESOLVER_HEADER}"\n#endif\n\n'
        body = f"#ifdef CMSIS_NN\n{render_return(registrations)}#else\n{body}#endif\n"
    return f"""\
{include}{comment}
template <typename Resolver>
bool {symbol}_register_ops(Resolver& resolver) {{
{body}}}
"""


def _render_header(symbol: str, size_bytes: int, plan: Plan) -> str:
    macro = symbol.upper()
    return f"""\
/* What firmware needs to run {to_string_literal(plan.network.name)}. Written by Workbench. */

#ifndef {macro}_TFLITE_H_
#define {macro}_TFLITE_H_

#define {macro}_TFLITE_SIZE {size_bytes}

{_render_arena(macro, plan)}
{_render_variable_count(macro, plan.network)}\
/* The capacity of the op resolver. */
#define {macro}_OP_COUNT {_count_kernels(plan.network)}

#ifdef __cplusplus
extern "C" {{
#endif
extern const unsigned char {symbol}_tflite[{macro}_TFLITE_SIZE];
#ifdef __cplusplus
}}

{_render_registration(symbol, plan)}#endif

#endif
"""
