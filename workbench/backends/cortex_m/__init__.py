"""Ahead-of-time code for Cortex-M: a compiler, emulators, and a static library for firmware."""
