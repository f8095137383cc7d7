"""The hard tensor allocation problems in ../shared/allocation."""

import csv

from tests.support.shared import get_shared_path
from workbench.memory.buffers import Buffer

PROBLEMS = list("ACEGIK")
CAPACITY = 1_048_576


def load_problem(name):
    with get_shared_path(f"allocation/{name}.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [Buffer(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in rows]
