"""Keeps old import paths and retired names working. Nothing is imported until a program asks for it."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from caem_jax._released.paths import MOVED_MODULES, MOVED_NAMES

_WITH_OLD_NAMES = {*MOVED_NAMES, *(path.rpartition(".")[0] for path in MOVED_MODULES)}


class _MovedModule(Loader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED_MODULES[module.__name__])


class _ModuleWithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        def old_name(name: str) -> Any:
            if (path := f"{self.name}.{name}") in MOVED_MODULES:
                return importlib.import_module(path)
            if home := MOVED_NAMES.get(self.name, {}).get(name):
                return getattr(importlib.import_module(home), name)
            raise AttributeError(f"module {self.name!r} has no attribute {name!r}")

        super().exec_module(module)
        vars(module)["__getattr__"] = old_name


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in MOVED_MODULES:
            return ModuleSpec(name, _MovedModule())
        if name in _WITH_OLD_NAMES and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _ModuleWithOldNames(name, spec.origin)
            return spec
        return None


def install() -> None:
    sys.meta_path.insert(0, _Finder())
