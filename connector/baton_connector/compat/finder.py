"""Keeps released module paths importable, from one table for each of Baton's packages.

A table gives, for a released module, the modules in which its names are now, in the order in
which they are looked up. Both are relative to the package. Nothing is imported until it is used.
"""

import importlib
import importlib.abc
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any


def keep_importable(package: str, moved: Mapping[str, Sequence[str]]) -> None:
    table = {
        f"{package}.{name}": [f"{package}.{home}" for home in homes]
        for name, homes in moved.items()
    }
    sys.meta_path.insert(0, _Finder(table))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, table: Mapping[str, Sequence[str]]) -> None:
        self._table = table

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (homes := self._table.get(name)) is None:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.origin is not None:  # a folder of stale bytecode has none
            spec.loader = _Remaining(name, spec.origin, homes)
            return spec
        is_package = any(other.startswith(f"{name}.") for other in self._table)
        return ModuleSpec(name, _Gone(homes), is_package=is_package)


class _Remaining(SourceFileLoader):
    """A module that is still there, and that some names have left."""

    def __init__(self, name: str, path: str, homes: Sequence[str]) -> None:
        super().__init__(name, path)
        self._homes = homes

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _forward(module, self._homes)


class _Gone(importlib.abc.Loader):
    def __init__(self, homes: Sequence[str]) -> None:
        self._homes = homes

    def exec_module(self, module: ModuleType) -> None:
        if len(self._homes) == 1 and not hasattr(module, "__path__"):
            # The module itself, so that a value set through either path holds for both.
            sys.modules[module.__name__] = importlib.import_module(self._homes[0])
        else:
            _forward(module, self._homes)

    def get_code(self, name: str) -> CodeType:
        """What `python -m` runs."""
        source = f"import runpy; runpy.run_module({self._homes[0]!r}, run_name='__main__')"
        return compile(source, name, "exec")


def _forward(module: ModuleType, homes: Sequence[str]) -> None:
    def names() -> list[str]:
        modules = [module, *map(importlib.import_module, homes)]
        return sorted({name for each in modules for name in vars(each)})

    def look_up(name: str) -> Any:
        if name == "__all__":
            return [name for name in names() if not name.startswith("_")]
        if not name.startswith("__"):  # Python's own probes must import nothing
            for home in map(importlib.import_module, homes):
                if name in vars(home):
                    return vars(home)[name]
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module).update(__getattr__=look_up, __dir__=names)
