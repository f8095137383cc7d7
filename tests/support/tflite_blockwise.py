"""Block-wise quantized .tflite files, laid out as ai-edge-quantizer writes them."""

import numpy as np
import pytest

import workbench as wb
from tests.support import external_runtimes

WEIGHTS_SHAPE, BLOCK_SIZE = (8, 64), 32


def make_blockwise_file(op_type, dtype="int4", details=None, **attributes):
    """Return a file with one op that reads block-wise weights.

    Tensor 0 is unused, 1 holds the scales and 2 the weights. `details` overrides fields of
    BlockwiseQuantization, or of MultiAxisQuantization if it has `quantizedDimensions`.
    """
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    rng = np.random.default_rng(0)
    rows, depth = WEIGHTS_SHAPE
    limit = 2 ** (int(dtype.removeprefix("int")) - 1)
    b = wb.Builder()
    b.constant(np.float32([1, 2]))
    scales = b.constant(rng.uniform(0.01, 0.3, (rows, depth // BLOCK_SIZE)), "float16")
    weights = b.constant(rng.integers(-limit, limit, WEIGHTS_SHAPE), dtype, scale=1)
    if op_type == "FULLY_CONNECTED":
        bias = rng.normal(size=rows).astype(np.float32)
        result = b.fully_connected(b.input((3, depth)), weights, bias, **attributes)
    elif op_type == "EMBEDDING_LOOKUP":
        result = b.embedding_lookup(b.input((3,), "int32"), weights, dtype="float32")
    elif op_type == "BATCH_MATMUL":
        result = b.batch_matmul(b.input((3, rows)), weights)
    else:
        result = b.add(b.input((depth,)), b.dequantize(weights))

    file = external_runtimes.unpack_model(b.build(result))
    fields = {"scales": scales.index, "zeroPoints": -1, "blockSize": BLOCK_SIZE, **(details or {})}
    kind = "MultiAxisQuantization" if "quantizedDimensions" in fields else "BlockwiseQuantization"
    file.subgraphs[0].tensors[weights.index].quantization = schema.QuantizationParametersT(
        detailsType=getattr(schema.QuantizationDetails, kind),
        details=getattr(schema, f"{kind}T")(**fields),
    )
    return external_runtimes.pack_model(file)
