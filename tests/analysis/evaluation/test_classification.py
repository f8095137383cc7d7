import gc
import tracemalloc
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import workbench as wb
from tests.support.drawn import LABELS, generate_test_set
from workbench.errors import InputError
from workbench.graph import Graph, Network, Op, Tensor

NAMES = ["ant", "bee", "cat", "dog", "eel", "red fox, Vulpes vulpes", "gnu"]
RNG = np.random.default_rng(0)
X = RNG.random((60, 7), np.float32)
Y = np.where(RNG.random(60) < 0.5, X.argmax(axis=1), RNG.integers(0, 7, 60))


def make_bias_model(bias=0.0, labels=NAMES, class_count=7):
    """A model whose scores are its input plus `bias`, so that NumPy gives the expected classes."""
    x, b, y = (Tensor(i, "xby"[i], (1, class_count), np.dtype("float32")) for i in range(3))
    b.data = np.full((1, class_count), bias, np.float32)
    graph = Graph("main", [x, b, y], [Op(0, "ADD", [x, b], [y])], [x], [y])
    return wb.Model(Network("tflite", [graph]), labels)


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("mes données")
    for number, (pixels, label) in enumerate(zip(*generate_test_set(36), strict=True)):
        (root / LABELS[label].title()).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(root / LABELS[label].title() / f"{number}.PNG")
    (root / "Boat" / "cut.png").write_bytes((root / "Boat" / "2.PNG").read_bytes()[:300])
    (root / "Car" / "notes.txt").write_text("to do")
    (root / "Car" / "gone.png").symlink_to(root / "nowhere")
    (root / "Car" / ".DS_Store").write_text("")
    (root / ".ipynb_checkpoints").mkdir()
    return root


def test_evaluation_counts_match_numpy():
    result = make_bias_model().evaluate((X, Y))
    order = np.argsort(-X, axis=1)
    assert result.top_1 == np.mean(order[:, 0] == Y)
    assert result.top_5 == np.mean((order[:, :5] == Y[:, None]).any(axis=1)) < 1
    confusion = np.zeros((7, 7), int)
    np.add.at(confusion, (Y, order[:, 0]), 1)
    assert np.array_equal(result.confusion, confusion)
    assert list(result.confusion.index) == NAMES
    wrong = np.flatnonzero(order[:, 0] != Y)
    assert list(result.mistakes["sample"]) == [f"sample {number}" for number in wrong]
    assert f"top-1 {result.top_1:.2%}" in repr(result)


def test_summary_gives_confidence_interval_for_perfect_score():
    result = make_bias_model().evaluate((X[:10], X[:10].argmax(axis=1)), backend="reference")
    assert "100.00% (95% interval 72.2% to 100.0%)" in result.summary()  # 10 / (10 + 1.96²)


def save_array(path, array):
    np.save(path, array)
    return str(path)


@pytest.mark.parametrize("labels", [[0, 1], ["ant", "bee"]])
def test_two_pairs_are_two_samples(labels, tmp_path):
    paths = [save_array(tmp_path / f"{n}.npy", np.eye(7, dtype=np.float32)[n]) for n in range(2)]
    result = make_bias_model().evaluate(list(zip(paths, labels, strict=True)), backend="reference")
    assert (result.labelled, result.top_1) == (2, 1)


def make_npz_writer(save=np.savez, **arrays):
    def write(directory):
        save(directory / "set.npz", **arrays)
        return directory / "set.npz"

    return write


@pytest.mark.parametrize(
    "make",
    [
        make_npz_writer(x=X, y=Y),
        make_npz_writer(arr_0=X, arr_1=Y),
        make_npz_writer(
            np.savez_compressed, images=np.asfortranarray(X), labels=Y[:, None].astype(">u2")
        ),
        make_npz_writer(x_train=X[:3], y_train=Y[:3], x_test=X.astype(">f4"), y_test=np.eye(7)[Y]),
        make_npz_writer(x=X[:, None], labels=np.array(NAMES)[Y]),
        lambda _: {"x": X, "y": list(Y)},
        lambda _: (X, list(Y)),
        lambda _: [X, Y],
        lambda _: (list(X), list(Y)),
        lambda _: (tuple(X), tuple(Y)),
        lambda _: (X, tuple(Y)),
        lambda _: (pd.DataFrame(X), pd.Series(Y)),
        lambda directory: ([save_array(directory / f"{n}.npy", x) for n, x in enumerate(X)], Y),
        lambda _: zip(X, Y, strict=True),
        lambda _: [({"x": x}, NAMES[y].split(",")[0].upper()) for x, y in zip(X, Y, strict=True)],
        lambda _: zip(np.split(X, 4), np.split(Y, 4), strict=True),
        lambda _: (([x], y) for x, y in zip(np.split(X, 4), np.split(Y, 4), strict=True)),
        lambda _: lambda: (([x], int(y)) for x, y in zip(X, Y, strict=True)),
    ],
)
def test_every_data_form_gives_the_same_accuracy(make, tmp_path):
    result = make_bias_model().evaluate(make(tmp_path), backend="reference")
    assert (result.labelled, result.top_1) == (60, np.mean(X.argmax(axis=1) == Y))


