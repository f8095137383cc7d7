"""Tests of reading and writing valid and invalid .onnx files."""

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.support.onnx_models import (
    assert_outputs_match_onnxruntime,
    generate_inputs,
    generate_normal,
    make_network,
    make_proto,
)
from workbench.errors import InvalidModelError, LimitError, ModelFileError, WorkbenchError
from workbench.formats.loading import read_network
from workbench.formats.onnx import FORMAT
from workbench.memory.plan import plan_memory
from workbench.runtime.interpreter import Interpreter

DENSE = "g (float[batch,40] x) => (float[batch,30] y) { y = MatMul (x, w) }"
MIXED_MODEL = """g (float[1,2,6,6] x, bool flag) => (float[?,?] y) {
    q = QuantizeLinear (x, scale, zero)
    a = DequantizeLinear (q, scale, zero)
    filters = DequantizeLinear (w, scale, zero)
    b = Conv <pads=[1,1,1,1], strides=[2,1], group=1> (a, filters)
    c = QuantizeLinear (b, scale, zero)
    d = DequantizeLinear (c, scale, zero)
    e = MaxPool <kernel_shape=[2,2], ceil_mode=1> (d)
    f = Resize <mode="linear"> (e, "", by)
    size = Shape <end=2> (f)
    rest = Constant <value_ints=[-1]> ()
    shape = Concat <axis=0> (size, rest)
    h = Reshape (f, shape)
    i = Transpose <perm=[2,0,1]> (h)
    "", j = GRU <hidden_size=2> (i, gates, recur)
    k = Flatten <axis=2> (j)
    y = If (flag) <
        then_branch = yes () => (float[1,2] l) { l = my.Twice (k) },
        else_branch = no () => (float[1,2] m) { m = Softmax <axis=1> (k) }
    >
}
<domain: "my", opset_import: ["" : 21]>
Twice (a) => (b) { b = Add (a, a) }
"""


def make_mixed_proto():
    return make_proto(
        MIXED_MODEL,
        scale=np.float32(0.05),
        zero=np.int8(0),
        w=(generate_normal(3, 2, 3, 3) * 9).astype("i1"),
        by=np.float32([1, 1, 2, 1]),
        gates=generate_normal(1, 6, 3),
        recur=generate_normal(1, 6, 2),
    )


def test_load_gives_same_model_for_text_binary_and_proto(tmp_path):
    proto = make_mixed_proto()
    (tmp_path / "m.onnxtxt").write_text(
        "\ufeff# a comment\n" + onnx.printer.to_text(proto), "utf-8"
    )
    onnx.save(proto, tmp_path / "m.onnx")
    networks = [wb.load(s).network for s in (tmp_path / "m.onnxtxt", tmp_path / "m.onnx", proto)]
    assert (
        len({tuple((op.type, op.outputs[0].shape) for op in n.iterate_ops()) for n in networks})
        == 1
    )
    assert [op.type for op in networks[0].graphs[1].ops] == ["Add"]
    assert_outputs_match_onnxruntime(networks[0])


def test_text_graph_loads_without_model_header():
    network = read_network(b"g (float[2] x) => (float[2] y) { y = Neg (x) }", "cell")
    assert Interpreter(network, "reference").run([np.float32([1, -2])])[0].tolist() == [-1, 2]


def test_computed_shapes_are_known_and_static():
    network = read_network(make_mixed_proto().SerializeToString(), "m")
    reshaped = next(t for t in network.main.tensors if t.name == "h")
    assert reshaped.shape == (1, 3, 20) and reshaped.is_static


def test_symbolic_dimension_is_preserved_and_accepts_any_size():
    model = wb.load(make_proto(DENSE, w=generate_normal(40, 30)), shapes={"batch": 3})
    assert (model.outputs[0].shape, model.outputs[0].signature) == ((3, 30), ("batch", 30))
    assert_outputs_match_onnxruntime(model.network, [generate_normal(5, 40)])


def test_data_dependent_shape_is_unknown():
    network = make_network("g (float[4] x) => (y) { i = NonZero (x) y = Neg (i) }")
    assert [t.shape_known for t in network.main.tensors] == [True, False, False]
    assert network.main.outputs[0].dtype == np.int64


