"""Keeps old import paths and retired names working. Nothing is imported until a program asks for it."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from caem_jax._released.paths import MOVED_MODULES, MOVED_NAMES

_WITH_OLD_NAMES = {*MOVED_NAMES, *(path.rpartition(".")[0] for path in MOVED_MODULES)}


class _MovedModule(Loader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED_MODULES[module.__name__])


class _WithOldNames(Loader):
    """Wraps the loader that would have served, which may be another import hook's."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def exec_module(self, module: ModuleType) -> None:
        def old_name(name: str) -> Any:
            if (path := f"{module.__name__}.{name}") in MOVED_MODULES:
                return importlib.import_module(path)
            if home := MOVED_NAMES.get(module.__name__, {}).get(name):
                return getattr(importlib.import_module(home), name)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__loader__"] = vars(module)["__spec__"].loader = self._loader
        self._loader.exec_module(module)
        vars(module)["__getattr__"] = old_name


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in MOVED_MODULES:
            return ModuleSpec(name, _MovedModule())
        for finder in sys.meta_path if name in _WITH_OLD_NAMES else ():
            if not isinstance(finder, _Finder) and (spec := finder.find_spec(name, path, target)):
                spec.loader = _WithOldNames(spec.loader)
                return spec
        return None


def install() -> None:
    sys.meta_path.insert(0, _Finder())
