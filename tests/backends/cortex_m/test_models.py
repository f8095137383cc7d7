"""Whole models on the emulators, against the reference backend and tflite-micro's outputs."""

import csv

import numpy as np
import pytest

import workbench as wb
from tests.support.cortex_m import CORES, require_emulator
from tests.support.random_graphs import make_random_inputs, make_random_network
from tests.support.shared import (
    get_shared_model_path,
    get_shared_path,
    load_examples,
    select_quick_cases,
)

MODELS = [
    "models/ad01_int8",
    "models/hello_world_int8",
    "models/kws_ref_model",
    "models/micro_speech_quantized",
    "models/model_ToyCar_quant_fullint",
    "models/person_detect",
    "models/pretrainedResnet_quant",
    "models/tf2_mobilenet_v2_1.0_224_ptq",
    "models/vww_96_int8",
    "field/emza_ssd_slim_int8",
    "field/mltk_image_example1",
    "field/mltk_keyword_spotting_on_off_v3",
    "field/mltk_rock_paper_scissors",
    "field/mww_v2_alexa",
    "field/mww_v2_vad",
    "field/openmv_blazeface_front_128",
    "field/openmv_force_int_quant",
    "field/openmv_movenet_singlepose_192",
    "field/openmv_yolox_nano_coco_256",
    "field/tinyengine_vww",
]
QUICK_MODELS = ("models/kws_ref_model", "field/mww_v2_vad")


def compile_model(model, cpu, **options):
    require_emulator(cpu)
    return model.compile("cortex-m", cpu=cpu, **options)


def assert_tensors_equal_reference(program, run_count=1):
    """Compare every tensor, since a final softmax hides errors. Each run checks the guard bytes."""
    model = program.model
    reference = model.compile("reference", rounding=program.options.get("rounding"))
    for seed in range(run_count):
        inputs = make_random_inputs(model.network, seed)
        actual, expected = (p.run(inputs, capture=True).captured for p in (program, reference))
        assert actual.keys() == expected.keys()
        for tensor, array in expected.items():
            np.testing.assert_array_equal(actual[tensor], array, tensor.name, strict=True)


@pytest.mark.parametrize("cpu", CORES)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK_MODELS else pytest.mark.whole) for n in MODELS]
)
def test_public_model_is_exact_within_the_arena_of_tflite_micro(name, cpu):
    model = wb.load(get_shared_path(f"{name}.tflite"))
    program = compile_model(model, cpu)
    assert_tensors_equal_reference(program, run_count=4 if program.state else 1)
    with get_shared_path("devices/cortex_m.csv").open() as file:
        arenas = {(r["model"], r["cpu"]): int(r["min_arena_bytes"]) for r in csv.DictReader(file)}
    runtime_bytes = arenas.get((f"{name}.tflite", cpu)) or model.plan(target=cpu).total
    assert program.library.arena_bytes <= runtime_bytes


@pytest.mark.whole
@pytest.mark.parametrize("cpu", CORES)
@pytest.mark.parametrize("rounding", ["double", "single"])
@pytest.mark.parametrize("name", ["kws_ref_model", "pretrainedResnet_quant", "vww_96_int8"])
def test_smallest_arena_gives_the_outputs_of_tflite_micro(name, rounding, cpu):
    model = wb.load(get_shared_model_path(name))
    program = compile_model(model, cpu, ram="min", rounding=rounding)
    assert program.library.arena_bytes < 0.45 * model.plan(target=cpu).total
    examples = load_examples(get_shared_path(f"models/{name}.examples.npz"))
    with np.load(get_shared_path("devices/single_rounding.npz")) as single:
        for index, (inputs, outputs) in enumerate(examples):
            expected = single[f"{name}/{index}/output/0"] if rounding == "single" else outputs[0]
            np.testing.assert_array_equal(program.run(inputs).outputs[0].ravel(), expected.ravel())


@pytest.mark.parametrize("cpu", CORES)
@pytest.mark.parametrize("seed", select_quick_cases(range(24), 1))
def test_random_network_is_exact(seed, cpu):
    model = wb.Model(make_random_network(seed, head=seed % 3 == 0))
    options = {"ram": (None, "min")[seed % 2], "rounding": ("double", "single")[seed // 2 % 2]}
    assert_tensors_equal_reference(compile_model(model, cpu, **options))