def test_custom_op_loads_plans_and_saves():
    text = """g (float[2] x) => (float[2] y) <int8[7] t> {
        t = my.Op <a=[1.5], b="c"> (x)
        y = my.Other (t)
    }"""
    network = read_network(FORMAT.write(make_network(text)), "again")
    op = network.main.ops[0]
    assert (op.type, op.is_custom, op.attributes) == ("my.Op", True, {"a": [1.5], "b": "c"})
    assert (op.outputs[0].shape, op.outputs[0].dtype) == ((7,), np.int8)
    assert plan_memory(network).size > 0


def test_saved_model_passes_checker_and_round_trips():
    proto = make_mixed_proto()
    proto.metadata_props.add(key="author", value="é")
    network = read_network(proto.SerializeToString(), "m")
    saved = FORMAT.write(network)
    onnx.checker.check_model(saved, full_check=True)
    reloaded = read_network(saved, "again")
    assert reloaded.metadata == {"author": "é".encode()}
    assert FORMAT.write(reloaded) == saved
    inputs = generate_inputs(network)
    actual, expected = (Interpreter(n, "reference").run(inputs)[0] for n in (reloaded, network))
    np.testing.assert_array_equal(actual, expected)


def save_with_external_data(directory):
    directory.mkdir()
    proto = make_proto(DENSE, w=generate_normal(40, 30))
    onnx.save(proto, directory / "m.onnx", save_as_external_data=True, location="weights.bin")
    return onnx.load(directory / "m.onnx", load_external_data=False)


def test_external_data_loads_from_model_directory(tmp_path):
    proto = save_with_external_data(tmp_path / "model")
    (op,) = wb.load(tmp_path / "model/m.onnx").network.main.ops
    np.testing.assert_array_equal(op.inputs[1].data, generate_normal(40, 30))
    with pytest.raises(ModelFileError, match="by its path"):
        wb.load(proto.SerializeToString())
    (tmp_path / "model/weights.bin").write_bytes(b"short")
    with pytest.raises(InvalidModelError, match="does not fill its shape"):
        wb.load(tmp_path / "model/m.onnx")
    (tmp_path / "model/weights.bin").unlink()
    with pytest.raises(ModelFileError, match="beside the model"):
        wb.load(tmp_path / "model/m.onnx")


@pytest.mark.parametrize("location", ["../weights.bin", "{tmp}/weights.bin", "link.bin"])
def test_external_data_outside_model_directory_is_rejected(tmp_path, location):
    proto = save_with_external_data(tmp_path / "model")
    (tmp_path / "model/weights.bin").rename(tmp_path / "weights.bin")
    (tmp_path / "model/link.bin").symlink_to(tmp_path / "weights.bin")
    proto.graph.initializer[0].external_data[0].value = location.format(tmp=tmp_path)
    with pytest.raises(ModelFileError, match="outside the model's directory"):
        read_network(proto.SerializeToString(), "m", tmp_path / "model")


def make_hub_snapshot(cache_directory, blob_directory):
    """Lay out a model as huggingface_hub does: snapshot → repository blob → `blob_directory`."""
    repository = cache_directory / "models--owner--name"
    snapshot = repository / "snapshots/0123/onnx"
    for directory in (snapshot.parent, repository / "blobs", cache_directory / blob_directory):
        directory.mkdir(parents=True, exist_ok=True)
    proto = save_with_external_data(snapshot)
    for index, path in enumerate(sorted(snapshot.iterdir())):
        blob = path.rename(cache_directory / blob_directory / f"content{index}")
        (repository / f"blobs/etag{index}").symlink_to(blob)
        path.symlink_to(f"../../../blobs/etag{index}")
    return snapshot, proto


@pytest.mark.parametrize("blob_directory", ["models--owner--name/blobs", "blobs/ab"])
def test_external_data_loads_from_hub_cache_path(tmp_path, blob_directory):
    snapshot, proto = make_hub_snapshot(tmp_path, blob_directory)
    (op,) = wb.load(snapshot / "m.onnx").network.main.ops
    np.testing.assert_array_equal(op.inputs[1].data, generate_normal(40, 30))
    proto.graph.initializer[0].external_data[0].value = "../../../blobs/etag1"
    with pytest.raises(ModelFileError, match="outside the model's directory"):
        read_network(proto.SerializeToString(), "m", snapshot)


