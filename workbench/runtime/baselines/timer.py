"""Times another runtime in a subprocess, because LiteRT and onnxruntime abort on some models."""

import os
import pickle
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from workbench.errors import UnsupportedError
from workbench.graph import Network


class BaselineTimer:
    """One model with its inputs, loaded in "litert" or "onnxruntime". One thread uses it at a time.

    Attributes:
        configuration: The name of the runtime's fastest configuration for this model.

    Raises:
        UnsupportedError: The runtime cannot run the model.
    """

    def __init__(
        self, runtime: str, network: Network, arrays: Sequence[np.ndarray], threads: int
    ) -> None:
        self._runtime, resources = runtime, ExitStack()
        self.close = weakref.finalize(self, _release_resources, resources)
        self._log = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        command = [sys.executable, "-P", "-m", f"{__package__}.worker"]
        pipe = subprocess.PIPE
        # The packages may be on a path that this process added.
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        self._process: Any = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self._log, env=env
        )
        resources.enter_context(self._process)
        resources.callback(self._process.kill)
        self.configuration: str = self._send_request((runtime, network, list(arrays), threads))

    @property
    def is_open(self) -> bool:
        """False after `close()`, an error or an interrupt."""
        return self.close.alive

    def time_runs(self, number: int) -> float:
        """Return the mean seconds of `number` runs, each setting inputs and getting outputs."""
        return float(self._send_request(number))

    def _send_request(self, request: object) -> Any:
        try:
            try:
                pickle.dump(request, self._process.stdin)
                self._process.stdin.flush()
                return pickle.load(self._process.stdout)
            except EOFError, BrokenPipeError:
                raise self._make_exit_error() from None
        except BaseException:
            self.close()
            raise

    def _make_exit_error(self) -> UnsupportedError:
        status = self._process.wait()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        cause = lines[-1] if lines and status == 1 else f"its process ended with status {status}."
        return UnsupportedError(f"{self._runtime} cannot run this model: {cause:.300}")


def _release_resources(resources: ExitStack) -> None:
    with suppress(BrokenPipeError):  # closing stdin flushes a request that was never read
        resources.close()
