"""Arena totals against tflite-micro, and the allocator on hard problems.

    python -m benchmarks.memory [totals] [firmware] [packing]

Needs ../shared and the tflite-micro package.
"""

import sys
from time import process_time

import pandas as pd

import workbench as wb
from tests.support.allocation import CAPACITY, PROBLEMS, load_problem
from tests.support.arena_cases import FIRMWARE_ARENAS_PATH, make_arena_case
from tests.support.random_graphs import make_random_inputs
from tests.support.shared import SHARED
from tests.support.tflm_arena import find_min_arena_size
from workbench.memory.plan import plan_memory
from workbench.memory.tensor_allocation import allocate_buffers
from workbench.memory.verifier import find_overlapping_pairs
from workbench.targets.target import Target


def benchmark_totals() -> None:
    rows = {}
    for path in sorted(SHARED.glob("models/*.tflite")):
        network = wb.load(path).network
        plan = plan_memory(network, target=Target("host"))
        measured = find_min_arena_size(
            path.read_bytes(), make_random_inputs(network), 2 * plan.total + 65536
        )
        rows[path.stem] = {
            "lower bound": plan.lower_bound,
            "our plan": plan.size,
            "total": plan.total_text,
            "measured": measured or "does not run",
            "over": plan.total - measured if measured and plan.is_exact else "",
        }
    print(pd.DataFrame(rows).T.to_string())


def benchmark_firmware() -> None:
    """Count the recorded firmware arenas by the bytes that `plan.totals` exceeds them."""
    public = pd.read_csv(SHARED / "devices/cortex_m.csv")
    totals = [wb.load(SHARED / row.model).plan(target=row.cpu).total for row in public.itertuples()]
    print("Public models", (totals - public["min_arena_bytes"]).value_counts().to_dict())
    measured = pd.read_csv(FIRMWARE_ARENAS_PATH, index_col="case")
    planned = {name: plan_memory(make_arena_case(name)).totals for name in measured.index}
    excess = pd.DataFrame(planned).T[measured.columns] - measured
    print(excess.apply(pd.Series.value_counts).rename_axis("bytes over").to_string())


def benchmark_allocator() -> None:
    for name in PROBLEMS:
        buffers, start = load_problem(name), process_time()
        offsets, size = allocate_buffers(buffers)
        seconds = process_time() - start
        verdict = "OVERLAPS" if find_overlapping_pairs(buffers, offsets) else "sound"
        print(f"{name}: {size:,} bytes, {size / CAPACITY:.3f}×, {seconds:.1f} s of CPU, {verdict}")


if __name__ == "__main__":
    parts = {
        "totals": benchmark_totals,
        "firmware": benchmark_firmware,
        "packing": benchmark_allocator,
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
