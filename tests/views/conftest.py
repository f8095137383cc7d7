import pytest

from tests.support.browser import launch_chromium


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser
