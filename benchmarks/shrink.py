"""What `shrink` saves on each target, and its cost in estimated instructions.

    python -m benchmarks.shrink [public] [built]

Needs ../shared and the tflite-micro package.
"""

import statistics
import sys
from time import process_time

import pandas as pd

import workbench as wb
from tests.support.branching import make_branching_network
from tests.support.shared import SHARED
from tests.support.tflm_arena import matches_original_on_tflm
from workbench.graph import Network
from workbench.targets.target import resolve_target
from workbench.transforms.shrink import shrink

MODELS = ["vww_96_int8", "kws_ref_model", "pretrainedResnet_quant", "tf2_mobilenet_v2_1.0_224_ptq"]
CONFIGURATIONS = [
    (None, "any"),
    ("cortex-m4", "any"),
    ("cortex-m55", "any"),
    ("host", "any"),
    ("host", "reference"),
]


def shrink_networks(networks: dict[str, Network], prune: bool = True) -> None:
    for cpu, kernels in CONFIGURATIONS:
        rows = []
        for name, network in networks.items():
            start = process_time()
            result = shrink(network, kernels=kernels, prune=prune, target=resolve_target(cpu))
            rows.append(
                {
                    "model": name,
                    "CPU s": round(process_time() - start, 1),
                    "stock": result.before.total,
                    "shrunk": result.after.total,
                    "ratio": result.after.total / result.before.total,
                    "instructions (estimate)": f"{max(result.overheads.values()):+.1%}",
                    "same on tflite-micro": matches_original_on_tflm(result),
                }
            )
        print(f"target={cpu!r}, kernels={kernels!r}, prune={prune}")
        print(pd.DataFrame(rows).round(3).to_string(index=False))
        print(f"geometric mean {statistics.geometric_mean(row['ratio'] for row in rows):.3f}\n")


def benchmark_public_models() -> None:
    networks = {name: wb.load(SHARED / f"models/{name}.tflite").network for name in MODELS}
    for prune in (True, False):
        shrink_networks(networks, prune)


def benchmark_generated_models() -> None:
    shrink_networks({f"seed {seed}": make_branching_network(seed) for seed in range(200, 210)})


if __name__ == "__main__":
    parts = {"public": benchmark_public_models, "built": benchmark_generated_models}
    for name in sys.argv[1:] or parts:
        parts[name]()
