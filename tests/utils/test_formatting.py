import pytest

from workbench.utils.formatting import shorten_name


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("a/Relu;a/Conv2D", "a/Relu;a/Conv2D"),
        ("net/conv/Relu;net/conv/Conv2D", "net/conv/Relu;…"),
        ("net/block_1_expand/norm/FusedNorm", "…/norm/FusedNorm"),
        ("inverted_bottleneck_12_expand", "…_12_expand"),
        ("abcdefghijklmnopqrstuvwxyz", "…hijklmnopqrstuvwxyz"),
    ],
)
def test_shorten_name_cuts_at_word_boundary(name, short):
    assert shorten_name(name, 20) == short


def test_shorten_name_respects_max_length():
    name = "net/block_1/Relu6;net/block_1/Conv2D"
    assert all(len(shorten_name(name, max_length)) <= max_length for max_length in range(1, 40))
