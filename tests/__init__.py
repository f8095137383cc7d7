import workbench  # noqa: F401 - disables onnxruntime's telemetry, so it must be imported first
