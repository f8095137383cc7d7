import subprocess
from dataclasses import replace
from itertools import product

import pytest

import workbench as wb
from tests.support.c_compiler import run_compiler
from tests.support.device_logs import make_traced_model
from tests.support.shared import get_shared_path
from tests.support.tflm_arena import serialize_network
from tests.support.tflm_cases import make_tflm_case
from workbench.errors import InputError, UnsupportedError
from workbench.graph import OFFLINE_PLAN_KEY
from workbench.memory.plan import plan_memory
from workbench.transforms.c_export import export_c

SYMBOLS_BY_NAME = {
    "kws": "kws",
    "9 lives-v1.0": "model_9_lives_v1_0",
    "int": "int",
    "模型": "model",
    'a*/ "b"??/\n#error\\': "a_b_error",
}
MACROS_BY_CPU = {
    "cortex-m0plus": [],
    "cortex-m4": ["-D__ARM_FEATURE_DSP=1"],
    "cortex-m55": ["-D__ARM_FEATURE_DSP=1", "-D__ARM_FEATURE_MVE=3"],
}
MAIN_TEMPLATE = """
#include <cstdint>
#include <cstdio>
#include "out.h"
enum Status {{ kTfLiteOk, kTfLiteError }};
struct Resolver {{
  int count = 0;
  Status AddConv2D() {{ ++count; return kTfLiteOk; }}
}};
int main() {{
  Resolver resolver;
  if (!{name}_register_ops(resolver) || resolver.count != {NAME}_OP_COUNT) return 1;
  if (reinterpret_cast<std::uintptr_t>({name}_tflite) % 16) return 2;
  std::printf("%d\\n", {NAME}_ARENA_SIZE);
  std::fwrite({name}_tflite, 1, {NAME}_TFLITE_SIZE, stdout);
}}
"""


@pytest.mark.parametrize(
    "name, suffix", [*zip(SYMBOLS_BY_NAME, [".c", ".cc", ".c", ".cpp", ".c"], strict=True)]
)
def test_export_compiles_links_and_contains_model(tmp_path, name, suffix):
    network = replace(make_tflm_case("CONV_2D", "int8"), name=name)
    source, header = export_c(network, tmp_path / f"out{suffix}", name)
    assert header.name == "out.h"
    (tmp_path / "main.cc").write_text(
        MAIN_TEMPLATE.format(name=SYMBOLS_BY_NAME[name], NAME=SYMBOLS_BY_NAME[name].upper())
    )
    language = ["cc", "-std=c11"] if suffix == ".c" else ["c++", "-std=c++11"]
    run_compiler(tmp_path, *language, "-c", source.name)
    run_compiler(tmp_path, "c++", "-std=c++11", "main.cc", "out.o", "-o", "main")
    stdout = subprocess.run([tmp_path / "main"], capture_output=True, check=True).stdout
    assert stdout == f"{plan_memory(network).total}\n".encode() + serialize_network(network)


def test_export_escapes_unknown_op_and_marks_arena_as_lower_bound(tmp_path):
    network = make_tflm_case("RELU", "int8")
    network.main.ops[0].type, network.main.ops[0].is_custom = "*/ x /*\n", True
    _, header = export_c(network, tmp_path)
    text = header.read_text()
    assert "MODEL_ARENA_SIZE_AT_LEAST" in text and "register your own" in text
    for compiler, language in (("cc", "c"), ("c++", "c++")):
        run_compiler(tmp_path, compiler, "-fsyntax-only", "-x", language, header.name)


def test_export_registers_subgraph_ops(tmp_path):
    text = export_c(make_tflm_case("WHILE", "float32"), tmp_path / "loop.h")[1].read_text()
    assert all(f"resolver.Add{name}()" in text for name in ("While", "Less", "Add", "Reshape"))
    assert "LOOP_OP_COUNT 4" in text


def test_export_rejects_stale_plan(tmp_path):
    network = make_tflm_case("RELU", "int8")
    with pytest.raises(InputError, match="embedded plan"):
        export_c(replace(network, metadata={OFFLINE_PLAN_KEY: b"stale"}), tmp_path)
    assert not list(tmp_path.iterdir())


