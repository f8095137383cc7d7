"""Compile a model with the installed Vela."""

import csv
from typing import NamedTuple

import pytest

import workbench as wb


class VelaResult(NamedTuple):
    cpu_op_count: int
    arena_bytes: int


def compile_with_vela(model, output_directory, *arguments):
    vela = pytest.importorskip("ethosu.vela.vela", reason="Vela is not installed")
    path = model.save(output_directory / "model.tflite")
    system = ["--config", "Arm/vela.ini", "--system-config", "Ethos_U55_High_End_Embedded"]
    options = ["--accelerator-config", "ethos-u55-256", "--memory-mode", "Shared_Sram", *system]
    assert vela.main([str(path), "--output-dir", str(output_directory), *options, *arguments]) == 0
    op_types = wb.load(output_directory / "model_vela.tflite").ops["type"]
    with next(output_directory.glob("model_summary_*.csv")).open() as file:
        arena_kilobytes = float(next(csv.DictReader(file))["sram_memory_used"])
    return VelaResult(int((op_types != "ethos-u").sum()), round(arena_kilobytes * 1024))
