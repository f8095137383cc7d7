"""Exported libraries, linked by real toolchains and run as firmware under QEMU."""

import subprocess
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import workbench as wb
from tests.support.c_compiler import run_compiler
from tests.support.firmware import BOARDS, run_firmware
from tests.support.random_graphs import RandomGraphBuilder, make_random_inputs, make_random_network
from tests.support.shared import get_shared_path, select_quick_cases

_TIMER_INSTRUCTIONS = 8  # at most, between the reads of the timer and the call


def make_streaming_model():
    """Return a model with float ends, whose output depends on its earlier inputs."""
    generator = RandomGraphBuilder(1)
    b, qparams = generator.b, {"scale": 0.03, "zero_point": -5}
    row = b.quantize(b.input((1, 1, 1, 8)), dtype="int8", **qparams)
    init, initial = b.subgraph(), np.arange(24, dtype=np.int8).reshape(1, 3, 1, 8)
    init.assign_variable(init.var_handle(shared_name="rows"), init.constant(initial, **qparams))
    b.call_once(init=init)
    history = b.var_handle(shared_name="rows")
    window = b.concatenation(b.read_variable(history, **qparams), row, axis=1)
    b.assign_variable(history, b.slice(window, [0, 1, 0, 0], [1, 3, 1, 8]))
    return wb.Model(b.network(b.dequantize(generator.add_dense(window, 6))))


@pytest.fixture(scope="module")
def models():
    return {"cnn": wb.Model(make_random_network(3, head=True)), "stream": make_streaming_model()}


@pytest.mark.parametrize(
    "toolchain",
    select_quick_cases(list(product(BOARDS, ("gcc", "clang"), ("hard", "softfp", "soft"))), 3),
    ids="-".join,
)
def test_two_models_run_in_one_firmware(models, toolchain, tmp_path):
    cpu, compiler, float_abi = toolchain
    programs = [model.compile("cortex-m", cpu=cpu, ram="min") for model in models.values()]
    for name, program in zip(models, programs, strict=True):
        program.export_library(tmp_path, name)
    results = run_firmware(tmp_path, list(models), cpu, compiler, float_abi)
    for program, result in zip(programs, results, strict=True):
        assert (result.self_test_result, result.changed_guard_bytes) == (0, 0)
        assert 0 < result.stack_bytes <= program.library.stack_bytes


@pytest.mark.parametrize("cpu", ["cortex-m4", "cortex-m55"])
@pytest.mark.whole
def test_profile_counts_the_instructions_that_the_board_timer_does(cpu, tmp_path):
    model = wb.load(get_shared_path("models/kws_ref_model.tflite")).extract_subgraph(outputs=[11])
    program = model.compile("cortex-m", cpu=cpu)
    program.export_library(tmp_path, "kws")
    (result,) = run_firmware(tmp_path, ["kws"], cpu)
    assert result.self_test_result == 0
    assert (
        0 <= result.instruction_count - program.profile().instruction_count <= _TIMER_INSTRUCTIONS
    )


def test_self_test_detects_a_damaged_example(models, tmp_path):
    model = models["cnn"]
    inputs = make_random_inputs(model.network)
    path, _ = model.compile("cortex-m").export_library(tmp_path, "cnn", inputs=inputs)
    expected = model.run(inputs).outputs[0]
    example, archive = inputs[0].tobytes() + expected.tobytes(), path.read_bytes()
    assert example in archive
    path.write_bytes(archive.replace(example, inputs[0].tobytes() + (~expected).tobytes()))
    assert run_firmware(tmp_path, ["cnn"], "cortex-m4")[0].self_test_result == expected.nbytes


def test_default_example_does_not_saturate_the_outputs(tmp_path):
    b = wb.Builder()
    weights = b.constant(np.eye(16), "int8", scale=1.0)
    x = b.input((1, 16), "int8", scale=1.0, zero_point=20)
    model = b.build(b.fully_connected(x, weights, scale=1 / 12))
    assert np.unique(model.run(fill="random").outputs[0]).size < 6
    archive = model.compile("cortex-m").export_library(tmp_path).library_path.read_bytes()
    # The example is the one place in the file where an input is followed by its output.
    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(archive, np.int8), 32)
    expected = np.clip((windows[:, :16].astype(int) - 20) * 12, -128, 127)
    [example] = windows[(windows[:, 16:] == expected).all(axis=1)]
    assert np.unique(example[16:]).size >= 8


