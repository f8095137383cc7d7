"""The views that need a kernel: the explorer, and the benchmark with its sliders."""
