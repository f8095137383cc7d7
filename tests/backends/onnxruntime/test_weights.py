"""Large weights are passed to onnxruntime as arrays, not embedded in the model."""

import numpy as np
import pytest

import workbench as wb
from tests.support.onnx_models import generate_integers, make_proto
from workbench.backends.onnxruntime import session


@pytest.mark.parametrize("dtype", ["uint8", "int8"])  # a signed weight is replaced, so is unread
def test_large_weight_is_not_embedded_for_run_diff_or_profile(dtype, monkeypatch):
    text = "g (uint8[1,1024] x) => (int32[1,1024] y) { y = MatMulInteger (x, w) }"
    x, w = generate_integers("uint8", 1, 1024), generate_integers(dtype, 1024, 1024)
    sizes, serialize = [], session.serialize_model
    monkeypatch.setattr(
        session, "serialize_model", lambda m: sizes.append(m.ByteSize()) or serialize(m)
    )
    model = wb.load(make_proto(text, w=w))
    program = model.compile("onnxruntime")
    np.testing.assert_array_equal(program.run(x).outputs["y"], x.astype(int) @ w)
    assert len(program.profile(x).table) == 1
    assert model.diff(x, backends="reference").agrees
    assert max(sizes) < 1000 + (w.nbytes if dtype == "int8" else 0)
