"""Mutates Vela's files, and takes each through load, describe, plan, run and check.

    python -m tests.support.stream_fuzzing FIRST COUNT

It prints a line for each seed before trying it, and one for each foreign exception, so that the
last line names the seed of a crash or a hang. The limits are the defaults.
"""

import faulthandler
import random
import resource
import sys
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from functools import cache

import workbench as wb
from tests.support.fuzzing import BOUNDARY_VALUES, MEMORY_BYTES, TIMEOUT_SECONDS, mutate_bytes
from tests.support.random_graphs import RandomGraphBuilder
from tests.support.vela_files import compile_to_file, make_random_model, make_split_model
from workbench.backends.npu.precompiled.decoded_file import decode_file
from workbench.backends.npu.stream.registers import PAYLOAD_FLAG, Command, Register
from workbench.formats.tflite.ethos_u import list_ethos_u_ops
from workbench.graph import OFFLINE_PLAN_KEY

HEADER_BYTES = 32
TARGETS = ("commands",) * 6 + ("weights", "weights", "header", "plan")


def make_tile_model():
    gen = RandomGraphBuilder(0, "int16")
    x = gen.b.tanh(gen.add_conv(gen.input(1, 4, 4, 8), 8, (1, 1)))
    return wb.Model(gen.b.network(gen.b.op("TILE", x, [1, 1, 3, 1])))


def make_classifier_model():
    gen = RandomGraphBuilder(0)
    return wb.Model(gen.b.network(gen.add_classifier_head(gen.add_pool(gen.input(1, 8, 8, 4)))))


SEED_FILES = [
    (make_split_model, "ethos-u55-256", "shared-sram"),
    (make_classifier_model, "ethos-u55-32", "sram-only"),
    (make_tile_model, "ethos-u65-256", "shared-sram", "--cop-format", "COP2"),
    (lambda: make_random_model(2), "ethos-u65-512", "dedicated-sram"),
    (lambda: make_random_model(3), "ethos-u55-128", "shared-sram"),
]


@cache
def compile_seed_file(index):
    make_model, *arguments = SEED_FILES[index]
    original = make_model()
    return original, compile_to_file(original, *arguments)


def mutate_command(payload, rng):
    """Change one command's parameter or payload, or replace it by another of the same length."""
    offsets, offset = [], payload.index(b"\x0f\x01", HEADER_BYTES) // 4 * 4  # the first IFM_REGION
    while offset + 4 <= len(payload):
        offsets.append(offset)
        offset += 8 if payload[offset + 1] << 8 & PAYLOAD_FLAG else 4
    offset = rng.choice(offsets)
    flag = payload[offset + 1] << 8 & PAYLOAD_FLAG
    if rng.random() < 0.2:
        code = rng.choice([c for c in (*Register, *Command) if c & PAYLOAD_FLAG == flag])
        payload[offset : offset + 2] = code.to_bytes(2, "little")
        return
    field = (
        slice(offset + 4, offset + 8)
        if flag and rng.random() < 0.8
        else slice(offset + 2, offset + 4)
    )
    size, value = len(payload[field]), int.from_bytes(payload[field], "little")
    choices = [
        value ^ 1 << rng.randrange(16),
        value + rng.randint(-17, 17),
        rng.choice(BOUNDARY_VALUES),
    ]
    payload[field] = (rng.choice(choices) % 256**size).to_bytes(size, "little")


def make_mutated_file(seed):
    rng = random.Random(seed)
    original, compiled = compile_seed_file(seed % len(SEED_FILES))
    op, target = rng.choice(list_ethos_u_ops(compiled.network)), rng.choice(TARGETS)
    content = op.inputs[0].data.tobytes()
    if target == "plan":
        content = compiled.network.metadata[OFFLINE_PLAN_KEY]
    elif target == "weights":
        content = op.inputs[1].data.tobytes()
    mutated = bytearray(content)
    if target == "commands":
        for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
            with suppress(ValueError):  # an earlier mutation removed the command that it looks for
                mutate_command(mutated, rng)
    else:
        length = 2 * HEADER_BYTES if target == "header" else len(content)
        mutated[:length] = mutate_bytes(mutated[:length], rng).ljust(length, b"\0")[:length]
    return original, compiled.source.data.replace(content, mutated)


def run_all_stages(original, data, seed):
    """Return the last stage that the file passed."""
    reached = "refused at load"
    with suppress(wb.WorkbenchError):
        model = wb.load(data)
        reached = "described"
        model.summary()
        if seed % 7 == 0:
            for result in (model, model.precompiled, model.graph(), model.plan()):
                result._repr_html_()
        model.run(backend="reference")
        reached = "ran"
        if seed % 3 == 0:
            model.diff(backend="reference", against=original).summary()
        decode_file(model.network).check_hazards()
        reached = "passed the checker"
    return reached


def main(first, count):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    for index in range(len(SEED_FILES)):  # before the timeout's thread exists, since this forks
        compile_seed_file(index)
    warnings.simplefilter("error", RuntimeWarning)
    faulthandler.enable()
    outcomes = Counter()
    for seed in range(first, first + count):
        print(f"seed {seed}", flush=True)
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
        original, data = make_mutated_file(seed)
        try:
            outcomes[run_all_stages(original, data, seed)] += 1
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            print(f"FOREIGN seed {seed}: {error!r:.200} at {frame.filename}:{frame.lineno}")
            outcomes["foreign"] += 1
    print(dict(outcomes))
    return bool(outcomes["foreign"]) or not (outcomes["ran"] and outcomes["described"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
