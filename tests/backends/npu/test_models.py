"""Whole models, compared with LiteRT's results and Vela's figures."""

import statistics
import zipfile
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import workbench as wb
from tests.support import external_runtimes, npu_peers
from tests.support.npu_graphs import assert_equals_reference, compile_for_npu, shrink_rolling_buffer
from tests.support.npu_peers import LARGE, MLPERF_TINY, MOBILENET_V2, SMALL
from tests.support.random_graphs import make_random_network
from tests.support.shared import (
    get_shared_model_path,
    get_shared_path,
    load_examples,
    select_quick_cases,
)
from workbench.backends.npu.stream.hazards import HazardError
from workbench.lowering.lowerer import lower

TINY = ["kws_ref_model", "ad01_int8", "micro_speech_quantized"]
BIGGER = [name for name in (*SMALL, *LARGE) if name not in TINY]
OTHER_QUANTIZED = [
    *("hello_world_int8", "model_ToyCar_quant_fullint", "split_concat", "traffic_model"),
    *("keyword_scrambled", "trained_lstm_int8"),
]


def mark_whole(names):
    return [pytest.param(name, marks=pytest.mark.whole) for name in names]


POOL_CHAINS = [
    ((12, 1), (3, 1), "height"),
    ((1, 12), (1, 3), "width"),
    ((12, 12), (3, 3), "height"),
    ((12, 12), (3, 3), "width"),
]


@pytest.mark.parametrize("channels", [2, 17])
@pytest.mark.parametrize("pools", [2, 3])
@pytest.mark.parametrize(("size", "window", "axis"), POOL_CHAINS)
class TestPoolChains:
    @pytest.fixture
    def model(self, size, window, pools, channels):
        builder = wb.Builder()
        x = builder.input((1, *size, channels), "int8", scale=1.0, zero_point=0)
        for _ in range(pools):
            x = builder.max_pool_2d(x, filter=window, stride=1, padding="VALID")
        return builder.build(x)

    @pytest.fixture
    def image(self, size, channels):
        return np.random.default_rng(0).integers(-128, 128, (1, *size, channels), np.int8)

    @pytest.fixture
    def compile_cascaded(self, model, pools, axis):
        cascades = [wb.Cascade(ops=range(pools), axis=axis, stripe=4)]
        return lambda **options: model.compile("npu", cascades=cascades, **options)

    def test_cascade_equals_litert(self, model, compile_cascaded, image):
        (expected,) = external_runtimes.make_litert_runner(model)([image])
        actual = compile_cascaded(check=True).run(image).outputs["output_0"]
        np.testing.assert_array_equal(actual, expected, strict=True)

    def test_rolling_buffers_are_smaller_than_tensors(self, compile_cascaded, pools):
        rolling = compile_cascaded().schedule.buffers.query("kind == 'rolling'")
        assert rolling.rows.tolist() == [6] * (pools - 1)
        assert (rolling.layout == "NHCWB16").all() and (rolling.bytes < rolling.whole_bytes).all()

    def test_undersized_rolling_buffer_is_detected(self, compile_cascaded, image, pools):
        def compile_undersized(buffer_index, **options):
            with pytest.MonkeyPatch.context() as monkeypatch:
                shrink_rolling_buffer(monkeypatch, buffer_index)
                return compile_cascaded(**options)

        # Max pooling hides most wrong elements, but none in an image that decreases along the axis.
        ramp = (100 - np.indices(image.shape).sum(axis=0)).astype(np.int8)
        expected = compile_cascaded().run(ramp).outputs["output_0"]
        for buffer_index in range(pools - 1):
            assert not np.array_equal(
                compile_undersized(buffer_index).run(ramp).outputs["output_0"], expected
            )
            with pytest.raises(HazardError, match=r"command \d+ \(max pool.*holds byte \d+ of t"):
                compile_undersized(buffer_index, check=True)


@pytest.mark.parametrize("sram", [None, "min"])
@pytest.mark.parametrize("name", [*TINY, *mark_whole([*BIGGER, *OTHER_QUANTIZED])])
def test_shared_model_equals_reference_per_op(name, sram):
    graph = lower(npu_peers.load_shared_model(name).network)
    inputs, _ = load_examples(get_shared_model_path(name).with_suffix(".examples.npz"))[0]
    inputs += [state.initial for state in graph.state]
    assert_equals_reference(graph, compile_for_npu(graph, sram=sram, check=True), inputs)


@pytest.mark.parametrize("name", ["kws_ref_model", "ad01_int8", *mark_whole(MLPERF_TINY[::2])])
def test_tosa_model_sram_is_close_to_tflite(name):
    with zipfile.ZipFile(get_shared_path("vectors/tosa-vectors.zip")) as archive:
        model = wb.load(archive.read(f"model_{name}/model.tosa"))
        inputs, expected = load_examples(archive.open(f"model_{name}/examples.npz"))[0]
    program = model.compile("npu", sram="min", check=True)
    np.testing.assert_array_equal(program.run(inputs).outputs["output_0"], expected[0])
    assert program.schedule.fallbacks.empty
    exported = wb.Model(program.to_ethos_u_network())
    np.testing.assert_array_equal(wb.load(exported.to_bytes()).run(inputs).arrays[0], expected[0])
    assert program.schedule.sram <= 1.15 * npu_peers.compile_schedule(name, sram="min").sram