def test_result_shows_the_files_and_source_that_compiles(models, tmp_path):
    program = models["stream"].compile("cortex-m")
    exported = program.export_library(tmp_path, "wake-word")
    for text in (repr(exported), exported._repr_html_()):
        assert "libwake_word.a" in text and "wake_word_invoke(arena);" in text
        assert f"{program.library.arena_bytes:,} bytes" in text
    assert exported.table[["dtype", "bytes"]].values.tolist() == [["float32", 32], ["float32", 24]]
    assert "run_model(const float *input_0, float *output_0)" in exported.usage
    (tmp_path / "main.c").write_text(exported.usage)
    run_compiler(tmp_path, "gcc", "-std=c11", "-Wall", "-Werror", "-fsyntax-only", "main.c")


def test_library_defines_three_symbols_and_no_writable_data(models, tmp_path):
    program = models["stream"].compile("cortex-m", cpu="cortex-m55")
    program.export_library(tmp_path, "kws")
    options = ["-nostdlib", "-Wl,--gc-sections,-u,kws_reset,-e,kws_invoke", "-o", "kws.elf"]
    run_compiler(tmp_path, "arm-none-eabi-gcc", *options, "libkws.a")

    def run_tool(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    lines = run_tool("arm-none-eabi-nm", "libkws.a").splitlines()[2:]
    symbols = [line.split()[-2:] for line in lines]
    assert {kind for kind, _ in symbols} == {"T", "t", "r"}
    assert [n for kind, n in symbols if kind == "T"] == ["kws_invoke", "kws_reset", "kws_self_test"]
    text, data, bss = map(int, run_tool("arm-none-eabi-size", "kws.elf").split()[6:9])
    assert (text, data) == (program.library.flash_bytes, 0) and bss < 4  # the script's alignment


def test_header_describes_the_tensors_and_keeps_names_as_text(tmp_path):
    network = make_random_network(0)
    source, result = network.main.inputs[0], network.main.outputs[0]
    source.name = "*/ #error ??/\n\\"
    program = wb.Model(replace(network, name="*/ my model.tflite")).compile("cortex-m")
    library, header = program.export_library(tmp_path / "new/directory")
    assert (library.name, header.name) == ("libmy_model.a", "my_model.h")
    scale = float(np.float32(source.quantization.scale)).hex()
    (tmp_path / "main.cc").write_text(
        f'#include "{header}"\n'
        f"static_assert(MY_MODEL_INPUT_0_SIZE == {source.nbytes});\n"
        f"static_assert(MY_MODEL_INPUT_0_SCALE == {scale}f);\n"
        f"static_assert(1-MY_MODEL_OUTPUT_0_ZERO_POINT == {1 - result.quantization.zero_point});\n"
        f"static_assert(MY_MODEL_OUTPUT_0_OFFSET == {program.library.plan.output_offsets[0]});\n"
    )
    run_compiler(tmp_path, "g++", "-std=c++17", "-fsyntax-only", "main.cc")


def test_export_replaces_only_its_own_files(models, tmp_path):
    program = models["cnn"].compile("cortex-m")
    library, header = program.export_library(tmp_path, "net")
    models["stream"].compile("cortex-m").export_library(tmp_path, "net")
    header.write_text("int user_code;")
    archive = library.read_bytes()
    with pytest.raises(wb.InputError, match="overwrite"):
        program.export_library(tmp_path, "net")
    assert (library.read_bytes(), header.read_text()) == (archive, "int user_code;")
    program.export_library(tmp_path, "net", overwrite=True)
    assert library.read_bytes() != archive


def test_invalid_export_names_the_cause(models, tmp_path):
    model = models["cnn"]
    with pytest.raises(wb.UnsupportedError, match='compile\\("cortex-m"\\)'):
        model.compile("reference").export_library(tmp_path)
    program = model.compile("cortex-m")
    with pytest.raises(wb.InputError, match="name must be text"):
        program.export_library(tmp_path, 3)
    (tmp_path / "file").write_text("text")
    with pytest.raises(wb.InputError, match="Cannot create the directory"):
        program.export_library(tmp_path / "file")
