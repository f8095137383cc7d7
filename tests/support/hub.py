"""Files on the Hugging Face hub. Tests that need them skip where it is unreachable."""

import pytest

from workbench.errors import ModelFileError
from workbench.sources.huggingface import download_file


def download_or_skip(*addresses):
    try:
        for address in addresses:
            download_file(address)
    except ModelFileError as error:
        pytest.skip(f"the Hugging Face hub is unreachable: {error}")
