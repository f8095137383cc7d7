"""Vela's figures in the view of an NPU schedule."""

import threading
from copy import copy

import pytest

from tests.support.html_pages import Page
from tests.support.npu_operations import make_convolutional_model, make_machine, requires_vela
from workbench.backends.npu.vela import measure_vela
from workbench.views.sections import vela as vela_view
from workbench.views.sections.npu import render_schedule


def render_text(schedule, wait_seconds=None):
    return Page(str(render_schedule(schedule, vela_wait_seconds=wait_seconds))).text


@pytest.fixture(scope="module")
def program():
    return make_convolutional_model().compile("npu", sram="min")


@pytest.fixture
def schedule(program):
    return copy(program.schedule)  # the view remembers each schedule's measurement


@requires_vela
def test_view_shows_the_figures_of_vela_for_the_same_options(schedule):
    text = render_text(schedule)
    figures = measure_vela(make_convolutional_model().network, make_machine(), "min")
    for number in (schedule.flash, *figures[1:5]):
        assert f"{number:,}" in text
    assert "--optimise Size" in text and "cycles (estimated)" in text


@requires_vela
def test_budget_below_velas_minimum_gives_its_smallest_schedule(schedule):
    smallest = measure_vela(schedule.network, make_machine(), "min")
    schedule.budget = smallest.sram // 2
    assert measure_vela(schedule.network, make_machine(), schedule.budget) == smallest
    expected = (
        f"Vela does not meet the budget of {schedule.budget:,} bytes, even with --optimise Size"
    )
    assert expected in render_text(schedule)
    assert smallest.describe_run(smallest.sram) == "Vela ran with --optimise Size."


def test_view_does_not_wait_for_a_slow_vela_and_runs_it_once(schedule, monkeypatch):
    release, calls = threading.Event(), []

    def measure_slowly(*arguments):
        calls.append(arguments)
        release.wait()
        return "Vela failed: <reason>"

    monkeypatch.setattr(vela_view, "get_vela_version", lambda: "1.0")
    monkeypatch.setattr(vela_view, "measure_vela", measure_slowly)
    assert "Vela is still compiling" in render_text(schedule, 0)
    release.set()
    assert "Vela failed: <reason>" in render_text(schedule)
    assert len(calls) == 1


def test_view_omits_vela_where_it_is_not_installed(schedule, monkeypatch):
    monkeypatch.setattr(vela_view, "get_vela_version", lambda: None)
    assert "Vela" not in render_text(schedule)


@requires_vela
def test_sram_only_counts_the_constants_on_both_sides():
    model = make_convolutional_model()
    schedule = model.compile("npu", memory_mode="sram-only").schedule
    vela = measure_vela(model.network, schedule.code.machine)
    assert vela.sram - vela.flash == pytest.approx(schedule.sram - schedule.flash, rel=0.25)
