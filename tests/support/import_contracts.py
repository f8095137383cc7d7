"""An import-linter contract that forbids every cycle between modules.

The built-in contracts compare packages, so they miss a cycle through a package's `__init__`.
"""

from graphlib import CycleError, TopologicalSorter

from importlinter import Contract, ContractCheck, output


class NoImportCycles(Contract):
    """Counts imports inside functions and those for type checking too."""

    def check(self, graph, verbose):
        imports = {
            module: graph.find_modules_directly_imported_by(module) for module in graph.modules
        }
        cycles = []
        while cycle := find_cycle(imports):
            cycles.append(cycle)
            imports[cycle[0]].remove(cycle[1])
        return ContractCheck(kept=not cycles, metadata={"cycles": cycles})

    def render_broken_contract(self, check):
        for cycle in check.metadata["cycles"]:
            output.print_error(" -> ".join(cycle), bold=False)


def find_cycle(imports):
    """Return modules of which each imports the next and the last is the first, or None."""
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return None
