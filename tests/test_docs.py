"""Every example in the manual runs, and every link in it leads somewhere."""

import re

import pytest

from tests.support.examples import PAGES, extract_examples, run_examples

EXAMPLES = [
    examples for page in PAGES for examples in extract_examples(page.name, page.read_text())
]


@pytest.mark.whole
@pytest.mark.parametrize("examples", EXAMPLES, ids=str)
def test_examples_run(examples, tmp_path):
    run_examples(examples, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_readme_lists_every_page():
    assert all(f"docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:])
