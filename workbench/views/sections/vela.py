"""Vela's figures beside those of an NPU schedule, where Vela is installed."""

import threading
from concurrent.futures import Future, wait
from weakref import WeakKeyDictionary

from markupsafe import Markup

from workbench.backends.npu.schedule import Schedule
from workbench.backends.npu.vela import VelaFigures, get_vela_version, measure_vela
from workbench.graph import Network
from workbench.views.elements import render_note, render_table
from workbench.views.markup import join, tag

_measurements: WeakKeyDictionary[Schedule, Future[VelaFigures | str]] = WeakKeyDictionary()


def render_vela_comparison(schedule: Schedule, wait_seconds: float | None) -> Markup | None:
    """Render the comparison, or None without Vela, a TFLite model or an op on the NPU.

    Args:
        schedule: Vela compiles its model for the same hardware and the same `sram` option.
        wait_seconds: How long to wait for Vela, which then continues in the background. None waits
            until it ends.
    """
    network = schedule.network
    if not (network and network.format == "tflite" and schedule.cycles and get_vela_version()):
        return None
    if schedule not in _measurements:
        _measurements[schedule] = _start_measurement(schedule, network)
    future = _measurements[schedule]
    wait([future], wait_seconds)
    figures = future.result() if future.done() else "Vela is still compiling. Show this again soon."
    content = render_note(figures) if isinstance(figures, str) else _render_rows(schedule, figures)
    return join([tag("h3", "Beside Vela"), content])


def _start_measurement(schedule: Schedule, network: Network) -> Future[VelaFigures | str]:
    future: Future[VelaFigures | str] = Future()
    arguments = network, schedule.code.machine, schedule.budget

    def measure() -> None:
        try:
            future.set_result(measure_vela(*arguments))
        except Exception as error:
            future.set_exception(error)

    # An executor's thread would delay the interpreter's exit until Vela ends.
    threading.Thread(target=measure, name="vela", daemon=True).start()
    return future


def _render_rows(schedule: Schedule, vela: VelaFigures) -> Markup:
    import pandas as pd

    table = pd.DataFrame(
        {
            "compiler": ["Workbench", f"Vela {vela.version}"],
            "SRAM (bytes)": [schedule.sram, vela.sram],
            "flash (bytes)": [schedule.flash, vela.flash],
            "cycles (estimated)": [schedule.cycles, vela.cycles],
            "ops on the CPU": [len(schedule.fallbacks), vela.cpu_op_count],
        }
    )
    note = (
        f"{vela.describe_run(schedule.budget)} One cycle model estimates both command streams; "
        f"Vela's own estimate is {vela.reported_cycles:,}."
    )
    return join([render_table(table), render_note(note)])