def test_evaluation_lists_samples_that_differ_from_reference_model():
    bias = np.eye(7)[2] * 0.3
    result = make_bias_model().evaluate(X, against=["reference", make_bias_model(bias)], keep=3)
    moved = np.flatnonzero((X + bias).argmax(axis=1) != X.argmax(axis=1))
    assert result.changed_count == len(moved) > 3
    assert list(result.table["agreement"][1:]) == [1, (60 - len(moved)) / 60]
    assert list(result.changed["sample"]) == [f"sample {number}" for number in moved[:3]]
    assert set(result.changed.iloc[:, -1]) == {"cat"}
    assert np.isnan(result.top_1) and result.confusion.empty


def test_nan_scores_are_incorrect_and_disagree():
    result = make_bias_model(np.nan).evaluate((X, 0 * Y), against="reference")
    assert (result.top_1, result.top_5, result.agreement) == (0, 0, 0)


def test_evaluation_skips_unreadable_files_in_directory(image_directory):
    model = wb.load("mobilenet.tflite")
    result = model.evaluate(image_directory, against="mobilenet_float.tflite")
    assert result.samples == 36
    assert result.confusion.equals(model.evaluate(generate_test_set(36)).confusion)
    assert min(result.table["top_1"]) > 0.9
    assert list(result.unreadable["sample"]) == ["Boat/cut.png", "Car/gone.png", "Car/notes.txt"]
    assert "damaged" in result.unreadable["reason"][0]
    assert "3 could not be read" in result.summary()


def test_float_reference_gets_dequantized_int8_samples():
    pixels, labels = generate_test_set(12)
    quantized = (pixels.astype(int) - 128).astype(np.int8)
    reference = wb.load("mobilenet_float.tflite")
    model = wb.load("mobilenet.tflite")
    shifted = (labels + 1) % 12  # so that nearly every sample is listed, with each run's class
    together = model.evaluate((quantized, shifted), against=reference).mistakes
    alone = reference.evaluate((model.inputs[0].dequantize(quantized), shifted)).mistakes
    assert len(alone) > 10
    assert list(together.iloc[:, -1]) == list(alone.iloc[:, -1])


def test_int8_reference_gets_requantized_samples():
    source = make_bias_model(np.eye(7)[2] * 0.3)
    model, reference = source.quantize(X), source.quantize(np.vstack([X, -3 * X]))
    quantized = model.inputs[0].quantization.quantize(X, np.int8)
    for samples in (quantized, [{"x": row} for row in quantized]):
        result = model.evaluate(samples, against=reference)
        assert result.table.equals(
            model.evaluate(model.inputs[0].dequantize(quantized), against=reference).table
        )
        assert result.agreement > 0.9


@pytest.mark.parametrize("float_io", [None, False, True])
def test_one_logistic_score_is_two_classes(float_io):
    b = wb.Builder()
    model = b.build(b.logistic(b.input((1, 1))), labels=["cat", "dog"])
    x = np.float32([[-2], [-1], [1], [3]])
    model = model if float_io is None else model.quantize(x, float_io=float_io)
    result = model.evaluate((x, ["cat", "dog", "dog", "dog"]), backend="reference")
    assert result.confusion.to_numpy().tolist() == [[1, 0], [1, 2]]


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (make_bias_model(), [(X[0], "dgo")], {}, "'dgo' is not among.*'dog'"),
        (make_bias_model(labels=None), [(X[0], "dog")], {}, "Pass labels="),
        (make_bias_model(labels=["a"] * 7), [(X[0], "a")], {}, "names the classes"),
        (make_bias_model(), [(X[0], 7)], {}, "id from 0 to 6"),
        (make_bias_model(), (X, Y[1:]), {}, "one row for each sample"),
        (make_bias_model(), (X[:2], [[1], [1, 2]]), {}, "differ in shape"),
        (make_bias_model(), [], {}, "no sample"),
        (make_bias_model(), X.astype(float), {}, "no sample.*not float64"),
        (make_bias_model(), "absent", {}, "Cannot read absent"),
        (make_bias_model(), 5, {}, "cannot be of type int"),
        (make_bias_model(), X, {"output": 1}, "no output 1"),
        (make_bias_model(), X, {"against": 3}, "cannot be of type int"),
        (make_bias_model(), X, {"against": "litert"}, "cannot be 'litert'. Give cpu"),
        (
            make_bias_model(labels=None, class_count=1),
            X[:, :1],
            {"task": "classification"},
            "not one row of class scores",
        ),
    ],
)
def test_evaluate_rejects_invalid_arguments(model, data, options, message):
    with pytest.raises(InputError, match=message):
        model.evaluate(data, backend="reference", **options)


