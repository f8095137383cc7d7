"""Shared models, their schedules, and Vela's figures for them in ../shared/peers.csv."""

import csv
from functools import cache
from typing import NamedTuple

import workbench as wb
from tests.support.shared import get_shared_model_path, get_shared_path

MLPERF_TINY = ["vww_96_int8", "kws_ref_model", "pretrainedResnet_quant"]
MOBILENET_V2 = "tf2_mobilenet_v2_1.0_224_ptq"
SMALL = [*MLPERF_TINY, "ad01_int8", "person_detect", "micro_speech_quantized"]
LARGE = [
    *(MOBILENET_V2, "mobilenet_v2_1.0_224_quant", "mobilenet_v1_0.25_128_quant"),
    "deeplabv3_mnv2_dm05_pascal_quant",
]


class VelaFigures(NamedTuple):
    size_sram: int  # with --optimise Size
    size_cycles: int
    perf_cycles: int  # with --optimise Performance
    perf_cpu_ops: int


def read_vela_figures(name, macs):
    with get_shared_path("peers.csv").open() as file:
        row = next(row for row in csv.DictReader(file) if row["model"] == name)
    return VelaFigures(*(int(row[f"u55_{macs}_{field}"]) for field in VelaFigures._fields))


@cache
def load_shared_model(name):
    return wb.load(get_shared_model_path(name))


def compile_schedule(name, macs=256, **options):
    return (
        load_shared_model(name).compile("npu", accelerator=f"ethos-u55-{macs}", **options).schedule
    )
