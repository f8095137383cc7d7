"""Format detection, and reading a model file into a verified network."""

import re

from workbench import limits
from workbench.errors import ModelFileError, prefix_errors
from workbench.graph import Network
from workbench.graph.verifier import verify_network
from workbench.lowering.format import ExternalDataLocator
from workbench.lowering.registry import FORMATS
from workbench.utils.gc_utils import disable_gc

# Header patterns of files that are commonly mistaken for a model, and the message for each.
_NON_MODEL_HEADERS = {
    rb"\Z": "the file is empty. Copy or download it again",
    rb"version https://git-lfs": (
        "the file is a Git LFS pointer. Run `git lfs pull` to fetch the model"
    ),
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)": (
        "the file is an HTML page, not a model. Download the raw file"
    ),
    rb"(?s)PK\x03\x04.{26}(metadata|config)\.json": (
        "the file is a Keras archive. Convert it with tf.lite.TFLiteConverter"
    ),
    rb"PK\x03\x04|PK\x05\x06": (
        "the file is a zip archive. Unpack it and load the model inside, or if it is a saved "
        "program, open it with wb.load_program"
    ),
    rb"\x89HDF": "the file is a Keras HDF5 file. Convert it with tf.lite.TFLiteConverter",
    rb"\x1f\x8b": "the file is compressed with gzip. Unpack it first",
}


@disable_gc()
def read_network(data: bytes, name: str, locator: ExternalDataLocator = None) -> Network:
    """Parse and verify a model file of any format. `locator` finds its external data."""
    with prefix_errors(f"Cannot load {name}"):
        limits.check("file_bytes", len(data), "the file size in bytes")
        network = FORMATS[detect_format(data)].read(data, locator)
        network.name = name
        verify_network(network)
    return network


def detect_format(data: bytes) -> str:
    """Return the name of the first registered format that matches the header of `data`."""
    header = data[:4096]
    for pattern, message in _NON_MODEL_HEADERS.items():
        if re.match(pattern, header):
            raise ModelFileError(f"{message}.")
    for name in FORMATS:
        if FORMATS[name].matches(header):
            return name
    if re.match(rb"(?s).{4}TFL\d", header):
        raise ModelFileError(f"the schema {header[4:8].decode()} is unknown. Convert it to TFL3.")
    raise ModelFileError(
        "the file is not a TFLite, ONNX or TOSA model. Check that it is the right file."
    )
