"""Files that are already compiled for an Ethos-U, by Vela or by `Program.export_tflite`."""
