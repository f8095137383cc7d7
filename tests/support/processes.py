"""Running a check in a forked child process."""

import multiprocessing

import pytest

TIMEOUT_SECONDS = 120


def run_in_forked_child(function):
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs os.fork")
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join(TIMEOUT_SECONDS)
    exit_code = process.exitcode
    process.kill()
    assert exit_code == 0
