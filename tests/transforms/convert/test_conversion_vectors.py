"""Public models, vectors and random graphs: each matches its source, or is refused by name."""

import zipfile

import numpy as np
import pytest

import workbench as wb
from tests.formats.onnx.test_node_tests import collect_numeric_cases
from tests.support import conversion
from tests.support.external_runtimes import capture_on_litert, capture_on_tflm, make_tflm_runner
from tests.support.shared import get_shared_path, select_quick_cases
from workbench.transforms.convert.layout import Layout, find_permutation

FIELD_MODELS = [
    name for name in conversion.ONNX2TF_COUNTS if not name.startswith(("light", "model"))
]


@pytest.mark.parametrize("first_seed", select_quick_cases(range(0, 80, 10), 1))
def test_random_graphs_match_onnxruntime(first_seed):
    assert sum(map(conversion.check_random_graph, range(first_seed, first_seed + 10))) >= 7


@pytest.mark.parametrize("first_seed", select_quick_cases(range(0, 30, 5), 1))
def test_random_quantized_graphs_are_within_a_step(first_seed):
    seeds = range(first_seed, first_seed + 5)
    assert sum(conversion.check_random_graph(seed, is_quantized=True) for seed in seeds) >= 3


def test_layouts_follow_random_reshapes_and_transposes():
    rng = np.random.default_rng(0)
    for _ in range(100):
        stored = array = np.arange(144)
        layout = Layout.create(array.shape)
        for _ in range(3):
            factors = np.split(
                rng.permutation([2, 2, 2, 2, 3, 3]), np.sort(rng.integers(7, size=3))
            )
            shape, perms = tuple(int(f.prod()) for f in factors), rng.permutation(4).tolist()
            if reshaped := layout.reshape(shape):
                array, layout = array.reshape(shape).transpose(perms), reshaped.transpose(perms)
        np.testing.assert_array_equal(layout.store(array), stored)
        np.testing.assert_array_equal(layout.load(stored), array)
        sizes, perms = find_permutation(layout, Layout.create(array.shape))
        np.testing.assert_array_equal(stored.reshape(sizes).transpose(perms).ravel(), array.ravel())


@pytest.mark.whole
def test_slice_of_onnx_node_tests():
    with np.errstate(all="ignore"):
        outcomes = list(map(conversion.check_node_test, collect_numeric_cases()[::8]))
    assert sum(outcomes) > 0.6 * len(outcomes)


@pytest.mark.whole
def test_slice_of_tosa_vectors():
    with zipfile.ZipFile(get_shared_path("vectors/tosa-vectors.zip")) as archive:
        names = [name for name in conversion.list_tosa_cases(archive) if "model_" not in name]
        cases = [conversion.load_tosa_case(archive, name) for name in names[::6]]
    assert sum(conversion.check_example(*case) for case in cases) > 0.7 * len(cases)


@pytest.mark.whole
@pytest.mark.parametrize(
    ("name", "op_count"),
    [("kws_ref_model", 12), ("pretrainedResnet_quant", 15), ("vww_96_int8", 30), ("ad01_int8", 10)],
)
def test_tosa_model_is_within_a_step_on_both_runtimes(name, op_count):
    with zipfile.ZipFile(get_shared_path("vectors/tosa-vectors.zip")) as archive:
        source, inputs, _ = conversion.load_tosa_case(archive, f"model_{name}")
    converted = source.convert_to_tflite()
    assert len(converted.network.main.ops) == op_count
    for capture in (capture_on_litert, capture_on_tflm):
        assert conversion.measure_own_steps(source, converted, inputs, capture) <= 1


@pytest.mark.whole
@pytest.mark.parametrize("name", [*FIELD_MODELS, "light_shufflenet", "light_squeezenet"])
def test_model_matches_and_has_no_more_ops_than_onnx2tf(name):
    is_light = name.startswith("light_")
    directory = conversion.LIGHT_MODELS_DIRECTORY if is_light else get_shared_path("field")
    source = wb.load(directory / f"{name}.onnx", conversion.SHAPES.get(name))
    converted, inputs = source.convert_to_tflite(), source.prepare(fill="random").arrays
    counts, (max_ops, max_transposes) = (
        conversion.count_ops(converted),
        conversion.ONNX2TF_COUNTS[name],
    )
    assert counts.total() <= max_ops
    assert counts["TRANSPOSE"] <= max_transposes
    assert conversion.is_accepted_by_tflm(converted)
    if is_light:
        data = conversion.load_light_model(name)
        converted = wb.load(data).convert_to_tflite()
        expected = conversion.run_on_onnxruntime(data, inputs)
    else:
        expected = source.run(inputs, "reference").arrays
    assert conversion.measure_output_error(converted, inputs, expected) <= 1e-4
    if not is_light:
        assert (
            conversion.measure_output_error(converted, inputs, expected, make_tflm_runner) <= 1e-4
        )
