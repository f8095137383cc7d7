"""Times LiteRT and onnxruntime in their fastest configurations, for comparison with a backend."""
