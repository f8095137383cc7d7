"""The loop nests of kernels."""