def assert_matches_serial_evaluation(executor, image_directory):
    model = wb.load("mobilenet.tflite")
    serial, parallel = (
        model.evaluate(image_directory, executor=chosen) for chosen in (None, executor)
    )
    for part in ("table", "confusion", "mistakes", "unreadable"):
        assert getattr(parallel, part).equals(getattr(serial, part))


def test_thread_pool_matches_serial_evaluation(image_directory):
    with ThreadPoolExecutor(2) as executor:
        assert_matches_serial_evaluation(executor, image_directory)


@pytest.mark.whole
def test_process_pool_matches_serial_evaluation(image_directory):
    with ProcessPoolExecutor(2, get_context("spawn")) as executor:
        assert_matches_serial_evaluation(executor, image_directory)


@pytest.mark.whole
def test_dask_cluster_matches_serial_evaluation(image_directory):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        assert_matches_serial_evaluation(client.get_executor(), image_directory)
        done = client.run(lambda dask_worker: dask_worker.state.executed_count)
        assert sum(done.values()) == 3  # 39 files, 16 to a task


def test_pending_task_count_is_bounded():
    class LazyFuture(Future):
        pending = max_pending = 0

        def __init__(self, task):
            super().__init__()
            self.task = task
            LazyFuture.pending += 1
            LazyFuture.max_pending = max(LazyFuture.max_pending, LazyFuture.pending)

        def result(self):
            LazyFuture.pending -= 1
            return self.task()

    class Executor:
        submit = LazyFuture

    result = make_bias_model().evaluate(
        np.tile(X, (20, 1)), backend="reference", executor=Executor()
    )
    assert (result.samples, LazyFuture.max_pending) == (1200, 32)


