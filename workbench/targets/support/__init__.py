"""The conditions under which each of tflite-micro's kernels runs and is right, by op family."""
