"""Models from open-source projects, as their authors saved them."""

import numpy as np
import pytest

import workbench as wb
from tests.support.shared import SHARED, get_shared_path, select_quick_cases

PATHS = sorted(path for path in (SHARED / "field").glob("*") if path.suffix in (".onnx", ".tflite"))
SMALL_MODEL_BYTES = 100_000
SMALL = [path.name for path in PATHS if path.stat().st_size < SMALL_MODEL_BYTES]
LARGE = [pytest.param(p.name, marks=pytest.mark.whole) for p in PATHS if p.name not in SMALL]
# The file leaves the length of the audio dynamic. It is used with 64 + 512 samples at 16 kHz.
INPUTS = {
    "silero-vad_silero_vad_16k_op15.onnx": {
        "input": np.random.default_rng(0).normal(0, 0.1, (1, 576)).astype(np.float32),
        "state": np.zeros((2, 1, 128), np.float32),
        "sr": np.array(16_000, np.int64),
    }
}


@pytest.mark.parametrize("name", [*select_quick_cases(SMALL, 3), *LARGE] or ["absent.tflite"])
def test_model_loads_and_agrees_with_onnxruntime_unless_it_has_a_custom_op(name):
    model = wb.load(get_shared_path(f"field/{name}"))
    ops = model.network.main.ops
    if model.precompiled:  # the oracle cannot run a command stream, so nothing is compared
        assert not model.diff().agrees
        return
    if any(op.is_custom for op in model.network.iterate_ops()):
        unchecked = model.diff().table.query("verdict == 'unchecked'")["op"].tolist()
        assert unchecked == [op.index for op in ops if op.is_custom]  # the oracle has no signal ops
        pytest.importorskip("tflite_micro")
        assert model.diff(against="tflite-micro").agrees
        return
    diff = model.diff(INPUTS.get(name))
    assert diff.agrees, diff.summary()
    unchecked = diff.table.query("verdict == 'unchecked'")["op"].tolist()
    assert unchecked == [op.index for op in ops if not op.outputs]
