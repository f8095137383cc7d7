"""An emulation of the tflite-micro (TFLM) allocator, and the requirements of its kernels."""