def test_arena_is_the_targets_and_the_header_says_whose(tmp_path):
    model = make_traced_model()
    for target, scope in ((None, "every built-in target"), ("cortex-m4", "on cortex-m4, with")):
        text = model.export_c(tmp_path / "net.c", target=target)[1].read_text()
        assert f"NET_ARENA_SIZE {model.plan(target=target).total}\n" in text and scope in text


@pytest.mark.parametrize("target", [None, "host", *MACROS_BY_CPU])
def test_header_fails_to_compile_exactly_where_the_arena_is_too_small(tmp_path, target):
    for model in (make_traced_model(), wb.Model(make_tflm_case("FULLY_CONNECTED", "int8"))):
        model.export_c(tmp_path / "net.c", target=target)
        for cpu, macros in MACROS_BY_CPU.items():
            total = model.plan(target=cpu).total
            error = f"need {total} bytes" if total > model.plan(target=target).total else None
            command = ["cc", "-E", "-Wundef", "-x", "c", "net.h", "-D__ARM_ARCH_PROFILE=77"]
            run_compiler(tmp_path, *command, *macros, expected_error=error)


def test_header_counts_distinct_resource_variables(tmp_path):
    header = export_c(make_tflm_case("VAR_HANDLE", "float32"), tmp_path / "net.c")[1]
    assert "#define NET_VARIABLE_COUNT 1\n" in header.read_text()  # two handles, one variable
    header = export_c(make_tflm_case("RELU", "int8"), tmp_path / "net.c")[1]
    assert "VARIABLE_COUNT" not in header.read_text()


def test_named_cortex_m_gets_int8_only_registrations(tmp_path):
    for dtype, target in product(("int8", "float32"), (None, "host", "cortex-m55")):
        header = export_c(make_tflm_case("CONV_2D", dtype), tmp_path / "net.c", target=target)[1]
        is_int8_only = "AddConv2D(tflite::Register_CONV_2D_INT8())" in header.read_text()
        assert is_int8_only == ((dtype, target) == ("int8", "cortex-m55"))
        assert "resolver.AddConv2D()" in header.read_text()  # for builds without the macro


def test_model_that_will_not_run_is_refused(tmp_path):
    b = wb.Builder()
    model = b.build(b.max_pool_2d(b.input((1, 2, 2, 1), "uint8", scale=0.1), filter=2))
    with pytest.raises(UnsupportedError, match="Op 0 MAX_POOL_2D will not run"):
        model.export_c(tmp_path, trace=True)
    assert not list(tmp_path.iterdir())


def test_plan_for_reference_kernels_cannot_be_built_with_cmsis_nn(tmp_path):
    model = make_traced_model().shrink(kernels="reference")
    assert model.plan().kernels == "reference"
    with pytest.raises(UnsupportedError, match="CMSIS-NN"):
        model.export_c(tmp_path, target="cortex-m4")
    for name in ("first", "second"):
        model.export_c(tmp_path / name)
    for file in ("first.c", "first.h"):
        command = ["cc", "-fsyntax-only", "-x", "c", file, "-DCMSIS_NN"]
        run_compiler(tmp_path, *command, expected_error="wrong with CMSIS-NN")
    (tmp_path / "main.c").write_text("int main(void) { return 0; }")
    (tmp_path / "nn.c").write_text("void arm_convolve_wrapper_s8_get_buffer_size_dsp(void) {}")
    link = ["cc", "first.c", "second.c", "main.c"]
    run_compiler(tmp_path, *link)
    run_compiler(tmp_path, *link, "nn.c", expected_error="arm_convolve_wrapper")


def test_vela_file_registers_the_ethos_u_op(tmp_path):
    model = wb.load(get_shared_path("models/person_detect_vela.tflite"))
    text = model.export_c(tmp_path / "net.c")[1].read_text()
    assert "resolver.AddEthosU()" in text and "with an Ethos-U" in text