@pytest.mark.parametrize("blob_directory", ["private", "models--other--name/blobs"])
def test_hub_cache_link_to_other_directory_is_rejected(tmp_path, blob_directory):
    snapshot, _ = make_hub_snapshot(tmp_path, blob_directory)
    with pytest.raises(ModelFileError, match="outside the model's directory"):
        wb.load(snapshot / "m.onnx")


def make_doubling_functions(depth):
    head = '<domain: "my", opset_import: ["my" : 1]>'
    return " ".join(
        f"{head} F{n} (a) => (c) {{ b = my.F{n + 1} (a) c = my.F{n + 1} (b) }}"
        for n in range(depth)
    )


@pytest.mark.parametrize(
    ("body", "functions", "error", "pattern"),
    [
        ("a = Neg (y) y = Neg (a)", "", InvalidModelError, "cycle"),
        ("y = Neg (x) y = Abs (x)", "", InvalidModelError, "written twice"),
        ("y = Add (x)", "", InvalidModelError, "cannot have 1 inputs"),
        ("y = Concat (x)", "", InvalidModelError, "axis is missing"),
        ("y = Flatten <axis=1.5> (x)", "", InvalidModelError, "axis must be of type int"),
        ("y = Reshape (x, x)", "", InvalidModelError, "shape cannot be float"),
        ("y = other.Op (x)", "", InvalidModelError, "not imported"),
        ("y = Concat <axis=0> (x, x)", "", InvalidModelError, "gives float32 4.*says float32 2"),
        ("y = my.F (x)", '<domain: "my"> F (a) => (b) { b = my.F (a) }', LimitError, "nesting"),
        ("y = my.F0 (x)", make_doubling_functions(25), LimitError, "number of ops"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_invalid_model_is_rejected(body, functions, error, pattern):
    with pytest.raises(error, match=pattern):
        wb.load(make_proto(f"g (float[2] x) => (float[2] y) {{ {body} }} {functions}")).validate()


@pytest.mark.parametrize(
    ("data", "pattern"),
    [
        (make_mixed_proto().SerializeToString()[:200], "truncated"),
        (b"\x08\x07", "no graph"),
        (b"g (float[2] x) => (y) { y = }", "not valid ONNX text.*line"),
        (b"g (" + b"seq(" * 100_000, "depth"),
    ],
    ids=["truncated", "header", "syntax", "deep"],
)
def test_corrupt_file_is_rejected(data, pattern):
    with pytest.raises(WorkbenchError, match=f"m.onnx.*{pattern}"):
        read_network(data, "m.onnx")


def mutate_bytes(data, seed):
    rng = np.random.default_rng(seed)
    changed = bytearray(data)
    for offset in rng.integers(2, len(data), rng.integers(1, 3)):
        changed[offset] = rng.choice([0, 1, 2, 127, 255, rng.integers(256), data[offset] + 1 & 255])
    return bytes(changed)


@pytest.mark.parametrize("count", [100, pytest.param(4000, marks=pytest.mark.whole)])
def test_mutated_file_runs_or_raises_workbench_error(count, monkeypatch):
    monkeypatch.setattr(wb.limits, "tensor_bytes", 1 << 20)
    monkeypatch.setattr(wb.limits, "loop_iterations", 200)
    files = [
        make_mixed_proto().SerializeToString(),
        onnx.printer.to_text(make_mixed_proto()).encode(),
    ]
    success_count = 0
    for seed in range(count):
        try:
            network = read_network(mutate_bytes(files[seed % 4 == 0], seed), "m")
            plan_memory(network)
            FORMAT.write(network)
            inputs = [np.ones(tensor.shape, tensor.dtype) for tensor in network.main.inputs]
            Interpreter(network, "reference" if seed % 50 else "cpu").run(inputs)
            success_count += 1
        except WorkbenchError:
            pass
    assert count / 20 < success_count < count


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Mock the hub client: serve tmp_path/repo through symlinks that leave the snapshot."""
    requests = []

    def download(repository, file, repo_type, revision):
        requests.append((repository, file, revision))
        link = tmp_path / "snapshot" / file
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to((tmp_path / "repo" / file).resolve(strict=True))
        return str(link)

    (tmp_path / "repo").mkdir()
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return requests


def test_external_data_downloads_with_hub_model(tmp_path, hub):
    save_with_external_data(tmp_path / "repo/onnx")
    (op,) = wb.load("hf://owner/name@v2/onnx/m.onnx").network.main.ops
    np.testing.assert_array_equal(op.inputs[1].data, generate_normal(40, 30))
    assert hub == [("owner/name", f"onnx/{file}", "v2") for file in ("m.onnx", "weights.bin")]


@pytest.mark.parametrize(
    ("location", "pattern", "downloads"),
    [
        ("../weights.bin", "outside the model's directory", 1),
        ("/weights.bin", "outside the model's directory", 1),
        ("lost.bin", "Cannot fetch hf://owner/name/onnx/lost.bin", 2),
    ],
)
def test_unavailable_hub_external_data_raises(tmp_path, hub, location, pattern, downloads):
    proto = save_with_external_data(tmp_path / "repo/onnx")
    proto.graph.initializer[0].external_data[0].value = location
    (tmp_path / "repo/onnx/m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(ModelFileError, match=pattern):
        wb.load("hf://owner/name/onnx/m.onnx")
    assert len(hub) == downloads


def test_dtypes_are_inferred_when_inference_and_placeholder_sizes_fail():
    text = """g (uint8[1,1,h,w] x) => (float[?] y) {
        a = com.microsoft.QLinearSigmoid (x, scale, zero, scale, zero)
        b = Reshape (a, rows)
        c = com.microsoft.QLinearConcat <axis=0> (scale, zero, b, scale, zero, b, scale, zero)
        d = Shape (c)
        y = Cast <to=1> (d)
    }"""
    weights = {"scale": np.float32(0.1), "zero": np.uint8(3), "rows": np.array([-1, 4])}
    proto = make_proto(text, **weights)
    for action in (wb.load(proto).validate, wb.load(proto).run):
        with pytest.raises(
            InvalidModelError, match=r"op 1 Reshape.*size of x is 1.*shapes=.*'h': SIZE, 'w': SIZE"
        ):
            action()
    x = np.arange(12, dtype=np.uint8).reshape(1, 1, 2, 6)
    for model in (wb.load(proto), wb.load(proto, shapes={"h": 2, "w": 6})):
        assert model.run(x, backend="reference").outputs["y"].tolist() == [6, 4]
        assert set(model.diff(x, backends="reference").table.verdict) == {"agrees"}


@pytest.mark.parametrize(("op", "remedy"), [("Rleu", "Did you mean Relu"), ("Gelu", "a later")])
def test_op_missing_from_opset_error_suggests_remedy(op, remedy):
    model = wb.load(make_proto(f"g (float[2] x) => (float[2] y) {{ y = {op} (x) }}", opset=17))
    with pytest.raises(wb.UnsupportedError, match=f"op 0 {op}.*no such op in opset 17.*{remedy}"):
        model.run(backend="reference")


def test_topological_sort_is_stable():
    body = "b = Neg (a) c = Abs (b) d = Exp (x) y = Add (c, d) a = Relu (x)"
    network = make_network(f"g (float[3] x) => (float[3] y) {{ {body} }}")
    assert [op.type for op in network.main.ops] == ["Exp", "Relu", "Neg", "Abs", "Add"]
    assert_outputs_match_onnxruntime(network)
    with pytest.raises(InvalidModelError, match="cycle"):
        make_network("g (float[3] x) => (float[3] y) { y = Add (x, a) a = Neg (y) }")


def test_contrib_dequantize_infers_float_for_unknown_shape():
    text = """g (float[n] x) => (y) {
        a = Reshape (x, shape)
        q = com.microsoft.QuantizeLinear (a, scale, zero)
        y = com.microsoft.DequantizeLinear (q, scale, zero)
    }"""
    weights = {"shape": [2, 2], "scale": np.float32(0.5), "zero": np.uint16(9)}
    actual = wb.load(make_proto(text, **weights)).run(np.float32([0.1, 1, 2, -1]), "reference")
    assert actual.arrays[0].tolist() == [[0, 1], [2, -1]]
