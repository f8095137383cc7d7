"""Model-to-model transforms: quantization, peak-memory optimization and C export."""
