"""Named plugins that are imported on first use."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

from workbench.errors import InputError, UnknownNameError, UnsupportedError, translate_exceptions
from workbench.utils.gc_utils import disable_gc


class Registry[Plugin](Mapping[str, Plugin]):
    """A mapping from names to plugins, in order of registration.

    Entry points come after registered names, and cannot replace them. They are scanned once, when
    a lookup or an iteration gets past the registered names.

    Args:
        kind: What error messages call a plugin, such as "backend".
        entry_point_group: The group in which other packages declare plugins, if they may.
    """

    def __init__(self, kind: str, entry_point_group: str | None = None) -> None:
        self._kind = kind
        self._entry_point_group = entry_point_group
        self._loaders: dict[str, Callable[[], Plugin]] = {}

    def register(self, name: str, plugin: Plugin) -> None:
        """Add `plugin` under `name`.

        Raises:
            InputError: `name` is already registered.
        """
        self.register_loader(name)(lambda: plugin)

    def register_loader(self, name: str) -> Callable[[Callable[[], Plugin]], None]:
        """Return a decorator for a function that imports the plugin `name` and returns it."""
        if name in self._loaders:
            raise InputError(f"The {self._kind} {name!r} is already registered. Use another name.")
        return lambda loader: self._loaders.update({name: cache(disable_gc()(loader))})

    def check_name(self, name: str, other_names: Sequence[str] = ()) -> str:
        """Return `name` if it is a plugin's or in `other_names`, without importing a plugin.

        Raises:
            UnknownNameError: There is no such plugin.
        """
        if name not in self and name not in other_names:
            choices = ", ".join(dict.fromkeys([*self, *other_names]))
            raise UnknownNameError(f"There is no {self._kind} {name!r}. Choose from {choices}.")
        return name

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (name in self._loaders or name in self._entry_points)

    def __getitem__(self, name: str) -> Plugin:
        loader = self._loaders.get(self.check_name(name)) or self._entry_points[name]
        return loader()

    def __iter__(self) -> Iterator[str]:
        yield from list(self._loaders)
        yield from (name for name in self._entry_points if name not in self._loaders)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    __hash__ = object.__hash__

    @cached_property
    def _entry_points(self) -> dict[str, Callable[[], Plugin]]:
        if self._entry_point_group is None:
            return {}
        from importlib.metadata import entry_points  # slow to import

        declared = entry_points(group=self._entry_point_group)
        return {entry.name: cache(partial(self._load_entry_point, entry)) for entry in declared}

    def _load_entry_point(self, entry: Any) -> Plugin:
        def describe_failure(error: Exception) -> str:
            return (
                f"Cannot import the {self._kind} {entry.name!r} from {entry.value}: {error}. "
                f"Upgrade or uninstall {entry.dist.name}."
            )

        with translate_exceptions(UnsupportedError, describe_failure):
            return entry.load()