RESIDUAL_BLOCK = """
<ir_version: 9, opset_import: ["" : 19]>
block (float[1, 3, 32, 32] x) => (float[1, 8] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, stem)
    b = Conv (a, expand)
    c = Relu (b)
    d = Conv <pads = [1, 1, 1, 1], group = 32> (c, depthwise)
    e = Conv (d, project)
    f = Add (a, e)
    g = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (f)
    h = GlobalAveragePool (g)
    i = Flatten (h)
    y = Softmax (i)
}"""


def test_onnx_qdq_groups_are_cascaded(tmp_path):
    import onnx
    from onnxruntime import quantization

    rng = np.random.default_rng(0)
    image = rng.normal(size=(1, 3, 32, 32)).astype(np.float32)
    float_model = onnx.parser.parse_model(RESIDUAL_BLOCK)
    shapes = {"stem": (8, 3, 3, 3), "expand": (32, 8, 1, 1), "depthwise": (32, 1, 3, 3)}
    for name, shape in (shapes | {"project": (8, 32, 1, 1)}).items():
        weights = rng.normal(0, 0.2, shape).astype(np.float32)
        float_model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    samples = SimpleNamespace(get_next=partial(next, iter([{"x": image}]), None))
    quantization.quantize_static(float_model, tmp_path / "block.onnx", samples, per_channel=True)

    graph = lower(wb.load(tmp_path / "block.onnx").network)
    executable = compile_for_npu(graph, sram="min", check=True)
    table = executable.schedule.table
    fallbacks = executable.schedule.fallbacks.set_index("type")
    assert set(fallbacks.index) == {"QuantizeLinear", "Softmax", "DequantizeLinear"}
    assert "in float32" in fallbacks.reason["Softmax"]
    assert table.query("type in ('Conv', 'Add')").cascade.tolist() == [0] * 5
    assert table.cycles.sum() == executable.schedule.cycles
    assert executable.schedule.sram < 32 * 32 * 32 / 2  # half of the largest tensor
    assert_equals_reference(graph, executable, [image])


@pytest.mark.parametrize("seed", select_quick_cases(range(36), 2))
def test_random_tflite_networks_equal_reference(seed):
    graph = lower(make_random_network(seed, dtype=("int8", "uint8", "int16")[seed % 3]))
    for sram in (None, "min"):
        assert_equals_reference(graph, compile_for_npu(graph, sram=sram, check=True))


def test_vm_runs_ops_singly_and_rejects_cascades():
    model = wb.load("mobilenet.tflite")
    program = model.compile("npu", executor="vm")
    assert program.schedule is None
    np.testing.assert_array_equal(
        program.run().outputs["output_0"], model.run(None, backend="reference").outputs["output_0"]
    )
    with pytest.raises(wb.InputError, match="takes no cascades"):
        model.compile("npu", executor="vm", cascades=[wb.Cascade([0, 1])])


@pytest.mark.whole
def test_sample_model_equals_reference_in_third_of_sram():
    graph = lower(wb.load("mobilenet.tflite").network)
    fastest, smallest = (compile_for_npu(graph, sram=sram, check=True) for sram in (None, "min"))
    assert smallest.schedule.sram < fastest.schedule.sram / 3
    for executable in (fastest, smallest):
        assert executable.schedule.fallbacks.empty
        assert_equals_reference(graph, executable)


def test_quantized_tensor_division_falls_back():
    builder, qparams = wb.Builder(), {"scale": 0.1, "zero_point": 0}
    a, b = (builder.input((1, 4, 4, 8), "int8", **qparams) for _ in range(2))
    fallbacks = builder.build(builder.div(a, b, **qparams)).compile("npu").schedule.fallbacks
    assert fallbacks.reason.tolist() == ["the NPU has no division"]


def test_float_model_runs_entirely_on_cpu():
    model = wb.load("mobilenet_float.tflite")
    program = model.compile("npu")
    assert "npu" not in set(program.schedule.table.runs_on)
    np.testing.assert_array_equal(
        program.run().outputs["output_0"], model.run(None, backend="cpu").outputs["output_0"]
    )


@pytest.mark.parametrize(
    ("name", "macs"),
    [
        *((name, 256) for name in TINY),
        *(pytest.param(name, 128, marks=pytest.mark.whole) for name in SMALL),
        *(pytest.param(name, 256, marks=pytest.mark.whole) for name in BIGGER),
    ],
)
def test_sram_and_cycles_are_comparable_to_vela(name, macs):
    """These judge the schedule. test_cycle_model.py checks the model on Vela's own streams."""
    vela = npu_peers.read_vela_figures(name, macs)
    assert npu_peers.compile_schedule(name, macs, sram="min").sram <= vela.size_sram
    same_budget = npu_peers.compile_schedule(name, macs, sram=vela.size_sram)
    assert same_budget.sram <= vela.size_sram and same_budget.cycles <= 1.2 * vela.size_cycles
    uncascaded = npu_peers.compile_schedule(name, macs, cascades=[])
    assert len(uncascaded.fallbacks) <= vela.perf_cpu_ops and not uncascaded.cascades
    if not vela.perf_cpu_ops:
        assert uncascaded.cycles <= 1.2 * vela.perf_cycles


@pytest.mark.whole
def test_min_sram_is_at_most_60_percent_of_vela():
    ratios = [
        npu_peers.compile_schedule(name, sram="min").sram
        / npu_peers.read_vela_figures(name, 256).size_sram
        for name in (*MLPERF_TINY, MOBILENET_V2)
    ]
    assert statistics.geometric_mean(ratios) <= 0.60
