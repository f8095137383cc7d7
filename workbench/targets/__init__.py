"""Devices, and what tflite-micro does on them: supported ops, instruction counts and flash."""
