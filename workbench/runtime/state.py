"""The variables and custom op buffers that persist between runs."""

from collections.abc import Hashable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from workbench.core.graph import State
from workbench.errors import InputError, UnknownNameError
from workbench.graph import Tensor
from workbench.graph.tensor import format_shape
from workbench.runtime.arena import AllocationRequest, Arena
from workbench.utils.locks import create_fork_safe_lock


class VariableStore(MutableMapping[str, np.ndarray]):
    """A mapping from variable names to copies of their values. It also holds custom op buffers.

    Each array is a view of the arena once the arena is allocated.

    Attributes:
        lock: Held by each run that uses the variables, and by each access by name.
    """

    def __init__(self) -> None:
        self._arrays: dict[Hashable, np.ndarray] = {}
        self._initial_values: dict[Hashable, np.ndarray] = {}
        self._keys_by_name: dict[str, Hashable] = {}
        self.arena: Arena | None = None  # that of the latest `move_into`
        self.lock = create_fork_safe_lock()
        # The bytes of all variables, if they are in one arena, and those bytes after a `reset`.
        self._region: memoryview | None = None
        self._initial_bytes: bytes | None = None

    def declare(self, states: Sequence[State]) -> None:
        for key, initial in states:
            if key not in self._initial_values:
                self._region = self._initial_bytes = None
                self._initial_values[key] = initial
                self._arrays[key] = initial.copy()
                if initial.size:
                    self._keys_by_name[self._make_unique_name(key)] = key

    def _make_unique_name(self, key: Hashable) -> str:
        name = (key.name or f"tensor_{key.index}") if isinstance(key, Tensor) else str(key)
        return f"{name}_{len(self._keys_by_name)}" if name in self._keys_by_name else name

    def read(self, states: Sequence[State]) -> list[np.ndarray]:
        return [self._arrays[state.key] for state in states]

    def write(self, states: Sequence[State], arrays: Sequence[np.ndarray]) -> None:
        for state, array in zip(states, arrays, strict=True):
            self._arrays[state.key][...] = array

    def get_buffer(self, request: AllocationRequest) -> np.ndarray:
        if request.key not in self._arrays:
            self._arrays[request.key] = np.zeros(request.nbytes, np.uint8)
        return self._arrays[request.key]

    def get_variable_requests(self) -> list[AllocationRequest]:
        return [
            AllocationRequest(key, "variables", array.nbytes)
            for key, array in self._initial_values.items()
        ]

    def move_into(self, arena: Arena, requests: Sequence[AllocationRequest]) -> None:
        """Copy the array of each of `requests` into `arena`, and use that copy from now on."""
        self.arena, self._region, self._initial_bytes = arena, None, None
        for request in requests:
            previous = self.get_buffer(request)
            storage = arena.get_region(request.key).view(previous.dtype).reshape(previous.shape)
            storage[...] = previous
            self._arrays[request.key] = storage
        keys = [request.key for request in requests if request.category == "variables"]
        if keys and len(keys) == len(self._initial_values):
            self._region = arena.get_span(keys[0], keys[-1]).data

    def reset(self) -> None:
        """Restore the initial values, in one copy if possible: each `Model.run` does so."""
        with self.lock:
            if self._region is not None and self._initial_bytes is not None:
                self._region[:] = self._initial_bytes
                return
            for key, initial in self._initial_values.items():
                self._arrays[key][...] = initial
            if self._region is not None:
                self._initial_bytes = bytes(self._region)

    @contextmanager
    def restore_on_exit(self, on_error_only: bool = False) -> Iterator[None]:
        """Roll back every variable and buffer on exit or, with `on_error_only`, on an exception."""
        snapshot = {key: array.copy() for key, array in self._arrays.items()}
        must_restore = True
        try:
            yield
            must_restore = not on_error_only
        finally:
            if must_restore:
                for key, array in self._arrays.items():
                    array[...] = snapshot.get(key, self._initial_values.get(key, 0))

    def _get_array(self, name: str) -> np.ndarray:
        if name not in self._keys_by_name:
            raise UnknownNameError(
                f"There is no variable {name!r}. There are: {list(self._keys_by_name)}."
            )
        return self._arrays[self._keys_by_name[name]]

    def __getitem__(self, name: str) -> np.ndarray:
        with self.lock:
            return self._get_array(name).copy()

    def __setitem__(self, name: str, value: Any) -> None:
        storage, array = self._get_array(name), np.asarray(value)
        if array.shape != storage.shape or not np.can_cast(array.dtype, storage.dtype, "equiv"):
            raise InputError(
                f"The variable {name!r} is {storage.dtype} {format_shape(storage.shape)}, "
                f"not {array.dtype} {format_shape(array.shape)}."
            )
        with self.lock:
            self._get_array(name)[...] = array  # a run may have moved `storage`

    def __delitem__(self, name: str) -> None:
        raise InputError(
            f"Variable {name!r} cannot be removed. reset() restores its initial value."
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys_by_name)

    def __len__(self) -> int:
        return len(self._keys_by_name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a dict of the current values."""
        return dict, (dict(self),)

    def __repr__(self) -> str:
        return repr(dict(self))
