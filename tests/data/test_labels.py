import json
import tracemalloc

import pandas as pd
import pytest

from tests.support.shared import get_shared_path
from workbench.data.labels import align_labels, read_labels
from workbench.errors import InputError, LimitError

LABELS = ["background", "tench, Tinca tinca", "café", "45 rpm record"]


def format_lines(pattern, first=0, end="\n"):
    return end.join(pattern.format(i, label) for i, label in enumerate(LABELS, first))


@pytest.mark.parametrize(
    "text",
    [
        format_lines("{1}"),
        format_lines("{1}", end="\r\n") + "\r\n\r\n  \r\n",
        format_lines("{1}", end="\r"),
        "\ufeff" + format_lines("{1}  "),
        "\ufeff" + format_lines("{0} {1}"),
        format_lines("{0:4}  {1}"),
        format_lines("{0}\t{1}"),
        format_lines("{0}:{1}", first=1),
        format_lines("{0}. {1}", first=1),
        format_lines('{0},"{1}"', end="\r\n"),
        format_lines('"{0}","{1}"'),
        format_lines('{0};"{1}";;') + "\n;;;",
        "index,name\n" + format_lines('{0},"{1}"'),
        "id,name\n" + format_lines('{0},"{1}"', first=1),
        "index,mid,display_name\n" + format_lines('{0},/m/{0}x,"{1}"'),
        *(
            heading + "\n".join(reversed(format_lines(pattern, first).split("\n")))
            for heading, pattern, first in [
                ("", '"{1}",{0}', 0),
                ("", "{1},{0}", 1),
                ("", "{1}\t{0}E+00", 0),
                ("", "{1}: {0}", 0),
                ("", "{1} {0}", 0),
                ("name;id;count\n", "{1};{0}.0;1", 1),
            ]
        ),
        ',name,id\n0,café,2\n1,background,0\n2,45 rpm record,3\n3,"tench, Tinca tinca",1',
        json.dumps(LABELS, indent=1),
        json.dumps(dict(enumerate(LABELS))),
        json.dumps({label: index for index, label in reversed(list(enumerate(LABELS)))}),
        repr(dict(enumerate(LABELS))).replace("', ", "',\n "),
        "\n".join(reversed(format_lines("{0}: {1}").split("\n"))),
    ],
)
def test_read_labels_parses_common_file_layouts(tmp_path, text):
    path = tmp_path / "mes étiquettes.TXT"
    path.write_bytes(text.encode())
    assert read_labels(path) == read_labels(str(path)) == LABELS


@pytest.mark.parametrize(
    "labels",
    [
        *(["0", "1", "2"], ["20 mph", "30 mph"], ["1 euro", "2 euro"], ["0 zero", "one"]),
        *(["none", "1 finger", "2 fingers"], ["[UNK]", ",", ";"]),
        ["1 star", "2 stars", "3 stars", "none"],
        *(["zone 1", "zone 0"], ["Gemini 2", "Apollo 1"], ['"', '"a" or "b"']),
    ],
)
def test_read_labels_keeps_numbers_that_are_not_indices(tmp_path, labels):
    (tmp_path / "l.txt").write_text("\n".join(labels))
    assert read_labels(tmp_path / "l.txt") == labels


def test_read_labels_fills_index_gaps(tmp_path):
    (tmp_path / "l.txt").write_text("0 person\n1 bicycle\n3 bus\n")
    assert read_labels(tmp_path / "l.txt") == ["person", "bicycle", "class 2", "bus"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\n\n", "empty"),
        ("a\ncafé".encode("cp1252"), "line 2 is not UTF-8"),
        ("a\nb".encode("utf-16-le"), "not UTF-8"),
        (b"0 a\n1 b\n1 c", "same index"),
        (b"a,3\nb,N/A\nc,1\nd,0", "'b, N/A' has no class index"),
        (b"a,\nb,3\nc,1\nd,0", "'a, ' has no class index"),
        (b"0,2\n1,0\n2,1", "more than one column"),
        (b'[{"id": 1, "name": "a"}, {"id": 0, "name": "b"}]', "must be one name"),
    ],
)
def test_read_labels_error_names_file_and_cause(tmp_path, data, cause):
    (tmp_path / "l.txt").write_bytes(data)
    with pytest.raises(InputError, match=rf"l\.txt.*{cause}"):
        read_labels(tmp_path / "l.txt")


def test_read_labels_accepts_sequences_and_dicts_but_not_sets():
    assert read_labels(("b", "a")) == ["b", "a"]
    assert read_labels({1: "a", 0: "b"}) == read_labels({"a": 1, "b": 0}) == ["b", "a"]
    assert read_labels({"0": ["n01", "tench"]}) == ["tench, n01"]
    with pytest.raises(InputError, match="pairs each name with an index"):
        read_labels({"a": "b"})
    with pytest.raises(InputError, match="class order"):
        read_labels({"a", "b"})


def test_align_labels_adds_or_drops_background_class():
    labels = read_labels(get_shared_path("images/imagenet_labels.txt"))
    assert labels[653] == "military uniform"
    assert align_labels(labels, 1000)[652] == "military uniform"
    assert align_labels(labels[1:], 1001) == labels


def test_align_labels_rejects_other_count_mismatches():
    names = [f"c{i}" for i in range(1000)]
    assert (
        align_labels([*names, "background"], 1000) == align_labels(["dummy", *names], 1000) == names
    )
    for labels, class_count in ((names[:10], 11), (names, 999), (["background", *names[1:]], 1001)):
        with pytest.raises(InputError, match="labels for"):
            align_labels(labels, class_count)


def test_align_labels_rejects_1001_labels_without_background_class():
    with pytest.raises(InputError, match="1,001 labels for 1,000"):
        align_labels([f"c{index}" for index in range(1001)], 1000)


def test_read_labels_takes_integer_values_as_indices(tmp_path):
    names = sorted(map(str, range(12)))
    path = tmp_path / "class_indices.json"
    path.write_text(json.dumps({name: index for index, name in enumerate(names)}))
    assert read_labels(path) == names
    assert read_labels({0: 1, 1: 2, 2: 0}) == ["1", "2", "0"]


def test_read_labels_checks_size_before_reading(tmp_path):
    path = tmp_path / "labels.txt"
    with path.open("wb") as file:
        file.truncate(100 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(LimitError, match="attachment_bytes"):
            read_labels(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "text",
    [
        "dog 2\ncat 1\nowl 3",
        "dog: 2\ncat: 1\nowl: 3",
        "dog=2\ncat=1\nowl=3",
        "1 - dog\n0 - cat\n2 - owl",
    ],
)
def test_read_labels_sorts_rows_by_index(tmp_path, text):
    (tmp_path / "labels.txt").write_text(text)
    assert read_labels(tmp_path / "labels.txt") == ["cat", "dog", "owl"]


def test_read_labels_takes_pandas_series_but_no_data_frame():
    assert read_labels(pd.Series({"dog": 1, "cat": 0})) == ["cat", "dog"]
    assert read_labels(pd.Series(["cat", "dog"], index=[7, 3])) == ["cat", "dog"]
    with pytest.raises(InputError, match="not DataFrame"):
        read_labels(pd.DataFrame({"id": [0, 1], "name": ["cat", "dog"]}))