@pytest.mark.parametrize("form", ["generator", "npz", "directory"])
@pytest.mark.whole
def test_peak_memory_is_independent_of_sample_count(form, tmp_path):
    base_count = 100
    # A model so small that the peak of compiling it hides no growth.
    b = wb.Builder()
    corner = b.slice(b.input((1, 96, 96, 3), "uint8"), [0, 0, 0, 0], [1, 2, 2, 3])
    model = b.build(b.reshape(corner, [1, 12]), labels=LABELS)

    def measure_peak_bytes(count):
        data, labels = tmp_path / str(count), np.arange(count) % 12
        pixels = generate_test_set(12)[0][labels]
        if form == "generator":
            data = zip(map(Image.fromarray, pixels), labels, strict=True)
        elif form == "npz":
            np.savez(data := data.with_suffix(".npz"), x=pixels, y=labels)
        for number, label in enumerate(labels if form == "directory" else []):
            (data / LABELS[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[number]).save(data / LABELS[label] / f"{number}.bmp")
        gc.collect()
        tracemalloc.start()
        try:
            assert model.evaluate(data, backend="reference", keep=5).samples == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_bytes(1)  # imports and caches
    # The minimum of two runs, as one run may see the process's table of interned strings grow.
    small, large = (
        measure_peak_bytes(base_count),
        min(measure_peak_bytes(10 * base_count) for _ in range(2)),
    )
    # CPython's free lists fill up to about 400 KB and stop. The extra images take 3 MB or more.
    assert large - small < 400_000


def make_class_directories(root, names, class_count=12):
    """Write one sample per directory, which `make_bias_model` classifies as its position."""
    for index, name in enumerate(names):
        (root / name).mkdir(parents=True)
        np.save(root / name / "sample.npy", np.eye(class_count, dtype=np.float32)[index])
    return root


def test_zero_padded_directories_match_numeric_labels(tmp_path):
    model = make_bias_model(labels=[str(number) for number in range(1, 13)], class_count=12)
    data = make_class_directories(tmp_path / "a", [f"{number:02}" for number in range(1, 13)])
    assert model.evaluate(data, backend="reference").top_1 == 1
    data = make_class_directories(tmp_path / "b", [f"{number:02}" for number in range(12)])
    with pytest.raises(InputError, match=r"'00' is not among.*labels are numbers"):
        model.evaluate(data, backend="reference")


@pytest.mark.parametrize("first_id", [0, 1])
@pytest.mark.parametrize("has_directories", [False, True])
def test_ids_select_the_numbering_of_a_one_based_label_file(first_id, has_directories, tmp_path):
    path = tmp_path / "labels.txt"
    path.write_text("".join(f"{number} {name}\n" for number, name in enumerate("abcdefghijkl", 1)))
    model = wb.load(make_bias_model(labels=None, class_count=12).to_bytes(), labels=path)
    ids = np.arange(12) + first_id
    data = (np.eye(12, dtype=np.float32), ids)
    if has_directories:
        data = make_class_directories(tmp_path / "data", map(str, ids))
    assert model.evaluate(data, backend="reference").top_1 == 1


@pytest.mark.parametrize("labels", [dict(enumerate(NAMES, 1)), list("1234567")])
def test_ids_that_fit_two_numberings_are_rejected(labels):
    x = np.eye(7, dtype=np.float32)
    assert (
        make_bias_model().evaluate((x, range(1, 8)), labels=labels, backend="reference").top_1 == 1
    )
    with pytest.raises(InputError, match="ambiguous"):
        make_bias_model().evaluate((x[:3], [1, 2, 3]), labels=labels, backend="reference")


@pytest.mark.parametrize(("label_count", "score_count"), [(1000, 1001), (1001, 1000)])
@pytest.mark.parametrize("ids", [[0, 5, 999], [1, 6, 1000]])
def test_imagenet_ids_follow_the_aligned_labels(label_count, score_count, ids):
    labels = ["background", *(f"c{index}" for index in range(1000))][-label_count:]
    x = np.eye(score_count, dtype=np.float32)[-1000:][[0, 5, 999]]
    model = make_bias_model(labels=labels, class_count=score_count)
    assert model.evaluate((x, ids), backend="reference").top_1 == 1


def test_imagenet_background_id_is_rejected():
    x = np.eye(1001, dtype=np.float32)[1:3]
    with pytest.raises(InputError, match=r"background class.*add 1"):
        make_bias_model(labels=None, class_count=1001).evaluate((x, [0, 1]), backend="reference")


@pytest.mark.parametrize("row", [np.zeros(7), np.eye(7)[:2].sum(0), np.full(7, np.nan), X[0]])
def test_label_row_must_be_one_hot(row):
    with pytest.raises(InputError, match=r"sample 0.*not one-hot"):
        make_bias_model().evaluate([(X[0], row)], backend="reference")


@pytest.mark.parametrize(
    "data", [(X, np.eye(7)[Y]), [X, np.eye(7)[Y]], (X, 0.9 * np.eye(7)[Y] + 0.1 / 7)]
)
def test_labels_with_the_shape_of_the_inputs_are_not_samples(data):
    result = make_bias_model().evaluate(data, backend="reference")
    assert (result.samples, result.top_1) == (60, np.mean(X.argmax(axis=1) == Y))


def test_autoencoder_targets_are_not_samples():
    with pytest.raises(InputError, match="not one-hot"):
        make_bias_model().evaluate((X, X), backend="reference")
    assert (
        make_bias_model().quantize((X, 9 * X)).to_bytes()
        == make_bias_model().quantize(X).to_bytes()
    )
    assert make_bias_model().evaluate([X, X], backend="reference").samples == 120
    assert make_bias_model().evaluate((X[:1], X[1:2]), backend="reference").samples == 2


@pytest.mark.parametrize("float_io", [False, True])
def test_clipped_inputs_are_rejected_or_reported(float_io):
    model = make_bias_model().quantize(X, float_io=float_io)
    for x in (255 * X, 255 * X * (X > 0.8)):
        with pytest.raises(InputError, match=r"clipped (9\d|100)\.\d% of the nonzero"):
            model.evaluate((x, Y), backend="reference")
    assert "clipped" not in model.evaluate(X, backend="reference").summary()
    x = X.copy()
    x[:6] = 5
    assert "clipped 10% of" in model.evaluate(x, backend="reference").summary()


def make_identity_model(class_count):
    b = wb.Builder()
    return b.build(b.relu(b.input((1, class_count))))


@pytest.mark.parametrize("suffixes", [["tflite"], ["onnx"], ["onnx", "onnx"]])
def test_saved_labels_still_count_from_one(suffixes, tmp_path):
    model = make_identity_model(3)
    for index, suffix in enumerate(suffixes):
        model = wb.load(model.to_bytes(), labels={1: "cat", 2: "dog", 3: f"owl {index}"})
        model.save(tmp_path / f"{index}.{suffix}")
        model = wb.load(tmp_path / f"{index}.{suffix}")
    x = np.eye(3, dtype=np.float32)
    assert model.evaluate((x, [1, 2, 3]), backend="reference").top_1 == 1
    with pytest.raises(InputError, match="ambiguous"):
        model.evaluate((x[:2], [1, 2]), backend="reference")


@pytest.mark.parametrize("labels", [["owl", "cat", "dog"], None])
def test_one_hot_columns_match_labels_by_name(labels):
    data = (np.eye(3, dtype=np.float32), pd.get_dummies(pd.Series(labels or ["a", "b", "c"])))
    assert make_identity_model(3).evaluate(data, labels=labels, backend="reference").top_1 == 1
